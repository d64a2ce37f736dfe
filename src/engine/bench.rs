//! The thread that owns the device: it loads weights and adapters, starts runs, and does previews and tasks.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use super::{
    Remote, Socket,
    board::Board,
    preview::Previews,
    protocol::{Event, Focus, Launch, Severity},
    scout::{self, Setup},
    server::Server,
    stage::Stage,
    supervise::Session,
    views::DataView,
};
use crate::{
    config::Setting,
    error::{Error, ErrorKind, Result, input_error},
    infer::Deck,
    model::kernel_check,
    train::{Ending, Job, News, Trainer, memory},
};

/// The engine of this process. The thread that calls it is the bench.
pub struct Worker {
    pub(super) board: Arc<Board>,
    socket: Socket,
    pub(super) stage: Option<Stage>,
    _server: Server,
}

impl Worker {
    /// For a process that trains one run and ends.
    pub fn for_one_run() -> Result<Self> {
        Self::listening(Socket::private()?, false)
    }

    fn listening(socket: Socket, exits_when_idle: bool) -> Result<Self> {
        let board = Arc::new(Board::default());
        Ok(Self { _server: Server::start(socket.clone(), board.clone(), exits_when_idle)?, board, socket, stage: None })
    }

    pub fn remote(&self) -> Remote {
        Remote(self.board.clone())
    }

    pub fn socket(&self) -> &std::path::Path {
        self.socket.path()
    }

    /// From here on, a signal lets the run save before the process ends.
    pub fn expect_run(&self) {
        self.board.change(|inbox| inbox.running = true);
    }

    fn start_scout(&self) {
        let board = self.board.clone();
        let last = self.stage.as_ref().map(|stage| stage.setup.clone());
        std::thread::spawn(move || scout::scout(&board, last));
    }

    /// Trains a run in this process, where viewers can attach to it. `hear` is told all that happens.
    pub fn host(mut self, trainer: Trainer, job: Job, hear: &mut dyn FnMut(&News)) -> Result<Ending> {
        self.board.post(Event::Data(DataView::of(&job).into()));
        self.adopt(Setup::of(job)?);
        self.start_scout();
        Session::run(&mut self, trainer, hear)
    }

    /// Serves workbenches until there is neither one of them nor a run. Gives the signal that ended it.
    pub fn serve(socket: Socket) -> Result<i32> {
        let mut worker = Self::listening(socket, true)?;
        worker.start_scout();
        let board = worker.board.clone();
        while board.signal.load(SeqCst) == 0 {
            let epoch = board.epoch();
            let (setup, launch) = {
                let mut inbox = board.inbox();
                let planned = inbox.configure.is_none() && !inbox.scouting;
                let launch = inbox.launch.take_if(|_| planned);
                inbox.running = launch.is_some();
                inbox.stop = false;
                inbox.paused = false;
                inbox.edits.clear();
                (inbox.setup.take(), launch)
            };
            if let Some(setup) = setup {
                worker.adopt(setup);
            }
            match launch {
                Some(launch) => worker.launch(launch),
                None => {
                    worker.attend(epoch, true);
                    board.wait(epoch, Duration::from_secs(3600));
                }
            }
        }
        Ok(board.signal.load(SeqCst))
    }

    fn adopt(&mut self, setup: Setup) {
        setup.show(&self.board);
        self.board.post(Event::Ready(setup.model.compute().is_ok()));
        self.stage = Some(match self.stage.take().filter(|stage| Arc::ptr_eq(&stage.setup.model, &setup.model)) {
            Some(stage) => Stage { setup, failed: false, ..stage },
            None => Stage {
                deck: Deck::new(setup.model.clone()),
                setup,
                previews: Previews::default(),
                stale: true,
                failed: false,
            },
        });
    }

    fn launch(&mut self, launch: Launch) {
        let accepted = self.stage.as_ref().map(|stage| stage.setup.clone());
        match self.prepare(launch) {
            // A run that fails says so in its own view.
            Ok(trainer) => drop(Session::run(self, trainer, &mut |_| {})),
            Err(error) if error.kind() == ErrorKind::Cancelled => {}
            Err(error) => self.board.notice(Severity::Error, error),
        }
        self.board.post(Event::Loading(None));
        self.board.change(|inbox| inbox.setup = inbox.setup.take().or(accepted));
    }

    fn prepare(&mut self, launch: Launch) -> Result<Trainer> {
        let board = self.board.clone();
        let setup = self.stage.as_ref().map(|stage| &stage.setup);
        let mut post = board.progress(Event::Loading);
        let progress = &mut |transfer| if board.inbox().stop { Err(Error::cancelled()) } else { post(transfer) };
        let job = match &launch {
            Launch::Resume(run) => {
                let mut job = Job::of_run(run, &[], progress)?;
                let same_weights = |setup: &&Setup| setup.model.revision() == job.model.revision();
                let kept = setup
                    .filter(same_weights)
                    .map(|setup| setup.model_for(&crate::train::folder::experiment(run)?))
                    .transpose()?;
                if let Some(kept) = kept.flatten() {
                    (job.model, job.placement) = kept;
                }
                job
            }
            Launch::New { from, ignore_memory } => {
                let mut job = setup
                    .and_then(|setup| setup.job.clone())
                    .ok_or_else(|| input_error!("there is no good config to train with"))?;
                if let Some(from) = from {
                    job.experiment =
                        job.experiment.overridden([Setting::new("init_adapter", from.to_string_lossy())])?;
                    job.planned = Job::planned(&job.experiment, &job.model, progress)?;
                }
                if !ignore_memory {
                    memory::ensure_fits(&job, "`:train anyway`")?;
                }
                job
            }
        };
        self.adopt(Setup::of(job.clone())?);
        self.bind(progress)?;
        match launch {
            Launch::Resume(run) => Trainer::resume(job, &run, &[], Some(self.socket())),
            Launch::New { .. } => Trainer::start(job, None, Some(self.socket())),
        }
    }

    fn bind(&mut self, progress: crate::files::Progress) -> Result<()> {
        let Some(stage) = self.stage.as_mut().filter(|stage| stage.setup.model.compute().is_err()) else {
            return Ok(());
        };
        let Setup { model, experiment, placement, .. } = &stage.setup;
        let bound = model.bind_for(&experiment.train, placement, progress).map_err(|error| experiment.locate(error));
        for warning in model.compute().into_iter().flat_map(kernel_check::warnings) {
            self.board.notice(Severity::Error, warning);
        }
        // Adapters that were read before the weights are on the CPU.
        stage.deck = Deck::new(model.clone());
        stage.stale = true;
        stage.failed = bound.as_ref().is_err_and(|error| error.kind() != ErrorKind::Cancelled);
        self.board.post(Event::Loading(None));
        self.board.post(Event::Ready(bound.is_ok()));
        bound
    }

    /// Does what the desk asks for, until it is done or the inbox has changed since `epoch`.
    pub(super) fn attend(&mut self, epoch: u64, idle: bool) {
        let board = self.board.clone();
        let (mixer_state, task) = {
            let mut inbox = board.inbox();
            let task = inbox.task.take();
            inbox.working = task.is_some();
            (inbox.mixer_state.clone(), task)
        };
        let wanted =
            |stage: &Stage| !stage.failed && (stage.setup.load || mixer_state.focus == Focus::Mixer || task.is_some());
        if !self.stage.as_mut().is_some_and(|stage| stage.follow(&mixer_state, &board)) {
            // The desk has been put back, and is attended to next.
            let mut inbox = board.inbox();
            inbox.working = false;
            inbox.task = inbox.task.take().or(task);
            return;
        }
        if self.stage.as_ref().is_some_and(wanted) {
            let mut post = board.progress(Event::Loading);
            let model = self.stage.as_ref().map(|stage| stage.setup.model.clone());
            let replaced = || {
                board
                    .inbox()
                    .setup
                    .as_ref()
                    .zip(model.as_ref())
                    .is_some_and(|(newer, model)| !Arc::ptr_eq(&newer.model, model))
            };
            let bound = self.bind(&mut |transfer| if replaced() { Err(Error::cancelled()) } else { post(transfer) });
            if let Some(error) = bound.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
                board.post(Event::Problem(Some(error)));
            }
        }
        let Some(stage) = self.stage.as_mut().filter(|stage| stage.setup.model.compute().is_ok()) else {
            board.inbox().working = false;
            return;
        };
        if stage.follow(&mixer_state, &board) {
            if let Some(task) = task {
                stage.work(task, &board);
            }
            stage.evidence(&board, epoch, &mixer_state, idle);
        }
        board.inbox().working = false;
    }
}

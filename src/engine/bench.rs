//! The thread that owns the device: it loads weights and adapters, starts runs, and does previews and tasks.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use super::{
    Remote, Socket,
    board::Board,
    preview::{Previews, Scene},
    protocol::{Desk, Event, Focus, Launch, Preview, Task, Weight},
    scout::{self, Setup},
    server::Server,
    supervise::Session,
    views::{AdapterView, DataView},
};
use crate::{
    config::Setting,
    error::{Error, ErrorKind, Result, bad},
    export::export,
    files::Transfer,
    infer::{Deck, Search},
    text::plural,
    train::{Ending, Job, News, Trainer, memory},
};

/// The rows that the Mixer's search uses, for each of searching and reporting, and its groups of layers.
const TUNING_ROWS: usize = 16;
const TUNING_GROUPS: usize = 3;

/// The engine of this process. The thread that calls it is the bench.
pub struct Worker {
    pub(super) board: Arc<Board>,
    socket: Socket,
    pub(super) stage: Option<Stage>,
    _server: Server,
}

/// A setup with its adapters, and what has been computed for them.
pub(super) struct Stage {
    pub setup: Setup,
    pub deck: Deck,
    pub previews: Previews,
    /// The deck must be loaded again even if the mix is the same.
    pub stale: bool,
    /// The weights could not be loaded, and are not tried again until the config changes or a run is asked for.
    failed: bool,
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
            Err(error) => self.board.notice(Weight::Error, error),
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
                    .ok_or_else(|| bad!("there is no good config to train with"))?;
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
        let (desk, task) = {
            let mut inbox = board.inbox();
            let task = inbox.task.take();
            inbox.working = task.is_some();
            (inbox.desk.clone(), task)
        };
        let wanted =
            |stage: &Stage| !stage.failed && (stage.setup.load || desk.focus == Focus::Mixer || task.is_some());
        if !self.stage.as_mut().is_some_and(|stage| stage.follow(&desk, &board)) {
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
        if stage.follow(&desk, &board) {
            if let Some(task) = task {
                stage.work(task, &board);
            }
            stage.evidence(&board, epoch, &desk, idle);
        }
        board.inbox().working = false;
    }
}

impl Stage {
    /// Loads the desk's mix. One that cannot be loaded is refused, and the desk goes back to what was there.
    fn follow(&mut self, desk: &Desk, board: &Board) -> bool {
        if !self.stale && self.deck.mix == desk.mix {
            return true;
        }
        let registry = self.deck.scales.registry().clone();
        let modules = self.deck.modules.clone();
        let applied = self.deck.apply(&desk.mix, &mut board.progress(Event::Loading));
        if self.deck.modules != modules {
            self.previews.forget_base();
        }
        board.post(Event::Loading(None));
        match &applied {
            Ok(warnings) => warnings.iter().for_each(|warning| board.notice(Weight::Passing, warning)),
            Err(error) => {
                // Of a mix that was never loaded, all but the adapter at fault is worth another try.
                let blamed = error
                    .key()
                    .and_then(|key| key.strip_prefix("adapters."))
                    .filter(|_| self.stale || self.deck.mix.adapters.is_empty());
                let mut mix = if blamed.is_some() { desk.mix.clone() } else { self.deck.mix.clone() };
                if let Some(name) = blamed {
                    mix.adapters.shift_remove(name);
                }
                board.notice(Weight::Error, error);
                board.edit_desk(|desk| desk.mix = mix);
                self.stale &= blamed.is_some();
                return false;
            }
        }
        if std::mem::take(&mut self.stale) || !Arc::ptr_eq(&registry, self.deck.scales.registry()) {
            board.post(Event::Adapters(AdapterView::all(&self.deck)));
        }
        board.post(Event::Reports(self.deck.reports.clone()));
        true
    }

    fn evidence(&mut self, board: &Board, epoch: u64, desk: &Desk, idle: bool) {
        let scene = Scene { board, epoch, setup: &self.setup, deck: &self.deck, desk };
        let previews = &mut self.previews;
        let done = match desk.focus {
            _ if board.viewers.load(SeqCst) == 0 => Ok(()),
            Focus::Mixer => previews.preview(&scene).and_then(|()| if idle { previews.curve(&scene) } else { Ok(()) }),
            Focus::Targets => previews.sizes(&scene),
            Focus::Elsewhere => Ok(()),
        };
        // Whatever goes wrong here, memory included, costs only the preview.
        if let Some(error) = done.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
            *previews = Previews::default();
            let stamp = desk.stamp();
            let probes = self.setup.probes.len();
            board.post(Event::Preview(Preview {
                stamp,
                probes,
                failure: Some(error.to_string()),
                ..Preview::default()
            }));
        }
    }

    fn work(&mut self, task: Task, board: &Board) {
        let mut post = board.progress(Event::Working);
        let progress = &mut |transfer| if board.inbox().cancel_task { Err(Error::cancelled()) } else { post(transfer) };
        let done = match task {
            Task::Export(request) => {
                export(&self.deck, &self.setup.encoder, &request, progress).map(|exported| exported.to_string())
            }
            Task::Tune { layers } => self.tune(layers, board, progress),
        };
        board.post(Event::Working(None));
        match done {
            Ok(result) => board.notice(Weight::Result, result),
            Err(error) if error.kind() == ErrorKind::Cancelled => board.notice(Weight::Passing, "cancelled"),
            Err(error) => board.notice(Weight::Error, error),
        }
    }

    fn tune(&self, layers: bool, board: &Board, progress: crate::files::Progress) -> Result<String> {
        let job =
            self.setup.job.as_ref().ok_or_else(|| {
                bad!("tuning needs rows: open the workbench on a config, or use `loradeck tune --data`")
            })?;
        let data = job.corpus.val.as_ref().unwrap_or(&job.corpus.train);
        let batch_size = job.experiment.train.eval_batch_size.get();
        let search = Search {
            layer_groups: layers.then_some(TUNING_GROUPS),
            ..Search::new(data, None, TUNING_ROWS, batch_size)?
        };
        let mut shown = self.deck.mix.clone();
        let tuned = search.run(&self.deck, &mut |best, trials| {
            progress(Transfer {
                what: format!("tuning, {}", plural(trials, "trial")),
                done: 0,
                total: 0,
                in_bytes: false,
            })?;
            if *best != shown {
                shown = best.clone();
                board.edit_desk(|desk| desk.mix = best.clone());
            }
            Ok(())
        })?;
        board.edit_desk(|desk| desk.mix = tuned.mix.clone());
        Ok(format!("{tuned}\nThe rows are among the {}.\n`u` undoes it, and `w` saves it.", data.describe()))
    }
}

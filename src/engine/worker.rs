//! The worker's entry points and its main loop, which run on the device thread.
//!
//! There are two kinds of worker. `loradeck train` makes one for a single run that it has prepared itself. The
//! workbench starts one as a detached process, which launches runs on command and exits when it has neither a run nor a
//! viewer.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tracing::info;

use super::{
    device_thread::DeviceThread,
    gpu_lock::GpuLock,
    log::Log,
    planner,
    protocol::{Event, Launch, Severity, VERSION},
    server::{self, Server},
    setup::Setup,
    shared::{SharedState, WorkerHandle},
    socket::Socket,
    supervisor::RunSupervisor,
    views::DataView,
};
use crate::{
    config::Setting,
    error::{ErrorKind, Result, input_error, without_panic},
    session::{MemoryCheck, RunRequest, RunStart},
    train::{
        Outcome, RunPlan, StopAt, TrainEvent, Trainer,
        folder::{self, RunLock},
    },
};

/// The worker of this process. The thread that calls its methods is the device thread.
pub struct Worker {
    device: DeviceThread,
    socket: Socket,
    log: Log,
    _server: Server,
}

impl Worker {
    /// Starts a worker on a socket of its own, for a process that trains one run and then ends.
    pub fn for_one_run() -> Result<Self> {
        Self::listening(Socket::private()?, false)
    }

    /// Starts the log and the server thread.
    fn listening(socket: Socket, exits_when_idle: bool) -> Result<Self> {
        let log = Log::start();
        info!(pid = std::process::id(), version = %VERSION, "worker started");
        let shared = Arc::new(SharedState::default());
        let server = Server::start(socket.clone(), shared.clone(), exits_when_idle)?;
        Ok(Self {
            device: DeviceThread { shared, loaded: None, generation: Default::default() },
            socket,
            log,
            _server: server,
        })
    }

    /// A handle by which other threads of this process can reach the worker.
    pub fn handle(&self) -> WorkerHandle {
        WorkerHandle(self.device.shared.clone())
    }

    pub fn socket(&self) -> &std::path::Path {
        self.socket.path()
    }

    /// Watches a run that this process has locked and is loading. If it is asked to stop before [`Self::expect_run`],
    /// `on_stop` is called and the process ends, since there is nothing to save and a download may take long.
    pub fn watch_start(&self, lock: Arc<RunLock>, on_stop: impl FnOnce() + Send + 'static) {
        let (shared, socket) = (self.device.shared.clone(), self.socket.clone());
        shared.inbox().starting = Some(lock);
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(Duration::from_millis(50));
                let inbox = shared.inbox();
                let Some(lock) = &inbox.starting else { return };
                if folder::stop_is_requested(&lock.folder) {
                    on_stop();
                    server::exit(&socket, &inbox, 0);
                }
            }
        });
    }

    /// Marks a run as active, so that from now on a signal or a stop lets it save before the process ends.
    pub fn expect_run(&self) {
        self.device.shared.change(|inbox| (inbox.running, inbox.starting) = (true, None));
    }

    /// Starts the planner thread, which may reuse the current setup.
    fn start_planner(&self) {
        let shared = self.device.shared.clone();
        let last = self.device.loaded.as_ref().map(|loaded| loaded.setup.clone());
        std::thread::spawn(move || planner::run(&shared, last));
    }

    /// Trains a run whose weights and data the caller has loaded. Viewers can attach to it, and `on_event` is called
    /// with everything that the trainer reports.
    pub fn train_prepared(
        mut self,
        trainer: Trainer,
        plan: RunPlan,
        stop_at: Option<StopAt>,
        on_event: &mut dyn FnMut(&TrainEvent),
    ) -> Result<Outcome> {
        info!("loaded the data, and the weights on {}", plan.placement);
        self.device.shared.publish(Event::Data(DataView::of(&plan).into()));
        self.device.use_setup(Setup::from_plan(plan)?);
        self.start_planner();
        self.train(trainer, stop_at, on_event)
    }

    /// Trains until the run ends, and meanwhile writes the log to the run's folder.
    fn train(
        &mut self,
        trainer: Trainer,
        stop_at: Option<StopAt>,
        on_event: &mut dyn FnMut(&TrainEvent),
    ) -> Result<Outcome> {
        let _gpu = self.device.loaded.as_ref().and_then(|loaded| GpuLock::take(loaded.setup.placement.ordinal?));
        let _log_file = self.log.write_to_run(trainer.folder());
        RunSupervisor::run(&mut self.device, trainer, stop_at, on_event)
    }

    /// Serves viewers on `socket`, and returns the number of the signal that stopped it. The server thread ends the
    /// process if there is neither a viewer nor a run.
    pub fn serve(socket: Socket) -> Result<i32> {
        let mut worker = Self::listening(socket, true)?;
        worker.start_planner();
        let shared = worker.device.shared.clone();
        while shared.signal.load(SeqCst) == 0 {
            let inbox_version = shared.inbox_version();
            let (setup, launch) = {
                let mut inbox = shared.inbox();
                let planner_is_idle = inbox.configure.is_none() && !inbox.is_planning;
                let launch = inbox.launch.take_if(|_| planner_is_idle);
                inbox.running = launch.is_some();
                inbox.stop = false;
                inbox.paused = false;
                inbox.edits.clear();
                (inbox.setup.take(), launch)
            };
            if let Some(setup) = setup {
                worker.device.use_setup(setup);
            }
            match launch {
                Some(launch) => worker.launch(launch),
                None => {
                    worker.device.serve_requests(inbox_version, true);
                    if !worker.device.generate(inbox_version, None) {
                        shared.wait(inbox_version, Duration::from_secs(3600));
                    }
                }
            }
        }
        Ok(shared.signal.load(SeqCst))
    }

    /// Starts or resumes a run, and trains until it ends. Afterwards the viewers' config applies again, since a resumed
    /// run brings its own.
    fn launch(&mut self, launch: Launch) {
        let accepted = self.device.loaded.as_ref().map(|loaded| loaded.setup.clone());
        match without_panic(|| self.prepare_trainer(launch)) {
            // A run's failure reaches viewers in its `RunView`.
            Ok(trainer) => drop(self.train(trainer, None, &mut |_| {})),
            Err(error) if error.kind() == ErrorKind::Cancelled => info!("the launch was cancelled"),
            Err(error) => self.device.shared.notice(Severity::Error, error),
        }
        self.device.shared.publish(Event::Loading(None));
        self.device.shared.change(|inbox| inbox.setup = inbox.setup.take().or(accepted));
    }

    /// Builds the plan for a launch, loads its weights unless the current ones fit, and opens the run's folder.
    fn prepare_trainer(&mut self, launch: Launch) -> Result<Trainer> {
        let shared = self.device.shared.clone();
        let setup = self.device.loaded.as_ref().map(|loaded| loaded.setup.as_session());
        let (request, check) = match launch {
            Launch::Resume(run) => (
                RunRequest::Resume { run, overrides: Vec::new() },
                MemoryCheck::Refuse("`loradeck resume --ignore-memory`"),
            ),
            Launch::New { from, ignore_memory } => {
                let plan = setup.as_ref().and_then(|setup| setup.plan.as_ref());
                let plan = plan.ok_or_else(|| {
                    input_error!("there is no valid config to train with: fix the error in it, or open an experiment")
                })?;
                let experiment = plan
                    .experiment
                    .overridden(from.map(|from| Setting::new("init_adapter", from.to_string_lossy())))?;
                let check = if ignore_memory { MemoryCheck::Ignore } else { MemoryCheck::Refuse("`:train anyway`") };
                (RunRequest::New { experiment: experiment.into(), folder: None }, check)
            }
        };
        let folder = std::cell::OnceCell::<crate::files::HeldFolder>::new();
        let is_stopped = || shared.inbox().stop || folder.get().is_some_and(|folder| folder::stop_is_requested(folder));
        let reporter = shared.reporter(Event::Loading).cancelling_when(is_stopped);
        let start = RunStart::claim(request, &reporter)?;
        folder.get_or_init(|| start.lock.folder.clone());
        let plan = start.plan(setup.as_ref(), check)?;
        self.device.use_setup(Setup::from_plan(plan.clone())?);
        self.device.load_weights(&reporter)?;
        start.open(plan, Some(self.socket()))
    }
}

impl Drop for Worker {
    /// Other threads share the inbox and outlive the worker, so the lock of a run that never began is taken from it.
    fn drop(&mut self) {
        self.device.shared.inbox().starting = None;
    }
}

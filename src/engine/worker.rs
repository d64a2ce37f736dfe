//! The worker's entry points and its main loop, which run on the device thread.
//!
//! A task is a tuning of scales or an export. The inbox is the state that this thread shares with the others.
//!
//! There are two kinds of worker. `loradeck train` makes one for a single run that it has prepared itself. The
//! workbench starts one as a detached process, which launches runs on command and exits when it has neither a run nor a
//! viewer.

use std::{
    cell::OnceCell,
    path::Path,
    sync::{Arc, mpsc::Sender},
    time::Duration,
};

use tracing::info;

use super::{
    accepted::Accepted,
    device_thread::DeviceThread,
    gpu_lock::GpuLock,
    jobs::Slot,
    link::{
        Socket,
        server::{self, Lifetime, Server},
    },
    log::Log,
    planner,
    protocol::{Event, Launch, VERSION, views::DataView},
    scheduler::Training,
    shared::{SharedState, WorkerHandle},
    supervisor::RunSupervisor,
};
use crate::{
    config::{Experiment, Setting, SliderSentences},
    error::{ErrorKind, Result, bail, without_panic},
    files::HeldFolder,
    session::{ChangedRewards, MemoryCheck, RunRequest, RunStart, Setup, write_slider_experiment},
    train::{
        Outcome, RunPlan, StopAt, TrainEvent, Trainer,
        folder::{self, RunLock},
    },
};

/// How often a run that is still loading is checked for a stop request.
const START_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// An idle worker is woken by any change, so this only has to be long.
const IDLE_WAIT: Duration = Duration::from_secs(3600);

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
        Self::listening(Socket::private()?, Lifetime::OneRun)
    }

    /// Starts the log and the server thread.
    fn listening(socket: Socket, lifetime: Lifetime) -> Result<Self> {
        let log = Log::start();
        info!(pid = std::process::id(), version = %VERSION, "worker started");

        let shared = Arc::new(SharedState::default());
        let server = Server::start(socket.clone(), shared.clone(), lifetime)?;
        Ok(Self { device: DeviceThread::new(shared), socket, log, _server: server })
    }

    /// A handle by which other threads of this process can reach the worker.
    pub fn handle(&self) -> WorkerHandle {
        WorkerHandle(self.device.shared.clone())
    }

    pub fn socket(&self) -> &Path {
        self.socket.path()
    }

    /// Watches a run that this process has locked and is loading. If it is asked to stop before [`Self::expect_run`],
    /// `on_stop` is called and the process ends, since there is nothing to save and a download may take long.
    pub fn watch_start(&self, lock: Arc<RunLock>, on_stop: impl FnOnce() + Send + 'static) {
        let shared = self.device.shared.clone();
        let socket = self.socket.clone();
        shared.inbox().starting = Some(lock);

        std::thread::spawn(move || {
            loop {
                std::thread::sleep(START_POLL_INTERVAL);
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
        self.device.shared.change(|inbox| {
            inbox.running = true;
            inbox.starting = None;
        });
    }

    /// Starts the planner thread, which may reuse the current config.
    fn start_planner(&self) {
        let shared = self.device.shared.clone();
        let last = self.device.accepted().cloned();
        std::thread::spawn(move || planner::run(&shared, last));
    }

    /// Trains a run whose weights and data the caller has loaded. Viewers can attach to it, and `listener` is sent
    /// everything that the trainer reports.
    pub fn train_prepared(
        mut self,
        trainer: Trainer,
        plan: RunPlan,
        stop_at: Option<StopAt>,
        listener: Sender<TrainEvent>,
    ) -> Result<Outcome> {
        info!("loaded the data, and the weights on {}", plan.placement);
        self.device.shared.publish(Event::Data(DataView::of(&plan).into()));
        self.device.use_config(Accepted::new(Setup::of_plan(plan))?);
        self.start_planner();

        let outcome = self.train(trainer, stop_at, Some(listener))?;
        self.finish_last_jobs();
        Ok(outcome)
    }

    /// Finishes the run's last sample, and any task that a viewer has begun, before the process ends. A signal does not wait.
    fn finish_last_jobs(&mut self) {
        let handle = self.handle();
        let mut is_stopped = || handle.signal().is_some();
        while self.device.jobs.is_running(Slot::Sample) || self.device.jobs.is_running(Slot::Task) {
            if is_stopped() {
                return;
            }
            let has_worked = self.device.work(Training::Absent, &mut is_stopped);
            if !has_worked {
                return;
            }
        }
    }

    /// Trains until the run ends, and meanwhile writes the log to the run's folder.
    fn train(
        &mut self,
        trainer: Trainer,
        stop_at: Option<StopAt>,
        listener: Option<Sender<TrainEvent>>,
    ) -> Result<Outcome> {
        let ordinal = self.device.accepted().and_then(|accepted| accepted.setup.placement.ordinal);
        if let Some(accepted) = self.device.accepted() {
            // The viewers' configs take these commits on the hub, since this run's adapter will be in their mix.
            self.device.shared.inbox().run_commits = accepted.setup.experiment.commits.clone();
        }
        // This tells a queue to start no second run on the GPU.
        let _gpu = ordinal.and_then(GpuLock::take);
        let _log_file = self.log.write_to_run(trainer.folder());
        RunSupervisor::run(&mut self.device, trainer, stop_at, listener)
    }

    /// Serves viewers on `socket`, and returns the number of the signal that stopped it. The server thread ends the
    /// process if there is neither a viewer nor a run.
    pub fn serve(socket: Socket) -> Result<i32> {
        let mut worker = Self::listening(socket, Lifetime::UntilIdle)?;
        worker.start_planner();
        let shared = worker.device.shared.clone();
        let handle = worker.handle();

        loop {
            let inbox_version = shared.inbox_version();
            if let Some(signal) = handle.signal() {
                return Ok(signal);
            }

            if let Some(launch) = worker.take_config_and_launch() {
                worker.launch(launch);
                continue;
            }

            let mut is_stopped = || handle.signal().is_some();
            let has_worked = worker.device.work(Training::Absent, &mut is_stopped);
            if !has_worked {
                shared.wait_for_device_work(inbox_version, IDLE_WAIT);
            }
        }
    }

    /// Switches to any config that the planner has accepted, and takes the launch that waits, unless the planner is busy.
    /// Commands for a run that has ended are dropped.
    ///
    /// A task holds its model's weights, so whatever may load other weights waits for its end.
    fn take_config_and_launch(&mut self) -> Option<Launch> {
        let has_task = self.device.jobs.is_running(Slot::Task);
        let mut inbox = self.device.shared.inbox();
        let launch = if has_task || inbox.awaits_planner() { None } else { inbox.launch.take() };
        let accepted = inbox.accepted.take_if(|accepted| !has_task || self.device.has_model_of(accepted));

        inbox.running = launch.is_some();
        inbox.stop = false;
        inbox.paused = false;
        inbox.edits.clear();
        drop(inbox);

        if let Some(accepted) = accepted {
            self.device.use_config(accepted);
        }
        launch
    }

    /// Starts or resumes a run, and trains until it ends. Afterwards the viewers' config applies again, since a resumed
    /// run brings its own.
    fn launch(&mut self, launch: Launch) {
        let shared = self.device.shared.clone();
        let mut config_of_viewers = self.device.accepted().cloned();
        let trains_that_config = matches!(launch, Launch::New { from: None, .. });

        match without_panic(|| self.start_run(launch)) {
            // A run's failure reaches the viewers in its `RunView`.
            Ok(trainer) => {
                // If a branch on the hub has moved, the run has the viewers' config at the commits that its adapter needs.
                // The viewers' own copy is then outdated, and is not restored.
                if trains_that_config
                    && let Some(of_run) = self.device.accepted()
                    && let Some(of_viewers) = &config_of_viewers
                    && !of_viewers.setup.is_at_commits_of(&of_run.setup.experiment)
                {
                    config_of_viewers = None;
                }
                let _ = self.train(trainer, None, None);
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => info!("the launch was cancelled"),
            Err(error) => shared.alert(error),
        }

        shared.change(|inbox| {
            // A config that has been accepted during the run is newer, and stays.
            if inbox.accepted.is_none() {
                inbox.accepted = config_of_viewers;
            }
        });
    }

    /// Plans the run, loads its weights unless the current ones fit, and opens its folder.
    fn start_run(&mut self, launch: Launch) -> Result<Trainer> {
        let shared = self.device.shared.clone();
        // The reporter is needed to claim the run's folder, and from then on it also looks there for a stop request.
        let claimed_folder = OnceCell::<HeldFolder>::new();
        let is_stopped =
            || shared.inbox().stop || claimed_folder.get().is_some_and(|run| folder::stop_is_requested(run));
        let reporter = shared.reporter(Event::Loading).cancelling_when(is_stopped);

        // A refusal names the command that starts the run all the same.
        let memory_check = match launch {
            Launch::New { ignore_memory: true, .. } => MemoryCheck::Ignore,
            Launch::New { .. } => MemoryCheck::Refuse("`:train anyway`"),
            Launch::Slider(_) | Launch::TrainFile(_) => MemoryCheck::Refuse("`loradeck train --ignore-memory`"),
            Launch::Resume(_) => MemoryCheck::Refuse("`loradeck resume --ignore-memory`"),
        };
        // These runs are for the mix, whose model may be another than the config's.
        let is_for_mix = matches!(launch, Launch::Slider(_) | Launch::TrainFile(_));
        let start = RunStart::claim(self.request_for(launch)?, &reporter)?;
        claimed_folder.get_or_init(|| start.lock.folder.clone());

        let of_mix = self.device.loaded.as_ref().map(|loaded| &loaded.accepted);
        let reused = if is_for_mix { of_mix } else { self.device.accepted() };
        let plan = start.plan(reused.map(|accepted| &accepted.setup), memory_check)?;
        self.device.use_config(Accepted::new(Setup::of_plan(plan.clone()))?);
        self.device.load_weights(|_| start.load_weights(&plan))?;
        start.open(plan, Some(self.socket()))
    }

    /// Writes the experiment of a new slider, for the model and the chat template that the mix is used with.
    fn slider_experiment(&self, sentences: &SliderSentences) -> Result<Experiment> {
        let Some(loaded) = &self.device.loaded else {
            bail!("there is no model to train a slider on: fix the error in the config");
        };
        write_slider_experiment(&loaded.prompts.experiment, &loaded.adapted.model, sentences)
    }

    fn request_for(&self, launch: Launch) -> Result<RunRequest> {
        let from = match launch {
            Launch::Resume(run) => {
                return Ok(RunRequest::Resume { run, overrides: Vec::new(), changed_rewards: ChangedRewards::Refuse });
            }
            Launch::Slider(sentences) => {
                return Ok(RunRequest::New { experiment: self.slider_experiment(&sentences)?.into(), folder: None });
            }
            Launch::TrainFile(file) => {
                return Ok(RunRequest::New { experiment: Experiment::load(file)?.into(), folder: None });
            }
            Launch::New { from, .. } => from,
        };
        let Some(plan) = self.device.accepted().and_then(|accepted| accepted.setup.plan.as_ref()) else {
            bail!("there is no valid config to train with: fix the error in it, or open an experiment");
        };

        // The config may be held to the commits of an earlier run, and a new one takes the newest.
        let mut experiment = plan.experiment.at_no_commits();
        if let Some(from) = from {
            experiment = experiment.overridden([Setting::new("init_adapter", from.to_string_lossy())])?;
        }
        Ok(RunRequest::New { experiment: experiment.into(), folder: None })
    }
}

impl Drop for Worker {
    /// Other threads share the inbox and outlive the worker, so the lock of a run that never began is taken from it.
    fn drop(&mut self) {
        self.device.shared.inbox().starting = None;
    }
}

//! The link between a training run and the worker. The trainer calls it between layers and between steps. It publishes
//! the run's progress, passes on pauses, stops and live edits, and lends the device to the jobs.

use std::{
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant},
};

use tracing::{debug, error, info};

use super::{
    device_thread::DeviceThread,
    jobs::Slot,
    protocol::{Event, Phase, RunView, Severity},
    scheduler::Training,
    shared::SharedState,
};
use crate::{
    adapter::{Adapter, Registry, Scales},
    config::{Mix, MixEntry},
    error::Result,
    files::HeldFolder,
    infer::LiveAdapter,
    runs::{SliderRun, Status},
    train::{Outcome, StepRequest, StopAt, Supervisor, Throughput, TrainEvent, Trainer, folder},
};

/// The shortest time between two refreshes of the previews during training.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The largest share of a run's time that those refreshes may take.
const MAX_REFRESH_SHARE: f64 = 0.08;
/// How often the run's folder is checked for a stop request, which is how another host stops a run.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The worker's [`Supervisor`] for one run.
pub struct RunSupervisor<'a> {
    device: &'a mut DeviceThread,
    shared: Arc<SharedState>,
    /// It is sent a copy of everything that the trainer reports.
    listener: Option<Sender<TrainEvent>>,
    view: RunView,
    folder: HeldFolder,
    adapter: Arc<Adapter>,
    /// Scales that apply only the adapter in training, at 1.
    scales: Scales,
    /// The last version of the inbox in which a stop or a pause was looked for.
    seen_version: Option<u64>,
    next_refresh: Instant,
    /// While a refresh is under way, the scheduler's `urgent_time` at its start.
    urgent_time_at_refresh: Option<Duration>,
    next_poll: Instant,
    throughput: Throughput,
}

impl<'a> RunSupervisor<'a> {
    /// Adds the adapter in training to the mix, trains until the run ends, and publishes the outcome.
    pub fn run(
        device: &'a mut DeviceThread,
        trainer: Trainer,
        stop_at: Option<StopAt>,
        listener: Option<Sender<TrainEvent>>,
    ) -> Result<Outcome> {
        let mut supervisor = Self::new(device, &trainer, listener);
        supervisor.begin();
        let outcome = trainer.run(stop_at, &mut supervisor);
        supervisor.end(&outcome);
        outcome
    }

    fn new(device: &'a mut DeviceThread, trainer: &Trainer, listener: Option<Sender<TrainEvent>>) -> Self {
        let adapter = trainer.adapter();
        // The trainer reports the total with its config.
        let total_steps = 0;
        let mut view = RunView::new(trainer.folder().location(), Phase::Training, trainer.steps_done(), total_steps);
        view.data_hash = Some(trainer.data_hash().into());
        view.read_folder();

        Self {
            shared: device.shared.clone(),
            device,
            listener,
            view,
            folder: trainer.folder().clone(),
            // The adapter is alone in this registry, so it needs no name.
            scales: Scales::new(&Registry::new([("", &*adapter)])),
            adapter,
            seen_version: None,
            next_refresh: Instant::now(),
            urgent_time_at_refresh: None,
            next_poll: Instant::now(),
            throughput: Throughput::default(),
        }
    }

    /// The path of the run's folder, by which the mix refers to the adapter in training.
    fn path(&self) -> String {
        self.view.folder.to_string_lossy().into()
    }

    fn make_adapter_live(&mut self) {
        self.device.set_live(Some(LiveAdapter { path: self.path(), adapter: self.adapter.clone() }));
    }

    fn begin(&mut self) {
        // This clears the group of sampled replies that an earlier run may have left on screen.
        self.shared.publish(Event::Group(None));
        self.make_adapter_live();
        self.shared.edit_mixer_state(|state| add_run(&mut state.mix, &self.path()));
    }

    /// Shows the run's last weights and its outcome, and makes the mix read its adapter from disk from now on.
    fn end(&mut self, outcome: &Result<Outcome>) {
        let status = match outcome {
            Ok(Outcome::Finished) => Status::Finished,
            Ok(Outcome::Stopped) => Status::Stopped,
            Err(error) => {
                error!("the run failed: {}", error.headline());
                self.view.error = Some(error.to_string());
                Status::Failed
            }
        };

        self.follow_rename();
        self.refresh_previews();
        if self.device.has_new_modules() {
            // Their weights are about to be replaced by a checkpoint's.
            self.finish_sample();
        }
        self.device.set_live(None);
        self.view.read_folder();
        // A run that has saved nothing has no adapter for the mix to read.
        if self.view.checkpoints.is_empty() {
            let path = self.path();
            self.shared.edit_mixer_state(|state| state.mix.adapters.retain(|_, entry| entry.path != path));
        }

        self.view.seconds_left = None;
        self.set_phase(Phase::Ended(status));
    }

    fn finish_sample(&mut self) {
        let mut never_stopped = || false;
        while self.device.jobs.is_running(Slot::Sample) {
            let has_worked = self.device.work(Training::Absent, &mut never_stopped);
            if !has_worked {
                return;
            }
        }
    }

    /// Looks at the run's folder, unless that has just been done.
    fn poll_folder(&mut self) {
        if Instant::now() < self.next_poll {
            return;
        }
        self.next_poll = Instant::now() + POLL_INTERVAL;

        self.follow_rename();
        if self.view.phase != Phase::Stopping && folder::stop_is_requested(&self.folder) {
            info!("found a stop request in the run's folder");
            self.shared.change(|inbox| inbox.stop = true);
        }
    }

    /// If the run's folder has been renamed, gives the viewers and the mix its new name.
    fn follow_rename(&mut self) {
        let location = self.folder.location();
        if location == self.view.folder {
            return;
        }
        info!("the run's folder is now {}", location.display());

        let old_path = self.path();
        self.view.folder = location;
        self.make_adapter_live();
        self.shared.edit_mixer_state(|state| {
            for entry in state.mix.adapters.values_mut() {
                if entry.path == old_path {
                    entry.path = self.path();
                }
            }
        });
        self.publish_view();
    }

    /// Takes what the inbox has for the run: a stop, a pause or its end, and newer probes (the prompts for previews).
    fn follow_inbox(&mut self) {
        let inbox = self.shared.inbox();
        let phase = if inbox.stop {
            Phase::Stopping
        } else if inbox.paused {
            Phase::Paused
        } else if self.view.phase == Phase::Paused {
            Phase::Training
        } else {
            self.view.phase
        };

        // A newer config waits until the run has ended, except for its probes, which apply at once.
        if let Some(newer) = &inbox.accepted
            && let Some(loaded) = &mut self.device.loaded
            && loaded.adapted.model.name() == newer.setup.model.name()
        {
            loaded.accepted.probes.clone_from(&newer.probes);
        }

        drop(inbox);
        self.set_phase(phase);
    }

    /// Sets the run's phase, and publishes its view.
    fn set_phase(&mut self, phase: Phase) {
        if self.view.phase != phase {
            debug!(step = self.view.step, "phase: {phase:?}");
        }
        self.view.phase = phase;
        self.publish_view();
    }

    fn publish_view(&self) {
        self.shared.publish(Event::Run(self.view.clone().into()));
    }

    /// Asks for the sample and the previews with the adapter's current weights, if any viewer is connected.
    fn refresh_previews(&mut self) {
        if !self.shared.has_viewers() {
            return;
        }
        if let Some(accepted) = self.device.accepted() {
            self.view.memory = Some(accepted.setup.placement.used_memory());
            self.view.gpu = accepted.setup.placement.gpu();
        }
        self.device.refresh(&self.scales, self.view.step);
    }
}

/// Puts a run's adapter first in the mix, unless it is there. Two adapters for the same task would add up, so the others
/// are muted until the user unmutes them. A slider from words is meant to be added to them, and mutes only its own earlier runs.
fn add_run(mix: &mut Mix, path: &str) {
    if mix.adapters.values().any(|entry| entry.path == path) {
        return;
    }

    let train_file_of_slider = |path: &str| SliderRun::of_adapter(path).map(|run| run.train_file);
    let slider_file = train_file_of_slider(path);
    for entry in mix.adapters.values_mut() {
        if slider_file.is_none() || train_file_of_slider(&entry.path) == slider_file {
            entry.muted = true;
            entry.solo = false;
        }
    }

    // An adapter that is still solo would silence the new one, unless that is solo too.
    let solo = mix.adapters.values().any(|entry| entry.solo);
    mix.adapters.shift_insert(0, mix.name_for(path), MixEntry { solo, ..MixEntry::new(path) });
}

impl Supervisor for RunSupervisor<'_> {
    /// Runs the jobs that are due, and waits while the run is paused. Returns whether the run is to stop.
    fn between_layers(&mut self) -> bool {
        loop {
            self.poll_folder();
            let version = self.shared.inbox_version();
            if self.seen_version != Some(version) {
                self.seen_version = Some(version);
                self.follow_inbox();
            }

            let training = match self.view.phase {
                Phase::Stopping => return true,
                Phase::Paused => Training::Absent,
                _ => Training::Waiting,
            };
            // A job's step may outlast the interval, so the folder is looked at between its layers too.
            let mut is_stopped = || Instant::now() >= self.next_poll && folder::stop_is_requested(&self.folder);
            let has_worked = self.device.work(training, &mut is_stopped);
            if has_worked {
                continue;
            }

            if training == Training::Waiting {
                return false;
            }
            self.shared.wait_for_device_work(version, POLL_INTERVAL);
        }
    }

    fn before_step(&mut self) -> StepRequest {
        let is_refreshing = self.urgent_time_at_refresh.is_some();
        let is_refresh_due = self.shared.has_viewers() && !is_refreshing && Instant::now() >= self.next_refresh;
        if is_refresh_due {
            self.refresh_previews();
            self.urgent_time_at_refresh = Some(self.device.jobs.urgent_time);
        }

        // The refresh's jobs are urgent, so they run in this call, and only long reasoning goes on beside later steps. The
        // longer they take, the later the next refresh is.
        let stop = self.between_layers();
        if !self.device.jobs.has_lengthy_job()
            && let Some(urgent_time_before) = self.urgent_time_at_refresh.take()
        {
            let cost = self.device.jobs.urgent_time - urgent_time_before;
            self.next_refresh = Instant::now() + MIN_REFRESH_INTERVAL.max(cost.div_f64(MAX_REFRESH_SHARE));
        }

        if self.view.phase == Phase::Evaluating {
            self.set_phase(Phase::Training);
        }
        let edits = std::mem::take(&mut self.shared.inbox().edits);
        StepRequest { stop, edits, wants_diagnostics: is_refresh_due }
    }

    fn on_event(&mut self, event: TrainEvent) {
        if let Some(listener) = &self.listener {
            // A listener that has gone wants nothing more.
            let _ = listener.send(event.clone());
        }

        let Self { shared, view, throughput, .. } = self;
        match event {
            TrainEvent::Step { step, loss, reward, tokens, time, diagnostics } => {
                debug!(step, loss, tokens, ?time, "finished a step");
                throughput.add(time, tokens);
                view.step = step;
                view.loss = loss.or(view.loss);
                view.reward = reward;
                view.tokens_per_second = Some(throughput.tokens_per_second());
                view.seconds_left = Some(throughput.seconds_for(view.total.saturating_sub(step)));
                if let Some(diagnostics) = diagnostics {
                    shared.publish(Event::StepDiagnostics(diagnostics));
                }
            }
            TrainEvent::Config(experiment, schedule) => {
                view.total = schedule.total;
                view.metric = experiment.train.metric_for_best_model.clone();
                shared.publish(Event::RunConfig { experiment, steps_per_epoch: schedule.steps_per_epoch });
            }
            TrainEvent::Group(group) => shared.publish(Event::Group(Some(group))),
            TrainEvent::Evaluating if view.phase == Phase::Training => view.phase = Phase::Evaluating,
            TrainEvent::Saved(folder) => {
                // A run whose folder was deleted is saved in a new one.
                self.folder = folder;
                view.read_folder();
                info!("finished saving; the checkpoints on disk are of steps {:?}", view.checkpoints);
            }
            // The trainer has written its notices to the log itself.
            TrainEvent::Notice(notice) => shared.publish_notice(Severity::Info, None, notice),
            TrainEvent::Warning(warning) => shared.publish_notice(Severity::Error, None, warning),
            TrainEvent::Evaluating | TrainEvent::Row(_) => {}
        }
        self.publish_view();
    }
}

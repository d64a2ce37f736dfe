//! The link between a training run and the worker. The trainer calls it between layers and between steps. It publishes
//! the run's progress, passes on pauses, stops and live edits, and lends the device to viewers' previews.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use tracing::{debug, error, info};

use super::{
    device_thread::DeviceThread,
    preview_context::PreviewContext,
    protocol::{Event, Phase, RunView, Severity},
};
use crate::{
    adapter::{Adapter, Registry, Scales},
    config::MixEntry,
    error::{Result, without_panic},
    files::HeldFolder,
    runs::Status,
    train::{Outcome, StepRequest, StopAt, Supervisor, Throughput, TrainEvent, Trainer, folder},
};

/// The shortest time between two refreshes of the previews during training.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The largest share of a run's time that those refreshes may take.
const MAX_REFRESH_SHARE: f64 = 0.08;
/// How often the run's folder is checked for a stop request, which is how another host stops a run.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The longest that training waits for generation at a time.
const MAX_GENERATION_TURN: Duration = Duration::from_secs(1);

/// The worker's [`Supervisor`] for one run.
pub struct RunSupervisor<'a> {
    device: &'a mut DeviceThread,
    on_event: &'a mut dyn FnMut(&TrainEvent),
    view: RunView,
    /// Scales that apply only the adapter in training, at 1.
    scales: Scales,
    folder: HeldFolder,
    adapter: Arc<Adapter>,
    /// The path of the run's folder, by which the mix refers to the adapter in training.
    path: String,
    /// The last version of the inbox whose requests have been served.
    served_version: u64,
    next_refresh: Instant,
    next_poll: Instant,
    /// The moment at which training and generation have had the device equally long. Generation is owed the time since.
    even_at: Instant,
    throughput: Throughput,
}

impl<'a> RunSupervisor<'a> {
    /// Adds the adapter in training to the mix, trains until the run ends, and publishes the outcome.
    pub fn run(
        device: &'a mut DeviceThread,
        trainer: Trainer,
        stop_at: Option<StopAt>,
        on_event: &'a mut dyn FnMut(&TrainEvent),
    ) -> Result<Outcome> {
        let adapter = trainer.adapter();
        let path = trainer.folder().location().to_string_lossy().into_owned();
        let now = Instant::now();
        let view = RunView {
            data_hash: Some(trainer.data_hash().into()),
            ..RunView::new(trainer.folder().location(), Phase::Training, trainer.steps_done(), 0)
        };
        let scales = Scales::new(&Registry::new([("", &*adapter)]));
        let mut supervisor = Self {
            device,
            on_event,
            view,
            scales,
            folder: trainer.folder().clone(),
            adapter: adapter.clone(),
            path: path.clone(),
            served_version: 0,
            next_refresh: now,
            next_poll: now,
            even_at: now,
            throughput: Throughput::default(),
        };
        supervisor.view.read_folder();
        supervisor.device.shared.publish(Event::Group(None));
        supervisor.set_live(Some((path.clone(), adapter)));
        supervisor.device.shared.edit_mixer_state(|mixer_state| {
            if mixer_state.mix.adapters.values().all(|entry| entry.path != path) {
                // Two adapters for the same task would add up, so the others are muted until the user unmutes them.
                for entry in mixer_state.mix.adapters.values_mut() {
                    (entry.muted, entry.solo) = (true, false);
                }
                mixer_state.mix.adapters.shift_insert(0, mixer_state.mix.name_for(&path), MixEntry::new(&path));
            }
        });
        let outcome = trainer.run(stop_at, &mut supervisor);
        if let Err(error) = &outcome {
            error!("the run failed: {}", error.headline());
        }
        let status = outcome.as_ref().map_or(Status::Failed, |outcome| {
            if *outcome == Outcome::Finished { Status::Finished } else { Status::Stopped }
        });
        supervisor.follow_rename();
        let path = supervisor.path.clone();
        supervisor.refresh_previews();
        supervisor.set_live(None);
        supervisor.view.read_folder();
        if supervisor.view.checkpoints.is_empty() {
            supervisor
                .device
                .shared
                .edit_mixer_state(|mixer_state| mixer_state.mix.adapters.retain(|_, entry| entry.path != path));
        }
        supervisor.view.error = outcome.as_ref().err().map(ToString::to_string);
        supervisor.view.seconds_left = None;
        supervisor.set_phase(Phase::Ended(status));
        outcome
    }

    /// Makes the run's path in the mix stand for the adapter in memory, or with `None` for the files on disk again.
    fn set_live(&mut self, live: Option<(String, Arc<Adapter>)>) {
        if let Some(loaded) = &mut self.device.loaded {
            loaded.adapted.set_live(live.map(|(path, adapter)| crate::infer::LiveAdapter { path, adapter }));
            loaded.previews.invalidate_adapter(&self.path, &self.device.shared);
            loaded.mix_is_stale = true;
        }
    }

    /// If the run's folder has been renamed, gives viewers and the mix its new name.
    fn follow_rename(&mut self) {
        let location = self.folder.location();
        if location == self.view.folder {
            return;
        }
        info!("the run's folder is now {}", location.display());
        let old_path = std::mem::replace(&mut self.path, location.to_string_lossy().into());
        self.view.folder = location;
        self.set_live(Some((self.path.clone(), self.adapter.clone())));
        self.device.shared.edit_mixer_state(|mixer_state| {
            for entry in mixer_state.mix.adapters.values_mut().filter(|entry| entry.path == old_path) {
                entry.path.clone_from(&self.path);
            }
        });
        self.set_phase(self.view.phase);
    }

    /// Sets the run's phase, and publishes its view.
    fn set_phase(&mut self, phase: Phase) {
        if self.view.phase != phase {
            debug!(step = self.view.step, "phase: {phase:?}");
        }
        self.view.phase = phase;
        self.device.shared.publish(Event::Run(self.view.clone().into()));
    }

    /// Gives the chat, the server and the Results view as much time as training has had since their last turn, if they
    /// want it.
    fn let_generate(&mut self) {
        let start = Instant::now();
        let Some(owed) = start.checked_duration_since(self.even_at) else { return };
        let until = start + owed.min(MAX_GENERATION_TURN);
        self.device.generate(self.served_version, Some(until));
        let end = Instant::now();
        self.even_at = end + end.saturating_duration_since(until);
    }

    fn has_viewers(&self) -> bool {
        self.device.shared.viewers.load(SeqCst) > 0
    }

    /// Recomputes the sample and the previews with the adapter's current weights, if any viewer is connected.
    fn refresh_previews(&mut self) {
        let start = Instant::now();
        let shared = self.device.shared.clone();
        let has_viewers = self.has_viewers();
        let Some(loaded) = self.device.loaded.as_mut().filter(|_| has_viewers) else { return };
        self.view.memory = Some(loaded.setup.placement.used_memory());
        self.view.gpu = loaded.setup.placement.gpu();
        loaded.previews.invalidate_adapter(&self.path, &shared);
        if loaded.setup.model.graph_source.is_some() {
            loaded.previews.invalidate_base();
        }
        let context = PreviewContext {
            shared: &shared,
            inbox_version: shared.inbox_version(),
            setup: &loaded.setup,
            adapted: &loaded.adapted,
            mixer_state: &Default::default(),
        };
        // A sample that fails or is interrupted is tried again at the next refresh.
        let _ = without_panic(|| loaded.previews.sample(&context, &self.scales, self.view.step));
        self.device.serve_requests(shared.inbox_version(), false);
        self.next_refresh = Instant::now() + MIN_REFRESH_INTERVAL.max(start.elapsed().div_f64(MAX_REFRESH_SHARE));
    }
}

impl Supervisor for RunSupervisor<'_> {
    fn between_layers(&mut self) -> bool {
        let shared = self.device.shared.clone();
        loop {
            if Instant::now() >= self.next_poll {
                self.next_poll = Instant::now() + STOP_POLL_INTERVAL;
                self.follow_rename();
                if folder::stop_is_requested(&self.folder) && self.view.phase != Phase::Stopping {
                    info!("found a stop request in the run's folder");
                    shared.change(|inbox| inbox.stop = true);
                }
            }
            let inbox_version = shared.inbox_version();
            if inbox_version == self.served_version && self.view.phase != Phase::Paused {
                if self.view.phase != Phase::Stopping {
                    self.let_generate();
                }
                return self.view.phase == Phase::Stopping;
            }
            let (stop, paused) = {
                let mut inbox = shared.inbox();
                // A newer setup waits until the run has ended, except for its probes, which apply at once.
                if let Some((loaded, newer)) = self
                    .device
                    .loaded
                    .as_mut()
                    .zip(inbox.setup.as_mut())
                    .filter(|(loaded, newer)| loaded.setup.model.name() == newer.model.name())
                {
                    loaded.setup.probes.clone_from(&newer.probes);
                }
                (inbox.stop, inbox.paused)
            };
            match (stop, paused, self.view.phase) {
                (true, ..) => self.set_phase(Phase::Stopping),
                (_, true, _) => self.set_phase(Phase::Paused),
                (.., Phase::Paused) => self.set_phase(Phase::Training),
                _ => {}
            }
            if std::mem::replace(&mut self.served_version, inbox_version) != inbox_version && !stop {
                self.device.serve_requests(inbox_version, paused);
            }
            if paused && !stop && !self.device.generate(inbox_version, Some(Instant::now() + STOP_POLL_INTERVAL)) {
                shared.wait(inbox_version, STOP_POLL_INTERVAL);
            }
        }
    }

    fn before_step(&mut self) -> StepRequest {
        let due = Instant::now() >= self.next_refresh;
        if due {
            self.refresh_previews();
        }
        let stop = self.between_layers();
        if self.view.phase == Phase::Evaluating {
            self.set_phase(Phase::Training);
        }
        StepRequest {
            stop,
            edits: std::mem::take(&mut self.device.shared.inbox().edits),
            wants_diagnostics: due && self.has_viewers(),
        }
    }

    fn on_event(&mut self, event: TrainEvent) {
        (self.on_event)(&event);
        let shared = &self.device.shared;
        let view = &mut self.view;
        match event {
            TrainEvent::Step { step, loss, reward, tokens, time, diagnostics } => {
                debug!(step, loss, tokens, ?time, "finished a step");
                self.throughput.add(time, tokens);
                view.step = step;
                (view.loss, view.reward) = (loss.or(view.loss), reward);
                view.tokens_per_second = Some(self.throughput.tokens_per_second());
                view.seconds_left = Some(self.throughput.seconds_for(view.total.saturating_sub(step)));
                if let Some(diagnostics) = diagnostics {
                    shared.publish(Event::StepDiagnostics(diagnostics));
                }
            }
            TrainEvent::Config(experiment, plan) => {
                view.total = plan.total;
                view.metric = experiment.train.metric_for_best_model.clone();
                shared.publish(Event::RunConfig(experiment, plan.steps_per_epoch));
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
        self.set_phase(self.view.phase);
    }
}

//! The device thread's work for viewers: loading the weights when they are needed, applying the mix, and running tasks
//! and previews. The worker's main loop calls this when idle, and a run's supervisor calls it between layers.

use std::{sync::Arc, time::Instant};

use tracing::{error, info};

use super::{
    generation::Generation,
    loaded_model::LoadedModel,
    preview::Previews,
    protocol::{Event, Focus},
    setup::Setup,
    shared::SharedState,
};
use crate::{
    error::{ErrorKind, Result, without_panic},
    infer::AdaptedModel,
    report::Reporter,
};

/// The state of the thread that owns the device.
pub struct DeviceThread {
    pub shared: Arc<SharedState>,
    /// `None` until a config has been accepted.
    pub loaded: Option<LoadedModel>,
    pub generation: Generation,
}

impl DeviceThread {
    /// Switches to a new setup, and tells viewers. If its model is the current one, the adapters and previews are kept.
    pub fn use_setup(&mut self, setup: Setup) {
        setup.events().for_each(|event| self.shared.publish(event));
        self.shared.publish(Event::Ready(setup.model.compute().is_ok()));
        let kept = self.loaded.take().filter(|loaded| Arc::ptr_eq(&loaded.setup.model, &setup.model));
        if kept.is_none() {
            self.generation.leave_model();
        }
        self.loaded = Some(match kept {
            Some(loaded) => LoadedModel { setup, load_failed: false, ..loaded },
            None => LoadedModel {
                adapted: AdaptedModel::new(setup.model.clone()),
                setup,
                previews: Previews::default(),
                sets: Default::default(),
                row_probe: None,
                mix_is_stale: true,
                load_failed: false,
            },
        });
    }

    /// Loads the model's weights onto the device, unless they are there already.
    pub fn load_weights(&mut self, reporter: &dyn Reporter) -> Result<()> {
        let Some(loaded) = self.loaded.as_mut().filter(|loaded| loaded.setup.model.compute().is_err()) else {
            return Ok(());
        };
        let Setup { model, experiment, placement, .. } = &loaded.setup;
        info!("loading the weights on {placement}");
        let start = Instant::now();
        let bound = without_panic(|| crate::session::load_weights(model, experiment, placement, reporter))
            .map_err(|error| experiment.locate(error));
        if bound.is_ok() {
            info!("loaded the weights in {:.1?}", start.elapsed());
        }
        // Adapters that were read before the weights are on the CPU, so they must be loaded again.
        loaded.adapted = AdaptedModel::new(model.clone());
        loaded.mix_is_stale = true;
        loaded.load_failed = bound.as_ref().is_err_and(|error| error.kind() != ErrorKind::Cancelled);
        self.shared.publish(Event::Loading(None));
        self.shared.publish(Event::Ready(bound.is_ok()));
        bound
    }

    /// Generates until nothing is left to do, the inbox has changed since `inbox_version`, or `until` has passed. It
    /// takes at least one step, so that replies go on however often the inbox changes. Returns false if there was none
    /// to take.
    pub fn generate(&mut self, inbox_version: u64, until: Option<Instant>) -> bool {
        let mut has_stepped = false;
        while self.generation.step(self.loaded.as_ref(), &self.shared) {
            has_stepped = true;
            if self.shared.inbox_version() != inbox_version || until.is_some_and(|until| Instant::now() >= until) {
                break;
            }
        }
        has_stepped
    }

    /// Applies the mixer state, runs any pending task, and computes previews. The previews stop early if the inbox
    /// changes after `inbox_version`. `idle` says that no training is waiting, so there is time for the loss curve too.
    pub fn serve_requests(&mut self, inbox_version: u64, idle: bool) {
        let shared = self.shared.clone();
        let (mixer_state, task) = {
            let mut inbox = shared.inbox();
            let task = inbox.task.take();
            inbox.task_is_running = task.is_some();
            (inbox.mixer_state.clone(), task)
        };
        self.generation.take_commands(&shared);
        let is_wanted = matches!(mixer_state.focus, Focus::Mixer | Focus::Chat | Focus::Results)
            || task.is_some()
            || self.generation.is_serving();
        let needs_weights = |loaded: &LoadedModel| !loaded.load_failed && (loaded.setup.load || is_wanted);
        if !self.loaded.as_mut().is_some_and(|loaded| loaded.apply_mix(&mixer_state, &shared)) {
            // A rejected mix has been reverted, which changed the inbox. The task waits for the next call.
            let mut inbox = shared.inbox();
            inbox.task_is_running = false;
            inbox.task = inbox.task.take().or(task);
            return;
        }
        if self.loaded.as_ref().is_some_and(needs_weights) {
            let model = self.loaded.as_ref().map(|loaded| loaded.setup.model.clone());
            let is_superseded = || {
                shared
                    .inbox()
                    .setup
                    .as_ref()
                    .zip(model.as_ref())
                    .is_some_and(|(newer, model)| !Arc::ptr_eq(&newer.model, model))
            };
            let bound = self.load_weights(&shared.reporter(Event::Loading).cancelling_when(is_superseded));
            if let Some(error) = bound.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
                error!("cannot load the weights: {error}");
                shared.publish(Event::Problem(Some(error)));
            }
        }
        let Some(loaded) = self.loaded.as_mut().filter(|loaded| loaded.setup.model.compute().is_ok()) else {
            shared.inbox().task_is_running = false;
            return;
        };
        if loaded.apply_mix(&mixer_state, &shared) {
            self.generation.follow(loaded, &mixer_state, &shared);
            if let Some(task) = task {
                loaded.run_task(task, &shared);
            }
            loaded.update_previews(&shared, inbox_version, &mixer_state, idle && !self.generation.has_work());
        }
        shared.inbox().task_is_running = false;
    }
}

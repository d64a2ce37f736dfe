//! The device thread's work for viewers: it follows their commands by loading weights, applying the mix and starting jobs,
//! and it steps those jobs. The worker's main loop calls it when there is no run, and a run's supervisor between layers.
//!
//! The *inbox* holds what the viewers ask for. A *task* is a long job that a user starts by hand: tuning the sliders or
//! an export. A *probe* is a prompt on which the mix is previewed. `workspace.server` is the server of OpenAI's API.

use std::{sync::Arc, time::Instant};

use tracing::{error, info};

use super::{
    accepted::Accepted,
    jobs::{
        Jobs, Slot, Workspace, chat, curve, delta_norms, grid, preview, requests, results, sample, set_losses, tasks,
    },
    loaded_model::LoadedModel,
    protocol::{Event, Focus, MixerState},
    scheduler::Training,
    shared::SharedState,
};
use crate::{
    adapter::Scales,
    config::Mix,
    error::{Error, ErrorKind, Result, without_panic},
    infer::LiveAdapter,
    session::{Setup, load_weights},
    text::display_path,
};

/// The state of the thread that owns the device.
pub struct DeviceThread {
    pub shared: Arc<SharedState>,
    /// The config that a new run would train. It is `None` until one has been accepted.
    accepted: Option<Accepted>,
    /// The model that the mix is used on: the config's, or the one that the mix's runs were trained on.
    pub loaded: Option<LoadedModel>,
    /// The adapters for which that model has been chosen, with whether each is applied.
    model_chosen_for: Vec<(String, bool)>,
    pub jobs: Jobs,
    workspace: Workspace,
    /// The version of the inbox that the jobs are for, or `None` if something else has changed since they were started.
    followed_version: Option<u64>,
}

impl DeviceThread {
    pub fn new(shared: Arc<SharedState>) -> Self {
        let workspace = Workspace::new(shared.clone());
        Self {
            shared,
            accepted: None,
            loaded: None,
            model_chosen_for: Vec::new(),
            jobs: Jobs::new(Instant::now),
            workspace,
            followed_version: None,
        }
    }

    pub fn accepted(&self) -> Option<&Accepted> {
        self.accepted.as_ref()
    }

    /// Whether the model has modules from a graph.yaml, which have only one set of weights at a time.
    pub fn has_new_modules(&self) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.adapted.has_new_modules())
    }

    /// Whether this config is for the model that is loaded.
    pub fn has_model_of(&self, accepted: &Accepted) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| Arc::ptr_eq(&loaded.adapted.model, &accepted.setup.model))
    }

    /// Switches to a new config, and tells the viewers.
    pub fn use_config(&mut self, accepted: Accepted) {
        accepted.publish(&self.shared);
        self.accepted = Some(accepted.clone());

        let mix = self.shared.inbox().mixer_state.mix.clone();
        let for_mix = self.config_for(&mix, accepted);
        self.use_model(for_mix);
    }

    /// Switches models if the mix has other adapters now, and those need another. A task keeps its model to its end.
    fn follow_model_of_mix(&mut self, mix: &Mix) {
        if self.model_chosen_for == paths_and_whether_applied(mix) || self.jobs.is_running(Slot::Task) {
            return;
        }
        let Some(accepted) = self.accepted.clone() else { return };

        let for_mix = self.config_for(mix, accepted);
        if !self.has_model_of(&for_mix) {
            self.use_model(for_mix);
        }
    }

    /// The config with the model that the mix is to be used on. A run that is training keeps its own.
    fn config_for(&mut self, mix: &Mix, accepted: Accepted) -> Accepted {
        self.model_chosen_for = paths_and_whether_applied(mix);
        let is_running = self.shared.inbox().running;
        if is_running {
            return accepted;
        }

        let reporter = self.shared.reporter(Event::Loading);
        let loaded = self.loaded.as_ref().map(|loaded| &loaded.accepted.setup);
        match without_panic(|| accepted.on_model_of(mix, loaded, &reporter)) {
            Ok(for_runs) => for_runs.unwrap_or(accepted),
            Err(error) => {
                self.shared.alert(error.within("the model that the adapter was trained on cannot be used"));
                accepted
            }
        }
    }

    /// Puts the mix on the model of this config. If that is the current one, the adapters are kept.
    fn use_model(&mut self, accepted: Accepted) {
        self.followed_version = None;
        self.shared.publish(Event::Ready { is_ready: accepted.setup.model.has_weights() });

        // A config "is for runs" if it has the model that the mix's runs were trained on, in place of its own.
        let was_for_runs = self.loaded.as_ref().is_some_and(|loaded| loaded.accepted.is_for_runs);
        let has_been_told = was_for_runs && self.has_model_of(&accepted);
        if accepted.is_for_runs && !has_been_told {
            let model = display_path(accepted.setup.model.name().unwrap_or_default().as_ref());
            self.shared.inform(format_args!("the mix is used on {model}, which it was trained on"));
        }

        if self.has_model_of(&accepted)
            && let Some(loaded) = &mut self.loaded
        {
            loaded.reconfigure(accepted);
            return;
        }

        // The old model's memory is freed before the new one's weights are loaded.
        for slot in Slot::OF_MODEL {
            self.jobs.cancel(slot);
        }
        self.workspace.release_model();
        if let Some(server) = &mut self.workspace.server {
            // New requests get no model until the next one is offered.
            server.offer(None);
        }
        self.loaded = Some(LoadedModel::new(accepted));
        self.workspace.decoder.release_unusable();
    }

    /// Loads the model's weights onto the device by calling `load`, and tells the viewers how that has gone.
    pub fn load_weights(&mut self, load: impl FnOnce(&Setup) -> Result<()>) -> Result<()> {
        let Some(loaded) = &mut self.loaded else {
            return Ok(());
        };
        let setup = &loaded.accepted.setup;
        // The weights are there already, so the viewers need not be told, and the adapters can stay.
        if loaded.has_weights() {
            return load(setup);
        }

        info!("loading the weights on {}", setup.placement);
        let start = Instant::now();
        let result = without_panic(|| load(setup)).map_err(|error| setup.experiment.locate(error));
        match &result {
            Ok(()) => {
                info!("loaded the weights in {:.1?}", start.elapsed());
                // Adapters that were read before the weights are on the CPU, so they must be loaded again.
                loaded.adapted.forget_adapters();
            }
            Err(error) => loaded.has_failed_to_load = error.kind() != ErrorKind::Cancelled,
        }

        self.shared.publish(Event::Ready { is_ready: result.is_ok() });
        result
    }

    /// Makes a run's path in the mix stand for the adapter in memory, or with `None` for the files on disk again.
    pub fn set_live(&mut self, live: Option<LiveAdapter>) {
        if let Some(loaded) = &mut self.loaded {
            loaded.adapted.set_live(live);
        }
        self.followed_version = None;
    }

    /// Starts a new sample of the run, and previews with the adapter's current weights. `scales` apply that adapter alone.
    pub fn refresh(&mut self, scales: &Scales, step: usize) {
        if let Some(loaded) = &self.loaded {
            sample::start(&mut self.jobs, &mut self.workspace, &loaded.accepted, scales, step);
        }
        self.followed_version = None;
    }

    /// Follows any new commands, and takes one step of a job. Returns false if none was due.
    ///
    /// The step is abandoned between two layers if another command arrives, or once `is_stopped` holds.
    pub fn work(&mut self, training: Training, is_stopped: &mut dyn FnMut() -> bool) -> bool {
        let version = self.shared.inbox_version();
        if self.followed_version != Some(version) {
            self.followed_version = Some(version);
            self.follow_commands();
            // Following may change the inbox, and the caller must see a stop or a launch before any job goes on.
            return true;
        }

        requests::follow(&mut self.jobs, &mut self.workspace);
        self.workspace.decoder.release_unusable();

        let shared = &self.shared;
        let mut pause = || {
            let is_outdated = shared.inbox_version() != version || is_stopped();
            if is_outdated { Err(Error::cancelled()) } else { Ok(()) }
        };
        self.jobs.step(&mut self.workspace, training, &mut pause)
    }

    /// Brings the model, the mix and the jobs into line with what the inbox asks for now.
    fn follow_commands(&mut self) {
        let shared = self.shared.clone();
        let state = shared.inbox().mixer_state.clone();

        let server_command = shared.inbox().server_command.take();
        if let Some(command) = server_command {
            requests::carry_out(command, &mut self.workspace);
        }
        tasks::cancel_if_asked(&mut self.jobs, &shared);
        self.cancel_unwanted_jobs(&state);

        // Another mix could replace the weights of the new modules under the task. This is called again once it has
        // ended.
        if self.jobs.is_running(Slot::Task) && self.has_new_modules() {
            return;
        }

        self.follow_model_of_mix(&state.mix);
        // A mix that is refused is taken back if another may work. That changes the inbox, so this is called again.
        if self.apply_mix(&state).is_err() {
            return;
        }
        if self.needs_weights(&state) {
            self.load_weights_for_viewers();
            // Loading the weights has dropped the adapters, which are now read onto the device.
            if self.apply_mix(&state).is_err() {
                return;
            }
        }
        self.start_wanted_jobs(&state);
    }

    fn apply_mix(&mut self, state: &MixerState) -> Result<()> {
        let Some(loaded) = &mut self.loaded else {
            return Ok(());
        };
        loaded.apply_mix(&state.mix, &self.shared)?;
        loaded.adopt_prompts(&mut self.workspace.sets, &self.shared);
        Ok(())
    }

    /// The view whose contents are computed.
    fn watched_view(&self, state: &MixerState) -> Focus {
        if self.shared.has_viewers() { state.focus } else { Focus::Elsewhere }
    }

    fn cancel_unwanted_jobs(&mut self, state: &MixerState) {
        let view = self.watched_view(state);
        if view != Focus::Mixer || state.grid.is_some() {
            for slot in Slot::OF_MIXER {
                self.jobs.cancel(slot);
            }
            set_losses::stop(&mut self.workspace);
        }
        if view != Focus::Mixer || state.grid.is_none() {
            self.jobs.cancel(Slot::Grid);
        }
        if view != Focus::Targets {
            self.jobs.cancel(Slot::DeltaNorms);
        }
        if view != Focus::Results {
            self.jobs.cancel(Slot::Results);
        }
        // A reply goes on when its view is left.
        if self.shared.inbox().chat.is_none() {
            chat::stop(&mut self.jobs);
        }
    }

    /// Whether the weights should be loaded now: they are not there, have not failed to load, and have a use.
    fn needs_weights(&self, state: &MixerState) -> bool {
        let Some(loaded) = &self.loaded else {
            return false;
        };
        if loaded.has_weights() || loaded.has_failed_to_load {
            return false;
        }

        let view_needs_them = matches!(state.focus, Focus::Mixer | Focus::Chat | Focus::Results);
        let has_task = self.shared.inbox().task.is_some();
        loaded.accepted.preloads_weights || view_needs_them || has_task || self.workspace.server.is_some()
    }

    /// Loads the weights, unless a config with another model arrives meanwhile.
    fn load_weights_for_viewers(&mut self) {
        let shared = self.shared.clone();
        let result = self.load_weights(|Setup { model, experiment, placement, .. }| {
            let is_superseded = || {
                let inbox = shared.inbox();
                inbox.accepted.as_ref().is_some_and(|newer| !Arc::ptr_eq(&newer.setup.model, model))
            };
            let reporter = shared.reporter(Event::Loading).cancelling_when(is_superseded);
            load_weights(model, experiment, placement, &reporter)
        });

        if let Err(error) = result
            && error.kind() != ErrorKind::Cancelled
        {
            error!("cannot load the weights: {error}");
            shared.publish(Event::Problem(Some(error)));
        }
    }

    fn start_wanted_jobs(&mut self, state: &MixerState) {
        let view = self.watched_view(state);
        let Self { shared, loaded, jobs, workspace, .. } = self;
        let Some(loaded) = loaded else {
            // A task waits for a model only as long as one is on its way.
            let mut inbox = shared.inbox();
            let is_model_coming = inbox.accepted.is_some() || inbox.awaits_planner();
            if !is_model_coming {
                inbox.task = None;
            }
            return;
        };
        if !loaded.has_weights() {
            if loaded.has_failed_to_load {
                shared.inbox().task = None;
            }
            return;
        }

        tasks::follow(jobs, workspace, loaded);

        let needs_base = view != Focus::Elsewhere || workspace.server.is_some();
        if needs_base && let Err(error) = without_panic(|| loaded.prepare_base()) {
            shared.alert(error);
            return;
        }
        if let Some(server) = &mut workspace.server {
            server.offer(Some(loaded.catalog(shared)));
        }
        match view {
            Focus::Mixer => match &state.grid {
                Some(request) => grid::follow(jobs, shared, loaded, state, request),
                None => follow_mixer(jobs, workspace, loaded, state),
            },
            Focus::Targets => delta_norms::follow(jobs, &loaded.adapted),
            Focus::Results => results::follow(jobs, workspace, loaded),
            Focus::Chat => {
                let conversation = shared.inbox().chat.clone();
                if let Some(conversation) = conversation {
                    chat::follow(jobs, workspace, loaded, &conversation, state.mix_hash());
                }
            }
            Focus::Elsewhere => {}
        }
    }
}

/// The path of each of a mix's adapters, with whether it is applied.
fn paths_and_whether_applied(mix: &Mix) -> Vec<(String, bool)> {
    mix.adapters.values().map(|entry| (entry.path.clone(), mix.is_applied(entry))).collect()
}

fn follow_mixer(jobs: &mut Jobs, workspace: &mut Workspace, loaded: &mut LoadedModel, state: &MixerState) {
    set_losses::follow(jobs, workspace, loaded, state);

    let reporter = workspace.shared.reporter(Event::Loading);
    match without_panic(|| loaded.chosen_probe(state, &mut workspace.sets, &reporter)) {
        Ok(Some(probe)) => {
            preview::follow(jobs, workspace, loaded, state, &probe);
            curve::follow(jobs, loaded, state, &probe);
        }
        // There is no probe, or it cannot be made.
        none_or_error => {
            jobs.cancel(Slot::Preview);
            jobs.cancel(Slot::Curve);
            preview::show_none(workspace, state.state_hash(), loaded.probes().len(), none_or_error.err());
        }
    }
}

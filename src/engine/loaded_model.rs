//! The model that the device thread is working with, and the operations that viewers ask of it: applying a mix of
//! adapters, previews, exports and the search for scales.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use tracing::{error, info};

use super::{
    preview::Previews,
    preview_context::PreviewContext,
    protocol::{Event, Focus, MixerState, Preview, RowProbe, Severity, Task},
    set_losses::MixerSet,
    sets::{SetCache, find_set, list_sets},
    setup::Setup,
    shared::SharedState,
    tuning::tune,
    views::AdapterView,
};
use crate::{
    error::{ErrorKind, Result, input_error, without_panic},
    export::export,
    infer::{AdaptedModel, Probe, warn_of_other_prompts},
    runs::warn_of_repeated_adapters,
};

/// A setup with its loaded adapters and its cached previews. The base weights are loaded only when they are needed.
pub struct LoadedModel {
    pub setup: Setup,
    pub adapted: AdaptedModel,
    pub previews: Previews,
    pub sets: SetCache,
    /// The row that is the Mixer's probe, with its tokens. They are kept because an edit of its file may move the row.
    pub row_probe: Option<(RowProbe, Probe)>,
    /// Whether the mix must be applied again even if it has not changed.
    pub mix_is_stale: bool,
    /// Whether loading the weights failed. It is not tried again until the config changes or a run is launched.
    pub load_failed: bool,
}

impl LoadedModel {
    /// Loads the adapters of the mixer state and sets their scales. If that fails, it tells viewers why, reverts the
    /// shared mix, and returns false.
    pub fn apply_mix(&mut self, mixer_state: &MixerState, shared: &SharedState) -> bool {
        if !self.mix_is_stale && self.adapted.mix == mixer_state.mix {
            return true;
        }
        let registry = self.adapted.scales.registry().clone();
        let modules = self.adapted.base_version();
        let applied = without_panic(|| self.adapted.apply(&mixer_state.mix, &shared.reporter(Event::Loading)));
        if self.adapted.base_version() != modules {
            self.previews.invalidate_base();
        }
        shared.publish(Event::Loading(None));
        match &applied {
            Ok(()) => {}
            Err(error) => {
                // If there is no loaded mix to revert to, the requested one is retried without the adapter at fault.
                let blamed = error
                    .key()
                    .and_then(|key| key.strip_prefix("adapters."))
                    .filter(|_| self.mix_is_stale || self.adapted.mix.adapters.is_empty());
                let mut mix = if blamed.is_some() { mixer_state.mix.clone() } else { self.adapted.mix.clone() };
                if let Some(name) = blamed {
                    mix.adapters.shift_remove(name);
                }
                shared.notice(Severity::Error, error);
                shared.edit_mixer_state(|mixer_state| mixer_state.mix = mix);
                self.mix_is_stale &= blamed.is_some();
                return false;
            }
        }
        if std::mem::take(&mut self.mix_is_stale) || !Arc::ptr_eq(&registry, self.adapted.scales.registry()) {
            info!("the mix has the adapters {:?}", self.adapted.mix.adapters.keys());
            let reporter = shared.reporter(Event::Loading);
            warn_of_other_prompts(
                &self.setup.experiment.train,
                &self.adapted.mix,
                &self.setup.model.tokenizer,
                &reporter,
            );
            warn_of_repeated_adapters(&self.adapted.mix, &reporter);
            shared.publish(Event::Adapters(AdapterView::all(&self.adapted)));
        }
        shared.publish(Event::Reports(self.adapted.reports.clone()));
        true
    }

    /// The sets whose losses the Mixer shows.
    fn mixer_sets(&mut self, shared: &SharedState) -> Vec<MixerSet> {
        let sets = list_sets(&self.setup, &self.adapted.mix);
        self.sets.keep_only(&sets);
        let shown = sets.iter().filter(|set| set.is_in_mixer);
        shown.map(|set| (set.name.clone(), set.version, self.sets.load(set, &self.setup, shared))).collect()
    }

    fn row_probe(&mut self, row: &RowProbe, shared: &SharedState) -> Result<Probe> {
        if let Some((_, probe)) = self.row_probe.as_ref().filter(|(known, _)| known == row) {
            return Ok(probe.clone());
        }
        let sets = list_sets(&self.setup, &self.adapted.mix);
        let data = self.sets.load(find_set(&sets, Some(&row.set))?, &self.setup, shared)?.data;
        let sequence = (row.sequence < data.len()).then(|| data.sequence(row.sequence));
        let sequence = sequence
            .ok_or_else(|| input_error!("that row is no longer in {}: choose another in the Results view", row.set))?;
        Ok(self.row_probe.insert((row.clone(), Probe::from_sequence(&row.input, sequence))).1.clone())
    }

    /// Computes and publishes what the Mixer shows, the quickest first. Only the probe is computed unless `idle`.
    fn update_mixer(
        &mut self,
        shared: &SharedState,
        inbox_version: u64,
        mixer_state: &MixerState,
        idle: bool,
    ) -> Result<()> {
        let row = mixer_state.row.as_ref().map(|row| self.row_probe(row, shared)).transpose()?;
        let context = PreviewContext { shared, inbox_version, setup: &self.setup, adapted: &self.adapted, mixer_state };
        self.previews.preview(&context, row)?;
        let sets = self.mixer_sets(shared);
        let context = PreviewContext { shared, inbox_version, setup: &self.setup, adapted: &self.adapted, mixer_state };
        self.previews.set_losses.update(&context, &sets, idle, false)?;
        if idle {
            self.previews.curve(&context)?;
            self.previews.set_losses.update(&context, &sets, idle, true)?;
        }
        Ok(())
    }

    /// Computes and publishes what the view on screen shows, until the inbox changes after `inbox_version`. `idle` says
    /// that no training is waiting.
    pub fn update_previews(&mut self, shared: &SharedState, inbox_version: u64, mixer_state: &MixerState, idle: bool) {
        let result = without_panic(|| match mixer_state.focus {
            _ if shared.viewers.load(SeqCst) == 0 => Ok(()),
            Focus::Mixer => self.update_mixer(shared, inbox_version, mixer_state, idle),
            Focus::Targets => self.previews.delta_norms(&PreviewContext {
                shared,
                inbox_version,
                setup: &self.setup,
                adapted: &self.adapted,
                mixer_state,
            }),
            Focus::Chat | Focus::Results | Focus::Elsewhere => Ok(()),
        });
        // An error here, even running out of memory, fails only the preview and never the run.
        if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
            error!("the preview failed: {error}");
            self.previews = Previews::default();
            let state_hash = mixer_state.state_hash();
            let probes = self.setup.probes.len();
            shared.publish(Event::Preview(Preview {
                state_hash,
                probes,
                failure: Some(error.to_string()),
                ..Preview::default()
            }));
        }
    }

    /// Runs a task until it ends or is cancelled, and publishes the outcome as a notice.
    pub fn run_task(&mut self, task: Task, shared: &SharedState) {
        let progress = &shared.reporter(Event::TaskProgress).cancelling_when(|| shared.inbox().cancel_task);
        let result = without_panic(|| match task {
            Task::Export(request) => export(&self.adapted, &self.setup.encoder, &request, progress)
                .map(|exported| (exported.title(), exported.to_string())),
            Task::Tune { layers } => {
                let (sets, batch_size) = (self.mixer_sets(shared), self.setup.experiment.train.eval_batch_size.get());
                tune(&self.adapted, &sets, batch_size, layers, shared, progress)
            }
        });
        shared.publish(Event::TaskProgress(None));
        match result {
            Ok((title, summary)) => shared.result(title, summary),
            Err(error) if error.kind() == ErrorKind::Cancelled => shared.notice(Severity::Info, "cancelled"),
            Err(error) => shared.notice(Severity::Error, error),
        }
    }
}

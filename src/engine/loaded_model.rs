//! The model that the device thread is working with, and the operations that viewers ask of it: applying a mix of
//! adapters, previews, exports and the search for scales.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use tracing::{error, info};

use super::{
    preview::{PreviewContext, Previews},
    protocol::{Event, Focus, MixerState, Preview, Severity, Task},
    setup::Setup,
    shared::SharedState,
    views::AdapterView,
};
use crate::{
    error::{Error, ErrorKind, Result, input_error, without_panic},
    export::export,
    files::ProgressReport,
    infer::{Deck, Search, prompt_warnings},
    text::plural,
};

/// How many rows the search for scales uses. It reports its result on as many others.
const TUNING_ROWS: usize = 16;
/// Into how many groups the layers are divided when they get scales of their own.
const TUNING_GROUPS: usize = 3;

/// A setup with its loaded adapters and its cached previews. The base weights are loaded only when they are needed.
pub struct LoadedModel {
    pub setup: Setup,
    pub deck: Deck,
    pub previews: Previews,
    /// Whether the mix must be applied again even if it has not changed.
    pub mix_is_stale: bool,
    /// Whether loading the weights failed. It is not tried again until the config changes or a run is launched.
    pub load_failed: bool,
}

impl LoadedModel {
    /// Loads the adapters of the mixer state and sets their scales. If that fails, it tells viewers why, reverts the
    /// shared mix, and returns false.
    pub fn apply_mix(&mut self, mixer_state: &MixerState, shared: &SharedState) -> bool {
        if !self.mix_is_stale && self.deck.mix == mixer_state.mix {
            return true;
        }
        let registry = self.deck.scales.registry().clone();
        let modules = self.deck.modules.clone();
        let applied = without_panic(|| self.deck.apply(&mixer_state.mix, &mut shared.progress(Event::Loading)));
        if self.deck.modules != modules {
            self.previews.invalidate_base();
        }
        shared.publish(Event::Loading(None));
        match &applied {
            Ok(warnings) => warnings.iter().for_each(|warning| shared.notice(Severity::Info, warning)),
            Err(error) => {
                // If there is no loaded mix to revert to, the requested one is retried without the adapter at fault.
                let blamed = error
                    .key()
                    .and_then(|key| key.strip_prefix("adapters."))
                    .filter(|_| self.mix_is_stale || self.deck.mix.adapters.is_empty());
                let mut mix = if blamed.is_some() { mixer_state.mix.clone() } else { self.deck.mix.clone() };
                if let Some(name) = blamed {
                    mix.adapters.shift_remove(name);
                }
                shared.notice(Severity::Error, error);
                shared.edit_mixer_state(|mixer_state| mixer_state.mix = mix);
                self.mix_is_stale &= blamed.is_some();
                return false;
            }
        }
        if std::mem::take(&mut self.mix_is_stale) || !Arc::ptr_eq(&registry, self.deck.scales.registry()) {
            info!("the mix has the adapters {:?}", self.deck.mix.adapters.keys());
            for warning in prompt_warnings(&self.setup.experiment.train, &self.deck.mix, &self.setup.model.tokenizer) {
                shared.notice(Severity::Info, warning);
            }
            shared.publish(Event::Adapters(AdapterView::all(&self.deck)));
        }
        shared.publish(Event::Reports(self.deck.reports.clone()));
        true
    }

    /// Computes and publishes what the view on screen shows, until the inbox changes after `inbox_version`. The loss
    /// curve is computed only if `idle`.
    pub fn update_previews(&mut self, shared: &SharedState, inbox_version: u64, mixer_state: &MixerState, idle: bool) {
        let context = PreviewContext { shared, inbox_version, setup: &self.setup, deck: &self.deck, mixer_state };
        let previews = &mut self.previews;
        let result = without_panic(|| match mixer_state.focus {
            _ if shared.viewers.load(SeqCst) == 0 => Ok(()),
            Focus::Mixer => {
                previews.preview(&context).and_then(|()| if idle { previews.curve(&context) } else { Ok(()) })
            }
            Focus::Targets => previews.delta_norms(&context),
            Focus::Chat | Focus::Elsewhere => Ok(()),
        });
        // An error here, even running out of memory, fails only the preview and never the run.
        if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
            error!("the preview failed: {error}");
            *previews = Previews::default();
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
        let mut report = shared.progress(Event::TaskProgress);
        let progress =
            &mut |transfer| if shared.inbox().cancel_task { Err(Error::cancelled()) } else { report(transfer) };
        let result = without_panic(|| match task {
            Task::Export(request) => export(&self.deck, &self.setup.encoder, &request, progress)
                .map(|exported| (exported.title(), exported.to_string())),
            Task::Tune { layers } => self.tune(layers, shared, progress),
        });
        shared.publish(Event::TaskProgress(None));
        match result {
            Ok((title, summary)) => shared.result(title, summary),
            Err(error) if error.kind() == ErrorKind::Cancelled => shared.notice(Severity::Info, "cancelled"),
            Err(error) => shared.notice(Severity::Error, error),
        }
    }

    /// Searches for the scales with the lowest loss, and moves the shared sliders to the best so far. Returns a
    /// title and a summary.
    fn tune(&self, layers: bool, shared: &SharedState, progress: crate::files::Progress) -> Result<(String, String)> {
        let job = self.setup.job.as_ref().ok_or_else(|| {
            input_error!("tuning needs rows: open the workbench on a config, or use `loradeck tune --data`")
        })?;
        let data = job.corpus.val.as_ref().unwrap_or(&job.corpus.train);
        let batch_size = job.experiment.train.eval_batch_size.get();
        let search = Search {
            layer_groups: layers.then_some(TUNING_GROUPS),
            ..Search::new(data, None, TUNING_ROWS, batch_size)?
        };
        let mut shown = self.deck.mix.clone();
        let tuned = search.run(&self.deck, &mut |best, trials| {
            progress(ProgressReport {
                what: format!("tuning, {}", plural(trials, "trial")),
                done: 0,
                total: 0,
                in_bytes: false,
            })?;
            if *best != shown {
                shown = best.clone();
                shared.edit_mixer_state(|mixer_state| mixer_state.mix = best.clone());
            }
            Ok(())
        })?;
        shared.edit_mixer_state(|mixer_state| mixer_state.mix = tuned.mix.clone());
        Ok((
            tuned.title(),
            format!("{tuned}\nThe rows are among the {}.\n`u` undoes it, and `w` saves it.", data.describe()),
        ))
    }
}

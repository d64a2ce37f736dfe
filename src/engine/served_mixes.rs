//! The named mixes that the worker's server offers, which follow their files.

use std::sync::Arc;

use indexmap::IndexMap;

use super::{protocol::Event, shared::SharedState};
use crate::{
    adapter::Registry,
    config::{Experiment, Watch},
    infer::AdaptedModel,
    serve::ServedMix,
    session::{StoredMix, load_served_mixes, stored_mixes},
};

/// Loaded mixes, with what they were loaded from.
pub struct ServedMixes {
    pub loaded: Arc<IndexMap<String, ServedMix>>,
    stored: Vec<StoredMix>,
    /// The registry of the Mixer's adapters, which these mixes share. One of those may be in training.
    registry: Arc<Registry>,
    /// It has the device thread look again when a mix is saved, edited or removed.
    _watch: Watch,
}

impl ServedMixes {
    /// The experiment's named mixes as they are now. If nothing has changed, they are the `known` ones.
    pub fn current(
        known: Option<Self>,
        adapted: &AdaptedModel,
        experiment: &Experiment,
        shared: &Arc<SharedState>,
    ) -> Self {
        let registry = adapted.scales.registry().clone();
        if let Some(known) = known
            && Arc::ptr_eq(&known.registry, &registry)
            && known.stored == stored_mixes(experiment)
        {
            return known;
        }

        // The watch begins before the files are read, so that no change is missed.
        let watch = watch_files(experiment, shared.clone());
        let stored = stored_mixes(experiment);
        let loaded = load_served_mixes(&stored, adapted, experiment, &shared.reporter(Event::Loading));
        Self { loaded: loaded.into(), stored, registry, _watch: watch }
    }
}

fn watch_files(experiment: &Experiment, shared: Arc<SharedState>) -> Watch {
    let mixes = experiment.named_mixes();
    // A new file shows as a change of its folder. With mix.yaml in the list, that folder's events are heard.
    let mut paths = vec![mixes.folder().to_owned(), experiment.mix_file()];
    for name in mixes.names() {
        paths.push(mixes.file(&name));
    }
    Watch::new(paths, move |_| shared.mark_changed())
}

//! Loads an experiment's named mixes for the server, each with its own adapters and prompt format.

use std::{collections::HashMap, sync::Arc};

use indexmap::IndexMap;

use super::{Prompted, adapters_that_decide, encoders_of_parts, other_model_of_runs};
use crate::{
    adapter::Adapter,
    config::{Experiment, Mix, MixName},
    error::{Result, bail},
    infer::{AdaptedModel, is_same_model},
    report::{Reporter, Silent},
    runs::{ensure_no_repeated_start, turn_off_included_adapters, with_winners},
    serve::ServedMix,
    text::{display_path, quote},
};

/// A named mix as its file has it.
#[derive(PartialEq)]
pub struct StoredMix {
    pub name: MixName,
    /// The mix, or why it cannot be read.
    pub mix: Result<Mix, String>,
}

/// Reads the experiment's named mixes, and none of their adapters.
pub fn stored_mixes(experiment: &Experiment) -> Vec<StoredMix> {
    let mixes = experiment.named_mixes();
    let mut stored = Vec::new();
    for name in mixes.names() {
        let mix = mixes.read(&name).and_then(with_winners).map_err(|error| error.headline());
        stored.push(StoredMix { name, mix });
    }
    stored
}

/// Loads the mixes onto the model of `adapted`, whose weights must be loaded. One that cannot be used on it is left out,
/// with a warning, so that the others are still served.
pub fn load_served_mixes(
    stored: &[StoredMix],
    adapted: &AdaptedModel,
    experiment: &Experiment,
    reporter: &dyn Reporter,
) -> IndexMap<String, ServedMix> {
    let mut loader = Loader { adapted, experiment, reporter, adapters: HashMap::new() };
    let mut served = IndexMap::new();
    for StoredMix { name, mix } in stored {
        let loaded = match mix {
            Ok(mix) => loader.load(name, mix).map_err(|error| error.headline()),
            Err(reason) => Err(reason.clone()),
        };
        match loaded {
            Ok(mix) => {
                served.insert(name.to_string(), mix);
            }
            Err(reason) => reporter.warn(&format!("the mix {} is not served: {reason}", quote(name.as_str()))),
        }
    }
    served
}

struct Loader<'a> {
    adapted: &'a AdaptedModel,
    experiment: &'a Experiment,
    reporter: &'a dyn Reporter,
    /// The adapters that have been read, by their paths. Mixes that have the same one share it.
    adapters: HashMap<String, Arc<Adapter>>,
}

impl Loader<'_> {
    fn load(&mut self, name: &MixName, stored: &Mix) -> Result<ServedMix> {
        name.ensure_free_in(&self.adapted.mix)?;

        // An adapter that is not applied changes nothing, so its files are not read.
        let mut mix = stored.clone();
        mix.adapters.retain(|_, entry| stored.is_applied(entry));
        turn_off_included_adapters(&mut mix, self.reporter);
        ensure_no_repeated_start(&mix)?;
        self.ensure_model_fits(&mix)?;

        let scales = self.adapted.scales_of_other_mix(&mix, &mut self.adapters, self.reporter)?;
        let tokenizer = &self.adapted.model.tokenizer;
        let encoder = Prompted::new(&mix, self.experiment, tokenizer, &Silent)?.encoder(tokenizer)?;
        let of_parts = encoders_of_parts(&mix, self.experiment, tokenizer);
        Ok(ServedMix { mix, registry: scales.registry().clone(), encoder: encoder.into(), of_parts: of_parts.into() })
    }

    /// Fails if the mix would be given another model than the served one, were it served alone.
    fn ensure_model_fits(&self, mix: &Mix) -> Result<()> {
        let AdaptedModel { model, mix: served_mix, .. } = self.adapted;
        if let Some(named) = &mix.model
            && !model.name().is_some_and(|served| is_same_model(named, served))
        {
            bail!("it is for the model {}", display_path(named.as_ref()));
        }
        // If the served adapters were trained on that model too, the user has chosen to use them on this one.
        if let Some(trained_on) = other_model_of_runs(self.experiment, mix)
            && other_model_of_runs(self.experiment, served_mix).as_ref() != Some(&trained_on)
        {
            bail!("it was trained on {}", display_path(trained_on.as_ref()));
        }

        if model.experiment_for(self.experiment, mix, &Silent)?.is_some() {
            bail!("its adapters have another vocabulary");
        }
        if self.adapted.has_new_modules() && adapters_that_decide(mix) != adapters_that_decide(served_mix) {
            bail!("the model's new modules have the weights of other adapters");
        }
        Ok(())
    }
}

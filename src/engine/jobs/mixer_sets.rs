//! The sets that the Mixer shows: a small sample of each set of rows, and the general prompts.

use std::sync::Arc;

use super::Workspace;
use crate::{
    cache::Cache,
    config::{Experiment, Mix},
    data::Split,
    engine::shared::SharedState,
    error::Result,
    eval::{MeasuredSet, NamedSet, SetList, SetLoader, SetRole, spread},
    infer::AdaptedModel,
    model::Model,
    random::Key,
    report::Silent,
};

/// How many rows of each set the Mixer scores.
/// They are scored for each new position of a slider, so they are few, and fewest on the slower CPU.
pub fn sample_rows(model: &Model) -> usize {
    let is_on_gpu = model.compute().is_ok_and(|compute| !compute.device.is_cpu());
    if is_on_gpu { 128 } else { 16 }
}

/// A set that the Mixer shows.
pub(super) struct MixerSet {
    pub name: String,
    pub is_general: bool,
    /// What is measured, or why it cannot be read.
    pub sample: Result<Sample>,
}

#[derive(Clone)]
pub(super) struct Sample {
    pub set: MeasuredSet,
    /// A hash of all that its figures depend on besides the model.
    pub version: Key,
    pub is_trained_on: bool,
}

/// The samples that were last shown, by their versions. Those of the general prompts hold the base model's replies.
#[derive(Default)]
pub(super) struct Samples(Cache<MeasuredSet>);

/// What decides which sets there are.
pub(super) struct SetChoice {
    pub experiment: Experiment,
    pub mix: Mix,
    pub base: AdaptedModel,
    /// A hash of the chat template and its arguments.
    pub template_version: Key,
}

impl Samples {
    /// Frees the general prompts if the base model's replies to them are unfinished, since those take places in the decoder.
    pub fn stop_writing(&mut self) {
        self.0.retain(|_, set| !matches!(set, MeasuredSet::General(general) if general.is_writing()));
    }

    /// Frees the samples that have a reward program, which ends it. One that has failed is then tried again.
    pub fn forget_programs(&mut self) {
        self.0.retain(|_, set| !set.has_program());
    }

    fn get_or_make(&mut self, version: Key, make: impl FnOnce() -> Result<MeasuredSet>) -> Result<MeasuredSet> {
        if let Some(known) = self.0.get(version) {
            return Ok(known.clone());
        }
        let set = make()?;
        self.0.insert(version, set.clone());
        Ok(set)
    }
}

impl SetChoice {
    /// The sets by which mixes are judged, and last the general prompts. An experiment with no validation rows shows its
    /// training rows in their place.
    pub fn read(&self, workspace: &mut Workspace) -> Vec<MixerSet> {
        let Workspace { shared, sets: loader, samples, .. } = workspace;
        let mut list = SetList::new(&self.experiment, &self.base.model.tokenizer, &self.mix);
        loader.keep_only(&list);
        loader.remove_absent(&mut list, &shared.reporter_for_sets());

        let mut shown = list.for_judging_mixes();
        if list.split(Split::Val).is_none() {
            shown.extend(list.sets.iter().filter(|set| set.role == SetRole::Split(Split::Train)).cloned());
        }

        let mut sets = Vec::new();
        for set in shown {
            let sample = self.sample_of(&set, &list, loader, samples, shared);
            sets.push(MixerSet { name: set.name, is_general: false, sample });
        }
        let name = list.name_of_general_prompts();
        sets.push(MixerSet { name: name.into(), is_general: true, sample: self.general_sample(&list, samples) });

        let versions: Vec<_> = sets.iter().flat_map(|set| &set.sample).map(|sample| sample.version).collect();
        samples.0.retain(|version, _| versions.contains(version));
        sets
    }

    fn sample_of(
        &self,
        set: &NamedSet,
        list: &SetList,
        loader: &mut SetLoader,
        samples: &mut Samples,
        shared: &Arc<SharedState>,
    ) -> Result<Sample> {
        let checked = loader.load(set, list, &shared.reporter_for_sets())?;
        let objective = list.objective_of(set, &checked.rows.data, &Silent);
        let version = self.version_of_any_set(list).with(checked.version.0).with(objective.version.0);

        let set = samples.get_or_make(version, || {
            let sequences = spread(checked.rows.data.len(), sample_rows(&self.base.model));
            Ok(loader.sample(&checked.rows, sequences, objective.criterion, list, &Silent))
        })?;
        Ok(Sample { set, version, is_trained_on: checked.is_trained_on() })
    }

    fn general_sample(&self, list: &SetList, samples: &mut Samples) -> Result<Sample> {
        let version = self.version_of_any_set(list).with(self.template_version.0);
        let set = samples
            .get_or_make(version, || list.general_set(self.base.base_runner(), 0..sample_rows(&self.base.model)))?;
        Ok(Sample { set, version, is_trained_on: false })
    }

    fn version_of_any_set(&self, list: &SetList) -> Key {
        self.base.base_version().with(list.eval_rewards_version().0)
    }
}

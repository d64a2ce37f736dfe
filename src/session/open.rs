//! [`Session`]: the model and the adapters of a selection, for the length of one command.
//!
//! Opening it reads only the model's config and tokenizer. Each command then loads what it needs, so `graph` and
//! `targets` work without the weights.

use std::sync::Arc;

use super::{
    Prompted, Selection,
    commits::{is_part_of_model, mark_downloaded},
    load_weights,
};
use crate::{
    config::{Experiment, Mix},
    data::Encoder,
    error::Result,
    eval::SetList,
    infer::AdaptedModel,
    model::{Model, ModelForMix, device::Placement},
    report::Reporter,
    runs::{ensure_no_repeated_start, turn_off_included_adapters, warn_of_repeated_adapters},
    text::display_path,
};

/// An experiment, its model and a mix. The model's weights are not loaded yet.
pub struct Session<'a> {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub mix: Mix,
    reporter: &'a dyn Reporter,
}

impl<'a> Session<'a> {
    /// Opens the selection's model, with the vocabulary that its adapters need.
    pub fn open(selection: &Selection, reporter: &'a dyn Reporter) -> Result<Self> {
        let Selection { experiment, mix, .. } = selection;
        let model = Model::plan(experiment, reporter).map_err(|error| experiment.locate(error))?;
        // If an adapter has brought its own vocabulary, this also gives the experiment with `tokenizer` set to that.
        let ModelForMix { model, adjusted_experiment } = model.for_mix(experiment, mix, reporter)?;

        if let Some(adjusted) = &adjusted_experiment
            && let Some(source) = &adjusted.train.tokenizer
        {
            reporter.note(&format!("using the vocabulary of {}", display_path(source.as_ref())));
        }
        let experiment = adjusted_experiment.unwrap_or_else(|| experiment.clone());

        let mut mix = mix.clone();
        turn_off_included_adapters(&mut mix, reporter);
        Ok(Self { experiment, model: model.into(), mix, reporter })
    }

    /// Loads the mix's adapters and sets their scales. This does not load the model's weights.
    pub fn load_adapters(&self) -> Result<AdaptedModel> {
        let mut adapted = AdaptedModel::new(self.model.clone());
        adapted.apply(&self.mix, self.reporter)?;
        warn_of_repeated_adapters(&self.mix, self.reporter);
        Ok(adapted)
    }

    /// Loads the model's weights onto the configured device, and then the mix's adapters.
    pub fn load(&self) -> Result<AdaptedModel> {
        ensure_no_repeated_start(&self.mix)?;
        self.load_to_tune()
    }

    /// Loads as [`Self::load`] does, for a search that chooses the scales itself. So it does not refuse two adapters
    /// that would apply their common starting adapter twice at the scales given.
    pub fn load_to_tune(&self) -> Result<AdaptedModel> {
        let placement = Placement::choose(&self.experiment.train, self.reporter)?;
        load_weights(&self.model, &self.experiment, &placement, self.reporter)?;
        self.load_adapters()
    }

    /// Loads the mix's adapters, for a pass or two on the CPU. Each of the model's weights is read when it is used, so the
    /// model never has to fit in memory.
    pub fn load_on_demand(&self) -> Result<AdaptedModel> {
        ensure_no_repeated_start(&self.mix)?;
        self.model.bind_on_demand(self.experiment.train.seed, self.reporter)?;
        mark_downloaded(&self.experiment, is_part_of_model);
        self.load_adapters()
    }

    /// The encoder that turns prompts into tokens, in the mix's prompt format.
    pub fn encoder(&self) -> Result<Encoder> {
        self.prompted()?.encoder(&self.model.tokenizer)
    }

    /// The sets on which the mix can be judged, in its prompt format.
    pub fn sets(&self) -> Result<SetList> {
        let prompted = self.prompted()?;
        prompted.ensure_rows_fit()?;
        Ok(SetList::new(&prompted.experiment, &self.model.tokenizer, &self.mix))
    }

    /// The experiment in the mix's prompt format.
    pub fn prompted(&self) -> Result<Prompted> {
        Prompted::new(&self.mix, &self.experiment, &self.model.tokenizer, self.reporter)
    }
}

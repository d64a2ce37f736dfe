//! A config that the planner has accepted, as it hands it to the device thread.

use super::{
    protocol::{
        Event,
        views::{AdapterView, ModelView},
    },
    shared::SharedState,
};
use crate::{
    config::{self, Experiment, Mix},
    data::{self, Dataset, Encoder, general::measuring_prompts},
    error::Result,
    infer::Probe,
    report::Reporter,
    session::{Setup, on_model_of_runs},
};

#[derive(Clone)]
pub struct Accepted {
    pub setup: Setup,
    /// The example prompts for previews and samples.
    pub probes: Vec<Probe>,
    /// Whether to load the weights at once, before anything needs them.
    pub preloads_weights: bool,
    /// Whether it has the model that the mix's runs were trained on, in place of the config's. It then has no plan.
    pub is_for_runs: bool,
}

/// The example prompts in the config, or if it has none the first rows of `data`.
pub fn probes_of(experiment: &Experiment, encoder: &Encoder, data: Option<&Dataset>) -> Result<Vec<Probe>> {
    let mut probes = Vec::new();
    for (index, given) in experiment.train.probes.iter().enumerate() {
        // A run does not depend on its probes, so one that lacks a field only gets a warning when the run is planned.
        if Probe::check_fields(given, encoder).is_err() {
            continue;
        }
        probes.push(Probe::given(given, encoder).map_err(|error| error.at_key(format_args!("probes.{index}")))?);
    }

    if probes.is_empty()
        && let Some(data) = data
    {
        probes = Probe::among(data);
        for probe in &mut probes {
            probe.drop_absent_reference(encoder);
        }
    }
    Ok(probes)
}

/// The examples, or if there are none, the general prompts as if the user had typed them.
pub fn or_general(probes: Vec<Probe>, encoder: &Encoder) -> Vec<Probe> {
    if !probes.is_empty() {
        return probes;
    }
    let typed = measuring_prompts().map(|text| config::Probe::Prompt(text.into()));
    typed.filter_map(|prompt| Probe::given(&prompt, encoder).ok()).collect()
}

impl Accepted {
    /// Takes the example prompts from the config, or else from the validation rows, or else from the training rows.
    pub fn new(setup: Setup) -> Result<Self> {
        let data = setup.plan.as_ref().map(|plan| plan.corpus.val.as_deref().unwrap_or(&plan.corpus.train));
        let encoder = Encoder::new(&setup.model.tokenizer, &setup.experiment.config_for_new_rows(), data::now())?;
        let probes = or_general(probes_of(&setup.experiment, &encoder, data)?, &encoder);
        Ok(Self { setup, probes, preloads_weights: true, is_for_runs: false })
    }

    /// The same config on the model that the mix's runs were trained on, if that is another. It shares the weights of
    /// `loaded` if it can.
    pub fn on_model_of(&self, mix: &Mix, loaded: Option<&Setup>, reporter: &dyn Reporter) -> Result<Option<Self>> {
        let Some(experiment) = on_model_of_runs(&self.setup.experiment, mix, reporter)? else {
            return Ok(None);
        };
        let setup = Setup::of_model(&experiment, loaded, reporter)?;
        Ok(Some(Self { preloads_weights: self.preloads_weights, is_for_runs: true, ..Self::new(setup)? }))
    }

    /// Describes the model and the planned adapter to the viewers.
    pub fn publish(&self, shared: &SharedState) {
        let Setup { experiment, model, placement, plan, .. } = &self.setup;
        let Some(plan) = plan else {
            shared.publish(Event::Model(ModelView::of(model, placement.to_string()).into()));
            return;
        };

        shared.publish(Event::Model(ModelView::of(model, plan.device()).into()));
        shared.publish(Event::Planned(AdapterView::of(&experiment.name(), "", &plan.adapter)));
    }
}

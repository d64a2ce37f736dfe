//! A config that the planner has accepted, as it hands it to the device thread.

use super::{
    protocol::{
        Event,
        views::{AdapterView, ModelView},
    },
    shared::SharedState,
};
use crate::{
    config::Experiment,
    data::{self, Dataset, Encoder},
    error::Result,
    infer::Probe,
    session::Setup,
};

#[derive(Clone)]
pub struct Accepted {
    pub setup: Setup,
    /// The example prompts for previews and samples.
    pub probes: Vec<Probe>,
    /// Whether to load the weights at once, before anything needs them.
    pub preloads_weights: bool,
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
    }
    Ok(probes)
}

impl Accepted {
    pub fn new(setup: Setup) -> Result<Self> {
        let data = setup.plan.as_ref().map(|plan| plan.corpus.val.as_deref().unwrap_or(&plan.corpus.train));
        let encoder = Encoder::new(&setup.model.tokenizer, &setup.experiment.config_for_new_rows(), data::now())?;
        let probes = probes_of(&setup.experiment, &encoder, data)?;
        Ok(Self { setup, probes, preloads_weights: true })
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

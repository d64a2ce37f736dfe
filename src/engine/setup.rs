//! An accepted config together with everything that can be built from it without weights. The planner makes a `Setup`,
//! and hands it to the device thread. Its model and tokenized data are reused for the next config if they are still
//! valid.

use std::sync::Arc;

use super::{
    protocol::Event,
    views::{AdapterView, ModelView},
};
use crate::{
    config::Experiment,
    data::{self, Encoder},
    error::Result,
    infer::Probe,
    model::{Model, device::Placement},
    train::RunPlan,
};

/// An accepted config, with its model, tokenizer and data. The weights may or may not be loaded yet.
#[derive(Clone)]
pub struct Setup {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub placement: Placement,
    pub encoder: Arc<Encoder>,
    /// The example prompts for previews: those in the config, or else rows of the data.
    pub probes: Vec<Probe>,
    /// What a run would train. It is `None` when the workbench was opened on a model, with no train file.
    pub plan: Option<RunPlan>,
    /// Whether to load the weights at once, before anything needs them.
    pub load: bool,
}

impl Setup {
    /// A setup that can be trained.
    pub fn from_plan(plan: RunPlan) -> Result<Self> {
        let setup =
            Self::new(&plan.experiment, plan.model.clone(), plan.placement.clone(), plan.corpus.encoder.clone())?;
        Ok(setup.with_plan(plan))
    }

    /// A setup with no job, which can be previewed but not trained.
    pub fn new(
        experiment: &Experiment,
        model: Arc<Model>,
        placement: Placement,
        encoder: Arc<Encoder>,
    ) -> Result<Self> {
        let probe = |(index, probe)| {
            Probe::given(probe, &encoder).map_err(|error| error.at_key(format_args!("probes.{index}")))
        };
        let probes = experiment.train.probes.iter().enumerate().map(probe).collect::<Result<_>>()?;
        Ok(Self { experiment: experiment.clone(), model, placement, encoder, probes, plan: None, load: true })
    }

    /// Adds the plan, and takes the probes from its data if the config has none.
    fn with_plan(mut self, plan: RunPlan) -> Self {
        if self.probes.is_empty() {
            self.probes = Probe::among(plan.corpus.val.as_ref().unwrap_or(&plan.corpus.train)).collect();
        }
        Self { plan: Some(plan), ..self }
    }

    pub fn as_session(&self) -> crate::session::Setup {
        let Self { experiment, model, placement, encoder, plan, .. } = self.clone();
        crate::session::Setup { experiment, model, placement, encoder, plan }
    }

    /// The events that describe the model and the planned adapter to viewers.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let device = self.plan.as_ref().map_or_else(|| self.placement.to_string(), RunPlan::device);
        let model = Event::Model(ModelView::of(&self.model, device).into());
        let planned = self.plan.as_ref().map(|plan| AdapterView::of(&self.experiment.name(), "", &plan.adapter));
        std::iter::once(model).chain(planned.map(Event::Planned))
    }
}

//! An experiment together with everything that can be built from it without weights. When its config is edited, the next
//! setup takes over the model and the tokenised data, if they are still valid.

use std::sync::Arc;

use crate::{
    adapter::Adapter,
    config::{Experiment, changes, keys},
    data::{self, Corpus, Encoder},
    error::Result,
    files::{HubKind, HubName},
    model::{Model, device::Placement},
    report::Reporter,
    runs::with_runs_named,
    train::{PlanParts, RunPlan, memory},
};

/// An accepted config, with its model, tokenizer and data. The weights may or may not be loaded yet.
#[derive(Clone)]
pub struct Setup {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub placement: Placement,
    pub encoder: Arc<Encoder>,
    /// What a run would train. It is `None` for a model with no train file.
    pub plan: Option<RunPlan>,
}

impl Setup {
    /// Opens the experiment's model, or shares that of `last`. The result has no plan: [`Self::plan_run`] makes one.
    pub fn of_model(experiment: &Experiment, last: Option<&Self>, reporter: &dyn Reporter) -> Result<Self> {
        let experiment = &with_runs_named(experiment)?;
        if let Some(last) = last
            && let Some(model) = last.model_for(experiment)?
        {
            return Self::without_data(experiment, model, last.placement.clone());
        }

        let model = Model::plan(experiment, reporter)?;
        let placement = Placement::choose(&experiment.train, reporter)?;
        Self::without_data(experiment, Arc::new(model), placement)
    }

    fn without_data(experiment: &Experiment, model: Arc<Model>, placement: Placement) -> Result<Self> {
        let encoder = Arc::new(Encoder::new(&model.tokenizer, &experiment.train, data::now())?);
        Ok(Self { experiment: experiment.clone(), model, placement, encoder, plan: None })
    }

    /// The setup of a run that has been planned.
    pub fn of_plan(plan: RunPlan) -> Self {
        Self {
            experiment: plan.experiment.clone(),
            model: plan.model.clone(),
            placement: plan.placement.clone(),
            encoder: plan.corpus.encoder.clone(),
            plan: Some(plan),
        }
    }

    /// The plan of a new run that trains `adapter`, with the data of `last` if that is still valid.
    pub fn plan_run(self, adapter: Arc<Adapter>, last: Option<&Self>, reporter: &dyn Reporter) -> Result<RunPlan> {
        let corpus = match last.and_then(|last| last.corpus_for(&self)) {
            Some(corpus) => corpus,
            None => Arc::new(Corpus::load(&self.experiment, &self.model.tokenizer, data::now(), reporter)?),
        };

        let Self { experiment, model, placement, .. } = self;
        let mut plan = RunPlan::from_parts(PlanParts { experiment, model, adapter, corpus, placement })?;
        plan.choose_token_rows()?;
        match memory::estimate(&plan).free {
            Some(free) => memory::fit_row_length(plan, free, reporter),
            None => Ok(plan),
        }
    }

    /// Whether any of these dotted config keys has a different value in `other`.
    fn differs(&self, other: &Experiment, keys: &[&str]) -> bool {
        changes(&self.experiment, other).iter().any(|change| keys.contains(&change.key.as_str()))
    }

    /// Whether it has opened the hub's repositories at the commits to which `other` is held.
    pub fn is_at_commits_of(&self, other: &Experiment) -> bool {
        other.hub_names().iter().all(|name| self.is_at_commit_of(other, name))
    }

    fn is_at_commit_of(&self, other: &Experiment, name: &HubName) -> bool {
        let Some(wanted) = other.commits.get(name) else { return true };
        if self.experiment.commits.get(name) == Some(wanted) {
            return true;
        }

        // A name that is held to no commit has been opened at the cached one.
        match (name.kind, &self.plan) {
            (HubKind::Model, _) => self.model.revision().as_deref() == Some(wanted),
            (HubKind::Dataset, Some(plan)) => plan.corpus.origin.revisions.values().any(|commit| commit == wanted),
            _ => false,
        }
    }

    /// A model for `experiment` that shares this setup's weights, or `None` if it needs other weights.
    pub(super) fn model_for(&self, experiment: &Experiment) -> Result<Option<Arc<Model>>> {
        if self.differs(experiment, &keys::changing_weights()) || self.has_other_vocabulary_than(experiment) {
            return Ok(None);
        }
        let is_other_commit = |name: &HubName| name.kind != HubKind::Dataset && !self.is_at_commit_of(experiment, name);
        if experiment.hub_names().iter().any(is_other_commit) {
            return Ok(None);
        }
        if self.differs(experiment, &["graph"]) {
            return Ok(Some(Arc::new(Model::over(self.model.base.clone(), experiment)?)));
        }
        Ok(Some(self.model.clone()))
    }

    /// Whether a changed `init_adapter` brings a vocabulary, or the old one has brought the present one.
    fn has_other_vocabulary_than(&self, experiment: &Experiment) -> bool {
        if !self.differs(experiment, &["init_adapter"]) {
            return false;
        }
        let source = experiment.train.init_adapter.as_ref();
        self.model.tokenizer.is_changed() || source.is_some_and(|source| self.model.lacks_vocabulary_of(source))
    }

    /// The tokenised data, if `next` would get the same by reading its files.
    fn corpus_for(&self, next: &Self) -> Option<Arc<Corpus>> {
        let has_same_tokens = self.model.tokenizer.is_same_as(&next.model.tokenizer)
            && !self.differs(&next.experiment, &keys::changing_tokens());
        let corpus = &self.plan.as_ref()?.corpus;
        let is_valid =
            has_same_tokens && corpus.is_current(&next.experiment) && self.is_at_commits_of(&next.experiment);
        is_valid.then(|| corpus.clone())
    }
}

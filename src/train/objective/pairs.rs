//! Trains and evaluates on preference pairs, by any of their formulas. A step's loss is the mean over its pairs.

use std::sync::Arc;

use super::{
    interface::{Objective, Pass, Step, StepFigures},
    pair_loss::Formula,
    pair_reference::{ReferenceScores, TrainReference, score_pairs},
    pair_scoring::{PairMeans, Scoring},
};
use crate::{
    data::Sides,
    error::Result,
    graph::Pause,
    infer::Runner,
    nn::Attached,
    runs::{ObjectiveFigures, metrics::MetricsRow},
    train::{plan::RunPlan, ranks},
};

/// Validation takes this many pairs at once, whatever the live `eval_batch_size` is.
const VALIDATION_BATCH: usize = 4;

pub struct Pairs {
    formula: Formula,
    /// The adapters of the reference model, if the formula has one.
    reference: Option<Arc<Attached>>,
    train_reference: TrainReference,
    /// The reference's scores of the validation split. They are computed at the first evaluation.
    val_reference: ReferenceScores,
}

impl Pairs {
    pub fn new(plan: &RunPlan, formula: Formula) -> Result<Self> {
        Ok(Self {
            formula,
            reference: plan.reference_adapters()?,
            train_reference: TrainReference::new(plan),
            val_reference: ReferenceScores::new(),
        })
    }
}

impl Objective for Pairs {
    fn prepare(&mut self, step: &Step, pause: Pause) -> Result<()> {
        let Some(attached) = self.reference.clone() else { return Ok(()) };
        let reference = step.plan.training_reference(attached)?;
        self.train_reference.score_missing(&reference, step.config, &step.plan.corpus.train, step.rows, pause)
    }

    fn run_passes(&mut self, step: &Step, pass: Pass) -> Result<StepFigures> {
        let Step { plan, config, rows, .. } = *step;
        let data = &*plan.corpus.train;
        let batch_size = config.train_batch_size.get();

        let scoring = Scoring::new(self.formula, config, data, &self.train_reference.scores, rows, batch_size);
        let local = scoring.train_share(&plan.model, ranks::per_rank_batch_size(batch_size), pass);
        let means = PairMeans::sum_over_ranks(local)?;

        let mut trained_tokens = 0;
        let mut tokens = 0;
        for &index in rows {
            let Sides { chosen, rejected } = data.sides(index);
            trained_tokens += chosen.trained().count() + rejected.trained().count();
            tokens += chosen.len() + rejected.len();
        }

        let figures = ObjectiveFigures {
            reward_margin: Some(means.margin),
            reward_accuracy: Some(means.accuracy),
            ..ObjectiveFigures::default()
        };
        Ok(StepFigures { loss: Some(means.loss), trained_tokens, tokens, figures, group: None })
    }

    fn validate(&mut self, step: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        let Some(data) = &step.plan.corpus.val else { return Ok(()) };
        let all_pairs: Vec<_> = (0..data.len()).collect();

        if let Some(attached) = self.reference.clone()
            && self.val_reference.is_empty()
        {
            let reference = Runner { attached, ..step.policy.clone() };
            self.val_reference = score_pairs(&reference, data, &all_pairs, VALIDATION_BATCH, pause)?;
        }

        let nll_batch_size = all_pairs.len();
        let scoring = Scoring::new(self.formula, step.config, data, &self.val_reference, &all_pairs, nll_batch_size);
        // The batches are the same as the reference's. Before the first step the model is the reference, and only equal
        // batches give it a margin of exactly 0.
        let local = scoring.evaluate_share(&step.policy, VALIDATION_BATCH, pause);
        let means = PairMeans::sum_over_ranks(local)?;

        row.eval_loss = Some(means.loss);
        row.eval_reward_margin = Some(means.margin);
        row.eval_reward_accuracy = Some(means.accuracy);
        Ok(())
    }
}

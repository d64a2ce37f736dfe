//! Trains and evaluates on preference pairs, by any of their formulas. A step's loss is the mean over its pairs.

use std::{rc::Rc, sync::Arc};

use super::{
    interface::{Objective, Pass, Step, StepFigures},
    pair_reference::TrainReference,
    pair_scoring::{PairMeans, Scoring},
};
use crate::{
    data::{LoadedSet, Sides, Split},
    error::Result,
    eval::{
        Criterion, Evaluation, Scope,
        preference::{PAIRS_IN_A_BATCH, Preference, reference_adapters},
    },
    graph::Pause,
    nn::Attached,
    report::Silent,
    runs::{ObjectiveFigures, metrics::MetricsRow},
    train::{plan::RunPlan, ranks},
};

pub struct Pairs {
    /// It judges the validation split.
    preference: Rc<Preference>,
    /// The adapters of the reference model, if the formula has one.
    reference: Option<Arc<Attached>>,
    train_reference: TrainReference,
}

impl Pairs {
    pub fn new(plan: &RunPlan, preference: Preference) -> Result<Self> {
        let reference = reference_adapters(&plan.experiment.train_at_commits(), &plan.model)?;
        Ok(Self {
            preference: Rc::new(preference.with_reference(reference.clone())),
            reference,
            train_reference: TrainReference::new(plan),
        })
    }

    /// Judges this rank's share of a set's pairs, and returns its terms of the means.
    fn judge_share(&self, step: &Step, set: &LoadedSet, pause: Pause) -> Result<PairMeans> {
        let all_pairs: Vec<_> = (0..set.data.len()).collect();
        let share = ranks::share(&all_pairs);
        let criterion = Criterion::Preference(self.preference.clone());
        let evaluation =
            Evaluation::of_sequences(step.policy.clone(), set, share.into(), Scope::Loss, PAIRS_IN_A_BATCH);
        let outcomes = evaluation.judged_by(&criterion).run(pause, &Silent)?;

        let nll_batch_size = all_pairs.len();
        let mut scoring = Scoring::new(step.config, &set.data, &all_pairs, nll_batch_size);
        for (&index, outcome) in share.iter().zip(outcomes) {
            if let Some(verdict) = outcome.verdict {
                scoring.count(index, verdict);
            }
        }
        Ok(scoring.means)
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

        let scoring = Scoring::new(config, data, rows, config.train_batch_size.get());
        let local = scoring.train_share(self.preference.formula, &self.train_reference.scores, &plan.model, pass);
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
        let Some(val) = step.plan.corpus.split(Split::Val) else { return Ok(()) };
        let means = PairMeans::sum_over_ranks(self.judge_share(step, &val, pause))?;

        row.eval_loss = Some(means.loss);
        row.eval_reward_margin = Some(means.margin);
        row.eval_reward_accuracy = Some(means.accuracy);
        Ok(())
    }
}

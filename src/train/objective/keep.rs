//! Keeps the base: it adds `keep` times the drift on a few general rows to each step of any objective.
//!
//! Drift is the forward KL divergence from the base, on the base's own replies. The rows are few and their replies short,
//! since a task's adapter shows in a reply's first tokens, and each row costs a step more than one of the task's does.

use std::rc::Rc;

use super::{
    course::Course,
    interface::{Pass, Step},
};
use crate::{
    data::{Batch, Dataset, LoadedSet},
    error::Result,
    eval::teaching::Teaching,
    graph::Pause,
    random::Key,
    train::plan::RunPlan,
};

/// The most tokens in a reply that the base writes.
pub const KEPT_REPLY_TOKENS: usize = 32;
/// The general rows of a step have about this share of the tokens of its own rows.
const SHARE_OF_TOKENS: f64 = 0.2;
const MAX_ROWS_IN_A_STEP: usize = 16;

pub struct Keep {
    course: Course,
    rows_in_a_step: usize,
}

impl Keep {
    /// The term of a plan that has rows for it.
    pub fn of(plan: &RunPlan) -> Result<Option<Self>> {
        let Some(data) = &plan.corpus.keep else { return Ok(None) };
        let mut order: Vec<_> = (0..data.len()).collect();
        Key(plan.experiment.train.seed).named("keep").draws().shuffle(&mut order);

        let teaching = Rc::new(Teaching::by_base(&plan.model, KEPT_REPLY_TOKENS)?);
        let set = LoadedSet { name: "keep".into(), data: data.clone(), encoder: plan.corpus.encoder.clone() };
        Ok(Some(Self { course: Course::new(teaching, set, order), rows_in_a_step: kept_rows_in_a_step(plan, data) }))
    }

    /// The general rows of a step. The steps go round them.
    fn sequences_of(&self, step: &Step) -> Vec<usize> {
        let order = &self.course.order;
        let first = step.done * self.rows_in_a_step;
        (first..first + self.rows_in_a_step).map(|place| order[place % order.len()]).collect()
    }

    pub fn prepare(&mut self, step: &Step, pause: Pause) -> Result<()> {
        self.course.write_by_teacher(&self.sequences_of(step), pause)
    }

    /// Adds the term's gradient, and gives the drift over all ranks.
    pub fn run_passes(&self, step: &Step, pass: Pass) -> Result<f64> {
        Ok(self.course.train(step, &self.sequences_of(step), step.config.keep, pass)?.divergence)
    }
}

/// How many of the general rows in `data` a step takes. It depends on nothing that a resume can change.
pub fn kept_rows_in_a_step(plan: &RunPlan, data: &Dataset) -> usize {
    let train = &plan.corpus.train;
    let first_rows = 0..train.len().min(plan.experiment.train.rows_in_a_step());
    let step_tokens = Batch::new(first_rows.map(|index| train.sequence(index)), None).ids.len();

    let row_tokens = data.stats.tokens / data.len() + KEPT_REPLY_TOKENS;
    let rows = (SHARE_OF_TOKENS * step_tokens as f64 / row_tokens as f64).round() as usize;
    rows.clamp(1, MAX_ROWS_IN_A_STEP.min(data.len()))
}

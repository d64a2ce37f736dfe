//! Keeps the base: it adds `keep` times the drift on a few general rows to any objective.
//!
//! Drift is the forward KL divergence from the base, on the base's own replies. A general row costs more than one of the
//! task's, since the base writes its reply and reads it too. So the replies are short, and where the steps are small the
//! rows come only every few steps, and count that many times.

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

/// The most tokens in a reply that the base writes. What an adapter does to a reply shows most in its first tokens, and
/// for the same time, many short replies keep adapters apart better than a few long ones.
pub const KEPT_REPLY_TOKENS: usize = 8;

pub struct Keep {
    course: Course,
    pace: KeepPace,
}

/// How many general rows are trained, and how often. It depends on nothing that a resume can change.
#[derive(Clone, Copy)]
pub struct KeepPace {
    pub rows: usize,
    /// They come with the last of every so many steps.
    steps: usize,
}

impl KeepPace {
    /// The pace for the general rows in `data`.
    pub fn of(plan: &RunPlan, data: &Dataset) -> Self {
        /// The general rows have about this share of the task's tokens, which takes about a quarter more time.
        const SHARE_OF_TOKENS: f64 = 0.16;
        /// A pass for a single row would be spent mostly on reading the weights, and on the template's system prompt.
        const LEAST_ROWS: f64 = 2.0;
        const MOST_ROWS: usize = 16;
        const MOST_STEPS: usize = 4;

        let train = &plan.corpus.train;
        let first_rows = 0..train.len().min(plan.experiment.train.rows_in_a_step());
        let step_tokens = Batch::new(first_rows.map(|index| train.sequence(index)), None).ids.len();
        let row_tokens = data.stats.tokens / data.len() + KEPT_REPLY_TOKENS;
        let rows_for_a_step = SHARE_OF_TOKENS * step_tokens as f64 / row_tokens as f64;

        let steps = ((LEAST_ROWS / rows_for_a_step).round() as usize).clamp(1, MOST_STEPS);
        let rows = (rows_for_a_step * steps as f64).round() as usize;
        Self { rows: rows.clamp(1, MOST_ROWS.min(data.len())), steps }
    }
}

impl Keep {
    /// The term of a plan that has rows for it.
    pub fn of(plan: &RunPlan) -> Result<Option<Self>> {
        let Some(data) = &plan.corpus.keep else { return Ok(None) };
        let mut order: Vec<_> = (0..data.len()).collect();
        Key(plan.experiment.train.seed).named("keep").draws().shuffle(&mut order);

        let teaching = Rc::new(Teaching::by_base(&plan.model, KEPT_REPLY_TOKENS)?);
        let set = LoadedSet { name: "keep".into(), data: data.clone(), encoder: plan.corpus.encoder.clone() };
        Ok(Some(Self { course: Course::new(teaching, set, order), pace: KeepPace::of(plan, data) }))
    }

    /// The general rows of a step, which may have none. The steps go round them.
    fn sequences_of(&self, step: &Step) -> Vec<usize> {
        let KeepPace { rows, steps } = self.pace;
        if !(step.done + 1).is_multiple_of(steps) {
            return Vec::new();
        }

        let order = &self.course.order;
        let first = step.done / steps * rows;
        (first..first + rows).map(|place| order[place % order.len()]).collect()
    }

    pub fn prepare(&mut self, step: &Step, pause: Pause) -> Result<()> {
        self.course.write_by_teacher(&self.sequences_of(step), pause)
    }

    /// Adds the term's gradient, and gives the drift over all ranks, if the step has general rows.
    pub fn run_passes(&self, step: &Step, pass: Pass) -> Result<Option<f64>> {
        let sequences = self.sequences_of(step);
        if sequences.is_empty() {
            return Ok(None);
        }

        let weight = step.config.keep * self.pace.steps as f64;
        Ok(Some(self.course.train(step, &sequences, weight, pass)?.divergence))
    }
}

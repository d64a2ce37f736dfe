//! What a run optimises. An [`Objective`] makes a step's batches from its data rows, and turns the log-probabilities of
//! their tokens into a loss and a weight for each token.
//!
//! - `sft` is supervised training.
//! - `pairs` runs the objectives on preference pairs, with `pair_reference` and `pair_scoring`. Their formulas are in
//!   [`crate::eval::preference`].
//! - `grpo_step` trains on the replies that `rollout` samples and rewards. Its formulas are in `grpo`, and what it
//!   reports is in `grpo_figures`.
//! - `distill` trains towards a teacher, and `keep` adds the drift from the base to any objective. Both run a `course`.
//! - `validation` scores a set of rows during a run.

mod course;
mod distill;
mod grpo;
mod grpo_figures;
mod grpo_step;
mod interface;
mod keep;
mod pair_reference;
mod pair_scoring;
mod pairs;
mod rollout;
mod sft;
#[cfg(test)]
mod tests;
mod validation;

pub use course::WRITTEN_TOGETHER;
pub use interface::{Objective, Step, StepFigures};
pub use keep::{KEPT_REPLY_TOKENS, Keep, KeepPace};
pub use rollout::{GroupView, ReplyView, Rollout};
pub use validation::{judge_replies, mean_loss};

use super::plan::RunPlan;
use crate::{config::ObjectiveName, error::Result, eval::preference::Preference};

/// The objective of a plan whose weights are loaded.
pub fn for_plan(plan: &RunPlan) -> Result<Box<dyn Objective>> {
    let config = &plan.experiment.train;
    if let Some(preference) = Preference::of(config) {
        return Ok(Box::new(pairs::Pairs::new(plan, preference)?));
    }
    if config.objective == ObjectiveName::Grpo {
        return Ok(Box::new(grpo_step::Grpo::new(plan)?));
    }
    if config.objective.has_teacher() {
        return Ok(Box::new(distill::Distill::new(plan)?));
    }
    Ok(Box::new(sft::Supervised))
}

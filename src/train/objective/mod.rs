//! What a run optimises. An [`Objective`] makes a step's batches from its data rows, and turns the log-probabilities of
//! their tokens into a loss and a weight for each token.
//!
//! - `sft` is supervised training.
//! - `pairs` runs the objectives on preference pairs, with `pair_reference` and `pair_scoring`. Their formulas are in
//!   `dpo`, `orpo` and `simpo`.
//! - `grpo_step` trains on the replies that `rollout` samples and rewards. Its formulas are in `grpo`, and what it
//!   reports is in `grpo_figures`.
//! - `validation` scores a set of rows during a run.

mod dpo;
mod grpo;
mod grpo_figures;
mod grpo_step;
mod interface;
mod orpo;
mod pair_loss;
mod pair_reference;
mod pair_scoring;
mod pairs;
mod rollout;
mod sft;
mod simpo;
#[cfg(test)]
mod tests;
mod validation;

pub use interface::{Objective, Step, StepFigures};
pub use pair_scoring::pair_batch;
pub use rollout::{GroupView, ReplyView, Rollout};
pub use validation::{judge_replies, mean_loss};

use super::plan::RunPlan;
use crate::{config::ObjectiveName, error::Result};

/// The objective of a plan whose weights are loaded.
pub fn for_plan(plan: &RunPlan) -> Result<Box<dyn Objective>> {
    Ok(match plan.experiment.train.objective {
        ObjectiveName::Sft => Box::new(sft::Supervised),
        ObjectiveName::Dpo => Box::new(pairs::Pairs::new(plan, dpo::loss)?),
        ObjectiveName::Orpo => Box::new(pairs::Pairs::new(plan, orpo::loss)?),
        ObjectiveName::Simpo => Box::new(pairs::Pairs::new(plan, simpo::loss)?),
        ObjectiveName::Grpo => Box::new(grpo_step::Grpo::new(plan)?),
    })
}

//! What a run optimises. An [`Objective`] makes a step's batches from its data rows, and turns the log-probabilities of
//! their tokens into a loss and a weight for each token.
//!
//! `sft` is supervised training. `pairs` runs the objectives on preference pairs, whose formulas are in `dpo`, `orpo`
//! and `simpo`. `rollout` samples and rewards the replies on which `grpo` trains.

mod dpo;
mod grpo;
mod grpo_step;
mod interface;
mod orpo;
mod pair_loss;
mod pairs;
mod rollout;
mod sft;
mod simpo;
#[cfg(test)]
mod tests;
mod validation;

pub use interface::{Objective, Step, StepFigures};
pub use pairs::pair_batch;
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

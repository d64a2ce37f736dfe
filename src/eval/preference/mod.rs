//! The objectives on preference pairs. Training, a run's evaluation, `eval` and the workbench all compute them here.
//!
//! The formulas are in `dpo`, `orpo` and `simpo`. `batch` applies one to a batch's cross-entropies, `reference` has the model
//! that DPO compares with, and `judge` judges a model's pairs without a gradient.

mod batch;
mod dpo;
mod judge;
mod orpo;
mod pair_loss;
mod reference;
mod simpo;

pub use batch::{PairVerdict, ScoredPair, nll_positions, pair_batch};
pub use judge::{PAIRS_IN_A_BATCH, Preference};
pub use pair_loss::Formula;
pub use reference::{ReferenceLogProbs, ReferenceScores, reference_adapters};

use crate::config::ObjectiveName;

/// The formula of an objective, if that is one on pairs.
fn formula_of(objective: ObjectiveName) -> Option<Formula> {
    match objective {
        ObjectiveName::Dpo => Some(dpo::loss),
        ObjectiveName::Orpo => Some(orpo::loss),
        ObjectiveName::Simpo => Some(simpo::loss),
        _ => None,
    }
}

#[cfg(test)]
mod tests;

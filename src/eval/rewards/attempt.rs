//! What a reward is computed from: a row of the data, and a reply that was sampled for it.

use crate::data::Problem;

/// A reply to a problem.
pub struct Attempt<'a> {
    pub problem: &'a Problem,
    pub text: String,
    /// How many tokens it has, with the one that ended it.
    pub tokens: usize,
}

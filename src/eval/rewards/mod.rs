//! The rewards of GRPO: those that are built in, and the user's own commands.
//!
//! A `command` asks its program in a `dialogue`, through the pipes of a `process`, which a `reaper` ends. `digest` tells
//! whether a program has changed.

mod attempt;
mod built_in;
mod command;
mod dialogue;
mod digest;
mod list;
mod number;
mod of_set;
mod process;
mod python_imports;
mod reaper;
#[cfg(test)]
mod tests;

pub use attempt::Attempt;
pub use digest::{digest_programs, programs_version};
pub use list::{Rewards, weighted_sum};
pub use of_set::{ReplyToReward, Rewarded, SetRewards};

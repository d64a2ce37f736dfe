//! The rewards of GRPO: those that are built in, and the user's own commands.

mod attempt;
mod built_in;
mod command;
mod list;

pub use attempt::Attempt;
pub use list::Rewards;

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
mod process;
mod python_imports;
mod reaper;

pub use attempt::Attempt;
pub use digest::digest_programs;
pub use list::Rewards;

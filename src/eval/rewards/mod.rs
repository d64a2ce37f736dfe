//! The rewards of GRPO: those that are built in, and the user's own commands.

mod attempt;
mod built_in;
mod command;
mod digest;
mod list;
mod python_imports;

pub use attempt::Attempt;
pub use digest::digest_programs;
pub use list::Rewards;

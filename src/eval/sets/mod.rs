//! The sets of rows on which a mix is judged: `list` says which there are, `loader` reads them, and `held_out` keeps
//! their scores honest. `objective` says what each is judged by, and `eval_rewards` adds the user's further rewards.

mod eval_rewards;
mod held_out;
mod list;
mod loader;
mod objective;

pub use held_out::CheckedSet;
pub use list::{NamedSet, SetList, SetRole};
pub use loader::{SetLoader, reply_labels};
pub use objective::SetObjective;

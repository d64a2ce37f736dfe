//! The sets of rows on which a mix is judged: `list` says which there are, `loader` reads them, and `held_out` keeps
//! their scores honest.

mod held_out;
mod list;
mod loader;

pub use held_out::CheckedSet;
pub use list::{NamedSet, SetList, SetRole};
pub use loader::{SetLoader, reply_labels};

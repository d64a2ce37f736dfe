//! Decides which experiment, mix and prompt format are meant, loads them, and starts runs. The commands, the worker and
//! the library all go through here, so they agree.

mod deck;
mod prompt;
mod setup;
mod start;
mod weights;

pub use deck::Deck;
pub use prompt::with_prompt_of;
pub use setup::Setup;
pub use start::{MemoryCheck, RunRequest, RunStart, plan_new_run, train};
pub use weights::load_weights;

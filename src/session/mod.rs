//! Decides which experiment, mix and prompt format are meant, loads them, and starts runs. The commands, the worker and
//! the library all go through here, so they agree.
//!
//! A `selection` is an experiment and a mix. A command `open`s it as a [`Session`], and the worker keeps a [`Setup`] for
//! each config that it is sent. Both take their prompt format from `prompt`, and both `start` runs in the same steps.
//! `new_slider` and `fusion` write experiments that are made from others.

mod commits;
mod deck;
mod fusion;
mod new_slider;
mod open;
mod prompt;
mod row_format;
mod run_model;
mod selection;
mod served_mixes;
mod setup;
mod start;
mod train_file;
mod weights;

pub use commits::at_newest_commits;
pub use deck::Deck;
pub use fusion::{Fusion, FusionPlace, write_fusion};
pub use new_slider::write_slider_experiment;
pub use open::Session;
pub use prompt::{Prompted, adapters_that_decide, encoders_of_parts};
pub use run_model::{is_model_chosen, on_model_of_runs, other_model_of_runs};
pub use selection::{Choice, NamedPath, Selection, add_adapter};
pub use served_mixes::{StoredMix, load_served_mixes, stored_mixes};
pub use setup::Setup;
pub use start::{ChangedRewards, MemoryCheck, RunRequest, RunStart, plan_new_run, train};
pub use train_file::{Settings, changed_settings};
pub use weights::load_weights;

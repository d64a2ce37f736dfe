//! Reads and writes adapters in the formats of PEFT, mlx-lm and llama.cpp, and finds them in a run's folder.
//!
//! Loading is strict: every tensor in a file must be used, and every target must have its tensors. An adapter that was
//! made for another model is therefore refused, and never applied in part.

mod base_copies;
mod expert_layouts;
pub mod gguf;
pub mod gguf_names;
mod load;
mod mlx;
mod peft;
mod pending;
mod prompt;
mod run;

pub use load::AdapterFiles;
pub use peft::{WEIGHTS, save};
pub use prompt::{CHAT_TEMPLATE, EXPORT_MANIFEST, PromptFormat, files_beside, own_template, why_template_is_unknown};
pub use run::{
    ADAPTER, RECORD, STATE, TrainedOn, adapter_path, checkpoint, checkpoint_step, checkpoints, run_by_name, run_of,
};

pub use super::peft_config::{CONFIG, PeftConfig};

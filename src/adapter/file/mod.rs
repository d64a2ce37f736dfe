//! Reads and writes adapters in the formats of PEFT, mlx-lm and llama.cpp.
//!
//! Loading is strict: every tensor in a file must be used, and every target must have its tensors. An adapter that was
//! made for another model is therefore refused, and never applied in part.

mod base_copies;
mod beside;
mod expert_layouts;
pub mod gguf;
pub mod gguf_names;
mod load;
mod load_only;
mod mlx;
mod peft;
mod pending;

pub use beside::{CHAT_TEMPLATE, EXPORT_MANIFEST, FilesBeside, PROMPT_FORMAT, files_beside};
pub use load::{AdapterFiles, Purpose};
pub use peft::{WEIGHTS, save};

pub use super::peft_config::{CONFIG, PeftConfig};

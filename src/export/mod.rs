//! Exports a mix of adapters at their current scales, as one LoRA adapter, a merged model, or one GGUF file.
//!
//! [`export`] is the entry point. It writes to a temporary place, loads the result again to compare its logits with the
//! live mix's, and only then moves it into place.

mod commands;
mod destination;
mod gguf;
mod lora;
mod merge;
mod merged;
mod model_files;
mod modelfile;
mod report;
mod request;
mod verify;
mod write;

pub use merged::write_model;
pub use request::{Format, Precision, Quant, Request};
pub use write::export;

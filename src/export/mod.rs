//! Exports a mix of adapters at their current scales, as one LoRA adapter, a merged model, or one GGUF file.
//!
//! [`Export`] is the entry point. It writes to a temporary place, loads the result again to compare its logits with the
//! live mix's, and only then moves it into place. It works in small steps, between which its caller can do other things.

mod built_in_format;
mod commands;
mod destination;
mod draft;
mod gguf;
mod lora;
mod manifest;
mod merge;
mod merged;
mod model_files;
mod modelfile;
mod report;
mod request;
mod rounding;
mod steps;
#[cfg(test)]
mod tests;
mod verify;
mod vllm;

pub use lora::{first_without_lora_form, write_peft};
pub use merged::write_model;
pub use report::Exported;
pub use request::{Format, Precision, Quant, Request};
pub use steps::Export;

//! Language models: the pretrained families, models built from graph.yaml, and the device that they run on.
//!
//! A [`Model`] is made in two stages. It is first built as a graph and a tokenizer without weights, which is enough to
//! check a config and estimate memory. Binding it then loads the weights onto a device.

mod adapter_vocabulary;
mod base;
mod chat_templates;
mod checkpoint;
pub mod device;
mod family;
mod from_yaml;
pub mod gpu;
pub mod kernel_check;
mod language_model;
mod loading;
mod mix_vocabulary;
mod modules;
mod quantized;
mod stop_token;
mod tokenizer;
mod tokenizer_config;
mod untrained_tokens;
mod validate;
mod vocabulary;
mod weights;

pub use adapter_vocabulary::may_bring_vocabulary;
pub use base::Base;
pub use chat_templates::{EXTRA_TEMPLATES, read_template};
pub use family::{set_vocabulary, untie_head};
pub use language_model::Model;
pub use modules::MODULES;
pub use tokenizer::{TOKENIZER_FILES, Tokenizer};
pub use weights::Weights;

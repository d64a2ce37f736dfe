//! Language models: the pretrained families, models built from graph.yaml, and the device that they run on.
//!
//! A [`Model`] is made in two stages. It is first built as a graph and a tokenizer without weights, which is enough to
//! check a config and estimate memory. Binding it then loads the weights onto a device.

mod base;
mod checkpoint;
pub mod device;
mod family;
mod from_yaml;
pub mod gpu;
pub mod kernel_check;
mod language_model;
mod modules;
mod quantized;
mod stop_token;
mod tokenizer;
mod tokenizer_config;
mod validate;
mod vocabulary;
mod weights;

pub use base::Base;
pub use family::{set_vocabulary, untie_head};
pub use language_model::Model;
pub use modules::MODULES;
pub use tokenizer::{EXTRA_TEMPLATES, Tokenizer, read_template};
pub use vocabulary::{TOKENIZER_FILES, may_bring_vocabulary};
pub use weights::Weights;

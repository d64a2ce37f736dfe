//! Language models: the pretrained families, models built from graph.yaml, and the device that they run on.
//!
//! A [`Model`] is made in two stages. It is first built as a graph and a tokenizer without weights, which is enough to
//! check a config and estimate memory. Binding it then loads the weights onto a device.

mod base;
pub mod device;
mod family;
mod from_yaml;
mod language_model;
mod modules;
mod tokenizer;
mod validate;
mod vocabulary;
mod weights;

pub use base::{Base, HeadTying};
pub use device::{gpu, kernel_check};
pub use family::{set_vocabulary, untie_head};
pub use language_model::Model;
pub use modules::MODULES;
pub use tokenizer::{EXTRA_TEMPLATES, SpecialToken, TOKENIZER_FILES, Tokenizer, read_template};
pub(crate) use vocabulary::ModelForMix;
pub use vocabulary::may_bring_vocabulary;
pub use weights::Weights;

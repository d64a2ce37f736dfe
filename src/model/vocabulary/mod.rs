//! Vocabularies that differ from the base model's own, and the tokens that it has never been trained on.

mod adapter;
mod change;
mod mix;
mod unlearned_tokens;
mod untrained_tokens;

pub use adapter::may_bring_vocabulary;
pub(crate) use mix::ModelForMix;

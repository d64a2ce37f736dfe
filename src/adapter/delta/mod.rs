//! Implements the maths of each adapter type, as a [`Delta`](crate::nn::Delta).
//!
//! Each type has two forms that must agree. `difference` gives the `[tokens, out]` change to a layer's output in a
//! forward pass, and `merged` gives the change to its `[out, in]` weight and its bias for export.

mod dora;
mod embedding;
mod lora;
mod lycoris;
mod scaling;
mod tensors;
mod whole;

pub use dora::Dora;
pub use embedding::{EmbeddingLora, TokenRows};
pub use lora::squared_product;
pub use lycoris::{LoHa, LoHaFactors, LoKr};
pub use scaling::{Bias, Ia3};
pub use whole::WholeWeight;

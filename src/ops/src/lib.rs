//! The tensor operations of loradeck, with hand-written backward passes.
//!
//! This crate is a part of loradeck, and is separate only so that kernels build and test without the application. Its
//! interface may change with every version.
//!
//! Each operation is a method of [`Tape`], which records its backward pass. The tape computes through a [`Backend`],
//! of which there are three. The composed one is written in candle calls, works on any device, and is the trait's
//! default. The CPU's is tuned for f32. The fused one launches our own CUDA kernels, each only after it has agreed with
//! the composed form on the card.

mod activation;
pub mod agreement;
mod attention;
mod backend;
mod composed;
mod compute;
mod cpu;
pub mod cuda;
mod dropout;
mod gradients;
mod indices;
mod linear;
mod lora;
mod matrix;
mod norm;
mod optimizer;
mod packing;
pub mod random;
mod rope;
mod rows;
mod tape;
#[cfg(test)]
mod tests;

pub use activation::Activation;
pub use attention::Heads;
pub use backend::Backend;
pub use composed::queries_at_once;
pub use compute::{BackendKind, Compute, all_finite, to_host, transfers_to_host};
pub use cpu::{keep_heap, threads, vector_instructions};
pub use dropout::{Mask, Noise};
pub use gradients::Gradients;
pub use indices::{BatchIndices, Selection};
pub use linear::{LowRank, Projection};
pub use matrix::{Matrix, Quantization};
pub use norm::{NormSpec, NormWeights};
pub use optimizer::{AdamStep, Moments};
pub use packing::Packing;
pub use rope::Angles;
pub use tape::Tape;

/// The value of a cell, which `make` gives it the first time.
fn get_or_try_init<T>(
    cell: &std::sync::OnceLock<T>,
    make: impl FnOnce() -> candle_core::Result<T>,
) -> candle_core::Result<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

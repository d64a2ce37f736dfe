//! Tensor operations with hand-written backward passes, and the packing of a batch.
//!
//! The operations ([`Tape::linear`], [`Tape::attend`], …) are written once, over a small set of [`Kernels`]. Those
//! come in two forms: [`portable`], in candle calls for any device and precision, and [`cpu`], tuned for f32.

mod activation;
pub mod agreement;
mod attention;
mod cpu;
mod cuda;
mod dropout;
mod kernels;
mod linear;
mod matrix;
mod norm;
mod packing;
mod portable;
mod tape;
#[cfg(test)]
mod tests;

pub use activation::Activation;
pub use attention::{Angles, Heads};
pub use cpu::{keep_heap, threads, vector_instructions};
pub use dropout::{Mask, Noise};
#[cfg(test)]
pub use kernels::TRANSFERS;
pub use kernels::{AdamStep, Compute, Form, Kernels, Moments, all_finite, logits_at_once, to_host};
pub use linear::LowRank;
pub use matrix::{Matrix, Quantization};
pub use norm::NormSpec;
pub use packing::Packing;
pub use portable::queries_at_once;
pub use tape::{Gradients, Tape};

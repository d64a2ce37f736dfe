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
mod autograd;
mod backend;
mod cache_slots;
mod cached_rows;
mod composed;
mod compute;
mod cpu;
pub mod cuda;
mod direction;
mod divergence;
mod dropout;
mod experts;
mod fused_check;
mod indices;
mod kernel;
mod lora;
mod matrix;
mod norm;
mod once;
mod optimizer;
mod packed;
mod packing;
mod padded_grid;
mod pick;
pub mod random;
mod rope;
mod scan;
#[cfg(test)]
mod tests;

pub use activation::{Activation, Glu};
pub use attention::Heads;
pub use autograd::{ExpertProjection, Gradients, LowRank, Projection, Tape};
pub use backend::Backend;
pub use cache_slots::CacheSlots;
pub use cached_rows::Taps;
pub use composed::queries_at_once;
pub use compute::{BackendKind, Compute, all_finite, to_host, transfers_to_host};
pub use cpu::{bf16_speedup, keep_heap, threads, vector_instructions};
pub use direction::Direction;
pub use divergence::{Divergence, LEAST_LOG_PROB};
pub use dropout::{Mask, Noise};
pub use experts::{ExpertLayout, ExpertProduct, ExpertTerm, Routing, TopK};
pub use fused_check::FusedKernels;
pub use indices::{BatchIndices, Selection};
pub use kernel::{Kernel, KernelCheck, Verdict};
pub use lora::{LoraExpansion, LoraGradient, LoraProjection, LoraTerm};
pub use matrix::{Matrix, Quantization};
pub use norm::{NormSpec, NormWeights};
pub use once::get_or_try_init;
pub use optimizer::{AdamStep, Moments};
pub use packed::{FP8_VALUES, PackedWeight};
pub use packing::Packing;
pub use pick::{PickRule, Picked, TokenSet};
pub use rope::{Angles, Rotary};
pub use scan::{Scan, ScanHeads, StepWeights};

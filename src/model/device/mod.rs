//! The device that a model runs on: choosing and opening it, checking its kernels, and asking about its memory.

pub mod cuda_build;
pub mod gpu;
pub mod kernel_check;
mod memory;
mod placement;

pub use placement::{Bf16Support, Placement, prefer_gpu, pretended_bf16};

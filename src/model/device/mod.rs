//! The device that a model runs on: choosing and opening it, and asking about its memory.

pub mod cuda_build;
mod memory;
mod placement;

pub use placement::{Placement, forces_bf16_products, prefer_gpu};

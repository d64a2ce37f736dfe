//! The device that a model runs on: choosing and opening it, and asking about its memory.

mod memory;
mod placement;

pub use placement::{Placement, prefer_gpu};

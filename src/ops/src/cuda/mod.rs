//! NVIDIA GPUs: finding and opening a card, the fused backend, and the check that its kernels must pass.
//!
//! Only `driver.rs` needs the `cuda` feature. Without it, `no_driver.rs` has the same functions and finds no card, so
//! every build compiles and lints the rest.

mod check;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
mod fused;
mod launch;
#[cfg(all(test, feature = "cuda"))]
mod tests;

pub use check::{FusedKernels, KernelCheck, Verdict};
pub(crate) use driver::keep_memory;
pub use driver::{build_id, cards, driver_version, free_memory, open, set_tf32};

/// A card as CUDA describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its place among the visible cards.
    pub ordinal: usize,
    pub name: String,
    pub uuid: [u8; 16],
    /// Its compute capability, as major and minor version.
    pub capability: (u32, u32),
    pub total_bytes: u64,
}

/// The compute capability that bf16 and the fused kernels need.
pub const AMPERE: (u32, u32) = (8, 0);

/// Whether an error says that the card's memory is full. candle passes on the driver's and cuBLAS's codes as text.
pub fn is_out_of_memory(error: &candle_core::Error) -> bool {
    let message = error.to_string();
    ["OUT_OF_MEMORY", "ALLOC_FAILED"].iter().any(|code| message.contains(code))
}

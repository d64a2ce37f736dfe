//! NVIDIA GPUs: finding and opening a card, and the backend of fused kernels.
//!
//! Only `driver/` needs the `cuda` feature. Without it, `no_driver.rs` has the same functions and finds no card, so
//! every build compiles and lints the rest.

mod card;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
mod fused;
mod launch;
mod nccl;
#[cfg(all(test, feature = "cuda"))]
mod tests;

pub use card::{AMPERE, Card, is_out_of_memory};
pub use driver::{Event, build_id, cards, driver_version, free_memory, kept_memory, open, set_tf32};
pub(crate) use driver::{Module, keep_memory};
pub(crate) use fused::Fused;
pub use fused::fused_scan_bytes;
pub(crate) use launch::TooLittleSharedMemory;
pub use nccl::{Communicator, Nccl, UniqueId};

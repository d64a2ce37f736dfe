//! The backend of our own CUDA kernels.
//!
//! `dispatch` chooses between a kernel and its composed form, `state` holds what all launches need, and each other file
//! launches one family of kernels.
//!
//! There are no workspaces. Every result and every temporary comes from the driver's stream-ordered pool, which costs no
//! launch, so a preview that runs between two backward operations has nothing of theirs to overwrite.

mod attention;
mod convolution;
mod decoding;
mod dispatch;
mod elementwise;
mod experts;
mod gating;
mod lora;
mod loss;
mod matmul;
mod norm;
mod quantized;
mod rope;
mod routing;
mod rows;
mod scan;
mod state;

pub use scan::fused_scan_bytes;
pub use state::Fused;

//! Reverse-mode differentiation with hand-written backward passes.
//!
//! `tape` records backward passes and `gradients` sums their results. Every other file adds one family of operations to
//! [`Tape`], and computes it through the tape's backend.

mod activation;
mod attention;
mod dropout;
mod experts;
mod gating;
mod gradients;
mod linear;
mod norm;
mod recurrent;
mod rope;
mod rows;
mod tape;

pub use experts::ExpertProjection;
pub use gradients::Gradients;
pub use linear::{LowRank, Projection};
pub use tape::Tape;

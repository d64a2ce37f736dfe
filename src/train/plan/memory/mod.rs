//! Estimates a run's peak memory from the model's shapes and its largest batch, without loading any weights.
//!
//! `batch_size` finds that batch, `activations` counts what a pass over it keeps, and `estimate` adds up all the parts.
//! `fit` refuses a run that cannot fit before it starts, with the smallest change of settings that would make it fit.
//! Before that, `row_length` may shorten its longest rows.

mod activations;
mod batch_size;
mod estimate;
mod fit;
mod row_length;
mod teachers;

pub use estimate::{Estimate, estimate, estimate_for_full_rows};
pub use fit::ensure_fits;
pub use row_length::fit_row_length;

/// The bytes in an f32.
const F32_BYTES: u64 = 4;

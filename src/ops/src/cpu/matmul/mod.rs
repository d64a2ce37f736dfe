//! Matrix multiplication of f32 activations by weights in any stored format.
//!
//! A general library would need each weight upcast to f32 first, which doubles the memory that generation reads. Here a
//! weight is read once, as it is stored, by one of four kernels:
//!
//! - `streaming` is for one or two rows. It decodes the weight into registers, and is bound by memory.
//! - `dot` is for a batch of rows in generation. It decodes a few of the weight's rows into the L1 cache.
//! - `shallow` is for a few rows by an adapter's B.
//! - `tiled` is for training. It multiplies by panels in the L2 cache, which `panels` packs, in f32 or in bf16.
//!
//! `plan` cuts the result into tasks and picks their kernel, and `run` hands them to the threads.

mod bf16;
mod dot;
#[cfg(target_arch = "x86_64")]
mod integers;
mod operands;
mod panels;
mod plan;
mod run;
mod shallow;
mod streaming;
#[cfg(test)]
mod tests;
mod tiled;

pub use self::{
    bf16::{RoundedRows, bf16_speedup},
    operands::{Left, Matmul, Mode, Product, Right, Rounding, Size, Store},
    run::{Sum, compute_sums},
};

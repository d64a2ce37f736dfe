//! Matrix multiplication of f32 activations by weights in any stored format.
//!
//! A general library would need each weight upcast to f32 first, which doubles the memory that generation reads. Here a
//! task upcasts one block of the right operand into panels that stay in its L2 cache, and multiplies the rows of the
//! left operand by them six at a time, without copying those rows.
//!
//! `plan` cuts the result into tasks, and `run` gives each to a kernel: `tiled`, which reads what `panels` packs, or
//! `dot` when there are only a few rows.

mod dot;
mod operands;
mod panels;
mod plan;
mod run;
#[cfg(test)]
mod tests;
mod tiled;

pub use operands::{Left, Matmul, Right};

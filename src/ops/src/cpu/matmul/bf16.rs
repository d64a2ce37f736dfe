//! Rounds a matmul's operands to bf16, and finds out whether this processor gains by that.
//!
//! In a product of `[m, k]` and `[k, n]`, the processor's bf16 instruction multiplies pairs of values that are
//! neighbours along `k`. A pair has the size of an f32, and is kept in the place of one, so `panels.rs` and `tiled.rs`
//! are the same for both precisions.

use std::{
    hint::black_box,
    sync::LazyLock,
    time::{Duration, Instant},
};

use bytemuck::cast_slice_mut;
use half::bf16;

use super::operands::{Left, Matmul, Mode, Product, Right, Size, Store};
use crate::cpu::{
    instructions::{Instructions, has_bf16_instruction},
    parallel::fill_rows,
    simd::vectorised,
    stored::StoredWeights,
};

/// The nearest bf16, with a tie going to the even one. It has no branch, so that loops over it are vectorised.
#[inline(always)]
fn round(value: f32) -> bf16 {
    let bits = value.to_bits();
    // Adding just under half of the last kept bit rounds to the nearest. Adding 1 more if that bit is set breaks ties.
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    // A bf16 is the top half of an f32. A NaN gets a bit set there, so that it cannot turn into an infinity.
    let quiet_nan = bits | 0x0040_0000;
    let rounded = if value.is_nan() { quiet_nan } else { nearest };
    bf16::from_bits((rounded >> 16) as u16)
}

/// Rounds each value. A place that is left over, as the second of an odd row's last pair, becomes zero.
#[inline(always)]
fn round_all(values: &[f32], rounded: &mut [bf16]) {
    let (rounded, rest) = rounded.split_at_mut(values.len());
    for (rounded, &value) in rounded.iter_mut().zip(values) {
        *rounded = round(value);
    }
    if let Some(last) = rest.first_mut() {
        *last = bf16::ZERO;
    }
}

/// A left operand, rounded once for all the tasks that read it.
pub struct RoundedRows {
    /// `[rows, ⌈depth / 2⌉]`. Each element is the bits of two bf16 values.
    pairs: Vec<f32>,
    /// The number of values in a row.
    depth: usize,
}

impl RoundedRows {
    /// Rounds the contiguous matrix `values: [rows, depth]`.
    pub fn new(values: &[f32], rows: usize, depth: usize) -> Self {
        let [pairs] = fill_rows(rows, [depth.div_ceil(2)], |row, [pairs]| {
            vectorised!(round_all(&values[row * depth..][..depth], cast_slice_mut(pairs)));
        });
        Self { pairs, depth }
    }

    /// `matmul` in bf16, whose left operand is the rows of this one from `first_row` on.
    pub fn multiply<'a>(&'a self, first_row: usize, matmul: Matmul<'a>) -> Product<'a> {
        let pairs_per_row = self.depth.div_ceil(2);
        let left = Left::rows(&self.pairs[first_row * pairs_per_row..], pairs_per_row);
        let size = Size { k: pairs_per_row, ..matmul.size };
        Product { matmul: Matmul { left, size, ..matmul }, mode: Mode::Bf16 { depth: self.depth } }
    }
}

impl<'a> StoredWeights<'a> {
    /// Returns `count` values of one row from `start` on in bf16, as they are stored if they can be. `scratch` has room
    /// for twice as many f32 values.
    #[inline(always)]
    pub(super) fn in_bf16<'s, I: Instructions>(
        self,
        isa: I,
        start: usize,
        count: usize,
        scratch: &'s mut [f32],
    ) -> &'s [bf16]
    where
        'a: 's,
    {
        if let Self::Bf16(values) = self {
            return &values[start..][..count];
        }

        let (upcast, rounded) = scratch.split_at_mut(count);
        let rounded = &mut cast_slice_mut(rounded)[..count];
        round_all(self.upcast(isa, start, upcast), rounded);
        rounded
    }
}

/// How many times as fast as in f32 this processor multiplies in bf16, if it has the instruction. Some have it and run
/// it at half the speed of f32, so this is timed, once in a process, for about ten milliseconds.
pub fn bf16_speedup() -> Option<f64> {
    static SPEEDUP: LazyLock<Option<f64>> = LazyLock::new(|| has_bf16_instruction().then(time_both_precisions));
    *SPEEDUP
}

/// The time of one product in f32, over its time in bf16. Each is the shortest of many turns, which other programs'
/// work does not lengthen.
fn time_both_precisions() -> f64 {
    const TURNS: usize = 20;
    let size = Size { m: 192, k: 512, n: 64 };
    let Size { m, k, n } = size;
    let x = vec![1.0; m * k];
    let weight = vec![bf16::ONE; n * k];
    let right = Right { values: StoredWeights::Bf16(&weight), first: 0, stride: k, transposed: true };
    let matmul = Matmul { left: Left::rows(&x, k), right, size, scale: 1.0 };
    let rounded = RoundedRows::new(&x, m, k);

    let mut result = vec![0.0; m * n];
    let mut in_f32 = Duration::MAX;
    let mut in_bf16 = Duration::MAX;
    let first_row = 0;
    for _ in 0..TURNS {
        in_f32 = in_f32.min(time(matmul.into(), &mut result));
        in_bf16 = in_bf16.min(time(rounded.multiply(first_row, matmul), &mut result));
    }
    in_f32.div_duration_f64(in_bf16)
}

fn time(product: Product, result: &mut [f32]) -> Duration {
    let start = Instant::now();
    product.compute_on_this_thread(black_box(result), Store::Overwrite);
    start.elapsed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_goes_to_the_nearest_and_a_tie_to_the_even() {
        for top in 0..=0xffff {
            for bottom in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(top << 16 | bottom);
                assert_eq!(round(value).to_bits(), bf16::from_f32(value).to_bits(), "{value:e}");
            }
        }
    }
}

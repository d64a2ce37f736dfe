//! The causal convolution of each column on the CPU. Each token's row is written by one task, forward and backward.

use super::{parallel::fill_rows, simd::vectorised};
use crate::Packing;

fn add_products(sums: &mut [f32], tap: &[f32], row: &[f32]) {
    vectorised!(sums.iter_mut().zip(tap).zip(row).for_each(|((sum, tap), value)| *sum += tap * value));
}

/// `bias` may be empty.
pub fn forward(x: &[f32], taps: &[f32], bias: &[f32], channels: usize, packing: &Packing) -> Vec<f32> {
    let (earlier, positions) = (x.len() / channels - packing.tokens(), packing.positions().collect::<Vec<_>>());
    let [y] = fill_rows(packing.tokens(), [channels], |token, [y]| {
        y[..bias.len()].copy_from_slice(bias);
        for (distance, tap) in taps.rchunks_exact(channels).enumerate() {
            if let Some(source) = packing.predecessor(token, positions[token], distance, earlier) {
                add_products(y, tap, &x[source * channels..]);
            }
        }
    });
    y
}

pub fn backward(dy: &[f32], taps: &[f32], channels: usize, packing: &Packing) -> Vec<f32> {
    let (prefix, row_ends) = (packing.prefix(), packing.row_ends().collect::<Vec<_>>());
    let [dx] = fill_rows(packing.tokens(), [channels], |token, [dx]| {
        for (later, tap) in (token..).zip(taps.rchunks_exact(channels)) {
            if token < prefix && later >= prefix {
                // The end of the prefix is followed by every row.
                let readers = packing.rows().iter().filter_map(|row| row.clone().nth(later - prefix));
                readers.for_each(|reader| add_products(dx, tap, &dy[reader * channels..]));
            } else if later < row_ends[token] {
                add_products(dx, tap, &dy[later * channels..]);
            }
        }
    });
    dx
}

//! The causal convolution of each column on the CPU. Each token's row is written by one task, forward and backward.

use super::{parallel::fill_rows, simd::vectorised};
use crate::Packing;

pub fn add_products(sums: &mut [f32], tap: &[f32], row: &[f32]) {
    vectorised!(for ((sum, tap), value) in sums.iter_mut().zip(tap).zip(row) {
        *sum += tap * value;
    });
}

/// `bias` may be empty.
pub fn forward(x: &[f32], taps: &[f32], bias: &[f32], channels: usize, packing: &Packing) -> Vec<f32> {
    let earlier = x.len() / channels - packing.tokens();
    let segments: Vec<_> = packing.token_segments().collect();
    let [y] = fill_rows(packing.tokens(), [channels], |token, [y]| {
        y[..bias.len()].copy_from_slice(bias);
        for (distance, tap) in taps.rchunks_exact(channels).enumerate() {
            if let Some(source) = packing.predecessor(token, segments[token], distance, earlier) {
                add_products(y, tap, &x[source * channels..]);
            }
        }
    });
    y
}

pub fn backward(dy: &[f32], taps: &[f32], channels: usize, packing: &Packing) -> Vec<f32> {
    let segments: Vec<_> = packing.token_segments().collect();
    let [dx] = fill_rows(packing.tokens(), [channels], |token, [dx]| {
        for (distance, tap) in taps.rchunks_exact(channels).enumerate() {
            for reader in packing.successors(token, segments[token], distance) {
                add_products(dx, tap, &dy[reader * channels..]);
            }
        }
    });
    dx
}

//! The causal convolution of each column on the CPU. Each token's row is written by one task, forward and backward.

use super::{parallel::fill_rows, simd::vectorised};
use crate::Packing;

/// `sums += tap ⊙ row`. `row` may go on past the end of `sums`.
pub fn add_products(sums: &mut [f32], tap: &[f32], row: &[f32]) {
    vectorised!(for ((sum, tap), value) in sums.iter_mut().zip(tap).zip(row) {
        *sum += tap * value;
    });
}

/// Returns `[tokens, channels]`. `x` has the rows of any cached tokens first, and then those of the packing. `taps` is
/// `[size, channels]`, and its last row weighs the token itself. `bias` may be empty.
pub fn forward(x: &[f32], taps: &[f32], bias: &[f32], channels: usize, packing: &Packing) -> Vec<f32> {
    let cached_tokens = x.len() / channels - packing.tokens();
    let segments: Vec<_> = packing.token_segments().collect();
    let [y] = fill_rows(packing.tokens(), [channels], |token, [y]| {
        y[..bias.len()].copy_from_slice(bias);
        for (distance, tap) in taps.rchunks_exact(channels).enumerate() {
            if let Some(source) = packing.predecessor(token, segments[token], distance, cached_tokens) {
                add_products(y, tap, &x[source * channels..]);
            }
        }
    });
    y
}

/// The gradient of `x`. A token gets it from each of the tokens whose output has read it.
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

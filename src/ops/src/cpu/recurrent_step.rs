//! The convolution and the scan on the CPU for rows that have one new token, all of which are computed at once.
//!
//! `crate::scan` has the formulas. A token reads a state once and writes a new one, so a step is bound by memory.
//! A row's window is its last inputs to the convolution, `[tokens, channels]` with the oldest first.

use std::mem::MaybeUninit;

use candle_core::{Result, Tensor};

use super::{
    access::{floats_or_empty, read, read_all, tensor},
    convolution::add_products,
    parallel::for_each,
    simd::{add_scaled, decay, vectorised},
    stored::prefetch,
};
use crate::{
    Scan, ScanHeads,
    cached_rows::{Taps, state_or_zeros},
};

/// The convolution of the first rows of `x`, one for each of the `windows`, which it moves on by a token.
pub fn convolve(x: &Tensor, taps: Taps, windows: &mut [Option<Tensor>]) -> Result<Tensor> {
    let (size, channels) = taps.weights.dims2()?;
    let bias = floats_or_empty(taps.bias)?;
    let empty_window = x.narrow(0, 0, 0)?;
    let earlier: Vec<_> = windows.iter().map(|window| window.as_ref().unwrap_or(&empty_window)).collect();

    let mut y = vec![0.0; windows.len() * channels];
    let mut next_windows = vec![Vec::new(); windows.len()];
    read_all(&earlier, |earlier| {
        read([x, taps.weights], |[x, taps]| {
            let rows = x.chunks_exact(channels).zip(earlier).zip(y.chunks_exact_mut(channels)).zip(&mut next_windows);
            // The second argument estimates the multiply-adds, so that a small job stays on this thread.
            for_each(rows, earlier.len() * taps.len(), |(((x, window), y), next_window)| {
                convolve_token(x, window, taps, &bias, y);
                *next_window = move_window(window, x, size);
            });
        })
    })??;

    // A single tap reads no earlier token, and needs no window.
    if size > 1 {
        for (window, values) in windows.iter_mut().zip(next_windows) {
            let tokens = values.len() / channels;
            *window = Some(tensor(values, (tokens, channels))?);
        }
    }
    tensor(y, (windows.len(), channels))
}

/// Writes the output for the input `x`, which follows those in `window`. `bias` may be empty.
fn convolve_token(x: &[f32], window: &[f32], taps: &[f32], bias: &[f32], y: &mut [f32]) {
    let channels = x.len();
    y[..bias.len()].copy_from_slice(bias);

    let latest_first = std::iter::once(x).chain(window.rchunks_exact(channels));
    for (tap, input) in taps.rchunks_exact(channels).zip(latest_first) {
        add_products(y, tap, input);
    }
}

/// The window that ends with `x`, for a convolution of `size` taps.
fn move_window(window: &[f32], x: &[f32], size: usize) -> Vec<f32> {
    // A window has up to `size − 1` tokens, of which `x` is the last, so `size − 2` of the old ones are kept.
    let kept = window.len().min(size.saturating_sub(2) * x.len());
    [&window[window.len() - kept..], x].concat()
}

/// What one value head reads of one token.
struct Token<'a> {
    /// `[key size]`, as is k.
    q: &'a [f32],
    k: &'a [f32],
    /// `[value size]`
    v: &'a [f32],
    /// The logarithm of the factor by which the state decays.
    g: f32,
    /// How strongly the token writes.
    beta: f32,
    /// The factor by which v is added to the output.
    skip: f32,
}

/// The scan of the first rows of the inputs, one for each of the `states`, which it replaces.
pub fn scan(scan: &Scan, states: &mut [Option<Tensor>]) -> Result<Tensor> {
    let heads = scan.heads;
    let ScanHeads { key_size, value_size, .. } = heads;
    let state_size = key_size * value_size;
    let row_size = heads.value * state_size;
    let skip = floats_or_empty(scan.skip.as_ref())?;
    let earlier = states.iter().map(|state| state_or_zeros(scan, state)).collect::<Result<Vec<_>>>()?;
    let earlier: Vec<&Tensor> = earlier.iter().collect();

    let mut y = vec![0.0; states.len() * heads.value * value_size];
    let mut new_states: Vec<Vec<f32>> = states.iter().map(|_| Vec::with_capacity(row_size)).collect();
    let unwritten_heads =
        new_states.iter_mut().flat_map(|row| row.spare_capacity_mut()[..row_size].chunks_exact_mut(state_size));
    // There is one task for each value head of each row.
    let tasks = unwritten_heads.zip(y.chunks_exact_mut(value_size)).enumerate();

    read_all(&earlier, |earlier| {
        read(scan.inputs.each_ref(), |[q, k, v, g, beta]| {
            for_each(tasks, earlier.len() * row_size, |(index, (next, y))| {
                let row = index / heads.value;
                let head = index % heads.value;
                // `index` counts the value heads of all rows, and each group of them has one key head.
                let key_start = index / heads.group() * key_size;
                let token = Token {
                    q: &q[key_start..][..key_size],
                    k: &k[key_start..][..key_size],
                    v: &v[index * value_size..][..value_size],
                    g: g[index],
                    beta: beta[index],
                    skip: skip.get(head).copied().unwrap_or(0.0),
                };
                let state = &earlier[row][head * state_size..][..state_size];
                vectorised!(token.step(heads.is_delta_rule, state, next, y));
            });
        })
    })??;

    for (state, mut values) in states.iter_mut().zip(new_states) {
        // SAFETY: there was a task for each head of the row, and each has written all of its state.
        unsafe { values.set_len(row_size) };
        *state = Some(tensor(values, heads.state_shape())?);
    }
    tensor(y, (states.len(), heads.value * value_size))
}

impl Token<'_> {
    /// Writes the state after this token to `next`, and adds its output to `y`. With S the `state`, of
    /// `[key size, value size]`: next = eᵍ·S + β·k·rᵀ, and y += nextᵀ·q + skip·v.
    #[inline(always)]
    fn step(&self, is_delta_rule: bool, state: &[f32], next: &mut [MaybeUninit<f32>], y: &mut [f32]) {
        let width = self.v.len();
        let decay = decay(self.g);

        // r is v, and under the delta rule v − eᵍ·Sᵀ·k.
        let mut r = self.v.to_vec();
        if is_delta_rule {
            for ((row, next), k) in state.chunks_exact(width).zip(next.chunks_exact(width)).zip(self.k) {
                // `next` is prefetched for the loop below, since fetching both states at once takes little longer than
                // fetching one. A cache line has 16 values.
                for line in next.chunks(16) {
                    prefetch(line.as_ptr());
                }
                add_scaled(&mut r, -decay * k, row);
            }
        }

        for (i, (row, next)) in state.chunks_exact(width).zip(next.chunks_exact_mut(width)).enumerate() {
            let strength = self.beta * self.k[i];
            let q = self.q[i];
            for (((next, old), r), y) in next.iter_mut().zip(row).zip(&r).zip(&mut *y) {
                let new = decay * old + strength * r;
                next.write(new);
                *y += q * new;
            }
        }
        add_scaled(y, self.skip, self.v);
    }
}

//! The frequencies of rotary positions, in f32 and in transformers' order of operations, so that the angles agree.

use std::f32::consts::TAU;

/// Radians for each position, for each pair of a head's elements.
#[derive(Clone)]
pub struct Rope(pub(super) Vec<f32>);

impl Rope {
    /// θ^(−2i/size)
    pub fn new(theta: f32, size: usize) -> Self {
        Self((0..size / 2).map(|i| theta.powf((2 * i) as f32 / size as f32).recip()).collect())
    }

    /// Slows every frequency by `factor`.
    pub fn linear(self, factor: f32) -> Self {
        Self(self.0.into_iter().map(|frequency| frequency / factor).collect())
    }

    /// Llama 3 slows the waves that turn fewer than `low` times in the `original` context, keeps those that turn more
    /// than `high` times, and blends between.
    pub fn llama3(self, factor: f32, (low, high): (f32, f32), original: f32) -> Self {
        let scaled = self.0.into_iter().map(|frequency| {
            let kept = ((original / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        });
        Self(scaled.collect())
    }
}

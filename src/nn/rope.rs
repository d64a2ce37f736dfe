//! The frequencies of the rotary position embedding (RoPE), and the ways to scale them for longer contexts.
//!
//! They are computed in f32 and in the same order of operations as in transformers, so that the angles agree.

use std::f32::consts::TAU;

use crate::random::Key;

/// The rotary position embedding of one attention layer.
#[derive(Clone)]
pub struct Rope {
    /// `[head size / 2]`: the angle in radians per position, for each pair of a head's elements.
    pub(super) frequencies: Vec<f32>,
    /// A hash of the numbers that the frequencies come from, for the graph's fingerprint. The frequencies themselves
    /// cannot be hashed, because `powf` may round differently on another machine.
    pub(super) settings: Key,
}

/// Adds a named group of numbers to the hash of the settings.
fn with_setting(settings: Key, name: &str, numbers: &[f32]) -> Key {
    numbers.iter().fold(settings.named(name), |key, number| key.with(number.to_bits().into()))
}

impl Rope {
    /// The frequencies θ^(−2i/size) for heads of `size` elements.
    pub fn new(theta: f32, size: usize) -> Self {
        Self {
            frequencies: (0..size / 2).map(|i| theta.powf((2 * i) as f32 / size as f32).recip()).collect(),
            settings: with_setting(Key(size as u64), "theta", &[theta]),
        }
    }

    /// Linear scaling, which divides every frequency by `factor`.
    pub fn linear(self, factor: f32) -> Self {
        Self {
            frequencies: self.frequencies.into_iter().map(|frequency| frequency / factor).collect(),
            settings: with_setting(self.settings, "linear", &[factor]),
        }
    }

    /// Llama 3's scaling. It divides by `factor` the frequencies that make fewer than `low` cycles in the `original`
    /// context length, keeps those that make more than `high`, and interpolates between.
    pub fn llama3(self, factor: f32, (low, high): (f32, f32), original: f32) -> Self {
        let scaled = self.frequencies.into_iter().map(|frequency| {
            let kept = ((original / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        });
        let settings = with_setting(self.settings, "llama3", &[factor, low, high, original]);
        Self { frequencies: scaled.collect(), settings }
    }
}

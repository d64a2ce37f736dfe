//! The frequencies of rotary positions, in f32 and in transformers' order of operations, so that the angles agree.

use std::f32::consts::TAU;

use crate::random::Key;

/// The rotary position embedding of one attention layer.
#[derive(Clone)]
pub struct Rope {
    /// Radians for each position, for each pair of a head's elements.
    pub(super) frequencies: Vec<f32>,
    /// A hash of the numbers that the frequencies come from, for the graph's fingerprint. The frequencies themselves
    /// cannot be hashed, because `powf` may round differently on another machine.
    pub(super) settings: Key,
}

fn with_setting(settings: Key, name: &str, numbers: &[f32]) -> Key {
    numbers.iter().fold(settings.named(name), |key, number| key.with(number.to_bits().into()))
}

impl Rope {
    /// θ^(−2i/size)
    pub fn new(theta: f32, size: usize) -> Self {
        Self {
            frequencies: (0..size / 2).map(|i| theta.powf((2 * i) as f32 / size as f32).recip()).collect(),
            settings: with_setting(Key(size as u64), "theta", &[theta]),
        }
    }

    /// Slows every frequency by `factor`.
    pub fn linear(self, factor: f32) -> Self {
        Self {
            frequencies: self.frequencies.into_iter().map(|frequency| frequency / factor).collect(),
            settings: with_setting(self.settings, "linear", &[factor]),
        }
    }

    /// Llama 3 slows the waves that turn fewer than `low` times in the `original` context, keeps those that turn more
    /// than `high` times, and blends between.
    pub fn llama3(self, factor: f32, (low, high): (f32, f32), original: f32) -> Self {
        let scaled = self.frequencies.into_iter().map(|frequency| {
            let kept = ((original / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        });
        let settings = with_setting(self.settings, "llama3", &[factor, low, high, original]);
        Self { frequencies: scaled.collect(), settings }
    }
}

//! The frequencies of the rotary position embedding (RoPE), and the ways to scale them for longer contexts.
//!
//! They are computed in f32 and in the same order of operations as in transformers, so that the angles agree.

use std::f32::consts::TAU;

use crate::{
    error::Result,
    graph::Context,
    ops::{Angles, Packing, Rotary},
    random::Key,
};

/// The rotary position embedding of one attention layer.
#[derive(Clone)]
pub struct Rope {
    /// The base θ of the frequencies.
    pub theta: f32,
    pub scaling: RopeScaling,
    /// The angle in radians per position, for each pair of a head's elements that is rotated.
    frequencies: Vec<f32>,
    /// A factor on the rotated elements, which transformers calls `attention_factor`.
    amplitude: f32,
    /// LongRoPE's frequencies for a row that is longer than this many tokens.
    long: Option<(usize, Vec<f32>)>,
    /// A hash of the numbers that the frequencies come from, for the graph's fingerprint. The frequencies themselves
    /// cannot be hashed, because `powf` may round differently on another machine.
    pub(super) settings: Key,
}

/// How the frequencies were made from θ^(−2i/size).
#[derive(Clone)]
pub enum RopeScaling {
    None,
    Linear(f32),
    /// Each frequency has a divisor of its own, as in Llama 3 and Gemma 4.
    ByFrequency,
    Yarn(Yarn),
    Long {
        short: Vec<f32>,
        long: Vec<f32>,
        original: usize,
    },
}

/// The settings of YaRN. The frequencies are divided by `factor` if they make fewer than the first number of `cycles` in
/// the `original` context length, and are kept if they make more than the second.
#[derive(Clone, Copy)]
pub struct Yarn {
    pub factor: f32,
    pub cycles: (f32, f32),
    pub original: f32,
    /// Whether the ramp between the two begins and ends at whole indices.
    pub truncates: bool,
}

/// Adds a named group of numbers to the hash of the settings.
fn with_setting(settings: Key, name: &str, numbers: &[f32]) -> Key {
    numbers.iter().fold(settings.named(name), |key, number| key.with(number.to_bits().into()))
}

impl Rope {
    /// The frequencies θ^(−2i/size) for the first `size` elements of each head.
    pub fn new(theta: f32, size: usize) -> Self {
        Self {
            theta,
            scaling: RopeScaling::None,
            frequencies: (0..size / 2).map(|i| theta.powf((2 * i) as f32 / size as f32).recip()).collect(),
            amplitude: 1.0,
            long: None,
            settings: with_setting(Key(size as u64), "theta", &[theta]),
        }
    }

    /// Linear scaling, which divides every frequency by `factor`.
    pub fn linear(self, factor: f32) -> Self {
        Self {
            frequencies: self.frequencies.into_iter().map(|frequency| frequency / factor).collect(),
            settings: with_setting(self.settings, "linear", &[factor]),
            scaling: if let RopeScaling::None = self.scaling {
                RopeScaling::Linear(factor)
            } else {
                RopeScaling::ByFrequency
            },
            ..self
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
        Self { frequencies: scaled.collect(), settings, scaling: RopeScaling::ByFrequency, ..self }
    }

    /// Gemma 4's form, in which only the first `count` pairs are rotated.
    pub fn proportional(mut self, count: usize) -> Self {
        self.frequencies.iter_mut().skip(count).for_each(|frequency| *frequency = 0.0);
        let settings = with_setting(self.settings, "proportional", &[count as f32]);
        Self { settings, scaling: RopeScaling::ByFrequency, ..self }
    }

    /// YaRN's scaling, which is like Llama 3's with a ramp over the frequencies' indices.
    pub fn yarn(self, yarn: Yarn) -> Self {
        let (Yarn { factor, cycles, original, truncates }, theta) = (yarn, self.theta);
        let size = 2.0 * self.frequencies.len() as f64;
        let index = |cycles: f32| {
            size * (f64::from(original) / (f64::from(cycles) * std::f64::consts::TAU)).ln()
                / (2.0 * f64::from(theta).ln())
        };
        let (low, high) = if truncates {
            (index(cycles.1).floor(), index(cycles.0).ceil())
        } else {
            (index(cycles.1), index(cycles.0))
        };
        let (low, high) = (low.max(0.0), high.min(size - 1.0));
        let span = if high == low { 0.001 } else { (high - low) as f32 };
        let scaled = self.frequencies.iter().enumerate().map(|(index, frequency)| {
            let kept = 1.0 - ((index as f32 - low as f32) / span).clamp(0.0, 1.0);
            frequency / factor * (1.0 - kept) + frequency * kept
        });
        let settings = with_setting(self.settings, "yarn", &[factor, cycles.0, cycles.1, original, truncates.into()]);
        Self { frequencies: scaled.collect(), settings, scaling: RopeScaling::Yarn(yarn), ..self }
    }

    /// LongRoPE, which divides each frequency by a factor of its own. A row of more than `original` tokens takes the `long`
    /// factors, from its first token on.
    pub fn longrope(self, short: &[f32], long: &[f32], original: usize) -> Self {
        let divided = |factors: &[f32]| {
            self.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect()
        };
        let settings = with_setting(self.settings, "longrope", &[short, long, &[original as f32]].concat());
        let scaling = RopeScaling::Long { short: short.into(), long: long.into(), original };
        Self { frequencies: divided(short), long: Some((original, divided(long))), settings, scaling, ..self }
    }

    pub fn with_amplitude(self, amplitude: f32) -> Self {
        Self { amplitude, settings: with_setting(self.settings, "amplitude", &[amplitude]), ..self }
    }

    pub fn amplitude(&self) -> f32 {
        self.amplitude
    }

    /// How many of a head's elements have a frequency.
    pub fn rotary_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// What each frequency has been divided by. For a pair that is not rotated, that is a very large number.
    pub fn divisors(&self) -> Vec<f32> {
        let plain = Self::new(self.theta, self.rotary_dim()).frequencies;
        plain.iter().zip(&self.frequencies).map(|(plain, scaled)| (plain / scaled).min(1e30)).collect()
    }

    /// The length beyond which a row takes LongRoPE's long factors, if there is one.
    pub(super) fn switch_length(&self) -> Option<usize> {
        self.long.as_ref().map(|(length, _)| *length)
    }

    /// The angles of a packing's tokens. Rows on both sides of [`Self::switch_length`] must share no prefix.
    pub(super) fn angles(&self, head_size: usize, packing: &Packing, cx: &mut Context) -> Result<Angles> {
        let mut angles = |length: usize| {
            let long = self.long.as_ref().filter(|(original, _)| length > *original);
            let frequencies = long.map_or(&self.frequencies, |(_, frequencies)| frequencies);
            cx.angles(Rotary { frequencies, amplitude: self.amplitude, head_size }, packing)
        };
        let is_long = |length: &usize| self.switch_length().is_some_and(|original| *length > original);
        let lengths = packing.lengths();
        if lengths.windows(2).all(|pair| is_long(&pair[0]) == is_long(&pair[1])) {
            return angles(lengths.first().copied().unwrap_or(0));
        }
        let by_row = lengths.iter().map(|&length| angles(length)).collect::<Result<Vec<_>>>()?;
        Ok(Angles::join(&by_row.iter().zip(packing.rows().iter().cloned()).collect::<Vec<_>>())?)
    }
}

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
    long: Option<LongFrequencies>,
    /// A hash of the numbers that the frequencies come from, for the graph's fingerprint. The frequencies themselves
    /// cannot be hashed, because `powf` may round differently on another machine.
    pub(super) settings: Key,
}

/// LongRoPE's frequencies for a row that is longer than `original` tokens.
#[derive(Clone)]
struct LongFrequencies {
    original: usize,
    frequencies: Vec<f32>,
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

/// Which frequencies are scaled, by how many cycles they make in the original context length.
#[derive(Clone, Copy)]
pub struct Cycles {
    /// A frequency that makes fewer is divided by the whole factor.
    pub slow: f32,
    /// A frequency that makes more is kept.
    pub fast: f32,
}

/// The settings of YaRN. The slow frequencies are divided by `factor`, and the fast ones are kept.
#[derive(Clone, Copy)]
pub struct Yarn {
    pub factor: f32,
    pub cycles: Cycles,
    pub original: f32,
    /// Whether the ramp between the two begins and ends at whole indices.
    pub truncates: bool,
}

impl Yarn {
    /// The index of the frequency that makes this many cycles in the original context, for `size` rotated elements.
    fn index_of(&self, cycles: f32, size: f64, theta: f32) -> f64 {
        let positions_per_radian = f64::from(self.original) / (f64::from(cycles) * std::f64::consts::TAU);
        size * positions_per_radian.ln() / (2.0 * f64::from(theta).ln())
    }
}

/// Adds a named group of numbers to the hash of the settings.
fn with_setting(settings: Key, name: &str, numbers: &[f32]) -> Key {
    let mut hash = settings.named(name);
    for number in numbers {
        hash = hash.with(number.to_bits().into());
    }
    hash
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
    pub fn linear(mut self, factor: f32) -> Self {
        for frequency in &mut self.frequencies {
            *frequency /= factor;
        }

        self.settings = with_setting(self.settings, "linear", &[factor]);
        // On top of another scaling, no one factor describes the result.
        self.scaling = match self.scaling {
            RopeScaling::None => RopeScaling::Linear(factor),
            _ => RopeScaling::ByFrequency,
        };
        self
    }

    /// Llama 3's scaling. It divides by `factor` the frequencies that make fewer than `slow` cycles in the `original`
    /// context length, keeps those that make more than `fast`, and interpolates between.
    pub fn llama3(mut self, factor: f32, Cycles { slow, fast }: Cycles, original: f32) -> Self {
        for frequency in &mut self.frequencies {
            let wavelength = TAU / *frequency;
            let cycles = original / wavelength;
            let kept = ((cycles - slow) / (fast - slow)).clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }

        self.settings = with_setting(self.settings, "llama3", &[factor, slow, fast, original]);
        self.scaling = RopeScaling::ByFrequency;
        self
    }

    /// Gemma 4's form, in which only the first `count` pairs are rotated.
    pub fn proportional(mut self, count: usize) -> Self {
        for frequency in self.frequencies.iter_mut().skip(count) {
            *frequency = 0.0;
        }

        self.settings = with_setting(self.settings, "proportional", &[count as f32]);
        self.scaling = RopeScaling::ByFrequency;
        self
    }

    /// YaRN's scaling, which is like Llama 3's with a ramp over the frequencies' indices.
    pub fn yarn(mut self, yarn: Yarn) -> Self {
        let Yarn { factor, cycles: Cycles { slow: slow_cycles, fast: fast_cycles }, original, truncates } = yarn;
        let size = 2.0 * self.frequencies.len() as f64;

        let mut ramp_start = yarn.index_of(fast_cycles, size, self.theta);
        let mut ramp_end = yarn.index_of(slow_cycles, size, self.theta);
        if truncates {
            ramp_start = ramp_start.floor();
            ramp_end = ramp_end.ceil();
        }
        ramp_start = ramp_start.max(0.0);
        // The limit is the last element's index and not the last frequency's, as in transformers.
        ramp_end = ramp_end.min(size - 1.0);
        // An empty ramp would divide by zero, and transformers widens it by this much.
        let span = if ramp_end == ramp_start { 0.001 } else { (ramp_end - ramp_start) as f32 };

        for (index, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = 1.0 - ((index as f32 - ramp_start as f32) / span).clamp(0.0, 1.0);
            *frequency = *frequency / factor * (1.0 - kept) + *frequency * kept;
        }

        let numbers = [factor, slow_cycles, fast_cycles, original, truncates.into()];
        self.settings = with_setting(self.settings, "yarn", &numbers);
        self.scaling = RopeScaling::Yarn(yarn);
        self
    }

    /// LongRoPE, which divides each frequency by a factor of its own. A row of more than `original` tokens takes the `long`
    /// factors, from its first token on.
    pub fn longrope(mut self, short: &[f32], long: &[f32], original: usize) -> Self {
        let long_frequencies = self.frequencies_divided_by(long);
        let short_frequencies = self.frequencies_divided_by(short);
        self.long = Some(LongFrequencies { original, frequencies: long_frequencies });
        self.frequencies = short_frequencies;

        let numbers = [short, long, &[original as f32]].concat();
        self.settings = with_setting(self.settings, "longrope", &numbers);
        self.scaling = RopeScaling::Long { short: short.into(), long: long.into(), original };
        self
    }

    fn frequencies_divided_by(&self, factors: &[f32]) -> Vec<f32> {
        self.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect()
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

    /// What each frequency has been divided by. For a pair that is not rotated, a very large number stands for infinity.
    pub fn divisors(&self) -> Vec<f32> {
        let plain = Self::new(self.theta, self.rotary_dim()).frequencies;
        plain.iter().zip(&self.frequencies).map(|(plain, scaled)| (plain / scaled).min(1e30)).collect()
    }

    /// The length beyond which a row takes LongRoPE's long factors, if there is one.
    pub(super) fn switch_length(&self) -> Option<usize> {
        self.long.as_ref().map(|long| long.original)
    }

    /// Whether a row of this length takes LongRoPE's long factors.
    fn is_long(&self, length: usize) -> bool {
        self.switch_length().is_some_and(|original| length > original)
    }

    /// The rotation for a row of this length.
    fn rotary(&self, length: usize, head_size: usize) -> Rotary<'_> {
        let frequencies = match &self.long {
            Some(long) if self.is_long(length) => &long.frequencies,
            _ => &self.frequencies,
        };
        Rotary { frequencies, amplitude: self.amplitude, head_size }
    }

    /// The angles of a packing's tokens. Rows on both sides of [`Self::switch_length`] must share no prefix.
    pub(super) fn angles(&self, head_size: usize, packing: &Packing, cx: &mut Context) -> Result<Angles> {
        let lengths = packing.lengths();
        let first_length = lengths.first().copied().unwrap_or(0);
        let rows_agree = lengths.iter().all(|&length| self.is_long(length) == self.is_long(first_length));
        if rows_agree {
            return cx.angles(self.rotary(first_length, head_size), packing);
        }

        // Each row takes its tokens' part of the angles that the whole packing would have with that row's frequencies.
        let mut by_row = Vec::with_capacity(lengths.len());
        for &length in lengths {
            by_row.push(cx.angles(self.rotary(length, head_size), packing)?);
        }
        let angles_and_tokens: Vec<_> = by_row.iter().zip(packing.rows().iter().cloned()).collect();
        Ok(Angles::join(&angles_and_tokens)?)
    }
}

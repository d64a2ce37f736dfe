//! Random numbers as a pure function of a key, as in JAX, so that no generator state has to be saved to repeat them.
//!
//! This is SplitMix64, written out because stored runs resume on its exact values: a crate's generator is free to
//! change between versions.

use serde::{Deserialize, Serialize};

/// A seed from which further seeds and random numbers are derived. It also serves as a stable hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(pub u64);

impl Key {
    /// Derives a new key from this one and a number, like JAX's `fold_in`.
    pub fn with(self, part: u64) -> Self {
        let mut z = (self.0.rotate_left(23) ^ part).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(z ^ (z >> 31))
    }

    /// Derives a new key from this one and a string.
    pub fn named(self, name: &str) -> Self {
        let mut key = self.with(name.len() as u64);
        for byte in name.bytes() {
            key = key.with(byte.into());
        }
        key
    }

    /// A random number generator that is seeded with this key.
    pub fn draws(self) -> Draws {
        Draws { key: self, drawn: 0 }
    }
}

/// A random number generator. Its n-th number depends only on its key and n.
pub struct Draws {
    key: Key,
    drawn: u64,
}

impl Draws {
    fn bits(&mut self) -> u64 {
        self.drawn += 1;
        self.key.with(self.drawn).0
    }

    /// Uniform in [0, 1).
    pub fn unit(&mut self) -> f32 {
        // The top 24 bits are as many as an f32 holds exactly.
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// Uniform in ±`bound`.
    pub fn within(&mut self, bound: f32) -> f32 {
        (2.0 * self.unit() - 1.0) * bound
    }

    /// Standard normal, by Box and Muller.
    pub fn normal(&mut self) -> f32 {
        // 1 − unit is never 0, whose logarithm is infinite.
        let radius = (-2.0 * (1.0 - self.unit()).ln()).sqrt();
        let angle = std::f32::consts::TAU * self.unit();
        radius * angle.cos()
    }

    /// Uniform in `0..end`, and 0 when that is empty.
    pub fn below(&mut self, end: usize) -> usize {
        // The bits are a fraction of 2⁶⁴, and this is that fraction of `end`.
        ((u128::from(self.bits()) * end as u128) >> 64) as usize
    }

    /// One of `items`, chosen uniformly, or `None` if there are none.
    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        items.get(self.below(items.len()))
    }

    /// An index drawn in proportion to its weight, if any weight is above zero.
    pub fn weighted(&mut self, weights: &[f64]) -> Option<usize> {
        let mut remaining = f64::from(self.unit()) * weights.iter().sum::<f64>();
        for (index, weight) in weights.iter().enumerate() {
            remaining -= weight;
            if remaining < 0.0 {
                return Some(index);
            }
        }
        // Rounding can leave a little over.
        weights.iter().rposition(|&weight| weight > 0.0)
    }

    /// Shuffles in place, by Fisher and Yates.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

/// A stable hash of `text` as six hexadecimal digits, which are its top 24 bits, to tell names apart.
pub fn short_hash(text: &str) -> String {
    format!("{:06x}", Key::default().named(text).0 >> 40)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean(values: &[f32]) -> f32 {
        values.iter().sum::<f32>() / values.len() as f32
    }

    fn variance(values: &[f32]) -> f32 {
        let mean = mean(values);
        values.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / values.len() as f32
    }

    #[test]
    fn draws_have_the_moments_of_their_distributions() {
        let mut draws = Key(7).draws();

        let uniform: Vec<_> = (0..50_000).map(|_| draws.unit()).collect();
        assert!((mean(&uniform) - 0.5).abs() < 0.01);
        assert!((variance(&uniform) - 1.0 / 12.0).abs() < 0.003);

        let normal: Vec<_> = (0..50_000).map(|_| draws.normal()).collect();
        assert!(mean(&normal).abs() < 0.02);
        assert!((variance(&normal) - 1.0).abs() < 0.03);
    }

    #[test]
    fn the_order_of_parts_matters() {
        assert_ne!(Key(0).with(1).with(2), Key(0).with(2).with(1));
        assert_ne!(Key(1).with(2), Key(2).with(1));
    }
}

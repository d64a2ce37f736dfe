//! What the unit tests share.

use candle_core::{Device, Tensor};

use crate::random::Key;

/// Seeded values in ±1.
pub fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut draws = Key(seed).draws();
    let values = (0..shape.iter().product()).map(|_| draws.within(1.0)).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

/// The same `cases` cases on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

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

/// A file or folder among the reference cases.
pub fn case(path: &str) -> String {
    format!("{}/tests/reference/cases/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The defaults with a tiny model of a family, the reference pairs, and some `--set`s.
pub fn experiment(family: &str, sets: &[&str]) -> crate::config::Experiment {
    let start =
        [format!("base_model={}", case(&format!("models/{family}"))), format!("data_dir={}", case("data/pairs"))];
    let sets = start.iter().map(String::as_str).chain(sets.iter().copied()).map(|set| set.parse().unwrap());
    crate::config::Experiment::bare(".".as_ref(), sets.collect()).unwrap()
}

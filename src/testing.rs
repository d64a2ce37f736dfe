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

/// Holds the part of a page between `<!-- name -->` and `<!-- end -->` to `text`. With `UPDATE_DOCS` set, writes it.
pub fn assert_generated(page: &str, name: &str, text: &str) {
    let path = format!("{}/{page}", env!("CARGO_MANIFEST_DIR"));
    let opening = format!("<!-- {name} -->\n");
    let found = std::fs::read_to_string(&path).unwrap();
    let (before, rest) = found.split_once(&opening).unwrap();
    let wanted = format!("{before}{opening}{text}{}", &rest[rest.find("<!-- end -->").unwrap()..]);
    match std::env::var_os("UPDATE_DOCS") {
        Some(_) => std::fs::write(path, wanted).unwrap(),
        None => assert!(found == wanted, "{page} is out of date: run the tests with UPDATE_DOCS=1"),
    }
}

/// Whether the test of this name has its process to itself. If not, it is run in one, and must pass there.
pub fn is_alone(name: &str) -> bool {
    const ALONE: &str = "LORADECK_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return true;
    }
    let output =
        std::process::Command::new(std::env::current_exe().unwrap()).arg(name).env(ALONE, "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}");
    false
}

//! Helpers that the unit tests share: seeded inputs, the reference cases, and checks of generated docs.

use std::{env, fs, process::Command};

use candle_core::{Device, Tensor};

use crate::{config::Experiment, random::Key, report::Silent, session::plan_new_run, train::RunPlan};

/// A CPU tensor of seeded uniform values between -1 and 1.
pub fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut draws = Key(seed).draws();
    let count: usize = shape.iter().product();
    let values = (0..count).map(|_| draws.within(1.0)).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

/// A proptest config that tries `cases` cases, which are identical on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Asserts that `gradient` is the derivative at 0 of `loss`.
#[track_caller]
pub fn assert_is_gradient(gradient: f64, loss: impl Fn(f64) -> f64) {
    const STEP: f64 = 1e-6;
    let numeric = (loss(STEP) - loss(-STEP)) / (2.0 * STEP);
    assert!((gradient - numeric).abs() < 1e-6, "{gradient} is not {numeric}");
}

/// The absolute path of a file or folder under tests/reference/cases.
pub fn case(path: &str) -> String {
    format!("{}/tests/reference/cases/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// A default experiment on the tiny reference model of `family` and the reference pairs, with `sets` applied as
/// `--set`s.
pub fn experiment(family: &str, sets: &[&str]) -> Experiment {
    let base_model = format!("base_model={}", case(&format!("models/{family}")));
    let data_dir = format!("data_dir={}", case("data/pairs"));
    let mut texts = vec![base_model.as_str(), data_dir.as_str(), "bf16=false"];
    texts.extend(sets);

    let settings = texts.iter().map(|text| text.parse().unwrap()).collect();
    Experiment::bare(".".as_ref(), settings).unwrap()
}

/// The plan of a new run of an experiment.
pub fn plan(experiment: &Experiment) -> RunPlan {
    plan_new_run(experiment, None, &Silent).unwrap()
}

/// Asserts that the part of a docs page between `<!-- name -->` and `<!-- end -->` equals `text`. With `UPDATE_DOCS`
/// set, it rewrites that part instead.
pub fn assert_generated(page: &str, name: &str, text: &str) {
    let path = format!("{}/{page}", env!("CARGO_MANIFEST_DIR"));
    let found = fs::read_to_string(&path).unwrap();

    let opening = format!("<!-- {name} -->\n");
    let (before, rest) = found.split_once(&opening).unwrap();
    let after = &rest[rest.find("<!-- end -->").unwrap()..];
    let wanted = format!("{before}{opening}{text}{after}");

    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, wanted).unwrap();
    } else {
        assert!(found == wanted, "{page} is out of date: run the tests with UPDATE_DOCS=1");
    }
}

/// For a test that needs a process to itself. Returns true in that process. Anywhere else, it runs the test `name` in a
/// new process, asserts that it passes, and returns false.
pub fn is_alone(name: &str) -> bool {
    const ALONE: &str = "LORADECK_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        return true;
    }

    let test_program = env::current_exe().unwrap();
    let output = Command::new(test_program).arg(name).env(ALONE, "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}");
    false
}

/// Asks the stand-in for a card for the largest `allocation` or `download` that this thread has made since it last asked.
#[cfg(feature = "cuda")]
pub fn largest_on_the_stand_in(what: &str) -> usize {
    let name = std::ffi::CString::new(format!("stand_in_largest_{what}")).unwrap();
    // SAFETY: the name ends with a zero byte.
    let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!function.is_null(), "this test needs tests/gpu/emulate");
    // SAFETY: the stand-in's function of that name has this type.
    unsafe { std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> usize>(function)() }
}

//! Tests inject and `prepare`.

use std::fs;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{error_text, experiment_with_seed_file};
use crate::{
    config::InjectConfig,
    data::{SplitSizes, noise::Injector, prepare},
    error::Result,
    random::Key,
    report::Silent,
    testing::seeded,
};

/// An injector that draws exactly one of `ops` for each row.
fn injector(ops: Value, language: &str) -> Result<Injector> {
    let config = json!({"sampling": {"ops_per_example_min": 1, "ops_per_example_max": 1}, "ops": ops});
    Injector::new(&serde_json::from_value::<InjectConfig>(config).unwrap(), language)
}

#[test]
fn each_op_makes_its_own_kind_of_noise() {
    for (op, pattern) in [
        (json!({"filler": {"words": ["um"]}}), r"^(um Go on|Go um on|Go on um) Monday\.$"),
        (json!({"repetition": {"max_words": 1}}), r"\b(\w+) \1\b"),
        (json!({"false_start": {"words": ["uh"]}}), r"^Go( on)? uh Go on Monday\.$"),
        (json!({"stutter": 1}), r"^Go on Mo?- Monday\.$"),
        (json!({"self_correction": {"words": ["no"]}}), r"^Go on (?!Mon)\w+day no Monday\.$"),
        (json!({"typo": 1}), r"^Go on M(?!onday\.)[onday]{4,6}\.$"),
        (json!({"drop_punctuation": 1}), "^Go on Monday$"),
        (json!({"lowercase": {"always": true}}), r"^go on monday\.$"),
    ] {
        let regex = fancy_regex::Regex::new(pattern).unwrap();
        for seed in 0..20 {
            let noisy = injector(op.clone(), "en-GB").unwrap().inject("Go on Monday.", "", Key(seed).draws());
            assert!(regex.is_match(&noisy.text).unwrap(), "{op}: {noisy:?}");
            assert_eq!(noisy.ops.len(), 1, "{op}: {noisy:?}");
        }
    }

    let message = error_text(injector(json!({"filler": 1}), "fi"));
    assert!(message.contains("no word lists for the language `fi`; the choices are en, de"));
    assert!(injector(json!({"typo": 1}), "fi").is_ok());

    let drops_punctuation = injector(json!({"drop_punctuation": 1}), "en").unwrap();
    let bare = drops_punctuation.inject("So—yes,at 3.50: 你好，世界。", "", Key(0).draws());
    assert_eq!(bare.text, "So yes at 3.50 你好世界");
}

#[test]
fn prepare_repeats_itself_leaks_nothing_and_replaces_only_its_own_files() {
    let folder = tempfile::tempdir().unwrap();
    let with = |more: &[&str]| {
        prepare(&experiment_with_seed_file(folder.path(), more), &Silent).map(|prepared| prepared.outcome)
    };
    let file = |name: &str| folder.path().join("data").join(name);
    let text_of = |name: &str| fs::read_to_string(file(name)).unwrap();
    let sentences: String = (0..100).map(|line| format!("Sentence {}.\n", line % 50)).collect();
    fs::write(folder.path().join("seed.txt"), sentences).unwrap();

    assert_eq!(with(&[]).unwrap().rows, SplitSizes { train: 80, val: 10, test: 10 });
    let first = ["train.jsonl", "val.jsonl", "test.jsonl"].map(text_of);
    for line in 0..50 {
        let completion = format!(":\"Sentence {line}.\"");
        assert_eq!(first.iter().filter(|text| text.contains(&completion)).count(), 1, "{completion}");
    }

    assert!(!with(&[]).unwrap().written);
    assert!(with(&["random_seed=1"]).unwrap().written);
    assert!(with(&[]).unwrap().written);
    assert_eq!(text_of("train.jsonl"), first[0]);

    assert!(error_text(with(&["ops={}"])).contains("it would teach copying"));
    assert_eq!(with(&[]).unwrap().warnings, [""; 0]);

    fs::write(file("val.jsonl"), "mine").unwrap();
    assert!(with(&[]).unwrap().warnings[0].contains("has been edited"));
    assert!(error_text(with(&["random_seed=1"])).contains("was edited"));
    assert_eq!(text_of("train.jsonl"), first[0]);
    assert_eq!(text_of("val.jsonl"), "mine");
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn inject_takes_any_text_and_repeats_itself(clean in r"(\PC{0,6}| |Monday|\.\.\.|\n){0,8}", seed: u64) {
        let ops = ["filler", "repetition", "false_start", "stutter", "self_correction", "typo", "drop_punctuation", "lowercase"];
        let injector = injector(ops.map(|op| (op, json!({"always": true}))).into_iter().collect(), "en").unwrap();
        prop_assert_eq!(injector.inject(&clean, &clean, Key(seed).draws()), injector.inject(&clean, &clean, Key(seed).draws()));
    }
}

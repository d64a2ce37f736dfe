//! Tests of loading, layering, reporting and watching config files, and of the files generated from the key table.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::mpsc,
    time::Duration,
};

use proptest::prelude::*;

use super::{schema::reference, *};
use crate::{
    error::{Error, ErrorKind, Result},
    testing::seeded,
};

const LEAST: &str = "base_model: owner/model\ndata_dir: data\n";

fn load(text: impl AsRef<[u8]>, sets: &[&str]) -> Result<Experiment> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("train.yaml"), text).unwrap();
    let overrides = sets.iter().map(|set| set.parse()).collect::<Result<_>>()?;
    Experiment::open(folder.path(), overrides)
}

fn mistake(more: &str) -> String {
    let error = load(format!("{LEAST}{more}"), &[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input);

    let text = error.to_string();
    let (_, after_file) = text.split_once("train.yaml").unwrap();
    after_file.into()
}

/// The line of each error in `error`.
fn lines_of(error: Error) -> Vec<usize> {
    let mut lines = Vec::new();
    for error in error.into_each() {
        let line = error.location().unwrap().line;
        lines.push(line.unwrap());
    }
    lines
}

#[test]
fn a_mistyped_key_is_shown_at_its_line_with_the_right_one() {
    let expected =
        ":3: unknown key `lerning_rate`; did you mean `learning_rate`?\n  |\n3 | lerning_rate: 1\n  | ^^^^^^^^^^^^^^^";
    assert_eq!(mistake("lerning_rate: 1\n"), expected);
}

#[test]
fn each_kind_of_mistake_names_its_line_and_cause() {
    for (more, expected) in [
        ("lora:\n  r: 8\n  alpa: 2", ":5: unknown key `alpa`; did you mean `alpha`?"),
        ("lora: {r: 0}", ":3: `lora.r` must be a whole number, 1 or more, but is `0`"),
        ("learning_rate: fast", ":3: `learning_rate` must be a number, but is the text \"fast\""),
        ("learning_rate:", ":3: `learning_rate` must be a number, but is empty"),
        ("learning_rate: .nan", ":3: `learning_rate` must be a finite number"),
        ("learning_rate: -1", ":3: `learning_rate` must be 0 or more"),
        ("lr_scheduler_type: cosin", ":3: unknown value `cosin`; did you mean `cosine`?"),
        ("seed: 1\nshuffle: true\nseed: 2", ":5: the key `seed` is given twice"),
        ("bf16: true\nfp16: true", ":4: `fp16` and `bf16` cannot both be true"),
        ("device: gpu", ":3: `device`: `gpu` is not auto, cpu, cuda or cuda:N"),
        ("seed_path: x", ":3: `seed_path` belongs in data.yaml"),
        ("columns: {prompt: q}", ":3: `columns` needs `prompt` and `completion`"),
        ("system_prompt: é: b", ":3: mapping values are not allowed"),
    ] {
        assert!(mistake(more).starts_with(expected), "{}", mistake(more));
    }
    assert!(load("base_model: m", &[]).unwrap_err().to_string().contains("`data_dir` is required"));
}

/// The first line of each error that loading these files gives, without the folder.
fn headlines(files: &[(&str, &str)], sets: &[&str]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }

    let overrides = sets.iter().map(|set| set.parse().unwrap()).collect();
    let error = Experiment::open(folder.path(), overrides).unwrap_err();
    error.into_each().map(|error| error.headline_with(crate::files::file_name)).collect()
}

#[test]
fn every_mistake_in_every_file_is_reported_at_once_in_order_of_line() {
    let train = "base_model: m\nsead: 1\nweight_decay: -1\nlora:\n  r: x\n  alpa: 2\n  dropout: 3\nops: {}\n\
        probes:\n- [1]\n- fine\n- [2]\n";
    let files = [
        ("train.yaml", train),
        ("data.yaml", "random_seed: x\nsplits: {train: 0.5}"),
        ("inject.yaml", "ops: ["),
        ("graph.yaml", "- through: rellu\n- through: relu\n- merge: ad"),
    ];
    let expected = [
        "--set: unknown key `shufle`; did you mean `shuffle`?",
        "--set adam_beta1: `adam_beta1` must be at least 0",
        "train.yaml:2: unknown key `sead`; did you mean `seed`?",
        "train.yaml:3: `weight_decay` must be 0 or more",
        "train.yaml:5: `lora.r` must be a whole number",
        "train.yaml:6: unknown key `alpa`",
        "train.yaml:7: `lora.dropout` must be at least 0",
        "train.yaml:8: `ops` belongs in inject.yaml",
        "train.yaml:10: `probes.0`: give a text",
        "train.yaml:12: `probes.2`: give a text",
        "train.yaml: `data_dir` is required",
        "data.yaml:1: `random_seed` must be a whole number",
        "data.yaml:2: `splits` must sum to 1",
        "inject.yaml:",
        "graph.yaml:1: unknown value `rellu`",
        "graph.yaml:3: unknown value `ad`",
    ];
    let found = headlines(&files, &["shufle=true", "adam_beta1=2"]);
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    assert!(found.iter().zip(expected).all(|(found, expected)| found.starts_with(expected)), "{found:#?}");
}

#[test]
fn one_mistake_causes_no_second_error() {
    for (name, text) in [
        ("train.yaml", "base_model: m\ndata_dr: d"),
        ("train.yaml", "base_model: [m]\ndata_dir: d"),
        ("train.yaml", "base_model: m\ndata_dir: d\ncolumns: {}"),
        ("train.yaml", "base_model: m\ndata_dir: d\ncolumns: {promt: q, completion: a}"),
        ("train.yaml", "base_model: m\ndata_dir: d\nquantize: {a: b}"),
        ("train.yaml", "base_model: m\ndata_dir: d\nlora: 4"),
        ("train.yaml", "- a list"),
        ("data.yaml", "splits: {train: 0.7, vall: 0.3}"),
        ("data.yaml", "splits: {train: -1}"),
        ("inject.yaml", "sampling: {ops_per_example_min: 5, ops_per_example_max: x}"),
        ("inject.yaml", "ops: {filler: {words: [1]}}"),
    ] {
        let found = headlines(&[("train.yaml", LEAST), (name, text)], &[]);
        assert_eq!(found.len(), 1, "{found:#?}");
    }
}

#[test]
fn only_twenty_errors_are_shown() {
    for (count, has_more) in [(20, false), (21, true), (20_000, true)] {
        let unknown_keys: String = (0..count).map(|number| format!("x{number}: 1\n")).collect();
        let error = load(format!("{LEAST}{unknown_keys}"), &[]).unwrap_err();
        assert_eq!(error.to_string().ends_with("\nThere are more errors; only 20 are shown."), has_more);
        assert_eq!(lines_of(error), (3..23).collect::<Vec<_>>());
    }
}

#[test]
fn only_twenty_broken_rules_are_shown() {
    let sets: String = (0..5000).map(|number| format!("  x+{number}: rows.csv\n")).collect();
    let in_train = load(format!("{LEAST}eval_sets:\n{sets}"), &[]).unwrap_err();
    let source = Source { path: "mix.yaml".into(), text: format!("adapters: {{}}\n\nsets:\n{sets}") };
    let in_mix = Mix::parse(&source, Path::new("/")).unwrap_err();

    for error in [in_train, in_mix] {
        assert!(error.to_string().ends_with("\nThere are more errors; only 20 are shown."));
        assert_eq!(lines_of(error), (4..24).collect::<Vec<_>>());
    }
}

#[test]
fn the_defaults_file_is_generated_from_the_key_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/defaults.yaml");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, reference::defaults_yaml()).unwrap();
    }
    assert_eq!(fs::read_to_string(path).unwrap(), reference::defaults_yaml(), "run the tests with UPDATE_DOCS=1");
}

#[test]
fn printed_lists_of_keys_follow_their_positions() {
    assert_eq!(
        keys::resumable().join(" "),
        "gradient_checkpointing quantize train_batch_size gradient_accumulation_steps device bf16 fp16 tf32 \
         dataloader_num_workers eval_sets"
    );
}

#[test]
fn ordinary_yaml_reads_as_it_should() {
    let text = "\u{feff}base_model: m\r\ndata_dir: d\r\nlearning_rate: &rate 2e-4\r\nweight_decay: *rate\r\nlora:\r\n  <<: {r: 4, alpha: 9}\r\n  r: 2\r\n";
    let train = load(text, &[]).unwrap().train;

    assert_eq!(train.learning_rate, 2e-4);
    assert_eq!(train.weight_decay, 2e-4);
    assert_eq!(train.lora.r.get(), 2);
    assert_eq!(train.lora.alpha, 9.0);
    assert_eq!(train.lora.dropout, 0.05);
}

#[test]
fn set_reaches_any_file_and_is_blamed_for_its_own_mistakes() {
    let sets =
        ["lora.r=4", "system_prompt=Note: be #1", "ops.filler=2", "lora.target_modules=[q_proj]", "data_dir=here"];
    let experiment = load(LEAST, &sets).unwrap();
    assert_eq!(experiment.train.lora.r.get(), 4);
    assert_eq!(experiment.train.system_prompt.as_deref(), Some("Note: be #1"));
    assert_eq!(experiment.inject.ops[&OpName::Filler].settings().weight(), 2.0);
    assert_eq!(experiment.train.data_dir, Some(DataDir::Path(std::env::current_dir().unwrap().join("here"))));

    assert!(load(LEAST, &["lora.r=x"]).unwrap_err().to_string().starts_with("--set lora.r: `lora.r` must be"));
    assert!(load(LEAST, &["sead=1"]).unwrap_err().to_string().ends_with("did you mean `seed`?"));
}

#[test]
fn paths_start_above_a_configs_folder_and_a_written_copy_means_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let configs = folder.path().join("configs");
    fs::create_dir(&configs).unwrap();
    fs::write(configs.join("train.yaml"), LEAST).unwrap();
    fs::write(configs.join("data.yaml"), "seed_path: ../seed.txt\nsplits: {train: 0.9, val: 0.1}").unwrap();

    let experiment = Experiment::load(folder.path()).unwrap().with("lora.r", "3").unwrap();
    assert_eq!(experiment.train.data_dir, Some(DataDir::Path(folder.path().join("data"))));
    assert_eq!(experiment.data.seed_path, Some(folder.path().with_file_name("seed.txt")));

    let copy = folder.path().join("copy");
    experiment.write(&copy).unwrap();
    assert_eq!(changes(&experiment, &Experiment::load(copy).unwrap()), []);

    let edited = experiment.with("learning_rate", "1").unwrap().with("lora.r", "5").unwrap();
    let found: Vec<_> =
        changes(&experiment, &edited).iter().map(|change| (change.key.clone(), change.timing())).collect();
    assert_eq!(found, [("lora.r".into(), Timing::NewRun), ("learning_rate".into(), Timing::Live)]);
}

#[test]
fn an_experiment_passes_between_processes_with_its_files_as_a_list() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("train.yaml"), LEAST).unwrap();
    fs::write(folder.path().join("inject.yaml"), "ops: {}").unwrap();
    let experiment = Experiment::load(folder.path()).unwrap();

    let sent = serde_json::to_value(&experiment).unwrap();
    assert_eq!(sent["sources"][2]["text"], "ops: {}");

    let received: Experiment = serde_json::from_str(&sent.to_string()).unwrap();
    assert_eq!(received, experiment);
}

#[test]
fn files_past_the_limits_are_refused() {
    let wide = format!("a: &a [{}]\nb: [{}]", "x,".repeat(100_000), "*a,".repeat(100_000));
    let deep = (0..30).map(|n| format!("k{}: &k{0} [*k{n}, *k{n}, *k{n}]\n", n + 1)).collect::<String>();
    for (text, expected) in [
        ("#".repeat((1 << 20) + 1), "larger than the limit of 1 MiB"),
        (wide, "aliases expand"),
        (format!("k0: &k0 x\n{deep}"), "aliases expand"),
        ("[".repeat(500_000), "brackets are open"),
    ] {
        assert!(load(text, &[]).unwrap_err().to_string().contains(expected), "{expected}");
    }
}

#[test]
fn every_key_has_a_default_a_description_and_a_place_in_the_schema() {
    let experiment = load(LEAST, &[]).unwrap();
    let schemas = ["train", "data", "inject"].map(|name| schema(name).unwrap());
    for key in flatten(&experiment).keys().filter(|key| *key != "graph") {
        let pointer = format!("/properties/{}/description", key.replace('.', "/properties/"));
        assert!(description(key).ends_with('.'), "{key}");
        assert!(schemas.iter().any(|schema| schema.pointer(&pointer).is_some()), "{key}");
    }
}

#[test]
fn the_manual_lists_every_key() {
    let mut list = "| key | default | an edit takes effect | meaning |\n| --- | --- | --- | --- |\n".to_owned();
    for key in keys::KEYS.keys() {
        let timing = match Timing::of(key) {
            Timing::Live => "live",
            Timing::AtOnce => "at once",
            Timing::NewRun => "in a new run",
        };
        list += &format!("| `{key}` | `{}` | {timing} | {} |\n", default_text(key), description(key));
    }
    crate::testing::assert_generated("docs/config.md", "keys", &list);
}

#[test]
fn a_mix_survives_saving_and_moving_with_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let mut mix = Mix::default();
    let local = folder.path().join("runs/20260101-120000-tidy/adapter");
    for path in [&*local.to_string_lossy(), "owner/tidy@v2"] {
        mix.adapters.insert(mix.name_for(path), MixEntry::new(path));
    }

    let ScaleSetting { slider, value } = Selector::parse_setting("tidy:*.mlp.*=-0.5").unwrap();
    mix.set(&slider, value).unwrap();
    assert!(mix.set(&slider, f64::NAN).is_err());
    assert!(mix.set(&Selector::adapter("x"), 1.0).is_err());
    assert_eq!(mix.settings(), ["tidy=1", "tidy:*.mlp.*=-0.5", "tidy@v2=1"]);

    let file = folder.path().join("mix.yaml");
    mix.save(&file, folder.path()).unwrap();
    let source = Source::read(&file).unwrap();
    assert_eq!(Mix::parse(&source, folder.path()).unwrap(), mix);

    let moved = Mix::parse(&source, Path::new("/moved")).unwrap();
    assert_eq!(moved.adapters[0].path, "/moved/runs/20260101-120000-tidy/adapter");
}

#[test]
fn saves_are_seen_in_place_by_rename_through_a_link_and_without_events() {
    type Begin = fn(Vec<PathBuf>, Box<dyn Fn(Vec<PathBuf>) + Send>) -> Watch;

    for begin in [Watch::new, Watch::polling] as [Begin; 2] {
        let here = tempfile::tempdir().unwrap();
        let elsewhere = tempfile::tempdir().unwrap();
        let link = here.path().join("train.yaml");
        let real = elsewhere.path().join("real.yaml");
        fs::write(&real, "0").unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();

        let (sender, seen) = mpsc::channel();
        let on_change = Box::new(move |files| {
            let _ = sender.send(files);
        });
        let _watch = begin(vec![link.clone()], on_change);

        fs::write(&link, "1").unwrap();
        assert_eq!(seen.recv_timeout(Duration::from_secs(20)).unwrap(), std::slice::from_ref(&link));

        crate::files::write_atomic(&real, "2").unwrap();
        assert_eq!(seen.recv_timeout(Duration::from_secs(20)).unwrap(), [link]);
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_text_gives_a_config_or_an_error_fit_to_print(
        text in r#"(lora|seed|probes|columns|[a-zé東\x1b]{1,3}|: |\n|  |- |\[|\]|\{|\}|,|&a |\*a|<<|!t |"|#|\.inf|-?[0-9]{1,25}|\r|\t|---){0,30}"#,
    ) {
        if let Err(error) = load(format!("{LEAST}{text}"), &[]) {
            prop_assert_eq!(error.kind(), ErrorKind::Input);
            prop_assert!(error.to_string().contains("train.yaml"));
        }
    }
}

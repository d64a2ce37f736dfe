//! Tests that the runs of each objective, the sweep, the queue and the mix that release ef5e8a1 stored still work.
//!
//! That release wrote tests/format-1-ef5e8a1, on the model in tests/format-1. Each run there that has begun and not
//! finished has done three of its six steps. expected.json has the metrics with which that release went on.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

const OLD: &str = "format-1-ef5e8a1";
/// The folder in which the files were written.
const ORIGIN: &str = "/tmp/example";

fn old_project() -> Project {
    let project = Project::empty();
    for folder in ["format-1", OLD] {
        copy_tree(format!("{ROOT}/tests/{folder}"), project.path(folder));
    }
    project
}

/// Makes a file's absolute paths those that it would have if it had been written in the project.
fn relocate(project: &Project, file: &str) {
    let here = project.path("").canonicalize().unwrap();
    project.write(file, project.read(file).replace(ORIGIN, here.to_str().unwrap()));
}

fn expected(project: &Project, name: &str) -> Value {
    let all: Value = serde_json::from_str(&project.read(&format!("{OLD}/expected.json"))).unwrap();
    all[name].clone()
}

/// Asserts that a run's metrics after its third step have every figure that the release gave.
fn assert_goes_on_as_released(project: &Project, run: &str, name: &str) {
    let mut rows = project.rows(run, "step");
    rows.retain(|row| row["step"].as_u64() > Some(3));
    let expected = expected(project, name);
    let expected = expected.as_array().unwrap();
    assert_eq!(rows.len(), expected.len(), "{name}");
    for (row, expected) in rows.iter().zip(expected) {
        for (key, value) in expected.as_object().unwrap() {
            let Some(value) = value.as_f64() else { continue };
            // A margin is a small difference of large sums, whose last bits depend on the processor.
            let tolerance = 2e-4 * value.abs() + 2e-5;
            let found = row[key].as_f64().unwrap();
            assert!((found - value).abs() <= tolerance, "{key} of {name} is {found} and not {value}: {row}");
        }
    }
}

#[test]
fn a_run_of_each_objective_goes_on_to_its_released_numbers() {
    let project = old_project();
    for objective in ["sft", "dpo", "orpo", "simpo", "grpo"] {
        let run = format!("{OLD}/{objective}/run");
        project.json(&format!("resume {run}"));
        assert_goes_on_as_released(&project, &run, objective);
    }
}

/// A sweep's folder is named by a hash of absolute paths, so its config has paths through `/proc/self/cwd`.
#[cfg(target_os = "linux")]
#[test]
fn a_sweep_keeps_its_finished_run_and_finishes_the_one_that_halving_dropped() {
    let project = old_project();
    let runs = format!("{OLD}/sweep/runs");
    let folders = project.names(&runs);
    let sweep = format!("{runs}/{}", folders[0]);
    let finished = format!("{sweep}/learning_rate=0.01/metrics.jsonl");
    let before = project.read(&finished);

    project.json(&format!("sweep {OLD}/sweep --grid learning_rate=0.01,0.0001"));
    assert_eq!(project.names(&runs), folders);
    assert_eq!(project.read(&finished), before);
    assert_goes_on_as_released(&project, &format!("{sweep}/learning_rate=1e-4"), "sweep");
}

#[test]
fn a_waiting_run_of_the_queue_is_trained() {
    let project = old_project();
    // A queue is only good on the host and in the folder where it was made.
    let file = format!("{OLD}/queue/runs/.queue/queue.json");
    relocate(&project, &file);
    project.edit_json(&file, |queue| queue["host"] = rustix::system::uname().nodename().to_str().unwrap().into());

    project.json(&format!("queue start {OLD}/queue"));
    until("the queue's end", || (project.json(&format!("queue {OLD}/queue"))["running"] == false).then_some(()));
    assert_goes_on_as_released(&project, &format!("{OLD}/queue/runs/20261231-095118-queue"), "queue");
}

#[test]
fn a_tuned_mix_has_its_released_loss() {
    let project = old_project();
    relocate(&project, &format!("{OLD}/mix/mix.yaml"));
    let scored = project.json(&format!("eval {OLD}/mix --data {OLD}/rows.jsonl"));
    assert_close(&scored["loss"], &expected(&project, "mix_loss"), 2e-5, "the mix's loss");
}

#[test]
fn a_run_keeps_its_rows_from_its_first_resume_on() {
    let project = old_project();
    let run = format!("{OLD}/sft/run");
    let rows = format!("{OLD}/rows.jsonl");
    let original = project.read(&rows);

    project.write(&rows, original.replacen('a', "o", 1));
    project.fails(&format!("resume {run}"), 2, "has changed since this run began");
    assert_eq!(project.record(&run)["format"], 1);

    project.write(&rows, original);
    let said = project.fails(&format!("resume {run} --stop-at 4"), 0, "from step 3");
    assert!(!said.contains("tokens"), "{said}");
    assert_eq!(project.record(&run)["format"], 2);

    std::fs::remove_file(project.path(&rows)).unwrap();
    project.json(&format!("resume {run}"));
    assert_goes_on_as_released(&project, &run, "sft");
}

#[test]
fn a_run_whose_files_now_give_other_tokens_goes_on_and_says_so() {
    let project = old_project();
    let run = format!("{OLD}/sft/run");
    project.edit_json(&format!("{run}/run.json"), |record| record["token_hash"] = "as a mistaken reader gave".into());

    project.fails(&format!("resume {run}"), 0, "it goes on with the new tokens");
    assert_eq!(project.record(&run)["step"], 6);
}

/// Makes the run of `sft` one that began on the rows that `rewrite` makes of its own. Returns their file's text.
fn rewrite_rows(project: &Project, rewrite: impl Fn(Value) -> Value) -> String {
    let file = format!("{OLD}/rows.jsonl");
    let rows = json_lines(parse_lines(&project.read(&file)).into_iter().map(rewrite));
    project.write(&file, &rows);

    let hash: String = Sha256::digest(&rows).iter().map(|byte| format!("{byte:02x}")).collect();
    project.edit_json(&format!("{OLD}/sft/run/run.json"), |record| record["data_hash"] = hash.into());
    rows
}

/// The release did not read a `system` column beside a list, so this row had the same id as `row`. Today it has another.
fn with_system_beside_a_list(row: Value) -> Value {
    json!({"system": "Be neat.", "prompt": [{"role": "user", "content": row["prompt"]}], "completion": row["completion"]})
}

/// Makes the run of `sft` one that began with this `data_dir`.
fn set_data_dir(project: &Project, data_dir: &str) {
    let config = format!("{OLD}/sft/run/config/train.yaml");
    project.write(&config, project.read(&config).replace(&format!("{ORIGIN}/{OLD}/rows.jsonl"), data_dir));
}

/// Asserts that the run of `sft` resumes, and is then validated on the rows in the file `expected`.
fn assert_resumes_with_validation_rows(project: &Project, expected: &str) {
    let run = format!("{OLD}/sft/run");
    project.fails(&format!("resume {run}"), 0, "it goes on with the new tokens");

    let scored = project.json(&format!("eval {OLD}/sft --adapter {run}/checkpoint-6 --data {expected}"));
    let logged = project.rows(&run, "eval_loss").pop().unwrap();
    assert_close(&scored["loss"], &logged["eval_loss"], 1e-5, "the loss on the rows that the run held out");
}

/// Writes to held-out.jsonl the rows that the run of `sft` held out, as `rewrite` makes them.
fn write_held_out_rows(project: &Project, rewrite: impl Fn(Value) -> Value) {
    project.json(&format!("eval {OLD}/sft --adapter {OLD}/sft/run --out before.jsonl"));
    project.write("held-out.jsonl", json_lines(parse_lines(&project.read("before.jsonl")).into_iter().map(rewrite)));
}

#[test]
fn a_run_whose_rows_now_have_other_ids_keeps_its_split() {
    let project = old_project();
    write_held_out_rows(&project, with_system_beside_a_list);
    rewrite_rows(&project, with_system_beside_a_list);
    let replies = |file: &str| -> Vec<_> {
        parse_lines(&project.read(file)).iter().map(|row| row["completion"].clone()).collect()
    };

    project.json(&format!("eval {OLD}/sft --adapter {OLD}/sft/run --out now.jsonl"));
    assert_eq!(replies("now.jsonl"), replies("before.jsonl"));

    assert_resumes_with_validation_rows(&project, "held-out.jsonl");
    project.json(&format!("eval {OLD}/sft --adapter {OLD}/sft/run --out after.jsonl"));
    assert_eq!(replies("after.jsonl"), replies("before.jsonl"));

    // Its file of rows is made again with that same split.
    std::fs::remove_dir_all(project.path(&format!("{OLD}/sft/run/rows"))).unwrap();
    project.json(&format!("resume {OLD}/sft/run --set max_steps=7"));
}

#[test]
fn a_run_keeps_its_split_where_other_files_of_a_hub_data_set_are_chosen() {
    let project = old_project();
    write_held_out_rows(&project, with_system_beside_a_list);
    let rows = rewrite_rows(&project, with_system_beside_a_list);

    let commit = "a".repeat(40);
    let cache = "hub/hub/datasets--some--rows";
    let listing = json!({"commit": commit, "files": ["rows.jsonl"], "card": null});
    project.write(&format!("{cache}/.listings/{commit}.json"), listing.to_string());
    project.write(&format!("{cache}/snapshots/{commit}/rows.jsonl"), rows);
    set_data_dir(&project, "some/rows");
    project.edit_json(&format!("{OLD}/sft/run/run.json"), |record| {
        record["data_revisions"] = json!({"0": commit});
        record["data_hash"] = "of these rows and a stray file".into();
    });

    assert_resumes_with_validation_rows(&project, "held-out.jsonl");
}

#[test]
fn a_workbook_that_a_run_did_not_read_is_no_change_to_its_data() {
    let project = old_project();
    project.write("data/train.jsonl", project.read(&format!("{OLD}/rows.jsonl")));
    project.write("data/val.xlsx", std::fs::read(case("../workbooks/formats.xlsx")).unwrap());
    set_data_dir(&project, project.path("data").to_str().unwrap());

    let run = format!("{OLD}/sft/run");
    project.json(&format!("resume {run}"));
    assert_eq!(project.record(&run)["rows"]["val"], Value::Null);
}

#[test]
fn a_run_that_trained_texts_without_their_labels_is_scored_so() {
    let project = old_project();
    rewrite_rows(&project, |row| json!({"text": row["prompt"], "label": row["prompt"].to_string().len() % 2}));
    std::fs::remove_file(project.path(&format!("{OLD}/sft/run/trained_rows.bin"))).unwrap();

    for data in ["val", &format!("{OLD}/rows.jsonl")] {
        let eval = format!("eval {OLD}/sft --adapter {OLD}/sft/run --data {data}");
        let of_texts = project.json(&format!("{eval} --set columns.text=text"));
        assert_eq!(project.json(&eval)["loss"], of_texts["loss"]);
    }
}

#[test]
fn a_config_that_has_the_reader_version_still_opens() {
    let project = Project::new("reader_version: 1");
    assert_eq!(project.json("check --set reader_version=2")["train"]["rows"], 20);
}

//! Tests that the runs of each objective, the sweep, the queue and the mix that release ef5e8a1 stored still work.
//!
//! That release wrote tests/format-1-ef5e8a1, on the model in tests/format-1. Each run there that has begun and not
//! finished has done three of its six steps. expected.json has the metrics with which that release went on.

use serde_json::Value;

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

#[test]
fn a_config_that_has_the_reader_version_still_opens() {
    let project = Project::new("reader_version: 1");
    assert_eq!(project.json("check --set reader_version=2")["train"]["rows"], 20);
}

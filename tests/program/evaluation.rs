//! Tests of evaluation during a run: the first one, further sets, the best checkpoint, and early stopping.

use serde_json::{Value, json};

use crate::support::*;

fn column(project: &Project, run: &str, key: &str) -> Vec<(u64, f64)> {
    let pair = |row: &Value| (row["step"].as_u64().unwrap(), row[key].as_f64().unwrap());
    project.rows(run, key).iter().map(pair).collect()
}

#[test]
fn each_set_is_logged_from_before_the_first_step_and_can_pick_the_best_checkpoint() {
    let sets = "eval_sets:\n  general: general.csv\n  own: {path: own.csv, columns: {prompt: q, completion: a}, system_prompt: null}";
    let project = Project::new(&format!(
        "max_steps: 6\neval_steps: 2\nsave_steps: 2\nlearning_rate: 0.02\nsystem_prompt: Be brief.\n{sets}\n\
         metric_for_best_model: eval_general_loss"
    ));
    project.write("general.csv", "prompt,completion\nThe capital of France?,Paris\nTwo and two?,Four\n");
    project.write("own.csv", "q,a\nThe capital of France?,Paris\nTwo and two?,Four\n");
    let base = project.json("eval --data general.csv")["loss"].clone();
    let base_without_prompt = project.json("eval --data general.csv --set system_prompt=null")["loss"].clone();
    let result = project.json("train --run-dir run");
    let general = column(&project, "run", "eval_general_loss");
    assert_eq!(general.iter().map(|(step, _)| *step).collect::<Vec<_>>(), [0, 2, 4, 6]);
    assert_close(&general[0].1.into(), &base, 1e-5, "the first loss");
    assert_close(&column(&project, "run", "eval_own_loss")[0].1.into(), &base_without_prompt, 1e-5, "the own set's");
    let (step, value) = general[1..].iter().copied().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_eq!(result["best"], json!({"step": step, "metric": "eval_general_loss", "value": value}));
    assert_close(&project.json("eval --adapter run --data general")["loss"], &value.into(), 1e-5, "the adapter's loss");

    let listed = project.json("runs run");
    assert_eq!(listed["runs"][0]["evaluation"]["eval_general_loss"], value);
    for (checkpoint, (own_step, loss)) in listed["checkpoints"].as_array().unwrap().iter().zip(&general[1..]) {
        assert_eq!((&checkpoint["eval_general_loss"], &checkpoint["best"]), (&json!(loss), &json!(*own_step == step)));
    }
    project.write("other.csv", "prompt,completion\nThe capital of Italy?,Rome\n");
    project.fails("resume run --set max_steps=8 --set eval_sets.general=other.csv", 2, "it picks the best checkpoint");
}

#[test]
fn a_wrong_set_is_refused_at_its_line() {
    for (lines, expected) in [
        ("eval_sets:\n  general: missing.jsonl", "train.yaml:4"),
        ("eval_sets:\n  val: data/val.jsonl", "needs another name"),
        ("eval_sets:\n  a: {path: data/val.jsonl, row: 2}", "did you mean `rows`?"),
        ("metric_for_best_model: general_loss", "`eval_sets` has none"),
        ("early_stopping_threshold: -1", "must be 0 or more"),
    ] {
        Project::new(lines).fails("check", 2, expected);
    }
    // A flag's path starts at the current folder, and another experiment is read with its own columns.
    let project = Project::empty();
    copy_tree(
        Project::new("columns: {prompt: prompt, completion: completion}\nval_rows: 0").path(""),
        project.path("mine"),
    );
    project.write("other/rows.csv", (0..40).fold("q,a\n".to_owned(), |text, row| format!("{text}Row {row}?,Yes\n")));
    project.write(
        "other/train.yaml",
        "base_model: none\ndata_dir: rows.csv\ncolumns: {prompt: q, completion: a}\nval_rows: 2",
    );
    let checked = project.json("check mine --set eval_sets.other=other --set eval_sets.chat=mine/data/val.jsonl");
    assert_eq!(
        (&checked["eval_sets"]["other"]["rows"], &checked["eval_sets"]["chat"]["rows"]),
        (&json!(2), &json!(20))
    );
}

/// The step at which transformers' `EarlyStoppingCallback` ends a run with these evaluations.
fn expected_stop(losses: &[(u64, f64)], patience: usize, threshold: f64) -> Option<u64> {
    let mut best = f64::INFINITY;
    let mut count = 0;
    for &(step, loss) in losses.iter().filter(|(step, _)| *step > 0) {
        count = if best - loss > threshold { 0 } else { count + 1 };
        best = best.min(loss);
        if count >= patience {
            return Some(step);
        }
    }
    None
}

#[test]
fn early_stopping_finishes_a_run_at_the_same_step_with_or_without_a_break() {
    let project = Project::new("max_steps: 40\neval_steps: 2\nlearning_rate: 0.02\nval_rows: 4");
    project.json("train --run-dir whole");
    let losses = column(&project, "whole", "eval_loss");
    let step = expected_stop(&losses, 3, 0.05).filter(|step| *step < 40).expect("the gains become small");
    let keys = "--set early_stopping_patience=3 --set early_stopping_threshold=0.05";
    let result = project.json(&format!("train --run-dir early {keys}"));
    assert_eq!(
        (&result["status"], &result["step"], &result["stopped_early"]),
        (&json!("finished"), &json!(step), &json!(true))
    );
    assert!(
        result["remarks"][0].as_str().unwrap().contains("did not improve by more than 0.05 in the last 3 evaluations")
    );

    // One stop is between two evaluations, and the other at one.
    assert_eq!(project.json(&format!("train --run-dir broken {keys} --stop-at {}", step - 3))["status"], "stopped");
    assert_eq!(project.json(&format!("resume broken --stop-at {}", step - 2))["step"], step - 2);
    assert_eq!(project.json("resume broken")["step"], step);
    assert_eq!(project.read("broken/metrics.jsonl"), project.read("early/metrics.jsonl"));
    assert_eq!(project.adapter_bytes("broken/adapter"), project.adapter_bytes("early/adapter"));

    assert_eq!(project.json("resume early --set early_stopping_patience=null")["stopped_early"], false);
    assert_eq!(column(&project, "early", "eval_loss"), losses);
}

#[test]
fn a_run_says_when_no_checkpoint_beats_the_base() {
    let project = Project::new("max_steps: 2\nlearning_rate: 0");
    let result = project.json("train --run-dir run");
    assert_eq!((&result["beats_baseline"], &result["best"]["step"]), (&json!(false), &json!(2)));
    assert!(result["remarks"][0].as_str().unwrap().starts_with("No checkpoint beats the base model"));
    project.json("train --run-dir later --set eval_on_start=false");
    assert_eq!(project.rows("later", "eval_loss").len(), 1);
}

//! Tests of tuning to a goal, on the command line and in the Mixer.

use serde_json::Value;

use crate::{support::*, terminal::Terminal};

const ADAPTER: &str = "--adapter a=@adapters/llama-lora";

fn tune(project: &Project, goal: &str, flags: &str) -> std::process::Command {
    let mut command = project.command(&format!("tune {ADAPTER} --rows 2 {flags}"));
    command.args(["--goal", goal]);
    command
}

fn scale_of(tuned: &Value) -> f64 {
    tuned["scales"][0].as_str().unwrap()["a=".len()..].parse().unwrap()
}

#[test]
fn a_limit_holds_a_goal_back_and_both_are_reported_on_other_rows() {
    let project = Project::new("");
    project.write("data/test.jsonl", project.read("data/val.jsonl").lines().nth(3).unwrap());
    let loss_at = |scale: f64| project.json(&format!("eval {ADAPTER} --scale a={scale} --data test"))["loss"].clone();

    // Drift grows with the scale, so only the limit keeps the search from going on.
    let output = tune(&project, "max drift, drift <= 0.05, loss >= 0", "--save-as near --json").output().unwrap();
    let tuned: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", stderr(&output)));
    let scale = scale_of(&tuned);
    assert!(scale != 0.0 && scale.abs() < 1.0 && tuned["saved"] == true, "{tuned}");
    assert!(stderr(&output).contains(&format!("best so far: --scale a={scale} ")), "{}", stderr(&output));

    let figures = tuned["figures"].as_array().unwrap();
    let loss = figures.iter().find(|figure| figure["name"] == "loss").unwrap();
    assert_close(&loss["before"], &loss_at(1.0), 1e-5, "the starting mix's loss on the test split");
    assert_close(&loss["after"], &loss_at(scale), 1e-5, "the tuned mix's loss on the test split");
    assert!(figures[0]["before"].as_f64() > Some(0.05) && figures[0]["after"].as_f64() < Some(0.1), "{tuned}");
}

#[test]
fn a_share_is_kept_of_what_the_adapter_scores_and_not_of_a_spoilt_start() {
    let project = Project::new("max_steps: 30\nlearning_rate: 0.02\nlora: {dropout: 0}");
    let rows = |ids: std::ops::Range<usize>| {
        json_lines(ids.map(|id| serde_json::json!({"prompt": format!("Row {id}"), "completion": "yes"})))
    };
    project.write("data/train.jsonl", rows(100..130));
    project.write("data/val.jsonl", rows(0..5));
    project.json("train --run-dir run");

    let mut command = project.command("tune --adapter a=run --scale a=0 --rows 2");
    let tuned = json_of(command.args(["--goal", "min drift, keep 95% of metric"]));
    let kept = &tuned["figures"][1];
    assert!(kept["compared_with"][0] == "a=1" && kept["before"].as_f64() > Some(0.0), "{tuned}");
    assert!(scale_of(&tuned) > 0.0 && scale_of(&tuned) <= 1.0, "{tuned}");
}

#[test]
fn a_goal_that_cannot_be_met_or_measured_says_why_and_saves_nothing() {
    let project = Project::new("");
    let cases = [
        ("loss <= 0.001", 1, "and must be at most 0.001"),
        ("min lenght", 2, "did you mean `length`?"),
        ("max reward", 2, "`reward` is not measured on"),
        ("min vall.loss", 2, "no set is named `vall`"),
        ("keep 95% of drift", 2, "`keep` is for a metric or a reward"),
    ];
    for (goal, status, expected) in cases {
        let output = tune(&project, goal, "--save").output().unwrap();
        assert!(output.status.code() == Some(status) && stderr(&output).contains(expected), "{}", stderr(&output));
    }
    assert_eq!(project.names(""), ["data", "train.yaml"]);
}

#[test]
fn the_mixer_tunes_to_a_goal_and_offers_it_again() {
    let project = Project::new("val_rows: 5");
    let mut terminal = Terminal::open(&project, &format!("{ADAPTER} --scale a=1.93"), &[]);
    terminal.press("2").sees("1.93");
    terminal.press("Tshortest\r").sees("write `min X`");
    terminal.press("\x15max metric, loss <= 99\r").sees("which meets at most 99");
    terminal.press("\rT").sees("max metric, loss <= 99");
}

#[test]
fn a_goal_replaces_no_saved_mix_that_does_better_by_it() {
    let project = Project::new("max_steps: 30\nlearning_rate: 0.02\nval_rows: 0");
    let rows = json_lines((0..10).map(|id| serde_json::json!({"prompt": format!("Row {id}"), "completion": "yes"})));
    project.write("data/train.jsonl", &rows);
    project.write("data/val.jsonl", rows.replace("Row", "Line"));
    project.json("train --run-dir run");
    project.configure("");
    project.write("mix.yaml", "adapters: {good: {path: ./run}}");

    assert_eq!(json_of(&mut tune(&project, "min loss", "--save"))["saved"], false);
    assert_eq!(project.read("mix.yaml"), "adapters: {good: {path: ./run}}");
    // The saved mix has the lower loss, and misses this limit.
    assert_eq!(json_of(&mut tune(&project, "min loss, loss >= 3", "--save"))["saved"], true);
}

#[test]
fn a_figure_that_says_nothing_is_not_taken_at_its_word() {
    let project = Project::new("");
    // A random model never stops, and never gives a label.
    let labelled = |ids: std::ops::Range<usize>| {
        json_lines(
            ids.map(|id| serde_json::json!({"prompt": format!("Row {id}"), "completion": (["yes", "no"][id % 2])})),
        )
    };
    project.write("data/train.jsonl", labelled(100..130));
    project.write("data/val.jsonl", labelled(0..10));

    let kept = tune(&project, "min drift, keep 95% of metric", "").output().unwrap();
    assert!(!kept.status.success() && stderr(&kept).contains("there is nothing to keep"), "{}", stderr(&kept));

    let cut = tune(&project, "min loss, val.length <= 400", "").output().unwrap();
    assert!(stderr(&cut).contains("val length may pass its limit"), "{}", stderr(&cut));
    assert!(String::from_utf8_lossy(&cut.stdout).contains(" to ≥"));

    let from_broken = json_of(&mut tune(&project, "min length", "--scale a=1e30 --save"));
    assert!(scale_of(&from_broken).abs() < 10.0 && from_broken["saved"] == true, "{from_broken}");
}

//! Tests that what a released version stored still works: dropout masks, run files and sweep folders.
//!
//! Everything in tests/format-1 was written by release 950b4ff, and is never written again. If one of these tests
//! fails, users' runs would refuse to resume or would go on with other numbers, so it is the code that must change.

use serde_json::Value;

use crate::support::*;

/// Reads a JSON file of expected values from tests/format-1.
fn recorded(file: &str) -> serde_json::Map<String, Value> {
    serde_json::from_slice(&std::fs::read(format!("{ROOT}/tests/format-1/{file}")).unwrap()).unwrap()
}

/// A project with a copy of tests/format-1 in `old`.
fn old_project() -> Project {
    let project = Project::empty();
    copy_tree(format!("{ROOT}/tests/format-1"), project.path("old"));
    project
}

/// Asserts that each row of metrics matches its recorded pair of loss and gradient norm.
pub fn assert_steps(rows: &[Value], expected: &Value, name: &str) {
    let expected = expected.as_array().unwrap();
    assert_eq!(rows.len(), expected.len(), "{name}");
    for (row, pair) in rows.iter().zip(expected) {
        assert_close(&row["loss"], &pair[0], 2e-5, &format!("the loss of {name} at step {}", row["step"]));
        assert_close(&row["grad_norm"], &pair[1], 2e-4, &format!("the norm of {name} at step {}", row["step"]));
    }
}

#[test]
fn a_run_of_format_1_opens_resumes_and_mixes() {
    let project = old_project();
    assert_eq!(project.json("runs old")["runs"][0]["status"], "stopped");
    let expected = recorded("expected.json");
    assert_close(&project.json("eval old")["loss"], &expected["mix_loss"], 1e-4, "the saved mix's loss");
    let resumed = project.json("resume old/runs/first");
    assert_eq!(resumed["step"], expected["step"]);
    assert_close(&resumed["loss"], &expected["loss"], 1e-3, "the last loss");
    assert_close(&resumed["best"]["value"], &expected["best"], 1e-3, "the best loss");
}

#[test]
fn plain_dora_q4_checkpointed_and_graph_runs_resume_with_the_released_numbers() {
    resume_variants(&[], "");
    resume_variants(&[("LORADECK_KERNELS", "portable")], "");
}

/// Resumes each stored run with these environment variables and flags.
pub fn resume_variants(variables: &[(&str, &str)], flags: &str) {
    let project = old_project().with(variables);
    let variants = recorded("variants/expected.json");
    assert_eq!(variants.len(), 5);
    for (name, expected) in variants {
        let run = format!("old/variants/{name}/run");
        project.json(&format!("resume {run} --set max_steps=8 {flags}"));
        assert_steps(&project.rows(&run, "loss")[4..], &expected, &name);
    }
}

/// Dropout is on every linear layer, so the numbers change if the mask of any one of them does.
#[test]
fn each_family_keeps_its_released_dropout_masks() {
    let families = recorded("families.json");
    assert_eq!(families.len(), 8);
    for (name, expected) in families {
        let project = Project::empty();
        let config = serde_json::json!({
            "base_model": case(&format!("models/{name}")),
            "data_dir": case("data/pairs"),
            "lora": {"r": 4, "dropout": 0.4, "target_modules": "all-linear"},
            "learning_rate": 0.02,
            "warmup_ratio": 0,
            "train_batch_size": 3,
            "logging_steps": 1,
            "max_steps": 3,
            "val_rows": 0,
        });
        project.write("train.yaml", config.to_string());
        project.json("train --run-dir run");
        assert_steps(&project.rows("run", "loss"), &expected["steps"], &name);
    }
}

#[test]
fn a_resume_is_decided_by_the_fingerprint_and_its_version() {
    let project = Project::new("max_steps: 2\nval_rows: 0");
    copy_tree(case("models/llama"), project.path("model"));
    project.json("train --model ./model --run-dir run");
    let config = project.read("model/config.json");
    let state = project.read("run/checkpoint-2/state.json");
    let edited = |text: &str, pointer: &str, value: Value| {
        let mut json: Value = serde_json::from_str(text).unwrap();
        *json.pointer_mut(pointer).unwrap() = value;
        json.to_string()
    };

    project.write("model/config.json", edited(&config, "/rms_norm_eps", 0.01.into()));
    project.fails("resume run --set max_steps=3", 2, "another structure");
    project.write("model/config.json", config);

    project.write("run/checkpoint-2/state.json", edited(&state, "/fingerprint/version", 3.into()));
    project.fails("resume run --set max_steps=3", 2, "written by a newer loradeck");
    project.write("run/checkpoint-2/state.json", state);
    assert_eq!(project.json("resume run --set max_steps=3")["step"], 3);
}

/// A sweep finds its finished points by their folders' names, so new names would train every point again.
///
/// The names hash absolute paths, so the config reaches the temporary folder through `/proc/self/cwd`. A dry run opens
/// no model. The expected names were printed by the released binary.
#[cfg(target_os = "linux")]
#[test]
fn a_sweep_and_its_points_keep_their_released_folder_names() {
    let project = Project::empty();
    let config =
        "base_model: owner/model\ndata_dir: /proc/self/cwd/data\noutput_dir: /proc/self/cwd/runs\nlora: {r: 4}\n";
    project.write("data/train.jsonl", "{\"text\": \"one two\"}\n");
    project.write("tiny.yaml", config);
    project.write("g/train.yaml", config);
    project.write(
        "g/graph.yaml",
        "- through: {base: model.embed_tokens}\n- loop: {body: {layers: {from: 0, to: 1}}, for_n: 2}\n\
         - also: {mlp: {width: 64, inner: 8}}\n- through: {base: lm_head}\n",
    );
    let run_folders = |arguments: &str| -> Vec<String> {
        let result = project.json(&format!("sweep --dry-run {arguments}"));
        let folder = |command: &Value| {
            let (_, rest) = command.as_str().unwrap().split_once("--run-dir /proc/self/cwd/runs/").unwrap();
            rest.split(' ').next().unwrap().to_owned()
        };
        result["commands"].as_array().unwrap().iter().map(folder).collect()
    };
    // The device is no part of a name.
    for device in ["", "--device cpu"] {
        assert_eq!(
            run_folders(&format!("tiny.yaml --grid seed=1 --grid system_prompt=plain,a/b {device}")),
            ["sweep-tiny-bbae86/seed=1,system_prompt=plain", "sweep-tiny-bbae86/seed=1,system_prompt=a_b-3d6bbc"]
        );
    }
    assert_eq!(run_folders("g --grid seed=1"), ["sweep-g-aa8567/seed=1"]);
}

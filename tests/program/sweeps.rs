//! Tests of which run a sweep stands for, and that only like runs are compared.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::support::*;

/// The last run to start is the worst, and is dropped.
const HALVED: &str = "sweep --grid learning_rate=0.01,0 --halve-at 0.5";

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn sweep_of(result: &Value) -> String {
    Path::new(text(&result["runs"][0]["run_dir"])).parent().unwrap().to_string_lossy().into()
}

/// What a command that is given no adapter says that it uses.
#[track_caller]
fn assert_uses(project: &Project, which: &str, run: &str) {
    let said = project.fails("targets", 0, &format!("using the adapter of {which}, runs/"));
    assert!(said.contains(&format!("{run}, as")), "{said}");
}

#[test]
fn the_newest_sweeps_winner_is_the_default_until_a_newer_run_begins() {
    let project = Project::new("max_steps: 4\nval_rows: 2");
    let result = project.json(HALVED);
    assert_eq!(result["winner"], result["runs"][0]["run_dir"]);
    assert_uses(&project, "the newest sweep's winner", "learning_rate=0.01");
    project.fails("init next --data data --start-from .", 0, "learning_rate=0.01, with");

    project.json("train --run-dir runs/plain --set max_steps=1");
    assert_uses(&project, "the newest run", "plain");
    project.json(HALVED);
    assert_uses(&project, "the newest sweep's winner", "learning_rate=0.01");

    // The winner is put back to where it would be if the sweep had been interrupted, with a worse loss than at the halving.
    let winner = format!("{}/run.json", text(&result["winner"]));
    project.edit_json(&winner, |record| {
        record["status"] = "stopped".into();
        record["evaluation"]["eval_loss"] = 99.into();
    });
    assert_uses(&project, "the best run so far of an unfinished sweep", "learning_rate=0.01");
    project.edit_json(&winner, |record| record["status"] = "failed".into());
    project.fails("targets", 2, "has no winner: each of its runs has failed, has been dropped");

    // Another grid over the same config is in the same folder, and is a contest of its own.
    project.json("sweep --grid lora.r=1");
    assert_uses(&project, "the newest sweep's winner", "lora.r=1");
}

#[test]
fn an_output_folder_that_is_named_like_a_sweep_is_none() {
    let project = Project::new("max_steps: 1\nval_rows: 1\noutput_dir: sweep-results");
    project.json("train --run-dir sweep-results/first");
    project.fails("targets", 0, "using the adapter of the newest run");
}

#[test]
fn a_sweeps_folder_stands_for_its_winner_wherever_an_adapter_is_named() {
    let project = Project::new("max_steps: 4\nval_rows: 2");
    let result = project.json(HALVED);
    let sweep = sweep_of(&result);
    let winner = text(&result["winner"]);
    // Earlier releases wrote no such file.
    fs::remove_file(format!("{sweep}/.grid.json")).unwrap();

    let loss = project.json(&format!("eval --adapter {winner}"))["loss"].clone();
    assert_eq!(project.json(&format!("eval --adapter {sweep}"))["loss"], loss);
    project.write("mix.yaml", json!({"adapters": {"best": {"path": sweep}}}).to_string());
    assert_eq!(project.json("eval")["loss"], loss);

    let train = format!("train --run-dir next --resume --set max_steps=2 --set init_adapter={sweep}");
    project.json(&format!("{train} --stop-at 1"));
    assert_eq!(project.json(&train)["status"], "finished");
    assert_eq!(project.record("next")["settings"]["init_adapter"], winner);

    let experiment = loradeck::Experiment::load(project.path("train.yaml")).unwrap().with("device", "cpu").unwrap();
    loradeck::Deck::for_experiment(&experiment).unwrap().load("best", &sweep).unwrap();
}

#[test]
fn a_grid_over_beta_is_ranked_by_the_pairs_and_not_by_the_losses() {
    let project = Project::new("objective: dpo\nmax_steps: 4\nlearning_rate: 0.001");
    let pair = |number| json!({"prompt": format!("row {number}"), "chosen": "green", "rejected": "river"});
    project.write("data/train.jsonl", json_lines((0..8).map(pair)));
    project.write("data/val.jsonl", json_lines((8..10).map(pair)));

    let result = project.json("sweep --grid beta=0.01,5 --halve-at 3");
    assert_eq!(result["ranked_by"], "eval_reward_accuracy");
    assert_eq!(result["dropped"], json!(["beta=5"]));
    let loss = |place: usize| result["runs"][place]["best"]["value"].as_f64().unwrap();
    assert!(loss(0) > loss(1));
}

#[test]
fn runs_that_cannot_be_ranked_are_trained_only_on_request_and_have_no_winner() {
    let project = Project::new("max_steps: 1\nval_rows: 2");
    let grid = "--grid train_on_inputs=false,true";
    project.fails(&format!("sweep {grid}"), 2, "cannot be ranked");
    project.fails(&format!("queue add {grid}"), 2, "cannot be ranked");
    assert!(project.names("runs").is_empty());

    let result = project.json(&format!("sweep {grid} --unranked"));
    assert_eq!(result["runs"].as_array().unwrap().len(), 2);
    assert_eq!(result["winner"], Value::Null);
    project.fails("eval", 2, "has no winner: its runs cannot be compared");
}

#[test]
fn a_sweep_begins_anew_when_any_file_that_it_reads_has_changed() {
    let project = Project::new(
        "max_steps: 1\nval_rows: 1\ninit_adapter: ./first\neval_sets: {a: a.jsonl, b: folder}\n\
         objective: grpo\nnum_generations: 2\ntrain_batch_size: 2\nmax_completion_length: 2\n\
         rewards: [{type: command, command: sh reward.sh}]",
    );
    copy_tree(case("models/llama"), project.path("model"));
    copy_tree(case("adapters/llama-lora"), project.path("first"));
    project.write("reward.sh", "while read -r line; do echo 1; done\n");
    for file in ["a.jsonl", "folder/train.jsonl", "folder/val.jsonl"] {
        project.write(file, "{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    }

    let sweep = "sweep --model ./model --grid seed=1";
    let waiting = project.json("sweep --model ./model --grid seed=2 --dry-run")["commands"][0].clone();
    project.json(sweep);
    for (file, key) in [
        ("reward.sh", "rewards"),
        ("a.jsonl", "eval_sets"),
        ("folder/val.jsonl", "eval_sets"),
        ("first/adapter_model.safetensors", "init_adapter"),
        ("model/tokenizer_config.json", "base_model"),
        ("model/model.safetensors", "base_model"),
    ] {
        let original = fs::read(project.path(file)).unwrap();
        project.write(file, [&original[..], b"\n"].concat());
        let said = project.fails(&format!("{sweep} --dry-run"), 0, &format!("the files of `{key}` have changed"));
        assert!(said.contains("-2, 0 finished already"), "{said}");

        let started = project.command_of("sh".as_ref(), "-c").arg(text(&waiting)).output().unwrap();
        assert!(stderr(&started).contains("has changed since the sweep began"));
        project.write(file, original);
    }
    project.fails(&format!("{sweep} --dry-run"), 0, "1 finished already");
}

#[test]
fn the_list_of_runs_shows_other_data_and_groups_the_runs_that_can_be_compared() {
    let project = Project::new("max_steps: 1\nval_rows: 2");
    project.json("train --run-dir runs/first");
    project.write("data/train.jsonl", project.read("data/train.jsonl").replacen('.', "!", 1));
    project.json("train --run-dir runs/other-training");
    project.write("data/val.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    project.json("train --run-dir runs/other-validation");
    project.edit_json("runs/first/run.json", |record| {
        record["settings"].as_object_mut().unwrap().remove("train_on_inputs").unwrap();
    });

    let runs = project.json("runs")["runs"].as_array().unwrap().clone();
    assert_eq!(runs.iter().map(|run| run["group"].clone()).collect::<Value>(), json!([2, 1, 1]));
    assert!(runs.iter().all(|run| run["settings"] == json!({})));
    assert_ne!(runs[1]["contents"]["data_dir"], runs[2]["contents"]["data_dir"]);

    let printed = project.command("runs").output().unwrap();
    assert!(String::from_utf8_lossy(&printed.stdout).contains("scored on different rows"));
}

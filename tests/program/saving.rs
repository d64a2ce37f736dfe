//! Tests that trained steps are saved whatever goes wrong, and that a stop is prompt.

use std::fs;

use serde_json::json;

use crate::support::*;

const ENDLESS: &str = "max_steps: 1000000\nval_rows: 0\nsave_steps: null\ntrain_batch_size: 2";

#[test]
fn a_step_is_saved_before_its_evaluation_which_a_stop_interrupts_and_a_resume_repeats() {
    let config = "max_steps: 3\neval_steps: 2\nsave_steps: null\nmetric_for_best_model: chrf";
    let project = Project::new(config);
    let rows = (0..60).map(|row| json!({"prompt": row, "completion": "one two three four"}).to_string() + "\n");
    project.write("data/val.jsonl", rows.collect::<String>());
    project.json("train --run-dir whole");
    for name in ["TERM", "KILL"] {
        let mut child = project.spawn(&format!("train --run-dir {name}"));
        until("the checkpoint", || (project.record(name)["step"] == 2).then_some(()));
        signal(child.id(), name);
        child.wait().unwrap();
        assert!(project.rows(name, "eval_loss").iter().all(|row| row["step"] == 0), "the evaluation went on");
        project.json(&format!("resume {name}"));
        assert_eq!(project.read(&format!("{name}/metrics.jsonl")), project.read("whole/metrics.jsonl"));
    }
}

#[test]
fn a_checkpoint_that_only_precedes_an_evaluation_is_not_kept() {
    let project = Project::new(
        "max_steps: 7\neval_steps: 1\nsave_steps: 3\nsave_total_limit: null\nval_rows: 2\nlearning_rate: 0",
    );
    project.json("train --run-dir run");
    let checkpoints: Vec<_> = project.names("run").into_iter().filter(|name| name.starts_with("checkpoint")).collect();
    assert_eq!(checkpoints, [1, 3, 6, 7].map(|step| format!("checkpoint-{step}")));
}

#[test]
fn the_signals_of_schedulers_and_keyboards_all_save() {
    let project = Project::new(ENDLESS);
    for name in ["XCPU", "QUIT", "USR2"] {
        let mut child = project.spawn(&format!("train --run-dir {name}"));
        project.await_step(name, 2);
        signal(child.id(), name);
        assert!(child.wait().unwrap().code().is_some_and(|code| code > 128));
        assert_eq!(project.record(name)["step"], project.rows(name, "loss").len());
    }
}

#[test]
fn a_reply_ends_at_the_models_last_position_in_evaluation_and_in_generate() {
    let project = Project::new("max_steps: 1\nmetric_for_best_model: chrf\nchat_template: none");
    project.write("data/val.jsonl", json!({"prompt": "1;".repeat(200), "completion": "2;".repeat(50)}).to_string());
    assert_eq!(project.json("train --model @models/gpt2")["best"]["metric"], "chrf");
    let mut generate =
        project.command("generate --model @models/gpt2 --set chat_template=none --max-new-tokens 900 --prompt");
    let output = generate.arg("1;".repeat(254)).output().unwrap();
    assert!(output.status.success() && stderr(&output).contains("the model's context is full"), "{}", stderr(&output));
}

#[test]
fn deleted_metrics_come_back_and_a_deleted_run_is_saved_beside_its_place() {
    let project = Project::new(ENDLESS);
    let mut child = project.spawn("train --run-dir run");
    project.await_step("run", 3);
    fs::remove_file(project.path("run/metrics.jsonl")).unwrap();
    let step = project.json("stop run")["step"].clone();
    assert!(child.wait().unwrap().success() && step == project.rows("run", "loss").len());

    let mut child = project.spawn("resume run");
    project.await_step("run", step.as_u64().unwrap() + 2);
    fs::remove_dir_all(project.path("run")).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    let saved = project.record("run-recovered")["step"].as_u64().unwrap();
    assert!(saved > step.as_u64().unwrap() && project.rows("run-recovered", "loss").len() as u64 == saved);
    project.json(&format!("resume run-recovered --set max_steps={}", saved + 1));
}

#[test]
fn rows_that_give_no_finite_loss_end_a_run_with_the_steps_before_them_saved() {
    let project = Project::new("max_steps: 9\nshuffle: false\ntrain_batch_size: 1\nval_rows: 0");
    let rows = "aaaa~~~aa".chars().map(|prompt| json!({"prompt": prompt, "completion": "b"}).to_string() + "\n");
    project.write("data/train.jsonl", rows.collect::<String>());
    copy_tree(case("models/mistral"), project.path("model"));
    let tokenizer: serde_json::Value = serde_json::from_str(&project.read("model/tokenizer.json")).unwrap();
    let is_bad = |row: usize| tokenizer["model"]["vocab"]["~"] == row;
    project.edit_rows("model", "model.embed_tokens.weight", |row, values| {
        values[0] = if is_bad(row) { f32::NAN } else { values[0] }
    });
    project.fails("train --model ./model --run-dir run", 1, "The run is saved up to step 7");
    assert_eq!(project.json("resume run")["status"], "finished");
    assert_eq!(project.rows("run", "loss").len(), 6);
}

#[test]
fn weights_that_have_diverged_never_replace_a_good_checkpoint() {
    let project =
        Project::new("max_steps: 3\nsave_steps: 1\nsave_total_limit: 1\nval_rows: 0\nlr_scheduler_type: constant");
    project.json("train --run-dir run");
    let good = project.adapter_bytes("run/adapter");
    for end in [4, 5, 20] {
        project.fails(&format!("resume run --set max_steps={end} --set learning_rate=2e20"), 1, "not finite");
        assert!(project.adapter_bytes("run/adapter") == good && project.adapter_bytes("run/checkpoint-3") == good);
    }
    assert_eq!(project.json("resume run --set max_steps=5 --set learning_rate=1e-4")["status"], "finished");
}

#[test]
fn a_checkpoint_that_cannot_be_read_for_now_is_not_taken_for_damaged() {
    let project = Project::new("max_steps: 2\nsave_steps: 1\nval_rows: 0");
    project.json("train --run-dir run");
    let file = project.path("run/checkpoint-2/optimizer.safetensors");
    // Reading a folder fails, even for root.
    fs::rename(&file, project.path("aside")).and_then(|()| fs::create_dir(&file)).unwrap();
    project.fails("resume run --set max_steps=3", 2, "Nothing was changed");
    fs::remove_dir(&file).and_then(|()| fs::rename(project.path("aside"), &file)).unwrap();
    project.fails("resume run --set max_steps=3", 0, "from step 2");
}

#[test]
fn stop_ends_a_run_that_is_still_loading() {
    let project = Project::new("max_steps: 2\nval_rows: 0");
    project.json("train --run-dir runs/done");

    // Loading waits at these pipes.
    project.make_pipe("data/train.jsonl");
    let rows = project.record("runs/done")["rows"]["train"].as_str().unwrap().to_owned();
    project.make_pipe(&format!("runs/done/rows/{rows}.safetensors"));
    for (start, stop) in [("train --detach", "stop"), ("resume runs/done --set max_steps=9 --detach", "stop done")] {
        let started = project.json(start);
        project.fails(&format!("train --run-dir {} --resume", started["run_dir"].as_str().unwrap()), 2, "one writer");
        let stopped = project.json(stop);
        assert_eq!((&stopped["status"], &stopped["run_dir"]), (&json!("stopped"), &started["run_dir"]));
        let is_alive =
            || fs::read_to_string(format!("/proc/{}/stat", started["pid"])).is_ok_and(|stat| !stat.contains(") Z "));
        until("the trainer's end", || (!is_alive()).then_some(()));
    }
    assert_eq!(project.record("runs/done")["status"], "finished");

    let mut child = project.spawn("train --run-dir new/run");
    until("the lock", || (!project.read("new/run/lock").is_empty()).then_some(()));
    signal(child.id(), "INT");
    assert!(child.wait().unwrap().code() == Some(130) && !project.path("new").exists());
}

//! Tests of the config keys that other tools' recipes need: the schedule's ends, intervals, LoRA+ and the loss mask.

use std::collections::HashMap;

use loradeck::candle_core::{Device, Tensor, safetensors};
use serde_json::json;

use crate::support::*;

fn column(project: &Project, run: &str, key: &str, column: &str) -> Vec<f64> {
    project.rows(run, key).iter().map(|row| row[column].as_f64().unwrap()).collect()
}

#[test]
fn the_rate_warms_up_for_a_number_of_steps_and_ends_at_its_minimum() {
    let project = Project::new(
        "learning_rate: 0.01\nmin_learning_rate: 0.002\nwarmup_steps: 2\nmax_steps: -1\nnum_epochs: 2\nval_rows: 0",
    );
    project.json("train --run-dir run");
    let rates = column(&project, "run", "loss", "learning_rate");
    let thousandths: Vec<_> = rates.iter().map(|rate| (rate * 1e3).round()).collect();
    assert_eq!(thousandths, [0.0, 5.0, 10.0, 8.0, 6.0, 4.0]);
    project.fails("check --set max_steps=-2", 2, "`max_steps` must be a whole number, 1 or more");
}

#[test]
fn evaluations_and_checkpoints_come_by_epoch_or_by_share() {
    let project =
        Project::new("eval_steps: epoch\nsave_steps: 0.2\nsave_total_limit: null\nval_rows: 2\nlearning_rate: 0");
    project.json("train --run-dir run");
    assert_eq!(column(&project, "run", "eval_loss", "step"), [0.0, 3.0, 6.0, 9.0]);
    let kept: Vec<_> =
        project.names("run").iter().filter_map(|name| name.strip_prefix("checkpoint-")?.parse::<u8>().ok()).collect();
    assert_eq!(kept, [2, 3, 4, 6, 8, 9]);
    project.fails("check --set eval_steps=1.5", 2, "a share between 0 and 1, or `epoch`, but is 1.5");
}

fn adapter_tensors(folder: &str) -> HashMap<String, Tensor> {
    safetensors::load(format!("{folder}/adapter_model.safetensors"), &Device::Cpu).unwrap()
}

#[test]
fn lora_plus_moves_b_by_its_ratio_and_a_as_before() {
    let start = case("adapters/llama-lora");
    let project = Project::new(&format!("init_adapter: {start}\nmax_steps: 1\nwarmup_ratio: 0\nval_rows: 0"));
    project.json("train --run-dir run --set loraplus_lr_ratio=8");

    let before = adapter_tensors(&start);
    let after = adapter_tensors(&project.path("run/adapter").display().to_string());
    for (name, values) in &after {
        // Adam's first step moves a value by the learning rate.
        let change = (values - &before[name]).unwrap().abs().unwrap();
        let moved = change.max_all().unwrap().to_scalar::<f32>().unwrap();
        let expected = if name.contains("lora_B") { 16e-4 } else { 2e-4 };
        assert_close(&moved.into(), &json!(expected), 0.01, name);
    }
}

#[test]
fn training_on_inputs_keeps_the_reply_as_what_is_generated() {
    let project = Project::new("val_rows: 3");
    let replies = project.json("check");
    let all = project.json("check --set train_on_inputs=true");
    assert_eq!(all["train"]["trained_tokens"].as_u64(), replies["train"]["tokens"].as_u64().map(|tokens| tokens - 20));

    let chrf = |flags: &str| project.json(&format!("eval --generate {flags}"))["chrf"].clone();
    assert_eq!(chrf("--set train_on_inputs=true"), chrf(""));
}

/// The text of the row that `check` shows.
fn shown_row(project: &Project) -> String {
    let report = project.json("check");
    report["row"].as_array().unwrap().iter().map(|span| span["text"].as_str().unwrap()).collect()
}

#[test]
fn chatml_is_built_in_unless_a_file_has_that_name() {
    let project = Project::new("chat_template: chatml");
    project.write("data/train.jsonl", r#"{"prompt": "a", "completion": "b"}"#);
    assert_eq!(shown_row(&project), "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>");

    project.write("chatml", "{% for message in messages %}{{ message.content }};<|im_end|>{% endfor %}");
    assert_eq!(shown_row(&project), "a;<|im_end|>b;<|im_end|>");
}

#[test]
fn modules_and_layers_can_be_left_out() {
    let project = Project::new("lora: {exclude_modules: [down_proj], layers_to_transform: [1]}");
    assert_eq!(project.json("check")["targets"], 6);
    project.fails("check --set lora.layers_to_transform=[2]", 2, "there is no layer 2: the model's are 0 to 1");
    project.fails("check --set lora.exclude_modules=[dwn]", 2, "no module matches `dwn`");
}

#[test]
fn a_run_can_end_with_its_last_checkpoint_and_not_its_best() {
    // The highest loss counts as the best here, so the best step is the first.
    let project = Project::new("max_steps: 4\nwarmup_ratio: 0\neval_steps: 1\nval_size: 2\ngreater_is_better: true");
    project.json("train --run-dir best");
    project.json("train --run-dir last --set load_best_model_at_end=false --stop-at 2");
    project.json("resume last");

    let best_step = project.record("best")["best"]["step"].as_u64().unwrap();
    assert!(best_step < 4);
    assert_eq!(project.adapter_bytes("best/adapter"), project.adapter_bytes(&format!("best/checkpoint-{best_step}")));
    assert_eq!(project.adapter_bytes("last/adapter"), project.adapter_bytes("last/checkpoint-4"));
    assert_eq!(project.record("last")["evaluation"]["step"], 4);
}

#[test]
fn dpo_can_compare_a_continued_adapter_with_the_base_alone() {
    let start = case("adapters/llama-lora");
    let project = Project::new(&format!("init_adapter: {start}\nobjective: dpo\nmax_steps: 1\nval_rows: 0"));
    project.write("data/train.jsonl", r#"{"prompt": "A train?", "chosen": "Yes, a train.", "rejected": "No."}"#);
    project.json("train --run-dir initial");
    project.json("train --run-dir base --set reference_model=base");
    assert_eq!(column(&project, "initial", "loss", "reward_margin"), [0.0]);
    assert!(column(&project, "base", "loss", "reward_margin")[0].abs() > 1e-3);
}

#[test]
fn some_modules_can_have_another_rank_and_alpha() {
    let lora = r"{r: 2, target_modules: [q_proj], rank_pattern: {'layers\.1\..*': 6}, alpha_pattern: {q_proj: 3}}";
    let project = Project::new(&format!("lora: {lora}\nmax_steps: 1\nval_rows: 0"));
    assert_eq!(project.json("check")["trained_parameters"], (2 + 6) * 128);

    project.json("train --run-dir run");
    let saved: serde_json::Value = serde_json::from_str(&project.read("run/adapter/adapter_config.json")).unwrap();
    assert_eq!(saved["rank_pattern"], json!({r"layers\.1\..*": 6}));
    assert_eq!(saved["alpha_pattern"], json!({"q_proj": 3.0}));
    project.json("eval --adapter run --data data/val.jsonl");

    project.configure("lora: {rank_pattern: {q_proj: 999}}");
    project.fails("check", 2, "must be at most 96");
}

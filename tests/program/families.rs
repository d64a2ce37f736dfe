//! Tests that the hybrid, sparse and quantised models do all that the others do. `reference` has their numbers.

use std::collections::HashMap;

use loradeck::candle_core::{Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::{released::assert_steps, support::*};

const SHORT: &str = "max_steps: 4\nval_rows: 0\nlogging_steps: 1\nlearning_rate: 0.02\nwarmup_ratio: 0\n\
                     train_batch_size: 3\nlr_scheduler_type: constant\nlora: {r: 4, dropout: 0.4}";
const EXPERTS: &str = "--set lora.target_parameters=[experts.gate_up_proj,experts.down_proj]";
/// Between them, these have each kind of layer and each form of checkpoint.
const KINDS: [&str; 8] = ["qwen35moe", "gemma4", "gemma4moe", "granitemamba", "lfm2", "mxfp4", "fp8", "nf4"];

/// The flags that train a model, with its experts if it has some under the usual names.
fn flags(name: &str) -> String {
    let has_experts = ["qwen35moe", "qwen3moe", "gemma4moe", "gptoss", "mxfp4"].contains(&name);
    format!("--model {} {}", family(name), if has_experts { EXPERTS } else { "" })
}

fn tensors(project: &Project, file: &str) -> HashMap<String, Tensor> {
    safetensors::load(project.path(file), &Device::Cpu).unwrap()
}

/// If this fails, a stored run would refuse to resume, or would go on with other dropout masks.
#[test]
fn each_family_keeps_its_fingerprint_and_dropout_masks() {
    let pinned: HashMap<String, Value> = serde_json::from_str(include_str!("families.json")).unwrap();
    assert_eq!(pinned.len(), 26);
    for (name, expected) in pinned {
        let project = Project::new(SHORT);
        project.json(&format!("train {} --run-dir run", flags(&name)));
        let state: Value = serde_json::from_str(&project.read("run/checkpoint-4/state.json")).unwrap();
        assert_eq!(state["fingerprint"], expected["fingerprint"], "{name}");
        assert_steps(&project.rows("run", "loss"), &expected["steps"], &name);
    }
}

#[test]
fn resuming_and_checkpointing_change_no_number() {
    for name in KINDS {
        let project = Project::new(SHORT);
        let flags = flags(name);
        project.json(&format!("train {flags} --run-dir whole"));
        project.json(&format!("train {flags} --run-dir halves --set max_steps=2"));
        project.json("resume halves --set max_steps=4");
        assert!(project.adapter_bytes("whole/adapter") == project.adapter_bytes("halves/adapter"), "{name}");

        project.json(&format!("train {flags} --run-dir recomputed --set gradient_checkpointing=true"));
        let whole = project.rows("whole", "loss").iter().map(|row| json!([row["loss"], row["grad_norm"]])).collect();
        assert_steps(&project.rows("recomputed", "loss"), &whole, name);
    }
}

struct Measured {
    first_loss: Value,
    weight_bytes: u64,
}

/// Trains the model `name` with its weights in the given form.
fn measure_quantised(project: &Project, name: &str, form: &str) -> Measured {
    let flags = format!("{} --set quantize={form}", flags(name));
    project.json(&format!("train {flags} --run-dir {form}"));
    let weight_bytes = project.json(&format!("check {flags}"))["memory"]["weights"].as_u64().unwrap();
    Measured { first_loss: project.rows(form, "loss")[0]["loss"].clone(), weight_bytes }
}

#[test]
fn a_quantised_base_stays_near_the_exact_one_and_takes_less_memory() {
    for name in &KINDS[..5] {
        let project = Project::new(SHORT);
        let exact = measure_quantised(&project, name, "none");
        let q8 = measure_quantised(&project, name, "q8");
        let q4 = measure_quantised(&project, name, "q4");

        assert!(exact.weight_bytes > q8.weight_bytes && q8.weight_bytes > q4.weight_bytes, "{name}");
        assert!(exact.first_loss != q8.first_loss && q8.first_loss != q4.first_loss, "{name}");
        assert_close(&q8.first_loss, &exact.first_loss, 0.01, name);
        assert_close(&q4.first_loss, &exact.first_loss, 0.05, name);
    }
}

#[test]
fn a_quantised_checkpoint_is_held_at_about_its_size_on_disk() {
    for name in ["mxfp4", "fp8", "nf4"] {
        let check = Project::new(SHORT).json(&format!("check {}", flags(name)));
        let held = check["memory"]["weights"].as_f64().unwrap();
        let stored = std::fs::metadata(format!("{}/model.safetensors", family(name))).unwrap().len() as f64;
        assert!(held <= 1.1 * stored, "{name}: {held} bytes against {stored}");
    }
}

/// A graph.yaml for the model `name` that runs its first layer twice.
fn graph_repeating_first_layer(name: &str) -> String {
    let config = std::fs::read_to_string(format!("{}/config.json", family(name))).unwrap();
    let config: Value = serde_json::from_str(&config).unwrap();
    let text_config = config.get("text_config");
    let prefix = if text_config.is_some() { "model.language_model" } else { "model" };
    let last = text_config.unwrap_or(&config)["num_hidden_layers"].as_u64().unwrap() - 1;
    let norm = if name == "lfm2" { "embedding_norm" } else { "norm" };

    format!(
        "- through: {{base: {prefix}.embed_tokens}}\n\
         - loop: {{body: {{layers: {{from: 0, to: 0}}}}, for_n: 2}}\n\
         - through: {{layers: {{from: 1, to: {last}}}}}\n\
         - through: {{base: {prefix}.{norm}}}\n\
         - through: {{base: lm_head}}\n"
    )
}

#[test]
fn a_graph_file_repeats_layers_of_any_kind_and_its_merged_export_agrees() {
    for name in KINDS {
        let project = Project::new(SHORT);
        project.write("graph.yaml", graph_repeating_first_layer(name));
        let flags = flags(name);
        project.json(&format!("train {flags} --run-dir run"));
        let adapted = project.json(&format!("eval {flags} --adapter run --data data/val.jsonl"));

        project.json(&format!("export {flags} --adapter run --format merged --dtype f32 --out merged"));
        std::fs::remove_file(project.path("graph.yaml")).unwrap();
        let merged = project.json("eval --model ./merged --data data/val.jsonl");
        assert_close(&merged["loss"], &adapted["loss"], 1e-4, name);
    }
}

#[test]
fn an_adapter_loads_under_either_class_and_another_tower_is_reported() {
    let project = Project::new(SHORT);
    copy_tree(format!("{}/../../adapters/qwen35-lora", family("qwen35")), project.path("adapter"));
    let eval = format!("eval {} --adapter ./adapter --data data/val.jsonl", flags("qwen35"));
    let expected = project.json(&eval);

    let file = "adapter/adapter_model.safetensors";
    let mut renamed = HashMap::new();
    for (name, values) in tensors(&project, file) {
        renamed.insert(name.replace(".language_model", ""), values);
    }
    let any = renamed.values().next().unwrap().clone();
    renamed.insert("base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight".into(), any);
    safetensors::save(&renamed, project.path(file)).unwrap();
    project.fails(&eval, 0, "visual.blocks.0");
    assert_eq!(project.json(&eval)["loss"], expected["loss"]);

    project.json(&format!("export {} --adapter ./adapter --format peft --out out", flags("qwen35")));
    let written = tensors(&project, "out/adapter_model.safetensors");
    assert!(written.keys().all(|name| name.starts_with("base_model.model.model.language_model.layers.")));
}

/// Each expert's factors are cut out of PEFT's present layout. Its gate and up projections then have the same A.
#[test]
fn an_adapter_with_tensors_for_each_expert_gives_the_same_loss() {
    let project = Project::new(SHORT);
    copy_tree(format!("{}/../../adapters/qwen3moe-experts", family("qwen3moe")), project.path("adapter"));
    let eval = format!("eval --model {} --adapter ./adapter --data data/val.jsonl", family("qwen3moe"));
    let expected = project.json(&eval);

    let file = "adapter/adapter_model.safetensors";
    let mut apart = HashMap::new();
    for (name, all) in tensors(&project, file) {
        let Some((layer, rest)) = name.split_once(".experts.") else {
            apart.insert(name, all);
            continue;
        };
        let parts = if rest.starts_with("base_layer") { &["gate_proj", "up_proj"][..] } else { &["down_proj"] };
        let factor_name = rest.trim_start_matches("base_layer.");
        for expert in 0..3 {
            for (index, part) in parts.iter().enumerate() {
                let factor = if rest.contains("lora_A") {
                    all.narrow(0, 4 * expert, 4).unwrap()
                } else {
                    let by_part = all.reshape((parts.len(), (), 4, 3)).unwrap();
                    by_part.get(index).unwrap().get_on_dim(2, expert).unwrap()
                };
                apart.insert(format!("{layer}.experts.{expert}.{part}.{factor_name}"), factor.contiguous().unwrap());
            }
        }
    }
    safetensors::save(&apart, project.path(file)).unwrap();

    project.edit_json("adapter/adapter_config.json", |config| config["target_parameters"] = Value::Null);
    assert_close(&project.json(&eval)["loss"], &expected["loss"], 1e-5, "the loss");
    project.edit_json("adapter/adapter_config.json", |config| config["lora_B_layout"] = "grouped_by_expert".into());
    project.fails(&eval, 2, "`lora_B_layout`");
}

#[test]
fn gpt_oss_loads_with_a_list_of_linear_layers_for_each_projection() {
    let project = Project::new(SHORT);
    copy_tree(family("gptoss"), project.path("m"));
    let eval = "eval --model ./m --data data/val.jsonl";
    let expected = project.json(eval);

    let mut apart = HashMap::new();
    for (name, all) in tensors(&project, "m/model.safetensors") {
        if !name.contains(".experts.") {
            apart.insert(name.replace("router.", "router.linear."), all);
            continue;
        }
        for expert in 0..3 {
            let values = all.get(expert).unwrap();
            if let Some(name) = name.strip_suffix("_bias") {
                apart.insert(format!("{name}s.{expert}.bias"), values);
            } else {
                apart.insert(format!("{name}s.{expert}.weight"), values.t().unwrap().contiguous().unwrap());
            }
        }
    }
    safetensors::save(&apart, project.path("m/model.safetensors")).unwrap();
    assert_eq!(project.json(eval)["loss"], expected["loss"]);
}

#[test]
fn a_merged_export_has_every_tensor_of_its_base_and_a_stray_one_is_refused() {
    for name in ["qwen35", "qwen35moe", "gemma4moe", "gemma3vl", "ministral3", "gptoss"] {
        let project = Project::new(SHORT);
        project.json(&format!("train {} --run-dir run", flags(name)));
        project.json(&format!("export {} --adapter run --format merged --dtype f32 --out out", flags(name)));
        copy_tree(family(name), project.path("base"));
        let mut base = tensors(&project, "base/model.safetensors");
        let merged = tensors(&project, "out/model.safetensors");
        assert_eq!(base.len(), merged.len(), "{name}");
        assert!(base.iter().all(|(key, values)| merged[key].dims() == values.dims()), "{name}");

        base.insert("model.stray.weight".into(), merged.values().next().unwrap().clone());
        safetensors::save(&base, project.path("base/model.safetensors")).unwrap();
        project.fails("eval --model ./base --data data/val.jsonl", 2, "model.stray.weight");
    }
}

/// Trains, and returns the names of the adapter's tensors, separated by spaces.
fn trained_names(project: &Project, run: &str, flags: &str) -> String {
    project.json(&format!("train {flags} --run-dir {run}"));
    let adapter = tensors(project, &format!("{run}/adapter/adapter_model.safetensors"));
    adapter.into_keys().collect::<Vec<_>>().join(" ")
}

#[test]
fn all_linear_takes_no_router_and_experts_only_when_they_are_named() {
    let project = Project::new(SHORT);
    let plain = trained_names(&project, "plain", &format!("--model {}", family("qwen35moe")));
    assert!(plain.contains("shared_expert.up_proj") && plain.contains("in_proj_qkv"));
    assert!(!plain.contains("mlp.gate.") && !plain.contains(".experts."), "{plain}");

    let all = trained_names(&project, "all", &flags("qwen35moe"));
    assert!(all.contains("mlp.experts.base_layer.lora_A") && all.contains("mlp.experts.lora_B"), "{all}");

    trained_names(
        &project,
        "router",
        &format!("--model {} --set lora.target_modules=[q_proj,router]", family("gptoss")),
    );
    let config: Value = serde_json::from_str(&project.read("router/adapter/adapter_config.json")).unwrap();
    assert_eq!(config["target_parameters"][0], "model.layers.0.mlp.router.weight");
    project.fails(&format!("check --model {} {EXPERTS}", family("lfm2")), 2, "experts");
}

#[test]
fn a_config_alone_gives_the_sizes_that_the_whole_model_has() {
    let project = Project::new(SHORT);
    project.write("m/config.json", std::fs::read(format!("{}/config.json", family("qwen35moe"))).unwrap());
    let alone = project.json(&format!("check --model ./m {EXPERTS}"));
    let whole = project.json(&format!("check {}", flags("qwen35moe")));

    for figure in ["/targets", "/parameters", "/trained_parameters", "/memory/weights"] {
        assert_eq!(alone.pointer(figure).unwrap(), whole.pointer(figure).unwrap(), "{figure}");
    }
    assert!(alone["warnings"].to_string().contains("the data was not checked"));
    project.fails("train --model ./m", 2, "has no tokenizer.json");
}

#[test]
fn an_option_that_is_not_implemented_is_refused_with_those_that_are() {
    for (name, pointer, value, expected) in [
        ("qwen35", "/text_config/layer_types/0", json!("chunked_attention"), "full_attention"),
        ("qwen35", "/text_config/model_type", json!("qwen9"), "`qwen9` is not implemented; the choices are llama"),
        ("fp8", "/quantization_config/quant_method", json!("awq"), "mxfp4"),
        ("nf4", "/quantization_config/load_in_4bit", json!(false), "4"),
        ("gptoss", "/num_experts_per_tok", json!(9), "num_experts_per_tok"),
    ] {
        let project = Project::new(SHORT);
        copy_tree(family(name), project.path("m"));
        project.edit_json("m/config.json", |config| *config.pointer_mut(pointer).unwrap() = value);
        project.fails("check --model ./m", 2, expected);
    }
}

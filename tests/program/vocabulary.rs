//! Tests of new tokens, of adapters that bring a vocabulary, and of modules that are trained in full. PEFT's numbers
//! for those are among the reference cases.

use std::collections::BTreeSet;

use loradeck::candle_core::{Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::support::*;

const ROWS: &str = "{\"prompt\": \"Noon <ask>\", \"completion\": \"<call> green\"}\n";
/// The tiny models have three spare rows.
const MORE_THAN_FIT: &str = "special_tokens: [<a>, <b>, <c>, <ask>, <call>]";

fn project_on(model: &str, lines: &str) -> Project {
    let project = Project::empty();
    project.write("data/train.jsonl", ROWS.repeat(2));
    project.write("data/val.jsonl", ROWS.replace("Noon", "Noon,"));
    let settings = "learning_rate: 0.03\nmax_steps: 6\neval_steps: null";
    project.write("train.yaml", format!("base_model: {model}\ndata_dir: data\n{settings}\n{lines}"));
    project
}

fn loss(project: &Project, flags: &str) -> Value {
    project.json(&format!("eval --data data/val.jsonl {flags}"))["loss"].clone()
}

/// The tiny Llama's embedding table.
fn base_table() -> Tensor {
    let tensors = safetensors::load(case("models/llama/model.safetensors"), &Device::Cpu).unwrap();
    tensors["model.embed_tokens.weight"].clone()
}

#[test]
fn new_tokens_are_trained_and_go_with_the_run_and_its_exports() {
    let saved = "lora: {modules_to_save: [embed_tokens, lm_head]}";
    for (model, lines) in [
        (case("models/llama"), ""),
        (case("models/llama3"), ""),
        (case("models/llama"), saved),
        (family("gemma4text"), ""),
    ] {
        let project = project_on(&model, &format!("{MORE_THAN_FIT}\n{lines}"));
        project.json("train --run-dir run");
        project.json("train --run-dir parts --stop-at 3");
        project.json("resume parts");
        assert_eq!(project.adapter_bytes("run/checkpoint-6"), project.adapter_bytes("parts/checkpoint-6"));

        let evaluations = project.rows("run", "eval_loss");
        let trained = &evaluations[1]["eval_loss"];
        let untrained = evaluations[0]["eval_loss"].as_f64().unwrap();
        assert!(trained.as_f64().unwrap() < untrained - 0.3, "{model}: {evaluations:?}");

        // With no config, the adapter alone says what the tokens are.
        std::fs::rename(project.path("train.yaml"), project.path("other.yaml")).unwrap();
        assert_close(&loss(&project, &format!("--model {model} --adapter run")), trained, 1e-4, "the run's loss");
        for (format, flags) in
            [("merged", "--model merged".into()), ("peft", format!("--model {model} --adapter peft"))]
        {
            project.json(&format!("export other.yaml --adapter run --format {format} --dtype f32 --out {format}"));
            assert_close(&loss(&project, &flags), trained, 1e-4, format);
        }

        let on_old_tokens = format!("eval --model {model} --data @data/pairs/train.jsonl");
        let at_zero = project.json(&format!("{on_old_tokens} --adapter a=run --scale a=0"));
        let base = project.json(&on_old_tokens);
        assert_close(&at_zero["loss"], &base["loss"], 1e-6, "the loss at 0");
    }
}

#[test]
fn only_the_new_rows_are_trained_and_a_gguf_file_has_them() {
    let project = project_on(&case("models/llama3"), "lora: {target_modules: [v_proj]}");
    let count = |flags: &str| project.json(&format!("check {flags}"))["trained_parameters"].as_u64().unwrap();
    assert_eq!(count("--set special_tokens=[<ask>,<call>,<|im_end|>]") - count(""), 2 * 2 * 64);
    let report = project.json("check --set special_tokens=[<ask>] --set lora.modules_to_save=[lm_head]");
    let with_head = count("--set lora.modules_to_save=[lm_head]");
    assert_eq!(report["trained_parameters"], with_head + 64);
    project.json("train --run-dir known --set special_tokens=[<|im_end|>]");
    project.json("export --set special_tokens=[<|im_end|>] --adapter known --format gguf-adapter --out known.gguf");
    project.fails("check --set lora.trainable_token_indices=[999]", 2, "has 999, and the vocabulary has 387 tokens");

    let project = project_on(&case("models/llama"), MORE_THAN_FIT);
    project.json("train --run-dir run");
    let exported = project.json("export --adapter run --format gguf --quant f32 --out model.gguf");
    assert!(exported["max_logit_difference"].as_f64().unwrap() < 1e-3);
    assert!(String::from_utf8_lossy(&std::fs::read(project.path("model.gguf")).unwrap()).contains("<call>"));
    project.fails("export --adapter run --format gguf-adapter --out adapter.gguf", 2, "cannot carry a tokenizer");
}

#[test]
fn adapters_whose_tokens_disagree_are_refused_in_one_mix() {
    let project = project_on(&case("models/llama"), "");
    for (run, tokens) in [("a", "<ask>"), ("b", "<call>"), ("c", "<ask>,<call>,<c>,<d>")] {
        project.json(&format!("train --run-dir {run} --set special_tokens=[{tokens}] --set max_steps=1"));
    }
    project.fails(
        "eval --adapter a --adapter b",
        2,
        "`a` and `b` cannot be in one mix: their tokenizers disagree on the token `<call>`",
    );
    project.json("eval --adapter c --adapter @adapters/llama-lora");

    let mut deck = loradeck::Deck::new(loradeck::Model::load(&case("models/llama"), &Device::Cpu).unwrap());
    assert!(deck.load("a", project.path("a")).unwrap()[0].contains("set `tokenizer` to its path"));
    assert!(deck.load("c", project.path("c")).unwrap_err().to_string().contains("set `tokenizer` to its path"));

    // Training goes on from an adapter with its vocabulary, also once that adapter is gone.
    project.json("train --run-dir next --set init_adapter=c --stop-at 1");
    std::fs::remove_dir_all(project.path("c")).unwrap();
    project.json("resume next");
    assert!(project.read("next/adapter/tokenizer.json").contains("<call>"));
}

/// PEFT saves both tables beside a plain LoRA if the vocabulary has been resized, and they are not trained.
#[test]
fn a_resized_table_beside_a_lora_is_used_and_kept() {
    let project = project_on(&case("models/llama"), "init_adapter: resized");
    copy_tree(case("adapters/llama-lora"), project.path("resized"));
    let file = project.path("resized/adapter_model.safetensors");
    let name = "base_model.model.model.embed_tokens.weight";
    let table = base_table();
    let mut tensors = safetensors::load(&file, &Device::Cpu).unwrap();
    tensors.insert(name.into(), (table.pad_with_same(0, 0, 5).unwrap() * 1.5).unwrap());
    safetensors::save(&tensors, &file).unwrap();

    let resized = loss(&project, "--set init_adapter=null --adapter resized");
    assert_ne!(resized, loss(&project, "--set init_adapter=null --adapter @adapters/llama-lora"));

    project.json("train --run-dir run");
    let evaluations = project.rows("run", "eval_loss");
    assert_close(&evaluations[0]["eval_loss"], &resized, 1e-5, "the first loss");
    assert_close(&loss(&project, "--adapter run"), &evaluations[1]["eval_loss"], 1e-5, "the last loss");
}

/// The last names of a text tower's norms, its embedding and one of its projections, separated by commas.
fn modules_to_save(model: &str) -> String {
    let tensors = safetensors::load(format!("{model}/model.safetensors"), &Device::Cpu).unwrap();
    let mut leaves = BTreeSet::new();
    for name in tensors.keys() {
        if name.contains("vis") || name.contains("audio") {
            continue;
        }
        let Some(module) = name.strip_suffix(".weight") else {
            continue;
        };
        let leaf = module.rsplit('.').next().unwrap();
        if ["norm", "ln_", "embed_tokens", "wte", "v_proj", "c_fc"].iter().any(|part| leaf.contains(part)) {
            leaves.insert(leaf);
        }
    }
    leaves.into_iter().collect::<Vec<_>>().join(", ")
}

/// The live mix and the merged model agree only if every module looks for its adapters.
#[test]
fn whole_modules_slide_and_merge_in_every_family() {
    let newer = ["gemma4", "gemma4moe", "gptoss", "granitemamba", "lfm2", "olmo3", "qwen35moe"].map(family);
    let older = ["gpt2", "gemma3", "qwen3"].map(|name| case(&format!("models/{name}")));
    for model in newer.into_iter().chain(older) {
        let names = modules_to_save(&model);
        let project = project_on(
            &model,
            &format!("lora: {{r: 2, modules_to_save: [{names}]}}\ngradient_checkpointing: true\nwarmup_ratio: 0"),
        );
        project.json("train --run-dir run --set max_steps=2");

        for scale in ["1", "0.4"] {
            let exported = project
                .json(&format!("export --adapter a=run --scale a={scale} --format merged --dtype f32 --out at{scale}"));
            assert!(exported["max_logit_difference"].as_f64().unwrap() < 2e-3, "{model} at {scale}: {exported}");
        }
    }
}

/// LFM2's published configs tie the head by `tie_embedding`, which overrides `tie_word_embeddings`.
#[test]
fn a_merged_model_unties_its_head_under_either_name_of_the_key() {
    let project = project_on("m", "lora: {r: 2, modules_to_save: [lm_head]}\nwarmup_ratio: 0");
    copy_tree(family("lfm2"), project.path("m"));
    project.edit_json("m/config.json", |config| config["tie_embedding"] = json!(true));
    project.json("train --run-dir run --set max_steps=2");
    let exported = project.json("export --adapter run --format merged --dtype f32 --out merged");
    assert!(exported["max_logit_difference"].as_f64().unwrap() < 2e-3, "{exported}");
    let config: Value = serde_json::from_str(&project.read("merged/config.json")).unwrap();
    assert_eq!(config.get("tie_embedding"), None);
    assert_eq!(config["tie_word_embeddings"], false);
}

#[test]
fn a_new_end_token_ends_texts_and_replies() {
    let project = project_on(&case("models/llama"), "eos_token: <stop>\nchat_template: none");
    let report = project.json("check");
    assert_eq!(report["row"][1]["text"], "<call> green<stop>");
    assert_eq!(report["learns_to_stop"], true);
}

/// After a resize, PEFT saves the table under the trained tokens too, and for a tied head all of it again.
#[test]
fn trained_tokens_over_a_saved_table_count_once() {
    let project = project_on(&case("models/llama"), MORE_THAN_FIT);
    project.json("train --run-dir run");
    let expected = loss(&project, "--adapter run/adapter");

    let file = project.path("run/adapter/adapter_model.safetensors");
    let table = base_table().narrow(0, 0, 384).unwrap().pad_with_zeros(0, 0, 5).unwrap();
    let mut tensors = safetensors::load(&file, &Device::Cpu).unwrap();
    let rows = tensors["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"].clone();
    for module in ["model.embed_tokens", "lm_head"] {
        tensors.insert(format!("base_model.model.{module}.token_adapter.base_layer.weight"), table.clone());
        tensors.insert(format!("base_model.model.{module}.token_adapter.trainable_tokens_delta"), rows.clone());
    }
    safetensors::save(&tensors, &file).unwrap();
    assert_close(&loss(&project, "--adapter run/adapter"), &expected, 1e-6, "the loss");
}

#[test]
fn a_reply_shows_an_added_token_and_hides_a_special_one() {
    let project = project_on(&case("models/llama"), "added_tokens: [<call>]\nspecial_tokens: [<ask>]");
    project.write("data/train.jsonl", r#"{"prompt": "Noon", "completion": "<call><ask>"}"#);
    project.json("train --set max_steps=60 --set val_rows=0");
    let reply = project.json("generate --prompt Noon --max-new-tokens 4");
    assert_eq!(reply["token_ids"], json!([385, 384, 2]));
    assert_eq!(reply["text"], "<call>");
}

//! Tests of `export --format gguf`. They read the file with candle; tests/peer has llama.cpp and Ollama read it.

use std::fs::File;

use loradeck::candle_core::quantized::{GgmlDType, gguf_file::Content};
use serde_json::json;

use crate::support::*;

const EXPORT: &str = "export --format gguf";

fn header(project: &Project, name: &str) -> Content {
    Content::read(&mut File::open(project.path(name)).unwrap()).unwrap()
}

#[test]
fn each_familys_file_gives_the_logits_of_its_mix_when_it_is_loaded_again() {
    let project = Project::empty();
    let mut pairs = Vec::new();
    for name in ["gemma3", "gpt2", "llama3", "mistral", "phi3", "qwen2", "qwen3"] {
        pairs.push((case(&format!("models/{name}")), case(&format!("adapters/{name}-lora"))));
    }
    for name in [
        "gemma4",
        "gemma4moe",
        "granite",
        "granitemamba",
        "lfm2",
        "ministral3",
        "nf4",
        "phi4mini",
        "qwen3moe",
        "qwen3vl",
    ] {
        pairs.push((family(name), format!("{ROOT}/tests/reference/families/adapters/{name}-lora")));
    }

    for (index, (model, adapter)) in pairs.into_iter().enumerate() {
        let exported =
            project.json(&format!("{EXPORT} --model {model} --adapter {adapter} --quant f32 --out {index}.gguf"));
        assert!(exported["max_logit_difference"].as_f64().unwrap() < 1e-3, "{model}: {exported}");
    }
}

#[test]
fn the_file_has_the_types_tokenizer_and_template_and_the_modelfile_has_them_for_ollama() {
    let project = Project::new("system_prompt: Say \"\"\"hi\"\"\".");
    let mut differences = Vec::new();
    for (quant, query, head) in [
        ("f32", GgmlDType::F32, GgmlDType::F32),
        ("f16", GgmlDType::F16, GgmlDType::F16),
        ("bf16", GgmlDType::BF16, GgmlDType::BF16),
        ("q8_0", GgmlDType::Q8_0, GgmlDType::Q8_0),
        // The rows are too short for blocks of 256.
        ("q4_k_m", GgmlDType::Q5_0, GgmlDType::Q8_0),
    ] {
        let exported =
            project.json(&format!("{EXPORT} --adapter @adapters/llama-dora --quant {quant} --out {quant}/a.gguf"));
        let tensors = header(&project, &format!("{quant}/a.gguf")).tensor_infos;
        assert_eq!(tensors["blk.0.attn_q.weight"].ggml_dtype, query);
        assert_eq!(tensors["token_embd.weight"].ggml_dtype, head);
        assert_eq!(tensors["output_norm.weight"].ggml_dtype, GgmlDType::F32);
        assert_eq!(exported["quant"], json!(quant));
        differences.push(exported["max_logit_difference"].as_f64().unwrap());
    }
    assert!(differences.is_sorted(), "{differences:?}");

    let metadata = header(&project, "f32/a.gguf").metadata;
    let text = |key: &str| metadata[key].to_string().unwrap().as_str();
    assert_eq!(text("general.architecture"), "llama");
    assert_eq!(text("tokenizer.ggml.model"), "gpt2");
    assert_eq!(text("tokenizer.ggml.pre"), "gpt-2");
    assert!(text("tokenizer.chat_template").contains("<|im_start|>"));
    let tokens = metadata["tokenizer.ggml.tokens"].to_vec().unwrap();
    let eos = metadata["tokenizer.ggml.eos_token_id"].to_u32().unwrap() as usize;
    assert_eq!(tokens.len(), 387);
    assert_eq!(tokens[eos].to_string().unwrap(), "<|im_end|>");

    let modelfile = project.read("f32/Modelfile");
    for part in [
        r#"FROM """./a.gguf""""#,
        r#"{{- "<|im_end|>\n<|im_start|>assistant\n" }}"#,
        r#"stop """<|im_end|>""""#,
        r#"SYSTEM """Say "" "hi"#,
    ] {
        assert!(modelfile.contains(part), "{part} is not in {modelfile}");
    }
}

#[test]
fn an_adapter_on_a_tied_head_gives_the_file_a_head_of_its_own() {
    let project = Project::new("lora: {target_modules: [lm_head]}\nmax_steps: 2\nlearning_rate: 0.1");
    project.json("train --run-dir run");
    let exported = project.json(&format!("{EXPORT} --adapter run --dtype f32 --out a.gguf"));
    assert!(exported["max_logit_difference"].as_f64().unwrap() < 1e-3);
    assert!(header(&project, "a.gguf").tensor_infos.contains_key("output.weight"));
}

#[test]
fn no_modelfile_or_other_file_of_a_users_is_replaced() {
    let project = Project::empty();
    let export = format!("{EXPORT} --model @models/llama --adapter @adapters/llama-lora");
    project.write("Modelfile", "FROM mine");
    project.write("mine.gguf", "mine");

    let first = project.json(&format!("{export} --out a.gguf"));
    assert!(first["modelfile"].as_str().unwrap().ends_with("/a.Modelfile"));
    assert_eq!(first["quant"], "q8_0");

    project.fails(&format!("{export} --out a.gguf"), 2, "`--force` replaces it");
    assert_eq!(project.json(&format!("{export} --out a.gguf --force"))["modelfile"], first["modelfile"]);
    project.fails(&format!("{export} --out mine.gguf --force"), 2, "never replaced");
    assert_eq!(project.names(""), ["Modelfile", "a.Modelfile", "a.gguf", "mine.gguf"]);
    assert_eq!(project.read("Modelfile"), "FROM mine");
    assert_eq!(project.read("mine.gguf"), "mine");
}

#[test]
fn a_model_that_llama_cpp_would_run_otherwise_is_refused_by_name() {
    let project = Project::empty();
    let export = |model: &str| format!("{EXPORT} --model {model} --out a.gguf");
    for (name, cause) in [("gptoss", "`beta_fast`"), ("smollm3", "`no_rope_layers`"), ("qwen35", "differ in size")] {
        let adapter = format!("{ROOT}/tests/reference/families/adapters/{name}-lora");
        project.fails(&format!("{} --adapter {adapter}", export(&family(name))), 2, cause);
    }

    copy_tree(case("models/llama"), project.path("model"));
    let export = format!("{} --adapter @adapters/llama-lora", export("./model"));
    project.edit_json("model/tokenizer.json", |tokenizer| tokenizer["pre_tokenizer"]["use_regex"] = false.into());
    project.fails(&export, 2, "no pre-tokenizer that splits text as");
    project.edit_json("model/config.json", |config| config["hidden_act"] = "relu".into());
    project.fails(&export, 2, "another activation");
    project.fails(&export.replace("format gguf", "format peft --quant q8_0"), 2, "`--quant` is for");
    assert_eq!(project.names(""), ["model"]);
}

//! Tests that a model's tokenizer stays the same in a run's adapter and in its exports.

use std::fs::File;

use loradeck::candle_core::quantized::gguf_file::Content;
use serde_json::{Value, json};

use crate::support::*;

/// A project for a copy of a tiny model, whose tokenizer_config.json names this class.
fn project_with_class(model: &str, class: &str, lines: &str) -> Project {
    let project = Project::empty();
    copy_tree(model, project.path("model"));
    project.edit_json("model/tokenizer_config.json", |settings| settings["tokenizer_class"] = class.into());

    let row = json!({"prompt": "Which form?", "completion": "The Rückgabe 42 कि."});
    project.write("rows.jsonl", json_lines([row]));
    project.write("train.yaml", format!("base_model: ./model\ndata_dir: rows.jsonl\nval_rows: 0\n{lines}"));
    project
}

fn pre_tokenizer(project: &Project, folder: &str) -> Value {
    let description: Value = serde_json::from_str(&project.read(&format!("{folder}/tokenizer.json"))).unwrap();
    description["pre_tokenizer"].clone()
}

#[test]
fn an_adapter_with_new_tokens_splits_text_as_its_base_does() {
    for (model, class) in [("qwen35", "Qwen2Tokenizer"), ("granite", "Qwen2Tokenizer")] {
        let project = project_with_class(&family(model), class, "max_steps: 1\nadded_tokens: [<a>]");
        project.json("train --run-dir run");
        let trained = pre_tokenizer(&project, "run/adapter");
        assert_eq!(trained.to_string().contains("{M}"), model == "qwen35");

        // Adapters that other tools or earlier releases have saved name the base's class.
        copy_tree(project.path("run/adapter"), project.path("adapter"));
        project.edit_json("adapter/tokenizer_config.json", |settings| settings["tokenizer_class"] = class.into());
        project.json("export --model ./model --adapter ./adapter --format merged --out merged");
        assert_eq!(pre_tokenizer(&project, "merged"), trained, "{model}");
    }
}

#[test]
fn a_gguf_file_names_the_splitting_that_is_in_use() {
    let project = project_with_class(&case("models/qwen2"), "LlamaTokenizerFast", "");
    project.json("export --model ./model --format gguf --out a.gguf");

    let metadata = Content::read(&mut File::open(project.path("a.gguf")).unwrap()).unwrap().metadata;
    assert_eq!(metadata["tokenizer.ggml.pre"].to_string().unwrap(), "qwen2");
}

#[test]
fn a_new_token_with_an_accent_is_whole_in_a_reply_and_in_an_export() {
    let lines = "added_tokens: [Rückgabe]\nmax_steps: 60\nlearning_rate: 0.02\nlr_scheduler_type: constant";
    let project = project_with_class(&case("models/qwen3"), "Qwen2Tokenizer", lines);
    project.json("train --run-dir run");
    project.json("export --adapter run --format merged --dtype f32 --out merged");

    for flags in ["--adapter run", "--model ./merged"] {
        let reply =
            json_of(project.command(&format!("generate {flags} --max-new-tokens 8 --prompt")).arg("Which form?"));
        assert!(reply["text"].as_str().unwrap().starts_with("The Rückgabe"), "{reply}");
    }
}

//! Tests that a run, its data, its model and its prompts keep their identity.

use serde_json::{Value, json};

use crate::support::*;

const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}{{ mark }}{{ m.content }}<|im_end|>{% endfor %}{{ 'a' ~ mark if add_generation_prompt }}";

#[test]
fn experiments_that_share_an_output_folder_take_their_own_runs() {
    let project = Project::new("");
    for name in ["a", "b"] {
        let config =
            json!({"base_model": case("models/llama"), "data_dir": "../data", "output_dir": "../runs", "max_steps": 1});
        project.write(&format!("{name}/train.yaml"), config.to_string());
        project.json(&format!("train {name} --run-dir runs/of-{name}"));
    }
    project.fails("export a --format peft --out out", 0, "runs/of-a");
    assert!(project.json("resume a --set max_steps=2")["run_dir"].as_str().unwrap().ends_with("of-a"));
    std::fs::rename(project.path("a/train.yaml"), project.path("a/renamed.yaml")).unwrap();
    project.fails("export a/renamed.yaml --format peft --out again", 0, "runs/of-a");
    project.write("runs/of-b/run.json", "{");
    project.fails("export b --format merged --out model", 2, "runs/of-b may be the newest run");
    std::fs::remove_file(project.path("runs/of-b/run.json")).unwrap();
    project.fails("export b --format merged --out model", 2, "runs/of-b may be the newest run");
}

#[test]
fn an_export_with_no_config_states_its_runs_prompt_format() {
    let project = Project::new("max_steps: 1\nsystem_prompt: Be brief.\ntemplate_args: {mark: x}");
    project.json("train --run-dir run");
    let exported = project.json("export --model @models/llama --adapter run --format gguf-adapter --out a.gguf");
    assert_eq!(
        exported["prompt"],
        json!({"chat_template": "auto", "template_args": {"mark": "x"}, "system_prompt": "Be brief."})
    );
    let with_another =
        "generate --model @models/llama --adapter a.gguf --prompt a --max-new-tokens 1 --set system_prompt=No";
    project.fails(with_another, 0, "its system prompt was `Be brief.`");
}

#[test]
fn an_adapter_alone_is_prompted_as_it_was_trained() {
    let project = Project::new("max_steps: 1\nsystem_prompt: Be brief.");
    project.json("train --run-dir run");
    let eval = "eval --adapter run --data data/val.jsonl";
    let with_config = project.json(eval)["loss"].clone();

    std::fs::remove_file(project.path("train.yaml")).unwrap();
    assert_eq!(project.json(eval)["loss"], with_config);
    assert_ne!(project.json(&format!("{eval} --set system_prompt=null"))["loss"], with_config);
}

#[test]
fn a_run_keeps_its_one_writer_when_its_lock_file_is_deleted() {
    let project = Project::new("max_steps: 100000");
    let mut child = project.spawn("train --run-dir run");
    project.await_step("run", 1);
    std::fs::remove_file(project.path("run/lock")).unwrap();
    project.fails("resume run", 2, "a run has one writer");
    assert_eq!(project.json("stop run")["status"], "stopped");
    child.wait().unwrap();
}

#[test]
fn a_resume_takes_its_own_rows_whatever_has_become_of_the_files_and_refuses_other_weights() {
    let project = Project::new("max_steps: 3\neval_sets: {extra: extra.jsonl}");
    project.write("extra.jsonl", project.read("data/val.jsonl"));
    copy_tree(case("models/llama"), project.path("model"));
    project.json("train --model ./model --run-dir whole");
    project.json("train --model ./model --run-dir run --stop-at 1");

    project.write("data/train.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    project.write("model/chat_template.jinja", TEMPLATE);
    project.json("resume run --stop-at 2");
    std::fs::remove_dir_all(project.path("data")).unwrap();
    std::fs::remove_file(project.path("extra.jsonl")).unwrap();
    project.json("resume run");
    assert_eq!(project.read("run/metrics.jsonl"), project.read("whole/metrics.jsonl"));

    project.edit_rows("model", "model.layers.1.mlp.up_proj.weight", |row, values| values[0] += f32::from(row == 3));
    project.fails("resume run --set max_steps=4", 2, "the weights of model have changed");
}

#[test]
fn a_sweeps_later_points_keep_its_config_or_are_refused() {
    let project = Project::new("max_steps: 20\nval_rows: 0");
    let commands = project.json("sweep --grid seed=3 --dry-run")["commands"].clone();
    let mut child = project.spawn("sweep --grid seed=1,2 --unranked");
    let sweep = project.only_run();
    project.await_step(&format!("{sweep}/seed=1"), 1);
    project.configure("max_steps: 2\nval_rows: 0");
    assert!(child.wait().unwrap().success());
    let record = project.record(&format!("{sweep}/seed=2"));
    assert!(record["step"] == 20 && record["experiment"] == project.path("train.yaml").to_str().unwrap());
    let printed = std::process::Command::new("sh").args(["-c", commands[0].as_str().unwrap()]).output().unwrap();
    assert!(stderr(&printed).contains("has changed since the sweep began"));
}

#[test]
fn a_run_is_scored_on_its_own_split_and_trained_rows_get_a_warning() {
    let rows = |count: usize| {
        (0..count).map(|row| json!({"prompt": row, "completion": row % 7}).to_string() + "\n").collect::<String>()
    };
    let project = Project::empty();
    project.write("rows.jsonl", rows(40));
    let config =
        json!({"base_model": case("models/llama"), "data_dir": "rows.jsonl", "max_steps": 1, "val_share": 0.2});
    project.write("train.yaml", config.to_string());
    let run = project.json("train --run-dir runs/one");

    let eval = "eval --set random_seed=5";
    assert!(!project.fails(eval, 0, "so its own is used").contains("warning"));
    assert_close(&project.json(eval)["loss"], &run["best"]["value"], 1e-6, "the loss on the run's own split");
    project.fails("eval --data rows.jsonl", 0, "was trained on 3");
}

#[test]
fn runs_on_the_same_rows_share_one_file_and_a_damaged_one_is_made_again_or_refused() {
    use std::os::unix::fs::MetadataExt;

    let project = Project::new("max_steps: 1");
    project.json("train --run-dir runs/one");
    project.json("train --run-dir runs/two --set learning_rate=0.1");
    project.json("train --run-dir runs/three --set train_rows=2");
    let file = |run: &str, split: &str| {
        let hash = project.record(run)["rows"][split].as_str().unwrap().to_owned();
        project.path(&format!("{run}/rows/{hash}.safetensors"))
    };
    assert_eq!(file("runs/two", "train").metadata().unwrap().nlink(), 2);
    assert_eq!(file("runs/three", "val").metadata().unwrap().nlink(), 3);

    std::fs::remove_dir_all(project.path("runs/one")).unwrap();
    assert_eq!(project.json("resume runs/two --set max_steps=2")["step"], 2);

    assert_eq!(project.path("runs/two/rows").metadata().unwrap().mode() & 0o077, 0);

    std::fs::write(file("runs/two", "train"), "other").unwrap();
    let original = project.read("data/train.jsonl");
    project.write("data/train.jsonl", original.replacen('a', "o", 1));
    project.fails("resume runs/two --set max_steps=3", 2, "is damaged, and it holds the run's rows");

    project.write("data/train.jsonl", original);
    project.json("train --run-dir runs/four");
    assert_eq!(project.json("resume runs/two --set max_steps=3")["step"], 3);
    assert_eq!(file("runs/two", "train").metadata().unwrap().nlink(), 2);
    assert_eq!(project.json("resume runs/four --set max_steps=2")["step"], 2);
}

#[test]
fn an_adapter_brings_its_template_and_every_export_states_its_prompt() {
    let mut project = Project::new(
        "max_steps: 1\nchat_template: own.jinja\ntemplate_args: {mark: '='}\nsystem_prompt: 'Say \"\"\"\"\" it.'",
    );
    let cache = project.path("cache");
    project = project.with(&[("XDG_CACHE_HOME", cache.to_str().unwrap())]);
    project.write("own.jinja", TEMPLATE);
    copy_tree(case("models/llama"), project.path("model"));
    project.write("model/tokenizer.model", "pieces");
    project.json("train --model ./model --run-dir run");
    let prompt = json!({"chat_template": "chat_template.jinja", "template_args": {"mark": "="}, "system_prompt": "Say \"\"\"\"\" it."});
    for (format, out) in [("peft", "peft"), ("merged", "merged"), ("gguf-adapter", "a.gguf")] {
        let exported =
            project.json(&format!("export . --model ./model --adapter run --format {format} --out {out} --dtype f32"));
        assert!(exported["prompt"] == prompt && exported.get("revision").is_some());
    }
    let read = |name: &str| serde_json::from_str::<Value>(&project.read(name)).unwrap();
    assert!(
        ["peft", "merged"].iter().all(|out| project.read(&format!("{out}/chat_template.jinja")).ends_with(TEMPLATE)
            && read(&format!("{out}/loradeck-export.json"))["prompt"] == prompt)
    );
    assert_eq!(read("merged/tokenizer_config.json")["chat_template"], project.read("merged/chat_template.jinja"));
    assert_eq!(project.read("peft/chat_template.jinja"), TEMPLATE);
    assert!(["dtype", "torch_dtype"].iter().all(|key| read("merged/config.json")[key] == "float32"));
    assert_eq!(project.read("merged/tokenizer.model"), "pieces");
    assert_eq!(project.read("merged/Modelfile").lines().nth(1).unwrap().matches("\"\"\"").count(), 2);
    assert!(String::from_utf8_lossy(&std::fs::read(project.path("a.gguf")).unwrap()).contains(TEMPLATE));

    let eval =
        |flags: &str| project.json(&format!("eval --model ./model --data data/val.jsonl {flags}"))["loss"].clone();
    let expected = eval(". --adapter run");
    copy_tree(project.path("run/adapter"), project.path("copy"));
    for adapter in ["run", "a.gguf"] {
        assert_close(&eval(&format!("--adapter {adapter}")), &expected, 1e-5, adapter);
    }
    let as_in_peft = eval("--adapter run --set system_prompt=null");
    for folder in ["run/adapter", "run/checkpoint-1", "copy", "peft"] {
        let alone = project.json(&format!("eval --data data/val.jsonl --adapter {folder}"));
        assert_close(&alone["loss"], &expected, 1e-5, folder);
        assert_close(&eval(&format!("--adapter {folder}")), &as_in_peft, 1e-5, folder);
    }
    project.fails("eval --model ./model --data data/val.jsonl --adapter run/adapter", 0, "its system prompt was `Say");
    assert_ne!(eval("--adapter run --set chat_template=auto"), expected);
}

//! Tests of `loradeck init --fuse`.

use serde_json::{Value, json};

use crate::support::*;

/// Trains one step of the experiment `name`, whose train.yaml ends with `keys`, to the run `name/run`.
fn train(project: &Project, name: &str, keys: &str) {
    let model = Value::from(case("models/llama"));
    let usual = "max_steps: 1\nwarmup_ratio: 0\nlearning_rate: 0.01\neval_on_start: false\nlora: {r: 2}";
    project.write(&format!("{name}/train.yaml"), format!("base_model: {model}\n{usual}\n{keys}"));
    project.json(&format!("train {name} --run-dir {name}/run"));
}

fn numbered_rows(count: usize) -> String {
    json_lines((0..count).map(|number| json!({"n": format!("n{number}"), "word": format!("w{number}")})))
}

/// The values of the column `n` in a file of rows.
fn numbers(project: &Project, file: &str) -> Vec<Value> {
    parse_lines(&project.read(file)).into_iter().map(|row| row["n"].clone()).collect()
}

#[test]
fn a_fusion_starts_from_the_sum_and_has_each_adapters_own_rows_and_prompts() {
    let project = Project::empty();
    // The two split the same rows differently, so each is trained on some of the other's validation rows.
    project.write("rows.jsonl", numbered_rows(40));
    let columns = "data_dir: ../rows.jsonl\ncolumns: {prompt: n, completion: word}";
    train(&project, "a", &format!("{columns}\nval_share: 0.5\nsystem_prompt: Be brief."));
    project.write("b/data.yaml", "random_seed: 7");
    train(&project, "b", &format!("{columns}\nval_size: 30"));
    let pair = |number| json!({"q": format!("q{number}"), "chosen": "yes", "rejected": "no"});
    project.write("c/pairs.jsonl", json_lines((0..10).map(pair)));
    let columns = "columns: {prompt_template: 'Q: {q}', chosen: chosen, rejected: rejected}";
    train(&project, "c", &format!("data_dir: pairs.jsonl\nobjective: orpo\n{columns}"));

    project.json("init both --fuse a=a/run b=b/run c=c/run");
    let config: Value = serde_yaml::from_str(&project.read("both/train.yaml")).unwrap();
    let [a, b, c] = &config["data_dir"].as_array().unwrap()[..] else { panic!("{config}") };
    assert_eq!(a["teacher"], json!({"adapters": {"a": {"path": "../a/run", "scale": 1.0}}}));
    assert_eq!([&a["system_prompt"], &b["system_prompt"]], [&json!("Be brief."), &Value::Null]);
    assert_eq!(b["columns"], json!({"prompt": "n", "completion": "word"}));
    assert_eq!(c["columns"], json!({"prompt_template": "Q: {q}"}));
    assert!(!project.read("both/rows/c/train.jsonl").contains("chosen"));

    let trained = [numbers(&project, "both/rows/a/train.jsonl"), numbers(&project, "both/rows/b/train.jsonl")];
    assert_eq!(trained[1].len(), 10);
    assert_close(&b["weight"], &json!(trained[0].len() as f64 / 10.0), 1e-2, "the smaller source's weight");
    let held_out = [numbers(&project, "both/rows/a/val.jsonl"), numbers(&project, "both/rows/b/val.jsonl")].concat();
    assert!(!held_out.is_empty() && held_out.iter().all(|number| !trained.concat().contains(number)));

    let eval = "eval --model @models/llama --data @data/pairs/train.jsonl --set system_prompt=null --set columns=null";
    let of_mix = project.json(&format!("{eval} --adapter a=a/run --adapter b=b/run --adapter c=c/run"));
    let of_sum = project.json(&format!("{eval} --adapter both/sum"));
    assert_close(&of_sum["loss"], &of_mix["loss"], 1e-5, "the sum's loss");

    let trained = project.json("train both --set max_steps=1 --set val_rows=1 --set max_completion_length=4");
    assert_eq!(trained["status"], "finished");
    project.fails("init both --fuse a=a/run b=b/run", 2, "nothing is overwritten");
}

#[test]
fn what_cannot_be_fused_is_refused_and_nothing_is_written() {
    let project = Project::empty();
    project.write("rows.jsonl", numbered_rows(6));
    let rows = "data_dir: ../rows.jsonl\ncolumns: {prompt: n, completion: word}\nval_rows: 0";
    train(&project, "a", rows);
    train(&project, "b", rows);
    train(&project, "plain", &format!("{rows}\nchat_template: none"));
    project.json("train a --run-dir dora --set lora.use_dora=true");
    project.json("train a --run-dir qwen --model @models/qwen2");

    for (adapters, cause) in [
        ("a/run", "at least two adapters"),
        ("a/run x=a/run/adapter", "from the same run"),
        ("a/run @adapters/llama-lora", "is not from a run"),
        ("a/run qwen", "different base models"),
        ("a/run plain/run", "another `chat_template`"),
        ("a/run dora", "is not a plain LoRA"),
    ] {
        project.fails(&format!("init both --fuse {adapters}"), 2, cause);
    }
    project.write("rows.jsonl", numbered_rows(6).replace("\"w", "\"x").replace("\"xord", "\"word"));
    project.fails("init both --fuse a/run b/run", 2, "no longer has any of the rows");
    assert_eq!(project.names(""), ["a", "b", "dora", "plain", "qwen", "rows.jsonl"]);
}

#[test]
fn a_fusion_is_prompted_as_whichever_of_its_parts_is_meant() {
    let project = Project::empty();
    project.write("rows.jsonl", numbered_rows(20));
    let columns = "data_dir: ../rows.jsonl\ncolumns: {prompt: n, completion: word}";
    train(&project, "a", &format!("{columns}\nsystem_prompt: Be brief."));
    train(&project, "b", &format!("{columns}\nsystem_prompt: Count.\nmax_seq_length: 99\nconversations: turns"));
    project.json("init both --fuse a=a/run b=b/run");
    let config: Value = serde_yaml::from_str(&project.read("both/train.yaml")).unwrap();
    assert_eq!([&config["max_seq_length"], &config["conversations"]], [&json!(99), &json!("turns")]);
    project.json("train both --set max_steps=1 --run-dir run");

    for (part, system_prompt) in [("a", "Be brief."), ("b", "Count.")] {
        let eval = format!("eval {part} --adapter run");
        let told = json_of(project.command(&eval).args(["--set", &format!("system_prompt={system_prompt}")]));
        let found = project.json(&eval);
        assert_eq!(found["loss"], told["loss"]);
        assert!(!found.to_string().contains("may do badly"), "{found}");
    }

    // Beside its parts, the fusion brings no copy of their rows.
    let tuned = project.json("tune a --adapter run --adapter a=a/run --adapter b=b/run --rows 2");
    assert_eq!(tuned["sets"].as_array().unwrap().len(), 2, "{tuned}");

    let said = stderr(&project.command("generate --adapter run --prompt n1 --max-new-tokens 1").output().unwrap());
    assert!(said.contains("by the system prompts `Be brief.`, `Count.`"), "{said}");
}

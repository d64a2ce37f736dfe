//! Tests of what a run does when its config says nothing: long rows, labels, rows that are both trained on and held out,
//! tokens that the base model never learned, and adapters that were trained from one another.

use loradeck::candle_core::Device;
use serde_json::{Value, json};

use crate::support::*;

/// A project whose model is a copy of this one, in `model`.
fn project_on(model: &str, lines: &str) -> Project {
    let project = Project::empty();
    copy_tree(case(model), project.path("model"));
    project.write("train.yaml", format!("base_model: ./model\n{lines}\n"));
    project
}

/// Rows with these numbers as their prompts.
fn numbered(numbers: std::ops::Range<usize>) -> String {
    json_lines(numbers.map(|number| json!({"prompt": number, "completion": number % 7})))
}

/// Twenty rows, of which the first `long` have a prompt of this many tokens.
fn with_long_rows(long: usize, tokens: usize) -> String {
    let prompt = |row| if row < long { "1;".repeat(tokens / 2) } else { String::new() };
    json_lines((0..20).map(|row| json!({"prompt": format!("{}{row}", prompt(row)), "completion": "green"})))
}

#[test]
fn rows_are_whole_up_to_the_context_and_only_a_few_may_lose_their_replies() {
    let project = project_on("models/llama", "data_dir: rows.jsonl\nval_rows: 0\nmax_steps: 1\ntrain_batch_size: 1");
    project.edit_json("model/config.json", |config| config["max_position_embeddings"] = 1200.into());

    project.write("rows.jsonl", with_long_rows(18, 1100));
    let train = &project.json("check")["train"];
    assert_eq!(json!([train["sequences"], train["cut"]]), json!([20, 0]));
    project.fails("train --set max_seq_length=64", 2, "18 of 20 train rows would lose some or all of their reply");
    project.fails("train --run-dir few --set max_seq_length=64 --set long_rows=drop", 0, "on 2 rows");

    project.write("rows.jsonl", with_long_rows(2, 1300));
    project.fails("check", 2, "longer than the model's context, 1200 tokens");
    project.write("rows.jsonl", with_long_rows(1, 1300));
    project.fails("train --run-dir run", 0, "on 19 rows");
    assert_eq!(project.record("run")["fitted"]["max_seq_length"], 1200);

    // The run's own rows are all short, and that is no limit on others.
    project.write("other.jsonl", json!({"prompt": "2;".repeat(100), "completion": "green"}).to_string());
    assert!(project.json("eval --adapter run --data other.jsonl")["row_losses"][0].is_number());

    project.write("rows.jsonl", json!({"text": "1;".repeat(1000)}).to_string());
    let train = &project.json("check")["train"];
    assert_eq!(json!([train["sequences"], train["tokens"], train["cut"]]), json!([2, 2002, 0]));

    project.json("init new --model ./model --data rows.jsonl");
    assert!(!project.read("new/train.yaml").contains("max_seq_length"));
}

#[test]
fn a_reply_is_compared_with_all_of_a_reference_that_is_cut() {
    let settings = "val_rows: 0\nmax_steps: 60\nlearning_rate: 0.02\nsave_steps: null\nchat_template: none";
    let project =
        project_on("models/llama3", &format!("data_dir: rows.jsonl\n{settings}\nlora: {{modules_to_save: [lm_head]}}"));
    project.write("rows.jsonl", json!({"prompt": "1;", "completion": "2:3,4.5!6?7"}).to_string());
    project.json("train");

    for long_rows in ["cut", "shorten"] {
        let scores =
            project.json(&format!("eval --data train --generate --set max_seq_length=8 --set long_rows={long_rows}"));
        assert_eq!(scores["exact_match"], 1.0, "{scores}");
        assert!(scores["tokens"].as_u64() < Some(8));
    }
}

#[test]
fn labels_are_trained_scored_and_predicted_with_no_columns() {
    let labelled = |text: &'static str, label: &'static str| {
        json_lines(
            (0..30).map(|row| json!({text: format!("Ticket {row}"), label: (["card", "refund", "card"][row % 3])})),
        )
    };
    let project = project_on("models/llama", "data_dir: rows.jsonl\nmax_steps: 1\nval_rows: 0");
    for (text, label) in [("text", "category"), ("sentence", "label")] {
        project.write("rows.jsonl", labelled(text, label));
        let check = project.json("check");
        assert_eq!(check["train"]["labels"], json!({"card": 20, "refund": 10}));
        assert_eq!(check["row"][1]["text"], "card<|im_end|>");
    }

    project.json("train");
    project.write("one.csv", "sentence,label\nLost,card\n");
    assert!(project.json("eval --data one.csv --generate")["confusion"].is_object());
    project.write("new.csv", "sentence\nLost\n");
    project.json("generate --data new.csv --out replies.csv --max-new-tokens 1");

    project.write("rows.jsonl", labelled("text", "Queue"));
    project.fails("train", 2, "columns: {prompt: text, completion: \"Queue\"}");
    assert_eq!(project.json("check --set columns.text=text")["train"]["labels"], json!({}));
    project.json("init new --model ./model --data rows.jsonl");
    assert_eq!(project.json("check new")["row"][1]["trained"], true);
}

#[test]
fn rows_that_are_trained_on_are_not_scored_unless_they_are_all_that_is_asked_for() {
    let project = project_on("models/llama", "data_dir: data\nmax_steps: 2\neval_sets: {more: more.jsonl}");
    project.write("data/train.jsonl", numbered(0..20));
    project.write("data/val.jsonl", numbered(16..26));
    project.write("more.jsonl", numbered(10..26));
    project.write("clean.jsonl", numbered(20..26));
    assert_eq!(project.json("check")["overlap"], 4);

    project.fails("train --run-dir runs/one", 0, "4 val rows also in train, and so not scored");
    let clean = project.json("eval --data clean.jsonl")["loss"].clone();
    let last = project.rows("runs/one", "eval_loss").pop().unwrap();
    assert_close(&last["eval_loss"], &clean, 1e-5, "the run's validation loss");
    assert_close(&last["eval_more_loss"], &clean, 1e-5, "the run's loss on a set");

    for flags in ["", "--data more", "--data data/val.jsonl"] {
        assert_close(&project.json(&format!("eval {flags}"))["loss"], &clean, 1e-5, flags);
    }
    let row_losses = project.json("eval")["row_losses"].as_array().unwrap().clone();
    assert!(row_losses[..4].iter().all(Value::is_null) && row_losses[4..].iter().all(Value::is_number));
    project.fails("tune --data val", 0, "not scored, for having been trained on: 4 rows");

    for data in ["train", "data/train.jsonl"] {
        project.fails(&format!("eval --data {data}"), 0, "was trained on 20 of the 20 rows");
    }

    project.write("data/val.jsonl", numbered(0..5));
    project.fails("eval", 2, "so none is left to score");
    project.fails("train --run-dir runs/two", 0, "5 val rows also in train, which leaves none to score");
    assert_eq!(project.rows("runs/two", "eval_loss").len(), 0);
}

#[test]
fn a_stop_token_that_the_base_never_learned_is_trained() {
    let settings = "data_dir: rows.jsonl\nval_rows: 0\nmax_steps: 40\nlearning_rate: 0.03\nsave_steps: null";
    for (model, head) in [("models/llama", "model.embed_tokens.weight"), ("models/qwen3", "lm_head.weight")] {
        let project = project_on(model, settings);
        project.write("rows.jsonl", json!({"prompt": "1", "completion": ";"}).to_string());
        let plain = project.json("check")["trained_parameters"].as_u64().unwrap();

        // The first three tokens are the special ones.
        project.edit_rows("model", head, |row, values| {
            if row < 3 {
                values.fill(0.0);
            }
        });
        let check = project.json("check");
        assert!(check["trained_parameters"].as_u64().unwrap() > plain, "{model}");
        assert!(check["warnings"].to_string().contains("never learned `<|im_end|>`"), "{model}");

        let check = project.json("check --set train_unlearned_tokens=false");
        assert_eq!(check["trained_parameters"], plain, "{model}");
        assert!(check["warnings"].to_string().contains("`train_unlearned_tokens: true`"), "{model}");

        project.json("train --run-dir run --stop-at 5");
        project.json("resume run");
        assert_eq!(project.record("run")["fitted"]["token_rows"], json!([2]));
        let reply = project.json("generate --adapter run --prompt 1 --max-new-tokens 4");
        assert_eq!(reply["token_ids"][1], 2, "{model}: {reply}");
    }
}

#[test]
fn a_run_that_could_not_learn_what_is_meant_is_refused() {
    let project = project_on("models/llama", "data_dir: rows.jsonl\nval_rows: 0");
    project.write("rows.jsonl", json!({"context": "a", "prompt": "b", "completion": "c", "empty": ""}).to_string());
    project.fails("train --set special_tokens=[<a>] --set lora.modules_to_save=[lm_head]", 2, "add embed_tokens to");
    project.fails(
        "train --set columns.prompt=prompt --set columns.completion=empty",
        2,
        "every train row has an empty",
    );

    project.fails("train --set added_tokens=[§]", 2, "this tokenizer spells a byte so");

    let columns = "columns: {prompt_template: ['{contxt} {prompt}', '{prompt}'], completion: completion}";
    project.write("typo.yaml", format!("{}{columns}", project.read("train.yaml")));
    project.fails("train typo.yaml", 2, "did you mean `context`");

    for file in ["model/tokenizer.json", "model/tokenizer_config.json"] {
        project.write(file, project.read(file).replace("<|im_end|>", "<|end|>"));
    }
    project.fails("train --set chat_template=chatml", 2, "the tokenizer lacks ChatML's tokens");
    assert_eq!(project.names("runs"), [""; 0]);
}

#[test]
fn a_template_that_never_ends_a_reply_is_refused_unless_the_run_has_begun() {
    let project =
        project_on("models/llama", "data_dir: rows.jsonl\nval_rows: 0\nmax_steps: 2\nchat_template: own.jinja");
    let write_template = |file: &str, ending: &str| {
        project.write(file, "{% for m in messages %}{{ m.content }}END{% endfor %}".replace("END", ending));
    };
    project.write("rows.jsonl", json!({"prompt": "a", "completion": "1;".repeat(20)}).to_string());

    write_template("own.jinja", "");
    project.fails("train", 2, "write `{{ eos_token }}` after each reply");
    project.json("check --set objective=grpo --set rewards=[length]");
    write_template("own.jinja", "<|over|>");
    project.fails("train", 2, "ends a reply with `<|over|>`, which is no stop token");
    assert!(!project.json("check --set special_tokens=[<|over|>]")["warnings"].to_string().contains("stopping"));

    write_template("own.jinja", "!{{ eos_token }}");
    project.fails("train --set conversations=contents", 2, "`conversations: turns`");
    // Rows that lose their stop token by a cut that was asked for are no fault of the template.
    project.json("train --run-dir cut --set max_seq_length=12 --set long_rows=cut");

    project.json("train --run-dir begun --stop-at 1");
    write_template("own.jinja", "");
    write_template("begun/config/chat_template.jinja", "");
    assert_eq!(project.json("resume begun")["status"], "finished");

    // A plain text has its EOS, and yet teaches nothing about the end of a reply.
    project.write("rows.jsonl", json_lines([json!({"text": "a b"}), json!({"prompt": "a", "completion": "b"})]));
    project.fails("train", 2, "writes no token after a reply");
}

#[test]
fn a_run_is_used_on_its_own_model_unless_another_is_asked_for() {
    let project = Project::new("max_steps: 1\nval_rows: 2");
    project.json("train --run-dir runs/one");
    let loss = project.json("eval")["loss"].clone();

    copy_tree(case("models/llama"), project.path("other"));
    project.edit_json("other/config.json", |config| config["rms_norm_eps"] = 0.1.into());
    project.write("train.yaml", "base_model: ./other\ndata_dir: data\nval_rows: 2\n");
    assert_eq!(project.json("eval")["loss"], loss);
    assert_eq!(project.json("eval --adapter runs/one")["loss"], loss);
    let warnings = project.json("eval . --model ./other")["warnings"].to_string();
    assert!(warnings.contains("was made for"), "{warnings}");

    // A model of the same name is another too, and the run's own under another name is not.
    std::fs::rename(project.path("other"), project.path("llama")).unwrap();
    project.write("train.yaml", "base_model: ./llama\ndata_dir: data\nval_rows: 2\nmax_steps: 1\n");
    assert_eq!(project.json("eval")["loss"], loss);

    project.json("train --run-dir runs/two");
    let loss = project.json("eval")["loss"].clone();
    std::fs::rename(project.path("llama"), project.path("renamed")).unwrap();
    project.write("train.yaml", "base_model: ./renamed\ndata_dir: data\nval_rows: 2\n");
    assert_eq!(project.json("eval")["loss"], loss);
}

#[test]
fn an_adapter_is_not_scored_with_a_prompt_template_that_was_added_after_it() {
    let project = Project::new("max_steps: 1");
    project.json("train");
    let eval = "eval --data data/train.jsonl";
    let loss = project.json(eval)["loss"].clone();

    project.configure("columns: {prompt_template: 'Question: {prompt}', completion: completion}");
    assert_eq!(project.json(eval)["loss"], loss);
}

#[test]
fn an_adapter_counts_once_beside_those_that_were_trained_from_it() {
    let project = Project::new("max_steps: 2\nlearning_rate: 0.01\nwarmup_ratio: 0\nval_rows: 2");
    project.json("train --run-dir parent");
    project.json("train --run-dir child --set init_adapter=parent");
    project.json("train --run-dir grandchild --set init_adapter=child/checkpoint-2");
    project.json("train --run-dir sibling --set init_adapter=parent/adapter --set seed=2");
    let loss = |flags: &str| project.json(&format!("eval {flags}"))["loss"].clone();

    let child = loss("--adapter child");
    assert_eq!(loss("--adapter parent --adapter child"), child);
    assert_eq!(loss("--adapter grandchild --adapter parent"), loss("--adapter grandchild"));
    project.json("export --adapter parent --adapter child --format merged --dtype f32 --out merged");
    assert_close(&loss(". --model ./merged --adapter parent --scale parent=0"), &child, 1e-4, "the export's loss");

    // Scales that the user has chosen stay as they are.
    project.fails("eval --adapter parent --adapter child --scale child=0.9", 0, "applies that more than once");

    let mut deck = loradeck::Deck::new(loradeck::Model::load(&case("models/llama"), &Device::Cpu).unwrap());
    deck.load("parent", project.path("parent")).unwrap();
    assert!(deck.load("child", project.path("child")).unwrap()[0].contains("`parent` is set to 0"));

    project.fails(
        "export --adapter child --adapter sibling --format peft --out both",
        2,
        "were both trained from parent",
    );
    loss("--adapter child --adapter sibling --scale child=0.5 --scale sibling=0.5");
}

#[test]
fn a_sweep_with_a_limit_does_not_take_the_runs_of_one_without() {
    let project = Project::new("max_steps: 1\nval_rows: 2");
    project.json("sweep --grid seed=1");
    project.configure("max_steps: 1\nval_rows: 2\nmax_seq_length: 1024");
    project.fails("sweep --grid seed=1", 0, "since `max_seq_length` has changed");
}

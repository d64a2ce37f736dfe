//! Tests of `init --from`. The expected figures follow from each tool's own rules, for the tiny Llama: two layers of
//! width 64, with keys and values of 32 and an MLP of 96.

use serde_json::{Value, json};

use crate::support::*;

/// The sum of in + out over a layer's linear layers, and over q_proj and v_proj alone.
pub const ALL_WIDTHS: u64 = 2 * 128 + 2 * 96 + 3 * 160;
pub const Q_AND_V_WIDTHS: u64 = 128 + 96;

pub fn project_with(file: &str, count: usize, row: impl Fn(String) -> Value) -> Project {
    let project = Project::empty();
    copy_tree(case("models/llama"), project.path("model"));
    let rows = (0..count).map(|index| row(format!("noon {index}")));
    project.write(file, json_lines(rows));
    project
}

pub fn conversation(text: String) -> Value {
    json!({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "green"}]})
}

pub struct Imported {
    /// What `init --from` has printed.
    pub report: Value,
    /// What `check` says of the new experiment.
    pub check: Value,
}

/// Imports a recipe into `folder`, and asserts that the report lists each of its top-level keys.
pub fn import(project: &Project, folder: &str, recipe: &str) -> Imported {
    project.write("recipes/recipe.yaml", recipe);
    let report = project.json(&format!("init {folder} --from recipes/recipe.yaml"));

    let all = ["carried_over", "not_needed", "not_supported"].map(|list| keys(&report, list)).concat();
    for (key, _) in recipe.lines().filter_map(|line| line.split_once(':')) {
        if key.starts_with([' ', '-']) {
            continue;
        }
        assert!(all.iter().any(|listed| listed.split('.').next() == Some(key)), "{key} is in no list: {report}");
    }
    let carried = keys(&report, "carried_over");
    assert!(keys(&report, "not_supported").iter().all(|key| !carried.contains(key)), "a key is in two lists: {report}");

    Imported { report, check: project.json(&format!("check {folder}")) }
}

pub fn keys(report: &Value, list: &str) -> Vec<String> {
    report[list].as_array().unwrap().iter().map(|line| line["key"].as_str().unwrap().into()).collect()
}

fn figures(check: &Value) -> Value {
    json!([check["steps"], check["warmup_steps"], check["targets"], check["trained_parameters"]])
}

#[test]
fn an_axolotl_recipe_has_its_steps_warm_up_and_parameters() {
    let project = project_with("chat.jsonl", 100, conversation);
    let recipe = "\
base_model: ./model
model_type: LlamaForCausalLM
load_in_8bit: false
datasets:
  - path: chat.jsonl
    type: chat_template
    field_messages: messages
val_set_size: 0.05
sequence_len: 256
sample_packing: false
adapter: lora
lora_r: 4
lora_alpha: 8
lora_target_linear: true
lora_modules_to_save: [embed_tokens, lm_head]
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 3
optimizer: adamw_bnb_8bit
learning_rate: 2e-4
cosine_min_lr_ratio: 0.1
warmup_ratio: 0.1
evals_per_epoch: 2
train_on_inputs: false
flash_attention: true
neftune_noise_alpha: 5
made_up_key: false
tokens: [<a>, <b>, <c>, <d>]
";
    let Imported { report, check } = import(&project, "a", &recipe.replace("num_epochs: 3", "num_epochs: 6"));
    // 95 rows for 6 epochs, in batches of 6 that run across the epochs' ends. The warm-up is rounded down.
    assert_eq!(figures(&check), json!([95, 9, 16, 2 * 4 * ALL_WIDTHS + 2 * 388 * 64]));
    assert_eq!(keys(&report, "not_supported"), ["optimizer", "neftune_noise_alpha", "made_up_key"]);
    assert!(keys(&report, "not_needed").contains(&"flash_attention".into()));

    let written = project.read("a/train.yaml");
    for line in ["lr_scheduler_type: cosine", "dropout: 0\n", "# Not supported: neftune"] {
        assert!(written.contains(line), "{written}");
    }
    project.json("train a --stop-at 1");

    // With no warm-up given it is 3% of the steps, and one step becomes two.
    let check = import(&project, "b", &recipe.replace("warmup_ratio: 0.1\n", "")).check;
    assert_eq!(check["warmup_steps"], 2);
    project.fails("check recipes/recipe.yaml", 2, "is a recipe for Axolotl");
    project.fails("init b --from recipes/recipe.yaml", 2, "init overwrites nothing");
}

#[test]
fn axolotls_prompt_formats_and_pairs_are_read() {
    let project = project_with(
        "rows.jsonl",
        8,
        |text| json!({"q": text, "input": "", "a": "green", "question": "why", "chosen": "a", "rejected": "b"}),
    );
    let start = "base_model: model\nadapter: lora\nlora_r: 2\nlora_alpha: 2\nlearning_rate: 0.001";
    let recipe = |rest: &str| format!("{start}\ndatasets:\n- path: rows.jsonl\n{rest}");

    let custom = "  type: {field_instruction: q, field_output: a, format: 'Q {instruction} {input} A', \
                  no_input_format: 'Q {instruction} A'}";
    let check = import(&project, "custom", &recipe(custom)).check;
    assert_eq!(check["row"][0]["text"], "<s>Q noon 0 A");
    assert_eq!(figures(&check), json!([8, 0, 4, 2 * 2 * Q_AND_V_WIDTHS]));

    let check = import(&project, "pairs", &recipe("  type: chatml.intel\nrl: orpo\norpo_alpha: 0.3")).check;
    assert_eq!(check["objective"], "orpo");
    assert_eq!(check["train"]["pairs"], 8);
    assert!(project.read("pairs/train.yaml").contains("beta: 0.3"));
}

/// A project with three data sets, and the dataset_info.json that describes them to LLaMA-Factory.
pub fn llama_factory_project() -> Project {
    let project = project_with(
        "data/asks.jsonl",
        70,
        |text| json!({"ask": text, "more": "more", "input": "no", "system": "no", "say": "green"}),
    );
    let said = |from: &str, text: &str| json!({"from": from, "value": text});
    let turns = |text: &str| json!({"turns": [said("human", text)], "good": said("gpt", "a"), "bad": said("gpt", "b")});
    let pairs: Value = (0..9).map(|index| turns(&format!("q{index}"))).collect();
    project.write("data/pairs.json", pairs.to_string());
    let chats: Value = (0..30).map(|index| conversation(format!("q{index}"))).collect();
    project.write("data/chat.json", chats.to_string());

    let info = json!({
        "asks": {"file_name": "asks.jsonl", "columns": {"prompt": "ask", "query": "more", "response": "say"}},
        "chat": {
            "file_name": "chat.json", "formatting": "sharegpt",
            "columns": {"messages": "messages"}, "tags": {"role_tag": "role"},
        },
        "pairs": {
            "file_name": "pairs.json", "formatting": "sharegpt", "ranking": true,
            "columns": {"messages": "turns", "chosen": "good", "rejected": "bad"},
        },
    });
    project.write("data/dataset_info.json", info.to_string());
    project
}

#[test]
fn a_llama_factory_recipe_has_its_defaults_and_its_dataset_info() {
    let project = llama_factory_project();
    let recipe = "\
model_name_or_path: model
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 6
dataset: asks, chat
template: chatml
max_samples: 50
val_size: 0.1
per_device_train_batch_size: 5
gradient_accumulation_steps: 2
warmup_ratio: 0.1
plot_loss: true
";
    let Imported { report, check } = import(&project, "sft", recipe);
    // 72 of 80 rows are 8 steps for each of 3 epochs, and the warm-up is rounded up.
    assert_eq!(figures(&check), json!([24, 3, 14, 2 * 6 * ALL_WIDTHS]));
    assert_eq!(keys(&report, "not_supported"), [""; 0]);
    let prompt = check["row"][0]["text"].as_str().unwrap();
    assert!(prompt.starts_with("<|im_start|>user\nnoon"));
    assert!(prompt.contains("\nmore<|im_end|>"));
    let written = project.read("sft/train.yaml");
    for line in ["alpha: 12", "learning_rate: 0.00005", "max_seq_length: 2048"] {
        assert!(written.contains(line), "{written}");
    }

    let recipe = "model_name_or_path: model\nstage: dpo\npref_loss: simpo\ndataset: pairs\nlora_target: q_proj,v_proj";
    let check = import(&project, "dpo", recipe).check;
    assert_eq!(check["objective"], "simpo");
    assert_eq!(figures(&check), json!([6, 0, 4, 2 * 8 * Q_AND_V_WIDTHS]));

    project.write("bad.yaml", "model_name_or_path: model\ndataset: ask");
    assert!(project.fails("init bad --from bad.yaml", 2, "did you mean `asks`").contains("bad.yaml:2"));
    assert!(!project.path("bad").exists());
}

#[test]
fn trls_arguments_train_what_trl_would_for_the_kind_of_rows() {
    let project = project_with("chat/train.jsonl", 50, conversation);
    project.write("chat/test.jsonl", conversation("held".into()).to_string());
    project.write("text/train.jsonl", r#"{"prompt": "a ", "completion": "b"}"#);
    project.write("pairs/train.jsonl", r#"{"prompt": "a ", "chosen": "b", "rejected": "c"}"#);
    let recipe = |rest: &str| format!("model_name_or_path: model\nuse_peft: true\n{rest}");

    let Imported { report, check } = import(
        &project,
        "a",
        &recipe("dataset_name: chat\nwarmup_steps: 0.1\neval_strategy: epoch\nmax_steps: -1\npacking: true"),
    );
    assert_eq!(figures(&check), json!([21, 3, 4, 2 * 16 * Q_AND_V_WIDTHS]));
    assert_eq!(check["val"]["rows"], 1);
    assert_eq!(keys(&report, "not_supported"), ["packing"]);
    assert_eq!(check["train"]["trained_tokens"], check["train"]["tokens"].as_u64().unwrap() - 50);

    let check = import(&project, "b", &recipe("dataset_name: text\nlora_target_modules: all-linear")).check;
    assert_eq!(check["row"][0], json!({"text": "<s>a ", "trained": false}));
    assert_eq!(check["targets"], 14);

    project.write("both/train.jsonl", r#"{"instruction": "a", "output": "b", "text": "c"}"#);
    let check = import(&project, "whole", &recipe("dataset_name: both\nmax_length:")).check;
    assert_eq!(check["row"][1]["text"], "c<|im_end|>");
    assert!(project.read("whole/train.yaml").contains("max_seq_length: 1000000"));

    let check = import(&project, "c", &recipe("dataset_name: pairs")).check;
    assert_eq!(check["objective"], "dpo");
    assert!(project.read("c/train.yaml").contains("learning_rate: 1e-6"));
}

#[test]
fn a_key_that_is_partly_carried_over_is_in_one_list() {
    let project = project_with("chat/train.jsonl", 4, conversation);
    let recipe = "model_name_or_path: model\nuse_peft: true\ndataset_name: chat\nassistant_only_loss: true";
    let report = import(&project, "a", recipe).report;
    assert_eq!(keys(&report, "not_supported"), ["assistant_only_loss"]);
    assert!(report["not_supported"][0]["note"].as_str().unwrap().starts_with("train_on_inputs: false, but each reply"));
}

#[test]
fn another_tools_key_is_answered_with_ours() {
    let project = Project::new("sequence_len: 9\nlora: {rank: 2}\nflash_attention: true");
    let errors =
        project.fails("check --set lora_alpha=2", 2, "unknown key `sequence_len`; here that is `max_seq_length`");
    assert!(["`lora.r`", "`lora.alpha`", "leave it out, since"].iter().all(|hint| errors.contains(hint)), "{errors}");
    project.fails("init new --from train.yaml", 2, "is not a recipe for Axolotl, LLaMA-Factory or TRL");
}

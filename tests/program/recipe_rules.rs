//! Tests that an imported recipe follows its tool where no key says so: in the checkpoint that it ends with, the text
//! that it trains, and the modules that it reaches. The expected values follow from each tool's source.

use serde_json::{Value, json};

use crate::{
    recipes::{ALL_WIDTHS, Imported, Q_AND_V_WIDTHS, conversation, import, keys, llama_factory_project, project_with},
    support::*,
};

const AXOLOTL: &str = "base_model: model\nadapter: lora\nlora_r: 2\nlora_alpha: 4\nlearning_rate: 0.001";
const AXOLOTL_CHAT: &str = "datasets: [{path: chat/train.jsonl, type: chat_template}]";
const TRL: &str = "model_name_or_path: model\nuse_peft: true\nlora_r: 2\nlora_alpha: 4";

/// The train.yaml that an import has written.
fn written(project: &Project, folder: &str) -> Value {
    serde_yaml::from_str(&project.read(&format!("{folder}/train.yaml"))).unwrap()
}

/// The row that `check` shows, with its trained text in brackets, `^` for `<|im_start|>` and `$` for `<|im_end|>`.
fn marked_row(check: &Value) -> String {
    let mut marked = String::new();
    for span in check["row"].as_array().unwrap() {
        let text = span["text"].as_str().unwrap();
        marked += &if span["trained"] == true { format!("[{text}]") } else { text.into() };
    }
    marked.replace("<|im_start|>", "^").replace("<|im_end|>", "$")
}

/// A project whose one row has two turns and a column of system prompts, with a description of it for LLaMA-Factory.
fn project_of_two_turns() -> Project {
    let project = project_with("chat/train.jsonl", 1, |_| {
        let turns = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")];
        json!({"system": "own", "messages": turns.map(|(role, content)| json!({"role": role, "content": content}))})
    });
    let entry = json!({"file_name": "chat/train.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}});
    project.write("dataset_info.json", json!({"chat": entry}).to_string());
    project
}

#[test]
fn a_run_ends_with_the_best_checkpoint_only_where_the_tool_does() {
    let project = project_with("chat/train.jsonl", 8, conversation);
    project.write("chat/test.jsonl", conversation("held".into()).to_string());
    let axolotl = format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nval_set_size: 2\neval_steps: 2");
    let trl = format!("{TRL}\ndataset_name: chat\neval_strategy: steps\neval_steps: 2");

    for (index, (start, rest, keeps_best, is_listed)) in [
        (&axolotl, "save_steps: 2", false, false),
        (&axolotl, "save_steps: 2\nload_best_model_at_end: true", true, false),
        (&axolotl, "save_steps: 2\nearly_stopping_patience: 2", true, false),
        (&axolotl, "load_best_model_at_end: true", false, false),
        (&trl, "save_steps: 2", false, false),
        (&trl, "save_steps: 2\nload_best_model_at_end: yes", true, false),
        (&trl, "load_best_model_at_end: true", true, true),
    ]
    .into_iter()
    .enumerate()
    {
        let folder = format!("case-{index}");
        let report = import(&project, &folder, &format!("{start}\n{rest}")).report;
        assert_eq!(written(&project, &folder)["load_best_model_at_end"], keeps_best, "{index}");
        assert_eq!(keys(&report, "not_supported").contains(&"load_best_model_at_end".into()), is_listed, "{index}");
    }
}

#[test]
fn each_tool_renders_a_conversation_once_with_its_own_system_prompt() {
    let project = project_of_two_turns();
    let thinks_last = "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}(){% endif %}\
                       {{ m.content }}<|im_end|>;{% endfor %}{% if add_generation_prompt %}a:{% endif %}";
    project.write("own.jinja", thinks_last);
    let factory = "model_name_or_path: model\ndataset: chat";
    let think = "<think>\n\n</think>\n\n";

    for (index, (recipe, expected)) in [
        (format!("{TRL}\ndataset_name: chat\nchat_template_path: own.jinja"), "u[:a$;a:b$;u:c$;a:()d$;]".to_owned()),
        (
            format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nchat_template_jinja: own.jinja\ndefault_system_message: unused"),
            "s:own$;u:a$;a:[b$];u:c$;a:()[d$];".into(),
        ),
        (
            format!("{factory}\ntemplate: lfm2"),
            "^system\nYou are a helpful AI assistant.$\n^user\na$\n^assistant\n[b$\n]^user\nc$\n^assistant\n[d$\n]"
                .into(),
        ),
        (
            format!("{factory}\ntemplate: qwen3\ndefault_system: S"),
            format!("^system\nS$\n^user\na$\n^assistant\n[{think}b$\n]^user\nc$\n^assistant\n[{think}d$\n]"),
        ),
        (
            format!("{factory}\ntemplate: qwen3\nenable_thinking: off"),
            format!("^user\na$\n^assistant\n{think}[b$\n]^user\nc$\n^assistant\n{think}[d$\n]"),
        ),
        (
            format!("{factory}\ntemplate: ministral\ndefault_system: S"),
            "<s>[INST]S\n\na[/INST][b$][INST]c[/INST][d$]".into(),
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let Imported { report, check } = import(&project, &format!("case-{index}"), &recipe);
        assert_eq!(marked_row(&check), expected, "{recipe}");
        assert_eq!(check["train"]["sequences"], 1, "{recipe}");
        assert_eq!(keys(&report, "not_supported"), [""; 0], "{recipe}");
    }

    let import_unchecked = |folder: &str, rest: &str| {
        project.write("recipes/recipe.yaml", format!("{factory}\n{rest}"));
        project.json(&format!("init {folder} --from recipes/recipe.yaml"))
    };
    // This template is followed too. With no stop token in the rows, `check` shows the row and then refuses it.
    assert_eq!(keys(&import_unchecked("empty", "template: empty"), "not_supported"), [""; 0]);
    let checked = project.command("check empty --json").output().unwrap();
    assert_eq!(marked_row(&serde_json::from_slice(&checked.stdout).unwrap()), "a[b]c[d]");
    assert!(stderr(&checked).contains("writes no token after a reply"));

    for (folder, rest) in [("unlisted", "template: vicuna"), ("lacking", "template: llama3"), ("none", "seed: 1")] {
        assert_eq!(keys(&import_unchecked(folder, rest), "not_supported"), ["template"], "{rest}");
    }
    project.json("check unlisted");
    project.json("check none");
    project.fails("check lacking", 2, "`<|eot_id|>`, which is no stop token");
}

#[test]
fn axolotls_plain_prompts_have_their_system_prompts() {
    let project = project_with("rows.jsonl", 1, |_| json!({"instruction": "a", "output": "train", "role": "R"}));
    let row = |folder: &str, kind: &str| {
        let Imported { report, check } =
            import(&project, folder, &format!("{AXOLOTL}\ndatasets: [{{path: rows.jsonl, type: {kind}}}]"));
        assert_eq!(keys(&report, "not_supported"), [""; 0]);
        marked_row(&check)
    };

    let alpaca = row("alpaca", "alpaca");
    assert!(alpaca.starts_with("<s>Below is an instruction that describes a task. Write"), "{alpaca}");
    assert!(alpaca.ends_with("request.\n\n### Instruction:\na\n\n### Response:\n[train$]"), "{alpaca}");
    // The space stays with the prompt, since Axolotl tokenises the reply by itself.
    assert_eq!(row("fixed", "{system_prompt: S, system_format: '{system}: '}"), "<s>S: a [train$]");
    assert_eq!(row("column", "{system_prompt: S, field_system: role}"), "<s>Ra [train$]");
}

#[test]
fn llama_factory_shortens_long_prompts_and_compares_with_the_base() {
    let project = llama_factory_project();
    let recipe = "model_name_or_path: model\ndataset: asks\ntemplate: chatml\ncutoff_len: 1_6";
    let train = &import(&project, "short", recipe).check["train"];
    assert_eq!([&train["sequences"], &train["longest"]], [70, 16]);

    copy_tree(case("adapters/llama-lora"), project.path("sft"));
    let recipe = "model_name_or_path: model\nadapter_name_or_path: sft\nstage: dpo\ndataset: pairs\ntemplate: chatml";
    import(&project, "base", recipe);
    assert_eq!(written(&project, "base")["reference_model"], "base");
    import(&project, "initial", &format!("{recipe}\nref_model: model\nref_model_adapters: sft"));
    assert_eq!(written(&project, "initial")["reference_model"], "initial");
}

#[test]
fn targets_reach_what_they_do_in_each_tool_and_its_router_loss_is_listed() {
    let project = project_of_two_turns();
    for name in ["qwen3moe", "gemma4moe", "gptoss"] {
        copy_tree(family(name), project.path(name));
    }
    let trl = format!("{TRL}\ndataset_name: chat\nchat_template_path: own.jinja\nlora_target_modules: all-linear");
    project.write("own.jinja", "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}");
    let axolotl = format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nchat_template_jinja: own.jinja");
    let run = |folder: &str, model: &str, recipe: &str| {
        let report = import(&project, folder, &recipe.replace(": model\n", &format!(": {model}\n"))).report;
        (written(&project, folder)["lora"].clone(), keys(&report, "not_supported"))
    };

    let (lora, listed) = run("a", "qwen3moe", &trl);
    let mut parameters: Vec<String> = serde_json::from_value(lora["target_parameters"].clone()).unwrap();
    parameters.sort();
    assert_eq!(parameters, ["experts.down_proj", "experts.gate_up_proj", "gate.weight"]);
    assert_eq!(
        [&lora["rank_pattern"]["gate_up_proj"], &lora["alpha_pattern"]["gate_up_proj"]],
        [&json!(4), &json!(8.0)]
    );
    assert_eq!(listed, ["router_aux_loss_coef"]);
    project.json("train a --stop-at 1");

    let (lora, listed) = run("b", "qwen3moe", &format!("{axolotl}\nlora_target_modules: [down_proj]"));
    assert_eq!([&lora["target_modules"], &lora["target_parameters"]], [&json!([]), &json!(["experts.down_proj"])]);
    assert_eq!(listed, [""; 0]);

    let (lora, listed) = run("c", "gemma4moe", &trl);
    assert!(lora["target_modules"].as_array().unwrap().contains(&json!("router.proj")), "{lora}");
    assert_eq!(listed, [""; 0]);

    let (lora, listed) = run("d", "gptoss", &format!("{trl}\nrouter_aux_loss_coef: 0"));
    assert_eq!([&lora["target_modules"], &lora["target_parameters"]], [&json!("all-linear"), &Value::Null]);
    assert_eq!(listed, [""; 0]);

    let (_, listed) =
        run("e", "qwen3moe", "model_name_or_path: model\ndataset: chat\ntemplate: qwen3\nmoe_aux_loss_coef: 0.1");
    assert_eq!(listed, ["lora_target", "moe_aux_loss_coef"]);
}

#[test]
fn a_router_loss_is_listed_only_where_the_tool_adds_it() {
    let project = project_of_two_turns();
    for name in ["qwen3moe", "gptoss"] {
        copy_tree(family(name), project.path(name));
    }
    copy_tree(family("qwen3moe"), project.path("asking"));
    project.edit_json("asking/config.json", |config| config["output_router_logits"] = true.into());

    project.write("pairs/train.jsonl", r#"{"instruction": "a", "prompt": "a", "chosen": "b", "rejected": "c"}"#);
    let columns = json!({"chosen": "chosen", "rejected": "rejected"});
    let pairs = json!({"file_name": "pairs/train.jsonl", "ranking": true, "columns": columns});
    project.edit_json("dataset_info.json", |info| info["pairs"] = pairs.clone());

    let factory = "model_name_or_path: model\ntemplate: empty";
    let turned_on = "model_config: {output_router_logits: true}";
    let axolotl_dpo = "rl: dpo\ndatasets: [{path: pairs, type: passthrough.default}]";
    for (index, (model, recipe, weight)) in [
        ("gptoss", format!("{TRL}\ndataset_name: pairs\nbeta: 0.1\nrouter_aux_loss_coef: 0.5"), Some("0.5")),
        ("qwen3moe", format!("{TRL}\ndataset_name: pairs\noutput_dir: orpo"), None),
        ("asking", format!("{TRL}\ndataset_name: pairs\noutput_dir: orpo"), Some("0.001")),
        ("qwen3moe", format!("{AXOLOTL}\n{AXOLOTL_CHAT}\n{turned_on}"), Some("0.001")),
        ("model", format!("{AXOLOTL}\n{AXOLOTL_CHAT}\n{turned_on}"), None),
        ("asking", format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nmodel_config: {{output_router_logits: false}}"), None),
        ("qwen3moe", format!("{AXOLOTL}\n{axolotl_dpo}\nrouter_aux_loss_coef: 0"), Some("0.001")),
        ("gptoss", format!("{factory}\ndataset: chat\nmoe_aux_loss_coef: 0.1"), None),
        ("asking", format!("{factory}\ndataset: chat\nmoe_aux_loss_coef: 0"), Some("0.001")),
        ("asking", format!("{factory}\ndataset: pairs\nstage: dpo\nmoe_aux_loss_coef: 0.1"), None),
    ]
    .into_iter()
    .enumerate()
    {
        project.write("recipe.yaml", &recipe);
        let report = project.json(&format!("init case-{index} --from recipe.yaml --model {model}"));
        let listed = report["not_supported"].to_string();
        let listed_weight = listed.split_once("loss, times ").and_then(|(_, rest)| rest.split(',').next());
        assert_eq!(listed_weight, weight, "{model}: {recipe}");
    }
}

#[test]
fn a_stop_token_that_the_base_never_learned_stays_untrained_as_in_the_tools() {
    let project = project_with("chat/train.jsonl", 2, conversation);
    project.edit_rows("model", "model.embed_tokens.weight", |row, values| {
        if row < 3 {
            values.fill(0.0);
        }
    });

    let check = import(&project, "a", &format!("{AXOLOTL}\n{AXOLOTL_CHAT}")).check;
    assert_eq!(check["trained_parameters"], 2 * 2 * Q_AND_V_WIDTHS);
    assert!(check["warnings"].to_string().contains("`train_unlearned_tokens: true`"), "{check}");
}

#[test]
fn rows_that_are_mended_here_and_not_in_the_tool_are_listed() {
    let project = project_with("repeated/train.jsonl", 4, conversation);
    project.write("repeated/test.jsonl", json_lines(["noon 0", "new"].map(|text| conversation(text.into()))));

    let messages = json!([
        {"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0},
        {"role": "user", "content": "c"}, {"role": "assistant", "content": "d"},
    ]);
    project.write("marked/train.jsonl", json!({"messages": messages}).to_string());

    let mut stopped = conversation("a".into());
    stopped["messages"][1]["content"] = "b<|im_end|>".into();
    project.write("stopped/train.jsonl", stopped.to_string());
    project.write("begun/train.jsonl", r#"{"text": "<s>a"}"#);
    project.write("ended/train.jsonl", r#"{"text": "a<|im_end|>"}"#);

    let listed = |folder: &str, recipe: String| keys(&import(&project, folder, &recipe).report, "not_supported");
    assert_eq!(listed("a", format!("{TRL}\ndataset_name: repeated\neval_strategy: epoch")), ["the held-out rows"]);
    assert_eq!(listed("b", format!("{AXOLOTL}\n{}", AXOLOTL_CHAT.replace("chat/", "marked/"))), ["marked replies"]);
    assert_eq!(listed("c", format!("{TRL}\ndataset_name: stopped")), ["the end of a reply"]);
    assert_eq!(listed("d", format!("{TRL}\ndataset_name: begun")), ["the start of a text"]);
    assert_eq!(listed("e", format!("{TRL}\ndataset_name: ended")), [""; 0]);

    // TRL trains all of a conversation, and then a mark changes nothing here either.
    let Imported { report, check } = import(&project, "f", &format!("{TRL}\ndataset_name: marked"));
    assert_eq!(keys(&report, "not_supported"), [""; 0]);
    assert_eq!(check["train"]["trained_tokens"], check["train"]["tokens"].as_u64().unwrap() - 1);
}

#[test]
fn axolotls_keys_are_listed_only_if_they_ask_for_something_else() {
    let project = project_with("chat/train.jsonl", 25, conversation);
    let recipe = |bos: &str, user: &str, template: &str| {
        format!(
            "{AXOLOTL}\nwarmup_steps: 0.1\nspecial_tokens: {{bos_token: '{bos}'}}\nchat_template: chatml\ngptq: false\n\
             datasets: [{{path: chat, type: chat_template, roles: {{user: [{user}]}}, chat_template: {template}}}]"
        )
    };

    let Imported { report, check } = import(&project, "usual", &recipe("<s>", "human", "chatml"));
    assert_eq!(keys(&report, "not_supported"), [""; 0]);
    assert_eq!([&check["steps"], &check["warmup_steps"]], [25, 3]);

    let report = import(&project, "other", &recipe("<|im_start|>", "gpt", "tokenizer_default")).report;
    let expected = ["datasets.0.roles", "datasets.0.chat_template", "special_tokens.bos_token"];
    assert_eq!(keys(&report, "not_supported"), expected);
}

#[test]
fn names_that_match_nothing_are_passed_over_and_others_join_the_linear_layers() {
    let project = project_with("chat/train.jsonl", 2, conversation);
    let recipe = format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nlora_target_modules: [q_proj, v_proj, wqkv]");
    assert_eq!(import(&project, "a", &recipe).check["trained_parameters"], 2 * 2 * Q_AND_V_WIDTHS);

    let recipe = format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nlora_target_linear: on\nlora_target_modules: [embed_tokens]");
    assert_eq!(import(&project, "b", &recipe).check["trained_parameters"], 2 * 2 * ALL_WIDTHS + 2 * (387 + 64));
}

#[test]
fn recipes_for_other_kinds_of_training_are_refused() {
    let project = project_of_two_turns();
    project.write("pairs/train.jsonl", r#"{"prompt": "a ", "chosen": "b", "rejected": "c"}"#);
    project.write("votes/train.jsonl", r#"{"prompt": "a ", "completion": "b", "label": true}"#);
    project.write("prompts/train.jsonl", r#"{"prompt": "a "}"#);

    for (recipe, kind) in [
        (format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nreward_model: true"), "a reward model"),
        (format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nmodel_type: AutoModelForTokenClassification"), "a reward model"),
        (format!("{AXOLOTL}\ndatasets: [{{path: pairs, type: bradley_terry.chat_template}}]"), "a reward model"),
        (format!("{AXOLOTL}\n{AXOLOTL_CHAT}\nkd_trainer: true"), "distillation"),
        (format!("{TRL}\ndataset_name: pairs\nlora_task_type: SEQ_CLS"), "a reward model"),
        (format!("{TRL}\ndataset_name: pairs\noutput_dir: Qwen2-Reward"), "a reward model"),
        (format!("{TRL}\ndataset_name: votes"), "KTO"),
        (format!("{TRL}\ndataset_name: prompts"), "sampled replies"),
        (format!("{TRL}\ndataset_name: pairs\nbeta: 0.2\noutput_dir: cpo"), "CPO"),
        ("model_name_or_path: model\ndataset: chat\nstage: rm".into(), "only the stages"),
        ("model_name_or_path: model\neval_dataset: chat\nstage: sft\ndo_predict: true".into(), "trains nothing"),
    ] {
        project.write("recipe.yaml", recipe);
        project.fails("init refused --from recipe.yaml", 2, kind);
    }

    let report = import(&project, "guessed", &format!("{TRL}\ndataset_name: pairs")).report;
    assert_eq!(keys(&report, "not_supported"), ["the trainer"]);
}

#[test]
fn axolotls_subsets_slices_and_test_splits_become_sources() {
    let project = project_with("rows/train.jsonl", 40, |text| json!({"text": text}));
    project.write("rows/test.jsonl", r#"{"text": "held"}"#);
    let datasets = "datasets: [{path: rows, type: completion, split: 'train[:10%]'}]\n\
                    test_datasets: [{path: rows, type: completion}]";
    let check = import(&project, "sliced", &format!("{AXOLOTL}\n{datasets}")).check;
    assert_eq!([&check["train"]["rows"], &check["val"]["rows"]], [4, 1]);

    // The hub is off in tests, so only the sources are looked at.
    let datasets = "datasets: [{path: me/rows, type: completion, name: [fr, 2024]}]\n\
                    test_datasets: [{path: me/rows, type: completion, name: fr}]";
    project.write("recipe.yaml", format!("{AXOLOTL}\n{datasets}"));
    project.json("init subsets --from recipe.yaml");
    let sources = &written(&project, "subsets")["data_dir"];
    assert_eq!([&sources[0]["subset"], &sources[1]["subset"], &sources[0]["val_split"]], ["fr", "2024", "test"]);
}

//! Tests of each command from the command line: its results, and its messages and exit status on bad input.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn bad_input_is_reported_with_its_file_and_line_and_leaves_no_run() {
    let project = Project::new("");
    for (config, expected) in [
        ("lerning_rate: 1", "train.yaml:3: unknown key `lerning_rate`; did you mean `learning_rate`?"),
        (
            "lora:\n  target_modules: [v_proj, q_prj]",
            "train.yaml:4: no module matches `q_prj`; the choices are q_proj, k_proj",
        ),
        ("init_adapter: ./nowhere", "train.yaml:3: there is no folder nowhere"),
        ("chat_template: gone.jinja", "train.yaml:3: cannot read gone.jinja"),
        ("max_seq_length: 4", "train.yaml:3: data/train.jsonl: `max_seq_length` cuts all"),
        ("train_rows: 0", "leaves nothing to train"),
    ] {
        project.configure(config);
        project.fails("train", 2, expected);
    }

    project.configure("");
    project.fails("check data/train.jsonl", 2, "`loradeck init --data data/train.jsonl` writes one");
    project.fails("chek .", 2, "did you mean `check`?");
    project.fails("train --set lerning_rate=1", 2, "did you mean `learning_rate`?");
    project.fails("train --set lr=1", 2, "here that is `learning_rate`");
    project.fails("train --model ./missing", 2, "there is no folder missing");
    project.fails("train --model owner/model", 1, "is not in the cache, and HF_HUB_OFFLINE is set");
    project.fails("train --set data_dir=gone.csv", 2, "cannot read gone.csv");

    project.write("data/train.jsonl", project.read("data/train.jsonl") + "{\"prompt\": \"\u{1b}[2J\"\n");
    let printed = project.fails("train", 2, "data/train.jsonl:21: this is not JSON");
    assert!(printed.contains("21 | {\"prompt\": \"␛[2J\""));
    assert!(!project.path("runs").exists());
    assert_eq!(project.json("check --set bad_rows=skip")["train"]["skipped"], 1);
}

#[test]
fn a_skipped_row_keeps_its_place_among_the_losses() {
    let project = Project::new("bad_rows: skip");
    project.write("clean.jsonl", "{\"text\": \"one two\"}\n{\"text\": \"three four\"}");
    project.write("mixed.jsonl", format!("0\n{}\n2", project.read("clean.jsonl").replace('\n', "\n1\n{}\n")));
    let clean = &project.json("eval --data clean.jsonl")["row_losses"];
    assert_eq!(
        project.json("eval --data mixed.jsonl")["row_losses"],
        json!([null, clean[0], null, null, clean[1], null])
    );
}

/// A project with a copy of a fixture's model in the folder `m`.
fn project_with_model(model: &str) -> Project {
    let project = Project::empty();
    copy_tree(case(model), project.path("m"));
    project
}

#[test]
fn a_model_that_cannot_be_run_says_why() {
    for (key, value, expected) in [
        ("model_type", json!("mamba"), "the family `mamba` is not implemented; the choices are llama, qwen2"),
        (
            "rope_parameters",
            json!({"rope_type": "dynamic"}),
            "the RoPE scaling `dynamic` is not implemented; the choices are default, linear",
        ),
        ("quantization_config", json!({"bits": 4}), "`quantization_config`"),
        ("rope_scaling", json!({"rope_type": "linear", "factor": 2}), "`rope_parameters` and `rope_scaling` disagree"),
        ("hidden_act", json!("mish"), "the activation `mish` is not implemented"),
        ("num_key_value_heads", json!(3), "cannot share"),
        ("num_hidden_layers", json!(1_000_000_000), "the most is 4096"),
        ("num_hidden_layers", json!(3), "lack `model.layers.2."),
        ("num_hidden_layers", json!(1), "that its config does not call for"),
        ("intermediate_size", json!(97), "is [96, 64], and its config says [97, 64]"),
    ] {
        let project = project_with_model("models/llama");
        project.edit_json("m/config.json", |config| config[key] = value);
        project.fails("generate --model m --prompt a", 2, expected);
    }

    let project = project_with_model("models/llama3");
    project.write("m/config.json", project.read("m/config.json").replace("embeddings\": false", "embeddings\": true"));
    project.fails("generate --model m --prompt a", 2, "set `tie_word_embeddings` to false");

    let project = project_with_model("models/llama");
    project.write("m/model.safetensors", &fs::read(case("models/llama/model.safetensors")).unwrap()[..50_000]);
    project.fails("generate --model m --prompt a", 2, "model.safetensors is truncated");
}

#[test]
fn init_check_train_and_generate_follow_from_a_users_own_table() {
    let project = Project::empty();
    let rows: String = (0..30).map(|row| format!("um {row};Row {row}.\r\n")).collect();
    project.write("my rows.csv", format!("\u{feff}Notes;\r\n\r\nSpoken;Written\r\n{rows}"));
    json_of(project.command("init mine --model @models/llama --data").arg("my rows.csv"));
    project.fails("init mine --model @models/llama", 2, "overwrites nothing");

    let check = project.json("check mine");
    assert_eq!(check["train"]["rows"], 26);
    assert_eq!(check["val"]["rows"], 4);
    assert_eq!(check["targets"], 14);
    assert_eq!(check["steps"], 12);
    assert_eq!(check["learns_to_stop"], true);
    assert_eq!(check["overlap"], 0);
    let trained: Vec<_> = check["row"].as_array().unwrap().iter().filter(|span| span["trained"] == true).collect();
    assert_eq!(trained.len(), 1);
    assert!(trained[0]["text"].as_str().unwrap().ends_with(".<|im_end|>"));

    let before = project.json("eval mine")["loss"].as_f64();
    assert_eq!(project.json("train mine --set learning_rate=0.01")["status"], "finished");
    assert!(project.json("eval mine")["loss"].as_f64() < before);
    assert_eq!(project.json("eval mine --scale mine=0")["loss"].as_f64(), before);

    let printed = stderr(&project.command("generate mine --prompt um --max-new-tokens 2").output().unwrap());
    assert!(printed.contains("using the adapter of the newest run"));
    project.json("tune mine --rows 1 --save");
    project.json("train mine --set max_steps=1");
    project.fails("targets mine", 2, "is newer than mine/mix.yaml and is not in it");
    project.json("targets mine --mix mine/mix.yaml");

    project.write("desk.csv", "Ticket #,Notes,Our Reply,Customer Message\n1,late,Sorry.,Where is it\n");
    project.fails(
        "init desk --model @models/llama --data desk.csv",
        0,
        r#""prompt":"Customer Message","completion":"Our Reply""#,
    );

    project.write("route.csv", "Ticket Nr,Kunde sagt,route_to\n1,Drucker kaputt,hardware\n");
    project.fails(
        "init route --model @models/llama --data route.csv",
        0,
        r#""prompt":"Kunde sagt","completion":"route_to""#,
    );
    project.fails("check route --set columns.completion=route_too", 2, "no such column; did you mean `route_to`?");
}

#[test]
fn init_starts_a_preference_experiment_from_an_earlier_run() {
    let project = Project::empty();
    let pair = |row| json!({"prompt": format!("um {row}"), "chosen": format!("Row {row}."), "rejected": "um"});
    project.write("pairs.jsonl", (0..8).map(|row| format!("{}\n", pair(row))).collect::<String>());
    project.json("init first --model @models/llama --data @data/pairs");
    project.fails("init next --data pairs.jsonl --start-from first", 2, "no run with an adapter in first");
    let settings =
        "--set max_steps=2 --set save_steps=1 --set lora.r=2 --set system_prompt=/tidy --set chat_template=chatml";
    project.json(&format!("train first --run-dir first/runs/a --set learning_rate=0.01 {settings}"));

    project.fails("init next --data pairs.jsonl --start-from first/runs/a/checkpoint-9", 2, "there is no first/");
    for (name, start, adapter) in [("next", "first", "a"), ("early", "first/runs/a/checkpoint-1", "a/checkpoint-1")] {
        project.json(&format!("init {name} --data pairs.jsonl --start-from {start}"));
        let config = project.read(&format!("{name}/train.yaml"));
        let init_adapter = format!("init_adapter: \"../first/runs/{adapter}\"");
        for expected in [&init_adapter, "system_prompt: \"/tidy\"", "objective: dpo"] {
            assert!(config.lines().any(|line| line == expected), "{expected} is not in {config}");
        }
        assert!(config.contains("chat_template: \"chatml\"") && !config.contains("lora:"), "{config}");
    }

    assert_eq!(project.json("train next --set max_steps=1")["status"], "finished");
    project.fails("targets next --adapter next --adapter first", 0, "`next` already includes `first`");
    assert_eq!(project.json("targets next")["adapters"][0]["targets"][0]["rank"], 2);
}

#[test]
fn a_config_with_every_key_trains_from_above_its_configs_folder() {
    let project = Project::empty();
    project.write("seed.txt", fs::read(format!("{ROOT}/configs/cleanup/seed.txt")).unwrap());
    project
        .write("configs/data.yaml", "seed_path: seed.txt\nsplits: {train: 0.8, val: 0.1, test: 0.1}\nrandom_seed: 1\n");
    project.write(
        "configs/inject.yaml",
        "sampling: {ops_per_example_min: 1, ops_per_example_max: 2}\nops: {filler: 1, typo: {weight: 2}}\n",
    );
    let keys = "language: en, data_dir: data/out, max_seq_length: 200, train_rows: 12, val_rows: 2, lora: {r: 2, \
        alpha: 4, dropout: 0.1, bias: none, target_modules: [q_proj], use_rslora: false, use_dora: false}, \
        learning_rate: 2e-4, weight_decay: 0.01, warmup_ratio: 0.1, max_grad_norm: 1, adam_beta1: 0.9, \
        adam_beta2: 0.99, adam_epsilon: 1e-8, num_epochs: 2, lr_scheduler_type: cosine, train_batch_size: 2, \
        eval_batch_size: 2, gradient_accumulation_steps: 2, seed: 3, bf16: true, fp16: false, tf32: true, \
        metric_for_best_model: eval_chrf, greater_is_better: true, save_total_limit: 1, logging_steps: 4, \
        eval_steps: 3, save_steps: 2, dataloader_num_workers: 0";
    project.write("configs/train.yaml", format!("{{base_model: {}, {keys}}}", json!(case("models/llama"))));

    let printed = stderr(&project.command("train --run-dir run").output().unwrap());
    assert_eq!(printed.matches("fp16 and tf32 have no effect on a CPU").count(), 1, "{printed}");
    let steps = |key| project.rows("run", key).iter().map(|row| row["step"].clone()).collect::<Value>();
    assert_eq!(steps("loss"), json!([4, 6]));
    assert_eq!(steps("eval_chrf"), json!([0, 3, 6]));
    assert_eq!(project.names("data/out"), [".prepared.json", "test.jsonl", "train.jsonl", "val.jsonl"]);
    assert!(project.read("run/adapter/README.md").contains("language:\n- en"));
}

/// Trains with `settings`, which are `key=value` pairs separated by spaces, and returns the adapter's bytes.
fn trained_adapter(project: &Project, run: &str, settings: &str) -> Vec<u8> {
    let flags: String = settings.split(' ').map(|setting| format!("--set {setting} ")).collect();
    project.json(&format!("train --run-dir {run} {flags}"));
    project.adapter_bytes(&format!("{run}/adapter"))
}

#[test]
fn each_key_changes_what_is_trained_and_no_other_does() {
    let project = Project::new("max_steps: 3\nwarmup_ratio: 0\nlearning_rate: 0.01\nval_rows: 2");
    project.write("plain.jinja", "{% for m in messages %}{{ lead }}{{ m.content }}<|im_end|>{% endfor %}");
    let mut seen = vec![trained_adapter(&project, "base", "seed=42")];

    let without_effect = [
        "gradient_checkpointing=true",
        "dataloader_num_workers=2",
        "eval_batch_size=1",
        "eval_steps=3",
        "logging_steps=2",
    ];
    for (number, same) in without_effect.iter().enumerate() {
        assert!(trained_adapter(&project, &format!("same{number}"), same) == seen[0], "{same}");
    }

    let changes = "max_seq_length=40 long_rows=cut,train_rows=9,system_prompt=Tidy,chat_template=none val_rows=0,\
        chat_template=plain.jinja,chat_template=plain.jinja template_args.lead=x,lora.r=3,lora.alpha=5,\
        lora.dropout=0.5,lora.target_modules=.*q_proj,lora.use_rslora=true,lora.use_dora=true,learning_rate=0.02,\
        weight_decay=0.5,warmup_ratio=0.5,max_grad_norm=0.01,adam_beta1=0.5,adam_beta2=0.5,adam_epsilon=0.01,\
        max_steps=4,max_steps=null num_epochs=0.5,lr_scheduler_type=constant,train_batch_size=3,\
        gradient_accumulation_steps=2,seed=1,shuffle=false,quantize=q8,quantize=q4,\
        columns.prompt=completion columns.completion=prompt val_rows=0,eval_steps=1 greater_is_better=true";
    for (number, change) in changes.split(',').enumerate() {
        let adapter = trained_adapter(&project, &format!("other{number}"), change);
        assert!(!seen.contains(&adapter), "{change}");
        seen.push(adapter);
    }
}

#[test]
fn a_job_that_cannot_fit_is_refused() {
    let project = Project::new("");
    project.write(
        "graph.yaml",
        "- through: {embedding: {count: 4000000, width: 4000000}}\n- through: {linear: {input: 4000000, output: 400}}",
    );
    project.fails("train", 2, "are free on cpu\nIt would not fit");
}

#[test]
fn the_graph_and_the_registry_print_without_weights() {
    let project = project_with_model("models/llama");
    fs::remove_file(project.path("m/model.safetensors")).unwrap();
    assert_eq!(project.json("graph --model m")["children"][1]["path"], "model.layers.0");
    assert!(project.command("graph --model m --format dot").output().unwrap().stdout.starts_with(b"digraph {"));

    let adapters = "--adapter @adapters/llama-dora --adapter @adapters/llama-loha \
        --adapter g=@adapters/llama.gguf --adapter @adapters/llama-ia3 --adapter @adapters/llama-mlx";
    let registry = project.json(&format!("targets --model m {adapters} --scale g=2 --scale g:*.q_proj=-1"));
    let listed = registry["adapters"].as_array().unwrap();
    let first = |key: &str| listed.iter().map(|adapter| adapter["targets"][0][key].clone()).collect::<Value>();
    assert_eq!(
        first("kind"),
        json!(["set_scale_factor", "scaling_dict", "set_scale_unknown", "scale_layer", "scaling_scalar"])
    );
    assert_eq!(first("anchor"), json!([1.0, 2.5, 1.5, 1.0, 1.5]));
    assert_eq!(first("scale"), json!([1.5, 2.5, -3.0, 1.0, 1.5]));
    assert_eq!(registry["total"], 46);
    assert_eq!(listed[2]["report"]["modified_by_kind"], json!({"set_scale_unknown": 14}));
}

#[test]
fn tuning_does_as_well_as_a_grid_and_its_scales_can_be_given_back() {
    let project = Project::empty();
    let mix = "--model @models/llama --adapter a=@adapters/llama-lora --adapter b=@adapters/llama-rslora \
        --data @data/pairs/train.jsonl";
    let tuned = project.json(&format!("tune {mix}"));
    let loss = |scales: String| project.json(&format!("eval {mix} {scales}"))["loss"].as_f64().unwrap();

    let grid = [0.0, 0.25, 0.5, 0.75, 1.0];
    let mut best = f64::INFINITY;
    for a in grid {
        for b in grid {
            best = best.min(loss(format!("--scale a={a} --scale b={b}")));
        }
    }
    assert!(tuned["loss"].as_f64().unwrap() <= best, "{tuned} against {best}");

    let scales = tuned["scales"].as_array().unwrap();
    let flags: String = scales.iter().map(|scale| format!("--scale {} ", scale.as_str().unwrap())).collect();
    assert_eq!(tuned["loss"], loss(flags));
    assert_eq!(tuned["held_out"]["rows"], 4);
}

#[test]
fn an_export_replaces_only_an_export_and_a_failed_one_leaves_nothing() {
    let project = Project::empty();
    copy_tree(case("adapters/llama-lora"), project.path("input"));
    let export = |rest: &str| format!("export --model @models/llama --adapter a=input {rest}");
    project.fails(&export("--adapter @adapters/llama-dora --format peft --out new/x"), 2, "use `--format merged`");
    project.fails(&export("--scale a=1e9 --dtype f16 --format merged --out new/x"), 1, "not finite");
    project.fails(&export("--scale a=1e9 --dtype f16 --format peft --out new/x"), 2, "too large to store");
    project.fails(&export("--format peft --out input --force"), 2, "is an input");
    assert_eq!(project.names(""), ["input"]);

    for rest in ["--format peft --out new/lora", "--format gguf-adapter --out new/a.gguf"] {
        assert!(project.json(&export(rest))["max_logit_difference"].as_f64() < Some(1e-4));
        project.fails(&export(rest), 2, "`--force` replaces it");
        project.json(&export(&format!("{rest} --force")));
    }

    project.fails(&export("--format merged --out new --force"), 2, "is not an earlier export");
    project.write("new/lora/notes.txt", "mine");
    project.fails(&export("--format peft --out new/lora --force"), 2, "notes.txt is not part of the earlier export");
    assert_eq!(project.names("new"), ["a.gguf", "lora"]);
}

/// Merges the tiny LoRA into `out`, asserts that the config there names `dtype`, and returns what the export printed.
#[track_caller]
fn merge_expecting(project: &Project, out: &str, flags: &str, dtype: &str) -> Value {
    let export = "export --model @models/llama --adapter a=@adapters/llama-lora --format merged";
    let printed = project.json(&format!("{export} --out {out} {flags}"));
    let config: Value = serde_json::from_str(&project.read(&format!("{out}/config.json"))).unwrap();
    assert_eq!(config["dtype"], dtype, "{printed}");
    printed
}

#[test]
fn a_mix_that_rounding_would_lose_is_merged_in_f32_unless_another_type_is_asked_for() {
    let project = Project::empty();
    for (out, scale) in [("strong", "--scale a=1"), ("none", "--scale a=0")] {
        let printed = merge_expecting(&project, out, scale, "bfloat16");
        assert!(printed["warning"].is_null(), "{printed}");
    }

    let printed = merge_expecting(&project, "slight", "--scale a=0.001", "float32");
    assert!(printed["max_logit_difference"].as_f64() < Some(1e-4), "{printed}");

    let printed = merge_expecting(&project, "asked", "--scale a=0.001 --dtype bf16", "bfloat16");
    assert!(printed["warning"].as_str().unwrap().starts_with("Rounding to bf16 has lost"), "{printed}");
}

#[test]
fn an_adapter_on_a_tied_head_merges_without_changing_the_embedding() {
    let project = Project::new("max_steps: 3\nlearning_rate: 0.05\nlora: {target_modules: [lm_head]}");
    project.json("train");
    assert!(project.json("export --format merged --dtype f32 --out out")["max_logit_difference"].as_f64() < Some(1e-3));
    assert!(project.read("out/config.json").contains("\"tie_word_embeddings\": false"));
    project.fails("export --format gguf-adapter --out a.gguf", 2, "tied");
}

#[test]
fn a_model_trained_from_scratch_learns_and_then_takes_an_adapter() {
    let project = Project::empty();
    project.json(&format!(
        "train {ROOT}/configs/bytes --run-dir first --set max_steps=25 --set train_batch_size=4 --set val_rows=4"
    ));
    let losses = project.rows("first", "loss");
    assert!(losses[24]["loss"].as_f64().unwrap() < 0.7 * losses[0]["loss"].as_f64().unwrap());

    project.json(&format!("train {ROOT}/configs/bytes-lora --model first/model --run-dir second --set max_steps=10"));
    let eval = format!("eval --model first/model --adapter a=second --data {ROOT}/configs/bytes-lora/shouts.txt");
    let loss = |scale| project.json(&format!("{eval} --scale a={scale}"))["loss"].as_f64();
    assert!(loss(1) < loss(0));
}

/// Writes a graph.yaml that has the tiny Llama's own steps, with `middle` after its layers, from line 3 on.
pub fn write_graph(project: &Project, middle: &str) {
    let start = "- through: {base: model.embed_tokens}\n- through: {layers: {from: 0, to: 1}}";
    let end = "- through: {base: model.norm}\n- through: {base: lm_head}";
    project.write("graph.yaml", format!("{start}\n{middle}\n{end}\n"));
}

#[test]
fn an_edited_graph_trains_and_exports_and_invalid_graphs_are_refused() {
    let project = Project::new("max_steps: 3\nlearning_rate: 0.01");
    write_graph(&project, "");
    assert_eq!(project.json("eval")["loss"], project.json("eval --model @models/llama --data data/val.jsonl")["loss"]);

    for (middle, expected) in [
        (
            "- through: {linear: {input: 65, output: 64}}",
            "graph.yaml:3: `new.2.linear` takes a width of 65, but gets 64",
        ),
        (
            "- also:\n    - through: relu\n    - through: {base: model.nrom}",
            "graph.yaml:5: the base model has no module `model.nrom`",
        ),
        (
            "- through: state_add\n- using: [later]\n- tag: later",
            "graph.yaml:3: a language model cannot train with this step: `later` is a forward",
        ),
        ("- loop: {body: relu, until_cond: {threshold_halt: 1}, max: 3}", "`ThresholdHalt` reads the whole batch"),
        (
            "- tag: a\n- also: {linear: {name: x, input: 64, output: 64}}\n\
             - also: {linear: {name: x, input: 64, output: 64}}",
            "graph.yaml:5: two modules have",
        ),
        ("- through: state_add\n- using: [nothing]", "graph.yaml:4: nothing is tagged"),
        ("- relu", "`- through: relu`"),
        ("- loop: {body: relu, for_n: 10001}", "the most is 10000"),
        ("- fork: {linear: {name: aside, input: 64, output: 2}}", "no gradient can reach `aside.weight`"),
    ] {
        write_graph(&project, middle);
        project.fails("train", 2, expected);
    }

    let middle = "- loop: {body: {layers: {from: 1, to: 1}}, for_n: 2}\n- also: {mlp: {width: 64, inner: 8}}";
    write_graph(&project, middle);
    let best = project.json("train")["best"]["value"].clone();
    assert_eq!(project.json("eval")["loss"], best);

    let hash = project.json("graph")["structural_hash"].clone();
    project.write("graph.yaml", format!("- label: mine\n{}", project.read("graph.yaml")));
    assert_eq!(project.json("graph")["structural_hash"], hash);
    assert_eq!(project.json("eval")["loss"], best);
    assert!(!project.fails("eval", 0, "").contains("another graph"));

    let trained = project.read("graph.yaml");
    project.write("graph.yaml", trained.replace("for_n: 2", "for_n: 3"));
    project.fails("eval", 0, "was trained on another graph");

    project.write("graph.yaml", trained);
    project.fails("export --format peft --out out", 2, "edited graph");
    project.json("export --format merged --dtype f32 --out out");
    let exported = project.json("eval --model out --data data/val.jsonl");
    assert_close(&exported["loss"], &best, 1e-5, "the exported model's loss");
}

const NEEDS_QUOTING: &str = "it's \"$HOME\" `id`; a b";

struct SweepOutput {
    status: Option<i32>,
    result: Value,
    stderr: String,
}

/// Runs a sweep of four points, two of which fail.
fn sweep(project: &Project, flags: &str) -> SweepOutput {
    let mut command = project.command("sweep --json --grid lora.target_modules=[q_proj,v_proj],[nothing]");
    command.args(["--grid", &format!("system_prompt={NEEDS_QUOTING},plain")]).args(flags.split_whitespace());
    let output = command.output().unwrap();
    SweepOutput {
        status: output.status.code(),
        result: serde_json::from_slice(&output.stdout).unwrap(),
        stderr: stderr(&output),
    }
}

#[test]
fn a_sweep_goes_on_past_failures_skips_what_is_done_and_passes_values_as_text() {
    let project = Project::new("max_steps: 2\nval_rows: 2");

    // The job array's script trains the first point, as Slurm would run it.
    project.write("array.sh", sweep(&project, "--slurm --dry-run").result["script"].as_str().unwrap());
    let task = Command::new("sh").arg(project.path("array.sh")).env("SLURM_ARRAY_TASK_ID", "0").output().unwrap();
    assert!(task.status.success());

    let SweepOutput { status, result, stderr: printed } = sweep(&project, "");
    assert_eq!(status, Some(1), "{printed}");
    assert!(printed.contains("4 runs") && printed.contains("1 finished already"), "{printed}");
    let runs = result["runs"].as_array().unwrap();
    assert_eq!(runs.len(), 2);
    assert!(runs[0]["best"]["value"].as_f64() < runs[1]["best"]["value"].as_f64());
    assert!(runs.iter().any(|run| run["settings"]["system_prompt"] == NEEDS_QUOTING));
    assert!(result["failed"][1]["error"].as_str().unwrap().contains("no module matches `nothing`"));
    assert_eq!(project.json("runs")["runs"].as_array().unwrap().len(), 2);

    project.write("data/train.jsonl", project.read("data/train.jsonl").replacen('.', "!", 1));
    assert!(sweep(&project, "--dry-run").stderr.contains("0 finished already"));
    let on_missing_gpu = sweep(&project, "--devices 3").result;
    assert_eq!(on_missing_gpu["failed"].as_array().unwrap().len(), 4, "a point took the CPU for GPU 3");
    project.fails("sweep --grid lora.alpha=8,8.0", 2, "repeats a key or a value");
}

#[test]
fn doctor_passes_on_the_cpu() {
    assert_eq!(Project::empty().json("doctor")["ok"], true);
}

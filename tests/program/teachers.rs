//! Tests of distillation, sliders from words and `keep`. `reference` compares their losses with TRL's.

use serde_json::{Value, json};

use crate::support::*;

pub const SLIDER: &str = "objective: slider\nslider: {more: A garden., less: A train.}\nmax_completion_length: 6";
pub const KEEP: &str = "keep: 2\ntrain_batch_size: 3";
const TEACHER_PROMPT: &str = "objective: distill\nteacher: {system_prompt: A garden.}\nmax_completion_length: 6";

fn fixture(path: &str) -> String {
    format!("{ROOT}/tests/reference/teachers/{path}")
}

/// A project of six steps. Unless it is for `sft`, every second row has only a prompt.
pub fn project(config: &str) -> Project {
    let project = Project::new(&format!("{config}\nmax_steps: 6\nlearning_rate: 0.01\nval_rows: 4\neval_steps: 3"));
    if config.contains("objective") {
        let mut rows = parse_lines(&project.read("data/train.jsonl"));
        for row in rows.iter_mut().step_by(2) {
            *row = json!({"prompt": row["prompt"]});
        }
        project.write("data/val.jsonl", json_lines(rows.split_off(16)));
        project.write("data/train.jsonl", json_lines(rows));
    }
    project
}

fn figures(project: &Project, run: &str, key: &str) -> Vec<f64> {
    project.rows(run, key).iter().map(|row| row[key].as_f64().unwrap()).collect()
}

#[test]
fn each_resumes_exactly_without_its_files() {
    let on_policy = format!("{SLIDER}\non_policy: true\nbeta: 0.5");
    let own_prompts = format!("{KEEP}\nkeep_prompts: data/general.txt");
    for config in [SLIDER, TEACHER_PROMPT, &on_policy, KEEP, &own_prompts] {
        let project = project(config);
        project.write("data/general.txt", "A river?\nA meeting?\n");
        project.json("train --run-dir whole");
        project.json("train --run-dir broken --stop-at 3");
        std::fs::remove_dir_all(project.path("data")).unwrap();

        project.json("resume broken");
        assert_eq!(project.read("whole/metrics.jsonl"), project.read("broken/metrics.jsonl"), "{config}");
        assert!(figures(&project, "whole", "grad_norm").iter().all(|norm| *norm > 0.0), "{config}");
    }
}

#[test]
fn a_row_with_only_a_prompt_is_taught_on_its_teachers_greedy_reply() {
    let project = Project::new(&format!("{TEACHER_PROMPT}\nval_rows: 0\nmax_steps: 1"));
    let reply = project.json("generate . --set system_prompt=A_garden. --prompt river --max-new-tokens 6");
    project.write("data/train.jsonl", json_lines([json!({"prompt": "river"})]));
    project.json("train --set teacher.system_prompt=A_garden. --run-dir written");

    // The first reply that is trained has as many tokens as the teacher has written.
    let written_tokens = reply["token_ids"].as_array().unwrap().len();
    assert_eq!(project.rows("written", "loss")[0]["tokens"], written_tokens);
    assert!(figures(&project, "written", "loss")[0] > 0.0);
}

#[test]
fn every_form_of_a_prompt_is_taught_alike() {
    let user = json!({"role": "user", "content": "A river?"});
    let forms = [
        json!({"prompt": "A river?"}),
        json!({"prompt": "A river?", "completion": null}),
        json!({"instruction": "A river?", "input": "", "output": ""}),
        json!({"text": "A river?"}),
        json!({"messages": [user]}),
    ];

    let mut losses = Vec::new();
    for row in forms {
        let project = Project::new(&format!("{SLIDER}\nval_rows: 0\nmax_steps: 1"));
        project.write("data/train.jsonl", json_lines([row]));
        project.json("train --run-dir run");
        losses.push(project.rows("run", "loss"));
    }
    assert!(losses.iter().all(|of_form| *of_form == losses[0]), "{losses:?}");
}

#[test]
fn a_sliders_sentence_follows_the_system_prompt_of_the_experiment_or_of_the_row() {
    let first_loss = |config: &str, row: Value| {
        let project = Project::new(&format!("{config}\nval_rows: 0\nmax_steps: 1"));
        project.write("data/train.jsonl", json_lines([row]));
        project.json("train --run-dir run");
        figures(&project, "run", "loss")[0]
    };
    let row = json!({"prompt": "A river?", "completion": "A meeting."});
    let with_system = json!({"system": "A check.", "prompt": "A river?", "completion": "A meeting."});
    let slider = "objective: slider\nslider: {more: A garden.}";
    let spelled_out = "objective: distill\nteacher: {system_prompt: \"A check.\\n\\nA garden.\"}";

    let expected = first_loss(&format!("{spelled_out}\nsystem_prompt: A check."), row.clone());
    assert!(expected > 0.0);
    assert_eq!(first_loss(&format!("{slider}\nsystem_prompt: A check."), row), expected);
    assert_eq!(first_loss(slider, with_system.clone()), expected);
    assert_eq!(first_loss(spelled_out, with_system), expected);
}

/// ChatML, with these Jinja statements in place of a system message.
fn template_with_for_system(statements: &str) -> String {
    let turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>";
    let opening = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    let parts = [
        "{% for m in messages %}{% if m.role == 'system' %}",
        statements,
        "{% else %}",
        turn,
        "{% endif %}{% endfor %}",
        opening,
    ];
    parts.concat()
}

#[test]
fn a_template_with_no_system_role_gets_the_sentence_before_the_first_message() {
    let pair = json!({"prompt": "A river?", "completion": "A meeting."});
    let chat =
        json!({"messages": [{"role": "user", "content": "A river?"}, {"role": "assistant", "content": "A meeting."}]});
    let first_loss = |for_system: &str, row: &Value| {
        let project = Project::new(&format!("{SLIDER}\nchat_template: own.jinja\nval_rows: 0\nmax_steps: 1"));
        project.write("own.jinja", template_with_for_system(for_system));
        project.write("data/train.jsonl", json_lines([row.clone()]));
        project.json("train --run-dir run");
        figures(&project, "run", "loss")[0]
    };

    let ignored = first_loss("", &pair);
    assert!(ignored > 0.0);
    assert_eq!(first_loss("", &chat), ignored);
    assert_eq!(first_loss("{{ raise_exception('No.') }}", &pair), ignored);
}

#[test]
fn a_row_must_fit_the_context_after_the_teachers_prompt_too() {
    // GPT-2 cannot read past its 512 positions.
    let project = Project::new(&format!("{SLIDER}\nchat_template: chatml\nval_rows: 0\nmax_steps: 1"));
    project.write("data/train.jsonl", json_lines([json!({"prompt": "A river?", "completion": "river ".repeat(600)})]));
    project.json("train --model @models/gpt2 --set long_rows=cut --run-dir run");
    assert!(figures(&project, "run", "loss")[0] > 0.0);

    copy_tree(case("models/llama"), project.path("teacher"));
    project.edit_json("teacher/config.json", |config| config["max_position_embeddings"] = json!(64));
    project.configure("objective: distill\nteacher: {model: ./teacher}\nlong_rows: cut\nval_rows: 0");
    project.fails("check", 2, "the teacher's context is 64");
    project.json("check --set max_seq_length=64");
}

#[test]
fn a_prompt_that_is_too_long_for_its_reply_to_be_written_is_left_out() {
    let project = Project::new(&format!("{SLIDER}\nlong_rows: shorten\nmax_seq_length: 60\nval_rows: 0"));
    let rows = [json!({"prompt": "river ".repeat(100)}), json!({"prompt": "A river?"})];
    project.write("data/train.jsonl", json_lines(rows));

    let report = String::from_utf8(project.command("check").output().unwrap().stdout).unwrap();
    assert!(report.contains("1 dropped"), "{report}");
    assert!(report.contains("Line 2") && report.contains("⟦(a reply that a model will write)⟧"), "{report}");
}

#[test]
fn the_memory_estimate_counts_a_teachers_long_system_prompt() {
    let activations = |words: usize| {
        let teacher = json!({"system_prompt": "river ".repeat(words)});
        let project = Project::new(&format!("objective: distill\nteacher: {teacher}\nval_rows: 0"));
        project.write("data/train.jsonl", json_lines([json!({"prompt": "A", "completion": "A"})]));
        project.json("check")["memory"]["activations"].as_u64().unwrap()
    };
    assert!(activations(200) > activations(1));
}

#[test]
fn a_slider_needs_no_data_and_its_defaults_give_way_to_the_users() {
    let project = Project::empty();
    let model = Value::from(case("models/llama"));
    project.write("train.yaml", format!("base_model: {model}\n{SLIDER}\n"));
    project.json("train --set train_rows=4 --set val_rows=2 --run-dir run");

    let settings = &project.record("run")["settings"];
    assert_eq!(settings["data_dir"], Value::Null);
    assert_eq!(settings["learning_rate"], 1e-3);
    assert_eq!(settings["max_completion_length"], 6);
    assert_eq!(settings["train_rows"], 4);
    assert_eq!(figures(&project, "run", "eval_loss").len(), 2);
}

#[test]
fn keep_lowers_the_drift_by_its_weight() {
    // A random model learns nothing of one prompt from another, so the same few come again.
    let project = project(&format!("{KEEP}\nkeep_prompts: general.txt"));
    project.write("general.txt", "A river?\nA garden?\n");
    project.json("train --set max_steps=24 --set keep=1e-9 --run-dir watched");
    project.json("train --set max_steps=24 --set keep=10 --run-dir kept");

    let watched = figures(&project, "watched", "drift");
    let kept = figures(&project, "kept", "drift");
    assert!(kept.last().unwrap() * 2.0 < *watched.last().unwrap(), "{kept:?} {watched:?}");

    // The logged loss is the objective's own, which a weight of almost nothing leaves as it is.
    project.json("train --set max_steps=24 --set keep=0 --set keep_prompts=null --run-dir free");
    assert!(project.rows("free", "drift").is_empty());
    for (watched, free) in project.rows("watched", "loss").iter().zip(project.rows("free", "loss")) {
        assert_close(&watched["loss"], &free["loss"], 1e-3, "loss");
    }
}

#[test]
fn a_teacher_may_be_an_experiment_and_the_run_keeps_the_one_that_it_began_with() {
    let project = project("objective: distill\ndata_dir: [{path: data, teacher: {adapters: {a: {path: ./a}}}}]");
    project.write("train.yaml", project.read("train.yaml").replacen("data_dir: data\n", "", 1));
    let model = Value::from(case("models/llama"));
    let rows = Value::from(case("data/pairs/train.jsonl"));
    project.write("a/train.yaml", format!("base_model: {model}\ndata_dir: {rows}\nmax_steps: 2\nlearning_rate: 0.1"));
    project.fails("check", 2, "there is no run with an adapter");

    project.json("train a");
    project.json("train --run-dir whole");
    project.json("train --run-dir broken --stop-at 3");
    project.json("train a --set seed=7");
    project.json("resume broken");
    assert_eq!(project.read("whole/metrics.jsonl"), project.read("broken/metrics.jsonl"));
}

#[test]
fn keep_goes_with_every_objective() {
    let with_pairs = [crate::objectives::dpo(), crate::objectives::GRPO.into()];
    let projects = with_pairs.iter().map(|config| crate::objectives::project(config)).chain([project(SLIDER)]);
    for project in projects {
        project.json("train --set keep=1 --set max_steps=4 --run-dir run");
        assert!(figures(&project, "run", "drift").pop() > Some(0.0));
    }
}

#[test]
fn eval_gives_the_divergence_that_the_run_has_logged() {
    let project = project(&format!("objective: distill\nteacher: {{model: {}}}", fixture("models/qwen3")));
    let flags = format!("--model {} --set max_completion_length=6", fixture("models/llama"));
    project.json(&format!("train {flags} --set load_best_model_at_end=false --run-dir run"));

    let logged = project.rows("run", "eval_loss").pop().unwrap();
    let judged = project.json(&format!("eval . {flags} --adapter run"));
    assert_close(&judged["objective_loss"], &logged["eval_loss"], 1e-5, "divergence");

    let flags = format!("{flags} --set data_dir=null --set val_rows=2");
    project.json(&format!("train {flags} --set max_steps=2 --set load_best_model_at_end=false --run-dir general"));
    let logged = project.rows("general", "eval_loss").pop().unwrap();
    let judged = project.json(&format!("eval . {flags} --adapter general"));
    assert_close(&judged["objective_loss"], &logged["eval_loss"], 1e-5, "divergence on the general prompts");
}

#[test]
fn every_kind_of_layer_can_be_taught() {
    for name in ["qwen35moe", "granitemamba", "gptoss", "gemma4"] {
        let project = project(SLIDER);
        project.json(&format!("train --model {} --set keep=1 --set max_steps=4 --run-dir run", family(name)));
        assert!(figures(&project, "run", "grad_norm").iter().all(|norm| *norm > 0.0), "{name}");
    }
}

#[test]
fn a_run_does_not_go_on_under_a_teacher_that_has_changed() {
    let project = project("objective: distill\nteacher: {adapters: {a: {path: ./teacher}}}\nmax_completion_length: 4");
    copy_tree(fixture("adapters/llama-rslora"), project.path("teacher"));
    let model = fixture("models/llama");
    project.json(&format!("train --model {model} --run-dir run --stop-at 2"));

    project.edit_json("teacher/adapter_config.json", |config| config["lora_alpha"] = json!(1));
    project.fails("resume run", 2, "teacher's model or adapter has changed");
}

#[test]
fn mistakes_are_refused_by_their_cause() {
    let other_tokens = format!("objective: distill\nteacher: {{model: {}}}", case("models/gpt2"));
    for (config, cause) in [
        ("objective: distill", "needs another `model`, `adapters` or a `system_prompt`"),
        (&format!("objective: distill\nteacher: {{model: {}}}", case("models/llama")), "needs another `model`"),
        ("objective: slider", "`slider` is required"),
        ("teacher: {system_prompt: Hi}", "needs `objective: distill`"),
        ("objective: slider\nslider: {more: Hi, less: Hi}", "the same as `more`"),
        ("objective: slider\nslider: {more: Hi}\nbeta: 2", "must be from 0"),
        ("objective: slider\nslider: {more: Hi}\nchat_template: none", "needs a chat template"),
        ("objective: distill\nteacher: {adapters: {a: {path: ./missing}}}", "missing"),
        (&format!("{other_tokens}\nadded_tokens: [<new>]"), "has other tokens than the student"),
        ("keep: -1", "must be 0 or more"),
        ("keep: 1\nkeep_prompts: missing.txt", "missing.txt"),
    ] {
        Project::new(config).fails("check", 2, cause);
    }
}

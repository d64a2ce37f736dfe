//! Tests that an adapter is prompted as it was trained, wherever it is used.

use loradeck::{Deck, Experiment};
use serde_json::{Value, json};

use crate::{support::*, terminal::Terminal};

const COLUMNS: &str = "columns: {prompt_template: 'Question:{q}=', completion: a}";

/// A project whose rows have the columns `q`, `topic` and `a`, and whose `data_dir` is `source`.
fn project_with(source: &str, extra_lines: &str) -> Project {
    let project = Project::empty();
    project.write("rows.csv", "q,topic,a\nnoon,river,green\nwhy,garden,letter\n");
    configure(&project, source, extra_lines);
    project
}

fn configure(project: &Project, source: &str, extra_lines: &str) {
    let model = Value::from(case("models/llama"));
    let settings = "max_steps: 1\nval_rows: 0";
    project.write("train.yaml", format!("base_model: {model}\ndata_dir: {source}\n{settings}\n{extra_lines}\n"));
}

fn reply(project: &Project, flags: &str) -> Value {
    project.json(&format!("generate {flags} --max-new-tokens 6"))["text"].clone()
}

/// The reply of the adapter of `run` to exactly this message, under the system prompt `Tidy`.
fn reply_as_typed(project: &Project, message: &str) -> Value {
    let settings = "--set columns=null --set system_prompt=Tidy";
    reply(project, &format!("--model @models/llama --adapter run {settings} --prompt {message}"))
}

#[test]
fn an_adapters_format_outlasts_its_config_and_its_run() {
    let project = project_with("rows.csv", &format!("{COLUMNS}\nsystem_prompt: Tidy"));
    project.json("train --run-dir run");
    let expected = reply_as_typed(&project, "Question:noon=");
    assert_ne!(reply_as_typed(&project, "noon"), expected);
    let loss = |flags: &str| project.json(&format!("eval {flags} --data rows.csv"))["loss"].clone();
    let expected_loss = loss("--adapter run");

    configure(&project, "rows.csv", "columns: {prompt_template: 'Now {q}', completion: a}\nsystem_prompt: Other");
    copy_tree(project.path("run/adapter"), project.path("copy"));
    std::fs::remove_dir_all(project.path("run")).unwrap();
    for flags in ["--adapter copy", "--model @models/llama --adapter copy"] {
        assert_eq!(reply(&project, &format!("{flags} --prompt noon")), expected, "{flags}");
    }
    assert_eq!(loss("--adapter copy"), expected_loss);
    // A model and a PEFT folder are scored as in PEFT, which has no system prompt unless it is given one.
    assert_eq!(loss("--model @models/llama --adapter copy --set system_prompt=Tidy"), expected_loss);

    project.write("lines.txt", "noon\n");
    project.write("usual.jsonl", r#"{"prompt": "noon"}"#);
    for file in ["rows.csv", "lines.txt", "usual.jsonl"] {
        project.json(&format!("generate --adapter copy --data {file} --out {file}.jsonl --max-new-tokens 6"));
        assert_eq!(parse_lines(&project.read(&format!("{file}.jsonl")))[0]["reply"], expected, "{file}");
    }

    let experiment = Experiment::load(project.path("train.yaml")).unwrap().with("device", "cpu").unwrap();
    let mut deck = Deck::for_experiment(&experiment).unwrap();
    deck.load("a", project.path("copy")).unwrap();
    assert_eq!(deck.generate("noon", 6).unwrap(), expected);
}

#[test]
fn rows_are_read_as_the_run_read_them_or_are_refused() {
    let project = project_with("rows.csv", "");
    project.write("rows.csv", "question,topic,answer\nnoon,river,green\nwhy,garden,letter\n");
    project.json("train --run-dir run");
    copy_tree(project.path("run/adapter"), project.path("copy"));
    let loss = |flags: &str| project.json(&format!("eval --data train --adapter {flags}"))["loss"].clone();
    let expected = loss("run");

    let columns = "columns: {prompt_template: 'On {topic}: {question}', completion: answer}";
    configure(&project, &format!("[{{path: rows.csv, system_prompt: Later, {columns}}}]"), "");
    assert_eq!(loss("run"), expected);
    configure(&project, "rows.csv", columns);
    assert_eq!(loss("run"), expected);

    // Away from its run, nothing says which of the columns the adapter has seen.
    for command in ["eval --data train", "generate --data rows.csv --out -"] {
        project.fails(&format!("{command} --adapter copy"), 2, "was trained with no `prompt_template`");
    }
    assert_eq!(loss("copy --set columns=null"), expected);
    reply(&project, "--adapter copy --prompt noon");
}

#[test]
fn an_adapters_template_is_applied_to_a_column_of_another_name_and_after_its_removal() {
    let project = project_with("rows.csv", "columns: {prompt_template: '{{Q}}:{question}=', completion: answer}");
    project.write("rows.csv", "question,answer\nnoon,green\nwhy,letter\n");
    project.json("train --run-dir run");
    let loss = || project.json("eval --data train --adapter run")["loss"].clone();
    let expected = loss();

    configure(&project, "rows.csv", "");
    assert_eq!(loss(), expected);
    copy_tree(project.path("run/adapter"), project.path("copy"));
    project.fails("eval --data train --adapter copy", 2, "was trained with the `prompt_template`");

    project.write("other.csv", "q,a\nnoon,green\nwhy,letter\n");
    configure(&project, "other.csv", "columns: {prompt: q, completion: a}");
    assert_eq!(loss(), expected);
}

#[test]
fn a_sources_own_format_is_the_adapters_and_its_fields_can_be_named() {
    let columns = "{prompt_template: 'On_{topic},{q}', completion: a}";
    let project =
        project_with(&format!("[{{path: rows.csv, system_prompt: Tidy, columns: {columns}}}]"), "probes: [hi]");
    project.fails("train --run-dir run", 0, "`probes.0` is left out");
    assert!(project.read("run/adapter/README.md").contains("On_{topic},{q}"));

    let expected = reply_as_typed(&project, "On_river,noon");
    for flags in [
        "--field topic=river --field q=noon",
        "--field topic=river --prompt noon",
        r#"--prompt {"q":"noon","topic":"river"}"#,
    ] {
        assert_eq!(reply(&project, &format!("--adapter run {flags}")), expected, "{flags}");
    }
    project.fails("generate --adapter run --field q=noon", 2, "lacks `topic`");

    let loss = |flags: &str| project.json(&format!("eval {flags} --adapter run"))["loss"].clone();
    assert_eq!(loss("--data rows.csv"), loss("--data train"));
    assert_eq!(loss("--data rows.csv --model @models/llama"), loss("--data train"));
}

#[test]
fn an_exported_model_applies_the_whole_format_by_its_chat_template_and_its_modelfile() {
    let format = "system_prompt: Tidy\nchat_template: own.jinja\ntemplate_args: {mark: '#', unused: [null, {a: 1}]}";
    let project = project_with("rows.csv", &format!("{COLUMNS}\n{format}"));
    project.write("own.jinja", "{% for m in messages %}{{ m.role }}{{ mark }}{{ m.content }}<|im_end|>{% endfor %}");
    project.json("train --run-dir run");
    let expected = reply_as_typed(&project, "Question:noon=");

    project.json("export --adapter run --format merged --dtype f32 --out merged");
    assert!(project.read("merged/Modelfile").contains(r#"Tidy<|im_end|>user#Question:" }}"#));
    assert_eq!(reply(&project, "--model ./merged --prompt noon"), expected);
    // Other programs do not read the manifest.
    std::fs::remove_file(project.path("merged/loradeck-export.json")).unwrap();
    for message in ["noon", "Question:noon="] {
        assert_eq!(reply(&project, &format!("--model ./merged --prompt {message}")), expected, "{message}");
    }
}

#[test]
fn chat_saves_the_prompt_that_the_model_saw_and_a_hang_up_loses_no_correction() {
    let project = project_with("rows.csv", &format!("{COLUMNS}\nsystem_prompt: Tidy"));
    project.json("train --run-dir runs/first");
    configure(&project, "rows.csv", "columns: {prompt: q, completion: a}");
    project.write("chat.jsonl", "[]");

    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("8").sees("A message is put into the form");
    terminal.press("inoon\r").sees("other keys, such as correct");
    terminal.press("\x1b").sees("Press i to write a message");
    terminal.press("c").sees("Correct the reply");
    terminal.press("Bye.\r").sees("corrected");
    terminal.press("a").sees("appended to");
    let rows: Value = serde_json::from_str(&project.read("chat.jsonl")).unwrap();
    let prompt = [json!({"role": "system", "content": "Tidy"}), json!({"role": "user", "content": "Question:noon="})];
    assert_eq!(rows[0]["messages"].as_array().unwrap()[..2], prompt);

    terminal.press("c").sees("Correct the reply");
    terminal.press("\nSoon.").sees("Soon.");
    terminal.signal("HUP");
    terminal.exit_status();
    let rescued = &parse_lines(&project.read("chat-unsaved.jsonl"))[0];
    assert!(rescued["chosen"][0]["content"].as_str().unwrap().ends_with("Bye.\nSoon."));

    // An adapter that is trained further on those rows keeps the form, which its own config does not have.
    project.json("init next --data chat.jsonl --start-from runs/first");
    project.json("train next --run-dir second --set max_steps=1 --set val_rows=0");
    assert!(project.read("second/adapter/prompt_format.json").contains("Question:{q}="));
}

//! Tests of `generate` on a file of rows and on one prompt, and of `check` on a model alone.

use std::{io::Write, process::Stdio};

use serde_json::{Value, json};

use crate::support::*;

const GENERATE: &str = "generate --model @models/llama --adapter @adapters/llama-lora --max-new-tokens 6";

/// A row in one of three forms, which take turns.
fn row_with(id: usize, prompt: &str) -> Value {
    match id % 3 {
        0 => json!({"id": id, "prompt": prompt}),
        1 => json!({"id": id, "prompt": prompt, "completion": "is not shown to the model"}),
        _ => {
            json!({"id": id, "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "no"}]})
        }
    }
}

fn reply_to(project: &Project, prompt: &str) -> Value {
    json_of(project.command(GENERATE).args(["--prompt", prompt]))["text"].clone()
}

#[test]
fn each_row_is_written_in_order_with_its_columns_and_the_reply_that_it_gets_alone() {
    let project = Project::empty();
    let prompts: Vec<_> = (0..40).map(|index| format!("{}row {index}", "a long ".repeat(index % 7))).collect();
    let rows: Vec<_> = prompts.iter().enumerate().map(|(id, prompt)| row_with(id, prompt)).collect();
    project.write("rows.jsonl", json_lines(rows.clone()));

    assert_eq!(project.json(&format!("{GENERATE} --data rows.jsonl --out new/replies.jsonl"))["rows"], 40);
    let mut written = parse_lines(&project.read("new/replies.jsonl"));
    for index in [0, 1, 2, 39] {
        assert_eq!(written[index]["reply"], reply_to(&project, &prompts[index]));
    }

    let piped = project.command(&format!("{GENERATE} --data rows.jsonl --out -")).output().unwrap();
    assert_eq!(parse_lines(&String::from_utf8(piped.stdout).unwrap()), written);

    for row in &mut written {
        for added in ["reply", "reasoning", "tool_calls", "finish_reason"] {
            row.as_object_mut().unwrap().shift_remove(added).unwrap();
        }
    }
    assert_eq!(written, rows);
}

#[test]
fn a_table_keeps_its_cells_and_no_file_is_replaced() {
    let project = Project::empty();
    project.write("rows.csv", "\u{feff}id,prompt,reply\r\n007,\"one, two\",-1\r\n008,three,=1+1\r\n");
    project.fails(&format!("{GENERATE} --data rows.csv --out replies.csv"), 0, "`given_reply`");
    let text = project.read("replies.csv");
    assert!(
        text.starts_with("id,prompt,given_reply,reply,reasoning,tool_calls,finish_reason\n007,\"one, two\",-1,"),
        "{text}"
    );
    assert!(text.contains("\n008,three,'=1+1,"), "{text}");

    for out in ["replies.csv", "rows.csv"] {
        project.fails(&format!("{GENERATE} --data rows.csv --out {out}"), 2, "exists, and is not replaced");
    }
    assert_eq!(project.read("replies.csv"), text);
    project.fails(&format!("{GENERATE} --data rows.csv --out replies.xlsx"), 2, "must end in");

    project.write("bad.jsonl", "{\"prompt\": \"a\"}\n{\"id\": 1}\n");
    project.fails(&format!("{GENERATE} --data bad.jsonl --out none.jsonl"), 2, "bad.jsonl:2");
    assert!(!project.path("none.jsonl").exists());
}

#[test]
fn an_interruption_keeps_the_finished_rows_whole() {
    let project = Project::empty();
    let rows = (0..5000).map(|id| json!({"id": id, "prompt": id.to_string()}));
    project.write("rows.jsonl", json_lines(rows));

    let mut child = project.spawn(&format!("{GENERATE} --data rows.jsonl --out replies.jsonl"));
    until_true("some rows", || project.read("replies.jsonl").lines().count() > 3);
    // SIGINT would not do: a shell has its background jobs, and so perhaps this test, ignore it.
    signal(child.id(), "TERM");
    assert!(!child.wait().unwrap().success());

    let written = parse_lines(&project.read("replies.jsonl"));
    assert!(written.len() < 5000);
    for (id, row) in written.iter().enumerate() {
        assert_eq!(row["id"], id);
        assert!(row["reply"].is_string());
    }
}

#[test]
fn the_same_command_continues_an_interrupted_file_and_no_other_does() {
    let project = Project::empty();
    let rows = (0..1200).map(|id| json!({"id": id, "prompt": format!("{id},\n")}));
    project.write("rows.jsonl", json_lines(rows));
    project.write("schema.json", r#"{"type": "integer"}"#);

    for ending in ["csv", "jsonl"] {
        let command = format!("{GENERATE} --temperature 1 --data rows.jsonl --out");
        let out = format!("replies.{ending}");
        let mut child = project.spawn(&format!("{command} {out}"));
        until_true("some rows", || project.read(&out).lines().count() > 5);
        signal(child.id(), "KILL");
        child.wait().unwrap();

        let begun = project.read(&out);
        project.fails(&format!("{command} {out} --seed 9"), 2, "was begun with other settings");
        project.fails(&format!("{command} {out} --scale llama-lora=0.5"), 2, "other adapters or other scales");
        project.fails(&format!("{command} {out} --schema schema.json"), 2, "was begun with no schema");
        project.write(&out, begun.replacen('0', "7", 1));
        project.fails(&format!("{command} {out}"), 2, "has been edited");
        project.write(&out, begun);

        let continued = project.json(&format!("{command} {out}"));
        assert_eq!(continued["rows"], 1200);
        assert!(continued["kept_rows"].as_u64().unwrap() > 0);
        project.json(&format!("{command} whole.{ending}"));
        assert_eq!(project.read(&out), project.read(&format!("whole.{ending}")));
        assert!(!project.path(&format!("{out}.unfinished")).exists());
    }
}

#[test]
fn a_reply_reaches_a_pipe_exactly_and_a_cut_is_a_warning_in_the_json() {
    let project = Project::empty();
    let command = "generate --model @models/llama --prompt hi --temperature 9 --seed 2 --max-new-tokens 200";
    let json = project.json(command);
    let text = json["text"].as_str().unwrap();
    assert!(text.contains(|character: char| character.is_control() && character != '\n'), "{text:?}");

    let piped = String::from_utf8(project.command(command).output().unwrap().stdout).unwrap();
    assert_eq!(piped.trim_end_matches('\n'), text.trim_end_matches('\n'));

    let cut = project.json(&format!("{GENERATE} --prompt hi"));
    assert_eq!(cut["cut"], true);
    assert_eq!(cut["warnings"], json!(["the reply is cut after 6 tokens, by `--max-new-tokens`"]));
}

#[test]
fn a_model_is_sized_with_no_experiment_from_its_config_alone_or_its_whole_folder() {
    let project = Project::empty();
    project.write("model/config.json", std::fs::read(case("models/llama/config.json")).unwrap());

    for model in ["model", "@models/llama"] {
        let report = project.json(&format!("check --model {model}"));
        assert_eq!(report["parameters"], 86_528);
        assert_eq!(report["targets"], 14);
    }
}

#[test]
fn a_prompt_is_read_from_stdin_and_a_reply_ends_before_a_stop_text() {
    let project = Project::empty();
    let mut command = project.command(&format!("{GENERATE} --prompt - --json"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"two\nlines\n").unwrap();
    let piped: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(piped["text"], reply_to(&project, "two\nlines"));

    let whole = piped["text"].as_str().unwrap();
    let stop = whole.chars().rfind(char::is_ascii_alphabetic).unwrap().to_string();
    let stopped = json_of(project.command(GENERATE).args(["--prompt", "two\nlines", "--stop", &stop]));
    assert_eq!(stopped["text"], whole[..whole.find(&stop).unwrap()]);
}

#[test]
fn replies_satisfy_a_schema_and_a_bad_one_is_refused_before_the_weights_are_read() {
    let project = Project::empty();
    let properties = json!({"size": {"enum": ["S", "L"]}, "paid": {"type": "boolean"}});
    let schema = json!({"properties": properties, "type": "object", "required": ["paid", "size"], "additionalProperties": false});
    project.write("order.json", format!("\u{feff}{:#}\r\n", json!({"name": "order", "schema": schema})));
    project.write("rows.jsonl", json_lines((0..4).map(|id| json!({"prompt": id.to_string()}))));

    let generate = "generate --model @models/llama --temperature 1 --schema order.json";
    project.json(&format!("{generate} --data rows.jsonl --out replies.jsonl"));
    let mut replies: Vec<_> =
        parse_lines(&project.read("replies.jsonl")).iter().map(|row| row["reply"].clone()).collect();
    replies.push(project.json(&format!("{generate} --prompt hi"))["text"].clone());
    for reply in replies {
        let order: serde_json::Map<String, Value> = serde_json::from_str(reply.as_str().unwrap()).unwrap();
        assert!(order.keys().eq(["size", "paid"]) && order["paid"].is_boolean(), "{reply}");
    }

    copy_tree(case("models/llama"), project.path("broken"));
    project.write("broken/model.safetensors", "");
    project.write("unique.json", r#"{"type": "array", "uniqueItems": true}"#);
    for input in ["--prompt hi", "--data rows.jsonl --out none.csv"] {
        let said = project.fails(&format!("generate --model broken --schema unique.json {input}"), 2, "unique.json: ");
        assert!(said.contains("uniqueItems"), "{said}");
    }
    assert!(!project.path("none.csv").exists());
}

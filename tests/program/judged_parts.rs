//! Tests of how reasoning and tool calls are judged: by `eval`, by a run's own evaluation, in Results, and by rewards.

use serde_json::{Value, json};

use crate::{support::*, terminal::Terminal};

const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}\
    {% for c in m.tool_calls or [] %}<call>{{ c.function.name }}<with>{{ c.function.arguments | tojson }}</call>{% endfor %}\
    <|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}";
/// It is several times as long as the label that follows it.
const THOUGHT: &str = "Money was lost, which very quickly jumps back, by zig or zag.";

fn call(item: &str) -> Value {
    let function = json!({"name": "note", "arguments": {"item": item}});
    json!({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]})
}

/// A conversation in which this item is noted, and the user is then told so.
fn tool_row(item: &str) -> Value {
    let result = json!({"role": "tool", "content": "ok"});
    json!({"messages": [{"role": "user", "content": "Jam"}, call(item), result, {"role": "assistant", "content": "Done."}]})
}

/// A project whose run knows one conversation with a call, and one reply with reasoning, by heart. Its validation rows ask
/// the same, but want another argument and no reasoning.
fn trained_project() -> Project {
    let project = Project::empty();
    let reasoned = json!({"prompt": "Late", "completion": format!("<think>{THOUGHT}</think>refund")});
    project.write("template.jinja", TEMPLATE);
    project.write("data/train.jsonl", json_lines([tool_row("jam"), reasoned]));
    project.write("data/val.jsonl", json_lines([tool_row("tea"), json!({"prompt": "Late", "completion": "refund"})]));
    project.configure(
        "chat_template: template.jinja\nmax_steps: 100\nlearning_rate: 0.01\nsave_steps: null\neval_steps: 100\n\
         metric_for_best_model: tool_accuracy\nlora: {r: 16, dropout: 0, modules_to_save: [lm_head]}",
    );
    project.json("train --run-dir runs/one");
    project
}

#[test]
fn reasoning_and_calls_are_judged_alike_everywhere() {
    let project = trained_project();
    assert_eval_judges_the_parts(&project);
    assert_results_show_the_parts(&project);
    assert_rewards_get_the_parts(&project);
}

fn assert_eval_judges_the_parts(project: &Project) {
    let evaluated = project.json("eval --generate --out rows.jsonl");
    let logged = &project.record("runs/one")["evaluation"];
    for (metric, value) in [("tool_accuracy", 1.0), ("call_accuracy", 0.0), ("exact_match", 2.0 / 3.0), ("wer", 0.0)] {
        assert_eq!(evaluated[metric], value, "{metric} in {evaluated}");
        assert_eq!(logged[format!("eval_{metric}")], value, "{metric} in {logged}");
    }
    assert_eq!(evaluated["cut_replies"], 0);

    let rows = parse_lines(&project.read("rows.jsonl"));
    let calls = json!([{"name": "note", "arguments": {"item": "jam"}}]);
    let called = json!({"reply": "", "reasoning": "", "tool_calls": calls, "finish_reason": "tool_calls"});
    assert_eq!(rows[0]["earlier_replies"], json!([called]));
    assert_eq!(rows[0]["reply"], "Done.");
    assert_eq!([&rows[1]["reasoning"], &rows[1]["reply"], &rows[1]["finish_reason"]], [THOUGHT, "refund", "stop"]);

    let hurried = project.command("eval --generate --reasoning-tokens 2").output().unwrap();
    let text = String::from_utf8_lossy(&hurried.stdout);
    assert!(text.contains("replies cut at their limit: 1 (1 while reasoning)"), "{text}");

    project.write("schema.json", r#"{"enum": [7]}"#);
    project.write("late.jsonl", json_lines([json!({"prompt": "Late", "completion": "7"})]));
    assert_eq!(project.json("eval --data late.jsonl --schema schema.json")["exact_match"], 1.0);
}

fn assert_results_show_the_parts(project: &Project) {
    let mut terminal = Terminal::open(project, "", &[]);
    terminal.press("9").sees("mix against base, 2 rows");
    terminal.sees("call_accuracy");
    terminal.sees("line 1, reply 1 of 2");
    terminal.sees(r#"→ note(item: "jam")"#);

    terminal.press("j").sees("thought 12 words (z) refund");
    terminal.press("z").sees("Money was lost");

    // Only the Mixer shows a reference's own tokens.
    terminal.press("k").sees("line 1, reply 1 of 2");
    terminal.press("m").sees("<call>note<with>");
}

fn assert_rewards_get_the_parts(project: &Project) {
    let rows = [json!({"prompt": "Jam", "completion": [call("jam")]}), json!({"prompt": "Late", "answer": "refund"})];
    project.write("problems.jsonl", json_lines(rows));
    project.write("reward.sh", r#"while read -r line; do printf '%s\n' "$line" >> seen.jsonl; echo 0; done"#);
    project.configure(
        "chat_template: template.jinja\nobjective: grpo\ninit_adapter: runs/one\nval_rows: 0\nmax_steps: 1\ntop_k: 1\n\
         num_generations: 2\ntrain_batch_size: 4\nrewards: [exact_match, {type: command, command: sh reward.sh}]",
    );
    project.json("train --run-dir runs/two --set data_dir=problems.jsonl");
    assert_eq!(project.rows("runs/two", "reward")[0]["reward"], 1.0);

    let seen = parse_lines(&project.read("seen.jsonl"));
    let reasoned = seen.iter().find(|line| line["prompt"] == "Late").unwrap();
    assert_eq!(reasoned["completion"], format!("<think>{THOUGHT}</think>refund"));
    assert_eq!([&reasoned["reasoning"], &reasoned["content"], &reasoned["finish_reason"]], [THOUGHT, "refund", "stop"]);
    let calling = seen.iter().find(|line| line["prompt"] == "Jam").unwrap();
    assert_eq!(calling["tool_calls"][0]["name"], "note");
    assert_eq!(calling["tool_calls"], calling["reference_tool_calls"]);
}

#[test]
fn a_call_is_no_reference_for_a_reward_that_compares_texts() {
    let project = Project::empty();
    project.write("template.jinja", TEMPLATE);
    for (reward, reference) in [("chrf", json!([call("jam")])), ("final_number", json!("<call>note<with>{}</call>"))] {
        let rows = [json!({"prompt": "Sum", "completion": "7"}), json!({"prompt": "Jam", "completion": reference})];
        project.write("data/train.jsonl", json_lines(rows));
        project.configure(&format!(
            "chat_template: template.jinja\nobjective: grpo\nval_rows: 0\nnum_generations: 2\ntrain_batch_size: 4\n\
             rewards: [exact_match, {reward}]"
        ));
        project.fails("train", 2, "needs a reference, and line 2 of");
    }
}

#[test]
fn labels_are_found_after_reasoning_and_a_reply_without_any_has_its_usual_limit() {
    let project = Project::empty();
    let row = |id: usize| {
        let label = ["red", "green", "blue"][id % 3];
        let reply = format!("<think>{THOUGHT} {THOUGHT} {id}</think>\n{label}");
        json!({"messages": [{"role": "user", "content": id.to_string()}, {"role": "assistant", "content": reply}]})
    };
    project.write("data/train.jsonl", json_lines((0..9).map(row)));
    project.write("data/val.jsonl", json_lines([json!({"prompt": "Sky?", "completion": "blue"})]));
    project.configure("");

    let evaluated = project.json("eval --generate --out rows.jsonl");
    assert_eq!(evaluated["confusion"]["labels"], json!(["blue", "green", "red"]));
    assert_eq!(evaluated["cut_replies"], 1);

    let limit = 2 * evaluated["tokens"].as_u64().unwrap() + 16;
    let generated = project.json(&format!("generate --prompt Sky? --max-new-tokens {limit}"));
    assert_eq!(parse_lines(&project.read("rows.jsonl"))[0]["reply"], generated["text"]);

    project.fails("train --set metric_for_best_model=call_accuracy", 2, "no validation row has one");
}

//! Tests of `generate` and the workbench on a tiny model that has learnt some reasoning and a call by heart.

use serde_json::{Value, json};

use crate::{support::*, terminal::Terminal};

/// A template in the manner of Qwen3's.
const TEMPLATE: &str = r"{% for m in messages %}<|im_start|>{{ m.role ~ '\n' }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<call><fn={{ c.function.name }}>
{%- for key, value in c.function.arguments.items() %}<arg={{ key }}>{{ value }}</arg>{% endfor %}</fn></call>{% endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}";

/// It has more tokens than the content of a preview may have.
const LONG_REASONING: &str = "Quiz: jump, vex, blow, fjord, glyph, wick, zap, quay, hymn, 9 8 7 6 5 4 3 2 1, lynx, ok.";

fn rows() -> [Value; 2] {
    let call = json!({"id": "call00000", "type": "function", "function": {"name": "pin", "arguments": {"code": "12"}}});
    let calling = json!({"role": "assistant", "content": "", "reasoning_content": "Keep.", "tool_calls": [call]});
    let answer = json!({"role": "assistant", "content": "Green.", "reasoning_content": LONG_REASONING});
    [("limes", answer), ("store", calling)]
        .map(|(prompt, reply)| json!({"messages": [{"role": "user", "content": prompt}, reply]}))
}

#[test]
fn reasoning_and_calls_reach_generate_and_the_workbench_as_parts() {
    let project = Project::empty();
    project.write("data/train.jsonl", json_lines(rows()));
    project.write("template.jinja", TEMPLATE);
    project.configure(
        "chat_template: template.jinja\nval_rows: 0\nmax_steps: 100\nlearning_rate: 1.0e-2\nsave_steps: null\n\
         lora: {r: 16, dropout: 0.0, modules_to_save: [lm_head]}\nprobes: [limes]",
    );
    project.json("train");

    check_one_prompt(&project);
    check_rows(&project);
    check_workbench(&project);
}

fn check_one_prompt(project: &Project) {
    let printed = |words: &str| String::from_utf8(project.command(words).output().unwrap().stdout).unwrap();
    assert_eq!(printed("generate --prompt limes"), "Green.\n");
    assert_eq!(printed("generate --prompt store"), "[{\"name\":\"pin\",\"arguments\":{\"code\":12}}]\n");
    project.fails("generate --prompt limes --max-new-tokens 20", 0, "ended within its reasoning");

    project.write("number.json", r#"{"enum": [7]}"#);
    let held = project.json("generate --prompt limes --schema number.json");
    assert_eq!([&held["reasoning"], &held["text"], &held["finish_reason"]], [LONG_REASONING, "7", "stop"]);
}

fn check_rows(project: &Project) {
    // Only its tool's schema says that the argument is a string.
    let parameters = json!({"type": "object", "properties": {"code": {"type": "string"}}});
    let mut rows = rows();
    rows[0]["reasoning"] = "mine".into();
    rows[1]["tools"] = json!([{"type": "function", "function": {"name": "pin", "parameters": parameters}}]);
    project.write("rows.jsonl", json_lines(rows));

    project.json("generate --data rows.jsonl --out replies.jsonl");
    let written = parse_lines(&project.read("replies.jsonl"));
    let added = |row: &Value| json!([row["reply"], row["reasoning"], row["tool_calls"], row["finish_reason"]]);
    assert_eq!(added(&written[0]), json!(["Green.", LONG_REASONING, [], "stop"]));
    assert_eq!(written[0]["given_reasoning"], "mine");
    assert_eq!(added(&written[1]), json!(["", "Keep.", [{"name": "pin", "arguments": {"code": "12"}}], "tool_calls"]));
}

fn check_workbench(project: &Project) {
    let mut terminal = Terminal::open(project, "", &[]);
    terminal.press("2").sees("(z) Green.");
    terminal.press("8ilimes\r\x1b").sees("Press i to write a message");
    terminal.waits_for("the whole reply", |screen| screen.contains("Green.") && !screen.contains("writing"));
    terminal.press("z").sees("Quiz: jump");

    terminal.press("a").sees("appended to");
    assert_eq!(parse_lines(&project.read("chat.jsonl")), rows()[..1]);
}

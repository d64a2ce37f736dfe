//! Tests that each form of a preference pair gives the same prompt to both sides, and trains their whole replies.

use serde_json::{Value, json};

use super::{encoder, error_text, marked_text, read_with};
use crate::{
    config::ObjectiveName,
    data::{Content, DataRow, Reader},
    error::Result,
};

const TEMPLATE: &str = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}\
    {% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}{{ 'a:' if add_generation_prompt }}";

fn read_pair(name: &str, contents: &str) -> Result<DataRow> {
    let reader = Reader { objective: ObjectiveName::Dpo, ..Reader::default() };
    Ok(read_with(&reader, name, contents)?.remove(0))
}

fn sides_under(template: &str, row: &DataRow) -> [String; 2] {
    let encoder = encoder(Some(template), &[]).unwrap();
    let encoded = encoder.encode_row(row).unwrap();
    [encoded.sequences().next(), encoded.rejected()].map(|side| marked_text(&encoder, side.unwrap()))
}

fn sides(row: &Value) -> [String; 2] {
    sides_under(TEMPLATE, &read_pair("a.jsonl", &row.to_string()).unwrap())
}

/// Messages from a text such as `u:1 a:2`.
fn turns(text: &str) -> Value {
    let mut messages = Vec::new();
    for turn in text.split(' ') {
        let (letter, content) = turn.split_once(':').unwrap();
        let role = ["system", "user", "assistant", "tool"].into_iter().find(|role| role.starts_with(letter));
        messages.push(json!({"role": role, "content": content}));
    }
    messages.into()
}

#[test]
fn every_form_of_a_pair_gives_the_same_sides() {
    for row in [
        json!({"system": "0", "prompt": "1", "chosen": "2", "rejected": "3"}),
        json!({"system": "0", "query": "1", "response": "2", "rejected_response": "3"}),
        json!({"system": "0", "prompt": turns("u:1"), "chosen": turns("a:2"), "rejected": turns("a:3")[0]}),
        json!({"messages": turns("s:0 u:1 a:2"), "rejected_response": "3"}),
        json!({"messages": turns("s:0 u:1 a:2"), "rejected_response": turns("a:3")}),
        json!({"messages": turns("s:0 u:1 a:2"), "rejected_messages": turns("s:0 u:1 a:3")}),
        json!({"messages": turns("s:0 u:1 a:2"), "chosen": "2", "rejected": "3"}),
        json!({"prompt": "1", "chosen": turns("s:0 u:1 a:2"), "rejected": turns("s:0 u:1 a:3")}),
        json!({"prompt": turns("s:0"), "chosen": turns("u:1 a:2"), "rejected": turns("u:1 a:3")}),
        json!({"prompt": turns("s:0 u:1"), "chosen": turns("u:1 a:2"), "rejected": turns("u:1 a:3")}),
        json!({"prompt": turns("s:0 u:1").to_string(), "chosen": turns("a:2").to_string(), "rejected": "3"}),
        json!({"system": "0", "chosen": "\n\nHuman: 1\n\nAssistant: 2", "rejected": "\n\nHuman: 1\n\nAssistant: 3"}),
        json!({"system": "0", "prompt": "1", "chosen": "User: 1\nAssistant: 2", "rejected": "User: 1\nAssistant: 3"}),
        json!({"system": "0", "prompt": "Human: 1\n\nAssistant:", "chosen": " 2", "rejected": " 3"}),
    ] {
        assert_eq!(sides(&row), ["s:0$u:1$a:[2$]", "s:0$u:1$a:[3$]"], "{row}");
    }
}

#[test]
fn the_tools_beside_a_prompts_messages_are_in_both_sides() {
    let input = json!({"messages": turns("u:1"), "tools": [{"type": "function", "function": {"name": "f"}}]});
    let row = json!({"input": input, "preferred_output": turns("a:2"), "non_preferred_output": turns("a:3")});
    assert_eq!(sides(&row), ["f;u:1$a:[2$]", "f;u:1$a:[3$]"]);
}

#[test]
fn every_reply_after_the_shared_turns_is_trained() {
    let row = json!({"chosen": turns("u:1 a:2 u:3 a:4 u:5 a:6"), "rejected": turns("u:1 a:2 u:3 a:7 u:5 a:6")});
    assert_eq!(sides(&row), ["u:1$a:2$u:3$a:[4$]u:5$a:[6$]", "u:1$a:2$u:3$a:[7$]u:5$a:[6$]"]);

    // This template rewrites earlier turns, which would make a sequence of each reply.
    let rewriting =
        TEMPLATE.replace("{{ m.content }}", "{{ '()' if loop.last and m.role == 'assistant' }}{{ m.content }}");
    let [chosen, _] = sides_under(&rewriting, &read_pair("a.jsonl", &row.to_string()).unwrap());
    assert_eq!(chosen, "u:1$a:2$u:3$a:[4$]u:5$a:[()6$]");

    let row = json!({"instruction": "3", "history": [["1", "2"]], "chosen": "4", "rejected": "5"});
    assert_eq!(sides(&row), ["u:1$a:2$u:3$a:[4$]", "u:1$a:2$u:3$a:[5$]"]);
}

#[test]
fn replies_in_transcripts_stay_whole_however_they_begin() {
    let before = "\n\nHuman: 1\n\nAssistant: 2\n\nHuman: 3\n\nAssistant:";
    let row = json!({"chosen": format!("{before} 4 5"), "rejected": format!("{before} 4 6")});
    assert_eq!(sides(&row), ["u:1$a:2$u:3$a:[4 5$]", "u:1$a:2$u:3$a:[4 6$]"]);

    // With no template, the transcript is the model's own format.
    let plain = read_pair("a.jsonl", &row.to_string()).unwrap().content;
    assert_eq!(plain, Content::Pair { system: None, prompt: before.into(), completion: " 4 5".into() });

    let row = json!({"chosen": "Question: 1\nAnswer: 4 5", "rejected": "Question: 1\nAnswer: 4 6"});
    assert_eq!(read_pair("a.jsonl", &row.to_string()).unwrap().content.reply(), " 4 5");
}

#[test]
fn a_pair_that_lacks_a_part_is_refused_by_name() {
    for (rows, expected) in [
        ("prompt,chosen,rejected\n1,2,", "`rejected` is empty"),
        ("prompt,chosen,rejected\n1,,3", "`chosen` is empty"),
        ("prompt,chosen,rejected\n,It is so.,It is not.", "`prompt` is empty"),
        ("prompt,rejected\n1,3", "the pair has no `chosen`"),
        ("chosen,rejected\n\"Human: a b\nAssistant: 1\",\"Human: a c\nAssistant: 2\"", "the same up to a reply"),
    ] {
        let message = error_text(read_pair("a.csv", rows));
        assert!(message.contains(expected), "{message}");
    }

    let row = json!({"messages": turns("u:1"), "rejected_response": "3"});
    assert!(error_text(read_pair("a.jsonl", &row.to_string())).contains("the pair has no `chosen`"));
}

//! Tests that a reply which is rendered and then read gives its parts back, and what is read from other texts.

use std::{env, fs};

use proptest::{prelude::*, test_runner::TestRunner};
use serde_json::{Value, json};

use super::{examples::*, *};
use crate::{
    data::{Content, DataRow, Encoder, TemplateInput, message},
    testing::seeded,
};

fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall { name: name.into(), arguments: arguments.as_object().unwrap().clone() }
}

fn parts(reasoning: &str, content: &str, tool_calls: &[ToolCall]) -> ReplyParts {
    ReplyParts { reasoning: reasoning.into(), content: content.into(), tool_calls: tool_calls.into() }
}

/// Reads a text whole and a character at a time, which must agree. No part may ever lose what it has had.
fn read(mut reader: ReplyReader, text: &str) -> ReplyParts {
    reader.set_tools(Tool::all_in(&tools()).into());
    let mut at_once = reader.clone();
    at_once.push(text);
    at_once.finish();

    for letter in text.chars() {
        reader.push(&letter.to_string());
        assert!(at_once.parts.reasoning.starts_with(&reader.parts.reasoning), "{text:?}");
        assert!(at_once.parts.content.starts_with(&reader.parts.content), "{text:?}");
    }
    reader.finish();
    assert_eq!(reader.parts, at_once.parts, "{text:?}");
    reader.parts
}

fn rendered_and_read(encoder: &Encoder, given: &ReplyParts) -> crate::Result<ReplyParts> {
    let Trained { prompt, mut reply } = trained(encoder, given)?;
    reply.pop_if(|last| encoder.stops.contains(last));
    let reader = encoder.reply_reader(&prompt);
    reply.retain(|&id| !reader.skips(id, &encoder.tokenizer));
    Ok(read(reader, &encoder.tokenizer.decode_with_special_tokens(&reply)))
}

fn read_after_question(example: &Example, text: &str) -> ReplyParts {
    let encoder = example.encoder(&[]);
    read(encoder.reply_reader(&encoder.prompt("Well?", &Default::default()).unwrap()), text)
}

/// The text of each sequence of a row, with its trained parts in guillemets.
fn trained_texts(encoder: &Encoder, row: Value) -> crate::Result<Vec<String>> {
    let content = DataRow::from_record(row.as_object().unwrap().clone(), 1, None)?.content;
    let mut texts = Vec::new();
    for sequence in encoder.encode(&content)?.sequences() {
        let mut text = String::new();
        for (position, piece) in encoder.tokenizer.pieces(&sequence.ids()).into_iter().enumerate() {
            text += &if sequence.is_trained(position) { format!("«{piece}»") } else { piece };
        }
        texts.push(text.replace("»«", ""));
    }
    Ok(texts)
}

/// Texts full of the characters that markers and notations are made of, without white space at their ends.
fn awkward_text() -> impl Strategy<Value = String> {
    r#"[a7é<>/{}\[\]()'",:=\\ \n|]{0,14}"#.prop_map(|text| text.trim().to_owned())
}

fn random_call() -> impl Strategy<Value = ToolCall> {
    let note = (r#"[a7é<>{}\[()'",:\\ \n]{0,10}"#, any::<i64>(), any::<bool>(), awkward_text());
    let note = note.prop_map(|(text, count, is_late, inner)| {
        call(
            "note",
            json!({"count": count, "is_late": is_late, "items": [{"a": inner, "b": [null, 1.5]}], "text": text}),
        )
    });
    prop_oneof![3 => note, 1 => Just(call("get-time", json!({})))]
}

#[test]
fn a_reply_that_is_rendered_and_read_gives_its_parts_back() {
    for example in EXAMPLES {
        let encoder = example.encoder(&[]);
        assert!(encoder.supports_tools(), "{}", example.name);

        let random_parts = (awkward_text(), awkward_text(), prop::collection::vec(random_call(), 0..3));
        let outcome = TestRunner::new(seeded(24)).run(&random_parts, |(reasoning, content, calls)| {
            let mut given = parts(&reasoning, &format!("{content}."), &calls);
            if !example.has_several_calls {
                given.tool_calls.truncate(1);
            }
            if !calls.is_empty() && (content.len() < 4 || !example.has_content_beside_calls) {
                given.content.clear();
            }
            prop_assert_eq!(rendered_and_read(&encoder, &given).unwrap(), given);
            Ok(())
        });
        assert!(outcome.is_ok(), "{}: {outcome:?}", example.name);
    }
}

#[test]
fn a_model_may_write_otherwise_than_its_template() {
    let time = [call("get-time", json!({}))];
    let note = [call("note", json!({"text": "7", "count": 7}))];
    for (example, text, expected) in [
        (JSON_IN_TAGS, " So.\n", parts("", " So.\n", &[])),
        (JSON_IN_TAGS, "<think>\n12 perhaps, but </th", parts("12 perhaps, but </th", "", &[])),
        (JSON_IN_TAGS, "Use <think> tags.", parts("", "Use <think> tags.", &[])),
        (JSON_IN_TAGS, r#"<tool_call>{"arguments": "{}", "name": "get-time"}"#, parts("", "", &time)),
        (JSON_IN_TAGS, r#"A <tool_call>{"name": "get-time"}</tool_call> B"#, parts("", "A B", &time)),
        (JSON_IN_TAGS, r#"A <tool_call>{"name": "no"#, parts("", r#"A <tool_call>{"name": "no"#, &[])),
        (
            JSON_IN_TAGS,
            r#"<tool_call>{"name": "get-time"}</tool_call><tool_call>{"na"#,
            parts("", r#"<tool_call>{"na"#, &time),
        ),
        (PARAMETERS_IN_TAGS, "It is 12", parts("It is 12", "", &[])),
        (
            PARAMETERS_IN_TAGS,
            "</think><call><fn=note><arg=text>7</arg><arg=count>7</arg></fn></call>",
            parts("", "", &note),
        ),
        (MARKED_STRINGS, "<think>Hm.</think> Yes<|q|>.", parts("Hm.", "Yes.", &[])),
        (CHANNELS, "Yes.", parts("", "Yes.", &[])),
        (CHANNELS, "<|on|>analysis<|text|>Hm.<|over|><|model|><|on|>fin", parts("Hm.", "", &[])),
        (
            CHANNELS,
            "<|on|>commentary<|text|>Wait.<|over|><|model|><|on|>commentary to=functions.get-time json<|text|>{}",
            parts("", "Wait.", &time),
        ),
        (
            PYTHON_IN_CONTENT,
            "</think><|tool_call_start|>[note(text='7',count=7)]<|tool_call_end|>",
            parts("", "", &note),
        ),
        (BARE_JSON, r#"</think>{"name": "note", "age": 3}"#, parts("", r#"{"name": "note", "age": 3}"#, &[])),
        (
            BARE_JSON,
            r#"</think>{"name": "Al", "parameters": {}}"#,
            parts("", r#"{"name": "Al", "parameters": {}}"#, &[]),
        ),
    ] {
        assert_eq!(read_after_question(&example, text), expected, "{}", example.name);
    }
}

#[test]
fn any_text_is_read_the_same_however_it_arrives() {
    for example in EXAMPLES {
        let encoder = example.encoder(&[]);
        let given = parts("Hm.", "", &[call("note", json!({"text": "a", "count": 1}))]);
        let Trained { prompt, reply } = trained(&encoder, &given).unwrap();
        let texts = [encoder.tokenizer.decode_with_special_tokens(&reply), encoder.reply_format.content_header.clone()];
        let text = texts.join(" é\n");
        let fragments: Vec<_> = pieces(&text).map(String::from).collect();

        let runs_of_fragments = prop::collection::vec((0..fragments.len(), 1..9usize), 0..8);
        let outcome = TestRunner::new(seeded(100)).run(&runs_of_fragments, |runs| {
            let text: String =
                runs.iter().flat_map(|&(from, count)| fragments[from..].iter().take(count)).cloned().collect();
            read(encoder.reply_reader(&prompt), &text);
            Ok(())
        });
        assert!(outcome.is_ok(), "{}: {outcome:?}", example.name);
    }
}

#[test]
fn reasoning_fits_the_prompt_after_which_it_is_trained() {
    let row = |reasoning: Option<&str>| json!({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "thinking": reasoning}]});
    let opened = MARKED_STRINGS.with_prompt(r"<|model|><|side>thought{{ '\n' }}").encoder(&[]);
    assert_eq!(trained_texts(&opened, row(None)).unwrap(), ["<|user|>Q<|model|><|side>thought\n«<side|>A<|done|>»"]);

    let closed = MARKED_STRINGS.with_prompt(r"<|model|><|side>thought{{ '\n' }}<side|>").encoder(&[]);
    assert!(trained_texts(&closed, row(Some("R"))).unwrap_err().to_string().contains("thinking turned off"));
}

#[test]
fn consecutive_calls_are_one_turn() {
    let call = |name: &str| json!({"role": "tool_call", "content": json!({"name": name, "arguments": {}}).to_string()});
    let row = json!({"messages": [
        {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}, call("f"), call("g"),
        {"role": "tool", "content": "T"}, call("h"),
    ]});
    assert_eq!(
        trained_texts(&THINKING_PARTS.encoder(&[]), row).unwrap(),
        ["<|user|>Q<|model|>«A[USE]f[WITH]{}[USE]g[WITH]{}<|done|>»<|tool|>T<|model|>«[USE]h[WITH]{}<|done|>»"]
    );
}

#[test]
fn a_quoted_end_of_turn_does_not_end_a_reply() {
    let given = parts("So <|done|>.", "", &[call("note", json!({"text": "<|done|>"}))]);
    let encoder = JSON_IN_TAGS.encoder(&[]);
    let reply = encoder.tokenizer.decode_with_special_tokens(&trained(&encoder, &given).unwrap().reply);
    assert!(reply.ends_with("</tool_call><|done|>"), "{reply}");
}

#[test]
fn headers_and_calls_are_trained_although_the_template_rewrites_earlier_turns() {
    // It drops a call's reasoning once an answer follows.
    let template = r#"{% for m in messages %}{% if m.role != 'assistant' %}{{ m.content }}{% else %}
        {%- if m.thinking and (loop.last or messages[-1].role == 'tool') %}<|model|><|on|>analysis<|text|>{{ m.thinking }}<|over|>{% endif %}
        {%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|model|> to={{ f.name }}<|text|>{{ f.arguments | tojson }}<|wait|>
        {%- else %}<|model|><|on|>final<|text|>{{ m.content }}<|done|>{% endif %}{% endif %}{% endfor %}
        {{- '<|model|>' if add_generation_prompt }}"#;
    let encoder = encoder_for_published(template, &[]);
    let call =
        json!({"role": "assistant", "thinking": "R", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]});
    let side = json!([call, {"role": "tool", "content": "T"}, {"role": "assistant", "content": "A"}]);

    let texts =
        trained_texts(&encoder, json!({"prompt": [{"role": "user", "content": "Q"}], "completion": side})).unwrap();
    assert!(texts[0].ends_with("T<|model|>«<|on|>final<|text|>A<|done|>»"), "{texts:?}");

    // A side of a pair is one sequence, even if that takes the reasoning from an earlier reply.
    let more = [json!({"role": "user", "content": "U"}), json!({"role": "assistant", "content": "B"})];
    let side = [side.as_array().unwrap().as_slice(), &more].concat();
    let row = json!({"prompt": [{"role": "user", "content": "Q"}], "chosen": side, "rejected": side});
    let row = crate::data::row::read_pair(row.as_object().unwrap().clone(), 1, None).unwrap();
    let encoded = encoder.encode_row(&row).unwrap();
    let sequence = encoded.sequences().next().unwrap();
    let trained_ids: Vec<_> = sequence.trained().map(|position| sequence.id(position)).collect();
    assert_eq!(
        encoder.tokenizer.decode_with_special_tokens(&trained_ids),
        " to=f<|text|>{}<|wait|><|on|>final<|text|>A<|done|><|on|>final<|text|>B<|done|>"
    );
}

#[test]
fn an_answer_follows_its_tools_result_in_the_turn_that_the_template_gives_it() {
    let template = "{% for m in messages %}{{ m.content }}{{ '<|done|>' if loop.last }}{% endfor %}";
    let row = json!({"messages": [{"role": "tool", "content": "T"}, {"role": "assistant", "content": "A"}]});
    assert_eq!(trained_texts(&encoder_for_published(template, &[]), row).unwrap(), ["T«A<|done|>»"]);
}

#[test]
fn a_developer_is_the_system_where_the_template_has_no_such_role() {
    let prompt = |template: &str, roles: &[&str]| {
        let messages = roles.iter().map(|role| message(role, &role[..1])).collect();
        let template = format!("{{% for m in messages %}}{template}{{{{ m.content }}}};{{% endfor %}}");
        encoder_for_published(&template, &[]).conversation_text(messages, &TemplateInput::default()).unwrap()
    };
    assert_eq!(prompt("{{ m.role }}:", &["developer", "user"]), "system:d;user:u;");
    assert_eq!(prompt("{{ m.role }}:", &["system", "developer", "user"]), "system:s\n\nd;user:u;");
    assert_eq!(prompt("{{ '!' if m.role == 'developer' }}", &["system", "developer", "user"]), "s;!d;u;");
}

#[test]
fn reward_training_needs_no_reply_even_if_the_template_does() {
    let blank = Content::Pair { system: None, prompt: "Q".into(), completion: String::new() };
    assert!(THINKING_PARTS.encoder(&[]).encode(&blank).is_err());

    let encoder = THINKING_PARTS.encoder(&["objective=grpo", "rewards=[json]"]);
    let encoded = encoder.encode(&blank).unwrap();
    let sequence = encoded.sequences().next().unwrap();
    assert_eq!(sequence.ids()[..sequence.reply().start], encoder.prompt("Q", &Default::default()).unwrap());
}

/// Run it with `TEMPLATES` set to a folder of models' own `.jinja` files, such as TRL's `chat_templates`.
#[test]
#[ignore = "it needs templates that are not in this project"]
fn published_templates_give_the_parts_back() {
    let arguments =
        json!({"count": -7, "is_late": false, "items": [{"a": "b", "c": [1.5]}], "text": "7 'é', \"ok\"\nno"});
    let calls = [call("note", arguments), call("get-time", json!({}))];

    let mut failures = Vec::new();
    for entry in fs::read_dir(env::var("TEMPLATES").unwrap()).unwrap() {
        let path = entry.unwrap().path();
        let encoder =
            encoder_for_published(&fs::read_to_string(&path).unwrap(), &["template_args={enable_thinking: true}"]);
        let format = &encoder.reply_format;

        let reasoning = if format.has_thought_of_family() { "Let me see.\nYes." } else { "" };
        let mut replies = vec![parts("", "So, <b>.", &[]), parts(reasoning, "{\"a\": 1}", &[])];
        if let Some(call_format) = &format.calls {
            replies.push(parts(reasoning, "", &calls[..1]));
            if call_format.between.is_some() {
                replies.push(parts(reasoning, "One moment.", &calls));
            }
        }
        println!("{}: reasoning {}, calls {}", path.display(), !reasoning.is_empty(), format.calls.is_some());

        for given in replies {
            match rendered_and_read(&encoder, &given) {
                Ok(found) if found == given => {}
                found => failures.push(format!("{}: {:?}", path.display(), found.map_err(|error| error.to_string()))),
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

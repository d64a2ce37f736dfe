//! Tests which tokens of a row are trained, with chat templates of many kinds and with none.

use serde_json::{Value, json};

use super::{content_of, encoder, error_text, marked_text, pair, render_masks};
use crate::data::{Content, DataRow, row::RowIssue};

fn two_turns() -> Value {
    json!({"conversations": [
        {"from": "system", "value": "S"}, {"from": "human", "value": "1"}, {"from": "gpt", "value": "2"},
        {"from": "human", "value": "3"}, {"from": "gpt", "value": "5"},
    ]})
}

#[test]
fn each_reply_is_trained_after_the_prompt_that_inference_would_give() {
    let each = |body: &str, end: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}{end}");
    let open = "{% if add_generation_prompt %}a:{% endif %}";
    for (quirk, template, expected) in [
        (
            "none",
            each("{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>;", open),
            &["s:S$;u:1$;a:[2$];u:3$;a:[5$]"][..],
        ),
        (
            "only the last reply has its thinking",
            each(
                "{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}(){% endif %}{{ m.content }}<|im_end|>",
                open,
            ),
            &["s:S$u:1$a:[()2$]", "s:S$u:1$a:2$u:3$a:[()5$]"],
        ),
        (
            "the system prompt goes into the last message, if that is the user's",
            each(
                "{% if m.role == 'user' %}({% if loop.last %}{{ messages[0].content }}/{% endif %}{{ m.content }}){% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}",
                "",
            ),
            &["(S/1)[2$]", "(1)2$(S/3)[5$]"],
        ),
        (
            "the text is closed by another token",
            each(
                "{{ m.role[0] }}:{{ m.content }}<|im_start|>;",
                "{% if add_generation_prompt %}a:{% else %}{{ eos_token }}{% endif %}",
            ),
            &["s:S^;u:1^;a:[2^];u:3^;a:[5^]"],
        ),
    ] {
        let masks = render_masks(&encoder(Some(&template), &[]).unwrap(), two_turns());
        assert_eq!(masks.texts, expected, "{quirk}");
        assert_eq!(masks.omitted, [""; 0], "{quirk}");
    }

    let ignores_system = each("{% if m.role != 'system' %}{{ m.content }}<|im_end|>{% endif %}", "");
    assert_eq!(
        render_masks(&encoder(Some(&ignores_system), &[]).unwrap(), two_turns()).omitted,
        ["the system message"]
    );
}

#[test]
fn a_conversation_that_is_rendered_once_is_one_sequence() {
    let template = "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}(){% endif %}\
        {{ m.content }}<|im_end|>;{% endfor %}{% if add_generation_prompt %}a:{% endif %}";
    let stable = template.replace("loop.last and ", "");
    for (template, settings, expected) in [
        (template, &["conversations=contents"][..], "s:S$;u:1$;a:[2$];u:3$;a:()[5$];"),
        (template, &["conversations=turns"], "s:S$;u:1$;a:[2$];u:3$;a:[()5$;]"),
        (template, &["conversations=turns", "train_on_inputs=true"], "s[:S$;u:1$;a:2$;u:3$;a:()5$;]"),
        (stable.as_str(), &["conversations=turns"], "s:S$;u:1$;a:[()2$;]u:3$;a:[()5$;]"),
    ] {
        render_masks(&encoder(Some(template), settings).unwrap(), two_turns()).assert_complete(&[expected]);
    }
}

#[test]
fn no_token_spans_a_prompt_and_a_reply_that_are_tokenized_apart() {
    let row = json!({"prompt": "a ", "completion": "train"});
    let texts = |settings: &[&str]| render_masks(&encoder(None, settings).unwrap(), row.clone()).texts;
    assert_eq!(texts(&["chat_template=none"]), ["<s>a[ train$]"]);
    assert_eq!(texts(&["chat_template=none", "tokenize_apart=true"]), ["<s>a [train$]"]);
}

#[test]
fn tools_reach_the_template_as_python_would_write_them() {
    let template = "{{ strftime_now('%d %b %Y') }} {{ tools | tojson }}{% for m in messages %}{{ m.content.strip() }}\
        {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ 'name' in m }}<|im_end|>{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": "{\"b\": \"<é>\", \"a\": [1, 2.5]}"}});
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "4"}, "2"], "name": null}, {"role": "assistant", "content": null, "tool_calls": [call]}]);
    let row = json!({"messages": messages, "tools": "[{\"name\": \"f\"}]"});

    let found = render_masks(&encoder(Some(template), &[]).unwrap(), row).texts;
    assert_eq!(
        found,
        [r#"26 Jul 2024 [{"name": "f"}]42False$[{"name": "f", "arguments": {"b": "<é>", "a": [1, 2.5]}}False$]"#]
    );
}

#[test]
fn json_in_a_template_has_pythons_numbers_and_layout() {
    let template = "{{ tools | tojson(indent=1) }};{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";
    let row = json!({"messages": [{"role": "assistant", "content": "a"}], "tools": [{"x": [1e-5, 1e16, 0.0001, 2.0, 3], "y": {}}]});
    let expected = "[\n {\n  \"x\": [\n   1e-05,\n   1e+16,\n   0.0001,\n   2.0,\n   3\n  ],\n  \"y\": {}\n }\n]";
    let found = render_masks(&encoder(Some(template), &[]).unwrap(), row).texts;
    assert_eq!(found, [format!("{expected};[a$]")]);
}

#[test]
fn a_messages_other_fields_are_honoured_or_reported() {
    let template = "{{ messages[0].role[0] }};{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}<|im_end|>{% endfor %}";
    let encoder = encoder(Some(template), &[]).unwrap();
    let user_message = json!({"role": "user", "content": "1"});
    let row = json!({"prompt": null, "messages": [
        {"role": "assistant", "content": "0"}, user_message, {"role": "assistant", "content": "2", "weight": 0},
        user_message, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}, "reasoning_content": "why"},
    ]});
    let masks = render_masks(&encoder, row);
    assert_eq!(masks.texts, ["a;0$1$2$1$[f$]"]);
    assert_eq!(masks.omitted, ["reasoning"]);

    let row = json!({"messages": null, "prompt": [user_message], "completion": "2"});
    assert_eq!(render_masks(&encoder, row).texts, ["u;1$[2$]"]);

    let issues = |content| encoder.encode(&content).unwrap().issues;
    assert_eq!(issues(pair("a", " ")), [RowIssue::EmptyReply]);
}

#[test]
fn a_bos_or_stop_token_that_a_row_has_already_is_not_added_again() {
    let plain = encoder(None, &["chat_template=none"]).unwrap();
    assert_eq!(render_masks(&plain, json!({"text": "<s>1<|im_end|>"})).texts, ["<s>[1$]"]);
    assert_eq!(render_masks(&plain, json!({"prompt": "1", "completion": "2<|im_end|>"})).texts, ["<s>1[2$]"]);
    assert_eq!(plain.encode(&pair("<s>1", "2")).unwrap().issues, [RowIssue::DuplicateBosOrStop]);
}

#[test]
fn reasoning_after_a_prompt_that_has_closed_it_is_refused() {
    let template = "{% for m in messages %}{% if m.role == 'assistant' %}({{ m.thinking }}){% endif %}{{ m.content }}<|im_end|>{% endfor %}{{ '()' if add_generation_prompt }}";
    let row = json!({"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2", "thinking": "why"}]});

    let encoder = encoder(Some(template), &[]).unwrap();
    assert!(error_text(encoder.encode(&content_of(&row))).contains("thinking turned off"));
}

#[test]
fn without_a_template_text_is_joined_and_ended() {
    let plain = encoder(None, &["chat_template=none"]).unwrap();
    assert_eq!(render_masks(&plain, json!({"prompt": "1+1=", "completion": "2"})).texts, ["<s>1+1=[2$]"]);
    assert_eq!(
        render_masks(&encoder(None, &["max_seq_length=3"]).unwrap(), json!({"text": "1;2;3".repeat(100_000)})).texts,
        ["<s>[1;]"]
    );
    assert!(plain.encode(&Content::Chat { messages: Vec::new(), tools: None, first_trained: 0 }).is_err());
}

#[test]
fn a_template_that_never_ends_is_stopped() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}";
    let growing = |step: &str| {
        let looped = endless.replacen("{% endfor", &format!("{{%- set ns.s = {step} -%}}{{% endfor"), 1);
        format!("{{% set ns = namespace(s='ab') %}}{looped}")
    };

    for template in [endless.into(), growing("ns.s ~ ns.s"), growing("ns.s + 'x'")] {
        assert!(error_text(encoder(Some(&template), &[])).contains("does not end"), "{template}");
    }
}

#[test]
fn shortening_takes_the_ends_of_prompts_and_replies() {
    let template = "{% for m in messages %}{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' }}{% endfor %}";
    let encoder = encoder(Some(template), &["max_seq_length=8", "long_rows=shorten"]).unwrap();
    let long = "1;2;3;4;5;".repeat(9);
    let shortened = |turns: &[&str]| {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages: Vec<_> = roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text})).collect();
        render_masks(&encoder, json!({"messages": messages})).texts
    };

    assert_eq!(shortened(&[&long, "7"]), ["1;2;3;[7$]"]);
    assert_eq!(shortened(&["7;", &long]), ["7;[1;2;3;]"]);
    assert_eq!(shortened(&[&long, &long]), ["1;2;[1;2;]"]);
    assert_eq!(shortened(&[";", "7", &long, "8", ";", "9"]), [";[7$]1;2[8$]"]);

    // The longer reply decides how much of the prompt both sides keep.
    let row = DataRow { rejected: Some(pair(&long, "8;")), ..DataRow::new(pair(&long, "7"), 1) };
    let encoded = encoder.encode_row(&row).unwrap();
    assert_eq!(marked_text(&encoder, encoded.sequences().next().unwrap()), "1;2;3[7$]");
    assert_eq!(marked_text(&encoder, encoded.rejected().unwrap()), "1;2;3[8;$]");
}

//! Tests that templates render as in transformers, that no reply is shortened in silence, and that tokenizers give
//! transformers' ids.

use std::path::Path;

use serde_json::{Value, json};

use super::{content_of, encoder, error_text, render_masks};
use crate::{
    data::template::{ChatTemplate, Ending},
    files::{Repo, read_json, write_json},
    model::Tokenizer,
    report::Silent,
    testing::case,
};

#[test]
fn expressions_give_what_jinja_gives_in_python() {
    for (expression, expected) in [
        (
            "[none is iterable, 'a' is sequence, {} is sequence, none is sequence, 1 is iterable]",
            "[False, True, True, False, False]",
        ),
        (r#""it's a-b".title() ~ '{% set a.b = 1 %}'"#, "It'S A-B{% set a.b = 1 %}"),
        ("'%s=%03d' % ('a', 7) ~ '!'", "a=007!"),
        ("'%s' % [1] ~ '%d' % 'abc'.count('b')", "[1]1"),
        ("[x % 2, x % 4 * 2, 2 * x % 4, x % -2]", "[1, 6, 2, -1]"),
        (
            "'a.b.c'.rsplit('.', 1) + 'a b  c '.split(None, 1) + 'a,b,c'.split(',', maxsplit=1)",
            "['a.b', 'c', 'a', 'b  c ', 'a', 'b,c']",
        ),
        (
            "'abc'.removeprefix('a').removesuffix('x') ~ 'a=b=c'.partition('=')[2] ~ 'a=b=c'.rpartition('=')[0]",
            "bcb=ca=b",
        ),
        ("['éab'.index('b'), 'abab'.find('a', 1), 'abab'.rindex('a'), [4, 5].index(5)]", "[2, 2, 2, 1]"),
        ("'-5'.zfill(4) ~ 'a'.ljust(2, '.') ~ 'a'.rjust(2) ~ 'a'.center(4, '*') ~ 'aB'.swapcase()", "-005a. a*a**Ab"),
    ] {
        let variables = json!({"x": 7}).as_object().unwrap().clone();
        let template = ChatTemplate::new(&format!("{{{{ {expression} }}}}"), None, variables, crate::data::now());
        assert_eq!(template.unwrap().render(&[], None, Ending::LastMessage).unwrap(), expected, "{expression}");
    }
}

#[test]
fn white_space_is_trimmed_as_jinja_trims_it() {
    for (source, expected) in [
        ("a{% raw %}\n{% endraw %}b", "a\nb"),
        ("a\n  {%raw%}\n {{ b }}\n  {% endraw %}\nc", "a\n\n {{ b }}\nc"),
        ("a{% raw %}  {% endraw %}b{% raw %}{% endraw %}", "a  b"),
        ("a {%- raw -%}\n b {%- endraw +%}\nc", "ab\nc"),
        ("{% set raw = 1 %}{% if raw %}\na{% endif %}", "a"),
        ("{% if true %}\ra\r\nb\r  {% endif %}\r", "a\nb\n"),
    ] {
        let template = ChatTemplate::new(source, None, Default::default(), crate::data::now()).unwrap();
        assert_eq!(template.render(&[], None, Ending::LastMessage).unwrap(), expected, "{source:?}");
    }
}

#[test]
fn text_that_a_template_drops_from_any_place_is_reported() {
    let omitted = |written: &str, prompt: &str, completion: &str| {
        let template = format!("{{% for m in messages %}}{{{{ {written} }}}}<|im_end|>{{% endfor %}}");
        let row = json!({"prompt": prompt, "completion": completion});
        render_masks(&encoder(Some(&template), &[]).unwrap(), row).omitted
    };

    let without_aside = "m.content.replace('(so)', '')";
    for reply in ["one (so) two", "(so) two", "one (so)"] {
        assert_eq!(omitted(without_aside, "so", reply), ["a part of an assistant message"]);
    }
    assert_eq!(omitted(without_aside, "one (so) two", "so"), ["a part of a user message"]);
    assert_eq!(omitted("m.content.replace('*', '')", "one", "2 * 3"), ["a part of an assistant message"]);

    for written in ["m.content | trim", "m.content | tojson", "m.content | indent(2)"] {
        assert_eq!(omitted(written, " \"é\"\n\tb ", "a\\b\n\n😀 "), [""; 0], "{written}");
    }
}

#[test]
fn a_value_that_holds_itself_or_nests_without_end_is_refused() {
    for assignment in ["{% set ns.a = ns %}", "{% for i in range(20000) %}{% set ns.a = [ns.a] %}{% endfor %}"] {
        let source = format!("{{% set ns = namespace(a=[]) %}}{assignment}{{{{ ns.a | tojson }}}}");
        let template = ChatTemplate::new(&source, None, Default::default(), crate::data::now()).unwrap();
        assert!(template.render(&[], None, Ending::LastMessage).unwrap_err().to_string().contains("does not end"));
    }
}

#[test]
fn a_template_that_would_overflow_the_stack_is_refused() {
    let long = |link: &str| format!("{{{{ 1{} }}}}", link.repeat(20_000));
    let branches = format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(20_000));
    for template in [long("+1"), long("|abs"), long("[0]"), long(" and 1"), branches] {
        assert!(error_text(encoder(Some(&template), &[])).contains("more than 1000"));
    }
    // Just under the limits, it compiles on a thread with an ordinary stack.
    for link in ["+1", "|abs", "~1"] {
        let template = format!("{{{{ 1{} }}}}{{{{ messages[-1].content }}}}", link.repeat(490));
        assert!(encoder(Some(&template), &[]).is_ok());
    }
}

#[test]
fn reasoning_that_a_template_drops_is_trained_all_the_same() {
    let template = |opening: &str| {
        let turns = "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1].strip() }}<|im_end|>{% endfor %}";
        encoder(Some(&format!("{turns}{{{{ 'a:{opening}' if add_generation_prompt }}}}")), &[]).unwrap()
    };
    let inline = json!({"prompt": "1", "completion": "<think>\n2\n</think>\n\n3"});
    let apart = json!({"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "content": "3", "reasoning": "2"}]});

    assert_eq!(render_masks(&template(""), inline.clone()).texts, ["u:1$a:[<think>\n2\n</think>\n\n3$]"]);
    for row in [&inline, &apart] {
        render_masks(&template("<think>\\n"), row.clone()).assert_complete(&["u:1$a:<think>\n[2\n</think>\n\n3$]"]);
    }
    assert_eq!(render_masks(&template(""), apart).omitted, ["reasoning"]);

    assert!(template("<think></think>").encode(&content_of(&inline)).is_err());
    let plain = json!({"prompt": "1", "completion": "3"});
    render_masks(&template("<think>"), plain).assert_complete(&["u:1$a:<think>[</think>\n\n3$]"]);
}

#[test]
fn a_tool_call_is_written_in_the_templates_own_form_or_refused() {
    let template = |calls: &str| {
        encoder(Some(&format!("{{% for m in messages %}}{{{{ m.content }}}}{calls}<|im_end|>{{% endfor %}}")), &[])
            .unwrap()
    };
    let row = |arguments: Value, count: usize| {
        let calls = vec![json!({"function": {"name": "f", "arguments": arguments}}); count];
        json!({"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "tool_calls": calls}]})
    };
    let each = |text: &str| template(&format!("{{% for c in m.tool_calls %}}{{{{ {text} }}}}{{% endfor %}}"));

    for (written, from_text) in [
        ("'' + c.function.arguments", r#"{"a":1}"#),
        ("c.function.arguments", r#"{"a":1}"#),
        ("c.function.arguments | tojson", r#"{"a": 1}"#),
    ] {
        render_masks(&each(written), row(json!(r#"{"a":1}"#), 1)).assert_complete(&[&format!("1$[{from_text}$]")]);
        assert_eq!(render_masks(&each(written), row(json!({"a": 1}), 1)).texts, [r#"1$[{"a": 1}$]"#]);
    }

    for (calls, count) in [("", 1), ("{{ m.tool_calls[0].function.name if m.tool_calls }}", 2)] {
        let content = content_of(&row(json!({}), count));
        assert!(error_text(template(calls).encode(&content)).contains("leaves a tool call out"));
    }
}

/// A SentencePiece tokenizer in the layout that older converters wrote, with these other files beside it.
fn tokenizer(files: Value) -> crate::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    let special = |id: u32, content: &str| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let description = json!({
        "added_tokens": [special(0, "<s>"), special(1, "</s>")],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
        "model": {"type": "BPE", "vocab": {"<s>": 0, "</s>": 1, "▁": 2, "a": 3, "▁a": 4}, "merges": ["▁ a"]},
    });
    write_json(&folder.path().join("tokenizer.json"), &description).unwrap();
    for (name, contents) in files.as_object().unwrap() {
        let text = contents.as_str().map_or(contents.to_string(), Into::into);
        crate::files::write_atomic(&folder.path().join(name), text).unwrap();
    }
    Tokenizer::open(&Repo::Folder(folder.path().into()), 100, &Silent)
}

#[test]
fn a_tokenizer_follows_its_config_as_in_transformers() {
    // The text is `▁a` (4), `</s>` (1), and then `a` (3) or `▁a`. `<e>` (5) is a token only if the config adds it.
    let ids = |config: Value| {
        let tokenizer = tokenizer(json!({"tokenizer_config.json": config})).unwrap();
        tokenizer.inner.encode("a</s>a<e>", false).unwrap().get_ids().to_vec()
    };
    let llama = |key: &str, value: Value| json!({"tokenizer_class": "LlamaTokenizerFast", key: value});
    assert_eq!(ids(llama("legacy", json!(false))), [4, 1, 3]);
    assert_eq!(ids(llama("legacy", json!(true))), [4, 1, 4]);
    assert_eq!(ids(llama("add_prefix_space", json!(false))), [3, 1, 3]);
    assert_eq!(ids(llama("added_tokens_decoder", json!({"5": {"content": "<e>", "special": true}}))), [4, 1, 3, 5]);
    assert_eq!(ids(llama("eos_token", json!("<e>"))), [4, 1, 3, 5]);

    let eos = |config: Value| {
        tokenizer(json!({"tokenizer_config.json": config, "special_tokens_map.json": {"eos_token": "<s>"}}))
            .unwrap()
            .stops
    };
    assert_eq!(eos(json!({"eos_token": "</s>"})), [0]);
    assert_eq!(eos(json!({"eos_token": "</s>", "added_tokens_decoder": {}})), [1]);

    let files = json!({"chat_template.jinja": "A", "additional_chat_templates/tool_use.jinja": "B"});
    assert_eq!(tokenizer(files).unwrap().tool_template.as_deref(), Some("B"));
}

#[test]
fn a_post_processor_without_its_special_tokens_is_an_error() {
    let mut description: Value = read_json(&Path::new(&case("models/llama")).join("tokenizer.json")).unwrap();
    description["post_processor"]["special_tokens"] = json!({});
    let message = error_text(tokenizer(json!({"tokenizer.json": description})));
    assert!(message.contains("its post-processor adds `<s>`"), "{message}");
}

//! Tests that what Python, pandas and Label Studio write is read for what it means.

use serde_json::{Value, json};

use super::{content_of, error_text, pair, read};
use crate::data::{Content, row::parse_python};

/// The content of the one row of a table with these columns.
fn read_cells(columns: &[(&str, &str)]) -> crate::Result<Content> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(columns.iter().map(|(name, _)| name)).unwrap();
    table.write_record(columns.iter().map(|(_, cell)| cell)).unwrap();
    Ok(read("a.csv", table.into_inner().unwrap())?.remove(0).content)
}

#[test]
fn pythons_constants_are_read_in_json() {
    let rows = [
        r#"{"prompt": "NaN \" NaN \\", "completion": -Infinity, "system": NaN, "scores": [NaN,Infinity, 1e-3]}"#,
        r#"{'prompt': "it's", 'completion': 'a\nb', 'system': None}"#,
    ];
    for (name, text) in [("a.jsonl", rows[0].to_owned()), ("a.json", format!("[{}]", rows[0]))] {
        assert_eq!(read(name, text).unwrap()[0].content, pair("NaN \" NaN \\", "-Infinity"), "{name}");
    }
    assert_eq!(read("a.jsonl", rows[1]).unwrap()[0].content, pair("it's", "a\nb"));

    assert!(error_text(read("a.jsonl", r#"{"prompt": "a", "completion": NaN}"#)).contains("`completion` is empty"));
    assert!(error_text(read("a.jsonl", r#"{"prompt": "a", "completion": NaNa}"#)).contains("is not JSON"));
}

#[test]
fn pythons_notation_is_parsed_as_python_wrote_it() {
    for (text, expected) in [
        (r#"['a\'"\\\n', "é\xa0\u200b\U0001f600", "\ud83d\ude00\/"]"#, json!(["a'\"\\\n", "é\u{a0}\u{200b}😀", "😀/"])),
        ("[(1, -2.5e-07), True, None, nan, {3: False,},]", json!([[1, -2.5e-7], true, null, null, {"3": false}])),
        ("[{'a': array(['x', 'y'],\n      dtype=object)}\n {'a': np.int64(3)}]", json!([{"a": ["x", "y"]}, {"a": 3}])),
        ("[list(['a']) array([], dtype=float64)]", json!([["a"], []])),
    ] {
        assert_eq!(parse_python(text).unwrap(), expected);
    }

    for (text, expected) in [
        ("[{'a': 1} ... {'a': 2}]", "numpy has written `...`"),
        ("{'a': 1, 'a': 2}", "in one object twice"),
        ("[open('a')]", "`open` stands where a value should"),
        ("['a", "cut off"),
        (&"[".repeat(100_000), "nests more than"),
    ] {
        assert!(error_text(parse_python(text)).contains(expected), "{expected}");
    }
}

#[test]
fn messages_in_a_cell_are_read_as_messages() {
    let user = json!({"role": "user", "content": "1"});
    let reply = json!({"role": "assistant", "content": "2"});
    let chat = content_of(&json!({"messages": [user, reply]}));
    let apart = content_of(&json!({"prompt": [user], "completion": [reply]}));

    let numpy = "[{'content': '1', 'role': 'user', 'tool_calls': None}\n {'content': '2', 'role': 'assistant'}]";
    assert_eq!(read_cells(&[("messages", numpy)]).unwrap(), chat);
    assert_eq!(read_cells(&[("text", numpy)]).unwrap(), chat);

    let python_prompt = "[{'from': 'human', 'value': '1'}]";
    for (prompt, completion) in [
        (json!([user]).to_string().as_str(), json!([reply]).to_string().as_str()),
        (python_prompt, "[{'from': 'gpt', 'value': '2'}]"),
        (python_prompt, "2"),
        ("1", "[{'role': 'assistant', 'content': '2'}]"),
        ("1", numpy),
        (python_prompt, numpy),
    ] {
        assert_eq!(read_cells(&[("prompt", prompt), ("completion", completion)]).unwrap(), apart, "{completion}");
    }

    let history = read_cells(&[("instruction", "3"), ("output", "4"), ("history", "[('1', '2')]")]).unwrap();
    assert_eq!(history, content_of(&json!({"instruction": "3", "output": "4", "history": [["1", "2"]]})));

    let cut = read_cells(&[("prompt", "[{'role': 'user', 'content': 'Once upon"), ("completion", "2")]);
    assert!(error_text(cut).contains("`prompt` begins as a list of messages, but it is cut off"));
}

#[test]
fn a_text_that_is_only_like_messages_stays_a_text() {
    let dialogue = r#"[{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]"#;
    for (prompt, completion) in [
        ("Write a dialogue.", dialogue),
        (dialogue, "polite"),
        (r#"[{"role": "user", "content": "1"}] Is this valid?"#, "Yes."),
        ("List the staff.", r#"[{"role": "cook", "content": "Ann"}]"#),
        ("[{'a': 1}]", "[1, 2"),
    ] {
        assert_eq!(read_cells(&[("prompt", prompt), ("completion", completion)]).unwrap(), pair(prompt, completion));
    }
}

#[test]
fn a_tools_result_is_joined_only_if_it_is_parts_of_text() {
    let text_of = |message: Value| {
        let Content::Chat { messages, .. } = content_of(&json!({"messages": [message]})) else { panic!() };
        messages[0]["content"].clone()
    };
    for (result, expected) in [
        (json!(["a", "b"]), r#"["a", "b"]"#),
        (json!([]), "[]"),
        (json!([{"title": "a", "text": "b"}]), r#"[{"title": "a", "text": "b"}]"#),
        (json!([{"type": "text", "text": "b", "page": 2}]), r#"[{"type": "text", "text": "b", "page": 2}]"#),
        (json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), "ab"),
    ] {
        assert_eq!(text_of(json!({"role": "tool", "content": result})), expected);
        assert_eq!(text_of(json!({"role": "user", "content": [{"type": "tool_result", "content": result}]})), expected);
    }
}

fn read_task(data: Value, annotations: Value) -> crate::Result<Content> {
    let task = json!([{"id": 1, "annotations": annotations, "data": data, "project": 3}]);
    Ok(read("a.json", task.to_string())?.remove(0).content)
}

#[test]
fn a_task_of_label_studio_is_its_input_and_its_answer() {
    let choice = |control: &str, label: &str| json!({"from_name": control, "to_name": "text", "type": "choices", "value": {"choices": [label]}});
    let good = json!({"result": [choice("mood", "good")]});
    let bad = json!({"result": [choice("mood", "bad")]});
    let text = json!({"text": "1", "page": 7});

    for annotations in [
        json!([good, good]),
        json!([{"result": [], "was_cancelled": true}, good]),
        json!([bad, {"result": good["result"], "ground_truth": true}]),
    ] {
        assert_eq!(read_task(text.clone(), annotations).unwrap(), pair("1", "good"));
    }
    let typed = json!({"from_name": "reply", "to_name": "box", "type": "textarea", "value": {"text": ["2"]}});
    assert_eq!(read_task(json!({"mail": "1"}), json!([{"result": [typed]}])).unwrap(), pair("1", "2"));

    for (annotations, expected) in [
        (json!([]), "`completion` is empty"),
        (json!([good, bad]), "disagree"),
        (json!([{"result": [choice("mood", "a"), choice("topic", "b")]}]), r#"{prompt: "text", completion: "mood"}"#),
        (json!([{"result": [{"from_name": "names", "type": "labels", "value": {"start": 0}}]}]), "type `labels`"),
    ] {
        let message = error_text(read_task(text.clone(), annotations));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn advice_names_only_columns_that_can_hold_the_rows() {
    let messages = json!([{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]);
    for (row, expected) in [
        (json!({"status": "done", "fields": {"a": "1"}, "votes": [2], "owner": "x"}), "{prompt: …, completion: …}"),
        (json!({"source": "web", "chat": messages}), r#"{messages: "chat"}"#),
        (json!({"tags": [], "query": "1", "reply": "2"}), r#"{prompt: "query", completion: "reply"}"#),
        (json!({"created_at": "May", "said": "1", "meant": "2"}), r#"{prompt: "said", completion: "meant"}"#),
    ] {
        let message = error_text(read("a.jsonl", row.to_string()));
        assert!(message.contains(&format!("columns: {expected}")), "{message}");
    }
}

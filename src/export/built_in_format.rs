//! Builds the prompt format into an exported model's chat template, which is all of it that other programs read.
//!
//! Some lines of Jinja go before the template that was trained. They give it the arguments and the system prompt that a
//! caller leaves out, and put each of the user's messages into the form of the `prompt_template`.

use serde_json::Value;

use crate::data::{Encoder, Frame, MessageForm};

/// The chat template `source`, with the rest of the encoder's prompt format built in.
pub fn with_format(source: &str, encoder: &Encoder) -> String {
    let mut statements = Vec::new();
    for (name, value) in &encoder.template_args {
        if is_variable(name) {
            statements.push(format!("if {name} is not defined"));
            statements.push(format!("set {name} = {}", literal(value)));
            statements.push("endif".into());
        }
    }
    if let Some(frame) = frame_to_apply(&encoder.form) {
        statements.extend(framing_statements(&frame, &encoder.form));
    }
    if let Some(system_prompt) = &encoder.system_prompt {
        statements.push("if not messages or messages[0]['role'] not in ['system', 'developer']".into());
        statements
            .push(format!("set messages = [{{'role': 'system', 'content': {}}}] + messages", string(system_prompt)));
        statements.push("endif".into());
    }

    // Chat templates are rendered with `trim_blocks`, which removes these line breaks.
    let lines: String = statements.iter().map(|statement| format!("{{% {statement} %}}\n")).collect();
    lines + source
}

/// What a template can put around a user's message, unless that is nothing. It cannot take several fields from one.
///
/// A frame is the fixed texts of a `prompt_template`: before its first field, between its fields, and after its last.
pub fn frame_to_apply(form: &MessageForm) -> Option<Frame> {
    form.frame_of_plain_message().filter(|Frame(texts)| texts[..] != ["", ""])
}

/// The Jinja statements that put the frame around each of the user's messages that is not yet in one of the forms.
fn framing_statements(Frame(texts): &Frame, form: &MessageForm) -> Vec<String> {
    let framed: Vec<_> = texts.iter().map(|text| string(text)).collect();
    let framed = framed.join(" + user_text + ");

    // Another frame counts only if it has more than the spaces and punctuation that any message might have.
    let mut signs_of_form = vec![has_frame(texts)];
    for frame in form.frames() {
        if frame.is_distinctive() && frame.0 != *texts {
            signs_of_form.push(has_frame(&frame.0));
        }
    }
    let is_in_form = signs_of_form.join(" or ");

    vec![
        "set formed = namespace(messages=[])".into(),
        "for turn in messages".into(),
        "set user_text = turn['content'] if turn['role'] == 'user' else none".into(),
        // Some servers give every content as a list of parts.
        "if user_text and user_text is not string and user_text | length == 1 and 'text' in user_text[0]".into(),
        "set user_text = user_text[0]['text']".into(),
        "endif".into(),
        format!("if user_text is string and not ({is_in_form})"),
        format!("set formed.messages = formed.messages + [{{'role': 'user', 'content': {framed}}}]"),
        "else".into(),
        "set formed.messages = formed.messages + [turn]".into(),
        "endif".into(),
        "endfor".into(),
        "set messages = formed.messages".into(),
    ]
}

/// The condition that `user_text` has the texts of a frame.
fn has_frame(texts: &[String]) -> String {
    let mut conditions = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        if index == 0 {
            conditions.push(format!("user_text.startswith({})", string(text)));
        } else if index + 1 == texts.len() {
            conditions.push(format!("user_text.endswith({})", string(text)));
        } else {
            conditions.push(format!("{} in user_text", string(text)));
        }
    }
    format!("({})", conditions.join(" and "))
}

fn is_variable(name: &str) -> bool {
    let begins_well = name.starts_with(|first: char| !first.is_ascii_digit());
    begins_well && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

/// A text as a Jinja string. JSON's escapes are Jinja's too.
fn string(text: &str) -> String {
    Value::from(text).to_string()
}

/// A JSON value as a Jinja expression.
fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::Array(items) => format!("[{}]", items.iter().map(literal).collect::<Vec<_>>().join(", ")),
        Value::Object(entries) => {
            let entries: Vec<_> =
                entries.iter().map(|(key, value)| format!("{}: {}", string(key), literal(value))).collect();
            format!("{{ {} }}", entries.join(", "))
        }
        Value::Bool(_) | Value::Number(_) | Value::String(_) => value.to_string(),
    }
}

//! Converts chat messages, as other tools write them, to the form that chat templates expect: a known role, text
//! content, and tool calls in OpenAI's layout.

use serde_json::{Value, json};

use super::cells::{Record, as_flag, cell_text, is_null_or_empty_list, parse_if_text};
use crate::{
    data::template::dumps,
    error::{Result, bail, input_error},
    text::quote,
};

/// The keys that may hold a message's role: OpenAI's, then ShareGPT's.
pub const ROLE_KEYS: [&str; 2] = ["role", "from"];
/// The keys that may hold a message's text: OpenAI's, then ShareGPT's.
pub const CONTENT_KEYS: [&str; 2] = ["content", "value"];
/// The keys that may hold a reply's reasoning.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// The roles of a reply whose content is its tool calls.
const CALL_ROLES: [&str; 2] = ["function_call", "tool_call"];
/// The keys that leave a reply out of the loss when they are false or 0.
const TRAIN_KEYS: [&str; 11] = [
    "weight",
    "train",
    "training",
    "trainable",
    "train_loss",
    "loss",
    "loss_mask",
    "loss_weight",
    "learn",
    "step_loss_mask",
    "label",
];

/// A chat message with only a role and a text.
pub fn message(role: &str, content: &str) -> Record {
    let mut message = Record::new();
    message.insert("role".into(), role.into());
    message.insert("content".into(), content.into());
    message
}

/// The user's message and the assistant's reply.
pub fn pair_as_messages(prompt: &str, reply: &str) -> [Record; 2] {
    [message("user", prompt), message("assistant", reply)]
}

pub fn starts_with_system_message(messages: &[Record]) -> bool {
    messages.first().is_some_and(|first| first["role"] == "system")
}

/// Whether a message is the assistant's and has not been left out of the loss.
pub fn is_trained_reply(message: &Record) -> bool {
    message["role"] == "assistant" && message.get("weight").and_then(Value::as_f64) != Some(0.0)
}

/// The arguments of each of a message's tool calls, which are an object or JSON text.
pub fn arguments_mut(message: &mut Record) -> impl Iterator<Item = &mut Value> {
    let calls = match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => calls.as_mut_slice(),
        _ => &mut [],
    };
    calls.iter_mut().filter_map(arguments_of_call)
}

fn arguments_of_call(call: &mut Value) -> Option<&mut Value> {
    let place = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
    call.pointer_mut(place)
}

/// Parses a tool call's arguments if they are JSON text. No arguments are an empty object.
pub fn parse_arguments(arguments: Value) -> Result<Value> {
    match arguments {
        Value::Null => Ok(json!({})),
        Value::String(text) if matches!(text.trim(), "" | "null") => Ok(json!({})),
        // A template may write this text as it is, so Python's notation will not do.
        Value::String(text) => {
            serde_json::from_str(&text).map_err(|error| input_error!("`arguments` is text that is not JSON: {error}"))
        }
        other => Ok(other),
    }
}

/// Reads a column's value as a list of chat messages.
pub fn parse_messages(value: Value, column: &str) -> Result<Vec<Record>> {
    let value = parse_if_text(value, column)?;
    let Value::Array(turns) = value else { bail!("{} must be a list of messages", quote(column)) };

    let mut messages = Vec::new();
    for (index, given) in turns.into_iter().enumerate() {
        let converted = normalize(given).map_err(|error| error.within(format_args!("message {}", index + 1)))?;
        messages.extend(converted);
    }
    Ok(messages)
}

/// Converts one message, and keeps its other fields. It becomes several if it holds the results of tools.
fn normalize(given: Value) -> Result<Vec<Record>> {
    let Value::Object(mut fields) = given else { bail!("it must be an object with `role` and `content`") };
    // A table gives every message every field, and a template treats a null field differently from a missing one.
    fields.retain(|_, value| !value.is_null());

    let given_role = cell_text(take_first(&mut fields, &ROLE_KEYS), "role")?;
    let mut content = take_first(&mut fields, &CONTENT_KEYS);

    // OpenAI's older form of a tool call.
    if let Some(call) = fields.shift_remove("function_call") {
        let call = parse_if_text(call, "function_call")?;
        fields.insert("tool_calls".into(), wrap_functions(call));
    }
    let Some(role) = usual_role(&given_role) else {
        bail!("unknown role {}; the choices are system, user, assistant, tool", quote(&given_role));
    };
    if CALL_ROLES.contains(&given_role.trim().to_lowercase().as_str()) {
        fields.insert("tool_calls".into(), calls_in_content(content.take(), &given_role)?);
    }
    normalize_calls(&mut fields)?;

    // Each tool result among the content's parts becomes a message of its own, which goes before this one.
    let mut tool_results = Vec::new();
    let text = match content {
        result if role == "tool" => result_text(result)?,
        Value::Array(parts) => join_parts(parts, &mut fields, &mut tool_results)?,
        Value::Null if fields.contains_key("tool_calls") => String::new(),
        other => cell_text(other, "content")?,
    };
    if role == "assistant" && !is_trained(&fields)? {
        // From here on, a `weight` of 0 is the only mark of a reply that is not trained.
        fields.insert("weight".into(), 0.into());
    }

    let has_only_tool_results = !tool_results.is_empty() && text.is_empty();
    let mut messages = tool_results;
    if !has_only_tool_results {
        let mut converted = message(role, &text);
        converted.extend(fields);
        messages.push(converted);
    }
    Ok(messages)
}

/// The name that chat templates have for a role, unless it is unknown.
pub fn usual_role(given: &str) -> Option<&'static str> {
    match given.trim().to_lowercase().as_str() {
        "user" | "human" => Some("user"),
        "assistant" | "gpt" | "model" => Some("assistant"),
        call if CALL_ROLES.contains(&call) => Some("assistant"),
        "system" => Some("system"),
        "developer" => Some("developer"),
        "tool" | "function" | "ipython" | "observation" | "tool_response" | "function_response" => Some("tool"),
        _ => None,
    }
}

/// Takes the value of the first of `keys` that a message has, or gives null.
fn take_first(fields: &mut Record, keys: &[&str]) -> Value {
    for key in keys {
        if let Some(value) = fields.shift_remove(*key) {
            return value;
        }
    }
    Value::Null
}

/// The tool calls of a message whose `role` says that its content is one call, or a list of them.
fn calls_in_content(content: Value, role: &str) -> Result<Value> {
    let calls = parse_if_text(content, "content")?;
    let have_names = match &calls {
        Value::Array(calls) => calls.iter().all(|call| call["name"].is_string()),
        call => call["name"].is_string(),
    };
    if !have_names {
        bail!("a {} message must hold an object with `name` and `arguments`, or a list of those", quote(role));
    }
    Ok(wrap_functions(calls))
}

/// A tool's result as text. It may be any JSON, so a list is data unless it is plainly the parts of a content.
fn result_text(result: Value) -> Result<String> {
    match result {
        Value::String(text) => Ok(text),
        // Such parts have no reasoning, calls or results, so nothing is lost with the two empty collections.
        Value::Array(parts) if are_content_parts(&parts) => join_parts(parts, &mut Record::new(), &mut Vec::new()),
        data => Ok(dumps(&data)),
    }
}

/// Whether a list has a part of text, and nothing else but pictures.
fn are_content_parts(items: &[Value]) -> bool {
    let is_image = |item: &Value| matches!(item["type"].as_str(), Some("image" | "image_url" | "input_image"));
    items.iter().any(is_text_part) && items.iter().all(|item| is_text_part(item) || is_image(item))
}

/// Whether an item has the type of a text, and no data beside that text which joining would lose.
fn is_text_part(item: &Value) -> bool {
    const PART_KEYS: [&str; 7] = ["type", "text", "value", "content", "annotations", "citations", "cache_control"];

    let Some(fields) = item.as_object() else { return false };
    let is_text = matches!(item["type"].as_str(), Some("text" | "input_text" | "output_text"));
    is_text && fields.iter().all(|(key, value)| value.is_null() || PART_KEYS.contains(&key.as_str()))
}

/// The function of a tool or of a call. OpenAI's layout has `function` around it, and others have nothing.
pub fn function_of(item: &Value) -> &Value {
    item.get("function").unwrap_or(item)
}

/// Puts one bare function, or a list of them, in the layout of OpenAI's `tools` and `tool_calls`.
pub fn wrap_functions(functions: Value) -> Value {
    let functions = match functions {
        Value::Array(several) => several,
        one => vec![one],
    };
    functions.into_iter().map(|function| json!({"type": "function", "function": function})).collect()
}

/// Checks a message's tool calls. Arguments that are JSON text stay text, since the template decides which form it
/// takes.
fn normalize_calls(fields: &mut Record) -> Result<()> {
    let Some(calls) = fields.get_mut("tool_calls") else { return Ok(()) };
    *calls = parse_if_text(calls.take(), "tool_calls")?;
    if is_null_or_empty_list(calls) {
        fields.shift_remove("tool_calls");
        return Ok(());
    }

    if let Value::Array(calls) = calls {
        for call in calls.iter_mut().filter_map(Value::as_object_mut) {
            call.retain(|_, value| !value.is_null());
        }
    }

    for arguments in arguments_mut(fields) {
        // Text is parsed even if it is to stay text, so that bad JSON is refused here.
        let parsed = parse_arguments(arguments.clone())?;
        let is_json_text = arguments.as_str().is_some_and(|text| !text.trim().is_empty());
        if !is_json_text {
            *arguments = parsed;
        }
    }
    Ok(())
}

/// Joins the text of a content's parts. Reasoning and tool calls go to `fields`, and tools' results to `results`.
fn join_parts(parts: Vec<Value>, fields: &mut Record, results: &mut Vec<Record>) -> Result<String> {
    let mut text = String::new();
    for part in parts {
        if TRAIN_KEYS.iter().any(|key| as_flag(&part[key]) == Some(false)) {
            bail!("it leaves only one of its parts out of the loss, which is not implemented");
        }

        match part["type"].as_str() {
            Some("thinking" | "reasoning") => add_reasoning(&part, fields)?,
            Some("tool_use") => add_tool_call(&part, fields)?,
            Some("tool_result") => results.push(tool_result(&part)?),
            None | Some("text" | "input_text" | "output_text") => {
                text += text_of_part(&part, &["text", "value", "content"])?;
            }
            Some(kind) => match part["text"].as_str() {
                Some(part_text) => text += part_text,
                None => bail!("it has a part that is not text, but {}", quote(kind)),
            },
        }
    }
    Ok(text)
}

/// A part's text, which is the part itself or is under the first of `keys` that has one.
fn text_of_part<'a>(part: &'a Value, keys: &[&str]) -> Result<&'a str> {
    if let Some(text) = part.as_str() {
        return Ok(text);
    }
    match keys.iter().find_map(|key| part[key].as_str()) {
        Some(text) => Ok(text),
        None => bail!("it has a part that is not text"),
    }
}

/// Appends a part's text to the message's reasoning.
fn add_reasoning(part: &Value, fields: &mut Record) -> Result<()> {
    let reasoning = text_of_part(part, &["thinking", "reasoning", "text", "value", "content"])?;
    let key = REASONING_KEYS[0];
    let earlier = fields.get(key).and_then(Value::as_str).unwrap_or_default();
    let joined = [earlier, reasoning].concat();
    fields.insert(key.into(), joined.into());
    Ok(())
}

/// Appends a `tool_use` part, as Anthropic's API writes it, to the message's tool calls.
fn add_tool_call(part: &Value, fields: &mut Record) -> Result<()> {
    let arguments = parse_arguments(part["input"].clone())?;
    let function = json!({"name": part["name"], "arguments": arguments});
    if let Value::Array(calls) = fields.entry("tool_calls").or_insert(json!([])) {
        calls.push(json!({"id": part["id"], "type": "function", "function": function}));
    }
    Ok(())
}

/// A part that holds a tool's result, as a message of its own.
fn tool_result(part: &Value) -> Result<Record> {
    let content = part.get("content").cloned().unwrap_or_else(|| "".into());
    let content = result_text(content)?;
    let mut result = message("tool", &content);
    result.insert("tool_call_id".into(), part["tool_use_id"].clone());
    Ok(result)
}

/// Whether a reply counts towards the loss, by any of the keys with which other tools say so.
fn is_trained(fields: &Record) -> Result<bool> {
    if fields.get("train_detail").is_some_and(|spans| *spans != json!([])) {
        bail!("its `train_detail` trains only a part of it, which is not implemented");
    }

    // Every key is read, so that a bad value is refused even after one that leaves the reply out.
    let mut is_left_out = false;
    for key in TRAIN_KEYS {
        // A `label` that is no yes or no is some other note about the message.
        if key == "label" && !fields.get(key).is_some_and(Value::is_boolean) {
            continue;
        }
        if read_flag(fields, key)? == Some(false) {
            is_left_out = true;
        }
    }
    if is_left_out {
        return Ok(false);
    }
    Ok(read_flag(fields, "masked")? != Some(true))
}

/// The yes or no under a key, if the message has that key.
fn read_flag(fields: &Record, key: &str) -> Result<Option<bool>> {
    let Some(value) = fields.get(key) else { return Ok(None) };
    let Some(flag) = as_flag(value) else {
        bail!("its `{key}` is {}; a reply is trained (1 or true) or not (0 or false)", quote(&value.to_string()));
    };
    Ok(Some(flag))
}

//! Converts chat messages, as other tools write them, to the form that chat templates expect: a known role, text
//! content, and tool calls in OpenAI's layout.
//!

use serde_json::{Value, json};

use super::cells::{Record, as_flag, cell_text, parse_if_text};
use crate::{
    error::{Result, bail, input_error},
    text::quote,
};

/// The keys that may hold a message's text: OpenAI's, then ShareGPT's.
pub const CONTENT_KEYS: [&str; 2] = ["content", "value"];
/// The keys that may hold a reply's reasoning.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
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
    Record::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

/// Whether a message is the assistant's and has not been left out of the loss.
pub fn is_trained_reply(message: &Record) -> bool {
    message["role"] == "assistant" && message.get("weight").and_then(Value::as_f64) != Some(0.0)
}

/// The arguments of each of a message's tool calls, which are an object or JSON text.
pub fn arguments_mut(message: &mut Record) -> impl Iterator<Item = &mut Value> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| {
        let place = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
        call.pointer_mut(place)
    })
}

/// Parses a tool call's arguments if they are JSON text. No arguments are an empty object.
pub fn parse_arguments(arguments: Value) -> Result<Value> {
    Ok(Some(parse_if_text(arguments, "arguments")?).filter(|value| !value.is_null()).unwrap_or(json!({})))
}

/// Reads a column's value as a list of chat messages.
pub fn parse_messages(value: Value, column: &str) -> Result<Vec<Record>> {
    let value = parse_if_text(value, column)?;
    let Value::Array(turns) = value else { bail!("{} must be a list of messages", quote(column)) };
    let mut messages = Vec::new();
    for (given, number) in turns.into_iter().zip(1..) {
        messages.extend(normalize(given).map_err(|error| error.within(format_args!("message {number}")))?);
    }
    Ok(messages)
}

/// Converts one message, and keeps its other fields. It becomes several if it holds the results of tools.
fn normalize(given: Value) -> Result<Vec<Record>> {
    let Value::Object(mut fields) = given else { bail!("it must be an object with `role` and `content`") };
    // A table gives every message every field, and a template treats a null field differently from a missing one.
    fields.retain(|_, value| !value.is_null());
    let mut take = |names: [&str; 2]| names.iter().find_map(|name| fields.shift_remove(*name));
    let role = cell_text(take(["role", "from"]).unwrap_or_default(), "role")?;
    let mut content = take(CONTENT_KEYS);
    // OpenAI's older form of a tool call.
    if let Some(call) = fields.shift_remove("function_call") {
        fields.insert("tool_calls".into(), parse_if_text(call, "function_call").map(wrap_functions)?);
    }
    let role = match role.trim().to_lowercase().as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" => "assistant",
        "function_call" | "tool_call" => {
            let calls = parse_if_text(content.take().unwrap_or_default(), "content")?;
            if calls
                .as_array()
                .map_or(std::slice::from_ref(&calls), Vec::as_slice)
                .iter()
                .any(|call| !call["name"].is_string())
            {
                bail!("a {} message must hold an object with `name` and `arguments`, or a list of those", quote(&role));
            }
            fields.insert("tool_calls".into(), wrap_functions(calls));
            "assistant"
        }
        "system" => "system",
        "developer" => "developer",
        "tool" | "function" | "ipython" | "observation" | "tool_response" | "function_response" => "tool",
        _ => bail!("unknown role {}; the choices are system, user, assistant, tool", quote(&role)),
    };
    normalize_calls(&mut fields)?;
    let mut results = Vec::new();
    let content = match content {
        // A tool's result may be any JSON.
        Some(result @ Value::Object(_)) if role == "tool" => super::python_json::dumps(&result),
        Some(Value::Array(items)) if role == "tool" && !items.iter().all(is_content_part) => {
            super::python_json::dumps(&items.into())
        }
        None if role == "tool" => "null".into(),
        Some(Value::Array(parts)) => join_parts(parts, &mut fields, &mut results)?,
        None if fields.contains_key("tool_calls") => String::new(),
        other => cell_text(other.unwrap_or_default(), "content")?,
    };
    if role == "assistant" && !is_trained(&fields)? {
        fields.insert("weight".into(), 0.into());
    }
    if results.is_empty() || !content.is_empty() {
        results.push(message(role, &content).into_iter().chain(fields).collect());
    }
    Ok(results)
}

/// Whether an item of a list is a part of a message's content, as opposed to data.
fn is_content_part(item: &Value) -> bool {
    item.is_string() || item["text"].is_string() || item["type"] == "text"
}

/// Puts one bare function, or a list of them, in the layout of OpenAI's `tools` and `tool_calls`.
pub fn wrap_functions(functions: Value) -> Value {
    let functions = if let Value::Array(functions) = functions { functions } else { vec![functions] };
    functions.into_iter().map(|function| json!({"type": "function", "function": function})).collect()
}

/// Checks a message's tool calls. Arguments that are JSON text stay text, since the template decides which form it takes.
fn normalize_calls(fields: &mut Record) -> Result<()> {
    if let Some(calls) = fields.get_mut("tool_calls") {
        *calls = parse_if_text(calls.take(), "tool_calls")?;
        for call in calls.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            call.retain(|_, value| !value.is_null());
        }
        if calls.is_null() || *calls == json!([]) {
            fields.shift_remove("tool_calls");
        }
    }
    for arguments in arguments_mut(fields) {
        let parsed = parse_arguments(arguments.clone())?;
        if arguments.as_str().is_none_or(|text| text.trim().is_empty()) {
            *arguments = parsed;
        }
    }
    Ok(())
}

/// Joins the text of a content's parts. Reasoning and tool calls go to `fields`, and tools' results to `results`.
fn join_parts(parts: Vec<Value>, fields: &mut Record, results: &mut Vec<Record>) -> Result<String> {
    let mut text = String::new();
    for part in parts {
        let text_of = |keys: &[&str]| {
            let found = part.as_str().or_else(|| keys.iter().find_map(|key| part[key].as_str()));
            found.ok_or_else(|| input_error!("it has a part that is not text"))
        };
        if TRAIN_KEYS.iter().any(|key| as_flag(&part[key]) == Some(false)) {
            bail!("it leaves only one of its parts out of the loss, which is not implemented");
        }
        match part["type"].as_str() {
            Some("thinking" | "reasoning") => {
                let reasoning = text_of(&["thinking", "reasoning", "text", "value", "content"])?;
                let earlier = fields.get(REASONING_KEYS[0]).and_then(Value::as_str).unwrap_or_default();
                fields.insert(REASONING_KEYS[0].into(), [earlier, reasoning].concat().into());
            }
            Some("tool_use") => {
                let function = json!({"name": part["name"], "arguments": parse_arguments(part["input"].clone())?});
                let call = json!({"id": part["id"], "type": "function", "function": function});
                fields
                    .entry("tool_calls")
                    .or_insert(json!([]))
                    .as_array_mut()
                    .into_iter()
                    .for_each(|calls| calls.push(call.clone()));
            }
            Some("tool_result") => {
                let content = match part["content"].clone() {
                    Value::Array(parts) => join_parts(parts, &mut Record::new(), &mut Vec::new())?,
                    other => cell_text(other, "content")?,
                };
                results.push(
                    message("tool", &content)
                        .into_iter()
                        .chain([("tool_call_id".into(), part["tool_use_id"].clone())])
                        .collect(),
                );
            }
            None | Some("text" | "input_text" | "output_text") => text += text_of(&["text", "value", "content"])?,
            Some(kind) => {
                text += part["text"]
                    .as_str()
                    .ok_or_else(|| input_error!("it has a part that is not text, but {}", quote(kind)))?
            }
        }
    }
    Ok(text)
}

/// Whether a reply counts towards the loss, by any of the keys with which other tools say so.
fn is_trained(fields: &Record) -> Result<bool> {
    if fields.get("train_detail").is_some_and(|spans| *spans != json!([])) {
        bail!("its `train_detail` trains only a part of it, which is not implemented");
    }
    let flag = |key: &str| {
        let read = |value| {
            as_flag(value).ok_or_else(|| {
                input_error!(
                    "its `{key}` is {}; a reply is trained (1 or true) or not (0 or false)",
                    quote(&value.to_string())
                )
            })
        };
        fields.get(key).map(read).transpose()
    };
    // A `label` that is no yes or no is some other note about the message.
    let is_a_flag = |key: &&str| *key != "label" || fields.get(*key).is_some_and(Value::is_boolean);
    let flags = TRAIN_KEYS.into_iter().filter(is_a_flag).map(flag).collect::<Result<Vec<_>>>()?;
    Ok(!flags.contains(&Some(false)) && flag("masked")? != Some(true))
}

//! Puts the replies and the tools' results that a client sends back into a form that every chat template takes.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::data::{Record, ToolCall, function_of};

/// The one argument of a call whose own arguments are no JSON object.
const MALFORMED_KEY: &str = "malformed_arguments";
/// The name of a call that has none.
const UNNAMED: &str = "unnamed";
/// A call's name is cut to this many characters, since it is repeated with each of its results.
const MAX_NAME_LENGTH: usize = 256;

/// Changes the messages in place. What is no message at all stays, to be refused when they are parsed.
pub fn tidy_history(messages: &mut [Value]) {
    // The function's name for each call's id.
    let mut names = HashMap::new();
    for message in messages.iter_mut().filter(|message| message.is_object()) {
        if message["role"] == "assistant" {
            tidy_reply(message, &mut names);
        }

        // Some templates write the function's name with its result, and clients send only the call's id.
        let name = message["tool_call_id"].as_str().and_then(|id| names.get(id));
        if let Some(name) = name
            && message["name"].is_null()
        {
            message["name"] = json!(name);
        }
    }
}

fn tidy_reply(reply: &mut Value, names: &mut HashMap<String, String>) {
    if reply["content"].is_null() {
        reply["content"] = json!(reply["refusal"].as_str().unwrap_or_default());
    }

    let Some(Value::Array(calls)) = reply.get_mut("tool_calls") else { return };
    for given in calls.iter_mut().filter(|given| given.is_object()) {
        let function = function_of(given);
        let name: String = function["name"].as_str().unwrap_or(UNNAMED).chars().take(MAX_NAME_LENGTH).collect();
        let id = given["id"].as_str().unwrap_or_default();
        names.insert(id.into(), name.clone());

        // It is written anew, since clients add fields of their own, which a template might print.
        let call = ToolCall { name, arguments: arguments_as_object(&function["arguments"]) };
        *given = call.to_template_value(id);
    }
}

/// A refusal of malformed arguments would end an agent's loop, since each later request has them too. So the model is
/// shown them as they are, in an object.
fn arguments_as_object(given: &Value) -> Record {
    let parsed = match given {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| given.clone()),
        other => other.clone(),
    };
    if let Value::Object(arguments) = parsed {
        return arguments;
    }

    let mut arguments = Record::new();
    if !parsed.is_null() {
        let text = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
        arguments.insert(MALFORMED_KEY.into(), text.into());
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_gets_a_name_of_bounded_length() {
        for (given, expected) in [(json!(null), UNNAMED.into()), (json!("é".repeat(999)), "é".repeat(MAX_NAME_LENGTH))]
        {
            let mut messages = [
                json!({"role": "assistant", "tool_calls": [{"id": "a1", "function": {"name": given}}]}),
                json!({"role": "tool", "tool_call_id": "a1", "content": "No."}),
            ];
            tidy_history(&mut messages);

            assert_eq!(messages[0]["tool_calls"][0]["function"]["name"], expected);
            assert_eq!(messages[1]["name"], expected);
        }
    }

    #[test]
    fn a_call_keeps_whatever_arguments_it_had_and_gives_its_result_a_name() {
        for (given, expected) in [
            (json!(r#"{"city":"Oslo"}"#), json!({"city": "Oslo"})),
            (json!({"city": "Oslo"}), json!({"city": "Oslo"})),
            (json!(" "), json!({})),
            (json!(null), json!({})),
            (json!(r#"{"city": "Os"#), json!({MALFORMED_KEY: r#"{"city": "Os"#})),
            (json!("[1, 2]"), json!({MALFORMED_KEY: "[1, 2]"})),
            (json!(7), json!({MALFORMED_KEY: "7"})),
        ] {
            let call = json!({"id": "a1", "index": 0, "function": {"name": "f", "arguments": given, "parsed": 1}});
            let mut messages = [
                json!({"role": "assistant", "content": null, "tool_calls": [call]}),
                json!({"role": "tool", "tool_call_id": "a1", "content": "No."}),
            ];
            tidy_history(&mut messages);

            assert_eq!(messages[0]["tool_calls"][0]["function"], json!({"name": "f", "arguments": expected}));
            assert_eq!(messages[1]["name"], "f");
        }
    }
}

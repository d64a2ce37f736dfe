//! Writes the grammar of tool calls, in the markers of a family's [`CallFormat`].

use serde_json::{Value, json};

use super::{
    lark::{Lark, NOTHING, Unsupported, one_of, quoted},
    rule::CallRule,
};
use crate::data::{CallBody, CallFormat, Pairs, Strings, Tool, may_be_string};

/// The expression for all of a reply's calls but their opening.
pub fn calls_after_opening(rule: &CallRule, format: &CallFormat, lark: &mut Lark) -> String {
    let bodies: Vec<_> = rule.tools.iter().map(|tool| body_of_call(tool, &format.body, lark)).collect();
    let body = lark.rule(&one_of(bodies));
    let closing = lark.marker(format.closing.trim_end());

    match &format.between {
        Some(between) if rule.allows_several => format!("{body} ({} {body})* {closing}", lark.marker(between)),
        _ => format!("{body} {closing}"),
    }
}

fn body_of_call(tool: &Tool, body: &CallBody, lark: &mut Lark) -> String {
    match body {
        CallBody::Object { name_key, arguments_key } => {
            let start = format!("{{{}: {}, {}: ", json!(name_key), json!(tool.name), json!(arguments_key));
            format!("{} {} {}", quoted(&start), arguments_as_json(tool, lark), quoted("}"))
        }
        CallBody::NameAndJson { after_name } => {
            format!("{} {}", lark.marker(&format!("{}{after_name}", tool.name)), arguments_as_json(tool, lark))
        }
        CallBody::NameAndPairs { after_name, pairs } => {
            format!("{} {}", lark.marker(&format!("{}{after_name}", tool.name)), arguments_as_pairs(tool, pairs, lark))
        }
    }
}

/// An application that has not asked for strict calls would rather have a loose one than a refusal.
fn unsupported_for(tool: &Tool) -> Unsupported {
    if tool.is_strict { Unsupported::Refuse } else { Unsupported::Ignore }
}

fn arguments_as_json(tool: &Tool, lark: &mut Lark) -> String {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    schema.insert("type".into(), "object".into());
    // A function that lists its parameters, or has none, takes no others.
    if schema.contains_key("properties") || schema.len() == 1 {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    lark.json(&schema.into(), unsupported_for(tool))
}

/// The arguments in a fixed order. Any that is not required may be left out.
fn arguments_as_pairs(tool: &Tool, pairs: &Pairs, lark: &mut Lark) -> String {
    let mut keys: Vec<_> = tool.parameters["properties"].as_object().into_iter().flat_map(|all| all.keys()).collect();
    if pairs.are_sorted {
        keys.sort_by_key(|key| key.to_lowercase());
    }
    let required = tool.parameters["required"].as_array().map_or(&[][..], Vec::as_slice);
    let separator = lark.marker(&pairs.separator);

    // From the last key back, these match the arguments from that key on: with none before them, and with some.
    let mut as_first = NOTHING.to_owned();
    let mut as_later = NOTHING.to_owned();
    for key in keys.into_iter().rev() {
        let start = lark.marker(&[pairs.before_key.as_str(), key, &pairs.after_key].concat());
        let value = value_of_pair(tool, key, pairs, lark);
        let with_key = lark.rule(&format!("{start} {value} {as_later}"));

        if required.iter().any(|name| name == key) {
            as_later = lark.rule(&format!("{separator} {with_key}"));
            as_first = with_key;
        } else {
            as_later = lark.rule(&format!("{separator} {with_key} | {as_later}"));
            as_first = lark.rule(&format!("{with_key} | {as_first}"));
        }
    }
    as_first
}

/// An argument's value, with the marker after it. Every value but a string is JSON, which all readers of calls take.
fn value_of_pair(tool: &Tool, key: &str, pairs: &Pairs, lark: &mut Lark) -> String {
    let schema = tool.schema_of(key);
    let mark = match &pairs.strings {
        Strings::Unquoted if may_be_string(schema) => "",
        Strings::Between(mark) if may_be_string(schema) => mark,
        _ => {
            let value = lark.json(&with_definitions(schema, tool), unsupported_for(tool));
            return format!("{value} {}", lark.marker(&pairs.after_value));
        }
    };

    let end = [mark, &pairs.after_value].concat();
    let Some(listed) = schema["enum"].as_array() else {
        return format!("{} {}", lark.marker(mark), lark.text_through(&end));
    };
    one_of(listed.iter().filter_map(Value::as_str).map(|text| lark.marker(&[mark, text, &end].concat())))
}

/// An argument's schema, with the definitions of its tool to which it may refer.
fn with_definitions(schema: &Value, tool: &Tool) -> Value {
    let mut schema = schema.as_object().cloned().unwrap_or_default();
    for key in ["$defs", "definitions"] {
        if let Some(definitions) = tool.parameters.get(key) {
            schema.insert(key.into(), definitions.clone());
        }
    }
    schema.into()
}

//! Writes the grammar of tool calls, in the markers of a family's [`CallFormat`].

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::{
    lark::{Lark, NOTHING, Unsupported, one_of, quoted},
    rule::CallRule,
};
use crate::{
    data::{CallBody, CallFormat, Pairs, Strings, Tool, may_be_string},
    error::{Result, bail},
    text::quote,
};

/// The keywords that allow only some strings, without listing them.
const STRING_KEYWORDS: [&str; 5] = ["pattern", "format", "minLength", "maxLength", "allOf"];
/// The keywords that say more of a function's arguments than which there are and what each is.
const OBJECT_KEYWORDS: [&str; 7] = ["allOf", "anyOf", "oneOf", "not", "if", "minProperties", "maxProperties"];

/// The expression for all of a reply's calls but their opening.
pub fn calls_after_opening(rule: &CallRule, format: &CallFormat, lark: &mut Lark) -> Result<String> {
    let mut bodies = Vec::new();
    for tool in &rule.tools {
        bodies.push(body_of_call(tool, &format.body, lark)?);
    }
    let body = lark.rule(&one_of(bodies));
    let closing = lark.marker(format.closing.trim_end());

    Ok(match &format.between {
        Some(between) if rule.allows_several => format!("{body} ({} {body})* {closing}", lark.marker(between)),
        _ => format!("{body} {closing}"),
    })
}

fn body_of_call(tool: &Tool, body: &CallBody, lark: &mut Lark) -> Result<String> {
    Ok(match body {
        CallBody::Object { name_key, arguments_key } => {
            let start = format!("{{{}: {}, {}: ", json!(name_key), json!(tool.name), json!(arguments_key));
            format!("{} {} {}", quoted(&start), arguments_as_json(tool, lark), quoted("}"))
        }
        CallBody::NameAndJson { after_name } => {
            format!("{} {}", lark.marker(&format!("{}{after_name}", tool.name)), arguments_as_json(tool, lark))
        }
        CallBody::NameAndPairs { after_name, pairs } => {
            format!("{} {}", lark.marker(&format!("{}{after_name}", tool.name)), arguments_as_pairs(tool, pairs, lark)?)
        }
    })
}

/// An application that has not asked for strict calls would rather have a loose one than a refusal.
fn unsupported_for(tool: &Tool) -> Unsupported {
    if tool.is_strict { Unsupported::Refuse } else { Unsupported::Ignore }
}

fn arguments_as_json(tool: &Tool, lark: &mut Lark) -> String {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    schema.insert("type".into(), "object".into());
    // A function that lists its parameters, or has none, takes no others.
    // A schema of one key has only the `type` that was just set.
    if schema.contains_key("properties") || schema.len() == 1 {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    lark.json(&schema.into(), unsupported_for(tool))
}

/// Refuses a strict tool if `schema`, which is a part of its parameters, has one of these keywords.
fn refuse_keywords(tool: &Tool, schema: &Value, keywords: &[&str]) -> Result<()> {
    if tool.is_strict
        && let Some(keyword) = keywords.iter().find(|keyword| schema.get(keyword).is_some())
    {
        bail!(
            "`{keyword}` in the strict tool {} cannot be honoured, since this model's calls are not JSON",
            quote(&tool.name)
        );
    }
    Ok(())
}

/// The arguments in a fixed order. Any that is not required may be left out.
fn arguments_as_pairs(tool: &Tool, pairs: &Pairs, lark: &mut Lark) -> Result<String> {
    let parameters = tool.resolved(&tool.parameters);
    refuse_keywords(tool, parameters, &OBJECT_KEYWORDS)?;

    let required: Vec<_> = parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let listed = parameters["properties"].as_object().into_iter().flat_map(|all| all.keys().map(String::as_str));
    let mut keys: IndexSet<&str> = listed.chain(required.iter().copied()).collect();
    if pairs.are_sorted {
        keys.sort_by_key(|key| key.to_lowercase());
    }
    let separator = lark.marker(&pairs.separator);

    // The rules are built from the last key back. Each key has two for "the arguments from this key on", since these
    // begin with a separator only if an earlier argument has been written.
    let mut without_separator = NOTHING.to_owned();
    let mut with_separator = NOTHING.to_owned();
    for key in keys.into_iter().rev() {
        let start = lark.marker(&[pairs.before_key.as_str(), key, &pairs.after_key].concat());
        let value = value_of_pair(tool, tool.schema_of(key), pairs, lark)?;
        let this_and_later = lark.rule(&format!("{start} {value} {with_separator}"));

        if required.contains(&key) {
            with_separator = lark.rule(&format!("{separator} {this_and_later}"));
            without_separator = this_and_later;
        } else {
            // The second alternative leaves this key out.
            with_separator = lark.rule(&format!("{separator} {this_and_later} | {with_separator}"));
            without_separator = lark.rule(&format!("{this_and_later} | {without_separator}"));
        }
    }
    Ok(without_separator)
}

/// An argument's value, with the marker after it. Every value but a string is JSON, which all readers of calls take.
fn value_of_pair(tool: &Tool, schema: &Value, pairs: &Pairs, lark: &mut Lark) -> Result<String> {
    let alternatives = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
    // Escaped strings are JSON like any other value, so the whole schema can stay one piece of JSON. In the other
    // forms a string is written differently, so each alternative needs its own expression.
    if let Some(alternatives) = alternatives
        && pairs.strings != Strings::Escaped
    {
        let mut values = Vec::new();
        for alternative in alternatives {
            // A definition is followed only once, so that one which refers to itself comes to an end.
            // If it has alternatives of its own, the `$ref` to it is passed on, and becomes JSON below.
            let definition = tool.resolved(alternative);
            let is_nested = definition.get("anyOf").or(definition.get("oneOf")).is_some();
            values.push(value_of_pair(tool, if is_nested { alternative } else { definition }, pairs, lark)?);
        }
        return Ok(one_of(values));
    }

    let is_restricted = STRING_KEYWORDS.iter().any(|keyword| schema.get(keyword).is_some());
    match &pairs.strings {
        Strings::Unquoted if may_be_string(schema) => {
            refuse_keywords(tool, schema, &STRING_KEYWORDS)?;
            Ok(verbatim_value(schema, "", pairs, lark))
        }
        // Only as JSON can a string be held to a pattern or a length.
        Strings::Between(mark) if may_be_string(schema) && !is_restricted => {
            Ok(verbatim_value(schema, mark, pairs, lark))
        }
        _ => {
            let value = lark.json(&with_definitions(schema, tool), unsupported_for(tool));
            Ok(format!("{value} {}", lark.marker(&pairs.after_value)))
        }
    }
}

/// A value that may be a string, which is then written as it is between two of `mark`.
fn verbatim_value(schema: &Value, mark: &str, pairs: &Pairs, lark: &mut Lark) -> String {
    let end = [mark, &pairs.after_value].concat();
    let listed = match (schema.get("const"), schema["enum"].as_array()) {
        (Some(only), _) => std::slice::from_ref(only),
        (None, Some(listed)) => listed.as_slice(),
        (None, None) => return format!("{} {}", lark.marker(mark), lark.text_through(&end)),
    };

    one_of(listed.iter().map(|value| match value {
        Value::String(text) => lark.marker(&[mark, text, &end].concat()),
        other => lark.marker(&format!("{other}{}", pairs.after_value)),
    }))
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

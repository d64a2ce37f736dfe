//! Finds out how tool calls are written, from examples in which every name and value is a placeholder.

use serde_json::{Value, json};

use crate::data::{
    reply::{CallBody, CallFormat, Pairs, Strings, ToolCall, shared_pieces},
    row::parse_python_start,
};

pub const FUNCTION: &str = "zq9_first";
pub const OTHER_FUNCTION: &str = "zq9_second";
// The second key comes first in the alphabet, which shows whether keys are sorted.
pub const KEY: &str = "zq9_key_b";
pub const OTHER_KEY: &str = "zq9_key_a";
const TEXT: &str = "Zq9Value";
const NUMBER: u32 = 90817;

/// Gives the text for a reply that is only these calls, without the end of its turn.
pub type WriteCalls<'a> = &'a dyn Fn(&[ToolCall]) -> Option<String>;

pub fn call(name: &str, arguments: Value) -> ToolCall {
    let Value::Object(arguments) = arguments else {
        return ToolCall { name: name.into(), arguments: Default::default() };
    };
    ToolCall { name: name.into(), arguments }
}

/// The format in which `write` writes calls, unless it is one that cannot be described.
pub fn find_call_format(write: WriteCalls) -> Option<CallFormat> {
    let written = write(&[call(FUNCTION, json!({KEY: TEXT}))])?;
    let without_arguments = write(&[call(FUNCTION, json!({}))])?;

    let mut format = as_object(&written)
        .or_else(|| as_name_and_json(&written))
        .or_else(|| as_name_and_pairs(write, &without_arguments))?;
    format.between = find_between(&format, &without_arguments, write);

    // A template may have a rule for some values that none of the examples has shown.
    let example = [call(FUNCTION, json!({KEY: "<a> & b\nc"}))];
    let written = write(&example)?;
    let (calls, rest) = format.read(&written, &[])?;
    let reads_back = calls == example && rest.trim().is_empty();
    if reads_back && !format.trigger().is_empty() { Some(format) } else { None }
}

/// A JSON object within a text.
struct Embedded<'a> {
    before: &'a str,
    object: Value,
    after: &'a str,
}

fn objects_in(text: &str) -> impl Iterator<Item = Embedded<'_>> {
    text.match_indices('{').filter_map(|(at, _)| {
        let (object, after) = parse_python_start(&text[at..]).ok()?;
        Some(Embedded { before: &text[..at], object, after })
    })
}

fn as_object(written: &str) -> Option<CallFormat> {
    let Embedded { before, object, after } = objects_in(written).next()?;
    let key_of = |wanted: Value| {
        let (key, _) = object.as_object()?.iter().find(|(_, value)| **value == wanted)?;
        Some(key.clone())
    };

    let body = CallBody::Object { name_key: key_of(FUNCTION.into())?, arguments_key: key_of(json!({KEY: TEXT}))? };
    Some(CallFormat { opening: before.into(), body, between: None, closing: after.into() })
}

fn as_name_and_json(written: &str) -> Option<CallFormat> {
    let (opening, rest) = written.split_once(FUNCTION)?;
    let Embedded { before, after, .. } = objects_in(rest).find(|found| found.object == json!({KEY: TEXT}))?;

    let body = CallBody::NameAndJson { after_name: before.into() };
    Some(CallFormat { opening: opening.into(), body, between: None, closing: after.into() })
}

fn as_name_and_pairs(write: WriteCalls, without_arguments: &str) -> Option<CallFormat> {
    let with = |arguments: Value| write(&[call(FUNCTION, arguments)]);
    let number = NUMBER.to_string();

    // A number has no quotation marks, so the markers are what stands around one.
    let with_number = with(json!({KEY: NUMBER}))?;
    let (opening, rest) = with_number.split_once(FUNCTION)?;
    let (name_to_key, rest) = rest.split_once(KEY)?;
    let (after_key, value_to_end) = rest.split_once(&number)?;

    // What follows the name with and without arguments is first the same, and is then a key's marker or the closing.
    let (_, name_to_end) = without_arguments.split_once(FUNCTION)?;
    let after_name = shared_pieces(name_to_key, name_to_end);
    let before_key = &name_to_key[after_name.len()..];
    let closing = &name_to_end[after_name.len()..];
    let after_value = value_to_end.strip_suffix(closing)?;

    let with_two = with(json!({KEY: NUMBER, OTHER_KEY: NUMBER}))?;
    let are_sorted = with_two.find(OTHER_KEY)? < with_two.find(KEY)?;
    let (_, rest) = with_two.split_once(&number)?;
    let (value_to_key, _) = rest.split_once(if are_sorted { KEY } else { OTHER_KEY })?;
    let separator = value_to_key.strip_prefix(after_value)?.strip_suffix(before_key)?;

    let pairs = Pairs {
        before_key: before_key.into(),
        after_key: after_key.into(),
        after_value: after_value.into(),
        separator: separator.into(),
        strings: find_strings(write, after_key)?,
        are_sorted,
    };
    let body = CallBody::NameAndPairs { after_name: after_name.into(), pairs };
    Some(CallFormat { opening: opening.into(), body, between: None, closing: closing.into() })
}

fn find_strings(write: WriteCalls, after_key: &str) -> Option<Strings> {
    let with_text = write(&[call(FUNCTION, json!({KEY: TEXT}))])?;
    let (_, rest) = with_text.split_once(KEY)?;
    let (mark, _) = rest.strip_prefix(after_key)?.split_once(TEXT)?;
    if mark.is_empty() {
        return Some(Strings::Unquoted);
    }

    let two_lines = format!("{TEXT}\n{TEXT}");
    let is_verbatim = write(&[call(FUNCTION, json!({KEY: two_lines}))])?.contains(&two_lines);
    Some(if is_verbatim { Strings::Between(mark.into()) } else { Strings::Escaped })
}

/// What stands between the bodies of two calls.
fn find_between(format: &CallFormat, without_arguments: &str, write: WriteCalls) -> Option<String> {
    let first = without_arguments.strip_suffix(&format.closing)?;
    let second = without_arguments.strip_prefix(&format.opening)?.replace(FUNCTION, OTHER_FUNCTION);

    let both = write(&[call(FUNCTION, json!({})), call(OTHER_FUNCTION, json!({}))])?;
    Some(both.strip_prefix(first)?.strip_suffix(&second)?.into())
}

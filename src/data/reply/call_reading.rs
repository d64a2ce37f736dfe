//! Reads tool calls by their [`CallFormat`].
//!
//! Each function takes the text that is left, and returns what it has read together with the text after that. It returns
//! `None` if the text is malformed.

use serde_json::Value;

use super::{
    call_format::{CallBody, CallFormat, Pairs, Strings},
    markers::{after_marker, leading_space, trailing_space},
    parts::ToolCall,
    tools::{Tool, may_be_null, may_be_string},
};
use crate::data::row::{Record, parse_arguments, parse_marked_start, parse_python, parse_python_start};

/// How far the end of an argument's key is looked for. A longer text is not taken for a key.
const MAX_KEY_BYTES: usize = 256;

impl CallFormat {
    /// Reads the calls with which `text` begins. The `tools` give the types of arguments that are written with none.
    pub fn read<'a>(&self, text: &'a str, tools: &[Tool]) -> Option<(Vec<ToolCall>, &'a str)> {
        let (first, mut rest) = self.read_body(after_marker(text, &self.opening)?, tools)?;
        let mut calls = vec![first];
        while let Some(next_call) = self.after_between(rest) {
            let Some((call, after_call)) = self.read_body(next_call, tools) else {
                // The calls before one that is malformed or cut off are whole all the same.
                return Some((calls, self.after_closing(rest).unwrap_or(rest)));
            };
            calls.push(call);
            rest = after_call;
        }
        Some((calls, self.after_closing(rest)?))
    }

    /// The next call, if the text leads on to one.
    fn after_between<'a>(&self, text: &'a str) -> Option<&'a str> {
        let next_call = after_marker(text, self.between.as_deref()?)?;
        // If only white space stands between calls, that alone does not show that there is another.
        let has_ended = next_call.trim_start().is_empty() || self.is_closing_too(text, next_call);
        if has_ended { None } else { Some(next_call) }
    }

    /// Whether what looked like `between` at the start of `text` is only the first part of the closing, as when
    /// `between` is white space. `next_call` is the text after `between`.
    fn is_closing_too(&self, text: &str, next_call: &str) -> bool {
        after_marker(text, &self.closing).is_some_and(|after| after.len() < next_call.len())
    }

    fn after_closing<'a>(&self, text: &'a str) -> Option<&'a str> {
        // A JSON object shows its own end, so a model may stop there.
        let shows_its_end = !matches!(self.body, CallBody::NameAndPairs { .. });
        if shows_its_end && text.trim_start().is_empty() {
            return Some("");
        }
        after_marker(text, &self.closing)
    }

    fn read_body<'a>(&self, text: &'a str, tools: &[Tool]) -> Option<(ToolCall, &'a str)> {
        match &self.body {
            CallBody::Object { name_key, arguments_key } => {
                let (object, rest) = parse_python_start(text).ok()?;
                let name = object[name_key].as_str()?.into();
                // With no marker, only this key tells a call from other JSON that has a name.
                if self.is_bare() && object.get(arguments_key).is_none() {
                    return None;
                }
                Some((ToolCall { name, arguments: as_arguments(object[arguments_key].clone())? }, rest))
            }
            CallBody::NameAndJson { after_name } => {
                let (name, rest) = read_name(text)?;
                let (arguments, rest) = parse_python_start(after_marker(rest, after_name)?).ok()?;
                Some((ToolCall { name: name.into(), arguments: as_arguments(arguments)? }, rest))
            }
            CallBody::NameAndPairs { after_name, pairs } => {
                let (name, rest) = read_name(text)?;
                let reader = PairReader { format: self, pairs, tool: tools.iter().find(|tool| tool.name == name) };
                let (arguments, rest) = reader.read_all(after_marker(rest, after_name)?)?;
                Some((ToolCall { name: name.into(), arguments }, rest))
            }
        }
    }
}

/// Reads a function's name.
pub fn read_name(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let rest = text.trim_start_matches(|letter: char| letter.is_alphanumeric() || "_-.".contains(letter));
    let name = &text[..text.len() - rest.len()];
    if name.is_empty() { None } else { Some((name, rest)) }
}

/// An object of arguments, which some models write as a string of JSON.
fn as_arguments(value: Value) -> Option<Record> {
    match parse_arguments(value).ok()? {
        Value::Object(arguments) => Some(arguments),
        _ => None,
    }
}

/// Reads the arguments of one call that has them as pairs.
struct PairReader<'a> {
    format: &'a CallFormat,
    pairs: &'a Pairs,
    /// The function that is called, if it is known.
    tool: Option<&'a Tool>,
}

impl PairReader<'_> {
    fn read_all<'a>(&self, mut text: &'a str) -> Option<(Record, &'a str)> {
        let mut arguments = Record::new();
        while !self.is_end_of_call(text) {
            if !arguments.is_empty() {
                text = after_marker(text, &self.pairs.separator)?;
            }
            let (key, after_key) = self.read_key(text)?;
            let (value, after_value) = self.read_value(after_key, key)?;
            arguments.insert(key.into(), value);
            text = after_value;
        }
        Some((arguments, text))
    }

    fn is_end_of_call(&self, text: &str) -> bool {
        let begins_with = |marker: &str| !marker.trim().is_empty() && after_marker(text, marker).is_some();
        if self.format.between.as_deref().is_some_and(begins_with) {
            return true;
        }
        // In a format with no closing marker, the last call ends where the text does.
        if self.format.closing.trim().is_empty() {
            return text.trim_start().is_empty();
        }
        begins_with(&self.format.closing)
    }

    fn read_key<'a>(&self, text: &'a str) -> Option<(&'a str, &'a str)> {
        let text = after_marker(text, &self.pairs.before_key)?;
        let ends_key = self.pairs.after_key.trim_start().chars().next()?;
        let end = text[..text.floor_char_boundary(MAX_KEY_BYTES)].find(ends_key)?;

        let key = text[..end].trim();
        // `read_until` also tries this inside a value, whose text these characters tell from a key.
        if key.is_empty() || key.contains(['\n', '\'', '"', ',']) {
            return None;
        }
        Some((key, after_marker(&text[end..], &self.pairs.after_key)?))
    }

    fn read_value<'a>(&self, text: &'a str, key: &str) -> Option<(Value, &'a str)> {
        let Pairs { after_key, after_value, strings, .. } = self.pairs;
        let (value, rest) = match strings {
            Strings::Unquoted => {
                // White space is a part of the value, except for that which the template itself writes around it.
                let text = text.strip_prefix(trailing_space(after_key)).unwrap_or(text);
                let (written, rest) = self.read_until(text, after_value)?;
                let written = written.strip_suffix(leading_space(after_value)).unwrap_or(written);
                return Some((self.typed(written, key), rest));
            }
            Strings::Between(mark) => {
                if let Some(inside) = text.trim_start().strip_prefix(mark.as_str()) {
                    let (string, rest) = self.read_until(inside, &[mark.as_str(), after_value].concat())?;
                    return Some((string.into(), rest));
                }
                parse_marked_start(text, mark).ok()?
            }
            Strings::Escaped => parse_python_start(text).ok()?,
        };
        Some((value, after_marker(rest, after_value)?))
    }

    /// Reads a text that has no escapes. So it ends only at an `end` after which the call can go on.
    fn read_until<'a>(&self, text: &'a str, end: &str) -> Option<(&'a str, &'a str)> {
        let visible = text.char_indices().filter(|(_, letter)| !letter.is_whitespace());
        for at in visible.map(|(at, _)| at).chain([text.len()]) {
            let Some(rest) = after_marker(&text[at..], end) else { continue };
            let has_next_key = after_marker(rest, &self.pairs.separator).and_then(|next| self.read_key(next)).is_some();
            if has_next_key || self.is_end_of_call(rest) {
                return Some((&text[..at], rest));
            }
        }
        None
    }

    /// The value of an argument that was `written` with nothing to show whether it is a string.
    fn typed(&self, written: &str, key: &str) -> Value {
        let schema = self.tool.map_or(&Value::Null, |tool| tool.schema_of(key));
        match parse_python(written) {
            Ok(Value::Null) if may_be_null(schema) => Value::Null,
            // A string would not have been given quotation marks, so they are its own.
            Ok(value) if !may_be_string(schema) && !value.is_string() => value,
            _ => written.into(),
        }
    }
}

//! Writes a grammar in llguidance's variant of Lark's syntax.
//!
//! An *expression* there is a sequence of quoted texts, `/regular expressions/`, `<[token ids]>`, `%json {schemas}` and
//! names of rules. Text never matches a special token, which is named by its id.

use serde_json::{Value, json};

use crate::model::SpecialToken;

pub const ANY_TEXT: &str = "/(?s:.*)/";
pub const NOTHING: &str = "\"\"";
/// The white space that JSON may have between two of its tokens. Without a bound, a model could write nothing else.
const JSON_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

/// What becomes of a schema's keywords that cannot be honoured.
#[derive(Clone, Copy, PartialEq)]
pub enum Unsupported {
    Refuse,
    Ignore,
}

/// A grammar that is being written.
pub struct Lark<'a> {
    /// The special tokens that markers may have in them.
    special_tokens: &'a [SpecialToken],
    rules: Vec<String>,
}

/// A marker, cut at its first special token.
struct Split<'a> {
    text: &'a str,
    token: Option<u32>,
    rest: &'a str,
}

impl<'a> Lark<'a> {
    pub fn new(special_tokens: &'a [SpecialToken]) -> Self {
        Self { special_tokens, rules: Vec::new() }
    }

    /// The whole grammar, which matches the expression `start`.
    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}\n", self.rules.join("\n"))
    }

    /// Adds a rule for an expression, and returns its name.
    pub fn rule(&mut self, expression: &str) -> String {
        self.rule_with_options("", expression)
    }

    /// Adds a terminal for an expression of texts, and returns its name. It is matched as one regular expression, so
    /// there may be thousands of them, and one may begin another.
    pub fn terminal(&mut self, expression: &str) -> String {
        let name = format!("TERMINAL_{}", self.rules.len());
        self.rules.push(format!("{name}: {expression}"));
        name
    }

    fn rule_with_options(&mut self, options: &str, expression: &str) -> String {
        let name = format!("rule_{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {expression}"));
        name
    }

    /// The expression for a fixed text, in which special tokens stand for themselves.
    pub fn marker(&self, mut marker: &str) -> String {
        let mut items = Vec::new();
        while !marker.is_empty() {
            let Split { text, token, rest } = self.split(marker);
            if !text.is_empty() {
                items.push(quoted(text));
            }
            items.extend(token.map(|id| format!("<[{id}]>")));
            marker = rest;
        }
        if items.is_empty() { NOTHING.into() } else { items.join(" ") }
    }

    /// The expression for any text, up to and with the first `marker`.
    pub fn text_through(&mut self, marker: &str) -> String {
        let Split { text, .. } = self.split(marker);
        let rest_of_marker = self.marker(&marker[text.len()..]);
        if text.is_empty() {
            return format!("{ANY_TEXT} {rest_of_marker}");
        }

        // A lazy rule ends as soon as it matches.
        let through_text = self.rule_with_options("[lazy]", &format!("{ANY_TEXT} {}", quoted(text)));
        format!("{through_text} {rest_of_marker}")
    }

    /// The expression for JSON that satisfies a schema.
    pub fn json(&mut self, schema: &Value, unsupported: Unsupported) -> String {
        // A schema may be just `true` or `false`.
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        schema["x-guidance"] = json!({
            "whitespace_pattern": JSON_SPACE,
            // A model that was trained on `json.dumps` writes `é` as an escape. But llguidance would take a property
            // whose name is written so for an additional one, and not hold it to its schema.
            "json_allow_general_unicode_escapes": has_only_ascii_keys(&schema),
            "lenient": unsupported == Unsupported::Ignore,
        });
        self.rule(&format!("%json {schema}"))
    }

    fn split<'m>(&self, marker: &'m str) -> Split<'m> {
        for (at, _) in marker.char_indices() {
            let starting_here = self.special_tokens.iter().filter(|token| marker[at..].starts_with(&token.text));
            if let Some(token) = starting_here.max_by_key(|token| token.text.len()) {
                return Split { text: &marker[..at], token: Some(token.id), rest: &marker[at + token.text.len()..] };
            }
        }
        Split { text: marker, token: None, rest: "" }
    }
}

fn has_only_ascii_keys(value: &Value) -> bool {
    match value {
        Value::Object(entries) => entries.iter().all(|(key, inner)| key.is_ascii() && has_only_ascii_keys(inner)),
        Value::Array(items) => items.iter().all(has_only_ascii_keys),
        _ => true,
    }
}

/// The expression for a text that is only text.
pub fn quoted(text: &str) -> String {
    // Lark's strings are JSON's, except that the control character DEL needs an escape too.
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// The expression that matches any one of some others.
pub fn one_of(expressions: impl IntoIterator<Item = String>) -> String {
    format!("({})", expressions.into_iter().collect::<Vec<_>>().join(" | "))
}

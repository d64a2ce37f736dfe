//! Implements the `tojson` filter that transformers gives to chat templates, which is Python's `json.dumps`. Jinja's
//! own filter would escape HTML, and so give other tokens than the model was trained on.

use minijinja::{Error, value::Kwargs};
use serde_json::{Number, Value};

use super::python_compat::invalid;

const MAX_INDENT: usize = 64;

/// The `tojson` filter. It takes `indent`, `separators`, `sort_keys` and `ensure_ascii`, as `json.dumps` does.
pub fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(&value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }

    let mut style = JsonStyle::ONE_LINE;
    if let Some(indent) = options.get::<Option<usize>>("indent")? {
        style.indent = Some(indent.min(MAX_INDENT));
        style.comma = ",";
    }
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    if let Some([comma, colon]) = separators.as_deref() {
        style.comma = comma;
        style.colon = colon;
    }

    let text = style.write(&value, 0);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Ok(escape_to_ascii(&text));
    }
    Ok(text)
}

/// A value as `json.dumps` writes it with no options, except that text is not escaped to ASCII.
pub fn dumps(value: &Value) -> String {
    JsonStyle::ONE_LINE.write(value, 0)
}

fn escape_to_ascii(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        if unit < 128 {
            escaped.push(char::from(unit as u8));
        } else {
            escaped.push_str(&format!("\\u{unit:04x}"));
        }
    }
    escaped
}

/// The indentation and separators to write JSON with.
struct JsonStyle<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
}

impl JsonStyle<'_> {
    const ONE_LINE: Self = Self { indent: None, comma: ", ", colon: ": " };

    fn write(&self, value: &Value, depth: usize) -> String {
        match value {
            Value::Array(items) if !items.is_empty() => {
                let items: Vec<_> = items.iter().map(|item| self.write(item, depth + 1)).collect();
                format!("[{}]", self.join(&items, depth))
            }
            Value::Object(entries) if !entries.is_empty() => {
                let entries: Vec<_> =
                    entries.iter().map(|(key, value)| self.write_entry(key, value, depth + 1)).collect();
                format!("{{{}}}", self.join(&entries, depth))
            }
            Value::Number(number) => number_as_python(number),
            other => other.to_string(),
        }
    }

    fn write_entry(&self, key: &str, value: &Value, depth: usize) -> String {
        format!("{}{}{}", Value::from(key), self.colon, self.write(value, depth))
    }

    /// All that goes between the brackets of a list or an object at this depth.
    fn join(&self, items: &[String], depth: usize) -> String {
        let before_item = self.line_break(depth + 1);
        let separator = format!("{}{before_item}", self.comma);
        format!("{before_item}{}{}", items.join(&separator), self.line_break(depth))
    }

    fn line_break(&self, depth: usize) -> String {
        match self.indent {
            Some(indent) => format!("\n{}", " ".repeat(indent * depth)),
            None => String::new(),
        }
    }
}

/// Formats a number as Python does. Both Rust and Python use an exponent below 1e-4 and from 1e16 on, but Python gives
/// it a sign and at least two digits.
fn number_as_python(number: &Number) -> String {
    let text = match number.as_f64() {
        Some(float) if number.is_f64() => format!("{float:?}"),
        _ => return number.to_string(),
    };

    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}

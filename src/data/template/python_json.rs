//! Implements the `tojson` filter that transformers gives to chat templates, which is Python's `json.dumps`. Jinja's
//! own filter would escape HTML, and so give other tokens than the model was trained on.

use minijinja::{Error, ErrorKind, value::Kwargs};
use serde_json::{Number, Value};

/// The `tojson` filter. It takes `indent`, `separators`, `sort_keys` and `ensure_ascii`, as `json.dumps` does.
pub fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value =
        serde_json::to_value(&value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let text = JsonStyle { indent, comma, colon }.write(&value, 0);
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text);
    }
    let escaped = |unit: u16| if unit < 128 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    Ok(text.encode_utf16().map(escaped).collect())
}

/// A value as `json.dumps` writes it with no options, except that text is not escaped to ASCII.
pub fn dumps(value: &Value) -> String {
    JsonStyle { indent: None, comma: ", ", colon: ": " }.write(value, 0)
}

/// The indentation and separators to write JSON with.
struct JsonStyle<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
}

impl JsonStyle<'_> {
    fn write(&self, value: &Value, depth: usize) -> String {
        let line =
            |depth: usize| self.indent.map(|indent| format!("\n{}", " ".repeat(indent * depth))).unwrap_or_default();
        let joined = |items: Vec<String>| {
            format!("{}{}{}", line(depth + 1), items.join(&format!("{}{}", self.comma, line(depth + 1))), line(depth))
        };
        let entry = |(key, value): (&String, &Value)| {
            format!("{}{}{}", Value::from(key.as_str()), self.colon, self.write(value, depth + 1))
        };
        match value {
            Value::Array(items) if !items.is_empty() => {
                format!("[{}]", joined(items.iter().map(|item| self.write(item, depth + 1)).collect()))
            }
            Value::Object(entries) if !entries.is_empty() => {
                format!("{{{}}}", joined(entries.iter().map(entry).collect()))
            }
            Value::Number(number) => number_as_python(number),
            other => other.to_string(),
        }
    }
}

/// Formats a number as Python does. Both Rust and Python use an exponent below 1e-4 and from 1e16 on, but Python gives
/// it a sign and at least two digits.
fn number_as_python(number: &Number) -> String {
    let Some(text) = number.as_f64().filter(|_| number.is_f64()).map(|float| format!("{float:?}")) else {
        return number.to_string();
    };
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

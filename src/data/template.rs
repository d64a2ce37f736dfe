//! Chat templates, rendered as transformers renders them.

use std::io::{self, Write};

use fancy_regex::Regex;
use jiff::civil::DateTime;
use minijinja::{
    Environment, Error as Failure, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::{
    error::{Error, Result, bad},
    text::clip,
};

/// Instructions for one rendering. Real templates use about a hundred for each message.
const FUEL: u64 = 2_000_000;
const LARGEST_OUTPUT: usize = 64 << 20;

pub struct Template {
    environment: Environment<'static>,
    has_tool_form: bool,
}

impl Template {
    /// `for_tools` serves rows that have tools. The template takes `now` for the time, however long a run lasts.
    pub fn new(
        source: &str,
        for_tools: Option<&str>,
        variables: serde_json::Map<String, serde_json::Value>,
        now: DateTime,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(Failure::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, now)
                .map_err(|error| Failure::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        for (name, value) in variables {
            environment.add_global(name, Serde(value));
        }
        // `{% generation %}` only marks what to train, which is found here without it.
        let marks = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").map_err(Error::failure)?;
        for (name, source) in [("chat", Some(source)), ("tools", for_tools)] {
            let plain = source.map(|source| {
                marks.replace_all(source, |mark: &fancy_regex::Captures| {
                    format!("{}{}{}", &mark[1], if mark.get(2).is_some() { "endif" } else { "if true" }, &mark[3])
                })
            });
            plain
                .map(|plain| environment.add_template_owned(name, plain.replace("\r\n", "\n")))
                .transpose()
                .map_err(failed)?;
        }
        Ok(Self { environment, has_tool_form: for_tools.is_some() })
    }

    /// With `open_turn`, it ends with the prompt for the assistant's next turn.
    pub fn render(&self, messages: &[Value], tools: Option<&Value>, open_turn: bool) -> Result<String> {
        let name = if tools.is_some() && self.has_tool_form { "tools" } else { "chat" };
        let context = Value::from_pairs([
            ("messages", Value::from(messages.to_vec())),
            ("tools", tools.cloned().unwrap_or(Value::from(()))),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(open_turn)),
        ]);
        let mut output = Bounded(Vec::with_capacity(512));
        self.environment
            .get_template(name)
            .and_then(|template| template.render_captured_to(context, &mut output))
            .map_err(failed)?;
        String::from_utf8(output.0).map_err(Error::failure)
    }
}

fn failed(error: Failure) -> Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            bad!("the chat template does not end: it was stopped{line} after {FUEL} instructions")
        }
        (ErrorKind::WriteFailure, _) => bad!("the chat template writes more than {} MiB", LARGEST_OUTPUT >> 20),
        (kind, detail) => bad!("the chat template fails{line}: {}", clip(detail.unwrap_or(&kind.to_string()), 300)),
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LARGEST_OUTPUT {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Python's `json.dumps`, as transformers calls it. Jinja's own filter would escape HTML.
fn to_json(value: Value, options: Kwargs) -> Result<String, Failure> {
    let invalid = |error: serde_json::Error| Failure::new(ErrorKind::InvalidOperation, error.to_string());
    let mut value = serde_json::to_value(&value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let mut bytes = Vec::new();
    match (options.get::<Option<usize>>("indent")?, options.get::<Option<Vec<String>>>("separators")?.as_deref()) {
        (Some(indent), _) => value.serialize(&mut Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(&vec![b' '; indent.min(64)]),
        )),
        (None, Some([items, keys])) => {
            value.serialize(&mut Serializer::with_formatter(&mut bytes, Separated(items, keys)))
        }
        (None, _) => value.serialize(&mut Serializer::with_formatter(&mut bytes, Separated(", ", ": "))),
    }
    .map_err(invalid)?;
    let text = String::from_utf8_lossy(&bytes);
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text.into());
    }
    Ok(text
        .encode_utf16()
        .map(|unit| if unit < 128 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") })
        .collect())
}

/// What stands between items, and after a key.
struct Separated<'a>(&'a str, &'a str);

impl Formatter for Separated<'_> {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { self.0.as_bytes() })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.1.as_bytes())
    }
}

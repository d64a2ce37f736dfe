//! Renders Jinja chat templates as transformers renders them.
//!
//! A template comes with a downloaded model and is not trusted, so its instructions, its output and the values that it
//! builds are all limited.

use std::{
    cell::Cell,
    io::{self, Write},
};

use jiff::civil::DateTime;
use minijinja::{
    Environment, Error as JinjaError, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Serde, ValueKind},
};

use super::{python_compat, python_json::to_json, template_source::rewrite};
use crate::{
    error::{Error, Result, input_error},
    text::clip,
};

/// The most instructions for one rendering. Real templates use about a hundred for each message.
const FUEL: u64 = 2_000_000;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// The most bytes that one rendering may copy as it builds up values, which fuel does not count.
const MAX_COPIED_BYTES: usize = 512 << 20;

/// The deepest that a value in a namespace may nest.
const MAX_DEPTH: usize = 160;

thread_local!(static COPIED_BYTES: Cell<usize> = const { Cell::new(0) });

/// A compiled chat template, and optionally a second one for conversations that have tools.
pub struct ChatTemplate {
    environment: Environment<'static>,
    has_tool_template: bool,
}

impl ChatTemplate {
    /// Compiles `source`, and `tool_source` for rows that have tools. `variables` are the template's globals.
    /// `strftime_now` always formats `now`, so a row renders the same however long a run lasts.
    pub fn new(
        source: &str,
        tool_source: Option<&str>,
        variables: serde_json::Map<String, serde_json::Value>,
        now: DateTime,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(template_error)?);
        environment.set_fuel(Some(FUEL));
        python_compat::install(&mut environment);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(JinjaError::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, now)
                .map_err(|error| JinjaError::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        for (name, value) in variables {
            environment.add_global(name, Serde(value));
        }
        environment.add_test("affordable", charge_copy);
        for (name, source) in [("chat", Some(source)), ("tools", tool_source)] {
            if let Some(source) = source {
                environment.add_template_owned(name, rewrite(source)?).map_err(template_error)?;
            }
        }
        Ok(Self { environment, has_tool_template: tool_source.is_some() })
    }

    /// Renders a conversation. With `add_generation_prompt`, the text ends with the opening of the assistant's next
    /// turn.
    pub fn render(&self, messages: &[Value], tools: Option<&Value>, add_generation_prompt: bool) -> Result<String> {
        let name = if tools.is_some() && self.has_tool_template { "tools" } else { "chat" };
        let context = Value::from_pairs([
            ("messages", Value::from(messages.to_vec())),
            ("tools", tools.cloned().unwrap_or(Value::from(()))),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
        ]);
        COPIED_BYTES.set(0);
        let mut output = BoundedBuffer(Vec::with_capacity(512));
        self.environment
            .get_template(name)
            .and_then(|template| template.render_captured_to(context, &mut output))
            .map_err(template_error)?;
        String::from_utf8(output.0).map_err(Error::failure)
    }
}

/// The Jinja test `affordable`, which is run after each assignment to a namespace. It counts the value's bytes as
/// copied, and fails if a limit is passed.
fn charge_copy(value: Value) -> Result<bool, JinjaError> {
    let bytes = value.as_str().map_or_else(|| value.len().unwrap_or(0) * size_of::<Value>(), str::len);
    COPIED_BYTES.set(COPIED_BYTES.get() + bytes);
    if bytes > MAX_OUTPUT_BYTES / 2 || COPIED_BYTES.get() > MAX_COPIED_BYTES || !is_shallow(&value, MAX_DEPTH) {
        return Err(JinjaError::new(ErrorKind::InvalidOperation, "it builds up a value that does not end"));
    }
    Ok(true)
}

/// Whether lists and maps nest at most `depth` deep in a value. Writing one recurses, and a namespace can hold itself.
fn is_shallow(value: &Value, depth: usize) -> bool {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Map) {
        return true;
    }
    let mut items = value.try_iter().into_iter().flatten().map(|item| match value.kind() {
        ValueKind::Map => value.get_item(&item).unwrap_or_default(),
        _ => item,
    });
    COPIED_BYTES.set(COPIED_BYTES.get() + size_of::<Value>());
    depth > 0 && COPIED_BYTES.get() <= MAX_COPIED_BYTES && items.all(|item| is_shallow(&item, depth - 1))
}

fn template_error(error: JinjaError) -> Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            input_error!("the chat template does not end: it was stopped{line} after {FUEL} instructions")
        }
        (ErrorKind::WriteFailure, _) => {
            input_error!("the chat template writes more than {} MiB", MAX_OUTPUT_BYTES >> 20)
        }
        (kind, detail) => {
            input_error!("the chat template fails{line}: {}", clip(detail.unwrap_or(&kind.to_string()), 300))
        }
    }
}

/// An output buffer that refuses to grow past [`MAX_OUTPUT_BYTES`].
struct BoundedBuffer(Vec<u8>);

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

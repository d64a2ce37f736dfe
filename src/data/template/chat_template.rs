//! Renders Jinja chat templates as transformers renders them.
//!
//! A template comes with a downloaded model and is not trusted, so its instructions, its output and the values that it
//! builds are all limited.
//!
//! A namespace is Jinja's one mutable object, and so is how a loop builds up a value. `rewrite` adds a check after each
//! assignment to one.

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

use super::{
    python_compat::{self, invalid},
    python_json::to_json,
    rewrite::rewrite,
};
use crate::{
    error::{Error, Result, input_error},
    text::clip,
};

/// The most instructions for one rendering. Real templates use about a hundred for each message.
const FUEL: u64 = 2_000_000;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// The most bytes that one rendering may copy as it builds up values, which fuel does not count.
const MAX_COPIED_BYTES: usize = 512 << 20;

/// The largest value that a namespace may hold.
const MAX_VALUE_BYTES: usize = MAX_OUTPUT_BYTES / 2;
/// The deepest that a value in a namespace may nest.
const MAX_DEPTH: usize = 160;

// The bytes that the rendering on this thread has copied so far.
thread_local!(static COPIED_BYTES: Cell<usize> = const { Cell::new(0) });

/// What a rendered conversation ends with.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    LastMessage,
    /// The opening of the assistant's next turn, which a template writes under `add_generation_prompt`.
    GenerationPrompt,
}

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
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(template_error)?;
        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_fuel(Some(FUEL));

        python_compat::install(&mut environment);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", move |format: &str| format_time(format, now));
        environment.add_test("affordable", charge_copy);
        for (name, value) in variables {
            environment.add_global(name, Serde(value));
        }

        environment.add_template_owned("chat", rewrite(source)?).map_err(template_error)?;
        if let Some(tool_source) = tool_source {
            environment.add_template_owned("tools", rewrite(tool_source)?).map_err(template_error)?;
        }
        Ok(Self { environment, has_tool_template: tool_source.is_some() })
    }

    /// Renders a conversation.
    pub fn render(&self, messages: &[Value], tools: Option<&Value>, ending: Ending) -> Result<String> {
        self.render_with(messages, tools, &serde_json::Map::new(), ending)
    }

    /// Renders a conversation, with some `arguments` in place of the template's variables of their names.
    pub fn render_with(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        arguments: &serde_json::Map<String, serde_json::Value>,
        ending: Ending,
    ) -> Result<String> {
        let name = if tools.is_some() && self.has_tool_template { "tools" } else { "chat" };
        let template = self.environment.get_template(name).map_err(template_error)?;

        let none = Value::from(());
        // transformers always defines `documents`. Of two values with one name, the later one counts.
        let mut variables = vec![("documents", none.clone())];
        variables.extend(arguments.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))));
        variables.extend([
            ("messages", Value::from(messages.to_vec())),
            ("tools", tools.cloned().unwrap_or(none)),
            ("add_generation_prompt", Value::from(ending == Ending::GenerationPrompt)),
        ]);
        let context = Value::from_pairs(variables);

        COPIED_BYTES.set(0);
        let mut output = BoundedBuffer { bytes: Vec::with_capacity(512) };
        template.render_captured_to(context, &mut output).map_err(template_error)?;
        String::from_utf8(output.bytes).map_err(Error::failure)
    }
}

fn raise_exception(message: String) -> Result<Value, JinjaError> {
    Err(invalid(message))
}

fn format_time(format: &str, time: DateTime) -> Result<String, JinjaError> {
    jiff::fmt::strtime::format(format, time).map_err(|error| invalid(error.to_string()))
}

/// The Jinja test `affordable`, which is run after each assignment to a namespace. It counts the value's bytes as
/// copied, and fails if a limit is passed.
fn charge_copy(value: Value) -> Result<bool, JinjaError> {
    let bytes = match value.as_str() {
        Some(text) => text.len(),
        None => value.len().unwrap_or(0) * size_of::<Value>(),
    };
    charge_bytes(bytes)?;
    if bytes > MAX_VALUE_BYTES {
        return Err(endless_value());
    }

    charge_nesting(&value, MAX_DEPTH)?;
    Ok(true)
}

/// Counts each list and map in a value as copied, and fails if they nest more than `levels_left` deep. Writing a
/// value recurses, and a namespace can hold itself.
fn charge_nesting(value: &Value, levels_left: usize) -> Result<(), JinjaError> {
    let kind = value.kind();
    if kind != ValueKind::Seq && kind != ValueKind::Map {
        return Ok(());
    }
    charge_bytes(size_of::<Value>())?;
    if levels_left == 0 {
        return Err(endless_value());
    }

    let Ok(items) = value.try_iter() else { return Ok(()) };
    for item in items {
        // A map's items are its keys.
        let inner = if kind == ValueKind::Map { value.get_item(&item).unwrap_or_default() } else { item };
        charge_nesting(&inner, levels_left - 1)?;
    }
    Ok(())
}

fn charge_bytes(bytes: usize) -> Result<(), JinjaError> {
    COPIED_BYTES.set(COPIED_BYTES.get() + bytes);
    if COPIED_BYTES.get() > MAX_COPIED_BYTES {
        return Err(endless_value());
    }
    Ok(())
}

fn endless_value() -> JinjaError {
    invalid("it builds up a value that does not end")
}

fn template_error(error: JinjaError) -> Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    match error.kind() {
        ErrorKind::OutOfFuel => {
            input_error!("the chat template does not end: it was stopped{line} after {FUEL} instructions")
        }
        ErrorKind::WriteFailure => input_error!("the chat template writes more than {} MiB", MAX_OUTPUT_BYTES >> 20),
        kind => {
            let kind = kind.to_string();
            let cause = error.detail().unwrap_or(&kind);
            input_error!("the chat template fails{line}: {}", clip(cause, 300))
        }
    }
}

/// An output buffer that refuses to grow past [`MAX_OUTPUT_BYTES`].
struct BoundedBuffer {
    bytes: Vec<u8>,
}

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

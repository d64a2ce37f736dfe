//! Chat templates, rendered as transformers renders them.

use std::{
    cell::Cell,
    io::{self, Write},
};

use fancy_regex::Regex;
use jiff::civil::DateTime;
use minijinja::{Environment, Error as Failure, ErrorKind, Value, syntax::SyntaxConfig, value::Serde};

use super::python_json::to_json;
use crate::{
    error::{Error, Result, input_error},
    text::clip,
};

/// Instructions for one rendering. Real templates use about a hundred for each message.
const FUEL: u64 = 2_000_000;
const LARGEST_OUTPUT: usize = 64 << 20;
/// The bytes that one rendering may copy as it builds up texts, which fuel does not count.
const MOST_COPIED: usize = 512 << 20;

thread_local!(static COPIED: Cell<usize> = const { Cell::new(0) });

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
        environment.add_test("affordable", is_affordable);
        for (name, source) in [("chat", Some(source)), ("tools", for_tools)] {
            if let Some(source) = source {
                environment.add_template_owned(name, rewritten(source)?).map_err(failed)?;
            }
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
        COPIED.set(0);
        let mut output = Bounded(Vec::with_capacity(512));
        self.environment
            .get_template(name)
            .and_then(|template| template.render_captured_to(context, &mut output))
            .map_err(failed)?;
        String::from_utf8(output.0).map_err(Error::failure)
    }
}

/// The same template, on the same lines, as minijinja can run it within limits.
fn rewritten(source: &str) -> Result<String> {
    let rules = [
        // `{% generation %}` only marks what to train, which is found here without it.
        (r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", "${1}if true$2"),
        (r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", "${1}endif$2"),
        // Only a namespace carries a text from one pass of a loop to the next, so that is where it is measured.
        (r"(\{%[-+]?\s*)set +(\w+\.\w+) *=", "${1}if $2 is affordable %}{% endif %}{% set $2 ="),
    ];
    rules.into_iter().try_fold(source.replace("\r\n", "\n"), |source, (pattern, replacement)| {
        Ok(Regex::new(pattern).map_err(Error::failure)?.replace_all(&source, replacement).into_owned())
    })
}

fn is_affordable(value: Value) -> Result<bool, Failure> {
    let bytes = value.as_str().map_or_else(|| value.len().unwrap_or(0) * size_of::<Value>(), str::len);
    COPIED.set(COPIED.get() + bytes);
    if bytes > LARGEST_OUTPUT / 2 || COPIED.get() > MOST_COPIED {
        return Err(Failure::new(ErrorKind::InvalidOperation, "it builds up a value that does not end"));
    }
    Ok(true)
}

fn failed(error: Failure) -> Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            input_error!("the chat template does not end: it was stopped{line} after {FUEL} instructions")
        }
        (ErrorKind::WriteFailure, _) => input_error!("the chat template writes more than {} MiB", LARGEST_OUTPUT >> 20),
        (kind, detail) => {
            input_error!("the chat template fails{line}: {}", clip(detail.unwrap_or(&kind.to_string()), 300))
        }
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

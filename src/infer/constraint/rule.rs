//! Defines what a reply can be held to, and the limits on that.

use serde_json::Value;

use crate::{
    data::Tool,
    error::{Result, bail},
};

/// The most bytes in a schema as compact JSON, in a regular expression, or in all the choices together.
const MAX_RULE_BYTES: usize = 64 << 10;
/// The most tools to whose calls a reply can be held.
const MAX_TOOLS: usize = 128;

/// What may follow a reply's reasoning: its content or its calls. At least one of the two must be possible.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplyRule {
    /// `None` if the reply must call a tool.
    pub content: Option<ContentRule>,
    /// `None` if it must not.
    pub calls: Option<CallRule>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ContentRule {
    /// Any text, which calls may follow.
    Any,
    /// JSON that satisfies this JSON Schema.
    Json(Value),
    /// A text that this regular expression matches from its start to its end.
    Regex(String),
    /// One of these texts.
    Choices(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct CallRule {
    pub tools: Vec<Tool>,
    pub allows_several: bool,
}

impl From<ContentRule> for ReplyRule {
    fn from(content: ContentRule) -> Self {
        Self { content: Some(content), calls: None }
    }
}

impl ReplyRule {
    /// Refuses a rule that allows nothing, or that is past a limit.
    pub(super) fn validate(&self) -> Result<()> {
        match &self.content {
            Some(ContentRule::Json(schema)) => {
                ensure_small("the schema", schema.to_string().len())?;
                ensure_exact_numbers(schema)?;
            }
            Some(ContentRule::Regex(pattern)) => ensure_small("the regular expression", pattern.len())?,
            Some(ContentRule::Choices(choices)) if choices.is_empty() => bail!("the list of choices is empty"),
            Some(ContentRule::Choices(choices)) => {
                ensure_small("the list of choices", choices.iter().map(|choice| choice.len() + 1).sum())?;
            }
            None if self.calls.is_none() => bail!("a reply can have neither content nor calls"),
            Some(ContentRule::Any) | None => {}
        }

        let Some(CallRule { tools, .. }) = &self.calls else { return Ok(()) };
        if tools.is_empty() || tools.len() > MAX_TOOLS {
            bail!("a call must be of one of 1 to {MAX_TOOLS} tools, and there are {}", tools.len());
        }
        for tool in tools.iter().filter(|tool| tool.is_strict) {
            ensure_exact_numbers(&tool.parameters)?;
        }
        let schema_bytes = tools.iter().map(|tool| tool.parameters.to_string().len()).sum();
        ensure_small("the list of the tools' schemas", schema_bytes)
    }

    /// Whether white space before the content would be taken for a part of it.
    pub(super) fn is_space_significant(&self) -> bool {
        match &self.content {
            Some(ContentRule::Regex(_)) => true,
            Some(ContentRule::Choices(choices)) => choices.iter().any(|choice| choice.starts_with(char::is_whitespace)),
            _ => false,
        }
    }
}

fn ensure_small(what: &str, bytes: usize) -> Result<()> {
    if bytes > MAX_RULE_BYTES {
        bail!("{what} has {bytes} bytes, and the limit is {} KiB", MAX_RULE_BYTES >> 10);
    }
    Ok(())
}

/// Refuses a schema with a number that llguidance would round, since it computes in f64.
fn ensure_exact_numbers(value: &Value) -> Result<()> {
    const FIRST_INEXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

    let inner: Vec<&Value> = match value {
        Value::Number(number) if number.as_f64().is_some_and(|number| number.abs() >= FIRST_INEXACT) => {
            bail!("the schema has the number {number}, and a reply can be held only to numbers below 2^53");
        }
        Value::Object(entries) => entries.values().collect(),
        Value::Array(items) => items.iter().collect(),
        _ => Vec::new(),
    };
    for value in inner {
        ensure_exact_numbers(value)?;
    }
    Ok(())
}

//! What a row is, and how it is found in a record's columns.

use serde_json::{Map, Value, json};

use crate::{
    config::Columns,
    error::{Error, Result, bail, input_error},
    text::{list, quote},
};

pub type Record = Map<String, Value>;

const CHATS: [&str; 2] = ["messages", "conversations"];
/// What a message's text may be called.
pub const SAID: [&str; 2] = ["content", "value"];
const PAIRS: [(&str, &str); 4] =
    [("prompt", "completion"), ("input", "output"), ("question", "answer"), ("raw", "clean")];

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Its line in its file, or in Parquet its number.
    pub line: usize,
    pub content: Content,
    /// The inject ops that made it, in a prepared file.
    pub ops: Vec<String>,
    /// Its other columns that hold something.
    pub unread: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Text(String),
    Pair {
        system: Option<String>,
        prompt: String,
        completion: String,
    },
    /// Assistant turns are trained from index `from` on.
    Chat {
        messages: Vec<Record>,
        tools: Option<Value>,
        from: usize,
    },
}

impl Content {
    pub fn has_empty_reply(&self) -> bool {
        let is_empty = |reply: &Record| {
            reply["content"].as_str().is_some_and(|text| text.trim().is_empty()) && !reply.contains_key("tool_calls")
        };
        match self {
            Self::Text(reply) | Self::Pair { completion: reply, .. } => reply.trim().is_empty(),
            Self::Chat { messages, .. } => {
                messages.iter().any(|message| is_trained_reply(message) && is_empty(message))
            }
        }
    }
}

/// An assistant's turn, unless it has OpenAI's `weight` of 0.
pub fn is_trained_reply(message: &Record) -> bool {
    message["role"] == "assistant" && message.get("weight").and_then(Value::as_f64) != Some(0.0)
}

/// The columns that a row is read from.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    Text(&'a str),
    Pair(&'a str, &'a str),
    Alpaca,
    Chat(&'a str),
}

/// Headers are matched whatever their case, and whatever space is around them.
pub fn same_name(a: &str, b: &str) -> bool {
    let (a, b) = (a.trim(), b.trim());
    a.eq_ignore_ascii_case(b) || !a.is_ascii() && a.to_lowercase() == b.to_lowercase()
}

impl<'a> Shape<'a> {
    /// The first shape whose columns are all there.
    pub fn among(names: &[&str], columns: Option<&'a Columns>) -> Option<Self> {
        let has = |wanted: &str| names.iter().any(|name| same_name(name, wanted));
        let fits = |shape: &Self| match *shape {
            Self::Text(column) | Self::Chat(column) => has(column),
            Self::Pair(prompt, completion) => has(prompt) && has(completion),
            Self::Alpaca => has("instruction") && has("output"),
        };
        match columns {
            Some(Columns { prompt: Some(prompt), completion: Some(completion), .. }) => {
                Some(Self::Pair(prompt, completion)).filter(fits)
            }
            Some(Columns { text, .. }) => text.as_deref().map(Self::Text).filter(fits),
            None => {
                let pairs = PAIRS.map(|(prompt, completion)| Self::Pair(prompt, completion));
                CHATS
                    .map(Self::Chat)
                    .into_iter()
                    .chain([Self::Alpaca])
                    .chain(pairs)
                    .chain([Self::Text("text")])
                    .find(fits)
            }
        }
    }

    /// Lists the columns that were found, and the YAML that would map them.
    pub fn none_fits(names: &[&str], columns: Option<&Columns>) -> Error {
        let found = list(names.iter().map(|name| quote(name.trim())));
        let shown = |name: &str| Value::from(crate::text::clip(name.trim(), 100).as_ref());
        let (mapping, guess) = match likeliest(names)[..] {
            [prompt, completion, ..] => {
                let (prompt, completion) = (shown(prompt), shown(completion));
                let mapping = format!("{{prompt: {prompt}, completion: {completion}}}");
                (mapping, Some(json!({"prompt": prompt, "completion": completion})))
            }
            [text] => (format!("{{text: {}}}", shown(text)), Some(json!({"text": shown(text)}))),
            [] => ("{prompt: …, completion: …}".into(), None),
        };
        let wanted = columns.iter().flat_map(|columns| [&columns.prompt, &columns.completion, &columns.text]).flatten();
        let problem = match columns {
            Some(_) => {
                input_error!("`columns` names {}, and the columns are {found}", list(wanted.map(|name| quote(name))))
            }
            None => input_error!("no known kind of row has the columns {found}"),
        };
        let error = problem.note(format_args!("Name the ones to read in train.yaml, such as\n  columns: {mapping}"));
        match guess {
            Some(guess) => error.suggesting("columns", guess),
            None => error,
        }
    }
}

/// The columns, with the likeliest prompt first and the likeliest completion second.
fn likeliest<'a>(names: &[&'a str]) -> Vec<&'a str> {
    const ASKS: &[&str] =
        &["prompt", "instruction", "question", "query", "input", "request", "source", "user", "message", "text"];
    const ANSWERS: &[&str] =
        &["completion", "response", "answer", "output", "reply", "target", "summary", "assistant", "label"];
    let ends_in =
        |name: &str, word: &str| name.trim().rsplit([' ', '_', '-']).next().is_some_and(|last| same_name(last, word));
    let is_index = |name: &str| ["", "#", "id", "index", "idx", "no.", "number"].iter().any(|word| ends_in(name, word));
    let mut rest: Vec<_> = names.iter().copied().filter(|name| !is_index(name)).collect();
    let known = [ASKS, ANSWERS].map(|usual| {
        let place = usual.iter().find_map(|usual| rest.iter().position(|name| ends_in(name, usual)));
        place.map(|place| rest.remove(place))
    });
    let mut rest = rest.into_iter();
    known.into_iter().filter_map(|known| known.or_else(|| rest.next())).collect()
}

impl Row {
    pub fn of(record: Record, line: usize, columns: Option<&Columns>) -> Result<Self> {
        let names: Vec<_> = record.keys().map(String::as_str).collect();
        // A table that mixes conversations and pairs has every column in every row.
        let is_absent = |name: &&str| record[*name].is_null() && CHATS.iter().any(|chat| same_name(name, chat));
        let present: Vec<_> = names.iter().copied().filter(|name| !is_absent(name)).collect();
        let shape = Shape::among(&present, columns).or_else(|| Shape::among(&names, columns));
        let shape = shape.ok_or_else(|| Shape::none_fits(&names, columns))?;
        let mut cells = Cells(record);
        let content = match shape {
            Shape::Text(column) => Content::Text(cells.required(column)?),
            Shape::Chat(column) => {
                let own = cells.optional("system")?.map(|system| message("system", &system));
                let mut messages = turns(cells.take(column)?, column)?;
                messages.splice(0..0, own.filter(|_| messages.first().is_none_or(|first| first["role"] != "system")));
                Content::Chat { messages, tools: cells.tools()?, from: 0 }
            }
            Shape::Alpaca => {
                let parts = [Some(cells.required("instruction")?), cells.optional("input")?];
                let prompt = parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n");
                Content::Pair { system: cells.optional("system")?, prompt, completion: cells.required("output")? }
            }
            Shape::Pair(prompt, completion) => match (cells.take(prompt)?, cells.take(completion)?) {
                (asked @ Value::Array(_), answered) => {
                    let asked = turns(asked, prompt)?;
                    let answered = match answered {
                        Value::String(reply) => vec![message("assistant", &reply)],
                        other => turns(other, completion)?,
                    };
                    Content::Chat { from: asked.len(), messages: [asked, answered].concat(), tools: cells.tools()? }
                }
                (asked, answered) => Content::Pair {
                    system: cells.optional("system")?,
                    prompt: text(asked, prompt)?,
                    completion: text(answered, completion)?,
                },
            },
        };
        let ops = cells.0.swap_remove("injected").and_then(|ops| serde_json::from_value(ops).ok()).unwrap_or_default();
        let unread =
            cells.0.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.trim().into()).collect();
        Ok(Self { line, content, ops, unread })
    }
}

struct Cells(Record);

impl Cells {
    fn take(&mut self, name: &str) -> Result<Value> {
        let mut found = self.0.iter_mut().filter(|(key, _)| same_name(key, name));
        match (found.next(), found.next()) {
            (Some((first, _)), Some((second, _))) if first == second.trim() => {
                bail!("two columns are named {}", quote(first))
            }
            (Some((first, _)), Some((second, _))) => {
                bail!("{} and {} are the same column twice", quote(first), quote(second))
            }
            (found, _) => Ok(found.map(|(_, value)| value.take()).unwrap_or_default()),
        }
    }

    fn required(&mut self, name: &str) -> Result<String> {
        text(self.take(name)?, name)
    }

    fn optional(&mut self, name: &str) -> Result<Option<String>> {
        let value = Some(self.take(name)?).filter(|value| !value.is_null() && value != "");
        value.map(|value| text(value, name)).transpose()
    }

    fn tools(&mut self) -> Result<Option<Value>> {
        let tools = without_nulls(parsed(self.take("tools")?, "tools")?);
        Ok(Some(tools).filter(|tools| !tools.is_null() && *tools != json!([])))
    }
}

fn text(value: Value, name: &str) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Null => bail!("{} is empty", quote(name)),
        Value::Array(_) | Value::Object(_) => {
            bail!("{} must be text, but is a list, an object or binary data", quote(name))
        }
    }
}

/// A value that tables and some APIs hold as JSON text.
fn parsed(value: Value, name: &str) -> Result<Value> {
    match value {
        Value::String(text) if text.trim().is_empty() => Ok(Value::Null),
        Value::String(text) => serde_json::from_str(&text)
            .map_err(|error| input_error!("{} is text that is not JSON: {error}", quote(name))),
        other => Ok(other),
    }
}

/// Parquet gives every row every field, and a template tells a null one from an absent one.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

pub fn message(role: &str, content: &str) -> Record {
    Record::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

fn turns(value: Value, column: &str) -> Result<Vec<Record>> {
    let Value::Array(turns) = without_nulls(parsed(value, column)?) else {
        bail!("{} must be a list of messages", quote(column))
    };
    turns
        .into_iter()
        .zip(1..)
        .map(|(given, number)| turn(given).map_err(|error| error.within(format_args!("message {number}"))))
        .collect()
}

/// One message, as templates expect it: a known role, text content, and parsed arguments.
fn turn(given: Value) -> Result<Record> {
    let Value::Object(mut fields) = given else { bail!("it must be an object with `role` and `content`") };
    let mut take = |names: [&str; 2]| names.iter().find_map(|name| fields.shift_remove(*name));
    let role = text(take(["role", "from"]).unwrap_or_default(), "role")?;
    let content = take(SAID);
    // OpenAI's older form of a tool call.
    if let Some(call) = fields.shift_remove("function_call") {
        fields.insert("tool_calls".into(), json!([{"type": "function", "function": call}]));
    }
    let role = match role.trim().to_lowercase().as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" => "assistant",
        "system" => "system",
        "developer" => "developer",
        "tool" | "function" | "ipython" | "observation" => "tool",
        _ => bail!("unknown role {}; there are system, user, assistant, tool", quote(&role)),
    };
    let content = match content {
        Some(Value::Array(parts)) => {
            let part = |part: &Value| {
                part.as_str()
                    .or(part["text"].as_str())
                    .map(String::from)
                    .ok_or_else(|| input_error!("it has a part that is not text"))
            };
            parts.iter().map(part).collect::<Result<String>>()?
        }
        None if fields.contains_key("tool_calls") => String::new(),
        other => text(other.unwrap_or_default(), "content")?,
    };
    if fields.get("tool_calls") == Some(&json!([])) {
        fields.shift_remove("tool_calls");
    }
    for call in fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        let place = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
        if let Some(arguments) = call.pointer_mut(place) {
            *arguments =
                Some(parsed(arguments.take(), "arguments")?).filter(|value| !value.is_null()).unwrap_or(json!({}));
        }
    }
    Ok(message(role, &content).into_iter().chain(fields).collect())
}

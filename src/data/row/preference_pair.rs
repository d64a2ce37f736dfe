//! Reads a preference pair, in the forms that TRL, Axolotl, LLaMA-Factory and OpenAI use.
//!
//! Each side is rewritten as a supervised record with the same prompt, and is then read as any such record is.

use serde_json::Value;

use super::{
    cells::{Record, cell_text},
    columns::{REJECTED_COLUMNS, same_column_name},
    messages::{message, parse_messages},
    row::DataRow,
};
use crate::{
    config::Columns,
    error::{Result, bail, input_error},
    text::{list, quote},
};

const CHOSEN_COLUMNS: [&str; 6] =
    ["chosen", "chosen_response", "chosen_messages", "response_chosen", "chosen_completion", "preferred_output"];
const PROMPT_COLUMNS: [&str; 6] = ["prompt", "conversations", "messages", "instruction", "question", "input"];

/// The record's own spelling of the column that the config names, or else of the first of the usual ones that has a value.
fn find(record: &Record, named: Option<&str>, usual: &[&str]) -> Option<String> {
    let has = |wanted: &str| record.iter().find(|(name, value)| same_column_name(name, wanted) && !value.is_null());
    named.map_or_else(|| usual.iter().find_map(|wanted| has(wanted)), has).map(|(name, _)| name.clone())
}

/// Whether a record is meant as a pair, even if a side is missing.
pub fn is_pair(record: &Record, columns: Option<&Columns>) -> bool {
    let is_side =
        |name: &String| REJECTED_COLUMNS.iter().chain(&CHOSEN_COLUMNS).any(|side| same_column_name(name, side));
    columns.map_or_else(|| record.keys().any(is_side), |columns| columns.chosen.is_some())
}

/// A prompt or a side.
enum Part {
    Text(String),
    Messages(Vec<Record>),
}

impl Part {
    fn read(value: Value, column: &str) -> Result<Self> {
        let value = match value {
            // A table holds messages as JSON text. A reply may be JSON too, but then it is no list of messages.
            Value::String(text) if text.trim_start().starts_with("[{") => {
                return Ok(parse_messages(text.as_str().into(), column).map_or(Self::Text(text), Self::Messages));
            }
            Value::Object(mut inner) if inner.contains_key("messages") => inner["messages"].take(),
            one @ Value::Object(_) => vec![one].into(),
            list @ Value::Array(_) => list,
            other => return cell_text(other, column).map(Self::Text),
        };
        parse_messages(value, column).map(Self::Messages)
    }

    fn into_messages(self, role: &str) -> Vec<Record> {
        match self {
            Self::Text(text) => vec![message(role, &text)],
            Self::Messages(messages) => messages,
        }
    }
}

/// Takes the beginning that two whole conversations or texts share off them, as their prompt.
fn implicit_prompt(sides: &mut [Part; 2]) -> Result<Part> {
    match sides {
        [Part::Messages(chosen), Part::Messages(rejected)] => {
            let shared = chosen.iter().zip(&*rejected).take_while(|(a, b)| a == b).count();
            let length = shared.min(chosen.len().min(rejected.len()).saturating_sub(1));
            if length == 0 || [&*chosen, &*rejected].iter().any(|side| side[length]["role"] != "assistant") {
                bail!("its two conversations must be the same up to a reply of the assistant");
            }
            rejected.drain(..length);
            Ok(Part::Messages(chosen.drain(..length).collect()))
        }
        [Part::Text(chosen), Part::Text(rejected)] => {
            let shared = chosen.char_indices().zip(rejected.chars()).take_while(|((_, a), b)| a == b);
            let last_space = shared.filter(|((_, letter), _)| letter.is_whitespace()).last().map(|((at, _), _)| at);
            let length =
                last_space.ok_or_else(|| input_error!("it has no prompt, and its two texts do not begin alike"))?;
            rejected.drain(..length);
            Ok(Part::Text(chosen.drain(..length).collect()))
        }
        _ => bail!("it has no prompt, and one side is a text while the other is a list of messages"),
    }
}

/// Reads a pair. The row's content is the chosen side.
pub fn read_pair(mut record: Record, line: usize, columns: Option<&Columns>) -> Result<DataRow> {
    let named = columns.cloned().unwrap_or_default();
    let found = list(record.keys().map(|name| quote(name.trim())));
    let mut side = |named: Option<&String>, usual: &[&str]| {
        let wanted = named.map_or(usual[0], String::as_str);
        let column = find(&record, named.map(String::as_str), usual);
        let column =
            column.ok_or_else(|| input_error!("the pair has no {}; its columns are {found}", quote(wanted)))?;
        Part::read(record.shift_remove(&column).unwrap_or_default(), &column)
    };
    let mut sides = [side(named.chosen.as_ref(), &CHOSEN_COLUMNS)?, side(named.rejected.as_ref(), &REJECTED_COLUMNS)?];
    let column = find(&record, named.prompt_column(), &PROMPT_COLUMNS);
    if let (Some(name), None) = (&named.prompt, &column) {
        bail!("the pair has no {}; its columns are {found}", quote(name));
    }
    let given = column.as_ref().and_then(|column| Some((record.shift_remove(column)?, column)));
    // Where each side is a whole conversation, a prompt beside them only repeats its beginning.
    let is_whole = |side: &Part| matches!(side, Part::Messages(all) if all.first().is_some_and(|first| first["role"] != "assistant"));
    let mut prompt = match given.filter(|_| !sides.iter().all(is_whole)) {
        Some((value, column)) => Part::read(value, column)?,
        None => implicit_prompt(&mut sides)?,
    };
    let is_instruction = column.is_some_and(|column| same_column_name(&column, "instruction"));
    if let (Part::Text(text), Some(input), true) = (&mut prompt, find(&record, None, &["input"]), is_instruction) {
        let input = cell_text(record.shift_remove(&input).unwrap_or_default(), "input")?;
        text.extend((!input.is_empty()).then(|| format!("\n\n{input}")));
    }
    let (prompt, sides): (Value, [Value; 2]) = match (prompt, sides) {
        (Part::Text(prompt), [Part::Text(chosen), Part::Text(rejected)]) => {
            (prompt.into(), [chosen.into(), rejected.into()])
        }
        (prompt, sides) => {
            let mut messages = prompt.into_messages("user");
            let system = find(&record, None, &["system"]).and_then(|column| record.shift_remove(&column));
            let has_own = messages.first().is_some_and(|first| first["role"] == "system");
            let system = system.as_ref().and_then(Value::as_str).filter(|text| !text.is_empty() && !has_own);
            messages.splice(0..0, system.map(|text| message("system", text)));
            (Value::from_iter(messages), sides.map(|side| Value::from_iter(side.into_messages("assistant"))))
        }
    };
    // These names are none that a user's column would have.
    let (prompt_key, reply_key) = ("the prompt", "the pair's reply");
    let columns = Columns { prompt: Some(prompt_key.into()), completion: Some(reply_key.into()), ..Columns::default() };
    record.insert(prompt_key.into(), prompt);
    let [chosen, rejected] = sides.map(|side| {
        let mut own = record.clone();
        own.insert(reply_key.into(), side);
        DataRow::from_record(own, line, Some(&columns)).map(DataRow::with_only_last_reply)
    });
    Ok(DataRow { rejected: Some(rejected?.content), ..chosen? })
}

//! Reads a preference pair, in the forms that TRL, Axolotl, LLaMA-Factory and OpenAI use.
//!
//! Each side is rewritten as a supervised record with the same prompt, and is then read as any such record is.

use serde_json::Value;

use super::{
    cells::{Record, cell_text, filled_cell},
    columns::{REJECTED_COLUMNS, is_one_of, same_column_name},
    data_row::DataRow,
    messages::{message, parse_messages, starts_with_system_message},
};
use crate::{
    config::Columns,
    error::{Error, Result, bail, input_error},
    text::{list, quote},
};

const CHOSEN_COLUMNS: [&str; 6] =
    ["chosen", "chosen_response", "chosen_messages", "response_chosen", "chosen_completion", "preferred_output"];
const PROMPT_COLUMNS: [&str; 6] = ["prompt", "conversations", "messages", "instruction", "question", "input"];

/// The columns of the supervised record that a side becomes. No column of a user's would have these names.
const PROMPT_KEY: &str = "the prompt";
const REPLY_KEY: &str = "the pair's reply";

/// Whether a record is meant as a pair, even if a side is missing.
pub fn is_pair(record: &Record, columns: Option<&Columns>) -> bool {
    match columns {
        Some(columns) => columns.chosen.is_some(),
        None => record.keys().any(|name| is_one_of(name, &REJECTED_COLUMNS) || is_one_of(name, &CHOSEN_COLUMNS)),
    }
}

/// Reads a pair. The row's content is the chosen side.
pub fn read_pair(mut record: Record, line: usize, columns: Option<&Columns>) -> Result<DataRow> {
    let pair = Pair::take_from(&mut record, columns)?;
    let pair = pair.into_one_kind(&mut record);
    record.insert(PROMPT_KEY.into(), pair.prompt.into_value());

    let side_columns =
        Columns { prompt: Some(PROMPT_KEY.into()), completion: Some(REPLY_KEY.into()), ..Columns::default() };
    let rejected = read_side(record.clone(), pair.rejected, line, &side_columns)?;
    let chosen = read_side(record, pair.chosen, line, &side_columns)?;
    Ok(DataRow { rejected: Some(rejected.content), ..chosen })
}

fn read_side(mut record: Record, reply: Part, line: usize, columns: &Columns) -> Result<DataRow> {
    record.insert(REPLY_KEY.into(), reply.into_value());
    let row = DataRow::from_record(record, line, Some(columns))?;
    Ok(row.with_only_last_reply())
}

/// A value that has been taken out of a record.
struct Cell {
    /// The record's own spelling of the column's name.
    column: String,
    value: Value,
}

/// Takes the column that the config names, or if it names none the first of the usual ones that has a value.
fn take_cell(record: &mut Record, named: Option<&str>, usual: &[&str]) -> Option<Cell> {
    let (column, _) = match named {
        Some(named) => filled_cell(record, named)?,
        None => usual.iter().find_map(|wanted| filled_cell(record, wanted))?,
    };
    let column = column.clone();
    let value = record.shift_remove(&column)?;
    Some(Cell { column, value })
}

/// A prompt or a side.
enum Part {
    Text(String),
    Messages(Vec<Record>),
}

impl Part {
    fn read(Cell { column, value }: Cell) -> Result<Self> {
        let messages = match value {
            // A table holds messages as JSON text. A reply may be JSON too, but then it is no list of messages.
            Value::String(text) if text.trim_start().starts_with("[{") => {
                return match parse_messages(text.as_str().into(), &column) {
                    Ok(messages) => Ok(Self::Messages(messages)),
                    Err(_) => Ok(Self::Text(text)),
                };
            }
            Value::Object(mut inner) if inner.contains_key("messages") => inner["messages"].take(),
            Value::Object(_) => Value::Array(vec![value]),
            Value::Array(_) => value,
            other => return cell_text(other, &column).map(Self::Text),
        };
        parse_messages(messages, &column).map(Self::Messages)
    }

    fn is_text(&self) -> bool {
        matches!(self, Self::Text(_))
    }

    /// Whether it has turns before its first reply.
    fn is_whole_conversation(&self) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Messages(messages) => messages.first().is_some_and(|first| first["role"] != "assistant"),
        }
    }

    /// Its messages. A text becomes one message with this role.
    fn into_messages(self, role: &str) -> Vec<Record> {
        match self {
            Self::Text(text) => vec![message(role, &text)],
            Self::Messages(messages) => messages,
        }
    }

    fn into_value(self) -> Value {
        match self {
            Self::Text(text) => text.into(),
            Self::Messages(messages) => messages.into(),
        }
    }
}

/// A prompt, and the two replies to it.
struct Pair {
    prompt: Part,
    chosen: Part,
    rejected: Part,
}

impl Pair {
    /// Takes the columns of the sides and of the prompt out of a record.
    fn take_from(record: &mut Record, columns: Option<&Columns>) -> Result<Self> {
        let default_columns = Columns::default();
        let named = columns.unwrap_or(&default_columns);
        // The columns are listed for errors before any is taken out.
        let column_list = list(record.keys().map(|name| quote(name.trim())));

        let mut chosen = take_side(record, named.chosen.as_deref(), &CHOSEN_COLUMNS, &column_list)?;
        let mut rejected = take_side(record, named.rejected.as_deref(), &REJECTED_COLUMNS, &column_list)?;
        let given_prompt = take_cell(record, named.prompt_column(), &PROMPT_COLUMNS);
        if let Some(name) = &named.prompt
            && given_prompt.is_none()
        {
            return Err(missing_part_error(name, &column_list));
        }
        let is_instruction = given_prompt.as_ref().is_some_and(|cell| same_column_name(&cell.column, "instruction"));

        // Where each side is a whole conversation, a prompt beside them only repeats its beginning.
        let are_whole = chosen.is_whole_conversation() && rejected.is_whole_conversation();
        let mut prompt = match given_prompt {
            Some(cell) if !are_whole => Part::read(cell)?,
            _ => take_shared_prompt(&mut chosen, &mut rejected)?,
        };

        if is_instruction && let Part::Text(instruction) = &mut prompt {
            append_input(instruction, record)?;
        }
        Ok(Self { prompt, chosen, rejected })
    }

    /// The same pair with only texts or only messages. Messages begin with the record's system prompt, which is taken
    /// out of it.
    fn into_one_kind(self, record: &mut Record) -> Self {
        if self.prompt.is_text() && self.chosen.is_text() && self.rejected.is_text() {
            return self;
        }

        let mut prompt = self.prompt.into_messages("user");
        if let Some(cell) = take_cell(record, None, &["system"])
            && let Some(system) = cell.value.as_str()
            && !system.is_empty()
            && !starts_with_system_message(&prompt)
        {
            prompt.insert(0, message("system", system));
        }

        Self {
            prompt: Part::Messages(prompt),
            chosen: Part::Messages(self.chosen.into_messages("assistant")),
            rejected: Part::Messages(self.rejected.into_messages("assistant")),
        }
    }
}

/// Takes a side, which must be there. `column_list` lists the record's columns, for the error.
fn take_side(record: &mut Record, named: Option<&str>, usual: &[&str], column_list: &str) -> Result<Part> {
    match take_cell(record, named, usual) {
        Some(cell) => Part::read(cell),
        None => Err(missing_part_error(named.unwrap_or(usual[0]), column_list)),
    }
}

fn missing_part_error(wanted: &str, column_list: &str) -> Error {
    input_error!("the pair has no {}; its columns are {column_list}", quote(wanted))
}

/// Moves the record's `input` to the end of an instruction, as Alpaca's format has it.
fn append_input(instruction: &mut String, record: &mut Record) -> Result<()> {
    let Some(cell) = take_cell(record, None, &["input"]) else { return Ok(()) };
    let input = cell_text(cell.value, "input")?;
    if !input.is_empty() {
        instruction.push_str("\n\n");
        instruction.push_str(&input);
    }
    Ok(())
}

/// Takes the beginning that two whole conversations or texts share off them, as their prompt.
fn take_shared_prompt(chosen: &mut Part, rejected: &mut Part) -> Result<Part> {
    match (chosen, rejected) {
        (Part::Messages(chosen), Part::Messages(rejected)) => {
            let length = shared_turns(chosen, rejected)?;
            rejected.drain(..length);
            Ok(Part::Messages(chosen.drain(..length).collect()))
        }
        (Part::Text(chosen), Part::Text(rejected)) => {
            let Some(length) = last_shared_space(chosen, rejected) else {
                bail!("it has no prompt, and its two texts do not begin alike");
            };
            rejected.drain(..length);
            Ok(Part::Text(chosen.drain(..length).collect()))
        }
        _ => bail!("it has no prompt, and one side is a text while the other is a list of messages"),
    }
}

/// How many messages two conversations share before a reply of each.
fn shared_turns(chosen: &[Record], rejected: &[Record]) -> Result<usize> {
    let shared = chosen.iter().zip(rejected).take_while(|(a, b)| a == b).count();
    let shortest = chosen.len().min(rejected.len());
    // Each side must keep at least one message, which is its reply.
    let length = shared.min(shortest.saturating_sub(1));

    if length == 0 || chosen[length]["role"] != "assistant" || rejected[length]["role"] != "assistant" {
        bail!("its two conversations must be the same up to a reply of the assistant");
    }
    Ok(length)
}

/// The byte offset of the last white space in the beginning that two texts share.
fn last_shared_space(chosen: &str, rejected: &str) -> Option<usize> {
    let mut last_space = None;
    for ((offset, letter), other) in chosen.char_indices().zip(rejected.chars()) {
        if letter != other {
            break;
        }
        if letter.is_whitespace() {
            last_space = Some(offset);
        }
    }
    last_space
}

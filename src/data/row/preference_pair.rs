//! Reads a preference pair, in the forms that TRL, Axolotl, LLaMA-Factory, ms-swift and OpenAI use.
//!
//! Each side is rewritten as a supervised record with the same prompt, and is then read as any such record is.

use super::{
    cells::{Cell, Record, cell_text, filled_cell, is_null_or_empty_list},
    columns::{REJECTED_COLUMNS, is_one_of, same_column_name},
    data_row::DataRow,
    part::{Part, is_same_turn, parse_if_messages},
    shared_prompt::{are_transcripts_with, take_prompt_of_conversations, take_shared_text},
};
use crate::{
    config::Columns,
    error::{Error, Result, input_error},
    text::{list, quote},
};

const CHOSEN_COLUMNS: [&str; 6] =
    ["chosen", "chosen_response", "chosen_messages", "response_chosen", "chosen_completion", "preferred_output"];
/// Where the chosen side is, in a supervised row to which only a rejected side has been added.
const SUPERVISED_COLUMNS: [&str; 6] = ["response", "completion", "output", "answer", "messages", "conversations"];
const PROMPT_COLUMNS: [&str; 7] = ["prompt", "conversations", "messages", "instruction", "question", "query", "input"];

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
    let pair = Pair::take_from(&mut record, columns)?.into_one_kind();
    record.insert(PROMPT_KEY.into(), pair.prompt.into_value());

    let side_columns =
        Columns { prompt: Some(PROMPT_KEY.into()), completion: Some(REPLY_KEY.into()), ..Columns::default() };
    let rejected = read_side(record.clone(), pair.rejected, line, &side_columns)?;
    let chosen = read_side(record, pair.chosen, line, &side_columns)?;
    Ok(DataRow { rejected: Some(rejected.content), ..chosen })
}

/// Reads one side as a supervised row, from a record that has the prompt already.
fn read_side(mut record: Record, reply: Part, line: usize, columns: &Columns) -> Result<DataRow> {
    let is_text = reply.is_text();
    record.insert(REPLY_KEY.into(), reply.into_value());
    let row = DataRow::from_record(record, line, Some(columns))?;

    // A `history` column turns a side that is a text into a conversation. The replies in that history belong to the
    // pair's prompt, so they are not trained.
    Ok(if is_text { row.with_only_last_reply() } else { row })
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
        let names: Vec<_> = record.keys().cloned().collect();

        let mut chosen = take_chosen(record, named.chosen.as_deref(), &names)?;
        let mut rejected = take_side(record, &wanted(named.rejected.as_deref(), &REJECTED_COLUMNS), &names)?;

        let prompt_columns = wanted(named.prompt_column(), &PROMPT_COLUMNS);
        let given_prompt = take_prompt(record, &prompt_columns)?;
        if given_prompt.is_none() && named.prompt.is_some() {
            return Err(missing_part_error(&prompt_columns, &names));
        }

        if chosen.is_whole_conversation() || rejected.is_whole_conversation() {
            return Self::of_conversations(given_prompt, chosen, rejected);
        }

        // The given prompt is used, unless the sides are transcripts that repeat it. Otherwise it is what they begin
        // with.
        let prompt = match given_prompt {
            Some(prompt) if !are_transcripts_with(&prompt, &chosen, &rejected) => prompt,
            // The words with which two replies begin are no stand-in for a prompt whose cell is empty.
            None if names.iter().any(|name| is_one_of(name, &prompt_columns)) => {
                return Err(missing_part_error(&prompt_columns, &names));
            }
            _ => take_shared_text(&mut chosen, &mut rejected)?,
        };
        Ok(Self { prompt, chosen, rejected })
    }

    /// The pair of two sides of which one or both have the prompt in them.
    fn of_conversations(given_prompt: Option<Part>, chosen: Part, rejected: Part) -> Result<Self> {
        let mut chosen = chosen.into_messages("assistant");
        let mut rejected = rejected.into_messages("assistant");
        let prompt = take_prompt_of_conversations(given_prompt, &mut chosen, &mut rejected)?;
        Ok(Self { prompt: Part::Messages(prompt), chosen: Part::Messages(chosen), rejected: Part::Messages(rejected) })
    }

    /// The same pair with only texts or only messages.
    fn into_one_kind(self) -> Self {
        if self.prompt.is_text() && self.chosen.is_text() && self.rejected.is_text() {
            return self;
        }

        let mut prompt = self.prompt.into_messages("user");
        let chosen = self.chosen.into_messages("assistant");
        // A set may keep the chosen reply at the end of `messages` too, for supervised training.
        if let [reply] = &chosen[..] {
            prompt.pop_if(|last| is_same_turn(last, reply));
        }

        Self {
            prompt: Part::Messages(prompt),
            chosen: Part::Messages(chosen),
            rejected: Part::Messages(self.rejected.into_messages("assistant")),
        }
    }
}

/// The column that the config names, or if it names none the usual ones.
fn wanted<'a>(named: Option<&'a str>, usual: &[&'a str]) -> Vec<&'a str> {
    match named {
        Some(named) => vec![named],
        None => usual.to_vec(),
    }
}

/// Takes the first of the `wanted` columns that has a value.
fn take_cell(record: &mut Record, wanted: &[&str]) -> Option<Cell> {
    let (column, _) = wanted.iter().find_map(|name| filled_cell(record, name))?;
    let column = column.clone();
    let value = record.shift_remove(&column)?;
    Some(Cell { column, value })
}

/// Takes a side, which must be there. `names` are the record's columns, for the error.
fn take_side(record: &mut Record, wanted: &[&str], names: &[String]) -> Result<Part> {
    match take_cell(record, wanted) {
        Some(Cell { column, value }) if !is_null_or_empty_list(&value) => Part::read(value, &column),
        _ => Err(missing_part_error(wanted, names)),
    }
}

/// Takes the chosen side. If the config names none and the record has no usual column for it, that is the reply of a
/// supervised row.
fn take_chosen(record: &mut Record, named: Option<&str>, names: &[String]) -> Result<Part> {
    let own_columns = wanted(named, &CHOSEN_COLUMNS);
    let has_any_of = |columns: &[&str]| names.iter().any(|name| is_one_of(name, columns));
    if named.is_some() || has_any_of(&own_columns) || !has_any_of(&SUPERVISED_COLUMNS) {
        return take_side(record, &own_columns, names);
    }

    // A conversation that ends without a reply is only the prompt.
    let chosen = take_side(record, &SUPERVISED_COLUMNS, names)?;
    if !chosen.is_text() && !chosen.ends_with_reply() {
        return Err(missing_part_error(&own_columns, names));
    }
    Ok(chosen)
}

/// Takes the prompt, if one of the `wanted` columns has it.
fn take_prompt(record: &mut Record, wanted: &[&str]) -> Result<Option<Part>> {
    let Some(Cell { column, value }) = take_cell(record, wanted) else { return Ok(None) };
    let value = parse_if_messages(value, &column)?;

    // OpenAI's form has the tools beside the prompt's messages.
    if let Some(tools) = value.get("tools")
        && filled_cell(record, "tools").is_none()
    {
        record.insert("tools".into(), tools.clone());
    }

    let mut prompt = Part::read(value, &column)?;
    if same_column_name(&column, "instruction")
        && let Part::Text(instruction) = &mut prompt
    {
        append_input(instruction, record)?;
    }
    Ok(Some(prompt))
}

/// The error for a record with the columns `names`, in which none of the `wanted` ones has a value.
fn missing_part_error(wanted: &[&str], names: &[String]) -> Error {
    if let Some(empty) = names.iter().find(|name| is_one_of(name, wanted)) {
        return input_error!("{} is empty", quote(empty.trim()));
    }
    let names = list(names.iter().map(|name| quote(name.trim())));
    input_error!("the pair has no {}; its columns are {names}", quote(wanted[0]))
}

/// Moves the record's `input` to the end of an instruction, as Alpaca's format has it.
fn append_input(instruction: &mut String, record: &mut Record) -> Result<()> {
    let Some(cell) = take_cell(record, &["input"]) else { return Ok(()) };
    let input = cell_text(cell.value, "input")?;
    if !input.is_empty() {
        instruction.push_str("\n\n");
        instruction.push_str(&input);
    }
    Ok(())
}

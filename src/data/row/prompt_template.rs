//! Applies the parts of `columns` that change a record before it is read: `prompt_template`, `system` and `history`.

use serde_json::Value;

use super::{
    cells::{Record, cell_text},
    columns::{missing_column_error, same_column_name},
};
use crate::{
    config::{Columns, Piece},
    error::Result,
};

/// The record with its prompt built, in [`Columns::prompt_column`], and with its system prompt and history in the usual columns.
pub fn with_built_columns(mut record: Record, columns: Option<&Columns>) -> Result<Record> {
    let Some(columns) = columns else { return Ok(record) };
    let mut context = Vec::new();
    for (usual, named) in [("system", &columns.system), ("history", &columns.history)] {
        context.push((
            usual,
            named.as_ref().map(|name| Ok::<_, crate::Error>((name, cell(&record, name)?.clone()))).transpose()?,
        ));
    }
    build_prompt(&mut record, columns)?;
    for (usual, named) in context {
        if let Some((own, value)) = named {
            record.retain(|name, _| !same_column_name(name, own) && !same_column_name(name, usual));
            record.insert(usual.into(), value);
        } else if columns.prompt_template.is_some()
            && columns.prompt_column().is_none_or(|target| !same_column_name(target, usual))
        {
            // A template is the whole prompt. Under another name, the column is reported as not read.
            let found = record.keys().find(|name| same_column_name(name, usual)).cloned();
            let value = found.and_then(|name| record.shift_remove(&name));
            record.extend(value.map(|value| (format!("{usual} (name it in `columns` to read it)"), value)));
        }
    }
    Ok(record)
}

/// The columns of each template but the last, with whether the record has each, even if it is empty.
///
/// A row that lacks one of them takes a later template, which is no error. But if no row has it, it may be misspelt.
pub fn optional_columns(record: &Record, columns: Option<&Columns>) -> Vec<(String, bool)> {
    let Some(templates) = columns.and_then(|columns| columns.prompt_template.as_ref()) else { return Vec::new() };
    let mut templates = templates.parsed();
    templates.pop();
    let names = templates.iter().flatten().filter_map(Piece::column);
    names.map(|name| (name.to_owned(), find_cell(record, name).is_some())).collect()
}

fn build_prompt(record: &mut Record, columns: &Columns) -> Result<()> {
    let Some((templates, target)) = columns.prompt_template.as_ref().zip(columns.prompt_column()) else {
        return Ok(());
    };
    let templates = templates.parsed();
    let is_filled = |name| find_cell(record, name).is_some_and(|value| !value.is_null() && value != "");
    let fitting = templates.iter().find(|pieces| pieces.iter().filter_map(Piece::column).all(is_filled));
    let text_of = |piece: &Piece| match *piece {
        Piece::Text(text) => Ok(text.to_owned()),
        Piece::Column(name) => {
            let value = cell(record, name).map_err(|error| {
                error.note("In `prompt_template`, a brace that is not around a column is written twice.")
            })?;
            cell_text(value.clone(), name)
        }
    };
    let prompt = fitting.or(templates.last()).into_iter().flatten().map(text_of).collect::<Result<String>>()?;
    let replies = [&columns.completion, &columns.chosen, &columns.rejected];
    record.retain(|name, _| {
        let is_used = templates.iter().flatten().filter_map(Piece::column).any(|used| same_column_name(name, used));
        !is_used || replies.into_iter().flatten().any(|reply| same_column_name(name, reply))
    });
    record.insert(target.into(), prompt.into());
    Ok(())
}

fn find_cell<'a>(record: &'a Record, wanted: &str) -> Option<&'a Value> {
    record.iter().find(|(name, _)| same_column_name(name, wanted)).map(|(_, value)| value)
}

fn cell<'a>(record: &'a Record, wanted: &str) -> Result<&'a Value> {
    find_cell(record, wanted)
        .ok_or_else(|| missing_column_error(wanted, &Vec::from_iter(record.keys().map(String::as_str))))
}

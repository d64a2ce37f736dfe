//! Applies the parts of `columns` that change a record before it is read: `prompt_template` and `system`.

use serde_json::Value;

use super::{
    cells::{Record, cell_text},
    columns::same_column_name,
};
use crate::{
    config::{Columns, Piece},
    error::{Result, input_error},
    text::{list, quote},
};

/// The record with its prompt built, in [`Columns::prompt_column`], and with its system prompt in the usual column.
pub fn with_built_columns(mut record: Record, columns: Option<&Columns>) -> Result<Record> {
    let Some(columns) = columns else { return Ok(record) };
    if let Some(system) = &columns.system {
        let value = cell(&record, system)?.clone();
        record.retain(|name, _| !same_column_name(name, system) && !same_column_name(name, "system"));
        record.insert("system".into(), value);
    }
    let Some((templates, target)) = columns.prompt_template.as_ref().zip(columns.prompt_column()) else {
        return Ok(record);
    };
    let templates = templates.parsed();
    let is_filled = |name| cell(&record, name).is_ok_and(|value| !value.is_null() && value != "");
    let fitting = templates.iter().find(|pieces| pieces.iter().filter_map(Piece::column).all(is_filled));
    let text_of = |piece: &Piece| match *piece {
        Piece::Text(text) => Ok(text.to_owned()),
        Piece::Column(name) => cell_text(cell(&record, name)?.clone(), name),
    };
    let prompt = fitting.or(templates.last()).into_iter().flatten().map(text_of).collect::<Result<String>>()?;
    let replies = [&columns.completion, &columns.chosen, &columns.rejected];
    record.retain(|name, _| {
        let is_used = templates.iter().flatten().filter_map(Piece::column).any(|used| same_column_name(name, used));
        !is_used || replies.into_iter().flatten().any(|reply| same_column_name(name, reply))
    });
    record.insert(target.into(), prompt.into());
    Ok(record)
}

fn cell<'a>(record: &'a Record, wanted: &str) -> Result<&'a Value> {
    record.iter().find(|(name, _)| same_column_name(name, wanted)).map(|(_, value)| value).ok_or_else(|| {
        input_error!(
            "`columns` names {}, and the columns are {}",
            quote(wanted),
            list(record.keys().map(|name| quote(name)))
        )
    })
}

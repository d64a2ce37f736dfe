//! Applies the parts of `columns` that change a record before it is read: `ignore`, `prompt_template`, `system` and
//! `history`.

use serde_json::Value;

use super::{
    cells::{Record, cell_text},
    columns::same_column_name,
    data_row::OptionalColumn,
    unknown_columns::missing_column_error,
};
use crate::{
    config::{Columns, Piece, PromptTemplates},
    error::Result,
};

/// The record with its prompt built, in [`Columns::prompt_column`], and with its system prompt and history in the usual
/// columns.
pub fn with_built_columns(mut record: Record, columns: Option<&Columns>) -> Result<Record> {
    let Some(columns) = columns else { return Ok(record) };
    record.retain(|name, _| !columns.ignore.iter().any(|ignored| same_column_name(name, ignored)));

    // These are copied first, because building the prompt removes the columns that it uses.
    let system = NamedCell::copy(&record, columns.system.as_deref())?;
    let history = NamedCell::copy(&record, columns.history.as_deref())?;
    build_prompt(&mut record, columns)?;

    set_usual_column(&mut record, "system", system, columns);
    set_usual_column(&mut record, "history", history, columns);
    Ok(record)
}

/// The value of a column that the config names.
struct NamedCell<'a> {
    column: &'a str,
    value: Value,
}

impl<'a> NamedCell<'a> {
    fn copy(record: &Record, column: Option<&'a str>) -> Result<Option<Self>> {
        let Some(column) = column else { return Ok(None) };
        let value = required_cell(record, column)?.clone();
        Ok(Some(Self { column, value }))
    }
}

/// Makes the column `usual`, which is `system` or `history`, hold what the config has named for it, if anything.
fn set_usual_column(record: &mut Record, usual: &str, named: Option<NamedCell>, columns: &Columns) {
    if let Some(NamedCell { column, value }) = named {
        record.retain(|name, _| !same_column_name(name, column) && !same_column_name(name, usual));
        record.insert(usual.into(), value);
        return;
    }

    // Without a template, a column that already has the usual name is read as it is.
    if columns.prompt_template.is_none() {
        return;
    }
    // If the built prompt is itself in a column of this name, it must stay there.
    if columns.prompt_column().is_some_and(|prompt| same_column_name(prompt, usual)) {
        return;
    }
    // A template is the whole prompt, so a column of this name that the config has not named must not add to it. The
    // column is renamed, and the warning about unread columns then shows its new name.
    let Some(name) = record.keys().find(|name| same_column_name(name, usual)).cloned() else { return };
    if let Some(value) = record.shift_remove(&name) {
        record.insert(format!("{usual} (name it in `columns` to read it)"), value);
    }
}

/// The columns of each template but the last, with whether the record has each, even if it is empty.
///
/// A row that lacks one of them takes a later template, which is no error. But if no row has it, it may be misspelt.
pub fn optional_columns(record: &Record, columns: Option<&Columns>) -> Vec<OptionalColumn> {
    let Some(templates) = columns.and_then(|columns| columns.prompt_template.as_ref()) else { return Vec::new() };
    let mut templates = templates.parsed();
    templates.pop();

    let mut optional = Vec::new();
    for name in templates.iter().flatten().filter_map(Piece::column) {
        optional.push(OptionalColumn { name: name.into(), is_present: find_cell(record, name).is_some() });
    }
    optional
}

/// Whether a record has any of the columns that `prompt_template` names.
pub fn has_template_columns(record: &Record, templates: &PromptTemplates) -> bool {
    let templates = templates.parsed();
    record.keys().any(|name| is_used_by(&templates, name))
}

/// Fills in the record's template. The prompt replaces the columns that the templates use, except those that hold
/// replies.
fn build_prompt(record: &mut Record, columns: &Columns) -> Result<()> {
    let Some(templates) = &columns.prompt_template else { return Ok(()) };
    let Some(prompt_column) = columns.prompt_column() else { return Ok(()) };
    let templates = templates.parsed();

    let prompt = fill_in(fitting_template(&templates, record), record)?;
    record.retain(|name, _| !is_used_by(&templates, name) || holds_reply(columns, name));
    record.insert(prompt_column.into(), prompt.into());
    Ok(())
}

/// The first template whose columns all have values, or else the last.
pub(super) fn fitting_template<'a>(templates: &'a [Vec<Piece<'a>>], record: &Record) -> &'a [Piece<'a>] {
    let fitting = templates.iter().find(|pieces| has_values_for(record, pieces));
    fitting.or(templates.last()).map_or(&[], Vec::as_slice)
}

fn has_values_for(record: &Record, template: &[Piece]) -> bool {
    let mut names = template.iter().filter_map(Piece::column);
    names.all(|name| find_cell(record, name).is_some_and(|value| !value.is_null() && value != ""))
}

/// A template's text, with each of its columns replaced by the record's value.
pub(super) fn fill_in(template: &[Piece], record: &Record) -> Result<String> {
    const BRACE_HINT: &str = "In `prompt_template`, a brace that is not around a column is written twice.";

    let mut prompt = String::new();
    for piece in template {
        match *piece {
            Piece::Text(text) => prompt.push_str(text),
            Piece::Column(name) => {
                let value = required_cell(record, name).map_err(|error| error.note(BRACE_HINT))?;
                prompt.push_str(&cell_text(value.clone(), name)?);
            }
        }
    }
    Ok(prompt)
}

fn is_used_by(templates: &[Vec<Piece>], name: &str) -> bool {
    let mut used = templates.iter().flatten().filter_map(Piece::column);
    used.any(|used| same_column_name(name, used))
}

fn holds_reply(columns: &Columns, name: &str) -> bool {
    let replies = [&columns.completion, &columns.chosen, &columns.rejected];
    replies.into_iter().flatten().any(|reply| same_column_name(name, reply))
}

/// A column's value, which may be null.
pub(super) fn find_cell<'a>(record: &'a Record, wanted: &str) -> Option<&'a Value> {
    record.iter().find(|(name, _)| same_column_name(name, wanted)).map(|(_, value)| value)
}

fn required_cell<'a>(record: &'a Record, wanted: &str) -> Result<&'a Value> {
    let Some(value) = find_cell(record, wanted) else {
        let names: Vec<_> = record.keys().map(String::as_str).collect();
        return Err(missing_column_error(wanted, &names));
    };
    Ok(value)
}

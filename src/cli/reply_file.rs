//! The file to which `generate --data` writes its replies: its columns, and whether it is begun or continued.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    output::Output,
    row_file::{RowFile, RowWriter},
    schema_file::SchemaFile,
    unfinished::{ReplyInputs, UnfinishedMarker},
};
use crate::{
    data::{PromptRow, Record, ReplyParts},
    error::Result,
    infer::{AdaptedModel, Request},
    text::plural,
};

/// The columns that each row gets.
pub const REPLY_COLUMNS: [&str; 4] = ["reply", "reasoning", "tool_calls", "finish_reason"];

/// A reply's value for each of the [`REPLY_COLUMNS`].
pub fn reply_values(parts: &ReplyParts, finish_reason: &str) -> Vec<Value> {
    let ReplyParts { reasoning, content, tool_calls } = parts;
    vec![json!(content), json!(reasoning), json!(tool_calls), json!(finish_reason)]
}

/// Where the replies are to go.
pub struct Destination {
    file: RowFile,
    /// `None` for stdout.
    marker: Option<UnfinishedMarker>,
    /// The inputs with which an interrupted command has begun the file.
    begun: Option<ReplyInputs>,
}

/// A destination that is ready for the next reply.
pub struct OpenDestination {
    pub writer: RowWriter,
    /// The rows that an interrupted command has written there already.
    pub kept_rows: usize,
    pub marker: Option<UnfinishedMarker>,
}

impl Destination {
    /// Fails if `out` exists, unless it is an unfinished file of replies.
    pub fn at(out: &Path) -> Result<Self> {
        let file = RowFile::at(out)?;
        let marker = file.path().map(UnfinishedMarker::beside);
        let begun = match &marker {
            Some(marker) => marker.read()?,
            None => None,
        };
        if begun.is_none() {
            file.ensure_absent()?;
        }
        Ok(Self { file, marker, begun })
    }

    /// Creates the file, or continues it if it has been begun with the same inputs.
    pub fn open(
        self,
        rows: &[PromptRow],
        adapted: &AdaptedModel,
        request: &Request,
        schema: Option<&SchemaFile>,
        output: &Output,
    ) -> Result<OpenDestination> {
        let Self { file, marker, begun } = self;
        let given: Vec<&Record> = rows.iter().map(|row| &row.columns).collect();
        let added = REPLY_COLUMNS.map(String::from).to_vec();
        let Some(marker) = marker else {
            return Ok(OpenDestination { writer: file.create(&given, added, output)?, kept_rows: 0, marker: None });
        };

        let inputs = ReplyInputs::of(rows, adapted, request, schema)?;
        if let Some(begun) = begun {
            begun.ensure_same(&inputs, marker.out())?;
            let (writer, kept_rows) = file.reopen(&given, added)?;
            output.note(format_args!("continuing after {}", plural(kept_rows, "row")));
            return Ok(OpenDestination { writer, kept_rows, marker: Some(marker) });
        }

        let writer = file.create(&given, added, output)?;
        marker.write(&inputs)?;
        Ok(OpenDestination { writer, kept_rows: 0, marker: Some(marker) })
    }
}

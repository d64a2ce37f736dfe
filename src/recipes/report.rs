//! What became of each of a recipe's settings.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::{
    config::{Tool, show},
    text::{clip, one_line},
};

#[derive(Serialize)]
pub struct Report {
    pub tool: Tool,
    pub carried_over: Vec<Line>,
    /// Settings that do not change the numbers.
    pub not_needed: Vec<Line>,
    /// Settings that may change the numbers, and have no equivalent or only a near one.
    pub not_supported: Vec<Line>,
}

#[derive(Serialize)]
pub struct Line {
    /// The recipe's key, with dots between the names of nested ones.
    pub key: String,
    /// `None` if the recipe leaves the key out, so that the tool's default applies.
    pub value: Option<Value>,
    /// What it became, or why it is left out.
    pub note: String,
}

impl Report {
    /// Lists a key that is only partly carried over under `not_supported` alone, with what became of it in that line.
    pub(super) fn merge_partly_carried(&mut self) {
        for line in &mut self.not_supported {
            let carried: Vec<_> = self.carried_over.extract_if(.., |carried| carried.key == line.key).collect();
            if carried.is_empty() {
                continue;
            }

            let notes: Vec<_> = carried.iter().map(|carried| carried.note.as_str()).collect();
            line.note = format!("{}, but {}", notes.join("; "), line.note);
        }
    }

    fn write_list(&self, f: &mut fmt::Formatter<'_>, title: &str, lines: &[Line]) -> fmt::Result {
        if lines.is_empty() {
            writeln!(f, "{title}: nothing")?;
        } else {
            writeln!(f, "{title}:")?;
        }

        for Line { key, value, note } in lines {
            let given = match value {
                Some(value) => format!("{key}: {}", clip(&show(value), 48)),
                None => format!("{key} ({}'s default)", self.tool.name()),
            };
            writeln!(f, "  {:<44} {}", one_line(&given), one_line(note))?;
        }
        writeln!(f)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_list(f, "Carried over", &self.carried_over)?;
        self.write_list(f, "Not needed here", &self.not_needed)?;
        self.write_list(f, "Not supported, so the numbers may differ", &self.not_supported)
    }
}

//! Everything that the commands print, including progress bars and tables.
//!
//! Results go to stdout, and notes, errors and progress go to stderr. A closed pipe is not an error. Control characters
//! are made visible, so that text from a data file or a model cannot send escape codes to the terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::{
    error::{Error, Result},
    report::{Level, ProgressReport, Reporter},
    text::{one_line, printable},
};

/// A handle on stdout and stderr. Its clones share one progress bar.
#[derive(Clone)]
pub struct Output {
    /// Whether results are printed as JSON.
    pub json: bool,
    /// The progress bar that is on stderr now, with its label.
    bar: Arc<Mutex<Option<(String, ProgressBar)>>>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, bar: Arc::default() }
    }

    /// Whether stderr is a terminal, where progress bars can be drawn.
    pub fn is_terminal() -> bool {
        io::stderr().is_terminal()
    }

    /// Prints a command's result on stdout: `value` with `--json`, and `text` without.
    pub fn result(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if !self.json {
            return self.write_stdout(&format!("{}\n", printable(text.to_string().trim_end_matches('\n'))));
        }
        self.write_stdout(&json_line(value)?)
    }

    /// Writes `text` to stdout with no escaping. Only a full disk counts as a failure.
    pub fn write_stdout(&self, text: &str) -> Result<()> {
        self.clear_bar();
        match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                Err(Error::failure(format!("cannot write the result: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// Prints a line on stderr, above the progress bar if there is one.
    pub fn note(&self, text: impl Display) {
        let write = || drop(io::stderr().write_all(format!("{}\n", printable(&text.to_string())).as_bytes()));
        self.current_bar().map_or_else(write, |bar| bar.suspend(write));
    }

    /// Removes the progress bar and prints an error on stderr.
    pub fn error(&self, error: &Error) {
        self.clear_bar();
        self.note(format_args!("error: {error}"));
    }

    fn current_bar(&self) -> Option<ProgressBar> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|(_, bar)| bar.clone())
    }

    /// Returns the progress bar with this label, replacing any other. `counts_template` is the indicatif template for
    /// the text after the bar. Nothing is drawn unless stderr is a terminal.
    pub fn bar(&self, label: &str, counts_template: &str) -> ProgressBar {
        let mut shown = self.bar.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, bar)) = shown.take_if(|(shown_label, _)| shown_label != label) {
            bar.finish_and_clear();
        }
        let new = || {
            let style = ProgressStyle::with_template(&format!("{{prefix}} {{bar:24}} {counts_template} {{wide_msg}}"));
            let bar = ProgressBar::no_length()
                .with_style(style.unwrap_or(ProgressStyle::default_bar()).progress_chars("━╸─"));
            (label.into(), bar.with_prefix(one_line(label)))
        };
        shown.get_or_insert_with(new).1.clone()
    }

    pub fn clear_bar(&self) {
        if let Some((_, bar)) = self.bar.lock().unwrap_or_else(PoisonError::into_inner).take() {
            bar.finish_and_clear();
        }
    }

    /// Shows a progress bar for `total` items, and returns a callback that takes the number done.
    pub fn counter(&self, label: &str, total: usize) -> impl FnMut(usize) {
        let bar = self.bar(label, "{pos}/{len} {eta}");
        bar.set_length(total as u64);
        bar.enable_steady_tick(Duration::from_secs(1));
        move |done| bar.set_position(done as u64)
    }
}

impl Reporter for Output {
    /// Shows a progress bar. When stderr is not a terminal, a large download is announced in one line.
    fn progress(&self, ProgressReport { what, done, total, in_bytes }: ProgressReport) -> Result<()> {
        let counts = if in_bytes { "{decimal_bytes}/{decimal_total_bytes} {eta}" } else { "{percent}% {eta}" };
        let bar = self.bar(&what, counts);

        let is_new = bar.length().is_none();
        if is_new && in_bytes && total > 10_000_000 && !Self::is_terminal() {
            self.note(format_args!("{what} ({})", crate::text::bytes(total)));
        }
        bar.set_length(total);
        bar.set_position(done);
        Ok(())
    }

    fn tell(&self, level: Level, text: &str) {
        match level {
            Level::Note => self.note(text),
            Level::Warning | Level::Alarm => self.note(format_args!("warning: {text}")),
        }
    }
}

/// A value as one line of JSON. JSON allows some control characters unescaped, so those are escaped here.
pub fn json_line(value: &impl Serialize) -> Result<String> {
    let escaped = |c: char| {
        if printable(&c.to_string()) == c.to_string() { c.into() } else { format!("\\u{:04x}", c as u32) }
    };
    Ok(serde_json::to_string(value).map_err(Error::failure)?.chars().map(escaped).collect::<String>() + "\n")
}

/// Formats rows of cells as left-aligned columns, two spaces apart.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<_>> = rows.into_iter().map(|row| row.iter().map(|cell| one_line(cell)).collect()).collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.width()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let padded: String = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 2 - cell.width())))
            .collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}

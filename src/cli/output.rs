//! All that the commands print. Results go to stdout and the rest to stderr, and neither fails when nobody reads it.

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
    files::Transfer,
    text::{one_line, printable},
};

#[derive(Clone)]
pub struct Output {
    pub json: bool,
    /// The bar on stderr, with what it is for.
    bar: Arc<Mutex<Option<(String, ProgressBar)>>>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, bar: Arc::default() }
    }

    pub fn is_terminal() -> bool {
        io::stderr().is_terminal()
    }

    /// A command's one result: `value` with `--json`, and `text` without.
    pub fn result(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if !self.json {
            return self.verbatim(&format!("{}\n", printable(text.to_string().trim_end_matches('\n'))));
        }
        // JSON lets some control codes stand as they are.
        let escaped = |c: char| {
            if printable(&c.to_string()) == c.to_string() { c.into() } else { format!("\\u{:04x}", c as u32) }
        };
        self.verbatim(
            &(serde_json::to_string(value).map_err(Error::failure)?.chars().map(escaped).collect::<String>() + "\n"),
        )
    }

    /// For text that is the program's own, or that is not for a terminal.
    pub fn verbatim(&self, text: &str) -> Result<()> {
        self.clear();
        match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                Err(Error::failure(format!("cannot write the result: {error}")))
            }
            _ => Ok(()),
        }
    }

    pub fn note(&self, text: impl Display) {
        let write = || drop(io::stderr().write_all(format!("{}\n", printable(&text.to_string())).as_bytes()));
        self.current().map_or_else(write, |bar| bar.suspend(write));
    }

    /// Names each fused kernel that failed its check on the card.
    pub fn warn_of_kernels(&self, compute: &crate::ops::Compute) {
        for warning in crate::model::kernel_check::warnings(compute) {
            self.note(format_args!("warning: {warning}"));
        }
    }

    pub fn error(&self, error: &Error) {
        self.clear();
        self.note(format_args!("error: {error}"));
    }

    fn current(&self) -> Option<ProgressBar> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|(_, bar)| bar.clone())
    }

    /// The bar for `what`, which replaces any other. Off a terminal it draws nothing.
    pub fn bar(&self, what: &str, figures: &str) -> ProgressBar {
        let mut shown = self.bar.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, bar)) = shown.take_if(|(known, _)| known != what) {
            bar.finish_and_clear();
        }
        let new = || {
            let style = ProgressStyle::with_template(&format!("{{prefix}} {{bar:24}} {figures} {{wide_msg}}"));
            let bar = ProgressBar::no_length()
                .with_style(style.unwrap_or(ProgressStyle::default_bar()).progress_chars("━╸─"));
            (what.into(), bar.with_prefix(one_line(what)))
        };
        shown.get_or_insert_with(new).1.clone()
    }

    pub fn clear(&self) {
        if let Some((_, bar)) = self.bar.lock().unwrap_or_else(PoisonError::into_inner).take() {
            bar.finish_and_clear();
        }
    }

    /// Shows a download or a long read. Off a terminal, a large download gets one line.
    pub fn progress(&self) -> impl FnMut(Transfer) -> Result<()> {
        move |Transfer { what, done, total, in_bytes }| {
            let bar =
                self.bar(&what, if in_bytes { "{decimal_bytes}/{decimal_total_bytes} {eta}" } else { "{percent}%" });
            if bar.length().is_none() && in_bytes && total > 10_000_000 && !Self::is_terminal() {
                self.note(format_args!("{what} ({})", crate::text::bytes(total)));
            }
            bar.set_length(total);
            bar.set_position(done);
            Ok(())
        }
    }

    /// Shows how many of `total` things are done.
    pub fn counter(&self, what: &str, total: usize) -> impl FnMut(usize) {
        let bar = self.bar(what, "{pos}/{len} {eta}");
        bar.set_length(total as u64);
        bar.enable_steady_tick(Duration::from_secs(1));
        move |done| bar.set_position(done as u64)
    }
}

/// Rows in aligned columns.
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

//! Everything that the commands print, including progress bars.
//!
//! Results go to stdout, and notes, errors and progress go to stderr. A closed pipe is not an error. Control characters
//! are made visible, so that text from a data file or a model cannot send escape codes to the terminal. Only a
//! result that is itself data, such as a reply, goes to a pipe or a file exactly.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use indexmap::IndexSet;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::Value;

use crate::{
    error::{Error, Result},
    report::{Level, ProgressReport, Reporter},
    text::{bytes, one_line, printable},
};

/// Where there is no progress bar, a download of more bytes than this is announced.
const LARGE_DOWNLOAD_BYTES: u64 = 10_000_000;

/// How a command's result is printed.
#[derive(Clone, Copy)]
pub enum ResultFormat {
    Text,
    Json,
}

/// A handle on stdout and stderr. Its clones share one progress bar, and one list of warnings.
#[derive(Clone)]
pub struct Output {
    format: ResultFormat,
    /// The progress bar that is on stderr now.
    shown_bar: Arc<Mutex<Option<LabelledBar>>>,
    /// The warnings so far, which a JSON result repeats.
    warnings: Arc<Mutex<IndexSet<String>>>,
}

struct LabelledBar {
    label: String,
    bar: ProgressBar,
}

impl LabelledBar {
    fn new(label: &str, counts_template: &str) -> Self {
        let template = format!("{{prefix}} {{bar:24}} {counts_template} {{wide_msg}}");
        let style = ProgressStyle::with_template(&template).unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::no_length().with_style(style.progress_chars("━╸─")).with_prefix(one_line(label));
        Self { label: label.into(), bar }
    }
}

impl Output {
    pub fn new(format: ResultFormat) -> Self {
        Self { format, shown_bar: Arc::default(), warnings: Arc::default() }
    }

    /// Whether stderr is a terminal, where progress bars can be drawn.
    pub fn is_terminal() -> bool {
        io::stderr().is_terminal()
    }

    /// Prints a command's result on stdout: `value` and the warnings with `--json`, and `text` without.
    pub fn result(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        let printed = match self.format {
            ResultFormat::Text => format!("{}\n", printable(text.to_string().trim_end_matches('\n'))),
            ResultFormat::Json => json_line(&self.with_warnings(value)?)?,
        };
        self.write_stdout(&printed)
    }

    /// As [`Self::result`], for a `text` that another program may read, such as a reply or a script.
    pub fn exact_result(&self, value: &impl Serialize, text: &str) -> Result<()> {
        if let ResultFormat::Json = self.format {
            return self.result(value, "");
        }

        let mut printed = if io::stdout().is_terminal() { printable_with_layout(text) } else { text.into() };
        if !printed.ends_with('\n') {
            printed.push('\n');
        }
        self.write_stdout(&printed)
    }

    /// The object `value`, with the warnings so far added to any `warnings` that it has.
    fn with_warnings(&self, value: &impl Serialize) -> Result<Value> {
        let mut value = serde_json::to_value(value).map_err(Error::failure)?;
        let mut warnings = self.warnings.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(listed) = value["warnings"].as_array() {
            warnings.extend(listed.iter().filter_map(Value::as_str).map(String::from));
        }

        if let Some(object) = value.as_object_mut() {
            object.insert("warnings".into(), warnings.into_iter().collect());
        }
        Ok(value)
    }

    /// Prints a JSON document whose keys are not the command's to add to, such as a schema.
    pub fn document(&self, value: &Value) -> Result<()> {
        match self.format {
            ResultFormat::Text => self.result(value, format_args!("{value:#}")),
            ResultFormat::Json => self.write_stdout(&json_line(value)?),
        }
    }

    /// Writes `text` to stdout with no escaping. Only a full disk counts as a failure.
    pub fn write_stdout(&self, text: &str) -> Result<()> {
        self.clear_bar();

        let written = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush());
        if let Err(error) = written
            && error.kind() == io::ErrorKind::StorageFull
        {
            return Err(Error::failure(format!("cannot write the result: {error}")));
        }
        Ok(())
    }

    /// Prints a line on stderr, above the progress bar if there is one.
    pub fn note(&self, text: impl Display) {
        let line = format!("{}\n", printable(&text.to_string()));
        match self.current_bar() {
            Some(bar) => bar.suspend(|| write_stderr(&line)),
            None => write_stderr(&line),
        }
    }

    /// Removes the progress bar and prints an error on stderr.
    pub fn error(&self, error: &Error) {
        self.clear_bar();
        self.note(format_args!("error: {error}"));
    }

    fn lock_bar(&self) -> MutexGuard<'_, Option<LabelledBar>> {
        self.shown_bar.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn current_bar(&self) -> Option<ProgressBar> {
        self.lock_bar().as_ref().map(|shown| shown.bar.clone())
    }

    /// Returns the progress bar with this label, replacing any other. `counts_template` is the indicatif template for
    /// the text after the bar. Nothing is drawn unless stderr is a terminal.
    pub fn bar(&self, label: &str, counts_template: &str) -> ProgressBar {
        let mut shown_bar = self.lock_bar();
        if let Some(shown) = shown_bar.as_ref()
            && shown.label == label
        {
            return shown.bar.clone();
        }

        if let Some(replaced) = shown_bar.take() {
            replaced.bar.finish_and_clear();
        }
        let shown = shown_bar.insert(LabelledBar::new(label, counts_template));
        shown.bar.clone()
    }

    pub fn clear_bar(&self) {
        if let Some(shown) = self.lock_bar().take() {
            shown.bar.finish_and_clear();
        }
    }

    /// Shows a progress bar that counts up to `total` items, and returns it for the caller to set its position.
    pub fn counter(&self, label: &str, total: usize) -> ProgressBar {
        let bar = self.bar(label, "{pos}/{len} {eta}");
        bar.set_length(total as u64);
        bar.enable_steady_tick(Duration::from_secs(1));
        bar
    }
}

impl Reporter for Output {
    /// Shows a progress bar. When stderr is not a terminal, a large download is announced in one line.
    fn progress(&self, ProgressReport { what, done, total, in_bytes }: ProgressReport) -> Result<()> {
        let counts = if in_bytes { "{decimal_bytes}/{decimal_total_bytes} {eta}" } else { "{percent}% {eta}" };
        let bar = self.bar(&what, counts);

        // A bar has no length until its first report sets one, below.
        let is_new = bar.length().is_none();
        if is_new && in_bytes && total > LARGE_DOWNLOAD_BYTES && !Self::is_terminal() {
            self.note(format_args!("{what} ({})", bytes(total)));
        }
        bar.set_length(total);
        bar.set_position(done);
        Ok(())
    }

    fn tell(&self, level: Level, text: &str) {
        match level {
            Level::Note => self.note(text),
            Level::Warning | Level::Alarm => {
                self.warnings.lock().unwrap_or_else(PoisonError::into_inner).insert(text.into());
                self.note(format_args!("warning: {text}"));
            }
        }
    }
}

/// A text that is safe for a terminal, and keeps its tabs and its lines.
fn printable_with_layout(text: &str) -> String {
    let text = text.replace("\r\n", "\n");
    let between_tabs: Vec<_> = text.split('\t').map(printable).collect();
    between_tabs.join("\t")
}

/// A failure to write to stderr is ignored, since there is nowhere to report it.
fn write_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// A value as one line of JSON. JSON allows some control characters unescaped, so those are escaped here.
pub fn json_line(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(value).map_err(Error::failure)?;

    let mut line = String::new();
    for character in json.chars() {
        if is_printable(character) {
            line.push(character);
        } else {
            line += &format!("\\u{:04x}", character as u32);
        }
    }
    line.push('\n');
    Ok(line)
}

fn is_printable(character: char) -> bool {
    let text = character.to_string();
    printable(&text) == text
}

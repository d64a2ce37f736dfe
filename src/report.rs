//! [`Reporter`], through which work at any layer tells the user how far it has come and what they should know.

use std::cell::RefCell;

use serde::{Deserialize, Serialize};

use crate::error::Result;

/// How far a download, or any other long piece of work, has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgressReport {
    /// What is being done, such as `downloading config.json`.
    pub what: String,
    pub done: u64,
    /// 0 when it is not known.
    pub total: u64,
    /// Whether `done` and `total` count bytes. If not, only their ratio means anything.
    pub in_bytes: bool,
}

impl ProgressReport {
    /// A report for work of which only the finished fraction, from 0 to 1, is known.
    pub fn share(what: String, share: f64) -> Self {
        const PARTS: u64 = 1000;
        Self { what, done: (share * PARTS as f64) as u64, total: PARTS, in_bytes: false }
    }

    /// A report for work that has done `done` of its `total` items.
    pub fn count(what: &str, done: usize, total: usize) -> Self {
        Self { what: what.into(), done: done as u64, total: total as u64, in_bytes: false }
    }

    /// A report for work whose length is not known.
    pub fn open_ended(what: &str) -> Self {
        Self::count(what, 0, 0)
    }
}

/// How much a message matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// What was done or chosen.
    Note,
    /// Something that may not be what the user meant.
    Warning,
    /// A failure that the work has survived, and that the user must not miss.
    Alarm,
}

/// Receives progress and messages. The command line prints them, and the worker sends them to its viewers.
pub trait Reporter {
    /// Shows how far the work has come. If this returns an error, the work stops with that error.
    fn progress(&self, report: ProgressReport) -> Result<()>;

    fn tell(&self, level: Level, text: &str);

    fn note(&self, text: &str) {
        self.tell(Level::Note, text);
    }

    fn warn(&self, text: &str) {
        self.tell(Level::Warning, text);
    }
}

/// The reporter for work that nobody is watching.
pub struct Silent;

impl Reporter for Silent {
    fn progress(&self, _: ProgressReport) -> Result<()> {
        Ok(())
    }

    fn tell(&self, _: Level, _: &str) {}
}

struct Message {
    level: Level,
    text: String,
}

/// Passes progress on, and keeps the messages for a caller that presents them itself, or later.
pub struct Recorder<'a> {
    progress_reporter: &'a dyn Reporter,
    messages: RefCell<Vec<Message>>,
}

impl<'a> Recorder<'a> {
    pub fn new(progress_reporter: &'a dyn Reporter) -> Self {
        Self { progress_reporter, messages: RefCell::default() }
    }

    /// The texts of the messages so far.
    pub fn texts(&self) -> Vec<String> {
        self.messages.borrow().iter().map(|message| message.text.clone()).collect()
    }

    /// Tells `reporter` the messages so far.
    pub fn replay(&self, reporter: &dyn Reporter) {
        for message in self.messages.borrow().iter() {
            reporter.tell(message.level, &message.text);
        }
    }
}

impl Reporter for Recorder<'_> {
    fn progress(&self, report: ProgressReport) -> Result<()> {
        self.progress_reporter.progress(report)
    }

    fn tell(&self, level: Level, text: &str) {
        self.messages.borrow_mut().push(Message { level, text: text.into() });
    }
}

//! The files that a run appends to as it goes: its metrics, TensorBoard events, text log and live edits.
//!
//! A resume truncates the metrics and events to where they were at its checkpoint, and writes the rest again. Live
//! edits are saved to edits.json before they take effect, so that those made after the checkpoint are replayed at the
//! same steps. No failed write here ends a run: what could not be written stays in memory, and is tried again.

use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{append_file::AppendFile, run_log::log_line, tensorboard};
use crate::{
    config::Setting,
    error::{FileResult, Result},
    files::{HeldFolder, read_json, write_json},
    report::Reporter,
    runs::{METRICS, metrics::MetricsRow},
};

const EDITS: &str = "edits.json";

/// A change to live config keys during a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiveEdit {
    /// The number of steps that had finished when the edit was made.
    pub step: usize,
    pub changed: Map<String, Value>,
}

impl LiveEdit {
    pub fn settings(&self) -> impl Iterator<Item = Setting> {
        self.changed.iter().map(|(key, value)| Setting::new(key, value.clone()))
    }
}

/// How much of each file had been written, and how many edits applied. A checkpoint stores this.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct JournalPosition {
    metrics_bytes: u64,
    event_bytes: u64,
    edits: usize,
}

/// The open files of a run.
pub struct Journal {
    run: HeldFolder,
    metrics: AppendFile,
    events: AppendFile,
    /// All edits in order: first those that are applied, then those still to be replayed.
    edits: Vec<LiveEdit>,
    /// Whether edits.json is behind `edits`.
    has_unwritten_edits: bool,
    pub position: JournalPosition,
}

impl Journal {
    /// Opens the files and truncates them to `position`. `applied` is the checkpoint's own copy of the edits up to it,
    /// if it has one.
    pub fn open(
        run: &HeldFolder,
        mut position: JournalPosition,
        applied: &[LiveEdit],
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let mut edits: Vec<LiveEdit> = if run.join(EDITS).exists() { read_json(&run.join(EDITS))? } else { Vec::new() };
        let has_unwritten_edits = !edits.starts_with(applied);
        if has_unwritten_edits {
            edits.retain(|edit| applied.iter().all(|applied| applied.step < edit.step));
            edits.splice(0..0, applied.iter().cloned());
        }
        position.edits = position.edits.min(edits.len());
        let files = [AppendFile::open(run, METRICS)?, AppendFile::open(run, tensorboard::FILE)?];
        let [metrics, events] = files.each_ref().map(AppendFile::file);
        let mut truncate = || {
            let length = metrics.metadata()?.len();
            let mut end = vec![0; length.min(1 << 16) as usize];
            metrics.read_exact_at(&mut end, length - length.min(1 << 16))?;
            let partial_line_bytes = end.iter().rev().take_while(|&&byte| byte != b'\n').count() as u64;
            if partial_line_bytes > 0 || length < position.metrics_bytes {
                let lost = if length - partial_line_bytes < position.metrics_bytes {
                    "some rows from before the checkpoint are gone"
                } else {
                    "nothing is lost"
                };
                reporter.warn(&format!("{METRICS} was cut short, and goes on from its last whole line: {lost}"));
            }
            position.metrics_bytes = position.metrics_bytes.min(length - partial_line_bytes);
            position.event_bytes =
                if events.metadata()?.len() < position.event_bytes { 0 } else { position.event_bytes };
            metrics.set_len(position.metrics_bytes).and_then(|()| events.set_len(position.event_bytes))
        };
        truncate().writing(&run.join(METRICS))?;
        let [metrics, events] = files;
        Ok(Self { run: run.clone(), metrics, events, edits, has_unwritten_edits, position })
    }

    /// Goes on in another folder. The next [`Self::repair`] copies the files there.
    pub fn move_to(&mut self, run: &HeldFolder) {
        self.run = run.clone();
    }

    /// Adds a row to metrics.jsonl and to the TensorBoard events. [`Self::flush`] writes it.
    pub fn add(&mut self, row: &MetricsRow) {
        let file_header = if self.position.event_bytes == 0 { tensorboard::file_header() } else { Vec::new() };
        let line = serde_json::to_string(row).map(|line| line + "\n").unwrap_or_default();
        let event = [file_header, tensorboard::scalars(row)].concat();
        self.position.metrics_bytes += line.len() as u64;
        self.position.event_bytes += event.len() as u64;
        self.metrics.add(line.as_bytes());
        self.events.add(&event);
    }

    /// Writes all that has not been written yet. After an error, the rest waits for the next call.
    pub fn flush(&mut self) -> Result<()> {
        let edits = if self.has_unwritten_edits { write_json(&self.run.join(EDITS), &self.edits) } else { Ok(()) };
        self.has_unwritten_edits = edits.is_err();
        self.metrics.flush(&self.run).and(self.events.flush(&self.run)).and(edits)
    }

    /// Puts back any file that has been deleted or replaced since it was opened, and flushes.
    pub fn repair(&mut self) -> Result<()> {
        self.has_unwritten_edits |= !self.edits.is_empty() && !self.run.join(EDITS).exists();
        let restored = self.metrics.restore(&self.run).and(self.events.restore(&self.run));
        self.flush().and(restored)
    }

    /// Appends a timestamped line to worker.log. A failure to write is ignored.
    pub fn log(&self, line: &str) {
        log_line(&self.run, line);
    }

    /// The edits that have taken effect.
    pub fn applied_edits(&self) -> &[LiveEdit] {
        &self.edits[..self.position.edits]
    }

    /// Adds a new edit, to be applied after any others of the same step. [`Self::flush`] writes it.
    pub fn queue_edit(&mut self, edit: LiveEdit) {
        let place = self.edits.partition_point(|other| other.step <= edit.step).max(self.position.edits);
        self.edits.insert(place, edit);
        self.has_unwritten_edits = true;
    }

    /// Removes these keys from the edits still to be replayed, which would otherwise undo a resume's `--set`.
    pub fn cancel_pending_edits(&mut self, settings: &[Setting]) {
        let mut pending = self.edits.split_off(self.position.edits);
        for edit in &mut pending {
            edit.changed.retain(|key, _| settings.iter().all(|setting| !setting.covers(key)));
        }
        let had_any = !pending.is_empty();
        self.edits.extend(pending.into_iter().filter(|edit| !edit.changed.is_empty()));
        self.has_unwritten_edits |= had_any && !settings.is_empty();
    }

    /// Returns the next edit that is due after `done` steps, and counts it as applied.
    pub fn next_edit(&mut self, done: usize) -> Option<LiveEdit> {
        self.edits
            .get(self.position.edits)
            .filter(|edit| edit.step <= done)
            .cloned()
            .inspect(|_| self.position.edits += 1)
    }
}

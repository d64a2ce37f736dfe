//! The files that a run appends to as it goes: its metrics, TensorBoard events, text log and live edits.
//!
//! A resume truncates the metrics and events to where they were at its checkpoint, and writes the rest again. Live
//! edits are saved to edits.json before they take effect, so that those made after the checkpoint are replayed at the
//! same steps. No failed write here ends a run: what could not be written stays in memory, and is tried again.

use std::{fs::File, io, os::unix::fs::FileExt};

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
        let edits_path = run.join(EDITS);
        let mut edits: Vec<LiveEdit> = if edits_path.exists() { read_json(&edits_path)? } else { Vec::new() };
        let has_unwritten_edits = !edits.starts_with(applied);
        if has_unwritten_edits {
            edits = restore_applied_edits(applied, edits);
        }
        // A checkpoint with no copy of its edits may count more of them than the file still has.
        position.edits = position.edits.min(edits.len());

        let metrics = AppendFile::open(run, METRICS)?;
        let events = AppendFile::open(run, tensorboard::FILE)?;
        truncate(metrics.file(), events.file(), &mut position, reporter).writing(&run.join(METRICS))?;
        Ok(Self { run: run.clone(), metrics, events, edits, has_unwritten_edits, position })
    }

    /// Goes on in another folder. The next [`Self::repair`] copies the files there.
    pub fn move_to(&mut self, run: &HeldFolder) {
        self.run = run.clone();
    }

    /// Adds a row to metrics.jsonl and to the TensorBoard events. [`Self::flush`] writes it.
    pub fn add(&mut self, row: &MetricsRow) {
        let line = serde_json::to_string(row).map(|line| line + "\n").unwrap_or_default();
        self.position.metrics_bytes += line.len() as u64;
        self.metrics.add(line.as_bytes());

        if self.position.event_bytes == 0 {
            self.add_event(&tensorboard::file_header());
        }
        self.add_event(&tensorboard::scalars(row));
    }

    fn add_event(&mut self, event: &[u8]) {
        self.position.event_bytes += event.len() as u64;
        self.events.add(event);
    }

    /// Writes all that has not been written yet. Every file is tried, and what fails waits for the next call.
    pub fn flush(&mut self) -> Result<()> {
        let edits = self.flush_edits();
        let metrics = self.metrics.flush(&self.run);
        let events = self.events.flush(&self.run);
        metrics.and(events).and(edits)
    }

    fn flush_edits(&mut self) -> Result<()> {
        if self.has_unwritten_edits {
            write_json(&self.run.join(EDITS), &self.edits)?;
            self.has_unwritten_edits = false;
        }
        Ok(())
    }

    /// Puts back any file that has been deleted or replaced since it was opened, and flushes. Every file is tried.
    pub fn repair(&mut self) -> Result<()> {
        if !self.edits.is_empty() && !self.run.join(EDITS).exists() {
            self.has_unwritten_edits = true;
        }

        let metrics = self.metrics.restore(&self.run);
        let events = self.events.restore(&self.run);
        let flushed = self.flush();
        flushed.and(metrics).and(events)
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
        let place_by_step = self.edits.partition_point(|other| other.step <= edit.step);
        let first_pending = self.position.edits;
        // Whatever its step, it must not go among the applied edits, where `next_edit` would never reach it.
        let place = place_by_step.max(first_pending);
        self.edits.insert(place, edit);
        self.has_unwritten_edits = true;
    }

    /// Removes these keys from the edits still to be replayed, which would otherwise undo a resume's `--set`.
    pub fn cancel_pending_edits(&mut self, settings: &[Setting]) {
        let pending = self.edits.split_off(self.position.edits);
        if !pending.is_empty() && !settings.is_empty() {
            self.has_unwritten_edits = true;
        }

        for mut edit in pending {
            edit.changed.retain(|key, _| !settings.iter().any(|setting| setting.covers(key)));
            if !edit.changed.is_empty() {
                self.edits.push(edit);
            }
        }
    }

    /// Returns the next edit that is due after `done` steps, and counts it as applied.
    pub fn next_edit(&mut self, done: usize) -> Option<LiveEdit> {
        let edit = self.edits.get(self.position.edits)?;
        if edit.step > done {
            return None;
        }
        self.position.edits += 1;
        Some(edit.clone())
    }
}

/// The whole list of edits, when those `in_file` do not begin with the ones that a checkpoint has `applied`. Up to its
/// last edit's step the checkpoint is trusted, and the file gives only the edits of later steps.
fn restore_applied_edits(applied: &[LiveEdit], in_file: Vec<LiveEdit>) -> Vec<LiveEdit> {
    let mut edits = applied.to_vec();
    for edit in in_file {
        let is_after_applied = applied.iter().all(|earlier| earlier.step < edit.step);
        if is_after_applied {
            edits.push(edit);
        }
    }
    edits
}

/// Cuts the files back to `position`. If one is shorter than that, `position` is moved back too: the metrics go on from
/// their last whole line, and the events begin again.
fn truncate(metrics: &File, events: &File, position: &mut JournalPosition, reporter: &dyn Reporter) -> io::Result<()> {
    let length = metrics.metadata()?.len();
    let whole_line_bytes = length - partial_line_bytes(metrics, length)?;
    let has_lost_rows = whole_line_bytes < position.metrics_bytes;
    if has_lost_rows || whole_line_bytes < length {
        let lost = if has_lost_rows { "some rows from before the checkpoint are gone" } else { "nothing is lost" };
        reporter.warn(&format!("{METRICS} was cut short, and goes on from its last whole line: {lost}"));
    }

    position.metrics_bytes = position.metrics_bytes.min(whole_line_bytes);
    // The events are binary, with no line break to go back to, so a short file is emptied. `add` then writes its header
    // again.
    if events.metadata()?.len() < position.event_bytes {
        position.event_bytes = 0;
    }

    metrics.set_len(position.metrics_bytes)?;
    events.set_len(position.event_bytes)
}

/// How many bytes follow the last line break in a file of this `length`. Only its last 64 KiB are read.
fn partial_line_bytes(file: &File, length: u64) -> io::Result<u64> {
    let tail_length = length.min(1 << 16);
    let mut tail = vec![0; tail_length as usize];
    file.read_exact_at(&mut tail, length - tail_length)?;
    Ok(tail.iter().rev().take_while(|&&byte| byte != b'\n').count() as u64)
}

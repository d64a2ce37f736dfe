//! The files that a run appends to as it goes: its metrics, TensorBoard events, text log and live edits.
//!
//! A resume truncates the metrics and events to where they were at its checkpoint, and writes the rest again. Live
//! edits are saved to edits.json before they take effect, so that those made after the checkpoint are replayed at the
//! same steps.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::tensorboard;
use crate::{
    config::Setting,
    error::{FileResult, Result},
    files::{read_json, write_json},
    runs::{LOG, METRICS, metrics::Row},
    text::printable,
};

const EDITS: &str = "edits.json";

/// A change to live config keys during a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
    run: PathBuf,
    metrics: File,
    events: File,
    log: File,
    /// All edits in order: first those that are applied, then those still to be replayed.
    edits: Vec<LiveEdit>,
    pub position: JournalPosition,
}

impl Journal {
    /// Opens the files and truncates them to `position`. Also returns a warning if the metrics were cut short.
    pub fn open(run: &Path, mut position: JournalPosition) -> Result<(Self, Option<String>)> {
        let open = |name: &str| {
            File::options().create(true).append(true).read(true).open(run.join(name)).writing(&run.join(name))
        };
        let metrics = open(METRICS)?;
        let events = open(tensorboard::FILE)?;
        let log = open(LOG)?;
        let mut warning = None;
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
                warning = Some(format!("{METRICS} was cut short, and goes on from its last whole line: {lost}"));
            }
            position.metrics_bytes = position.metrics_bytes.min(length - partial_line_bytes);
            position.event_bytes =
                if events.metadata()?.len() < position.event_bytes { 0 } else { position.event_bytes };
            metrics.set_len(position.metrics_bytes).and_then(|()| events.set_len(position.event_bytes))
        };
        truncate().writing(&run.join(METRICS))?;
        let edits: Vec<LiveEdit> = if run.join(EDITS).exists() { read_json(&run.join(EDITS))? } else { Vec::new() };
        position.edits = position.edits.min(edits.len());
        Ok((Self { run: run.into(), metrics, events, log, edits, position }, warning))
    }

    /// Appends a row to metrics.jsonl and to the TensorBoard events.
    pub fn write(&mut self, row: &Row) -> Result<()> {
        let path = self.run.join(METRICS);
        let file_header = if self.position.event_bytes == 0 { tensorboard::file_header() } else { Vec::new() };
        let line = serde_json::to_string(row).writing(&path)? + "\n";
        let event = [file_header, tensorboard::scalars(row)].concat();
        self.metrics.write_all(line.as_bytes()).writing(&path)?;
        self.events.write_all(&event).writing(&self.run.join(tensorboard::FILE))?;
        self.position.metrics_bytes += line.len() as u64;
        self.position.event_bytes += event.len() as u64;
        Ok(())
    }

    /// Appends a timestamped line to worker.log. A failure to write is ignored, so that it cannot end a run.
    pub fn log(&mut self, line: &str) {
        let _ =
            self.log.write_all(format!("{} {}\n", crate::data::now().strftime("%F %T"), printable(line)).as_bytes());
    }

    /// The edits that have taken effect.
    pub fn applied_edits(&self) -> &[LiveEdit] {
        &self.edits[..self.position.edits]
    }

    /// Saves a new edit, to be applied after any others of the same step.
    pub fn queue_edit(&mut self, edit: LiveEdit) -> Result<()> {
        let place = self.edits.partition_point(|other| other.step <= edit.step).max(self.position.edits);
        self.edits.insert(place, edit);
        write_json(&self.run.join(EDITS), &self.edits)
    }

    /// Removes these keys from the edits still to be replayed, which would otherwise undo a resume's `--set`.
    pub fn cancel_pending_edits(&mut self, settings: &[Setting]) -> Result<()> {
        let mut pending = self.edits.split_off(self.position.edits);
        for edit in &mut pending {
            edit.changed.retain(|key, _| settings.iter().all(|setting| !setting.covers(key)));
        }
        let had_any = !pending.is_empty();
        self.edits.extend(pending.into_iter().filter(|edit| !edit.changed.is_empty()));
        if had_any && !settings.is_empty() { write_json(&self.run.join(EDITS), &self.edits) } else { Ok(()) }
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

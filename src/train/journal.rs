//! What a run writes as it goes: metrics, TensorBoard events, its log, and its live edits.
//!
//! A resume cuts the metrics back to where its checkpoint was made, and writes the rest again. Edits are kept in a file
//! of their own, written before they take effect, so that those after the checkpoint are made again at the same steps.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    folder::{LOG, METRICS},
    metrics::Row,
    tensorboard,
};
use crate::{
    config::Setting,
    error::{FileResult, Result},
    files::{read_json, write_json},
    text::printable,
};

const EDITS: &str = "edits.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Edit {
    /// The steps that were done when it was made.
    pub step: usize,
    pub changed: Map<String, Value>,
}

impl Edit {
    pub fn settings(&self) -> impl Iterator<Item = Setting> {
        self.changed.iter().map(|(key, value)| Setting::new(key, value.clone()))
    }
}

/// How far the journal had come.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mark {
    metrics_bytes: u64,
    event_bytes: u64,
    edits: usize,
}

pub struct Journal {
    run: PathBuf,
    metrics: File,
    events: File,
    log: File,
    edits: Vec<Edit>,
    pub mark: Mark,
}

impl Journal {
    /// Opens the files, cut back to `mark`. Gives a warning if the metrics have less than they should.
    pub fn open(run: &Path, mut mark: Mark) -> Result<(Self, Option<String>)> {
        let open = |name: &str| {
            File::options().create(true).append(true).read(true).open(run.join(name)).writing(&run.join(name))
        };
        let metrics = open(METRICS)?;
        let events = open(tensorboard::FILE)?;
        let log = open(LOG)?;
        let mut warning = None;
        let mut cut = || {
            let length = metrics.metadata()?.len();
            let mut end = vec![0; length.min(1 << 16) as usize];
            metrics.read_exact_at(&mut end, length - length.min(1 << 16))?;
            let torn = end.iter().rev().take_while(|&&byte| byte != b'\n').count() as u64;
            if torn > 0 || length < mark.metrics_bytes {
                let lost = if length - torn < mark.metrics_bytes {
                    "some rows from before the checkpoint are gone"
                } else {
                    "nothing is lost"
                };
                warning = Some(format!("{METRICS} was cut short, and goes on from its last whole line: {lost}"));
            }
            mark.metrics_bytes = mark.metrics_bytes.min(length - torn);
            mark.event_bytes = if events.metadata()?.len() < mark.event_bytes { 0 } else { mark.event_bytes };
            metrics.set_len(mark.metrics_bytes).and_then(|()| events.set_len(mark.event_bytes))
        };
        cut().writing(&run.join(METRICS))?;
        let edits: Vec<Edit> = if run.join(EDITS).exists() { read_json(&run.join(EDITS))? } else { Vec::new() };
        mark.edits = mark.edits.min(edits.len());
        Ok((Self { run: run.into(), metrics, events, log, edits, mark }, warning))
    }

    pub fn write(&mut self, row: &Row) -> Result<()> {
        let path = self.run.join(METRICS);
        let opening = if self.mark.event_bytes == 0 { tensorboard::opening() } else { Vec::new() };
        let line = serde_json::to_string(row).writing(&path)? + "\n";
        let event = [opening, tensorboard::scalars(row)].concat();
        self.metrics.write_all(line.as_bytes()).writing(&path)?;
        self.events.write_all(&event).writing(&self.run.join(tensorboard::FILE))?;
        self.mark.metrics_bytes += line.len() as u64;
        self.mark.event_bytes += event.len() as u64;
        Ok(())
    }

    /// A line for worker.log. A log that cannot be written stops nothing.
    pub fn log(&mut self, line: &str) {
        let _ =
            self.log.write_all(format!("{} {}\n", crate::data::now().strftime("%F %T"), printable(line)).as_bytes());
    }

    /// The edits that are in force.
    pub fn made(&self) -> &[Edit] {
        &self.edits[..self.mark.edits]
    }

    /// Keeps a new edit, to be made after any others of its step.
    pub fn propose(&mut self, edit: Edit) -> Result<()> {
        let place = self.edits.partition_point(|other| other.step <= edit.step).max(self.mark.edits);
        self.edits.insert(place, edit);
        write_json(&self.run.join(EDITS), &self.edits)
    }

    /// Takes these keys out of the edits that are still to come, which would otherwise undo a resume's `--set`.
    pub fn withdraw(&mut self, settings: &[Setting]) -> Result<()> {
        let mut coming = self.edits.split_off(self.mark.edits);
        for edit in &mut coming {
            edit.changed.retain(|key, _| settings.iter().all(|setting| !setting.covers(key)));
        }
        let had_any = !coming.is_empty();
        self.edits.extend(coming.into_iter().filter(|edit| !edit.changed.is_empty()));
        if had_any && !settings.is_empty() { write_json(&self.run.join(EDITS), &self.edits) } else { Ok(()) }
    }

    /// The next edit that is due after `done` steps, now counted as made.
    pub fn next_edit(&mut self, done: usize) -> Option<Edit> {
        self.edits.get(self.mark.edits).filter(|edit| edit.step <= done).cloned().inspect(|_| self.mark.edits += 1)
    }
}

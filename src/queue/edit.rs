//! One edit of the queue's file, and what the scheduler keeps of an edit that could not be written.

use std::{collections::HashMap, fs::File, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::{error::Result, files::write_json};

/// The contents of the queue's file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub format: u64,
    /// The host that trains the runs.
    pub host: String,
    /// Where the queue was, since the entries' paths are absolute.
    pub folder: PathBuf,
    pub entries: Vec<Entry>,
}

/// The queue's entries, which no other process can change for as long as this exists.
pub struct QueueEdit {
    pub entries: Vec<Entry>,
    /// What the file holds.
    pub(super) stored: Stored,
    pub(super) file: PathBuf,
    pub(super) _lock: File,
}

/// The changes that the file lacks, by the folders of their runs. `None` is an entry that has left the queue.
#[derive(Default)]
pub struct UnsavedChanges(HashMap<PathBuf, Option<Entry>>);

impl QueueEdit {
    /// Writes the entries, if they have changed.
    pub fn save(&mut self) -> Result<()> {
        if self.entries == self.stored.entries {
            return Ok(());
        }
        self.write(Stored { entries: self.entries.clone(), ..self.stored.clone() })
    }

    /// Writes which host trains the runs, if that has changed.
    pub fn save_host(&mut self, host: String) -> Result<()> {
        if host == self.stored.host {
            return Ok(());
        }
        self.write(Stored { host, ..self.stored.clone() })
    }

    fn write(&mut self, stored: Stored) -> Result<()> {
        write_json(&self.file, &stored)?;
        self.stored = stored;
        Ok(())
    }

    /// The entries of the file that this edit has changed or removed. The scheduler adds no new ones.
    pub fn unsaved_changes(&self) -> UnsavedChanges {
        let edited: HashMap<_, _> = self.entries.iter().map(|entry| (&entry.point.run, entry)).collect();

        let mut changes = HashMap::new();
        for stored in &self.stored.entries {
            let current = edited.get(&stored.point.run).copied();
            if current != Some(stored) {
                changes.insert(stored.point.run.clone(), current.cloned());
            }
        }
        UnsavedChanges(changes)
    }

    /// Makes the changes of an earlier edit again. Whatever has been added, moved or cancelled since then stays so.
    pub fn redo(&mut self, UnsavedChanges(mut changes): UnsavedChanges) {
        for entry in std::mem::take(&mut self.entries) {
            match changes.remove(&entry.point.run) {
                Some(Some(changed)) => self.entries.push(changed),
                // It has left the queue.
                Some(None) => {}
                None => self.entries.push(entry),
            }
        }
    }
}

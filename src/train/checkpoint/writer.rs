//! Writes checkpoints on another thread, and keeps those that could not be written in memory until they can be.

use std::{
    path::Path,
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    publish::{publish_adapter, rotate},
    snapshot::Snapshot,
    state::RunProgress,
};
use crate::{
    error::{Error, Result, without_panic},
    files::{HeldFolder, disk},
    runs::{METRICS, Record},
    train::folder::write_record,
};

/// The wait after a first failure. It doubles with each further one, up to the longest.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(5);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(3);

/// A checkpoint to write, and the files that follow from it.
#[derive(Clone)]
pub struct Save {
    pub snapshot: Arc<Snapshot>,
    pub progress: RunProgress,
    pub record: Record,
    /// How many checkpoints to keep, or `None` for all.
    pub limit: Option<usize>,
    /// Whether the checkpoint itself has been written.
    pub is_on_disk: bool,
}

impl Save {
    fn step(&self) -> usize {
        self.progress.position.step
    }

    fn write_checkpoint(&mut self, run: &Path) -> Result<()> {
        if self.is_on_disk {
            return Ok(());
        }

        // The checkpoint records the length of metrics.jsonl, so that is synced first. It is saved even if that fails.
        let _ = disk::sync(&run.join(METRICS));
        self.snapshot.write(run, &self.progress)?;
        self.is_on_disk = true;
        Ok(())
    }

    /// Updates run.json and `adapter/`, and only then removes old checkpoints.
    fn write_the_rest(&self, run: &Path) -> Result<()> {
        let best = self.progress.position.best.as_ref();
        // `adapter/` has the best checkpoint, or the newest while there is no best or none is wanted.
        let should_publish = !self.record.keeps_best() || best.is_none_or(|best| best.step == self.step());
        let published = if should_publish { publish_adapter(run, self.step(), &self.record) } else { Ok(()) };

        // The record is written even if the adapter could not be.
        write_record(run, &self.record)?;
        published?;
        rotate(run, self.step(), best, self.limit)
    }
}

/// Writes the checkpoints of all these saves before anything that follows from them.
fn write_all(saves: &mut [Save], run: &Path) -> Result<()> {
    for save in saves.iter_mut() {
        save.write_checkpoint(run)?;
    }
    for save in saves.iter() {
        save.write_the_rest(run)?;
    }
    Ok(())
}

/// What the writing thread returns.
struct EndedAttempt {
    /// The saves that it was given, as they are now.
    saves: Vec<Save>,
    result: Result<()>,
}

/// How an attempt to write all waiting saves has ended.
pub enum Written {
    /// Everything is on disk, and this is the run's record there.
    All(Box<Record>),
    /// It will be tried again.
    Failed(Error),
}

/// The saves that are not completely on disk yet. There are at most two: the newest, and the best before it.
pub struct CheckpointWriter {
    run: HeldFolder,
    waiting: Vec<Save>,
    /// The thread that is writing copies of `waiting`.
    attempt: Option<JoinHandle<EndedAttempt>>,
    retry_delay: Duration,
    retry_at: Instant,
}

impl CheckpointWriter {
    pub fn new(run: HeldFolder) -> Self {
        Self { run, waiting: Vec::new(), attempt: None, retry_delay: FIRST_RETRY_DELAY, retry_at: Instant::now() }
    }

    /// Whether everything has been written.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether a checkpoint exists only in memory.
    pub fn has_unsaved_steps(&self) -> bool {
        self.waiting.iter().any(|save| !save.is_on_disk)
    }

    /// Starts to write a save, which supersedes the waiting ones unless they are the best. Call [`Self::wait`] first.
    pub fn submit(&mut self, save: Save) {
        let best_step = save.progress.position.best.as_ref().map(|best| best.step);
        self.waiting.retain(|older| Some(older.step()) == best_step && older.step() != save.step());
        self.waiting.push(save);
        self.start_attempt();
    }

    fn start_attempt(&mut self) {
        let run = self.run.clone();
        let mut saves = self.waiting.clone();
        self.attempt = Some(std::thread::spawn(move || {
            let result = without_panic(|| write_all(&mut saves, &run));
            EndedAttempt { saves, result }
        }));
    }

    /// Returns the outcome of an attempt that has ended, or starts another if one is due. It never blocks.
    pub fn poll(&mut self) -> Option<Written> {
        if self.attempt.is_none() && !self.is_idle() && Instant::now() >= self.retry_at {
            self.start_attempt();
        }

        let has_ended = self.attempt.as_ref().is_some_and(JoinHandle::is_finished);
        if has_ended { self.wait() } else { None }
    }

    /// Waits for the attempt that is under way, if there is one, and returns its outcome.
    pub fn wait(&mut self) -> Option<Written> {
        let EndedAttempt { mut saves, result } = self.attempt.take()?.join().ok()?;
        match result {
            Ok(()) => {
                self.waiting.clear();
                self.retry_delay = FIRST_RETRY_DELAY;
                let newest = saves.pop()?;
                Some(Written::All(newest.record.into()))
            }
            Err(error) => {
                self.waiting = saves;
                self.retry_at = Instant::now() + self.retry_delay;
                self.retry_delay = LONGEST_RETRY_DELAY.min(2 * self.retry_delay);
                Some(Written::Failed(error))
            }
        }
    }
}

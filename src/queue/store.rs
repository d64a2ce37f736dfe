//! The queue's file, and the edits that users make to it. Each edit is made under a lock and written atomically.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{grid::Grid, point::Point};
use crate::{
    config::Experiment,
    engine::detached_command,
    error::{Error, FileResult, Result, bail},
    files::{file_name, read_json, write_json},
    runs::{Record, Status, Worker},
    text::display_path,
    train::{StopAt, folder},
};

const FOLDER: &str = ".queue";
const FILE: &str = "queue.json";
const EDIT_LOCK: &str = "edit.lock";
/// The scheduler keeps this file locked.
const SCHEDULER_LOCK: &str = "scheduler.lock";
const LOG: &str = "scheduler.log";
/// The version of the file's layout.
const FORMAT: u64 = 1;

/// The queue of the runs in one folder. It need not exist on disk yet.
#[derive(Clone, Debug)]
pub struct Queue {
    runs: PathBuf,
}

/// A run in the queue. It leaves when it has finished, or has been stopped, dropped or cancelled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub point: Point,
    pub state: EntryState,
    /// How many times in a row it has been killed without saving a new step.
    pub(super) kills: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryState {
    Waiting,
    /// Its process was started when the run had saved this many steps.
    Started(usize),
    /// It has stopped at the place with this index, and waits to be compared with the other runs of its grid.
    AtHalving(usize),
    /// It stays in the queue with this error until it is cancelled.
    Failed(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Stored {
    format: u64,
    /// The host that trains the runs.
    host: String,
    /// Where the queue was, since the entries' paths are absolute.
    folder: PathBuf,
    entries: Vec<Entry>,
}

impl EntryState {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Started(_) => "training",
            Self::AtHalving(_) => "at halving",
            Self::Failed(_) => "failed",
        }
    }
}

impl Entry {
    /// Whether the scheduler has anything left to do for it.
    pub fn is_open(&self) -> bool {
        !matches!(self.state, EntryState::Failed(_))
    }

    /// Whether any process is loading or training its run.
    pub(super) fn has_trainer(&self) -> bool {
        let run = &self.point.run;
        Worker::starting(run).is_some() || Record::read(run).is_ok_and(|record| record.status == Status::Running)
    }
}

impl Queue {
    /// The queue of the runs in this folder.
    pub fn of(runs: &Path) -> Self {
        Self { runs: runs.into() }
    }

    pub fn runs_folder(&self) -> &Path {
        &self.runs
    }

    /// Whether any run has ever been queued here.
    pub fn exists(&self) -> bool {
        self.path(FILE).exists()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.runs.join(FOLDER).join(name)
    }

    fn read(&self) -> Result<Stored> {
        let (file, folder) = (self.path(FILE), self.runs.canonicalize().unwrap_or(self.runs.clone()));
        if !file.exists() {
            return Ok(Stored { format: FORMAT, host: Worker::this(None).host, folder, entries: Vec::new() });
        }
        let mut stored: Stored =
            read_json(&file).map_err(|error| error.note("Removing that file empties the queue."))?;
        if stored.format > FORMAT {
            bail!("{} was written by a newer loradeck: upgrade this one", display_path(&file));
        }
        if stored.folder != folder {
            let moved =
                EntryState::Failed(format!("it was queued in {}; queue it again here", stored.folder.display()));
            stored.entries.iter_mut().for_each(|entry| entry.state = moved.clone());
        }
        Ok(Stored { folder, ..stored })
    }

    /// The entries, in the order in which they are trained.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        Ok(self.read()?.entries)
    }

    fn open_lock(&self, name: &str) -> Result<File> {
        let path = self.path(name);
        fs::create_dir_all(self.path(""))
            .and_then(|()| File::options().create(true).append(true).open(&path))
            .writing(&path)
    }

    fn edit_stored<T>(&self, edit: impl FnOnce(&mut Stored) -> Result<T>) -> Result<T> {
        let lock = self.open_lock(EDIT_LOCK)?;
        // Some file systems have no locks.
        let _ = lock.lock();
        let before = self.read()?;
        let mut stored = before.clone();
        let result = edit(&mut stored)?;
        if stored != before {
            write_json(&self.path(FILE), &stored)?;
        }
        Ok(result)
    }

    /// Changes the entries while no other process can.
    pub(super) fn edit<T>(&self, edit: impl FnOnce(&mut Vec<Entry>) -> Result<T>) -> Result<T> {
        self.edit_stored(|stored| edit(&mut stored.entries))
    }

    /// Appends the points that are not finished, dropped or queued already, and returns how many those are.
    pub fn add(&self, points: &[Point]) -> Result<usize> {
        self.edit(|entries| {
            let runs: std::collections::HashSet<_> = points.iter().map(|point| &point.run).collect();
            entries.retain(|entry| entry.is_open() || !runs.contains(&entry.point.run));
            let queued: std::collections::HashSet<_> = entries.iter().map(|entry| entry.point.run.clone()).collect();
            let new = points
                .iter()
                .filter(|point| !queued.contains(&point.run) && !point.is_finished() && !point.is_dropped());
            entries.extend(new.map(|point| Entry { point: point.clone(), state: EntryState::Waiting, kills: 0 }));
            Ok(entries.len() - queued.len())
        })
    }

    /// Queues an experiment as it is now, or with `axes` a grid over it, and starts training in the background. Returns
    /// how many runs that adds.
    pub fn submit(experiment: &Experiment, axes: &[String], halve_at: &[StopAt]) -> Result<usize> {
        let queue = Self::of(&experiment.train.output_dir);
        queue.read()?;
        let points = if axes.is_empty() {
            if !halve_at.is_empty() {
                bail!("halving compares the runs of a grid, so it needs one");
            }
            let copies = experiment.copy_files(&queue.path(""))?;
            let run = folder::reserve(experiment)?;
            let mut point = Point::new(file_name(&run), experiment, run);
            point.use_copies(&copies);
            vec![point]
        } else {
            let mut grid = Grid::new(experiment, axes, halve_at)?;
            grid.create_folder(experiment)?;
            grid.points
        };
        let added = queue.add(&points)?;
        queue.start().map(|()| added)
    }

    /// Takes the entry of this run out of the queue. If it is training, it is saved and stopped.
    pub fn cancel(&self, run: &Path) -> Result<()> {
        self.edit(|entries| {
            let Some(index) = entries.iter().position(|entry| entry.point.run == run) else { return Ok(()) };
            let entry = entries.remove(index);
            if entry.is_open() && entry.has_trainer() {
                return folder::request_stop(run);
            }
            // This removes only the empty folder of a run that never began.
            let _ = entry.is_open().then(|| fs::remove_dir(run));
            Ok(())
        })
    }

    /// Moves the entry of this run that many places later, or earlier if `by` is negative.
    pub fn move_by(&self, run: &Path, by: isize) -> Result<()> {
        self.edit(|entries| {
            if let Some(index) = entries.iter().position(|entry| entry.point.run == run) {
                let entry = entries.remove(index);
                entries.insert(index.saturating_add_signed(by).min(entries.len()), entry);
            }
            Ok(())
        })
    }

    /// Removes the queue's own files. Nothing may be scheduling it.
    pub fn remove(&self) {
        let _ = [FILE, EDIT_LOCK, SCHEDULER_LOCK].map(|name| fs::remove_file(self.path(name)));
        let _ = fs::remove_dir(self.path(""));
    }

    /// The right to schedule this queue, unless another process has it.
    pub(super) fn lock_scheduler(&self) -> Result<Option<File>> {
        let lock = self.open_lock(SCHEDULER_LOCK)?;
        // A process that only looks for a scheduler holds the lock for an instant.
        let is_free = (0..10).any(|attempt| {
            std::thread::sleep(std::time::Duration::from_millis(attempt * 5));
            !matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
        });
        Ok(is_free.then_some(lock))
    }

    pub fn has_scheduler(&self) -> bool {
        File::open(self.path(SCHEDULER_LOCK))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// The host that trains the runs, if it is not this one.
    pub fn other_host(&self) -> Option<String> {
        self.read().ok().map(|stored| stored.host).filter(|host| *host != Worker::this(None).host)
    }

    /// Starts a scheduler in the background on this host, unless there is one or there is nothing to train.
    pub fn start(&self) -> Result<()> {
        if self.has_scheduler() || !self.entries()?.iter().any(Entry::is_open) {
            return Ok(());
        }
        self.edit_stored(|stored| {
            stored.host = Worker::this(None).host;
            Ok(())
        })?;
        let mut command =
            detached_command(["queue".as_ref(), "schedule".as_ref(), self.runs.as_os_str()], &self.path(LOG))?;
        let mut child = command.spawn().map_err(|error| Error::failure(format!("cannot start the queue: {error}")))?;
        std::thread::spawn(move || child.wait());
        Ok(())
    }
}

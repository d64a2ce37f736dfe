//! The queue's file, and the edits that users make to it. Each edit is made under a lock and written atomically.
//!
//! A *point* is one run to train: its folder and the arguments that start it. An *entry* is a queued point with its
//! state, and is *open* unless it has failed.

use std::{
    collections::HashSet,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    edit::{QueueEdit, Stored},
    entry::{Entry, EntryState, Exit, SchedulerMode},
    grid::{Grid, GridUse},
    point::{Point, Unfinished},
};
use crate::{
    config::Experiment,
    engine::detached_command,
    error::{Error, FileResult, Result, bail},
    files::{file_name, read_json},
    report::Reporter,
    runs::{Worker, has_trainer},
    text::display_path,
    train::folder,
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

    /// The folder of the queue's own files.
    fn own_folder(&self) -> PathBuf {
        self.path("")
    }

    /// What the file holds, or an empty queue if there is none. If it has been moved, all its entries have failed.
    fn read(&self) -> Result<Stored> {
        let file = self.path(FILE);
        let folder = self.runs.canonicalize().unwrap_or(self.runs.clone());
        if !file.exists() {
            return Ok(Stored { format: FORMAT, host: this_host(), folder, entries: Vec::new() });
        }

        let mut stored: Stored =
            read_json(&file).map_err(|error| error.note("Removing that file empties the queue."))?;
        if stored.format > FORMAT {
            bail!("{} was written by a newer loradeck: upgrade this one", display_path(&file));
        }

        // The queue has been moved or copied, and its entries still name the runs in the old place.
        if stored.folder != folder {
            let error = format!("it was queued in {}; queue it again here", stored.folder.display());
            for entry in &mut stored.entries {
                entry.state = EntryState::Failed(error.clone());
            }
        }
        Ok(Stored { folder, ..stored })
    }

    /// The entries, in the order in which they are trained.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = self.read()?.entries;
        self.record_unseen_exits(&mut entries);
        Ok(entries)
    }

    /// If there is no scheduler, updates the entries whose processes have ended, as the next scheduler would.
    fn record_unseen_exits(&self, entries: &mut Vec<Entry>) {
        if !entries.iter().any(|entry| matches!(entry.state, EntryState::Started(_))) {
            return;
        }
        // Hosts may not share locks, so another host's scheduler cannot be seen from here.
        if self.has_scheduler() || self.other_host().is_some() {
            return;
        }

        for mut entry in std::mem::take(entries) {
            if let EntryState::Started(from_step) = entry.state
                && !has_trainer(&entry.point.run)
            {
                let recorded = entry.record_exit(from_step, Exit::Unexplained, SchedulerMode::Background);
                if !recorded.stays_queued {
                    continue;
                }
            }
            entries.push(entry);
        }
    }

    fn open_lock(&self, name: &str) -> Result<File> {
        let path = self.path(name);
        fs::create_dir_all(self.own_folder()).writing(&path)?;
        File::options().create(true).append(true).open(&path).writing(&path)
    }

    /// Reads the queue in order to change it. No other process can until the result is dropped.
    pub(super) fn begin_edit(&self) -> Result<QueueEdit> {
        let lock = self.open_lock(EDIT_LOCK)?;
        // Some file systems have no locks.
        let _ = lock.lock();

        let stored = self.read()?;
        Ok(QueueEdit { entries: stored.entries.clone(), stored, file: self.path(FILE), _lock: lock })
    }

    /// Changes the entries as [`Self::entries`] lists them, while no other process can.
    fn edit<T>(&self, change: impl FnOnce(&mut Vec<Entry>) -> Result<T>) -> Result<T> {
        let mut edit = self.begin_edit()?;
        self.record_unseen_exits(&mut edit.entries);

        let result = change(&mut edit.entries)?;
        edit.save()?;
        Ok(result)
    }

    /// Appends the points that are not finished, dropped or queued already, and returns how many it has appended.
    pub fn add(&self, points: &[Point]) -> Result<usize> {
        self.edit(|entries| {
            // A point that has failed is queued anew.
            let added_runs: HashSet<_> = points.iter().map(|point| &point.run).collect();
            entries.retain(|entry| entry.is_open() || !added_runs.contains(&entry.point.run));

            let queued: HashSet<_> = entries.iter().map(|entry| entry.point.run.clone()).collect();
            for point in Unfinished::among(points).pending {
                if !queued.contains(&point.run) {
                    entries.push(Entry::waiting(point.clone()));
                }
            }
            Ok(entries.len() - queued.len())
        })
    }

    /// Queues an experiment as it is now, or with `axes` a grid over it, and starts training in the background. Returns
    /// how many runs that adds.
    pub fn submit(
        experiment: &Experiment,
        axes: &[String],
        grid_use: GridUse,
        reporter: &dyn Reporter,
    ) -> Result<usize> {
        let queue = Self::of(&experiment.train.output_dir);
        // A queue that cannot be read is reported before any folder is made.
        queue.read()?;
        if axes.is_empty() && !grid_use.halve_at().is_empty() {
            bail!("halving compares the runs of a grid, so give a grid too, such as learning_rate=1e-4,3e-4");
        }

        let points = if axes.is_empty() {
            vec![queue.reserve_point(experiment)?]
        } else {
            let mut grid = Grid::new(experiment, axes, grid_use, reporter)?;
            grid.create_folder(experiment)?;
            grid.points
        };

        let added = queue.add(&points)?;
        queue.start()?;
        Ok(added)
    }

    /// Makes a folder for one run of the experiment, and returns the point that trains it from copies of its config.
    fn reserve_point(&self, experiment: &Experiment) -> Result<Point> {
        let copies = experiment.copy_files(&self.own_folder())?;
        let run = folder::reserve(experiment)?;

        let mut point = Point::new(file_name(&run), experiment, run);
        point.use_copies(&copies);
        Ok(point)
    }

    /// Takes the entry of this run out of the queue. If it is training, it is saved and stopped. If it has stored
    /// nothing, as when it failed to start, its folder is removed.
    pub fn cancel(&self, run: &Path) -> Result<()> {
        self.edit(|entries| {
            let Some(index) = entries.iter().position(|entry| entry.point.run == run) else { return Ok(()) };
            let entry = entries.remove(index);
            if entry.is_open() && has_trainer(&entry.point.run) {
                return folder::request_stop(run);
            }

            // A queue that has been copied still names the runs of the original, which are not its to remove.
            if self.is_in_runs_folder(run) {
                folder::remove_if_never_begun(run);
            }
            Ok(())
        })
    }

    fn is_in_runs_folder(&self, run: &Path) -> bool {
        let Ok(run) = run.canonicalize() else { return false };
        self.runs.canonicalize().is_ok_and(|runs| run.starts_with(runs))
    }

    /// Moves the entry of this run that many places later, or earlier if `by` is negative.
    pub fn move_by(&self, run: &Path, by: isize) -> Result<()> {
        self.edit(|entries| {
            if let Some(index) = entries.iter().position(|entry| entry.point.run == run) {
                let entry = entries.remove(index);
                let new_index = index.saturating_add_signed(by).min(entries.len());
                entries.insert(new_index, entry);
            }
            Ok(())
        })
    }

    /// Removes the queue's own files. Nothing may be scheduling it.
    pub fn remove(&self) {
        for name in [FILE, EDIT_LOCK, SCHEDULER_LOCK] {
            let _ = fs::remove_file(self.path(name));
        }
        let _ = fs::remove_dir(self.own_folder());
    }

    /// Takes the scheduler's lock, unless another process has it.
    pub(super) fn lock_scheduler(&self) -> Result<Option<File>> {
        let lock = self.open_lock(SCHEDULER_LOCK)?;

        // A process that only looks for a scheduler holds the lock for an instant, so this tries several times.
        for attempt in 0..10 {
            std::thread::sleep(Duration::from_millis(attempt * 5));
            let is_held_elsewhere = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
            if !is_held_elsewhere {
                return Ok(Some(lock));
            }
        }
        Ok(None)
    }

    pub fn has_scheduler(&self) -> bool {
        let Ok(lock) = File::open(self.path(SCHEDULER_LOCK)) else { return false };
        matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    /// The host that trains the runs, if it is not this one.
    pub fn other_host(&self) -> Option<String> {
        let host = self.read().ok()?.host;
        if host == this_host() { None } else { Some(host) }
    }

    /// Starts a scheduler in the background on this host, unless there is one or there is nothing to train.
    pub fn start(&self) -> Result<()> {
        if self.has_scheduler() || !self.entries()?.iter().any(Entry::is_open) {
            return Ok(());
        }
        self.begin_edit()?.save_host(this_host())?;

        let arguments = ["queue".as_ref(), "schedule".as_ref(), self.runs.as_os_str()];
        let mut command = detached_command(arguments, &self.path(LOG))?;
        let mut child = command.spawn().map_err(|error| Error::failure(format!("cannot start the queue: {error}")))?;
        // Waiting for the child keeps it from becoming a zombie if it ends before this process does.
        std::thread::spawn(move || child.wait());
        Ok(())
    }
}

fn this_host() -> String {
    Worker::this(None).host
}

//! The lock that gives a run folder a single writer, and the file by which that writer is asked to stop.
//!
//! Both are files in the run folder, so they work between hosts that share a file system. The lock is taken before the
//! model and the data are loaded, so a run can be found and stopped from its first moment.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::{Duration, SystemTime},
};

use crate::{
    error::{FileResult, Result, input_error},
    files::{HeldFolder, entries, file_name, is_same_file},
    runs::{LOCK, LOG, Record, Status, Worker},
    text::display_path,
};

pub(super) const STOP: &str = "stop";

/// How often the writer touches its lock file, which shows that it is alive to hosts that cannot see the lock.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// Asks a run's writer, on any host, to save and stop.
pub fn request_stop(run: &Path) -> Result<()> {
    fs::write(run.join(STOP), "").writing(&run.join(STOP))
}

pub fn stop_is_requested(run: &Path) -> bool {
    run.join(STOP).exists()
}

/// Refuses a run that a process is training or loading.
pub fn ensure_no_writer(run: &Path) -> Result<()> {
    let running = Record::read(run).ok().filter(|record| record.status == Status::Running);
    match running.map(|record| record.worker).or_else(|| Worker::starting(run).map(Some)) {
        Some(worker) => Err(already_training_error(run, worker)),
        None => Ok(()),
    }
}

fn already_training_error(run: &Path, worker: Option<Worker>) -> crate::Error {
    let by = worker.map(|worker| format!(" by process {} on {}", worker.pid, worker.host));
    input_error!("{} is being trained{}, and a run has one writer", display_path(run), by.unwrap_or_default())
        .note("`loradeck attach` shows it, and `loradeck stop` ends it.")
}

/// Whether a run's folder holds nothing but its lock file and its log.
fn has_stored_nothing(run: &Path) -> bool {
    let is_lock_or_log = |path: &PathBuf| [LOCK, LOG].contains(&file_name(path).as_str());
    entries(run).is_ok_and(|found| found.iter().all(is_lock_or_log))
}

/// Removes the folder of a run that has stored nothing and that no process is loading, together with its log.
pub fn remove_if_never_begun(run: &Path) {
    if has_stored_nothing(run) && Worker::starting(run).is_none() {
        let _ = [LOCK, LOG].map(|name| fs::remove_file(run.join(name)));
        let _ = fs::remove_dir(run);
    }
}

/// The exclusive right to write to a run folder, held until this is dropped or the process ends.
pub struct RunLock {
    /// The folder, which stays this writer's if it is renamed.
    pub folder: HeldFolder,
    lock: File,
    /// The folder is locked too, where that works, so that deleting the lock file lets no second writer in.
    folder_lock: File,
    /// The folders that were made for the run, innermost first. They are removed again if it never begins.
    pub(super) created: Vec<PathBuf>,
    /// Dropping this ends the thread that touches the lock file.
    _heartbeat: Sender<()>,
}

impl RunLock {
    /// Locks the run, marks it as starting, and clears any old stop request. Fails if another process has it.
    pub fn take(run: &Path) -> Result<Self> {
        let folder = HeldFolder::open(run)?;
        let path = folder.join(LOCK);
        let lock = File::options().create(true).truncate(false).write(true).read(true).open(&path).writing(&path)?;
        let folder_lock = File::open(&*folder).writing(run)?;
        // A reader that checks whether the run is alive holds the lock for an instant, so the lock is tried several
        // times.
        let mut attempts = (0..20).map(|attempt| {
            std::thread::sleep(Duration::from_millis(attempt.min(1) * 25));
            match folder_lock.try_lock() {
                Err(TryLockError::WouldBlock) => Err(TryLockError::WouldBlock),
                _ => lock.try_lock(),
            }
        });
        let locked = attempts.find(|attempt| !matches!(attempt, Err(TryLockError::WouldBlock)));
        let running = || Record::stored(&folder).ok().filter(|record| record.status == Status::Running)?.worker;
        let other = Worker::named_in_lock(&folder).or_else(running);
        let is_alive = |locks_work| other.as_ref().is_some_and(|other| other.has_recent_heartbeat(&folder, locks_work));
        // A start that fails removes its lock file, and a lock on that file would exclude nobody.
        if locked.is_none_or(|locked| is_alive(locked.is_ok())) || !is_same_file(&lock, &path) {
            return Err(already_training_error(run, other));
        }
        let _ = fs::remove_file(folder.join(STOP));
        let this = serde_json::to_vec(&Worker::this(None)).writing(&path)?;
        let _ = lock.set_len(0).and_then(|()| lock.write_all_at(&this, 0));
        lock.set_modified(SystemTime::now()).writing(&path)?;
        let (_heartbeat, ended) = mpsc::channel();
        let touched = lock.try_clone().writing(&path)?;
        std::thread::spawn(move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ = touched.set_modified(SystemTime::now());
            }
        });
        Ok(Self { folder, lock, folder_lock, created: Vec::new(), _heartbeat })
    }

    /// Marks the end of the start. From now on the run's record names its process.
    pub fn mark_started(&self) {
        let _ = self.lock.set_len(0);
    }

    /// Gives up the lock. If the run has stored nothing, this also removes what taking it has made.
    pub fn release(&self) {
        self.mark_started();
        let _ = fs::remove_file(self.folder.join(STOP));
        if has_stored_nothing(&self.folder) {
            let _ = fs::remove_file(self.folder.join(LOCK));
            let _ = self.created.iter().try_for_each(fs::remove_dir);
        }
        let _ = (self.lock.unlock(), self.folder_lock.unlock());
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        self.release();
    }
}

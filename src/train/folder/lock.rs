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
    runs::{FileLocks, LOCK, LOG, Record, Status, Worker},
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
    if let Ok(record) = Record::read(run)
        && record.status == Status::Running
    {
        return Err(already_training_error(run, record.worker));
    }
    if let Some(worker) = Worker::starting(run) {
        return Err(already_training_error(run, Some(worker)));
    }
    Ok(())
}

fn already_training_error(run: &Path, worker: Option<Worker>) -> crate::Error {
    let by = match worker {
        Some(worker) => format!(" by process {} on {}", worker.pid, worker.host),
        None => String::new(),
    };
    input_error!("{} is being trained{by}, and a run has one writer", display_path(run))
        .note("`loradeck attach` shows it, and `loradeck stop` ends it.")
}

/// Whether a run's folder holds nothing but its lock file and its log.
fn has_stored_nothing(run: &Path) -> bool {
    let Ok(found) = entries(run) else { return false };
    found.iter().all(|path| [LOCK, LOG].contains(&file_name(path).as_str()))
}

/// Removes the folder of a run that has stored nothing and that no process is loading, together with its log.
pub fn remove_if_never_begun(run: &Path) {
    if has_stored_nothing(run) && Worker::starting(run).is_none() {
        let _ = fs::remove_file(run.join(LOCK));
        let _ = fs::remove_file(run.join(LOG));
        let _ = fs::remove_dir(run);
    }
}

/// What has come of trying to lock a run.
#[derive(Clone, Copy, PartialEq)]
enum Locking {
    Locked,
    HeldByAnother,
    /// The file system has no locks.
    Unsupported,
}

/// Locks a run's folder, where that works, and its lock file. A reader that checks whether the run is alive holds the
/// lock for an instant, so this tries several times.
fn try_to_lock(folder: &File, lock: &File) -> Locking {
    const ATTEMPTS: usize = 20;
    const PAUSE: Duration = Duration::from_millis(25);

    for attempt in 0..ATTEMPTS {
        if attempt > 0 {
            std::thread::sleep(PAUSE);
        }
        // Any other error means only that folders cannot be locked here, and then the lock file decides.
        if let Err(TryLockError::WouldBlock) = folder.try_lock() {
            continue;
        }
        match lock.try_lock() {
            Ok(()) => return Locking::Locked,
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(_)) => return Locking::Unsupported,
        }
    }
    Locking::HeldByAnother
}

/// The process that the run's lock file names as loading it, or else its record as training it. It may be dead.
fn named_writer(run: &Path) -> Option<Worker> {
    if let Some(worker) = Worker::named_in_lock(run) {
        return Some(worker);
    }
    let record = Record::stored(run).ok()?;
    if record.status == Status::Running { record.worker } else { None }
}

/// Starts a thread that touches the lock file regularly, until the returned sender is dropped.
fn start_heartbeat(lock: File) -> Sender<()> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        while receiver.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
            let _ = lock.set_modified(SystemTime::now());
        }
    });
    sender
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
        let locking = try_to_lock(&folder_lock, &lock);

        let named = named_writer(&folder);
        let locks = if locking == Locking::Unsupported { FileLocks::Unavailable } else { FileLocks::Working };
        // A writer's lock may not show if it is on another host or there are no locks. Its heartbeat then counts.
        let has_other_writer = locking == Locking::HeldByAnother
            || named.as_ref().is_some_and(|worker| worker.has_recent_heartbeat(&folder, locks));
        // A start that fails removes its lock file, and a lock on that file would exclude nobody.
        if has_other_writer || !is_same_file(&lock, &path) {
            return Err(already_training_error(run, named));
        }

        let _ = fs::remove_file(folder.join(STOP));
        // While the lock file names a process, the run counts as starting.
        // The `None` leaves out the path of a socket to attach to.
        let this_process = serde_json::to_vec(&Worker::this(None)).writing(&path)?;
        if lock.set_len(0).is_ok() {
            let _ = lock.write_all_at(&this_process, 0);
        }

        lock.set_modified(SystemTime::now()).writing(&path)?;
        let heartbeat = start_heartbeat(lock.try_clone().writing(&path)?);
        Ok(Self { folder, lock, folder_lock, created: Vec::new(), _heartbeat: heartbeat })
    }

    /// Marks the end of the start. From now on the run's record names its process.
    pub fn mark_started(&self) {
        let _ = self.lock.set_len(0);
    }

    /// Gives up the lock. If the run has stored nothing, this also removes what taking it has made.
    pub fn release(&self) {
        // This empties the lock file, so that a run whose start has failed no longer counts as starting.
        self.mark_started();
        let _ = fs::remove_file(self.folder.join(STOP));
        if has_stored_nothing(&self.folder) {
            let _ = fs::remove_file(self.folder.join(LOCK));
            for folder in &self.created {
                if fs::remove_dir(folder).is_err() {
                    break;
                }
            }
        }

        let _ = self.lock.unlock();
        let _ = self.folder_lock.unlock();
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        self.release();
    }
}

//! The lock that gives a run folder a single writer, and the file by which that writer is asked to stop.
//!
//! Both are files in the run folder, so they work between hosts that share a file system.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    time::{Duration, SystemTime},
};

use crate::{
    error::{FileResult, Result, input_error},
    runs::{LOCK, Record, Status},
    text::display_path,
};

const STOP: &str = "stop";

/// How often the writer touches its lock file, which shows that it is alive to hosts that cannot see the lock.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// Asks a run's writer, on any host, to save and stop.
pub fn request_stop(run: &Path) -> Result<()> {
    fs::write(run.join(STOP), "").writing(&run.join(STOP))
}

pub fn stop_is_requested(run: &Path) -> bool {
    run.join(STOP).exists()
}

/// Refuses a run that is being trained, before any time is spent on loading it.
pub fn ensure_no_writer(run: &Path) -> Result<()> {
    Record::read(run)
        .ok()
        .filter(|record| record.status == Status::Running)
        .map_or(Ok(()), |record| Err(already_training_error(run, Some(record))))
}

fn already_training_error(run: &Path, record: Option<Record>) -> crate::Error {
    let by =
        record.and_then(|record| record.worker).map(|worker| format!(" by process {} on {}", worker.pid, worker.host));
    input_error!("{} is being trained{}, and a run has one writer", display_path(run), by.unwrap_or_default())
        .note("`loradeck attach` shows it, and `loradeck stop` ends it.")
}

/// The exclusive right to write to a run folder, held until this is dropped or the process ends.
pub struct RunLock {
    run: PathBuf,
    lock: File,
    /// Dropping this ends the thread that touches the lock file.
    _heartbeat: Sender<()>,
}

impl RunLock {
    /// Locks the run, starts the heartbeat and clears any old stop request. Fails if another process is training it.
    pub fn take(run: &Path) -> Result<Self> {
        let path = run.join(LOCK);
        let lock = File::options().create(true).append(true).read(true).open(&path).writing(&path)?;
        // A reader that checks whether the run is alive holds the lock for an instant, so the lock is tried several
        // times.
        let mut attempts = (0..20).map(|attempt| {
            std::thread::sleep(Duration::from_millis(attempt.min(1) * 25));
            lock.try_lock()
        });
        let locked = attempts.find(|attempt| !matches!(attempt, Err(TryLockError::WouldBlock)));
        let record = Record::stored(run).ok();
        if locked
            .is_none_or(|locked| record.as_ref().is_some_and(|record| record.has_recent_heartbeat(run, locked.is_ok())))
        {
            return Err(already_training_error(run, record));
        }
        let (_heartbeat, ended) = mpsc::channel();
        lock.set_modified(SystemTime::now()).writing(&path)?;
        let touched = lock.try_clone().writing(&path)?;
        std::thread::spawn(move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ = touched.set_modified(SystemTime::now());
            }
        });
        let _ = fs::remove_file(run.join(STOP));
        Ok(Self { run: run.into(), lock, _heartbeat })
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        let _ = (fs::remove_file(self.run.join(STOP)), self.lock.unlock());
    }
}

//! Tells which process trains a run, and whether it is alive.
//!
//! A process that is killed cannot update its files, so what they say is not trusted alone. A process counts as alive
//! only while the run's lock file is held or, across hosts that do not share locks, was touched recently.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{LOCK, Record, Status};

/// Where hosts do not share file locks, a run counts as alive for this long after its lock file was last touched.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);

/// The process that trains a run, and the socket on which a viewer can attach to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    pub host: String,
    pub pid: u32,
    pub socket: Option<PathBuf>,
}

/// Whether a lock that a process on this host holds on a run can be seen.
#[derive(Clone, Copy, PartialEq)]
pub enum FileLocks {
    Working,
    Unavailable,
}

impl Worker {
    /// Describes the current process.
    pub fn this(socket: Option<&Path>) -> Self {
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            pid: std::process::id(),
            socket: socket.map(Into::into),
        }
    }

    /// Whether the process runs on this host.
    pub fn is_here(&self) -> bool {
        self.host == Self::this(None).host
    }

    pub fn is_same_process(&self, other: &Self) -> bool {
        self.host == other.host && self.pid == other.pid
    }

    /// The process that the lock file names as loading its model and data, whether or not it is alive.
    pub fn named_in_lock(run: &Path) -> Option<Self> {
        let bytes = fs::read(run.join(LOCK)).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    /// The process that has locked this folder and is still loading. A new run has no record until that is done.
    pub fn starting(run: &Path) -> Option<Self> {
        Self::named_in_lock(run).filter(|worker| is_alive(Some(worker), run))
    }

    /// Whether this process has touched the lock file recently, and its lock cannot be seen from here, either because
    /// it is on another host or because the file system has no locks.
    pub fn has_recent_heartbeat(&self, run: &Path, locks: FileLocks) -> bool {
        if self.is_here() && locks == FileLocks::Working {
            return false;
        }
        let Ok(touched) = fs::metadata(run.join(LOCK)).and_then(|lock| lock.modified()) else {
            return false;
        };

        // A time in the future, from another host's clock, counts as now.
        let age = touched.elapsed().unwrap_or_default();
        age < HEARTBEAT_TIMEOUT
    }
}

/// Whether any process is loading or training the run.
pub fn has_trainer(run: &Path) -> bool {
    Worker::starting(run).is_some() || Record::read(run).is_ok_and(|record| record.status == Status::Running)
}

/// Whether any process holds the run's lock, or `worker` shows by its heartbeat that it does.
pub(super) fn is_alive(worker: Option<&Worker>, run: &Path) -> bool {
    let lock = LockState::of(&run.join(LOCK));
    // The writer locks the folder too, where it can, since a user may delete the lock file.
    if lock == LockState::Held || LockState::of(run) == LockState::Held {
        return true;
    }

    let locks = if lock == LockState::Free { FileLocks::Working } else { FileLocks::Unavailable };
    worker.is_some_and(|worker| worker.has_recent_heartbeat(run, locks))
}

/// Whether a writer has locked a file or a folder.
#[derive(PartialEq)]
enum LockState {
    Held,
    Free,
    /// It cannot be opened, or its file system has no locks.
    Unknown,
}

impl LockState {
    fn of(path: &Path) -> Self {
        let Ok(file) = File::open(path) else {
            return Self::Unknown;
        };
        match file.try_lock_shared() {
            Ok(()) => Self::Free,
            Err(TryLockError::WouldBlock) => Self::Held,
            Err(TryLockError::Error(_)) => Self::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{files::write_json, runs::RECORD, testing::case};

    #[test]
    fn a_process_that_has_written_its_record_and_is_still_starting_has_its_socket() {
        let folder = tempfile::tempdir().unwrap();
        let run = folder.path();
        write_json(&run.join(LOCK), &Worker::this(None)).unwrap();
        let lock = File::open(run.join(LOCK)).unwrap();
        lock.lock().unwrap();

        let mut record = Record::stored(case("../../format-1/runs/first").as_ref()).unwrap();
        let listening = Worker::this(Some("socket".as_ref()));
        let earlier = Worker { pid: 1, ..listening.clone() };
        for (recorded, expected) in [(listening.clone(), listening), (earlier, Worker::this(None))] {
            record.worker = Some(recorded);
            write_json(&run.join(RECORD), &record).unwrap();
            assert_eq!(Record::read(run).unwrap().worker, Some(expected));
        }
    }
}

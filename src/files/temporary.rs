//! Hidden temporary folders that do not outlast their use, however their process ends.
//!
//! Each is removed when it is dropped. A process that is about to end without dropping them calls
//! [`remove_temporaries`]. What a killed process has left is removed when the next one is made in the same folder.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard},
    time::Duration,
};

use super::{paths::file_name, read::entries};
use crate::error::{FileResult, Result};

/// The name of every temporary file or folder begins with this.
pub(super) const TEMP_PREFIX: &str = ".partial-";

/// The file in each temporary folder that its process keeps locked. It holds the name of that process's host.
const OWNER_FILE: &str = ".partial-owner";

/// The age at which a folder is taken to be abandoned if no lock can tell.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// This process's temporary folders.
static LIVE: Mutex<Vec<LiveFolder>> = Mutex::new(Vec::new());

/// It is read-locked by each change that [`remove_temporaries`] must not meet halfway.
static ENDING: RwLock<()> = RwLock::new(());

struct LiveFolder {
    path: PathBuf,
    /// The locked [`OWNER_FILE`], unless it could not be made.
    owner_file: Option<File>,
}

impl LiveFolder {
    fn remove(self) {
        // NFS cannot remove a folder while a file of it is open.
        drop(self.owner_file);

        // If the process is being ended, another of its threads may add a file while the folder is emptied.
        const ATTEMPTS: usize = 10;
        for _ in 0..ATTEMPTS {
            let _ = fs::remove_dir_all(&self.path);
            if !self.path.exists() {
                return;
            }
        }
    }
}

fn live_folders() -> MutexGuard<'static, Vec<LiveFolder>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps [`remove_temporaries`] waiting until the guard is dropped. If that has begun, this never returns, so nothing
/// half removed can be published. A thread may hold only one guard at a time.
pub(super) fn hold_off_removal() -> RwLockReadGuard<'static, ()> {
    ENDING.read().unwrap_or_else(PoisonError::into_inner)
}

/// Removes all of this process's temporary folders. The caller must then end the process, since from now on any thread
/// that makes, publishes or drops one waits for ever.
pub fn remove_temporaries() {
    // The lock is never released.
    std::mem::forget(ENDING.write());
    for folder in live_folders().drain(..) {
        folder.remove();
    }
}

/// Whether this is the name of a temporary file or folder.
pub fn is_temporary(path: &Path) -> bool {
    file_name(path).starts_with(TEMP_PREFIX)
}

/// A hidden folder that is removed, with all that it holds, when this is dropped.
pub struct TempFolder {
    path: PathBuf,
}

impl TempFolder {
    /// Makes one in the system's folder for temporary files.
    pub fn new() -> Result<Self> {
        let parent = std::env::temp_dir();
        Self::inside(&parent, None).writing(&parent)
    }

    /// Makes one in `parent`, once the abandoned ones there are gone. `content` names what will be built in it.
    pub(super) fn inside(parent: &Path, content: Option<&str>) -> io::Result<Self> {
        for path in entries(parent).unwrap_or_default() {
            if is_temporary(&path) && is_abandoned(&path, content) {
                // A leftover that cannot be removed is no reason to stop this work.
                let _ = fs::remove_dir_all(&path);
            }
        }

        let _guard = hold_off_removal();
        let path = tempfile::Builder::new().prefix(TEMP_PREFIX).tempdir_in(parent)?.keep();
        // The folder is of use even on a full disk, or on a file system that has no locks.
        let owner_file = claim(&path).ok();
        live_folders().push(LiveFolder { path: path.clone(), owner_file });
        Ok(Self { path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Keeps the folder for good, under the visible name `to` if it can have that. Returns where it is.
    pub(super) fn keep_as(self, to: PathBuf) -> PathBuf {
        drop(self.take_from_live());
        let _ = fs::remove_file(self.path.join(OWNER_FILE));

        if fs::rename(&self.path, &to).is_ok() { to } else { self.path.clone() }
    }

    fn take_from_live(&self) -> Option<LiveFolder> {
        let mut folders = live_folders();
        let index = folders.iter().position(|folder| folder.path == self.path)?;
        Some(folders.swap_remove(index))
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        let _guard = hold_off_removal();
        if let Some(folder) = self.take_from_live() {
            folder.remove();
        }
    }
}

fn this_host() -> Vec<u8> {
    rustix::system::uname().nodename().to_bytes().to_vec()
}

/// Marks a new folder as in use for as long as the returned file is open.
fn claim(folder: &Path) -> io::Result<File> {
    let mut file = File::create_new(folder.join(OWNER_FILE))?;
    // The host is written only under the lock, so a free file that names a host has lost its process.
    file.lock()?;
    file.write_all(&this_host())?;
    Ok(file)
}

/// Whether a temporary folder is this user's, and was left by a process that has ended. `content` is the name of what
/// the caller is about to build.
fn is_abandoned(folder: &Path, content: Option<&str>) -> bool {
    let Ok(metadata) = folder.symlink_metadata() else { return false };
    if !metadata.is_dir() || metadata.uid() != rustix::process::geteuid().as_raw() {
        return false;
    }
    let age = metadata.modified().ok().and_then(|modified| modified.elapsed().ok());
    let is_old = age.is_some_and(|age| age > ABANDONED_AFTER);

    let owner_path = folder.join(OWNER_FILE);
    let Ok(owner_file) = File::open(&owner_path) else {
        // Nothing marks it as ours, so it must hold no more than an attempt at what is about to be built.
        let Ok(inside) = entries(folder) else { return false };
        return is_old && inside.iter().all(|path| Some(file_name(path).as_str()) == content);
    };
    if let Err(fs::TryLockError::WouldBlock) = owner_file.try_lock_shared() {
        return false;
    }

    // Some shared file systems keep each host's locks to itself.
    let is_from_this_host = fs::read(&owner_path).is_ok_and(|host| host == this_host());
    is_from_this_host || is_old
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    /// Makes a folder with one file, which was last changed so many days ago.
    fn plant(folder: PathBuf, file: &str, contents: &[u8], days: u32) {
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join(file), contents).unwrap();
        let modified = SystemTime::now() - ABANDONED_AFTER * days;
        File::open(folder).unwrap().set_modified(modified).unwrap();
    }

    #[test]
    fn only_folders_that_are_known_to_be_abandoned_are_removed() {
        let parent = tempfile::tempdir().unwrap();
        let named = |name: &str| parent.path().join(format!("{TEMP_PREFIX}{name}"));
        let in_use = TempFolder::inside(parent.path(), None).unwrap();
        plant(named("killed"), OWNER_FILE, &this_host(), 0);
        plant(named("remote"), OWNER_FILE, b"another host", 0);
        plant(named("remote-old"), OWNER_FILE, b"another host", 2);
        plant(named("unmarked"), "a.gguf", b"", 0);
        plant(named("unmarked-old"), "a.gguf", b"", 2);
        plant(named("mine"), "notes.txt", b"", 2);

        drop(TempFolder::inside(parent.path(), Some("a.gguf")).unwrap());
        assert!(in_use.path().exists());

        drop(in_use);
        assert_eq!(entries(parent.path()).unwrap(), ["mine", "remote", "unmarked"].map(named));
    }
}

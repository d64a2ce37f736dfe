//! Atomic writes: a file or folder appears complete or not at all, even if the power fails.
//!
//! Everything is written under a temporary name in the same folder, synced to disk, and then renamed into place.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use serde::Serialize;
use tempfile::{Builder, TempDir};

use super::{paths::file_name, read::entries};
use crate::error::{FileResult, Result};

/// The name of every temporary file or folder begins with this.
const TEMP_PREFIX: &str = ".partial-";

fn parent_folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn sync(path: &Path) -> std::io::Result<()> {
    File::open(path)?.sync_all()
}

/// Atomically creates or replaces a file. If `path` is a link, the file that it points to is replaced.
pub fn write_atomic(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let write = || {
        let mode = Permissions::from_mode(0o666);
        let mut file = Builder::new().prefix(TEMP_PREFIX).permissions(mode).tempfile_in(parent_folder(&target))?;
        file.as_file_mut().write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        sync(parent_folder(&target))
    };
    write().writing(path)
}

/// Atomically writes `value` as indented JSON.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomic(path, serde_json::to_string_pretty(value).writing(path)? + "\n")
}

/// A file or folder that is being built in a temporary folder beside its destination. If it is dropped without
/// [`Self::publish`], nothing is left behind.
pub struct Staged {
    temp_dir: TempDir,
    destination: PathBuf,
}

impl Staged {
    /// Prepares to build `destination`. The caller creates the file or folder at [`Self::path`].
    pub fn new(destination: &Path) -> Result<Self> {
        let temp_dir =
            Builder::new().prefix(TEMP_PREFIX).tempdir_in(parent_folder(destination)).writing(destination)?;
        Ok(Self { temp_dir, destination: destination.into() })
    }

    /// Prepares to build the folder `destination`, and creates [`Self::path`] as an empty folder.
    pub fn folder(destination: &Path) -> Result<Self> {
        let staged = Self::new(destination)?;
        fs::create_dir(staged.path()).writing(destination)?;
        Ok(staged)
    }

    /// The temporary path at which to build the file or folder.
    pub fn path(&self) -> PathBuf {
        self.temp_dir.path().join(file_name(&self.destination))
    }

    /// Syncs what was built to disk and moves it to the destination, replacing whatever is there.
    pub fn publish(self) -> Result<()> {
        let staged = self.path();
        let inside = if staged.is_dir() { entries(&staged)? } else { Vec::new() };
        let publish = || {
            for path in inside.iter().chain([&staged]) {
                sync(path)?;
            }
            if staged.is_dir() && self.destination.exists() {
                use rustix::fs::{CWD, RenameFlags, renameat_with};
                // A folder cannot be renamed over another, and some file systems cannot exchange them either.
                if renameat_with(CWD, &staged, CWD, &self.destination, RenameFlags::EXCHANGE).is_err() {
                    fs::rename(&self.destination, self.temp_dir.path().join(TEMP_PREFIX))?;
                    fs::rename(&staged, &self.destination)?;
                }
            } else {
                fs::rename(&staged, &self.destination)?;
            }
            sync(parent_folder(&self.destination))
        };
        publish().writing(&self.destination)
    }

    /// Removes a folder atomically, by moving it to a temporary name before deleting its contents.
    pub fn remove(path: &Path) -> Result<()> {
        let staged = Self::new(path)?;
        fs::rename(path, staged.path()).writing(path)
    }

    /// Deletes the temporary files that a killed process left in `folder`. Nothing else may be writing to that folder.
    pub fn remove_leftovers(folder: &Path) -> Result<()> {
        let left = entries(folder)?.into_iter().filter(|path| file_name(path).starts_with(TEMP_PREFIX));
        left.into_iter()
            .try_for_each(|path| fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).writing(&path))
    }
}

//! Writes that appear whole or not at all, even if the power fails.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use serde::Serialize;
use tempfile::{Builder, TempDir};

use crate::error::{FileResult, Result};

/// What the name of anything half-written begins with.
const PARTIAL: &str = ".partial-";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn sync(path: &Path) -> std::io::Result<()> {
    File::open(path)?.sync_all()
}

/// Replaces a file, or the file that a link points to.
pub fn write_whole(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let write = || {
        let mode = Permissions::from_mode(0o666);
        let mut file = Builder::new().prefix(PARTIAL).permissions(mode).tempfile_in(folder_of(&target))?;
        file.as_file_mut().write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        sync(folder_of(&target))
    };
    write().writing(path)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_whole(path, serde_json::to_string_pretty(value).writing(path)? + "\n")
}

/// A file or folder being made out of sight. Dropped without [`Self::publish`], it leaves nothing behind.
pub struct Staged {
    workshop: TempDir,
    destination: PathBuf,
}

impl Staged {
    pub fn new(destination: &Path) -> Result<Self> {
        let workshop = Builder::new().prefix(PARTIAL).tempdir_in(folder_of(destination)).writing(destination)?;
        Ok(Self { workshop, destination: destination.into() })
    }

    /// The same, with [`Self::path`] already an empty folder.
    pub fn folder(destination: &Path) -> Result<Self> {
        let staged = Self::new(destination)?;
        fs::create_dir(staged.path()).writing(destination)?;
        Ok(staged)
    }

    /// Where to make it.
    pub fn path(&self) -> PathBuf {
        self.workshop.path().join(super::file_name(&self.destination))
    }

    /// Puts it in place of whatever is at the destination.
    pub fn publish(self) -> Result<()> {
        let made = self.path();
        let inside = if made.is_dir() { super::entries(&made)? } else { Vec::new() };
        let publish = || {
            for path in inside.iter().chain([&made]) {
                sync(path)?;
            }
            if made.is_dir() && self.destination.exists() {
                use rustix::fs::{CWD, RenameFlags, renameat_with};
                // A folder cannot be renamed over another, and some file systems cannot exchange them either.
                if renameat_with(CWD, &made, CWD, &self.destination, RenameFlags::EXCHANGE).is_err() {
                    fs::rename(&self.destination, self.workshop.path().join(PARTIAL))?;
                    fs::rename(&made, &self.destination)?;
                }
            } else {
                fs::rename(&made, &self.destination)?;
            }
            sync(folder_of(&self.destination))
        };
        publish().writing(&self.destination)
    }

    /// Removes a folder so that no half of it is ever seen under its name.
    pub fn remove(path: &Path) -> Result<()> {
        let staged = Self::new(path)?;
        fs::rename(path, staged.path()).writing(path)
    }

    /// Removes what a killed writer left in a folder that nobody else is writing to.
    pub fn sweep(folder: &Path) -> Result<()> {
        let left = super::entries(folder)?.into_iter().filter(|path| super::file_name(path).starts_with(PARTIAL));
        left.into_iter()
            .try_for_each(|path| fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).writing(&path))
    }
}

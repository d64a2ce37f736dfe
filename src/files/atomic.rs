//! Atomic writes: a file or folder appears complete or not at all, even if the power fails.
//!
//! Everything is written under a temporary name in the same folder, synced to disk, and then renamed into place. The
//! ways to publish it differ in what they do about something that is there already.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;
use tempfile::{Builder, TempDir};

use super::{disk, paths::file_name, read::entries};
use crate::{
    error::{FileResult, Result, input_error},
    text::display_path,
};

/// The name of every temporary file or folder begins with this.
const TEMP_PREFIX: &str = ".partial-";

fn parent_folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether anything has this name, even a link that leads nowhere.
pub fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Whether this is the name of a temporary file or folder.
pub fn is_temporary(path: &Path) -> bool {
    file_name(path).starts_with(TEMP_PREFIX)
}

/// Atomically creates or replaces a file, keeping its permissions. If `path` is a link, the file that it points to is
/// replaced.
pub fn write_atomic(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let target = if path.is_symlink() { path.canonicalize().writing(path)? } else { path.into() };
    let staged = Staged::file(&target, contents.as_ref())?;
    if let Ok(old) = target.metadata() {
        // Some file systems have no permissions to set.
        let _ = fs::set_permissions(staged.path(), old.permissions());
    }
    staged.publish()
}

/// Atomically creates a file. It is an error if the name is taken.
pub fn write_new(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    Staged::file(path, contents.as_ref())?.publish_new()
}

/// Atomically writes `value` as indented JSON.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomic(path, serde_json::to_string_pretty(value).writing(path)? + "\n")
}

/// Copies a file's contents, and not its permissions. The copy is not atomic.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    copy_rest(&File::open(from).reading(from)?, to)
}

/// Copies all of an open file to `to`, even if it no longer has a name. The copy is not atomic.
pub fn copy_open(mut from: &File, to: &Path) -> Result<()> {
    io::Seek::rewind(&mut from).writing(to)?;
    copy_rest(from, to)
}

fn copy_rest(from: &File, to: &Path) -> Result<()> {
    let file = File::create(to).writing(to)?;
    io::copy(&mut io::BufReader::with_capacity(1 << 20, from), &mut disk::Writer(&file)).map(drop).writing(to)
}

/// The first of `NAME.bak`, `NAME.bak-2`, … that is free.
pub fn backup_path(path: &Path) -> PathBuf {
    let numbered = (2..).map(|number| format!("bak-{number}"));
    let mut paths = std::iter::once("bak".into()).chain(numbered).map(|ending| path.with_added_extension(ending));
    paths.find(|path| !is_taken(path)).unwrap_or_default()
}

/// Renames something that is in the way, and is not ours to remove, to its [`backup_path`].
pub fn move_aside(path: &Path) -> Result<()> {
    let backup = backup_path(path);
    disk::rename_new(path, &backup).writing(&backup)
}

/// A file or folder that is being built in a temporary folder beside its destination. If it is dropped without being
/// published, nothing is left behind.
pub struct Staged {
    temp_dir: TempDir,
    destination: PathBuf,
}

impl Staged {
    /// Prepares to build `destination`. The caller creates the file or folder at [`Self::path`]. Missing parent folders
    /// are made only when it is published.
    pub fn new(destination: &Path) -> Result<Self> {
        let parent = parent_folder(destination);
        let existing = parent.ancestors().find(|folder| is_taken(folder)).unwrap_or(Path::new("."));
        let temp_dir = Builder::new().prefix(TEMP_PREFIX).tempdir_in(existing).writing(destination)?;
        Ok(Self { temp_dir, destination: destination.into() })
    }

    /// Prepares to build the folder `destination`, and creates [`Self::path`] as an empty folder.
    pub fn folder(destination: &Path) -> Result<Self> {
        let staged = Self::new(destination)?;
        fs::create_dir(staged.path()).writing(destination)?;
        Ok(staged)
    }

    fn file(destination: &Path, contents: &[u8]) -> Result<Self> {
        let staged = Self::new(destination)?;
        File::create(staged.path()).and_then(|file| disk::Writer(&file).write_all(contents)).writing(destination)?;
        Ok(staged)
    }

    /// The temporary path at which to build the file or folder.
    pub fn path(&self) -> PathBuf {
        self.temp_dir.path().join(file_name(&self.destination))
    }

    /// Syncs what was built, lets `rename` move it from the first path to the second, and syncs that.
    fn publish_by(&self, rename: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
        fn sync_tree(path: &Path) -> io::Result<()> {
            if path.is_dir() {
                fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
            }
            disk::sync(path)
        }
        let parent = parent_folder(&self.destination);
        sync_tree(&self.path()).and_then(|()| fs::create_dir_all(parent)).writing(&self.destination)?;
        rename(&self.path(), &self.destination)?;
        disk::sync(parent).writing(&self.destination)
    }

    /// Publishes it in place of a file or an empty folder, if there is one. A folder that holds anything is an error.
    pub fn publish(self) -> Result<()> {
        self.publish_by(|from, to| disk::rename(from, to).writing(to))
    }

    /// Publishes it only if its name is free.
    pub fn publish_new(self) -> Result<()> {
        self.publish_by(|from, to| match disk::rename_new(from, to) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(input_error!("{} already exists, and is not replaced", display_path(to)))
            }
            result => result.writing(to),
        })
    }

    /// Publishes it in place of what is there, provided that `may_replace` allows that. It is asked after the old one
    /// has lost its name, so nothing can be added in between. If it refuses, the old one is put back.
    pub fn replace(mut self, may_replace: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let spare = self.temp_dir.path().join(TEMP_PREFIX);
        let mut holds_the_old_one = false;
        let result = self.publish_by(|from, to| {
            disk::exchange(from, to, &spare).writing(to)?;
            may_replace(from).inspect_err(|_| holds_the_old_one = disk::exchange(from, to, &spare).is_err())
        });
        if holds_the_old_one || is_taken(&spare) {
            self.temp_dir.disable_cleanup(true);
            let kept = display_path(self.temp_dir.path());
            return result.map_err(|error| error.note(format_args!("What was there before is now in {kept}.")));
        }
        result
    }

    /// Publishes a folder's files one by one into a folder that may exist, and leaves its other files alone. A file that
    /// is in the way is replaced if it is equal or `is_ours`, and is otherwise moved aside.
    pub fn merge(self, is_ours: impl Fn(&Path) -> bool) -> Result<()> {
        fn merge(from: &Path, to: &Path, is_ours: &dyn Fn(&Path) -> bool) -> Result<()> {
            if from.is_dir() && to.is_dir() {
                entries(from)?.iter().try_for_each(|entry| merge(entry, &to.join(file_name(entry)), is_ours))?;
                return disk::sync(to).writing(to);
            }
            let is_equal = || super::read::digest([from]).ok() == super::read::digest([to]).ok();
            if is_taken(to) && !(to.is_file() && from.is_file() && (is_ours(to) || is_equal())) {
                move_aside(to)?;
            }
            disk::rename(from, to).writing(to)
        }
        self.publish_by(|from, to| merge(from, to, &is_ours))
    }

    /// Removes a folder atomically, by moving it to a temporary name before deleting its contents.
    pub fn remove(path: &Path) -> Result<()> {
        let staged = Self::new(path)?;
        disk::rename(path, &staged.path()).writing(path)
    }

    /// Deletes the temporary files that a killed process left in `folder`. Nothing else may be writing to that folder.
    pub fn remove_leftovers(folder: &Path) -> Result<()> {
        let mut left = entries(folder)?.into_iter().filter(|path| is_temporary(path));
        left.try_for_each(|path| fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).writing(&path))
    }
}

//! Atomic writes: a file or folder appears complete or not at all, even if the power fails.
//!
//! Everything is written under a temporary name in the same folder, synced to disk, and then renamed into place. The
//! ways to publish it differ in what they do about something that is there already.

use std::{
    fs::{self, File},
    io::{self, BufReader, Seek, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::{
    disk,
    paths::file_name,
    read::{digest, entries},
    temporary::{TEMP_PREFIX, TempFolder, hold_off_removal, is_temporary},
};
use crate::{
    error::{FileResult, Result, input_error},
    text::display_path,
};

fn parent_folder(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// Whether anything has this name, even a link that leads nowhere.
pub fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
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
    let json = serde_json::to_string_pretty(value).writing(path)?;
    write_atomic(path, json + "\n")
}

/// Copies a file's contents, and not its permissions. The copy is not atomic.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let source = File::open(from).reading(from)?;
    copy_rest(&source, to)
}

/// Copies all of an open file to `to`, even if it no longer has a name. The copy is not atomic.
pub fn copy_open(mut from: &File, to: &Path) -> Result<()> {
    from.rewind().writing(to)?;
    copy_rest(from, to)
}

fn copy_rest(from: &File, to: &Path) -> Result<()> {
    let file = File::create(to).writing(to)?;
    let mut reader = BufReader::with_capacity(1 << 20, from);
    io::copy(&mut reader, &mut disk::Writer(&file)).writing(to)?;
    Ok(())
}

/// The first of `NAME.bak`, `NAME.bak-2`, … that is free.
pub fn backup_path(path: &Path) -> PathBuf {
    let mut backup = path.with_added_extension("bak");
    let mut number = 2;
    while is_taken(&backup) {
        backup = path.with_added_extension(format!("bak-{number}"));
        number += 1;
    }
    backup
}

/// Renames something that is in the way, and is not ours to remove, to its [`backup_path`], and returns that.
pub fn move_aside(path: &Path) -> Result<PathBuf> {
    let backup = backup_path(path);
    disk::rename_new(path, &backup).writing(&backup)?;
    Ok(backup)
}

/// A file or folder that is being built in a temporary folder beside its destination. If it is dropped without being
/// published, nothing is left behind.
pub struct Staged {
    temp_dir: TempFolder,
    destination: PathBuf,
}

impl Staged {
    /// Prepares to build `destination`. The caller creates the file or folder at [`Self::path`]. Missing parent folders
    /// are made only when it is published.
    pub fn new(destination: &Path) -> Result<Self> {
        let parent = parent_folder(destination);
        let nearest_existing = parent.ancestors().find(|folder| is_taken(folder)).unwrap_or(Path::new("."));
        let temp_dir = TempFolder::inside(nearest_existing, Some(&file_name(destination))).writing(destination)?;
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
        let file = File::create(staged.path()).writing(destination)?;
        disk::Writer(&file).write_all(contents).writing(destination)?;
        Ok(staged)
    }

    /// The temporary path at which to build the file or folder.
    pub fn path(&self) -> PathBuf {
        self.temp_dir.path().join(file_name(&self.destination))
    }

    /// Syncs what was built, lets `rename` move it from the first path to the second, and syncs that.
    fn publish_by(&self, rename: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
        let parent = parent_folder(&self.destination);
        sync_tree(&self.path()).writing(&self.destination)?;

        // A process that is ending removes its temporary folders. It must wait, or half of one could be published.
        let _guard = hold_off_removal();
        fs::create_dir_all(parent).writing(&self.destination)?;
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
    pub fn replace(self, may_replace: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        // The old one waits here during an exchange that the file system cannot make in one step.
        let spare = self.temp_dir.path().join(TEMP_PREFIX);
        let mut failed_to_put_back = false;
        let result = self.publish_by(|from, to| {
            disk::exchange(from, to, &spare).writing(to)?;
            // After the exchange, the old one is at `from`.
            let verdict = may_replace(from);
            if verdict.is_err() {
                let put_back = disk::exchange(from, to, &spare);
                failed_to_put_back = put_back.is_err();
            }
            verdict
        });

        // After a failed exchange, the old one may be in the temporary folder, which must then not be deleted.
        if failed_to_put_back || is_taken(&spare) {
            let kept = display_path(&self.temp_dir.keep_as(backup_path(&self.destination)));
            return result.map_err(|error| error.note(format_args!("What was there before is now in {kept}.")));
        }
        result
    }

    /// Publishes a folder's files one by one into a folder that may exist, and leaves its other files alone. A file that
    /// is in the way is replaced if it is equal or `is_ours`, and is otherwise moved aside.
    pub fn merge(self, is_ours: impl Fn(&Path) -> bool) -> Result<()> {
        self.publish_by(|from, to| merge_tree(from, to, &is_ours))
    }

    /// Removes a folder atomically, by moving it to a temporary name before deleting its contents.
    pub fn remove(path: &Path) -> Result<()> {
        // The contents are deleted with the temporary folder, when this is dropped.
        let staged = Self::new(path)?;
        disk::rename(path, &staged.path()).writing(path)
    }

    /// Deletes the temporary files that a killed process left in `folder`. Nothing else may be writing to that folder.
    pub fn remove_leftovers(folder: &Path) -> Result<()> {
        for path in entries(folder)? {
            if !is_temporary(&path) {
                continue;
            }
            if fs::remove_dir_all(&path).is_err() {
                fs::remove_file(&path).writing(&path)?;
            }
        }
        Ok(())
    }
}

/// Syncs a file, or a folder and everything in it.
fn sync_tree(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            sync_tree(&entry?.path())?;
        }
    }
    disk::sync(path)
}

/// Moves a file or a folder to `to`, by the rules of [`Staged::merge`].
fn merge_tree(from: &Path, to: &Path, is_ours: &dyn Fn(&Path) -> bool) -> Result<()> {
    if from.is_dir() && to.is_dir() {
        for entry in entries(from)? {
            merge_tree(&entry, &to.join(file_name(&entry)), is_ours)?;
        }
        return disk::sync(to).writing(to);
    }

    if is_taken(to) {
        let both_are_files = to.is_file() && from.is_file();
        let may_replace = both_are_files && (is_ours(to) || have_equal_contents(from, to));
        if !may_replace {
            move_aside(to)?;
        }
    }
    disk::rename(from, to).writing(to)
}

fn have_equal_contents(a: &Path, b: &Path) -> bool {
    digest([a]).ok() == digest([b]).ok()
}

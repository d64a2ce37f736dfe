//! A folder that is held open, so that writes reach it and no other, whatever happens to its name.

use std::{
    fs::{self, File},
    ops::Deref,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    error::{FileResult, Result},
    text::OPEN_FILES,
};

/// An open folder. It dereferences to a path that leads to this folder even after it has been renamed, and that means
/// nothing to another process. On a system without `/proc`, that path is just the name that it was opened by.
#[derive(Clone)]
pub struct HeldFolder {
    handle: Arc<File>,
    path: PathBuf,
    opened_as: PathBuf,
}

/// Whether `path` is a name of this open file or folder.
pub fn is_same_file(file: &File, path: &Path) -> bool {
    let Ok(opened) = file.metadata() else { return false };
    let Ok(named) = path.metadata() else { return false };
    opened.dev() == named.dev() && opened.ino() == named.ino()
}

impl HeldFolder {
    pub fn open(folder: &Path) -> Result<Self> {
        let handle = File::open(folder).reading(folder)?;
        let by_handle = Path::new(OPEN_FILES).join(handle.as_raw_fd().to_string());
        let path = if is_same_file(&handle, &by_handle) { by_handle } else { folder.into() };
        Ok(Self { handle: handle.into(), path, opened_as: folder.into() })
    }

    /// The name that the folder has now, for people and for other processes.
    pub fn location(&self) -> PathBuf {
        let has_moved = !is_same_file(&self.handle, &self.opened_as) && !self.is_deleted();
        if has_moved && let Ok(new_name) = fs::read_link(&self.path) {
            return new_name;
        }
        self.opened_as.clone()
    }

    /// Whether the folder has been deleted, as also happens when it is moved to another file system.
    pub fn is_deleted(&self) -> bool {
        match self.handle.metadata() {
            Ok(metadata) => metadata.nlink() == 0 && !is_same_file(&self.handle, &self.opened_as),
            Err(error) => error.kind() == std::io::ErrorKind::StaleNetworkFileHandle,
        }
    }
}

impl Deref for HeldFolder {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

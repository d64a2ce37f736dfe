//! Finds an experiment's train file, and the folder that its relative paths start from.

use std::path::{Path, PathBuf};

use crate::files::file_name;

/// The train file of `folder`, if it has one: `train.yaml`, or else `configs/train.yaml`.
pub fn find_here(folder: &Path) -> Option<PathBuf> {
    ["train.yaml", "configs/train.yaml"].iter().map(|name| folder.join(name)).find(|path| path.exists())
}

/// The folder that the paths in a train file start from: the file's own folder, or its parent if that is `configs`.
pub fn root_of(file: &Path) -> &Path {
    let folder = file.parent().unwrap_or(Path::new("/"));
    if file_name(folder) == "configs" {
        return folder.parent().unwrap_or(folder);
    }
    folder
}

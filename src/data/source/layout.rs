//! Finds the train, validation and test files in a folder, as people and the Hugging Face hub lay them out.
//!
//! An ambiguous or incomplete set of files is an error, and files that look like data but are in no split are reported,
//! so that rows are never left out silently.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::shards::{Shards, Split, is_data_file, is_ignored, list_names};
use crate::{
    data::read::{arrow_error, data_extension},
    error::{Result, bail},
    files::{entries, file_name, relative},
    text::display_path,
};

/// The files of each split in a folder.
pub struct Layout {
    pub(super) train: Shards,
    pub val: Option<Shards>,
    pub test: Option<Shards>,
    /// The relative paths of files that are in no split but look like data, by their extension, name or folder.
    pub(super) unread_files: Vec<String>,
}

impl Layout {
    /// Finds the splits in a folder. If it has no train file, looks in its `data` folder, as a dataset from the hub
    /// has.
    pub fn of(folder: &Path) -> Result<Self> {
        let found = readable_entries(folder)?;
        let mut layout = if let Some(train) = Shards::find(&found, Split::Train)? {
            let val = Shards::find(&found, Split::Val)?;
            let test = Shards::find(&found, Split::Test)?;
            Self { train, val, test, unread_files: Vec::new() }
        } else if folder.join("data").is_dir() {
            Self::of(&folder.join("data"))?
        } else {
            let names = list_names(&found);
            bail!("{} has no train file, such as train.jsonl or train.csv; it has {names}", display_path(folder));
        };

        let unread_files = layout.unread_among(folder, found)?;
        layout.unread_files.extend(unread_files);
        Ok(layout)
    }

    /// The relative paths of what looks like data and is in no split, among the entries that were `found` in `folder`
    /// and those of the splits' own folders.
    fn unread_among(&self, folder: &Path, mut found: Vec<PathBuf>) -> Result<Vec<String>> {
        found.retain(|path| self.looks_like_data(path));

        let mut read = BTreeSet::new();
        for shards in self.splits() {
            // A split's `name` is the path of its file or folder. One under `data` is left to the call for that folder.
            let is_subfolder = shards.name.is_dir() && shards.name.parent() == Some(folder);
            if is_subfolder {
                // Anything in a split's folder may be rows, so it need not look like data.
                found.extend(entries(&shards.name)?);
            }
            read.insert(&shards.name);
            read.extend(&shards.files);
        }

        found.retain(|path| !is_ignored(path) && !read.contains(path));
        Ok(found.iter().map(|path| relative(folder, path).display().to_string()).collect())
    }

    /// Whether a path is named like a split, or is a file in the format of the train split.
    fn looks_like_data(&self, path: &Path) -> bool {
        let name = file_name(path).to_lowercase();
        let stem = name.split('.').next().unwrap_or_default();
        // No split is read from `eval`, but a file of that name is probably meant as one.
        if stem == "eval" || Split::from_stem(stem).is_some() {
            return true;
        }
        is_data_file(path) && data_extension(path) == data_extension(self.first_file())
    }

    /// The folders in which adding or removing a file could change the layout of `folder`.
    pub(super) fn folders(folder: &Path) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        for place in [folder.to_owned(), folder.join("data")] {
            if !place.is_dir() {
                continue;
            }
            for inner in entries(&place).unwrap_or_default() {
                if inner.is_dir() && Split::from_path(&inner).is_some() {
                    folders.push(inner);
                }
            }
            folders.push(place);
        }
        folders
    }

    /// The splits that it has, in order.
    fn splits(&self) -> impl Iterator<Item = &Shards> {
        [Some(&self.train), self.val.as_ref(), self.test.as_ref()].into_iter().flatten()
    }

    /// The files of all the splits.
    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.splits().flat_map(|shards| &shards.files)
    }

    /// The first file of the train split.
    pub fn first_file(&self) -> &Path {
        &self.train.files[0]
    }
}

/// A folder's entries, without the folders that `save_to_disk` wrote. It is an error if those are its only splits.
fn readable_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = entries(folder)?;
    if !is_saved_dataset(folder) && !is_saved_dataset(&folder.join("train")) {
        return Ok(found);
    }

    let has_split_files = found.iter().any(|path| is_data_file(path) && Split::from_path(path).is_some());
    if !has_split_files {
        return Err(arrow_error(folder));
    }
    // The user has saved the splits again beside the old folders.
    found.retain(|path| !is_saved_dataset(path));
    Ok(found)
}

/// Whether the `datasets` library wrote this folder with `save_to_disk`.
fn is_saved_dataset(folder: &Path) -> bool {
    folder.join("state.json").exists() && folder.join("dataset_info.json").exists()
}

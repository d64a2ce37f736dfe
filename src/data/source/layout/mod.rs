//! Finds the train, validation and test files in a folder, as people and the Hugging Face hub lay them out.
//!
//! A folder with no train file may hold documents instead. An ambiguous or incomplete set of files is an error, and
//! files that look like data but are in no split are reported, so that rows are never left out silently.

mod documents;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use self::documents::{Documents, has_shards};
use super::shards::{Shards, Split, is_data_file, is_ignored, list_names};
use crate::{
    data::read::{arrow_error, data_extension},
    error::{Error, Result, input_error},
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
    /// The folders that are splits of documents.
    pub(super) document_folders: Vec<PathBuf>,
}

impl Layout {
    /// Finds the splits in a folder. If it has none, all its documents are the train split.
    pub fn of(folder: &Path) -> Result<Self> {
        if let Some(layout) = Self::of_splits(folder)? {
            return Ok(layout);
        }

        // Beside a file such as `val.txt`, the other texts are rows whose file has the wrong name.
        let has_split_file = entries(folder)?.iter().any(|path| is_data_file(path) && Split::from_path(path).is_some());
        if has_split_file {
            return Err(no_train_file_error(folder));
        }
        let Some(documents) = Documents::if_main_content(folder)? else { return Err(no_train_file_error(folder)) };
        if let Some(layout) = Self::of_one_document_each(&documents.files) {
            return Ok(layout);
        }

        let mut layout = Self::new(documents.shards()?);
        layout.unread_files = relative_names(folder, &documents.unread);
        layout.document_folders.push(folder.into());
        Ok(layout)
    }

    fn new(train: Shards) -> Self {
        Self { train, val: None, test: None, unread_files: Vec::new(), document_folders: Vec::new() }
    }

    /// The files and folders that are named for splits. With no train split among them, they are looked for in the
    /// `data` folder, as a dataset from the hub has.
    fn of_splits(folder: &Path) -> Result<Option<Self>> {
        let found = readable_entries(folder)?;
        if let Some(layout) = Self::of_document_splits(folder, &found)? {
            return Ok(Some(layout));
        }

        let mut layout = if let Some(train) = Shards::find(&found, Split::Train)? {
            let val = Shards::find(&found, Split::Val)?;
            let test = Shards::find(&found, Split::Test)?;
            Self { val, test, ..Self::new(train) }
        } else if folder.join("data").is_dir()
            && let Some(inner) = Self::of_splits(&folder.join("data"))?
        {
            inner
        } else {
            return Ok(None);
        };

        let unread_files = layout.unread_among(folder, found)?;
        layout.unread_files.extend(unread_files);
        Ok(Some(layout))
    }

    /// The splits, if the train split is a folder of documents. The text files of the others are then documents too.
    fn of_document_splits(folder: &Path, found: &[PathBuf]) -> Result<Option<Self>> {
        let Some(train_folder) = folder_of_split(found, Split::Train) else { return Ok(None) };
        // A folder with shards has files of rows, whereas each document is one row.
        if has_shards(train_folder)? {
            return Ok(None);
        }
        let Some(train) = Documents::if_main_content(train_folder)? else { return Ok(None) };

        let mut layout = Self::new(train.shards()?);
        layout.document_folders.push(train.folder);

        for (split, shards) in [(Split::Val, &mut layout.val), (Split::Test, &mut layout.test)] {
            if let Some(split_folder) = folder_of_split(found, split)
                && let Some(documents) = Documents::if_main_content(split_folder)?
            {
                *shards = Some(documents.shards()?);
                layout.document_folders.push(documents.folder);
            } else {
                *shards = Shards::find(found, split)?;
            }
        }

        let Documents { mut files, unread, .. } = Documents::under(folder)?;
        files.extend(unread);
        let read: BTreeSet<_> = layout.files().collect();
        files.retain(|file| !read.contains(file));
        layout.unread_files = relative_names(folder, &files);
        Ok(Some(layout))
    }

    /// The splits, if all the documents are named for them, as `train.md` and `val.md` are.
    fn of_one_document_each(documents: &[PathBuf]) -> Option<Self> {
        let mut splits = [None, None, None];
        for document in documents {
            let split = Split::from_stem(&document.file_stem()?.to_str()?.to_lowercase())?;
            let earlier_of_split = splits[split as usize].replace(Shards::one(document));
            if earlier_of_split.is_some() {
                return None;
            }
        }

        let [train, val, test] = splits;
        Some(Self { val, test, ..Self::new(train?) })
    }

    /// Whether the whole folder is documents, with no splits.
    pub(super) fn is_all_documents(&self, folder: &Path) -> bool {
        // The `name` of a train split is otherwise the path of a file or a folder inside `folder`.
        self.train.name == folder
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
        Ok(relative_names(folder, &found))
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

fn relative_names(folder: &Path, paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| relative(folder, path).display().to_string()).collect()
}

/// A split's folder, if that is all that is named for the split among the entries that were `found`.
fn folder_of_split(found: &[PathBuf], split: Split) -> Option<&Path> {
    let mut named = found.iter().filter(|path| Split::from_path(path) == Some(split));
    let first = named.next()?;
    (first.is_dir() && named.next().is_none()).then_some(first)
}

fn no_train_file_error(folder: &Path) -> Error {
    if folder.join("data").is_dir() {
        return no_train_file_error(&folder.join("data"));
    }

    let names = list_names(&entries(folder).unwrap_or_default());
    input_error!("{} has no train file, such as train.jsonl or train.csv; it has {names}", display_path(folder)).note(
        "Name the file to read. A folder of .md or .txt documents is read too, if it has no data files beside them.",
    )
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

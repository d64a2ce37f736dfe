//! Finds the train, validation and test files in a folder, as people and the Hugging Face hub lay them out.
//!
//! An ambiguous or incomplete set of files is an error, and files that look like data but are in no split are reported,
//! so that rows are never left out silently.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::read::{arrow_error, data_extension, uncompressed_name};
use crate::{
    error::{Result, bail},
    files::{entries, file_name, relative},
    text::{display_path, list},
};

/// One of a dataset's three parts. As a `usize`, it is its index in [`Self::ALL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Val,
    Test,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    /// The names that its file or folder may have, without an extension. The first is the split's own name.
    fn stems(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train"],
            Self::Val => &["val", "valid", "validation", "dev"],
            Self::Test => &["test"],
        }
    }

    pub fn name(self) -> &'static str {
        self.stems()[0]
    }

    /// The split that a file or a folder is named for.
    fn from_path(path: &Path) -> Option<Self> {
        let stem = if is_data_file(path) { ShardName::parse(path).stem } else { file_name(path).to_lowercase() };
        Self::ALL
            .into_iter()
            .find(|split| split.stems().contains(&stem.as_str()) && (is_data_file(path) || path.is_dir()))
    }
}

/// The files of one split: a single file, or numbered shards in order.
#[derive(Clone)]
pub struct Shards {
    /// What messages call it: its file or folder, or a pattern such as `train-*.parquet`.
    pub name: PathBuf,
    pub files: Vec<PathBuf>,
}

impl Shards {
    pub fn one(file: &Path) -> Self {
        Self { name: file.into(), files: vec![file.into()] }
    }

    /// Finds a split among a folder's entries: `train.csv`, shards such as `train-00000-of-00002.parquet`, or all the
    /// files in `train/`.
    fn find(found: &[PathBuf], split: Split) -> Result<Option<Self>> {
        let named: Vec<_> = found.iter().filter(|path| Split::from_path(path) == Some(split)).cloned().collect();
        let names = |files: &[PathBuf]| list(files.iter().map(|path| file_name(path)));
        let shards = match &named[..] {
            [] => return Ok(None),
            [folder] if folder.is_dir() => {
                let files: Vec<_> = entries(folder)?.into_iter().filter(|path| is_data_file(path)).collect();
                let is_other_split = |path: &PathBuf| Split::from_path(path).is_some_and(|other| other != split);
                if !have_same_extension(&files) || files.iter().any(is_other_split) {
                    bail!(
                        "all of {} would be {} rows, and it mixes {}",
                        display_path(folder),
                        split.name(),
                        names(&files)
                    );
                }
                Self { name: folder.clone(), files }
            }
            [only] => Self::one(only),
            [first, ..] => {
                let numbers: BTreeSet<_> = named.iter().filter_map(|path| ShardName::parse(path).number).collect();
                if numbers.len() < named.len() || !have_same_extension(&named) {
                    let folder = display_path(&first.with_file_name(""));
                    bail!("{folder} has several {} files, {}; keep one", split.name(), names(&named));
                }
                let pattern =
                    format!("{}-*.{}", ShardName::parse(first).stem, data_extension(first).unwrap_or_default());
                Self { name: first.with_file_name(pattern), files: named }
            }
        };
        let Some(first) = shards.files.first() else { return Ok(None) };
        match ShardName::parse(first).count.filter(|&count| count != shards.files.len()) {
            Some(count) => {
                bail!("{} is one of {count} shards, and {} are there", display_path(first), shards.files.len())
            }
            None => Ok(Some(shards)),
        }
    }
}

fn have_same_extension(files: &[PathBuf]) -> bool {
    files.windows(2).all(|pair| data_extension(&pair[0]) == data_extension(&pair[1]))
}

/// A file name such as `train-00001-of-00004`, as its stem, its shard number and the number of shards.
struct ShardName {
    stem: String,
    number: Option<usize>,
    count: Option<usize>,
}

impl ShardName {
    fn parse(path: &Path) -> Self {
        let name = uncompressed_name(path).file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        match name.split('-').collect::<Vec<_>>()[..] {
            [stem, number, ref rest @ ..]
                if number.len() >= 4 && (number.starts_with('0') || rest.starts_with(&["of"])) =>
            {
                let count = if let ["of", count, ..] = rest { count.parse().ok() } else { None };
                Self { stem: stem.into(), number: number.parse().ok(), count }
            }
            _ => Self { stem: name, number: None, count: None },
        }
    }
}

/// Whether a path is a file that can be read as rows, and is not ignored.
fn is_data_file(path: &Path) -> bool {
    data_extension(path).is_some() && !is_ignored(path) && !path.is_dir()
}

/// Whether a file is of a kind that is often beside data and holds no rows: hidden, temporary, a README or YAML.
fn is_ignored(path: &Path) -> bool {
    let name = file_name(path).to_lowercase();
    name.starts_with(['.', '_', '~']) || name.starts_with("readme") || name.ends_with(".yaml")
}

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
        let is_saved_dataset =
            |folder: &Path| ["state.json", "dataset_info.json"].iter().all(|name| folder.join(name).exists());
        let has_own_files = || {
            entries(folder)
                .is_ok_and(|found| found.iter().any(|path| is_data_file(path) && Split::from_path(path).is_some()))
        };
        let mut found = entries(folder)?;
        if is_saved_dataset(folder) || is_saved_dataset(&folder.join("train")) {
            if !has_own_files() {
                return Err(arrow_error(folder));
            }
            // The user has saved the splits again beside the old folders.
            found.retain(|path| !is_saved_dataset(path));
        }
        let mut layout = match Split::ALL.map(|split| Shards::find(&found, split)) {
            [Ok(Some(train)), val, test] => Self { train, val: val?, test: test?, unread_files: Vec::new() },
            [Err(error), ..] => return Err(error),
            _ if folder.join("data").is_dir() => Self::of(&folder.join("data"))?,
            _ => {
                let names = list(found.iter().map(|entry| file_name(entry)));
                bail!("{} has no train file, such as train.jsonl or train.csv; it has {names}", display_path(folder));
            }
        };
        let splits: Vec<_> = [&layout.train].into_iter().chain(&layout.val).chain(&layout.test).collect();
        found.retain(|path| {
            let name = file_name(path).to_lowercase();
            let start = name.split('.').next().unwrap_or_default();
            let is_named = start == "eval" || Split::ALL.iter().any(|split| split.stems().contains(&start));
            is_named || is_data_file(path) && data_extension(path) == data_extension(layout.first_file())
        });
        for inner in splits.iter().filter(|shards| shards.name.is_dir() && shards.name.parent() == Some(folder)) {
            found.extend(entries(&inner.name)?);
        }
        let read: BTreeSet<_> = splits.iter().flat_map(|shards| shards.files.iter().chain([&shards.name])).collect();
        let unread_files = found.iter().filter(|path| !is_ignored(path) && !read.contains(path));
        let unread_files: Vec<_> = unread_files.map(|path| relative(folder, path).display().to_string()).collect();
        layout.unread_files.extend(unread_files);
        Ok(layout)
    }

    /// The folders in which adding or removing a file could change the layout of `folder`.
    pub(super) fn folders(folder: &Path) -> Vec<PathBuf> {
        let places = [folder.into(), folder.join("data")].into_iter().filter(|place: &PathBuf| place.is_dir());
        let splits = |place: &Path| {
            entries(place).into_iter().flatten().filter(|inner| inner.is_dir() && Split::from_path(inner).is_some())
        };
        places.flat_map(|place| splits(&place).chain([place])).collect()
    }

    /// The files of all the splits.
    pub(super) fn files(self) -> Vec<PathBuf> {
        [self.train].into_iter().chain(self.val).chain(self.test).flat_map(|shards| shards.files).collect()
    }

    /// The first file of the train split.
    pub fn first_file(&self) -> &Path {
        &self.train.files[0]
    }
}

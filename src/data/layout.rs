//! Which of a folder's files are its splits, as people and the Hugging Face hub lay them out.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::Reader;
use crate::{
    error::{Result, bail},
    files::{entries, file_name, relative},
    text::{display_path, list},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Val,
    Test,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    /// What its files may be called. The first is its own name.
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
    fn of(path: &Path) -> Option<Self> {
        let stem = if is_data(path) { Name::of(path).stem } else { file_name(path).to_lowercase() };
        Self::ALL.into_iter().find(|split| split.stems().contains(&stem.as_str()) && (is_data(path) || path.is_dir()))
    }
}

/// One file, or the numbered parts of one, in order.
#[derive(Clone)]
pub struct Shards {
    /// Its file or folder, or a pattern such as `train-*.parquet`.
    pub name: PathBuf,
    pub files: Vec<PathBuf>,
}

impl Shards {
    pub fn one(file: &Path) -> Self {
        Self { name: file.into(), files: vec![file.into()] }
    }

    /// From `train.csv`, `train-00000-of-00002.parquet` and its fellows, or all the files in `train/`.
    fn among(found: &[PathBuf], split: Split) -> Result<Option<Self>> {
        let named: Vec<_> = found.iter().filter(|path| Split::of(path) == Some(split)).cloned().collect();
        let names = |files: &[PathBuf]| list(files.iter().map(|path| file_name(path)));
        let shards = match &named[..] {
            [] => return Ok(None),
            [folder] if folder.is_dir() => {
                let files: Vec<_> = entries(folder)?.into_iter().filter(|path| is_data(path)).collect();
                let is_stray = |path: &PathBuf| Split::of(path).is_some_and(|other| other != split);
                if !are_alike(&files) || files.iter().any(is_stray) {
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
                let numbers: BTreeSet<_> = named.iter().filter_map(|path| Name::of(path).number).collect();
                if numbers.len() < named.len() || !are_alike(&named) {
                    let folder = display_path(&first.with_file_name(""));
                    bail!("{folder} has several {} files, {}; keep one", split.name(), names(&named));
                }
                let pattern = format!("{}-*.{}", Name::of(first).stem, Reader::ending(first).unwrap_or_default());
                Self { name: first.with_file_name(pattern), files: named }
            }
        };
        let Some(first) = shards.files.first() else { return Ok(None) };
        match Name::of(first).count.filter(|&count| count != shards.files.len()) {
            Some(count) => {
                bail!("{} is one of {count} shards, and {} are there", display_path(first), shards.files.len())
            }
            None => Ok(Some(shards)),
        }
    }
}

fn are_alike(files: &[PathBuf]) -> bool {
    files.windows(2).all(|pair| Reader::ending(&pair[0]) == Reader::ending(&pair[1]))
}

/// A name such as `train-00001-of-00004`, taken apart.
struct Name {
    stem: String,
    number: Option<usize>,
    count: Option<usize>,
}

impl Name {
    fn of(path: &Path) -> Self {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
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

fn is_data(path: &Path) -> bool {
    Reader::ending(path).is_some() && !is_aside(path) && !path.is_dir()
}

/// What lies among data and is none.
fn is_aside(path: &Path) -> bool {
    let name = file_name(path).to_lowercase();
    name.starts_with(['.', '_', '~']) || name.starts_with("readme") || name.ends_with(".yaml")
}

pub struct Layout {
    pub(super) train: Shards,
    pub(super) val: Option<Shards>,
    pub(super) test: Option<Shards>,
    /// What looks like rows, by its kind, its name or its place, and is in no split.
    pub(super) unread: Vec<String>,
}

impl Layout {
    /// Of a folder, or of the `data` folder that a dataset from the hub has inside it.
    pub fn of(folder: &Path) -> Result<Self> {
        let mut found = entries(folder)?;
        let mut layout = match Split::ALL.map(|split| Shards::among(&found, split)) {
            [Ok(Some(train)), val, test] => Self { train, val: val?, test: test?, unread: Vec::new() },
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
            is_named || is_data(path) && Reader::ending(path) == Reader::ending(layout.first_file())
        });
        for inner in splits.iter().filter(|shards| shards.name.is_dir() && shards.name.parent() == Some(folder)) {
            found.extend(entries(&inner.name)?);
        }
        let read: BTreeSet<_> = splits.iter().flat_map(|shards| shards.files.iter().chain([&shards.name])).collect();
        let unread = found.iter().filter(|path| !is_aside(path) && !read.contains(path));
        let unread: Vec<_> = unread.map(|path| relative(folder, path).display().to_string()).collect();
        layout.unread.extend(unread);
        Ok(layout)
    }

    /// Those in which a file that comes or goes could change the layout of `folder`.
    pub(super) fn folders(folder: &Path) -> Vec<PathBuf> {
        let places = [folder.into(), folder.join("data")].into_iter().filter(|place: &PathBuf| place.is_dir());
        let splits = |place: &Path| {
            entries(place).into_iter().flatten().filter(|inner| inner.is_dir() && Split::of(inner).is_some())
        };
        places.flat_map(|place| splits(&place).chain([place])).collect()
    }

    pub(super) fn files(self) -> Vec<PathBuf> {
        [self.train].into_iter().chain(self.val).chain(self.test).flat_map(|shards| shards.files).collect()
    }

    pub fn first_file(&self) -> &Path {
        &self.train.files[0]
    }
}

//! Which of a folder's files are its splits, as people and the Hugging Face hub lay them out.

use std::path::{Path, PathBuf};

use super::Reader;
use crate::{
    error::{Result, refuse},
    files::{entries, file_name},
    text::{list, near},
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
}

/// One file, or the numbered parts of one, in order.
#[derive(Clone)]
pub struct Shards(Vec<PathBuf>);

impl Shards {
    pub fn one(file: &Path) -> Self {
        Self(vec![file.into()])
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.0
    }

    /// Its file, or for several a pattern such as `train-*.parquet`.
    pub fn name(&self) -> PathBuf {
        match &self.0[..] {
            [first, _, ..] => {
                let start = file_name(first).split(char::is_numeric).next().unwrap_or_default().to_owned();
                first.with_file_name(format!("{start}*.{}", Reader::ending(first).unwrap_or_default()))
            }
            only => only.first().cloned().unwrap_or_default(),
        }
    }

    /// From `train.csv`, `train-00000-of-00002.parquet` and its fellows, or all the files in `train/`.
    fn among(found: &[PathBuf], split: Split) -> Result<Option<Self>> {
        let is_named = |path: &&PathBuf| split.stems().contains(&Name::of(path).stem.as_str());
        let named: Vec<_> =
            found.iter().filter(|path| path.is_dir() || is_data(path)).filter(is_named).cloned().collect();
        let files = match &named[..] {
            [] => return Ok(None),
            [folder] if folder.is_dir() => entries(folder)?.into_iter().filter(|path| is_data(path)).collect(),
            [first, _, ..]
                if named.iter().any(|path| !Name::of(path).is_shard || path.extension() != first.extension()) =>
            {
                let names = list(named.iter().map(|path| file_name(path)));
                refuse!("{} has several {} files, {names}; keep one", near(&first.with_file_name("")), split.name())
            }
            _ => named,
        };
        if let Some((first, count)) = files.first().and_then(|first| Some((first, Name::of(first).count?)))
            && count != files.len()
        {
            refuse!("{} is one of {count} shards, and {} are there", near(first), files.len());
        }
        Ok((!files.is_empty()).then_some(Self(files)))
    }
}

/// A name such as `train-00001-of-00004`, taken apart.
struct Name {
    stem: String,
    is_shard: bool,
    count: Option<usize>,
}

impl Name {
    fn of(path: &Path) -> Self {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        match name.split('-').collect::<Vec<_>>()[..] {
            [stem, number, ref rest @ ..] if number.len() >= 4 && number.starts_with('0') => {
                let count = if let ["of", count, ..] = rest { count.parse().ok() } else { None };
                Self { stem: stem.into(), is_shard: true, count }
            }
            _ => Self { stem: name, is_shard: false, count: None },
        }
    }
}

fn is_data(path: &Path) -> bool {
    Reader::ending(path).is_some() && !file_name(path).starts_with('.') && !path.is_dir()
}

pub struct Layout {
    pub(super) train: Shards,
    pub(super) val: Option<Shards>,
    pub(super) test: Option<Shards>,
    /// Files beside the train file, and of its kind, that are in no split.
    pub(super) unread: Vec<String>,
}

impl Layout {
    /// Of a folder, or of the `data` folder that a dataset from the hub has inside it.
    pub fn of(folder: &Path) -> Result<Self> {
        let found = entries(folder)?;
        let [train, val, test] = Split::ALL.map(|split| Shards::among(&found, split));
        let Some(train) = train? else {
            if folder.join("data").is_dir() {
                return Self::of(&folder.join("data"));
            }
            let names = list(found.iter().map(|entry| file_name(entry)));
            refuse!("{} has no train file, such as train.jsonl or train.csv; it has {names}", near(folder));
        };
        let (val, test) = (val?, test?);
        let is_read =
            |path: &PathBuf| [&train].into_iter().chain(&val).chain(&test).any(|shards| shards.0.contains(path));
        let is_alike = |path: &PathBuf| is_data(path) && path.extension() == train.0[0].extension();
        let unread = found.iter().filter(|path| is_alike(path) && !is_read(path)).map(|path| file_name(path)).collect();
        Ok(Self { train, val, test, unread })
    }

    pub fn first_file(&self) -> &Path {
        &self.train.0[0]
    }
}

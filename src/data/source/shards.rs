//! Names the three splits, and finds the files of one of them among a folder's entries.

use std::{
    collections::BTreeSet,
    ops::{ControlFlow, Range},
    path::{Path, PathBuf},
};

use crate::{
    data::{
        read::{Reader, data_extension, is_workbook, uncompressed_name},
        row::DataRow,
    },
    error::{Result, bail},
    files::{entries, file_name},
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

    /// The split that a name stands for. The name is in lower case, and has no extension.
    pub(super) fn from_stem(stem: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|split| split.stems().contains(&stem))
    }

    /// The split that a data file or a folder is named for.
    pub(super) fn from_path(path: &Path) -> Option<Self> {
        if is_data_file(path) {
            return Self::from_stem(&ShardName::parse(path).stem);
        }
        let split = Self::from_stem(&file_name(path).to_lowercase())?;
        path.is_dir().then_some(split)
    }
}

/// The files of one split: a single file, or numbered shards in order.
#[derive(Clone)]
pub struct Shards {
    /// What messages call it: its file or folder, or a pattern such as `train-*.parquet`.
    pub name: PathBuf,
    pub files: Vec<PathBuf>,
    /// If it is made of slices such as `train[:10%]`, the indices of the rows that it takes of each file.
    pub rows: Option<Vec<Range<usize>>>,
}

/// The rows that a split takes of one of its files.
pub struct FilePart<'a> {
    pub path: &'a Path,
    rows: Range<usize>,
}

impl FilePart<'_> {
    /// Whether it takes the row that has this index in its file.
    pub(super) fn has_row(&self, index: usize) -> bool {
        self.rows.contains(&index)
    }

    /// Reads as [`Reader::read`] does, and passes over the file's other rows, whether they are good or bad.
    pub fn read(
        &self,
        reader: &Reader,
        on_row: &mut dyn FnMut(Result<DataRow>, f64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut seen = 0;
        reader.read(self.path, &mut |row, fraction| {
            seen += 1;
            if seen <= self.rows.start {
                return Ok(ControlFlow::Continue(()));
            }
            let flow = on_row(row, fraction)?;
            if seen < self.rows.end { Ok(flow) } else { Ok(ControlFlow::Break(())) }
        })
    }
}

impl Shards {
    pub fn one(file: &Path) -> Self {
        Self { name: file.into(), files: vec![file.into()], rows: None }
    }

    /// Its files in order, each with the rows that it takes.
    pub fn parts(&self) -> impl Iterator<Item = FilePart<'_>> {
        self.files.iter().enumerate().map(|(index, path)| {
            let rows = self.rows.as_ref().map_or(0..usize::MAX, |rows| rows[index].clone());
            FilePart { path, rows }
        })
    }

    /// Leaves out the files for which `keep` does not hold.
    pub(super) fn retain(&mut self, keep: impl Fn(&Path) -> bool) {
        let kept = self.parts().filter(|part| keep(part.path));
        let (files, rows) = kept.map(|part| (part.path.to_owned(), part.rows)).unzip();
        self.files = files;
        self.rows = Some(rows);
    }

    /// Finds a split among a folder's entries: `train.csv`, shards such as `train-00000-of-00002.parquet`, or all the
    /// files in `train/`.
    pub(super) fn find(found: &[PathBuf], split: Split) -> Result<Option<Self>> {
        let mut named: Vec<_> = found.iter().filter(|path| Split::from_path(path) == Some(split)).cloned().collect();
        prefer_exports(&mut named);
        let shards = match &named[..] {
            [] => return Ok(None),
            [folder] if folder.is_dir() => Self::in_folder(folder, split)?,
            [only] => Self::one(only),
            _ => Self::numbered(named, split)?,
        };

        let Some(first) = shards.files.first() else { return Ok(None) };
        if let Some(count) = ShardName::parse(first).count
            && count != shards.files.len()
        {
            bail!("{} is one of {count} shards, and {} are there", display_path(first), shards.files.len());
        }
        Ok(Some(shards))
    }

    /// All the data files in a folder that is named for the split.
    fn in_folder(folder: &Path, split: Split) -> Result<Self> {
        let mut files = entries(folder)?;
        files.retain(|path| is_data_file(path));
        prefer_exports(&mut files);

        let has_other_split = files.iter().filter_map(|path| Split::from_path(path)).any(|other| other != split);
        if has_other_split || !have_same_extension(&files) {
            bail!(
                "all of {} would be {} rows, and it mixes {}",
                display_path(folder),
                split.name(),
                list_names(&files)
            );
        }
        Ok(Self { name: folder.into(), files, rows: None })
    }

    /// Several files that are named for the split. They must be of one format, and each must have a different number.
    fn numbered(files: Vec<PathBuf>, split: Split) -> Result<Self> {
        let first = &files[0];
        let numbers: BTreeSet<_> = files.iter().filter_map(|path| ShardName::parse(path).number).collect();
        if numbers.len() < files.len() || !have_same_extension(&files) {
            let folder = display_path(&first.with_file_name(""));
            bail!("{folder} has several {} files, {}; keep one", split.name(), list_names(&files));
        }

        let pattern = format!("{}-*.{}", ShardName::parse(first).stem, data_extension(first).unwrap_or_default());
        Ok(Self { name: first.with_file_name(pattern), files, rows: None })
    }
}

/// Leaves out workbooks if there is anything else, since people keep one beside the files that they have saved from it.
fn prefer_exports(paths: &mut Vec<PathBuf>) {
    if !paths.iter().all(|path| is_workbook(path)) {
        paths.retain(|path| !is_workbook(path));
    }
}

/// The last parts of some paths, for a message.
pub(super) fn list_names(paths: &[PathBuf]) -> String {
    list(paths.iter().map(|path| file_name(path)))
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
        let uncompressed = uncompressed_name(path);
        let name = uncompressed.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        let parts: Vec<_> = name.split('-').collect();

        // A shard's number is padded to four digits or more. A leading 0, or an `of` after it, tells it from a year.
        if let [stem, number, ref rest @ ..] = parts[..]
            && number.len() >= 4
            && (number.starts_with('0') || rest.starts_with(&["of"]))
        {
            let count = match rest {
                ["of", count, ..] => count.parse().ok(),
                _ => None,
            };
            return Self { stem: stem.into(), number: number.parse().ok(), count };
        }
        Self { stem: name, number: None, count: None }
    }
}

/// Whether a path is a file that can be read as rows, and is not ignored.
pub(super) fn is_data_file(path: &Path) -> bool {
    data_extension(path).is_some() && !is_ignored(path) && !path.is_dir()
}

/// Whether a file is of a kind that is often beside data and holds no rows: hidden, temporary, a README or YAML.
pub(super) fn is_ignored(path: &Path) -> bool {
    let name = file_name(path).to_lowercase();
    name.starts_with(['.', '_', '~']) || name.starts_with("readme") || name.ends_with(".yaml")
}

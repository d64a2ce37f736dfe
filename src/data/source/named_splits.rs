//! Turns the slices that a source asks for into files, and the rows of each that are taken.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;

use super::{implied_columns::implied_columns, shards::Shards, slices::Slice};
use crate::{
    data::read::{CountedRows, Reader},
    error::{Result, bail},
    report::Reporter,
    text::{display_path, list, quote},
};

/// The name that stands for all the splits, one after another.
const ALL_SPLITS: &str = "all";

/// A source's splits by their names. No file has been downloaded or read yet.
pub struct NamedSplits<'a> {
    /// The source's path or its id on the hub, for messages.
    pub source: &'a Path,
    pub files: IndexMap<String, Vec<PathBuf>>,
    /// Gives the place on this machine of one of those files, and downloads it if necessary.
    pub fetch: &'a dyn Fn(&Path) -> Result<PathBuf>,
    pub reader: &'a Reader,
    pub reporter: &'a dyn Reporter,
}

/// Some rows of a file on this machine.
struct TakenRows {
    file: PathBuf,
    rows: Range<usize>,
}

/// Whether any of the slices takes rows of the split with this name.
pub fn takes_from(slices: &[Slice], split: &str) -> bool {
    slices.iter().any(|slice| slice.split == split || slice.split == ALL_SPLITS)
}

impl NamedSplits<'_> {
    /// The rows of `slices` in order. `text` is how the user wrote them.
    pub fn select(&self, slices: &[Slice], text: &str) -> Result<Shards> {
        // Every name is checked before anything is downloaded.
        let files_of_slices = slices.iter().map(|slice| self.files_of(&slice.split)).collect::<Result<Vec<_>>>()?;

        let mut taken = Vec::new();
        for (slice, files) in slices.iter().zip(files_of_slices) {
            if slice.is_whole() {
                for file in files {
                    taken.push(TakenRows { file: (self.fetch)(file)?, rows: 0..usize::MAX });
                }
            } else {
                taken.extend(self.rows_of_slice(slice, &files)?);
            }
        }
        if taken.is_empty() {
            bail!("{} takes no row of {}", quote(text), display_path(self.source));
        }

        let (files, rows) = taken.into_iter().map(|taken| (taken.file, taken.rows)).unzip();
        Ok(Shards { name: self.name_of(text), files, rows: Some(rows) })
    }

    /// Selects as [`Self::select`] does, for a source of which only the first `rows` are read. Of a whole split, no file
    /// after those is fetched.
    pub fn select_first(&self, rows: usize, slices: &[Slice], text: &str) -> Result<Shards> {
        let [slice] = slices else { return self.select(slices, text) };
        if !slice.is_whole() {
            return self.select(slices, text);
        }

        let mut files = Vec::new();
        let mut found = 0;
        for file in self.files_of(&slice.split)? {
            let file = (self.fetch)(file)?;
            let missing = rows - found;
            found += self.count_rows(&file, missing)?.read_among_first(missing);
            files.push(file);
            if found == rows {
                break;
            }
        }
        Ok(Shards { name: self.name_of(text), files, rows: None })
    }

    /// Counts a file's rows, and may stop once it has found `enough`. As in the datasets library, a slice's indices
    /// count the blank lines of a text file too. A reader gives no row for those, which `read_among_first` allows for.
    fn count_rows(&self, file: &Path, enough: usize) -> Result<CountedRows> {
        let mut reader = self.reader.clone();
        // A header such as `sentence,label` is found only by the columns that it implies.
        if reader.columns.is_none() {
            reader.columns = implied_columns(file, &reader).unwrap_or_default();
        }
        reader.count_rows(file, enough, self.reporter)
    }

    fn name_of(&self, text: &str) -> PathBuf {
        format!("{}:{text}", self.source.display()).into()
    }

    fn files_of(&self, split: &str) -> Result<Vec<&PathBuf>> {
        if split == ALL_SPLITS {
            return Ok(self.files.values().flatten().collect());
        }
        match self.files.get(split) {
            Some(files) if !files.is_empty() => Ok(files.iter().collect()),
            _ => bail!(
                "{} has no files for the split {}; its splits are {}",
                display_path(self.source),
                quote(split),
                list(self.files.keys())
            ),
        }
    }

    /// Counts the rows of a split's files, and gives those in the slice. Files after a fixed last row are not fetched.
    fn rows_of_slice(&self, slice: &Slice, files: &[&PathBuf]) -> Result<Vec<TakenRows>> {
        let needed = slice.rows_needed().unwrap_or(usize::MAX);
        let mut counted: Vec<(PathBuf, CountedRows)> = Vec::new();
        let mut total = 0;
        for file in files {
            if total >= needed {
                break;
            }
            let file = (self.fetch)(file)?;
            let count = self.count_rows(&file, needed - total)?;
            total += count.total();
            counted.push((file, count));
        }

        let wanted = slice.rows(total)?;
        let mut taken = Vec::new();
        let mut rows_before = 0;
        for (file, count) in counted {
            // The slice's bounds count from the split's first row, and a file's range counts the rows that it gives.
            let start = count.read_among_first(wanted.start.saturating_sub(rows_before));
            let end = count.read_among_first(wanted.end.saturating_sub(rows_before));
            if start < end {
                taken.push(TakenRows { file, rows: start..end });
            }
            rows_before += count.total();
        }
        Ok(taken)
    }
}

//! Decides which rows are an experiment's train, validation and test splits, and loads them.
//!
//! `data_dir` is either a folder with files for each split, or one file of which a share is held out for
//! validation. A row's side then follows from a seeded hash of the row itself, so it stays when other rows are added.
//! If there is a seed file, the folder is prepared from it first.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::{
    Dataset, Encoder, Reader, Split,
    dataset::LoadOptions,
    layout::{Layout, Shards},
    prepare,
    read::ROWS_PER_PROGRESS_REPORT,
};
use crate::{
    config::Experiment,
    error::{FileResult, Result, bail, input_error},
    files::{Progress, ProgressReport, digest, file_name, hex},
    random::Key,
    text::{display_path, list},
};

/// The files of an experiment's splits, which have been found but not yet loaded.
pub struct Splits<'a> {
    experiment: &'a Experiment,
    /// Each split's files, indexed by [`Split`].
    pub(super) files: [Option<Shards>; 3],
    /// If `data_dir` is one file, whether each of its rows is held out for validation.
    pub(super) is_validation: Option<Vec<bool>>,
    /// The version of each file from before it was first read.
    versions: Vec<(PathBuf, Option<FileVersion>)>,
    /// Keeps other processes from preparing other data in the folder while this exists.
    _lock: Option<File>,
    /// What was done that the user should know of, such as preparing the files.
    pub notices: Vec<String>,
    /// Warnings from `prepare`, and about files that are not read.
    pub warnings: Vec<String>,
}

impl<'a> Splits<'a> {
    /// Finds the splits in `data_dir`. With a seed file, this writes them there if they are missing or stale.
    pub fn find(experiment: &'a Experiment, progress: Progress) -> Result<Self> {
        let data_dir = experiment.data_dir()?;
        let mut splits = Self {
            experiment,
            files: Default::default(),
            is_validation: None,
            versions: Vec::new(),
            _lock: None,
            notices: Vec::new(),
            warnings: Vec::new(),
        };
        if experiment.data.seed_path.is_some() {
            let (outcome, lock) = prepare(experiment, progress)?;
            if outcome.written {
                splits.notices.push(outcome.to_string());
            }
            splits.warnings = outcome.warnings;
            splits._lock = Some(lock);
        } else if !experiment.inject.ops.is_empty() {
            return Err(
                input_error!("inject's `ops` work on a seed file, and data.yaml has no `seed_path`").at_key("ops")
            );
        }
        if data_dir.is_dir() {
            let Layout { train, val, test, unread_files } =
                Layout::of(data_dir).map_err(|error| error.at_key("data_dir"))?;
            let folder = display_path(&train.name.with_file_name(""));
            splits.files = [Some(train), val, test];
            let files = splits.files.iter().flatten().flat_map(|shards| &shards.files);
            splits.versions = files.map(|file| (file.clone(), version_of(file))).collect();
            if !unread_files.is_empty() && experiment.data.seed_path.is_none() {
                splits.warnings.push(format!(
                    "only the train, val and test files in {folder} are read, and not {}",
                    list(unread_files)
                ));
            }
        } else {
            File::open(data_dir).reading(data_dir).map_err(|error| error.at_key("data_dir"))?;
            splits.versions = vec![(data_dir.into(), version_of(data_dir))];
            let is_validation = choose_validation_rows(data_dir, experiment, usize::MAX, progress)?;
            splits.files =
                [Some(Shards::one(data_dir)), is_validation.contains(&true).then(|| Shards::one(data_dir)), None];
            splits.is_validation = Some(is_validation);
        }
        Ok(splits)
    }

    /// The splits as they were for a run whose data had this hash, or `None` if they cannot be had any more.
    ///
    /// The first release split a single file by the rows' positions, so that split is found again only if the file
    /// still begins with exactly the rows that it had then.
    pub fn as_recorded(experiment: &'a Experiment, data_hash: &str, progress: Progress) -> Result<Option<Self>> {
        let mut splits = Self::find(experiment, progress)?;
        if !experiment.train.uses_legacy_reader() || splits.hash(experiment.train.val_rows != Some(0))? == data_hash {
            return Ok(Some(splits));
        }
        let file = experiment.data_dir()?;
        let Some(lines) =
            splits.is_validation.as_ref().map(|_| lines_with_hash(file, data_hash)).transpose()?.flatten()
        else {
            return Ok(None);
        };
        splits.is_validation = Some(choose_validation_rows(file, experiment, lines, progress)?);
        Ok(Some(splits))
    }

    /// The SHA-256 of the train files, and with `has_val` of the validation files after them. Runs store it.
    pub(super) fn hash(&self, has_val: bool) -> Result<String> {
        // A single file that gives both splits is hashed once.
        let splits = self.files.iter().take(if has_val && self.is_validation.is_none() { 2 } else { 1 });
        digest(splits.flatten().flat_map(|shards| &shards.files))
    }

    /// Fails if a file has been written to or replaced since it was found, as its rows and its hash may then disagree.
    pub(super) fn ensure_unchanged(&self) -> Result<()> {
        match self.versions.iter().find(|(file, version)| version_of(file) != *version) {
            Some((file, _)) => {
                bail!("{} changed while it was being read; try again once it is saved", display_path(file))
            }
            None => Ok(()),
        }
    }

    fn has_row(&self, split: Split, index: usize) -> bool {
        self.is_validation.as_ref().is_none_or(|is_validation| is_validation.get(index) == Some(&(split == Split::Val)))
    }

    /// The [`Row::id`](super::Row::id) of each training row, without tokenizing any. A row that the first release read
    /// in another way has two: as it was read then, and as it is read now.
    pub fn train_row_ids(&self) -> Result<Vec<u64>> {
        let reader = reader_for(self.experiment, self.experiment.data_dir()?);
        let mut ids = self.train_row_ids_by(&reader)?;
        if reader.is_legacy {
            ids.extend(self.train_row_ids_by(&Reader { is_legacy: false, ..reader }).unwrap_or_default());
        }
        Ok(ids)
    }

    fn train_row_ids_by(&self, reader: &Reader) -> Result<Vec<u64>> {
        let (mut ids, mut index) = (Vec::new(), 0);
        let limit = self.experiment.train.train_rows.unwrap_or(usize::MAX);
        for file in self.files[Split::Train as usize].iter().flat_map(|shards| &shards.files) {
            reader.read(file, &mut |row, _| {
                ids.extend(
                    row.ok().filter(|_| self.has_row(Split::Train, index) && ids.len() < limit).map(|row| row.id()),
                );
                index += 1;
                Ok(ids.len() < limit)
            })?;
        }
        Ok(ids)
    }

    /// Loads a split, or gives `None` if it has no file or the config limits it to no rows.
    pub fn load(&self, split: Split, encoder: &Encoder, progress: Progress) -> Result<Option<Dataset>> {
        let config = &self.experiment.train;
        let limit = [config.train_rows, config.val_rows, None][split as usize];
        let keep = |index| self.has_row(split, index);
        let reader = &reader_for(self.experiment, self.experiment.data_dir()?);
        let options = LoadOptions { reader, encoder, workers: config.dataloader_num_workers, limit, keep: &keep };
        let file = self.files[split as usize].as_ref().filter(|_| limit != Some(0));
        let mut data = file.map(|file| Dataset::load(file, &options, progress)).transpose()?;
        if let Some(data) = &mut data {
            data.part = self.is_validation.as_ref().map(|_| split.name());
        }
        Ok(data)
    }
}

impl Dataset {
    /// Loads the rows of any file, up to `limit`, with the experiment's settings for reading.
    pub fn of_file(
        path: &Path,
        limit: Option<usize>,
        experiment: &Experiment,
        encoder: &Encoder,
        progress: Progress,
    ) -> Result<Self> {
        let reader = &reader_for(experiment, path);
        let workers = experiment.train.dataloader_num_workers;
        Self::load(&Shards::one(path), &LoadOptions { reader, encoder, workers, limit, keep: &|_| true }, progress)
    }
}

/// A reader for `path`. It ignores `columns` for prepared files, which always have the usual column names.
fn reader_for(experiment: &Experiment, path: &Path) -> Reader {
    let config = &experiment.train;
    let is_prepared =
        experiment.data.seed_path.is_some() && config.data_dir.as_ref().is_some_and(|folder| path.starts_with(folder));
    Reader { columns: config.columns.clone().filter(|_| !is_prepared), ..Reader::new(config) }
}

/// A regular file's inode, size, and the time of its last change.
type FileVersion = (u64, u64, i64, i64);

fn version_of(file: &Path) -> Option<FileVersion> {
    let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
    Some((metadata.ino(), metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
}

/// How many of a file's first lines have this SHA-256, with or without their last line break, if any number has.
fn lines_with_hash(file: &Path, wanted: &str) -> Result<Option<usize>> {
    let (mut hash, mut line) = (Sha256::new(), Vec::new());
    let mut reader = BufReader::new(File::open(file).reading(file)?);
    for number in 1.. {
        line.clear();
        if reader.read_until(b'\n', &mut line).reading(file)? == 0 {
            break;
        }
        let text = line.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1);
        for part in [&line[..text], &line[text..]] {
            hash.update(part);
            if hex(&hash.clone().finalize()) == wanted {
                return Ok(Some(number));
            }
        }
    }
    Ok(None)
}

/// For each row in the first `lines` of a file, whether it is held out for validation. About `val_share` of them are,
/// and at least one, but never all.
fn choose_validation_rows(file: &Path, experiment: &Experiment, lines: usize, progress: Progress) -> Result<Vec<bool>> {
    let key = Key(experiment.data.random_seed).named("validation");
    // Each row draws a number from 0 to 1 by its id. A bad row has none.
    let mut draws = Vec::new();
    Reader::new(&experiment.train).read(file, &mut |row, fraction| {
        let line =
            row.as_ref().map_or_else(|error| error.location().and_then(|(_, line)| line).unwrap_or(0), |row| row.line);
        if line <= lines {
            draws.push(row.ok().map(|row| key.with(row.id()).draws().unit()));
        }
        if draws.len() % ROWS_PER_PROGRESS_REPORT == 0 {
            progress(ProgressReport::share(format!("counting the rows of {}", file_name(file)), fraction))?;
        }
        Ok(line <= lines)
    })?;
    let share = if experiment.train.val_rows == Some(0) { 0.0 } else { experiment.train.val_share };
    if experiment.train.uses_legacy_reader() {
        let count = ((draws.len() as f64 * share).ceil() as usize).min(draws.len().max(1) - 1);
        let mut is_validation: Vec<_> = (0..draws.len()).map(|index| index < count).collect();
        key.draws().shuffle(&mut is_validation);
        return Ok(is_validation);
    }
    let (lowest, highest) =
        draws.iter().flatten().fold((1f32, 0f32), |(low, high), &draw| (low.min(draw), high.max(draw)));
    let is_held_out = |draw: f32| share > 0.0 && draw < highest && (f64::from(draw) < share || draw == lowest);
    Ok(draws.into_iter().map(|draw| draw.is_some_and(is_held_out)).collect())
}

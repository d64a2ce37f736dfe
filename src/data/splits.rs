//! Decides which rows are an experiment's train, validation and test splits, and loads them.
//!
//! `data_dir` is either a folder with files for each split, or one file of which a seeded random share is held out for
//! validation. If there is a seed file, the folder is prepared from it first.

use std::{fs::File, path::Path};

use super::{
    Dataset, Encoder, Reader, Split,
    dataset::LoadOptions,
    layout::{Layout, Shards},
    prepare,
    read::ROWS_PER_PROGRESS_REPORT,
};
use crate::{
    config::Experiment,
    error::{FileResult, Result, input_error},
    files::{Progress, ProgressReport, file_name},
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
            if !unread_files.is_empty() && experiment.data.seed_path.is_none() {
                splits.warnings.push(format!(
                    "only the train, val and test files in {folder} are read, and not {}",
                    list(unread_files)
                ));
            }
        } else {
            File::open(data_dir).reading(data_dir).map_err(|error| error.at_key("data_dir"))?;
            let is_validation = choose_validation_rows(data_dir, experiment, progress)?;
            splits.files =
                [Some(Shards::one(data_dir)), is_validation.contains(&true).then(|| Shards::one(data_dir)), None];
            splits.is_validation = Some(is_validation);
        }
        Ok(splits)
    }

    /// Loads a split, or gives `None` if it has no file or the config limits it to no rows.
    pub fn load(&self, split: Split, encoder: &Encoder, progress: Progress) -> Result<Option<Dataset>> {
        let config = &self.experiment.train;
        let limit = [config.train_rows, config.val_rows, None][split as usize];
        let keep = |index: usize| {
            self.is_validation
                .as_ref()
                .is_none_or(|is_validation| is_validation.get(index) == Some(&(split == Split::Val)))
        };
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
    /// Loads every row of any file, with the experiment's settings for reading.
    pub fn of_file(path: &Path, experiment: &Experiment, encoder: &Encoder, progress: Progress) -> Result<Self> {
        let reader = &reader_for(experiment, path);
        let workers = experiment.train.dataloader_num_workers;
        Self::load(
            &Shards::one(path),
            &LoadOptions { reader, encoder, workers, limit: None, keep: &|_| true },
            progress,
        )
    }
}

/// A reader for `path`. It ignores `columns` for prepared files, which always have the usual column names.
fn reader_for(experiment: &Experiment, path: &Path) -> Reader {
    let config = &experiment.train;
    let is_prepared =
        experiment.data.seed_path.is_some() && config.data_dir.as_ref().is_some_and(|folder| path.starts_with(folder));
    Reader { columns: config.columns.clone().filter(|_| !is_prepared), ..Reader::new(config) }
}

/// For each row of a file, whether it is held out for validation. A seeded random `val_share` of them are, but never
/// all.
fn choose_validation_rows(file: &Path, experiment: &Experiment, progress: Progress) -> Result<Vec<bool>> {
    let mut rows = 0;
    Reader::new(&experiment.train).read(file, &mut |_, fraction| {
        rows += 1;
        if rows % ROWS_PER_PROGRESS_REPORT == 0 {
            progress(ProgressReport::share(format!("counting the rows of {}", file_name(file)), fraction))?;
        }
        Ok(true)
    })?;
    let share = if experiment.train.val_rows == Some(0) { 0.0 } else { experiment.train.val_share };
    let count = ((rows as f64 * share).ceil() as usize).min(rows.max(1) - 1);
    let mut is_validation: Vec<_> = (0..rows).map(|index| index < count).collect();
    Key(experiment.data.random_seed).named("validation").draws().shuffle(&mut is_validation);
    Ok(is_validation)
}

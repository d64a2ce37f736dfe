//! Finds in a run's data files the splits that the run had.

use std::{
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use sha2::{Digest, Sha256};

use super::{
    former_rows::{SourceRows, find_rows},
    trained_list::{TrainedList, TrainedRows, read_list},
};
use crate::{
    config::Experiment,
    data::{HashedSplits, Reading, Splits, is_markdown, is_workbook, own_files},
    error::{Error, FileResult, Result, input_error},
    files::hex,
    random::Key,
    report::Reporter,
    runs::{Record, rows::START_AGAIN, stored_config::is_unchanged_since},
};

/// How the files of the splits compare with those that the run read.
#[derive(Clone, Copy, PartialEq)]
pub enum DataFiles {
    Same,
    /// A data set on the hub is at the same commit, and other files of it are chosen today.
    ChosenOtherwise,
    Changed,
}

/// A run's splits as they are found today, with the rows that it has trained on.
pub struct RunSplits<'a> {
    pub splits: Splits<'a>,
    pub files: DataFiles,
    pub trained: TrainedRows,
}

impl<'a> RunSplits<'a> {
    pub fn find(run: &Path, record: &Record, experiment: &'a Experiment, reporter: &dyn Reporter) -> Result<Self> {
        let mut splits = Splits::find_for(Reading::Literal, experiment, reporter)?;
        // Format 1 read neither workbooks nor documents.
        splits.keep_only_files(|file| !is_workbook(file) && !is_markdown(file), reporter)?;

        let files = compare_files(&splits, record)?;
        if record.format_1.as_ref().is_some_and(|format_1| format_1.splits_by_position) {
            split_by_position(&mut splits, record, files)?;
        }

        let ids = splits.train_row_ids()?;
        // `in_doubt` counts the trained rows that may have been held out instead.
        let mut trained = TrainedRows { ids, in_doubt: 0 };
        // If today's split gives other training rows than the run has listed, its list decides.
        if let Some(listed) = read_list(run)
            && listed != trained.ids
        {
            let list = TrainedList {
                ids: &listed,
                has_same_data: files != DataFiles::Changed,
                is_cut_short: experiment.train.train_rows == Some(listed.len()),
            };
            trained = list.apply(splits.training_files())?;
        }
        Ok(Self { splits, files, trained })
    }
}

fn compare_files(splits: &Splits, record: &Record) -> Result<DataFiles> {
    let mut experiment = splits.experiment.clone();
    let hashed = if experiment.train.val_rows == Some(0) { HashedSplits::Train } else { HashedSplits::TrainAndVal };
    if splits.hash(hashed)? == record.data_hash {
        return Ok(DataFiles::Same);
    }
    // Only a data set on the hub has a revision, and only there can other files have been chosen.
    if record.data_revisions.is_empty() {
        return Ok(DataFiles::Changed);
    }

    // One hash covers all the sources, so only the time when a local file was modified can show that it is not the
    // cause. The evaluation sets are not in that hash.
    experiment.train.eval_sets.clear();
    let is_untouched = |path: &Path| path.is_dir() || is_unchanged_since(path, record.started);
    if own_files(&experiment).iter().all(|path| is_untouched(path)) {
        Ok(DataFiles::ChosenOtherwise)
    } else {
        Ok(DataFiles::Changed)
    }
}

/// Holds out the rows that the first release drew by their positions. Those are found again only if the file still
/// begins with exactly the rows that it had then.
fn split_by_position(splits: &mut Splits, record: &Record, files: DataFiles) -> Result<()> {
    let experiment = splits.experiment;

    // If the data has changed, lines may only have been appended. The split is then drawn among the original ones.
    let mut last_line = usize::MAX;
    if files == DataFiles::Changed {
        let Some(file) = experiment.data_dir()?.path().filter(|path| path.is_file()) else {
            return Err(changed_data_error(experiment));
        };
        last_line = lines_with_hash(file, &record.data_hash)?.ok_or_else(|| changed_data_error(experiment))?;
    }
    // An exact number of rows was never drawn by position.
    if splits.exact_val_size().is_some() {
        return Ok(());
    }

    for source in splits.training_files() {
        // A source that sets no rows aside has nothing to draw.
        if source.is_validation.is_none() {
            continue;
        }
        // No ids are looked for, since only places matter here. `gone` is what was a row then and is none today.
        let SourceRows { rows, gone } = find_rows(&source, &HashSet::new())?;
        let original_rows = rows.partition_point(|row| row.line <= last_line);

        // What is no longer a row is a header, and so came first.
        let is_held_out = draw_by_position(gone.len() + original_rows, experiment).split_off(gone.len());
        if let Some(is_validation) = source.is_validation {
            *is_validation = is_held_out;
        }
    }
    Ok(())
}

/// Whether each of so many rows is held out. At least one is left for training.
fn draw_by_position(rows: usize, experiment: &Experiment) -> Vec<bool> {
    let config = &experiment.train;
    let share = if config.val_rows == Some(0) { 0.0 } else { config.val_share };
    let count = ((rows as f64 * share).ceil() as usize).min(rows.saturating_sub(1));

    let mut is_held_out: Vec<_> = (0..rows).map(|index| index < count).collect();
    Key(experiment.data.random_seed).named("validation").draws().shuffle(&mut is_held_out);
    is_held_out
}

/// How many of a file's first lines have this SHA-256, with or without their last line break, if any number has.
fn lines_with_hash(file: &Path, wanted: &str) -> Result<Option<usize>> {
    let mut reader = BufReader::new(File::open(file).reading(file)?);
    let mut hash = Sha256::new();
    let mut line = Vec::new();
    let mut count = 0;

    while reader.read_until(b'\n', &mut line).reading(file)? > 0 {
        count += 1;
        let text_end = line.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1);
        let (text, line_break) = line.split_at(text_end);
        for part in [text, line_break] {
            hash.update(part);
            if hex(&hash.clone().finalize()) == wanted {
                return Ok(Some(count));
            }
        }
        line.clear();
    }
    Ok(None)
}

pub fn changed_data_error(experiment: &Experiment) -> Error {
    let data = experiment.train.data_dir.as_ref().map(ToString::to_string).unwrap_or_default();
    input_error!("the data in {data} has changed since this run began, so it cannot go on")
        .note(format_args!("It is from before runs kept their own rows. Put the old data back, {START_AGAIN}"))
}

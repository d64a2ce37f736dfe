//! Finds the `columns` for rows from outside an experiment, so that they are read as its training rows are.

use std::{ops::ControlFlow, path::Path};

use super::{
    found_source::FoundSource,
    implied_columns::{describe_implied, implied_columns},
    layout::Layout,
};
use crate::{
    config::{Columns, DataSource, Experiment},
    data::{
        read::Reader,
        row::{Content, DataRow},
    },
    error::Result,
    report::Reporter,
};

/// The config's `columns`, or else those that the experiment's first training file on this machine implies.
pub fn own_columns(experiment: &Experiment) -> Option<Columns> {
    let config = &experiment.train;
    if config.columns.is_some() {
        return config.columns.clone();
    }

    let DataSource { path, sheet, .. } = config.data_dir.as_ref()?.sources().into_iter().next()?;
    let file = if path.is_dir() { Layout::of(&path).ok()?.first_file().into() } else { path };
    implied_columns(&file, &Reader { sheet, ..Reader::default() }).ok()?
}

/// The implied `columns` of a file that is to be scored. Where it can be, it is read as the training rows of `experiment`
/// are: with the same labels, or as plain text.
pub(super) fn columns_for_set(
    file: &Path,
    sheet: Option<&str>,
    experiment: &Experiment,
    reporter: &dyn Reporter,
) -> Result<Option<Columns>> {
    let reader = Reader::default().with_sheet(file, sheet)?;
    let like_training = Reader { columns: own_columns(experiment), ..reader.clone() };
    if like_training.columns.is_some() && file.is_file() && can_read_first_row(&like_training, file) {
        return Ok(like_training.columns);
    }

    // The training rows may have to be downloaded, so they are looked at only if it matters. The error of an ambiguous
    // file is held back until then, since it does not count if the file is to be read as plain text.
    let Some(implied) = implied_columns(file, &reader).transpose() else { return Ok(None) };
    if starts_with_plain_text(&reader, file) && trains_plain_text(experiment, reporter) {
        return Ok(None);
    }

    let columns = implied?;
    reporter.note(&describe_implied(file, &columns));
    Ok(Some(columns))
}

/// Whether each of the experiment's sources is trained as plain text.
fn trains_plain_text(experiment: &Experiment, reporter: &dyn Reporter) -> bool {
    let Some(data_dir) = &experiment.train.data_dir else { return false };
    data_dir.sources().into_iter().all(|settings| {
        let Ok(FoundSource { reader, files, .. }) = FoundSource::find(settings, experiment, reporter) else {
            return false;
        };
        let Some(file) = files.train.files.first() else { return false };
        if !starts_with_plain_text(&reader, file) {
            return false;
        }
        // A text with labels beside it is read as a plain one here, but its labels are trained unless `columns` is set.
        reader.columns.is_some() || matches!(implied_columns(file, &reader), Ok(None))
    })
}

fn starts_with_plain_text(reader: &Reader, path: &Path) -> bool {
    first_row(reader, path).is_some_and(|row| matches!(row.content, Content::Text(_)))
}

pub(super) fn can_read_first_row(reader: &Reader, path: &Path) -> bool {
    first_row(reader, path).is_some()
}

/// A file's first row, unless `reader` cannot read it.
fn first_row(reader: &Reader, path: &Path) -> Option<DataRow> {
    let mut first = None;
    let outcome = reader.read(path, &mut |row, _| {
        first = row.ok();
        Ok(ControlFlow::Break(()))
    });
    outcome.ok().and(first)
}

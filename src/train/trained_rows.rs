//! Tells which rows a run was trained on and which it held out, so that a score is not taken on trained rows unnoticed.

use std::path::Path;

use crate::{
    data::{Dataset, Encoder, Split, Splits},
    error::Result,
    files::Progress,
    runs::{self, Record, TRAINED_ROWS},
};

/// The sorted ids of the rows that a run was trained on, or `None` if they are not known.
///
/// A run of the first release has no list of them, so its data is read again, provided that it is still there.
pub fn trained_rows(run: &Path, progress: Progress) -> Option<Vec<u64>> {
    let mut ids = match std::fs::read(run.join(TRAINED_ROWS)) {
        Ok(bytes) => bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
        Err(_) => with_splits(run, progress, |splits, _| splits.train_row_ids())?,
    };
    ids.sort_unstable();
    Some(ids)
}

/// One of a run's own splits, or `None` if it had none or the data no longer gives it.
pub fn own_split(run: &Path, split: Split, encoder: &Encoder, progress: Progress) -> Option<Dataset> {
    with_splits(run, progress, |splits, progress| splits.load(split, encoder, progress))?
}

fn with_splits<T>(run: &Path, progress: Progress, read: impl FnOnce(&Splits, Progress) -> Result<T>) -> Option<T> {
    let (record, experiment) = (Record::stored(run).ok()?, runs::portable_experiment(run).ok()?);
    let splits = Splits::as_recorded(&experiment, &record.data_hash, progress).ok()??;
    read(&splits, progress).ok()
}

//! Reads a run's own rows: its tokens in order to resume it, and which rows it trained on and held out.
//!
//! Each dataset is a file in `rows/`, named by its SHA-256, and the run's record says which is which. So a file never
//! changes, and runs with the same rows share it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use indexmap::IndexMap;

use super::{ROWS, Record, migrate, portable_experiment};
use crate::{
    config::{Experiment, Metric},
    data::{Corpus, CorpusOrigin, Dataset, Datasets, Encoder, Split, Splits, Stats, load_eval_set},
    error::{FileResult, Result, input_error},
    files::sha256,
    report::Reporter,
    text::{display_path, quote},
};

/// The advice that ends an error about a run that cannot go on.
pub const START_AGAIN: &str = "or start a new run with `init_adapter` set to this one.";

/// The file of the dataset with this hash.
pub fn rows_file(run: &Path, hash: &str) -> PathBuf {
    run.join(ROWS).join(format!("{hash}.safetensors"))
}

fn read_dataset(run: &Path, hash: &str) -> Result<Arc<Dataset>> {
    let path = rows_file(run, hash);
    let advice = format!("Put back that file, or the data files as they were when the run began, {START_AGAIN}");

    let bytes = std::fs::read(&path).reading(&path).map_err(|error| error.note(&advice))?;
    if sha256(&bytes) != hash {
        return Err(input_error!("{} is damaged, and it holds the run's rows", display_path(&path)).note(advice));
    }
    Dataset::from_bytes(&bytes).map(Arc::new)
}

/// The run's datasets, if the experiment's data files still give exactly those. This stands in for a file of rows that
/// is damaged, which would otherwise end every run that shares it.
fn read_from_data_files(
    run: &Path,
    record: &Record,
    experiment: &Experiment,
    encoder: &Encoder,
    reporter: &dyn Reporter,
) -> Option<Datasets<Arc<Dataset>>> {
    let mut encoder = encoder.for_config(&experiment.train).ok()?;
    encoder.reading = migrate::reading_of(record);
    let load = |splits: Splits| Corpus::from_splits(splits, encoder.into(), record.fitted.max_seq_length, reporter);
    let datasets = migrate::with_splits(run, record, experiment, reporter, load).ok()?.datasets();

    let hashes = datasets.try_map(|data| Ok(sha256(&data.to_bytes()?))).ok()?;
    if record.rows.as_ref() == Some(&hashes) { Some(datasets) } else { None }
}

/// The rows with which a run goes on, whatever has become of its data files.
///
/// A resume may change `eval_sets`. Those named in `new_sets` are read from their files, as `experiment` gives them.
pub fn corpus_to_resume(
    run: &Path,
    record: &Record,
    experiment: &Experiment,
    new_sets: &[String],
    encoder: Arc<Encoder>,
    reporter: &dyn Reporter,
) -> Result<Corpus> {
    // A run in an older format has stored no rows, so they are read from its data files.
    let Some(hashes) = &record.rows else {
        return migrate::read_corpus(run, record, experiment, &encoder, reporter);
    };
    let fitted_length = record.fitted.max_seq_length;
    let mut datasets = match hashes.try_map(|hash| read_dataset(run, hash)) {
        Ok(datasets) => datasets,
        Err(damage) => read_from_data_files(run, record, experiment, &encoder, reporter).ok_or(damage)?,
    };

    let mut eval_sets = IndexMap::new();
    for (name, set) in experiment.train.eval_sets.iter() {
        let stored_set = datasets.eval_sets.get(name);
        if let Some(stored) = stored_set
            && !new_sets.contains(name)
        {
            eval_sets.insert(name.clone(), stored.clone());
            continue;
        }

        let mut loaded = load_eval_set(name, set, experiment, &encoder, reporter)?;
        loaded.leave_out_trained_rows(&datasets.train.sorted_row_ids());
        let data = loaded.data;
        if stored_set.is_some_and(|stored| stored.token_hash() != data.token_hash()) {
            accept_changed_set(name, experiment, reporter)?;
        }
        eval_sets.insert(name.clone(), data);
    }
    datasets.eval_sets = eval_sets;

    let origin = CorpusOrigin {
        hash: record.data_hash.clone(),
        revisions: record.data_revisions.clone(),
        now: record.template_time,
        fitted_length,
    };
    Ok(Corpus::from_datasets(datasets, encoder, origin))
}

/// Warns that a run goes on with other rows in one of its sets, or refuses that if the set picks the best checkpoint.
pub(super) fn accept_changed_set(name: &str, experiment: &Experiment, reporter: &dyn Reporter) -> Result<()> {
    let changed = format!("the evaluation set {} has changed since this run began", quote(name));
    if experiment.train.metric_for_best_model == Metric::SetLoss(name.into()) {
        return Err(input_error!("{changed}, and it picks the best checkpoint, so the run cannot go on")
            .note(format_args!("Put the old rows back, {START_AGAIN}")));
    }

    reporter.warn(&format!("{changed}, so its new losses cannot be compared with the earlier ones"));
    Ok(())
}

/// The sorted ids of the rows that a run was trained on, or `None` if they are not known.
pub fn trained_row_ids(run: &Path, reporter: &dyn Reporter) -> Option<Vec<u64>> {
    let record = Record::stored(run).ok()?;
    let mut ids = match &record.rows {
        Some(hashes) => Dataset::stored_row_ids(&rows_file(run, &hashes.train)).ok()?,
        None => migrate::trained_row_ids(run, &record, reporter)?,
    };
    ids.sort_unstable();
    Some(ids)
}

/// The counts of the rows that a run was trained on, or `None` if they are not known.
pub fn training_stats(run: &Path) -> Option<Stats> {
    let hashes = Record::stored(run).ok()?.rows?;
    Dataset::stored_stats(&rows_file(run, &hashes.train)).ok()
}

/// A split as the run's own settings make it of today's files, or `None` if they no longer give it.
pub fn own_split(run: &Path, split: Split, encoder: &Encoder, reporter: &dyn Reporter) -> Option<Dataset> {
    load_from_own_splits(run, reporter, |splits| splits.load(split, encoder, reporter))
}

/// The same for the validation rows of the source with this index in `data_dir`.
pub fn own_source_split(run: &Path, source: usize, encoder: &Encoder, reporter: &dyn Reporter) -> Option<Dataset> {
    load_from_own_splits(run, reporter, |splits| splits.load_source_val(source, encoder, reporter))
}

fn load_from_own_splits(
    run: &Path,
    reporter: &dyn Reporter,
    load: impl FnOnce(Splits) -> Result<Option<Dataset>>,
) -> Option<Dataset> {
    with_own_splits(run, reporter, load).ok()?
}

/// Calls `read` with the splits that the run's own settings make of today's files.
pub fn with_own_splits<T>(run: &Path, reporter: &dyn Reporter, read: impl FnOnce(Splits) -> Result<T>) -> Result<T> {
    let record = Record::stored(run)?;
    let experiment = portable_experiment(run)?;
    migrate::with_splits(run, &record, &experiment, reporter, read)
}

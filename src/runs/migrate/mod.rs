//! Opens runs of format 1. This is the only code that knows of them.
//!
//! Such a run has no rows of its own. Its record is converted whenever it is read, and its folder stays as it is until
//! it is resumed. Then its data files are read once more, with the split that it had, and it is stored in today's format.
//!
//! `split` finds that split. It follows the run's `trained_list`, on which `former_rows` recognises each row.

mod former_rows;
mod split;
#[cfg(test)]
mod tests;
mod trained_list;

use std::path::Path;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use self::{
    split::{DataFiles, RunSplits, changed_data_error},
    trained_list::read_list,
};
use super::{Record, Status, portable_experiment, rows::accept_changed_set};
use crate::{
    config::{BadRows, Experiment},
    data::{Corpus, Encoder, Reading, Splits},
    error::{Result, input_error},
    files::hex,
    report::Reporter,
    text::plural,
};

/// What the record of a run that began in format 1 has, and others do not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Format1 {
    /// Whether its validation rows were drawn by their positions in the file, as the first release drew them.
    splits_by_position: bool,
    /// The SHA-256 of the tokens of both splits. The first release recorded none.
    token_hash: Option<String>,
    /// The SHA-256 of each evaluation set's tokens, by the set's name.
    #[serde(default)]
    set_hashes: IndexMap<String, String>,
}

/// Gives the JSON of a format 1 record the shape of today's.
pub(super) fn convert_record(record: &mut Map<String, Value>) {
    let settings = record.get_mut("settings").and_then(Value::as_object_mut);
    let reader_version = settings.and_then(|settings| settings.shift_remove("reader_version"));

    let mut format_1 = Map::new();
    // The first release wrote no version of its reader, which was the first.
    let splits_by_position = reader_version.is_none_or(|version| version == 1);
    format_1.insert("splits_by_position".into(), splits_by_position.into());
    for field in ["token_hash", "set_hashes"] {
        if let Some(value) = record.shift_remove(field) {
            format_1.insert(field.into(), value);
        }
    }
    record.insert("format_1".into(), format_1.into());
}

/// Whether the run has steps left, and can take them only while its data files stay as they are.
pub fn needs_data_files(record: &Record) -> bool {
    record.rows.is_none() && record.status != Status::Finished
}

/// Whether a new run with the same config and files would be validated on other rows than this run.
pub fn has_older_split(record: &Record) -> bool {
    record.format_1.as_ref().is_some_and(|format_1| format_1.splits_by_position)
}

/// Whether only one of the run and `experiment` leaves `max_seq_length` unset. The hash that names a sweep takes an
/// unset limit for 1024, and so cannot always tell.
/// A run that began in format 1 could not leave the limit unset, so its sweep's name decides.
pub fn has_other_length_than(record: &Record, experiment: &Experiment) -> bool {
    let has_no_limit = record.setting("max_seq_length").is_null();
    record.format_1.is_none() && has_no_limit != experiment.train.max_seq_length.is_none()
}

/// The record from which to write a run's model card again as the first release did, without its `template_args`. Such
/// a card has no hash by which to notice an edit. It is `None` for a run of any later release.
pub fn record_of_unhashed_card(mut record: Record) -> Option<Record> {
    if record.format_1.as_ref()?.token_hash.is_some() {
        return None;
    }

    record.settings.shift_remove("template_args");
    Some(record)
}

/// How a run's rows were read, and so how those on which it is scored must be.
pub fn reading_of(record: &Record) -> Reading {
    if record.format_1.is_some() { Reading::Literal } else { Reading::Careful }
}

/// The experiment, with rows that today's readers refuse left out. The user cannot mend those, since the run needs its
/// files unchanged.
fn skipping_bad_rows(experiment: &Experiment) -> Experiment {
    let mut lenient = experiment.clone();
    lenient.train.bad_rows = BadRows::Skip;
    lenient
}

/// Calls `read` with the splits that a run of any format has of the experiment's files.
pub(super) fn with_splits<T>(
    run: &Path,
    record: &Record,
    experiment: &Experiment,
    reporter: &dyn Reporter,
    read: impl FnOnce(Splits) -> Result<T>,
) -> Result<T> {
    if record.format_1.is_none() {
        return read(Splits::find(experiment, reporter)?);
    }
    let lenient = skipping_bad_rows(experiment);
    read(RunSplits::find(run, record, &lenient, reporter)?.splits)
}

/// Reads the run's rows from its data files. It is refused if those have changed and give other tokens.
pub(super) fn read_corpus(
    run: &Path,
    record: &Record,
    experiment: &Experiment,
    encoder: &Encoder,
    reporter: &dyn Reporter,
) -> Result<Corpus> {
    let Some(format_1) = &record.format_1 else {
        return Err(input_error!("the run's record does not say which rows it has"));
    };
    let lenient = skipping_bad_rows(experiment);
    let RunSplits { splits, files, mut trained } = RunSplits::find(run, record, &lenient, reporter)?;

    let mut literal_encoder = encoder.for_config(&experiment.train)?;
    literal_encoder.reading = Reading::Literal;
    let mut corpus = Corpus::from_splits(splits, literal_encoder.into(), record.fitted.max_seq_length, reporter)?;

    // For a split by position, `RunSplits::find` has already refused any change but lines added at the end.
    let has_same_data = format_1.splits_by_position || files != DataFiles::Changed;
    match &format_1.token_hash {
        // The tokens are those that the run had, whatever has become of its files.
        Some(hash) if *hash == token_hash(&corpus) => {}
        _ if !has_same_data => return Err(changed_data_error(experiment)),
        // The data set on the hub is at the same commit, but other files of it are chosen today.
        _ if files == DataFiles::ChosenOtherwise => {
            // Today's files may hold out rows that the run has trained on, and those must not be scored.
            trained.ids.extend(read_list(run).unwrap_or_default());
            trained.ids.sort_unstable();
            corpus.leave_out_of_validation(&trained.ids);
            reporter.warn(
                "this run's data set on the hub now gives other files or rows, because a mistake in reading it has been \
                 corrected; it goes on with the new tokens",
            );
        }
        Some(_) => reporter.warn(
            "this run's files now give other tokens, because a mistake in reading them has been corrected or the model's \
             tokenizer or template has changed; it goes on with the new tokens",
        ),
        None => reporter.note(
            "this run is from the first release; wherever a mistake in reading rows has been corrected since, it goes on \
             with the corrected tokens",
        ),
    }

    if trained.in_doubt > 0 {
        let rows = plural(trained.in_doubt, "row");
        reporter.warn(&format!("trained on from now on, since the run's list does not show them as held out: {rows}"));
    }

    for set in &corpus.eval_sets {
        if format_1.set_hashes.get(&set.name).is_some_and(|hash| *hash != set.data.token_hash()) {
            accept_changed_set(&set.name, experiment, reporter)?;
        }
    }
    Ok(corpus)
}

/// The hash that format 1 recorded of a run's tokens.
fn token_hash(corpus: &Corpus) -> String {
    let mut hash = Sha256::new();
    if let Some(val) = &corpus.val {
        val.hash_tokens(&mut hash);
    }
    corpus.train.hash_tokens(&mut hash);
    hex(&hash.finalize())
}

/// The ids of the rows that the run trained on: those on its list, and those that its data files give the same rows today.
pub(super) fn trained_row_ids(run: &Path, record: &Record, reporter: &dyn Reporter) -> Option<Vec<u64>> {
    let mut ids = read_list(run);
    if let Ok(experiment) = portable_experiment(run)
        && let Ok(found) = RunSplits::find(run, record, &skipping_bad_rows(&experiment), reporter)
    {
        ids.get_or_insert_default().extend(found.trained.ids);
    }
    ids
}

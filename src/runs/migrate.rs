//! Opens runs of format 1. This is the only code that knows of them.
//!
//! Such a run has no rows of its own. Its record is converted whenever it is read, and its folder stays as it is until
//! it is resumed. Then its data files are read once more, with the split that it had, and it is stored in today's format.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::{
    Record, Status, portable_experiment,
    rows::{START_AGAIN, accept_changed_set},
};
use crate::{
    config::{BadRows, Experiment},
    data::{Corpus, Encoder, HashedSplits, Reading, Splits},
    error::{Error, FileResult, Result, input_error},
    files::hex,
    random::Key,
    report::Reporter,
};

/// The id of each row that the run trained on, as eight bytes in little-endian order. The first release wrote none.
const TRAINED_ROWS: &str = "trained_rows.bin";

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

/// Whether the run treats long rows otherwise than a new run of `experiment` would, which a sweep's name does not always
/// tell. A run that began in format 1 could not leave the limit unset, so its sweep's name decides.
pub fn has_other_length_than(record: &Record, experiment: &Experiment) -> bool {
    let has_no_limit = record.setting("max_seq_length").is_null();
    record.format_1.is_none() && has_no_limit != experiment.train.max_seq_length.is_none()
}

/// If the run is from the first release, whose model card had no hash by which to notice an edit: the record that gives
/// that card. It did not name the `template_args`.
pub fn record_of_unhashed_card(mut record: Record) -> Option<Record> {
    if record.format_1.as_ref()?.token_hash.is_some() {
        return None;
    }

    record.settings.shift_remove("template_args");
    Some(record)
}

/// Makes `splits` hold out the rows that the run held out, if it drew them by position. Those are found again only if
/// the file still begins with exactly the rows that it had then.
pub(super) fn restore_split(splits: &mut Splits, record: &Record) -> Result<()> {
    let experiment = splits.experiment;
    if !has_older_split(record) {
        return Ok(());
    }

    let hashed = if experiment.train.val_rows == Some(0) { HashedSplits::Train } else { HashedSplits::TrainAndVal };
    // If the data has changed, lines may only have been appended. The split is then drawn among the original ones.
    let mut last_line = usize::MAX;
    if splits.hash(hashed)? != record.data_hash {
        let Some(file) = experiment.data_dir()?.path().filter(|path| path.is_file()) else {
            return Err(changed_data_error(experiment));
        };
        last_line = lines_with_hash(file, &record.data_hash)?.ok_or_else(|| changed_data_error(experiment))?;
    }
    splits.replace_holdout(|line_numbers| {
        let original_rows = line_numbers.partition_point(|&line| line <= last_line);
        draw_by_position(original_rows, experiment)
    })
}

/// Whether each of so many rows is held out.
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

fn changed_data_error(experiment: &Experiment) -> Error {
    let data = experiment.train.data_dir.as_ref().map(ToString::to_string).unwrap_or_default();
    input_error!("the data in {data} has changed since this run began, so it cannot go on")
        .note(format_args!("It is from before runs kept their own rows. Put the old data back, {START_AGAIN}"))
}

/// The experiment, with rows that today's readers refuse left out. The user cannot mend those, since the run needs its
/// files unchanged.
fn skipping_bad_rows(experiment: &Experiment) -> Experiment {
    let mut lenient = experiment.clone();
    lenient.train.bad_rows = BadRows::Skip;
    lenient
}

/// Reads the run's rows from its data files. It is refused if those have changed and give other tokens.
pub(super) fn read_corpus(
    record: &Record,
    experiment: &Experiment,
    encoder: &Encoder,
    reporter: &dyn Reporter,
) -> Result<Corpus> {
    let Some(format_1) = &record.format_1 else {
        return Err(input_error!("the run's record does not say which rows it has"));
    };
    let lenient = skipping_bad_rows(experiment);
    let mut splits = Splits::find_for(Reading::Literal, &lenient, reporter)?;
    restore_split(&mut splits, record)?;

    let mut literal_encoder = encoder.for_config(&experiment.train)?;
    literal_encoder.reading = Reading::Literal;
    let corpus = Corpus::from_splits(splits, literal_encoder.into(), record.fitted.max_seq_length, reporter)?;

    // Restoring a split by position has checked the files.
    let has_same_files = format_1.splits_by_position || corpus.origin.hash == record.data_hash;
    match &format_1.token_hash {
        Some(hash) if *hash == token_hash(&corpus) => {}
        _ if !has_same_files => return Err(changed_data_error(experiment)),
        Some(_) => reporter.warn(
            "this run's files now give other tokens, because a mistake in reading them has been corrected or the model's \
             tokenizer or template has changed; it goes on with the new tokens",
        ),
        None => reporter.note(
            "this run is from the first release; wherever a mistake in reading rows has been corrected since, it goes on \
             with the corrected tokens",
        ),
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

/// The ids of the rows that the run trained on, from its list of them or else from its data files.
pub(super) fn trained_row_ids(run: &Path, record: &Record, reporter: &dyn Reporter) -> Option<Vec<u64>> {
    if let Ok(bytes) = std::fs::read(run.join(TRAINED_ROWS)) {
        let (ids, _) = bytes.as_chunks();
        return Some(ids.iter().copied().map(u64::from_le_bytes).collect());
    }

    let experiment = skipping_bad_rows(&portable_experiment(run).ok()?);
    let mut splits = Splits::find_for(Reading::Literal, &experiment, reporter).ok()?;
    restore_split(&mut splits, record).ok()?;
    splits.train_row_ids().ok()
}

//! All the data that a training run needs: the encoder, the train and validation splits, and the evaluation sets.
//!
//! *Prepared* files are the splits that are made in `data_dir` from the one file in `seed_path`, if that is set.

use std::{fs::File, path::Path, sync::Arc};

use indexmap::IndexMap;
use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    reading::Reading,
    source::{FileVersion, HashedSplits, LoadedSet, SetSource, Split, Splits, data_file_versions, load_keep_rows},
    tokens::{Dataset, Encoder, RowDigests},
    warning::{DataWarning, RowCount},
};
use crate::{
    config::{EvalSet, Experiment, ObjectiveName},
    error::{ErrorKind, FileResult, Result, input_error},
    files::{Staged, copy_open, file_name},
    model::Tokenizer,
    report::Reporter,
};

/// The data that a run trains and evaluates on.
pub struct Corpus {
    pub encoder: Arc<Encoder>,
    pub train: Arc<Dataset>,
    pub val: Option<Arc<Dataset>>,
    /// The validation rows of each source, if there are several.
    pub source_sets: Vec<LoadedSet>,
    /// The rows of the config's `eval_sets`.
    pub eval_sets: Vec<LoadedSet>,
    /// The general rows on which `keep` holds the model to its base.
    pub keep: Option<Arc<Dataset>>,
    pub origin: CorpusOrigin,
    /// What a user may not expect of the data.
    pub warnings: Vec<DataWarning>,
    /// The prepared files by name. They are held open so that a run can copy what was read, even if other data is
    /// prepared in their folder later.
    prepared: IndexMap<String, File>,
    /// The files that [`Self::load`] has read, as they were then.
    file_versions: Option<Vec<FileVersion>>,
}

/// What a corpus was read from.
#[derive(Clone, Serialize, Deserialize)]
pub struct CorpusOrigin {
    /// The SHA-256 of the train and validation files. Runs store it, so what it covers must not change.
    pub hash: String,
    /// The commit of each source that is on the hub, by its index in `data_dir`.
    pub revisions: IndexMap<usize, String>,
    /// The time that the chat template was told.
    pub now: DateTime,
    /// The most tokens in a training row, if the config sets no limit.
    pub fitted_length: Option<usize>,
}

/// One value for each of a corpus's datasets. The sets are by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Datasets<T> {
    pub train: T,
    pub val: Option<T>,
    pub source_sets: IndexMap<String, T>,
    pub eval_sets: IndexMap<String, T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<T>,
}

impl<T> Datasets<T> {
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Datasets<U> {
        let convert_sets = |sets: &IndexMap<String, T>| -> IndexMap<String, U> {
            sets.iter().map(|(name, value)| (name.clone(), convert(value))).collect()
        };
        Datasets {
            train: convert(&self.train),
            val: self.val.as_ref().map(&convert),
            source_sets: convert_sets(&self.source_sets),
            eval_sets: convert_sets(&self.eval_sets),
            keep: self.keep.as_ref().map(&convert),
        }
    }

    /// Converts each value, always in the same order.
    pub fn try_map<U>(&self, mut convert: impl FnMut(&T) -> Result<U>) -> Result<Datasets<U>> {
        let train = convert(&self.train)?;
        let val = self.val.as_ref().map(&mut convert).transpose()?;

        let mut source_sets = IndexMap::new();
        for (name, value) in &self.source_sets {
            source_sets.insert(name.clone(), convert(value)?);
        }
        let mut eval_sets = IndexMap::new();
        for (name, value) in &self.eval_sets {
            eval_sets.insert(name.clone(), convert(value)?);
        }
        let keep = self.keep.as_ref().map(&mut convert).transpose()?;
        Ok(Datasets { train, val, source_sets, eval_sets, keep })
    }
}

/// Loads one of the config's `eval_sets`. A mistake in it is shown at its key.
pub fn load_eval_set(
    name: &str,
    set: &EvalSet,
    experiment: &Experiment,
    encoder: &Encoder,
    reporter: &dyn Reporter,
) -> Result<LoadedSet> {
    let key = format!("eval_sets.{name}");
    let mut source = SetSource::new(name, set, experiment).map_err(|error| error.at_key(&key))?;
    source.reading = encoder.reading;
    // The error becomes the text of a new one, which keeps the data file's line and is shown at the key's line too.
    match source.load(&encoder.tokenizer, encoder.now, reporter) {
        Err(error) if error.kind() == ErrorKind::Input => Err(input_error!("{error}").at_key(&key)),
        loaded => loaded,
    }
}

impl Corpus {
    /// Finds or prepares the experiment's files, and encodes its rows. `now` is the time that the chat template is
    /// told.
    pub fn load(
        experiment: &Experiment,
        tokenizer: &Arc<Tokenizer>,
        now: DateTime,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let encoder = Arc::new(Encoder::new(tokenizer, &experiment.train, now)?);
        let no_lower_limit = None;
        // The versions are taken first, so that a file that is saved while it is read counts as changed.
        let file_versions = Some(data_file_versions(experiment));
        let corpus = Self::from_splits(Splits::find(experiment, reporter)?, encoder, no_lower_limit, reporter)?;
        Ok(Self { file_versions, ..corpus })
    }

    /// Whether it was loaded from the experiment's files as they are now.
    pub fn is_current(&self, experiment: &Experiment) -> bool {
        self.file_versions.as_ref().is_some_and(|versions| *versions == data_file_versions(experiment))
    }

    /// Encodes the rows of these splits, and of their experiment's evaluation sets. `train_limit` is a lower limit than
    /// the encoder's, for the training rows alone.
    pub fn from_splits(
        splits: Splits,
        encoder: Arc<Encoder>,
        train_limit: Option<usize>,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let experiment = splits.experiment;
        let mut train_encoder = encoder.clone();
        if let Some(limit) = train_limit {
            let mut limited = encoder.for_config(&experiment.train)?;
            limited.max_seq_length = limit;
            train_encoder = Arc::new(limited);
        }

        let Some(mut train) = splits.load(Split::Train, &train_encoder, reporter)? else {
            return Err(input_error!("`train_rows` is 0, which leaves nothing to train").at_key("train_rows"));
        };
        let mut val = splits.load_val(&encoder, reporter)?;
        // Rewards need more of a row than its tokens, so GRPO also keeps each row as a `Problem`.
        if experiment.train.objective == ObjectiveName::Grpo {
            train.read_problems()?;
            if let Some(val) = &mut val.whole {
                val.read_problems()?;
            }
        }

        let hashed = if val.whole.is_some() { HashedSplits::TrainAndVal } else { HashedSplits::Train };
        let origin = CorpusOrigin {
            hash: splits.hash(hashed)?,
            revisions: splits.revisions.clone(),
            now: encoder.now,
            fitted_length: experiment.train.max_seq_length.is_none().then_some(train_encoder.max_seq_length),
        };
        splits.ensure_unchanged()?;

        let prepared = open_prepared_files(&splits)?;
        let warnings = source_warnings(&splits, &train);
        let source_sets = source_sets(&splits, val.by_source, &encoder)?;

        // `splits` holds the lock on the prepared folder. A set that names this same experiment needs that lock too.
        drop(splits);
        let mut eval_sets = Vec::new();
        for (name, set) in experiment.train.eval_sets.iter() {
            eval_sets.push(load_eval_set(name, set, experiment, &encoder, reporter)?);
        }

        let keep = load_keep_rows(&experiment.train, &encoder, reporter)?.map(Arc::new);

        let mut corpus = Self {
            encoder,
            keep,
            train: Arc::new(train),
            val: val.whole.map(Arc::new),
            source_sets,
            eval_sets,
            origin,
            warnings,
            prepared,
            file_versions: None,
        };
        // Only a careful reading leaves out the held-out rows that are trained on too. A literal one, such as that of
        // an older run, scores them.
        if corpus.encoder.reading == Reading::Careful {
            corpus.leave_out_trained_rows();
        }
        corpus.warn_of_rows();
        Ok(corpus)
    }

    /// The corpus whose [`Self::datasets`] these are. It reads no file.
    pub fn from_datasets(datasets: Datasets<Arc<Dataset>>, encoder: Arc<Encoder>, origin: CorpusOrigin) -> Self {
        let named = |(name, data)| LoadedSet { name, data, encoder: encoder.clone() };
        let mut corpus = Self {
            train: datasets.train,
            val: datasets.val,
            keep: datasets.keep,
            source_sets: datasets.source_sets.into_iter().map(named).collect(),
            eval_sets: datasets.eval_sets.into_iter().map(named).collect(),
            encoder,
            origin,
            warnings: Vec::new(),
            prepared: IndexMap::new(),
            file_versions: None,
        };
        corpus.warn_of_rows();
        corpus
    }

    /// Makes sure that no row is both trained on and scored.
    fn leave_out_trained_rows(&mut self) {
        let trained_ids = self.train.sorted_row_ids();
        self.leave_out_of_validation(&trained_ids);
        for set in &mut self.eval_sets {
            set.leave_out_trained_rows(&trained_ids);
        }
    }

    /// Leaves the rows with these sorted ids out of the validation split. A split that has only such rows is gone.
    pub fn leave_out_of_validation(&mut self, trained_ids: &[u64]) {
        if let Some(val) = self.val.take() {
            self.val = val.without_trained_rows(trained_ids).map(Arc::new);
            if self.val.is_none() {
                self.warnings.push(DataWarning::NoValidationLeft(val.stats.rows));
            }
        }

        for mut set in std::mem::take(&mut self.source_sets) {
            if let Some(data) = set.data.without_trained_rows(trained_ids) {
                set.data = Arc::new(data);
                self.source_sets.push(set);
            }
        }
    }

    /// Adds the warnings that follow from the rows themselves.
    fn warn_of_rows(&mut self) {
        self.warnings.extend(self.train.stats.data_warnings("train"));

        if let Some(keep) = &self.keep {
            self.warnings.extend(keep.stats.data_warnings("keep"));
        }

        let trained_ids = self.train.sorted_row_ids();
        if let Some(val) = &self.val {
            self.warnings.extend(held_out_warnings(Split::Val.name(), val, &trained_ids));
        }
        for set in &self.eval_sets {
            self.warnings.extend(held_out_warnings(&set.name, &set.data, &trained_ids));
        }
    }

    pub fn datasets(&self) -> Datasets<Arc<Dataset>> {
        let named = |set: &LoadedSet| (set.name.clone(), set.data.clone());
        Datasets {
            train: self.train.clone(),
            val: self.val.clone(),
            source_sets: self.source_sets.iter().map(named).collect(),
            eval_sets: self.eval_sets.iter().map(named).collect(),
            keep: self.keep.clone(),
        }
    }

    /// The digests of its datasets. `experiment` is the one that a run begins with, which has the noise of its prompts.
    pub fn digests(&self, experiment: &Experiment) -> Datasets<RowDigests> {
        let no_noise = "";
        let mut digests = self.datasets().map(|data| data.digests(no_noise));
        if !experiment.inject.ops.is_empty() {
            let noise = json!([experiment.inject, experiment.train.language]).to_string();
            digests.train = self.train.digests(&noise);
            digests.val = self.val.as_ref().map(|val| val.digests(&noise));
        }
        digests
    }

    /// The sets of the sources, and then those of the config.
    pub fn sets(&self) -> impl Iterator<Item = &LoadedSet> {
        self.source_sets.iter().chain(&self.eval_sets)
    }

    /// The datasets that a run evaluates: the validation split, if there is one, and then the sets.
    pub fn evaluated(&self) -> impl Iterator<Item = &Dataset> {
        let mut datasets = Vec::new();
        if let Some(val) = &self.val {
            datasets.push(val.as_ref());
        }
        datasets.extend(self.sets().map(|set| set.data.as_ref()));
        datasets.into_iter()
    }

    pub fn train_set(&self) -> LoadedSet {
        LoadedSet { name: Split::Train.name().into(), data: self.train.clone(), encoder: self.encoder.clone() }
    }

    /// One of its splits as a named set. It has no test split.
    pub fn split(&self, split: Split) -> Option<LoadedSet> {
        let data = match split {
            Split::Train => self.train.clone(),
            Split::Val => self.val.clone()?,
            Split::Test => return None,
        };
        Some(LoadedSet { name: split.name().into(), data, encoder: self.encoder.clone() })
    }

    /// Copies the prepared files, if there are any, into a new folder.
    pub fn copy_prepared(&self, folder: &Path) -> Result<()> {
        for (name, file) in &self.prepared {
            let staged = Staged::new(&folder.join(name))?;
            copy_open(file, &staged.path())?;
            staged.publish()?;
        }
        Ok(())
    }
}

/// Opens the files that were prepared from a seed file, by their names.
fn open_prepared_files(splits: &Splits) -> Result<IndexMap<String, File>> {
    let mut prepared = IndexMap::new();
    if splits.experiment.data.seed_path.is_some() {
        for path in splits.files() {
            prepared.insert(file_name(path), File::open(path).reading(path)?);
        }
    }
    Ok(prepared)
}

/// The warnings about the sources' files, and about each of several sources that gives no training row.
fn source_warnings(splits: &Splits, train: &Dataset) -> Vec<DataWarning> {
    let mut warnings: Vec<_> = splits.warnings.iter().cloned().map(DataWarning::Files).collect();
    for (index, name) in splits.source_set_names.iter().enumerate() {
        let is_used = train.sources.iter().any(|part| part.index == index && part.in_an_epoch > 0);
        if !is_used {
            warnings.push(DataWarning::UnusedSource(name.clone()));
        }
    }
    warnings
}

/// Makes a named set of each source's validation rows.
fn source_sets(
    splits: &Splits,
    by_source: Vec<Option<Dataset>>,
    usual_encoder: &Arc<Encoder>,
) -> Result<Vec<LoadedSet>> {
    let names = splits.source_set_names.clone();
    let mut sets = Vec::new();
    for (index, (name, data)) in names.into_iter().zip(by_source).enumerate() {
        let Some(data) = data else { continue };
        let encoder = match splits.source_encoder(index, usual_encoder)? {
            Some(encoder) => Arc::new(encoder),
            None => usual_encoder.clone(),
        };
        sets.push(LoadedSet { name, data: Arc::new(data), encoder });
    }
    Ok(sets)
}

/// The warnings about rows that are evaluated on. `trained_ids` are sorted.
fn held_out_warnings(name: &str, data: &Dataset, trained_ids: &[u64]) -> Vec<DataWarning> {
    let rows = |count| RowCount { count, split: name.into() };
    let mut warnings = data.stats.data_warnings(name);
    // Rows that are trained on too have either been left out, or are still there and are scored.
    if data.stats.also_in_train > 0 {
        warnings.push(DataWarning::NotScored(rows(data.stats.also_in_train)));
    }

    let scored = data.count_among(trained_ids);
    if scored > 0 {
        warnings.push(DataWarning::AlsoInTrain(rows(scored)));
    }
    warnings
}

//! Loads the rows on which a model is evaluated: a split of the experiment, a file, or another experiment's rows.

use std::{path::PathBuf, sync::Arc};

use jiff::civil::DateTime;

use super::{Dataset, Encoder, Reader, Split, Splits, data_extension, own_files};
use crate::{
    config::{DataDir, EvalSet, Experiment, ObjectiveName, SetSettings, find_here, flatten, keys},
    error::{Result, input_error},
    model::Tokenizer,
    random::Key,
    report::Reporter,
};

/// Says where a named set's rows are, and how they become tokens. Making one reads no row.
#[derive(Clone)]
pub struct SetSource {
    pub name: String,
    /// The experiment whose columns, template and system prompt apply.
    experiment: Experiment,
    rows: Rows,
}

#[derive(Clone, Debug)]
enum Rows {
    /// The first of these splits that the experiment has.
    Splits(Vec<Split>),
    /// The validation rows of the source with this index in `data_dir`.
    Source(usize),
    /// The rows of a file, up to a limit. Unless it `has_own_columns`, the experiment's may not fit it.
    File { path: PathBuf, limit: Option<usize>, has_own_columns: bool },
}

/// A named set's rows as tokens.
#[derive(Clone)]
pub struct LoadedSet {
    pub name: String,
    pub data: Arc<Dataset>,
    pub encoder: Arc<Encoder>,
}

/// The values of the config keys on which tokens depend, as one text.
pub fn token_settings(experiment: &Experiment) -> String {
    let settings = flatten(experiment);
    format!("{:?}", Vec::from_iter(keys::changing_tokens().into_iter().map(|key| settings.get(key))))
}

impl SetSource {
    /// The first of `splits` that an experiment has.
    pub fn of_splits(name: &str, experiment: &Experiment, splits: &[Split]) -> Self {
        let mut experiment = experiment.clone();
        experiment.train.eval_sets.clear();
        Self { name: name.into(), experiment, rows: Rows::Splits(splits.into()) }
    }

    /// The validation rows of the source with this index in the experiment's `data_dir`.
    pub fn of_source(name: &str, experiment: &Experiment, index: usize) -> Self {
        Self { rows: Rows::Source(index), ..Self::of_splits(name, experiment, &[]) }
    }

    /// A file that is read as the experiment's own are.
    pub fn of_file(name: &str, experiment: &Experiment, path: PathBuf) -> Self {
        let rows = Rows::File { path, limit: None, has_own_columns: true };
        Self { rows, ..Self::of_splits(name, experiment, &[]) }
    }

    /// A set as a config gives it. Another experiment's rows are read with that one's settings, and any others with
    /// those of `own`.
    pub fn new(name: &str, set: &EvalSet, own: &Experiment) -> Result<Self> {
        let SetSettings { path, columns, system_prompt, rows } = set.settings();
        let limit = rows.map(usize::from);
        let is_train_file = path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml");
        let held_out = [Split::Val, Split::Test];
        let mut source = if is_train_file && data_extension(&path).is_none() || find_here(&path).is_some() {
            Self::of_splits(name, &Experiment::load(&path)?, &held_out)
        } else {
            let mut source = Self::of_splits(name, own, &held_out);
            let Experiment { train, data, inject, .. } = &mut source.experiment;
            (train.data_dir, train.val_rows, data.seed_path) = (Some(DataDir::Path(path.clone())), None, None);
            train.val_size = None;
            inject.ops.clear();
            // A set is scored by its loss, for which it needs replies.
            if train.objective == ObjectiveName::Grpo {
                train.objective = ObjectiveName::Sft;
            }
            if !path.is_dir() {
                source.rows = Rows::File { path, limit, has_own_columns: columns.is_some() };
            }
            source
        };
        let config = &mut source.experiment.train;
        config.val_rows = limit.or(config.val_rows);
        config.columns = columns.or(config.columns.take());
        config.system_prompt = system_prompt.unwrap_or(config.system_prompt.take());
        Ok(source)
    }

    /// The sets of an experiment's `eval_sets`.
    pub fn of_config(experiment: &Experiment) -> impl Iterator<Item = Result<Self>> {
        experiment.train.eval_sets.iter().map(|(name, set)| {
            Self::new(name, set, experiment).map_err(|error| error.at_key(format_args!("eval_sets.{name}")))
        })
    }

    /// The test split of the same data, unless the set is a file.
    pub fn test_split(&self) -> Option<Self> {
        matches!(self.rows, Rows::Splits(_)).then(|| Self::of_splits(&self.name, &self.experiment, &[Split::Test]))
    }

    /// A hash of the settings on which its tokens depend, and of when its files were written.
    pub fn version(&self) -> Key {
        let files =
            self.experiment.inputs().into_iter().chain(own_files(&self.experiment)).filter(|file| file.is_file());
        let times: Vec<_> = files.map(|file| file.metadata().and_then(|file| file.modified()).ok()).collect();
        Key::default().named(&format!("{} {:?} {times:?}", token_settings(&self.experiment), self.rows))
    }

    /// Reads and encodes the rows. `now` is the time that the chat template is told.
    pub fn load(&self, tokenizer: &Arc<Tokenizer>, now: DateTime, reporter: &dyn Reporter) -> Result<LoadedSet> {
        self.load_if_present(tokenizer, now, reporter)?.ok_or_else(|| {
            let place = self.experiment.train.data_dir.as_ref().map(DataDir::to_string).unwrap_or_default();
            input_error!("{place} has no held-out rows to evaluate")
        })
    }

    /// Loads as [`Self::load`] does, but gives `None` for a split that does not exist.
    pub fn load_if_present(
        &self,
        tokenizer: &Arc<Tokenizer>,
        now: DateTime,
        reporter: &dyn Reporter,
    ) -> Result<Option<LoadedSet>> {
        let mut encoder = Arc::new(Encoder::new(tokenizer, &self.experiment.train, now)?);
        let data = match &self.rows {
            Rows::Source(index) => {
                let found = Splits::find(&self.experiment, reporter)?;
                let data = found.load_source_val(*index, &encoder, reporter)?;
                if let Some(of_source) = found.own_encoder(*index, &encoder)? {
                    encoder = Arc::new(of_source);
                }
                data
            }
            Rows::Splits(splits) => {
                let found = Splits::find(&self.experiment, reporter)?;
                splits.iter().find_map(|&split| found.load(split, &encoder, reporter).transpose()).transpose()?
            }
            Rows::File { path, limit, has_own_columns } => {
                // The experiment's columns name those of its own files. A general set usually has the standard ones.
                let mut experiment = self.experiment.clone();
                let reader = Reader::new(&experiment.train);
                if !has_own_columns && reader.columns.is_some() && path.is_file() && !reader.fits(path) {
                    experiment.train.columns.take_if(|_| Reader { columns: None, ..reader }.fits(path));
                }
                Some(Dataset::of_file(path, *limit, &experiment, &encoder, reporter)?)
            }
        };
        Ok(data.map(|data| LoadedSet { name: self.name.clone(), data: data.into(), encoder }))
    }
}

impl Reader {
    /// Whether a file's first row can be read.
    fn fits(&self, path: &std::path::Path) -> bool {
        let mut is_good = false;
        let read = self.read(path, &mut |row, _| {
            is_good = row.is_ok();
            Ok(false)
        });
        read.is_ok() && is_good
    }
}

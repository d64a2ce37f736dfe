//! Loads the rows on which a model is evaluated: a split of the experiment, a file, or another experiment's rows.
//!
//! A file of texts with *labels* beside them is scored on the labels, if the reading is `Careful`. That reading mends
//! the usual mistakes in data, and a `Literal` one takes the rows as they are.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::civil::DateTime;

use super::{
    found_source::reader_for,
    layout::Layout,
    set_columns::{can_read_first_row, columns_for_set},
    shards::Split,
    splits::Splits,
    user_files::own_files,
};
use crate::{
    config::{Columns, DataDir, EvalSet, Experiment, ObjectiveName, SetSettings, find_here, flatten, keys},
    data::{
        read::{Reader, data_extension},
        reading::Reading,
        tokens::{Dataset, Encoder},
    },
    error::{Result, bail},
    model::Tokenizer,
    random::Key,
    report::Reporter,
    text::quote,
};

/// The splits of which a set takes the first that its folder or experiment has.
const HELD_OUT: [Split; 2] = [Split::Val, Split::Test];

/// Says where a named set's rows are, and how they become tokens. Making one reads no row.
#[derive(Clone)]
pub struct SetSource {
    pub name: String,
    /// The experiment whose columns, template and system prompt apply.
    experiment: Experiment,
    rows: Rows,
    /// For rows that are not an experiment's own: the one whose training rows show whether labels are scored.
    read_like: Option<Arc<Experiment>>,
    pub reading: Reading,
}

#[derive(Clone, Debug)]
enum Rows {
    /// The first of these splits that the experiment has.
    Splits(Vec<Split>),
    /// The validation rows of the source with this index in `data_dir`.
    Source(usize),
    File(SetFile),
}

#[derive(Clone, Debug)]
struct SetFile {
    path: PathBuf,
    sheet: Option<String>,
    /// The most rows to take.
    limit: Option<usize>,
    /// Whether the `columns` are meant for this file. If not, and they do not fit it, the usual names are tried.
    has_own_columns: bool,
}

/// A named set's rows as tokens.
#[derive(Clone)]
pub struct LoadedSet {
    pub name: String,
    pub data: Arc<Dataset>,
    pub encoder: Arc<Encoder>,
}

impl LoadedSet {
    /// Leaves out the rows that have one of these sorted ids. A user who names a set of nothing else means those rows, so
    /// it stays whole.
    pub fn leave_out_trained_rows(&mut self, trained_ids: &[u64]) {
        if let Some(data) = self.data.without_trained_rows(trained_ids) {
            self.data = Arc::new(data);
        }
    }
}

/// The values of the config keys on which tokens depend, as one text.
fn token_settings(experiment: &Experiment) -> String {
    let settings = flatten(experiment);
    let values: Vec<_> = keys::changing_tokens().into_iter().map(|key| settings.get(key)).collect();
    format!("{values:?}")
}

impl SetSource {
    fn of_rows(name: &str, experiment: &Experiment, rows: Rows) -> Self {
        let mut experiment = experiment.clone();
        // A set's rows do not depend on the other sets, so neither may its `version`.
        experiment.train.eval_sets.clear();
        Self { name: name.into(), experiment, rows, read_like: None, reading: Reading::Careful }
    }

    /// The first of `splits` that an experiment has.
    pub fn of_splits(name: &str, experiment: &Experiment, splits: &[Split]) -> Self {
        Self::of_rows(name, experiment, Rows::Splits(splits.into()))
    }

    /// The validation rows of the source with this index in the experiment's `data_dir`.
    pub fn of_source(name: &str, experiment: &Experiment, index: usize) -> Self {
        Self::of_rows(name, experiment, Rows::Source(index))
    }

    /// A file that is read as the experiment's own are.
    pub fn of_file(name: &str, experiment: &Experiment, path: PathBuf) -> Self {
        let config = experiment.config_for_new_rows();
        // `config` differs from the experiment's if it has taken the columns of the sources. Those are for the sources'
        // own files, so this one need not have them.
        let has_own_columns = config.columns == experiment.train.columns;

        let file = SetFile { path, sheet: None, limit: None, has_own_columns };
        let mut source = Self::of_rows(name, experiment, Rows::File(file));
        source.read_like = Some(Arc::new(source.experiment.clone()));
        source.experiment.train.columns = config.columns;
        source.experiment.train.system_prompt = config.system_prompt;
        source
    }

    /// A set as a config gives it. Another experiment's rows are read with that one's settings, and any others with
    /// those of `experiment`.
    pub fn new(name: &str, set: &EvalSet, experiment: &Experiment) -> Result<Self> {
        let SetSettings { path, sheet, columns, system_prompt, rows } = set.settings();
        let limit = rows.map(usize::from);

        let mut source = if is_experiment(&path) {
            Self::of_splits(name, &Experiment::load(&path)?, &HELD_OUT)
        } else {
            let mut source = Self::of_splits(name, experiment, &HELD_OUT);
            source.read_like = Some(Arc::new(source.experiment.clone()));
            replace_data(&mut source.experiment, &path);
            if !path.is_dir() {
                source.rows = Rows::File(SetFile { path, sheet: None, limit, has_own_columns: columns.is_some() });
            } else if Layout::of(&path).is_ok_and(|layout| layout.is_all_documents(&path)) {
                // Like a file, a folder of documents has no splits, so the set is all of it.
                source.rows = Rows::Splits(vec![Split::Train]);
                source.experiment.train.val_share = 0.0;
                source.experiment.train.train_rows = limit;
            }
            source
        };

        let config = &mut source.experiment.train;
        if limit.is_some() {
            config.val_rows = limit;
        }
        if columns.is_some() {
            config.columns = columns;
        }
        if let Some(system_prompt) = system_prompt {
            config.system_prompt = system_prompt;
        }
        source.with_sheet(sheet)
    }

    /// The same set, from this `sheet` of its workbook if one is named.
    pub fn with_sheet(mut self, sheet: Option<String>) -> Result<Self> {
        if sheet.is_some() {
            let Rows::File(file) = &mut self.rows else {
                bail!("the set {} is not a workbook, so it takes no `sheet`", quote(&self.name));
            };
            file.sheet = sheet;
        }
        Ok(self)
    }

    /// The experiment with whose settings its rows are read.
    pub fn experiment(&self) -> &Experiment {
        &self.experiment
    }

    /// The test split of the same data, unless the set is a file.
    pub fn test_split(&self) -> Option<Self> {
        match self.rows {
            Rows::Splits(_) => Some(Self { rows: Rows::Splits(vec![Split::Test]), ..self.clone() }),
            Rows::Source(_) | Rows::File(_) => None,
        }
    }

    /// A hash of the settings on which its tokens depend, and of when its files were written.
    pub fn version(&self) -> Key {
        let mut files = self.experiment.inputs();
        files.extend(own_files(&self.experiment));

        let mut times = Vec::new();
        for file in files {
            if file.is_file() {
                times.push(file.metadata().and_then(|metadata| metadata.modified()).ok());
            }
        }
        let experiments = [Some(&self.experiment), self.read_like.as_deref()];
        let settings = experiments.map(|experiment| experiment.map(token_settings));
        Key::default().named(&format!("{settings:?} {:?} {:?} {times:?}", self.rows, self.reading))
    }

    /// Reads and encodes the rows. `now` is the time that the chat template is told.
    pub fn load(&self, tokenizer: &Arc<Tokenizer>, now: DateTime, reporter: &dyn Reporter) -> Result<LoadedSet> {
        let Some(set) = self.load_if_present(tokenizer, now, reporter)? else {
            let place = self.experiment.train.data_dir.as_ref().map(DataDir::to_string).unwrap_or_default();
            bail!("{place} has no held-out rows to evaluate");
        };
        Ok(set)
    }

    /// Loads as [`Self::load`] does, but gives `None` for a split that does not exist.
    pub fn load_if_present(
        &self,
        tokenizer: &Arc<Tokenizer>,
        now: DateTime,
        reporter: &dyn Reporter,
    ) -> Result<Option<LoadedSet>> {
        let mut encoder = Encoder::new(tokenizer, &self.experiment.train, now)?;
        encoder.reading = self.reading;
        let data = match &self.rows {
            Rows::Source(index) => {
                let found_splits = Splits::find_for(self.reading, &self.experiment, reporter)?;
                let data = found_splits.load_source_val(*index, &encoder, reporter)?;
                if let Some(source_encoder) = found_splits.source_encoder(*index, &encoder)? {
                    encoder = source_encoder;
                }
                data
            }
            Rows::Splits(splits) => self.load_first_of(splits, &encoder, reporter)?,
            Rows::File(file) => Some(self.load_file(file, &encoder, reporter)?),
        };

        let Some(data) = data else { return Ok(None) };
        Ok(Some(LoadedSet { name: self.name.clone(), data: Arc::new(data), encoder: Arc::new(encoder) }))
    }

    fn load_file(&self, file: &SetFile, encoder: &Encoder, reporter: &dyn Reporter) -> Result<Dataset> {
        let SetFile { path, sheet, limit, has_own_columns } = file;
        let mut reader = reader_for(&self.experiment, path).with_sheet(path, sheet.as_deref())?;
        if !has_own_columns && fits_only_usual_columns(path, &reader) {
            reader.columns = None;
        }
        if reader.columns.is_none() {
            reader.columns = self.label_columns(path, sheet.as_deref(), reporter)?;
        }
        Dataset::of_file(path, *limit, &reader, &self.experiment.train, encoder, reporter)
    }

    /// The columns by which one of the set's files is scored on its labels, if it is.
    fn label_columns(&self, file: &Path, sheet: Option<&str>, reporter: &dyn Reporter) -> Result<Option<Columns>> {
        // A literal reading takes the rows as they are, and so looks for no labels.
        let may_have_labels = self.reading == Reading::Careful && !self.experiment.train.objective.writes_replies();
        match &self.read_like {
            Some(experiment) if may_have_labels => columns_for_set(file, sheet, experiment, reporter),
            _ => Ok(None),
        }
    }

    /// Loads the first of `splits` that the experiment has.
    fn load_first_of(&self, splits: &[Split], encoder: &Encoder, reporter: &dyn Reporter) -> Result<Option<Dataset>> {
        let mut experiment = self.experiment.clone();
        let mut reading = self.reading;
        // Whether a folder from outside the experiment has labels depends on the experiment's training rows too.
        if self.read_like.is_some()
            && experiment.train.columns.is_none()
            && let Some(folder) = experiment.data_dir()?.path()
        {
            experiment.train.columns = self.label_columns(Layout::of(folder)?.first_file(), None, reporter)?;
            // The labels are settled, so the splits must not look for any.
            reading = Reading::Literal;
        }

        let found_splits = Splits::find_for(reading, &experiment, reporter)?;
        for &split in splits {
            if let Some(data) = found_splits.load(split, encoder, reporter)? {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }
}

/// The files on this machine from which a set's rows may come. Those of an experiment include its config files.
pub fn set_files(set: &EvalSet) -> Vec<PathBuf> {
    let path = set.settings().path;
    if is_experiment(&path) {
        let Ok(experiment) = Experiment::load(&path) else { return Vec::new() };
        return [experiment.watched(), own_files(&experiment)].concat();
    }

    match Layout::of(&path) {
        Ok(layout) if path.is_dir() => layout.files().cloned().collect(),
        _ => vec![path],
    }
}

/// Whether a set's path is an experiment's folder or its train file, and not data.
fn is_experiment(path: &Path) -> bool {
    let is_yaml = path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml");
    (is_yaml && data_extension(path).is_none()) || find_here(path).is_some()
}

/// Makes an experiment read the file or folder at `path` as it is, in place of its own data.
fn replace_data(experiment: &mut Experiment, path: &Path) {
    experiment.data.seed_path = None;
    experiment.inject.ops.clear();

    let config = &mut experiment.train;
    config.data_dir = Some(DataDir::Path(path.into()));
    config.val_rows = None;
    config.val_size = None;
    // A set is scored by its loss, for which it needs replies.
    if config.objective.writes_replies() {
        config.objective = ObjectiveName::Sft;
    }
}

/// Whether a file can be read by the usual column names, and not by the experiment's `columns`. Those name the columns
/// of its own files, and a general set often has the usual ones.
fn fits_only_usual_columns(path: &Path, reader: &Reader) -> bool {
    if reader.columns.is_none() || !path.is_file() || can_read_first_row(reader, path) {
        return false;
    }
    can_read_first_row(&Reader { columns: None, ..reader.clone() }, path)
}

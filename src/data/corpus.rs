//! An experiment's data: its splits, and their rows as tokens.

use std::{
    fs::File,
    io::Seek,
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::civil::DateTime;

use super::{
    DataWarning, Dataset, Encoder, Reader, Split,
    dataset::Selection,
    layout::{Layout, Shards},
    prepare,
    read::REPORT_EVERY,
    stats::RowCount,
};
use crate::{
    config::Experiment,
    error::{FileResult, Result, input_error},
    files::{Progress, Transfer, digest, file_name},
    model::Tokenizer,
    random::Key,
    text::{display_path, list},
};

/// The files in `data_dir`, prepared first if they come from a seed file.
pub struct Splits<'a> {
    experiment: &'a Experiment,
    /// By [`Split`].
    files: [Option<Shards>; 3],
    /// When `data_dir` is one file: which of its rows are set aside for validation.
    aside: Option<Vec<bool>>,
    /// Keeps another process from preparing other data into the folder meanwhile.
    _lock: Option<File>,
    pub notices: Vec<String>,
    pub warnings: Vec<String>,
}

impl<'a> Splits<'a> {
    pub fn find(experiment: &'a Experiment, progress: Progress) -> Result<Self> {
        let place = experiment.data_dir()?;
        let mut splits = Self {
            experiment,
            files: Default::default(),
            aside: None,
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
        if place.is_dir() {
            let Layout { train, val, test, unread } = Layout::of(place).map_err(|error| error.at_key("data_dir"))?;
            let folder = display_path(&train.name.with_file_name(""));
            splits.files = [Some(train), val, test];
            if !unread.is_empty() && experiment.data.seed_path.is_none() {
                splits
                    .warnings
                    .push(format!("only the train, val and test files in {folder} are read, and not {}", list(unread)));
            }
        } else {
            File::open(place).reading(place).map_err(|error| error.at_key("data_dir"))?;
            let aside = set_aside(place, experiment, progress)?;
            splits.files = [Some(Shards::one(place)), aside.contains(&true).then(|| Shards::one(place)), None];
            splits.aside = Some(aside);
        }
        Ok(splits)
    }

    /// A split's rows, or `None` if it has no file or is limited to none.
    pub fn load(&self, split: Split, encoder: &Encoder, progress: Progress) -> Result<Option<Dataset>> {
        let config = &self.experiment.train;
        let limit = [config.train_rows, config.val_rows, None][split as usize];
        let keep =
            |index: usize| self.aside.as_ref().is_none_or(|aside| aside.get(index) == Some(&(split == Split::Val)));
        let reader = &reader_for(self.experiment, self.experiment.data_dir()?);
        let selection = Selection { reader, encoder, workers: config.dataloader_num_workers, limit, keep: &keep };
        let file = self.files[split as usize].as_ref().filter(|_| limit != Some(0));
        let mut data = file.map(|file| Dataset::load(file, &selection, progress)).transpose()?;
        if let Some(data) = &mut data {
            data.part = self.aside.as_ref().map(|_| split.name());
        }
        Ok(data)
    }
}

impl Dataset {
    /// Every row of a file.
    pub fn of_file(path: &Path, experiment: &Experiment, encoder: &Encoder, progress: Progress) -> Result<Self> {
        let reader = &reader_for(experiment, path);
        let workers = experiment.train.dataloader_num_workers;
        Self::load(&Shards::one(path), &Selection { reader, encoder, workers, limit: None, keep: &|_| true }, progress)
    }
}

/// `columns` is for the seed file: prepared files have the usual names.
fn reader_for(experiment: &Experiment, path: &Path) -> Reader {
    let config = &experiment.train;
    let is_prepared =
        experiment.data.seed_path.is_some() && config.data_dir.as_ref().is_some_and(|folder| path.starts_with(folder));
    Reader { columns: config.columns.clone().filter(|_| !is_prepared), ..Reader::new(config) }
}

/// The files of the user's own splits, as they are there now, and the folders whose times tell when one comes or goes.
/// The experiment's own folder changes for other reasons too, and prepared files follow from its inputs.
pub fn own_files(experiment: &Experiment) -> Vec<PathBuf> {
    match experiment.train.data_dir.as_ref().filter(|_| experiment.data.seed_path.is_none()) {
        Some(place) if place.is_dir() => {
            let folders = Layout::folders(place).into_iter().filter(|folder| *folder != experiment.root);
            folders.chain(Layout::of(place).into_iter().flat_map(Layout::files)).collect()
        }
        file => file.cloned().into_iter().collect(),
    }
}

/// A hash of the user's own files that an experiment's tokens come from.
pub fn fingerprint(experiment: &Experiment) -> Result<String> {
    let mut files = experiment.inputs();
    match experiment.data_dir()? {
        _ if experiment.data.seed_path.is_some() => {}
        folder if folder.is_dir() => {
            let Layout { train, val, .. } = Layout::of(folder)?;
            files.extend([train].iter().chain(&val).flat_map(|shards| &shards.files).cloned());
        }
        file => files.push(file.into()),
    }
    digest(files)
}

/// For each row of a single file, whether it is for validation: a seeded share, but never all.
fn set_aside(file: &Path, experiment: &Experiment, progress: Progress) -> Result<Vec<bool>> {
    let mut rows = 0;
    Reader::new(&experiment.train).read(file, &mut |_, share| {
        rows += 1;
        if rows % REPORT_EVERY == 0 {
            progress(Transfer::share(format!("counting the rows of {}", file_name(file)), share))?;
        }
        Ok(true)
    })?;
    let share = if experiment.train.val_rows == Some(0) { 0.0 } else { experiment.train.val_share };
    let count = ((rows as f64 * share).ceil() as usize).min(rows.max(1) - 1);
    let mut aside: Vec<_> = (0..rows).map(|index| index < count).collect();
    Key(experiment.data.random_seed).named("validation").draws().shuffle(&mut aside);
    Ok(aside)
}

/// What a run trains and evaluates on.
pub struct Corpus {
    pub encoder: Arc<Encoder>,
    pub train: Dataset,
    pub val: Option<Dataset>,
    /// The time that the chat template was told.
    pub now: DateTime,
    /// Of the train and validation files.
    pub hash: String,
    /// What was done, and what went differently than a user may assume.
    pub notices: Vec<String>,
    /// The text of each of `data_warnings`.
    pub warnings: Vec<String>,
    #[allow(dead_code)]
    pub data_warnings: Vec<DataWarning>,
    /// Prepared files, held open: a run keeps a copy of what was read, whatever is prepared there later.
    prepared: Vec<(String, File)>,
}

impl Corpus {
    pub fn load(
        experiment: &Experiment,
        tokenizer: &Arc<Tokenizer>,
        now: DateTime,
        progress: Progress,
    ) -> Result<Self> {
        let encoder = Arc::new(Encoder::new(tokenizer, &experiment.train, now)?);
        let splits = Splits::find(experiment, progress)?;
        let train = splits.load(Split::Train, &encoder, progress)?;
        let train = train
            .ok_or_else(|| input_error!("`train_rows` is 0, which leaves nothing to train").at_key("train_rows"))?;
        let val = splits.load(Split::Val, &encoder, progress)?;
        let read = splits
            .files
            .iter()
            .take(if val.is_some() && splits.aside.is_none() { 2 } else { 1 })
            .flatten()
            .flat_map(|shards| &shards.files);
        let held = splits
            .files
            .iter()
            .flatten()
            .flat_map(|shards| &shards.files)
            .filter(|_| experiment.data.seed_path.is_some());
        let prepared =
            held.map(|path| Ok((file_name(path), File::open(path).reading(path)?))).collect::<Result<_>>()?;
        let notices = splits.notices.clone();
        let mut data_warnings: Vec<_> = splits.warnings.iter().cloned().map(DataWarning::Files).collect();
        data_warnings.extend(train.stats.data_warnings("train"));
        if let Some(val) = &val {
            data_warnings.extend(val.stats.data_warnings("val"));
            if let count @ 1.. = val.overlap(&train) {
                data_warnings.push(DataWarning::AlsoInTrain(RowCount { count, split: "val".into() }));
            }
        }
        let warnings = data_warnings.iter().map(DataWarning::to_string).collect();
        Ok(Self { hash: digest(read)?, encoder, train, val, now, notices, warnings, data_warnings, prepared })
    }

    /// Copies the prepared files, if there are any, into a new folder.
    pub fn copy_prepared(&self, folder: &Path) -> Result<()> {
        self.prepared.iter().try_for_each(|(name, file)| {
            let (mut file, copy) = (file, folder.join(name));
            let mut write = || {
                std::fs::create_dir_all(folder)?;
                file.rewind()?;
                let mut copy = File::create(&copy)?;
                std::io::copy(&mut file, &mut copy).and_then(|_| copy.sync_all())
            };
            write().writing(&copy)
        })
    }
}

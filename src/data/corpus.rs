//! An experiment's data: which files are its splits, and their rows as tokens.

use std::{
    fs::File,
    io::Seek,
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::civil::DateTime;

use super::{Dataset, Encoder, Reader, dataset::Selection, prepare};
use crate::{
    config::Experiment,
    error::{FileResult, Result, bad},
    files::{self, Progress, digest, file_name},
    model::Lexicon,
    random::Key,
    text::{list, near, plural},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Val,
    Test,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    /// What its files may be called. The first is its own name.
    fn stems(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train"],
            Self::Val => &["val", "valid", "validation", "dev"],
            Self::Test => &["test"],
        }
    }

    pub fn name(self) -> &'static str {
        self.stems()[0]
    }
}

/// The files in `data_dir`, prepared first if they come from a seed file.
pub struct Splits<'a> {
    experiment: &'a Experiment,
    /// By [`Split`].
    files: [Option<PathBuf>; 3],
    /// When `data_dir` is one file: which of its rows are set aside for validation.
    aside: Option<Vec<bool>>,
    /// Keeps another process from preparing other data into the folder meanwhile.
    _lock: Option<File>,
    pub notices: Vec<String>,
}

impl<'a> Splits<'a> {
    pub fn find(experiment: &'a Experiment) -> Result<Self> {
        let place = experiment.data_dir()?;
        let (outcome, _lock) = experiment.data.seed_path.as_ref().map(|_| prepare(experiment)).transpose()?.unzip();
        let notices = outcome.iter().filter(|outcome| outcome.written).map(ToString::to_string).collect();
        if outcome.is_none() && !experiment.inject.ops.is_empty() {
            return Err(bad!("inject's `ops` work on a seed file, and data.yaml has no `seed_path`").at_key("ops"));
        }
        let (files, aside) = if place.is_dir() {
            let entries = files::entries(place)?;
            let [train, val, test] = Split::ALL.map(|split| file_for(split, &entries));
            let Some(train) = train? else {
                let found = list(entries.iter().map(|entry| file_name(entry)));
                return Err(bad!(
                    "{} has no train file, such as train.jsonl or train.csv; it has {found}",
                    near(place)
                )
                .at_key("data_dir"));
            };
            ([Some(train), val?, test?], None)
        } else {
            File::open(place).reading(place).map_err(|error| error.at_key("data_dir"))?;
            let aside = set_aside(place, experiment)?;
            ([Some(place.into()), aside.contains(&true).then(|| place.into()), None], Some(aside))
        };
        Ok(Self { experiment, files, aside, _lock, notices })
    }

    /// A split's rows, or `None` if it has no file or is limited to none.
    pub fn load(&self, split: Split, encoder: &Encoder, progress: Progress) -> Result<Option<Dataset>> {
        let config = &self.experiment.train;
        let limit = [config.train_rows, config.val_rows, None][split as usize];
        let keep =
            |index: usize| self.aside.as_ref().is_none_or(|aside| aside.get(index) == Some(&(split == Split::Val)));
        // `columns` is for the seed file: prepared files have the usual names.
        let columns = config.columns.clone().filter(|_| self.experiment.data.seed_path.is_none());
        let selection = Selection {
            reader: &Reader { columns, ..Reader::new(config) },
            encoder,
            workers: config.dataloader_num_workers,
            limit,
            keep: &keep,
        };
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
        let reader = &Reader::new(&experiment.train);
        let workers = experiment.train.dataloader_num_workers;
        Self::load(path, &Selection { reader, encoder, workers, limit: None, keep: &|_| true }, progress)
    }
}

fn file_for(split: Split, entries: &[PathBuf]) -> Result<Option<PathBuf>> {
    let named = |path: &&PathBuf| {
        // The hub's Parquet files are named like train-00000-of-00001.
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        Reader::ending(path).is_some() && split.stems().contains(&stem.split("-0").next().unwrap_or_default())
    };
    match &entries.iter().filter(named).collect::<Vec<_>>()[..] {
        several @ [first, _, ..] => {
            let folder = near(&first.with_file_name(""));
            let names = list(several.iter().map(|path| file_name(path)));
            Err(bad!("{folder} has several {} files, {names}; keep one", split.name()).at_key("data_dir"))
        }
        found => Ok(found.first().map(|path| path.to_path_buf())),
    }
}

/// For each row of a single file, whether it is for validation: a seeded share, but never all.
fn set_aside(file: &Path, experiment: &Experiment) -> Result<Vec<bool>> {
    let mut rows = 0;
    Reader::new(&experiment.train).read(file, &mut |_, _| {
        rows += 1;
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
    pub warnings: Vec<String>,
    /// Prepared files, held open: a run keeps a copy of what was read, whatever is prepared there later.
    prepared: Vec<(String, File)>,
}

impl Corpus {
    pub fn load(experiment: &Experiment, lexicon: &Arc<Lexicon>, now: DateTime, progress: Progress) -> Result<Self> {
        let encoder = Arc::new(Encoder::new(lexicon, &experiment.train, now)?);
        let splits = Splits::find(experiment)?;
        let train = splits.load(Split::Train, &encoder, progress)?;
        let train =
            train.ok_or_else(|| bad!("`train_rows` is 0, which leaves nothing to train").at_key("train_rows"))?;
        let val = splits.load(Split::Val, &encoder, progress)?;
        let read = [Some(&train.path), val.as_ref().map(|val| &val.path).filter(|path| **path != train.path)];
        let held = splits.files.iter().flatten().filter(|_| experiment.data.seed_path.is_some());
        let prepared =
            held.map(|path| Ok((file_name(path), File::open(path).reading(path)?))).collect::<Result<_>>()?;
        let notices = splits.notices.clone();
        let mut warnings = train.stats.warnings("train");
        if let Some(val) = &val {
            warnings.extend(val.stats.warnings("val"));
            warnings.extend(
                Some(val.overlap(&train))
                    .filter(|&both| both > 0)
                    .map(|both| format!("{} also in train", plural(both, "val row"))),
            );
        }
        Ok(Self { hash: digest(read.into_iter().flatten())?, encoder, train, val, now, notices, warnings, prepared })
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

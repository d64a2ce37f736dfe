//! Decides which rows are an experiment's train, validation and test splits, and loads them.
//!
//! Each source in `data_dir` is a folder with files for each split, a data set on the hub, or one file of which some rows
//! are set aside for validation. If there is a seed file, the folder is prepared from it first.

use std::{
    fs::File,
    ops::ControlFlow,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;

use super::{
    DataRow, Dataset, Encoder, Reader, Split,
    holdout::RowDraws,
    hub_dataset,
    labels::LabelCounter,
    layout::{Layout, Shards},
    load::SourceLoader,
    prepare,
};
use crate::{
    config::{Amount, DataDir, DataSource, Experiment, TrainConfig},
    error::{FileResult, Result, bail, input_error},
    files::digest,
    random::Key,
    report::Reporter,
    text::{display_path, list},
};

/// The files of an experiment's splits, which have been found but not yet loaded.
pub struct Splits<'a> {
    pub experiment: &'a Experiment,
    sources: Vec<FoundSource>,
    /// The version of each file from before it was first read.
    versions: Vec<(PathBuf, Option<FileVersion>)>,
    /// Keeps other processes from preparing other data in the folder while this exists.
    _lock: Option<File>,
    /// The commit of each source that is on the hub, by its index in `data_dir`.
    pub revisions: IndexMap<usize, String>,
    /// Warnings from `prepare`, and about files that are not read.
    pub warnings: Vec<String>,
}

struct FoundSource {
    settings: DataSource,
    reader: Reader,
    train: Shards,
    val: Option<Shards>,
    test: Option<Shards>,
    /// Whether some of its training rows are set aside for validation even without `val_size`.
    gives_val_rows: bool,
    /// If rows of `train` may be set aside for validation, whether each is.
    is_validation: Option<Vec<bool>>,
}

impl FoundSource {
    fn files(&self, split: Split) -> Option<&Shards> {
        match (split, &self.is_validation) {
            (Split::Train, _) => Some(&self.train),
            (Split::Val, Some(chosen)) => chosen.contains(&true).then_some(&self.train),
            (Split::Val, None) => self.val.as_ref(),
            (Split::Test, _) => self.test.as_ref(),
        }
    }

    /// Whether a split's rows are in the training files.
    fn reads_train_files(&self, split: Split) -> bool {
        split == Split::Train || split == Split::Val && self.is_validation.is_some()
    }

    /// How many rows of a split's files are looked at.
    fn rows_read(&self, split: Split) -> usize {
        self.settings.rows.filter(|_| self.reads_train_files(split)).map_or(usize::MAX, usize::from)
    }

    fn has_row(&self, split: Split, index: usize) -> bool {
        let chosen = self.is_validation.as_ref().filter(|_| split != Split::Test);
        index < self.rows_read(split) && chosen.is_none_or(|chosen| chosen.get(index) == Some(&(split == Split::Val)))
    }

    fn draws(&self, experiment: &Experiment, reporter: &dyn Reporter) -> Result<RowDraws> {
        RowDraws::of(&self.train, &self.reader, self.rows_read(Split::Train), experiment, reporter)
    }

    /// The line of each row of the training files that is looked at, bad ones too.
    fn lines(&self) -> Result<Vec<usize>> {
        let limit = self.rows_read(Split::Train);
        let mut lines = Vec::new();
        for file in &self.train.files {
            self.reader.read(file, &mut |row, _| {
                lines.push(match row {
                    Ok(row) => row.line,
                    Err(error) => error.location().and_then(|(_, line)| line).unwrap_or(0),
                });
                Ok(lines.len() < limit)
            })?;
        }
        lines.truncate(limit);
        Ok(lines)
    }
}

impl<'a> Splits<'a> {
    /// Finds the splits in `data_dir`. With a seed file, this writes them there if they are missing or stale.
    pub fn find(experiment: &'a Experiment, reporter: &dyn Reporter) -> Result<Self> {
        let data_dir = experiment.data_dir()?;
        let mut splits = Self {
            experiment,
            sources: Vec::new(),
            versions: Vec::new(),
            _lock: None,
            revisions: IndexMap::new(),
            warnings: Vec::new(),
        };
        if experiment.data.seed_path.is_some() {
            let (outcome, lock) = prepare(experiment, reporter)?;
            if outcome.written {
                reporter.note(&outcome.to_string());
            }
            splits.warnings = outcome.warnings;
            splits._lock = Some(lock);
        } else if !experiment.inject.ops.is_empty() {
            return Err(
                input_error!("the `ops` in inject.yaml add noise to a file of clean sentences; name that file as `seed_path` in data.yaml").at_key("ops")
            );
        }
        for (index, settings) in data_dir.sources().into_iter().enumerate() {
            let key =
                if matches!(data_dir, DataDir::Path(_)) { "data_dir".into() } else { format!("data_dir.{index}") };
            let source = splits.find_source(settings, reporter).map_err(|error| error.at_key(key))?;
            splits.sources.push(source);
        }
        splits.versions = splits.files().map(|file| (file.clone(), version_of(file))).collect();
        splits.set_rows_aside(reporter)?;
        Ok(splits)
    }

    fn find_source(&mut self, settings: DataSource, reporter: &dyn Reporter) -> Result<FoundSource> {
        let (config, path) = (&self.experiment.train, &settings.path);
        let is_for_hub = [&settings.subset, &settings.split, &settings.val_split, &settings.revision];
        let (train, val, test, gives_val_rows) = if let Some(id) = settings.hub_id() {
            let wants_val = config.val_rows != Some(0) && config.val_size.is_none() && settings.val_path.is_none();
            let files = hub_dataset::fetch(&id, &settings, wants_val, reporter)?;
            self.revisions.insert(self.sources.len(), files.commit);
            let gives_val_rows = wants_val && files.val.is_none();
            (files.train, files.val, None, gives_val_rows)
        } else if is_for_hub.iter().any(|key| key.is_some()) || !settings.data_files.is_empty() {
            bail!(
                "{} is not a data set on the hub, so it takes no `subset`, `split`, `val_split`, `data_files` or `revision`",
                display_path(path)
            );
        } else if path.is_dir() {
            let Layout { train, val, test, unread_files } = Layout::of(path)?;
            if !unread_files.is_empty() && self.experiment.data.seed_path.is_none() {
                let (folder, unread) = (display_path(&train.name.with_file_name("")), list(unread_files));
                self.warnings
                    .push(format!("only the train, val and test files in {folder} are read, and not {unread}"));
            }
            (train, val, test, false)
        } else {
            File::open(path).reading(path)?;
            (Shards::one(path), None, None, true)
        };
        let val = settings.val_path.as_deref().map(Shards::one).or(val);
        let gives_val_rows = gives_val_rows && val.is_none();
        let mut reader = reader_for(self.experiment, path);
        reader.columns = settings.columns.clone().or(reader.columns);
        Ok(FoundSource { settings, reader, train, val, test, gives_val_rows, is_validation: None })
    }

    /// Chooses the training rows that are for validation.
    fn set_rows_aside(&mut self, reporter: &dyn Reporter) -> Result<()> {
        let experiment = self.experiment;
        if let Some(size) = self.exact_val_size() {
            let draws = self.sources.iter().map(|source| source.draws(experiment, reporter));
            let chosen = RowDraws::exactly(&draws.collect::<Result<Vec<_>>>()?, size)?;
            self.sources.iter_mut().zip(chosen).for_each(|(source, chosen)| source.is_validation = Some(chosen));
            return Ok(());
        }
        for source in self.sources.iter_mut().filter(|source| source.gives_val_rows) {
            source.is_validation = Some(source.draws(experiment, reporter)?.by_chance(experiment));
        }
        Ok(())
    }

    /// The files of all the splits.
    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let shards =
            self.sources.iter().flat_map(|source| [&source.train].into_iter().chain(&source.val).chain(&source.test));
        shards.flat_map(|shards| &shards.files)
    }

    /// Chooses anew the validation rows of each source that gives `val_share` of its rows. `choose` is given the line of
    /// each row, and says whether each is held out. A row for which it says nothing is in neither split.
    pub fn replace_holdout(&mut self, choose: impl Fn(&[usize]) -> Vec<bool>) -> Result<()> {
        if self.exact_val_size().is_some() {
            return Ok(());
        }
        for source in self.sources.iter_mut().filter(|source| source.gives_val_rows) {
            source.is_validation = Some(choose(&source.lines()?));
        }
        Ok(())
    }

    /// The config's `val_size`, unless there are to be no validation rows.
    fn exact_val_size(&self) -> Option<Amount> {
        let config = &self.experiment.train;
        if config.val_rows == Some(0) { None } else { config.val_size }
    }

    /// The SHA-256 of each source's train files, and with `has_val` of its validation files after them. Runs store it.
    pub fn hash(&self, has_val: bool) -> Result<String> {
        let shards = self.sources.iter().flat_map(|source| {
            [&source.train].into_iter().chain(source.val.as_ref().filter(|_| has_val && source.is_validation.is_none()))
        });
        digest(shards.flat_map(|shards| &shards.files))
    }

    /// Fails if a file has been written to or replaced since it was found, as its rows and its hash may then disagree.
    pub(super) fn ensure_unchanged(&self) -> Result<()> {
        match self.versions.iter().find(|(file, version)| version_of(file) != *version) {
            Some((file, _)) => {
                bail!("{} changed while it was being read; try again once it is saved", display_path(file))
            }
            None => Ok(()),
        }
    }

    /// The [`DataRow::id`] of each training row, without tokenizing any.
    pub fn train_row_ids(&self) -> Result<Vec<u64>> {
        let mut ids = Vec::new();
        self.visit_train_rows(|row| {
            ids.push(row.id());
            ControlFlow::Continue(())
        })?;
        Ok(ids)
    }

    /// The labels that the training rows' completions are, if they are labels. No row is tokenized.
    pub fn train_labels(&self) -> Result<Vec<String>> {
        let mut counter = LabelCounter::default();
        self.visit_train_rows(|row| {
            counter.add(row);
            if counter.may_be_labels() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;

        let (counts, unread_column) = counter.finish();
        Ok(if unread_column.is_none() { counts.into_keys().collect() } else { Vec::new() })
    }

    /// Calls `visit` with each good training row, until it breaks.
    fn visit_train_rows(&self, mut visit: impl FnMut(&DataRow) -> ControlFlow<()>) -> Result<()> {
        let mut rows_left = self.experiment.train.train_rows.unwrap_or(usize::MAX);
        for source in &self.sources {
            let mut index = 0;
            for file in &source.train.files {
                if rows_left == 0 {
                    return Ok(());
                }
                source.reader.read(file, &mut |row, _| {
                    if let Ok(row) = row
                        && source.has_row(Split::Train, index)
                    {
                        rows_left = if visit(&row).is_break() { 0 } else { rows_left - 1 };
                    }
                    index += 1;
                    Ok(rows_left > 0)
                })?;
            }
        }
        Ok(())
    }

    /// Loads a split, or gives `None` if it has no file or the config limits it to no rows.
    pub fn load(&self, split: Split, encoder: &Encoder, reporter: &dyn Reporter) -> Result<Option<Dataset>> {
        self.load_with_parts(split, encoder, &mut [], reporter)
    }

    /// Loads one source's rows of the validation split, or gives `None` if it has none.
    pub(super) fn load_source_val(
        &self,
        source: usize,
        encoder: &Encoder,
        reporter: &dyn Reporter,
    ) -> Result<Option<Dataset>> {
        let (_, by_source) = self.load_val_by_source(encoder, reporter)?;
        Ok(by_source.into_iter().nth(source).flatten())
    }

    /// Loads the validation split. If there are several sources, it also gives each one's rows as a dataset of their
    /// own, or `None` for a source that has no sequence in the split.
    pub(super) fn load_val_by_source(
        &self,
        encoder: &Encoder,
        reporter: &dyn Reporter,
    ) -> Result<(Option<Dataset>, Vec<Option<Dataset>>)> {
        let count = if self.sources.len() > 1 { self.sources.len() } else { 0 };
        let mut parts: Vec<_> = (0..count).map(|_| Dataset::for_sources(1)).collect();
        let whole = self.load_with_parts(Split::Val, encoder, &mut parts, reporter)?;
        let parts = parts.into_iter().map(|part| (part.stats.sequences > 0).then(|| part.finish()).transpose());
        Ok((whole, parts.collect::<Result<_>>()?))
    }

    /// Loads a split, and also adds each source's rows to the one of `parts` that has its index, if there is one.
    /// `train_rows` limits all the sources together, and `val_rows` each.
    fn load_with_parts(
        &self,
        split: Split,
        encoder: &Encoder,
        parts: &mut [Dataset],
        reporter: &dyn Reporter,
    ) -> Result<Option<Dataset>> {
        let (config, mut whole) = (&self.experiment.train, Dataset::for_sources(self.sources.len()));
        for (index, source) in self.sources.iter().enumerate() {
            let limit = match split {
                Split::Train => config.train_rows.map(|rows| rows.saturating_sub(whole.stats.rows)),
                Split::Val => config.val_rows,
                Split::Test => None,
            };
            let Some(shards) = source.files(split).filter(|_| limit != Some(0)) else { continue };
            let own_encoder = self.own_encoder(index, encoder)?;
            let weight = source.settings.weight.filter(|_| split == Split::Train);
            let loader = SourceLoader {
                index,
                shards,
                reader: &source.reader,
                encoder: own_encoder.as_ref().unwrap_or(encoder),
                workers: config.dataloader_num_workers,
                limit: limit.unwrap_or(usize::MAX),
                rows_read: source.rows_read(split),
                keep: &|row| source.has_row(split, row),
                weight: weight.map(|weight| (weight, Key(self.experiment.data.random_seed).named("weight"))),
            };
            let mut datasets: Vec<_> = [&mut whole].into_iter().chain(parts.get_mut(index)).collect();
            Dataset::add_source(&mut datasets, &loader, reporter)?;
            if source.is_validation.is_some() && split != Split::Test {
                datasets.into_iter().for_each(|data| data.part = Some(split.name().into()));
            }
        }
        (!whole.sources.is_empty()).then(|| whole.finish()).transpose()
    }

    /// The encoder of a source that has a system prompt of its own.
    pub(super) fn own_encoder(&self, source: usize, usual: &Encoder) -> Result<Option<Encoder>> {
        let Some(system_prompt) = self.sources[source].settings.system_prompt.clone() else { return Ok(None) };
        let config = TrainConfig { system_prompt, ..self.experiment.train.clone() };
        Encoder::new(&usual.tokenizer, &config, usual.now).map(Some)
    }
}

impl Dataset {
    /// Loads the rows of any file, up to `limit`, with the experiment's settings for reading.
    pub fn of_file(
        path: &Path,
        limit: Option<usize>,
        experiment: &Experiment,
        encoder: &Encoder,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let loader = SourceLoader {
            index: 0,
            shards: &Shards::one(path),
            reader: &reader_for(experiment, path),
            encoder,
            workers: experiment.train.dataloader_num_workers,
            limit: limit.unwrap_or(usize::MAX),
            rows_read: usize::MAX,
            keep: &|_| true,
            weight: None,
        };
        let mut data = Self::for_sources(1);
        Self::add_source(&mut [&mut data], &loader, reporter)?;
        data.finish()
    }
}

/// A reader for `path`. It ignores `columns` for prepared files, which always have the usual column names.
fn reader_for(experiment: &Experiment, path: &Path) -> Reader {
    let config = &experiment.train;
    let folder = config.data_dir.as_ref().and_then(DataDir::path);
    let is_prepared = experiment.data.seed_path.is_some() && folder.is_some_and(|folder| path.starts_with(folder));
    Reader { columns: config.columns.clone().filter(|_| !is_prepared), ..Reader::new(config) }
}

/// A regular file's inode, size, and the time of its last change.
type FileVersion = (u64, u64, i64, i64);

fn version_of(file: &Path) -> Option<FileVersion> {
    let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
    Some((metadata.ino(), metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
}

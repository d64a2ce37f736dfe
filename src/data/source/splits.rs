//! Decides which rows of an experiment's sources are its train, validation and test splits.
//!
//! If there is a seed file, the folder in `data_dir` is prepared from it first. `split_rows` loads the rows.

use std::{
    fs::File,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;

use super::{
    found_source::FoundSource,
    holdout::RowDraws,
    implied_columns::{describe_implied, implied_columns},
    shards::Split,
};
use crate::{
    config::{Amount, DataDir, DataSource, Experiment, ObjectiveName},
    data::{
        general,
        noise::{PreparedFolder, prepare},
        read::Reader,
        reading::Reading,
    },
    error::{Result, bail, input_error},
    files::digest,
    report::Reporter,
    text::display_path,
};

/// The splits whose files count in [`Splits::hash`].
#[derive(Clone, Copy, PartialEq)]
pub enum HashedSplits {
    Train,
    TrainAndVal,
}

/// The files from which a source takes its training rows, and perhaps those for validation.
pub struct TrainingFiles<'a> {
    pub files: &'a [PathBuf],
    pub reader: &'a Reader,
    /// How many of their rows are looked at, bad ones too.
    pub rows_read: usize,
    /// Whether each row is set aside, if any may be. A row past its end is in neither split.
    pub is_validation: Option<&'a mut Vec<bool>>,
}

/// The files of an experiment's splits, which have been found but not yet loaded.
pub struct Splits<'a> {
    pub experiment: &'a Experiment,
    /// As [`DataDir::source_set_names`] gives them.
    pub source_set_names: Vec<String>,
    pub(super) sources: Vec<FoundSource>,
    /// The stamp of each file from before it was first read.
    stamps: IndexMap<PathBuf, Option<FileStamp>>,
    /// Keeps other processes from preparing other data in the folder while this exists.
    _lock: Option<File>,
    /// The commit of each source that is on the hub, by its index in `data_dir`.
    pub revisions: IndexMap<usize, String>,
    /// Warnings from `prepare`, and about files that are not read.
    pub warnings: Vec<String>,
}

impl<'a> Splits<'a> {
    /// Finds the splits in `data_dir`. With a seed file, this writes them there if they are missing or stale.
    pub fn find(experiment: &'a Experiment, reporter: &dyn Reporter) -> Result<Self> {
        Self::find_for(Reading::Careful, experiment, reporter)
    }

    /// Finds the splits as [`Self::find`] does, for either way of reading them.
    /// A careful reading trains the labels that a file has beside its texts, and a literal one takes rows as they are.
    pub fn find_for(reading: Reading, experiment: &'a Experiment, reporter: &dyn Reporter) -> Result<Self> {
        let data_dir = if experiment.train.trains_on_general_prompts() {
            DataDir::Path(general::folder()?)
        } else {
            experiment.data_dir()?.clone()
        };
        let mut splits = Self {
            experiment,
            source_set_names: data_dir.source_set_names(),
            sources: Vec::new(),
            stamps: IndexMap::new(),
            _lock: None,
            revisions: IndexMap::new(),
            warnings: Vec::new(),
        };

        if experiment.data.seed_path.is_some() {
            splits.prepare_folder(reporter)?;
        } else if !experiment.inject.ops.is_empty() {
            let error = input_error!(
                "the `ops` in inject.yaml add noise to a file of clean sentences; name that file as `seed_path` in data.yaml"
            );
            return Err(error.at_key("ops"));
        }

        for (index, settings) in data_dir.sources().into_iter().enumerate() {
            splits.add_source(settings, reporter).map_err(|error| error.at_key(source_key(&data_dir, index)))?;
        }
        // The stamps are taken before the first reading of the files.
        splits.stamps = splits.files().map(|file| (file.clone(), FileStamp::of(file))).collect();
        // Labels are found before any row is set aside, since that goes by a hash of the row as it is read.
        if reading == Reading::Careful && experiment.train.objective == ObjectiveName::Sft {
            splits.find_labels()?;
        }
        splits.set_rows_aside(reporter)?;
        Ok(splits)
    }

    fn prepare_folder(&mut self, reporter: &dyn Reporter) -> Result<()> {
        let PreparedFolder { outcome, lock } = prepare(self.experiment, reporter)?;
        if outcome.written {
            reporter.note(&outcome.to_string());
        }
        self.warnings = outcome.warnings;
        self._lock = Some(lock);
        Ok(())
    }

    fn add_source(&mut self, settings: DataSource, reporter: &dyn Reporter) -> Result<()> {
        let source = FoundSource::find(settings, self.experiment, reporter)?;
        if let Some(commit) = &source.files.commit {
            self.revisions.insert(self.sources.len(), commit.clone());
        }
        if let Some(warning) = &source.files.warning {
            self.warnings.push(warning.clone());
        }
        self.sources.push(source);
        Ok(())
    }

    /// Gives the columns that its first file implies to each source for which the config names none.
    fn find_labels(&mut self) -> Result<()> {
        for source in &mut self.sources {
            if source.reader.columns.is_some() {
                continue;
            }
            let Some(file) = source.files.train.files.first() else { continue };
            let Some(columns) = implied_columns(file, &source.reader)? else { continue };

            self.warnings.push(describe_implied(&source.settings.path, &columns));
            source.reader.columns = Some(columns);
        }
        Ok(())
    }

    /// Chooses the training rows that are for validation.
    fn set_rows_aside(&mut self, reporter: &dyn Reporter) -> Result<()> {
        if let Some(size) = self.exact_val_size() {
            return self.set_exactly_aside(size, reporter);
        }

        for source in &mut self.sources {
            if source.files.sets_rows_aside {
                let draws = source.draws(self.experiment, reporter)?;
                source.is_validation = Some(draws.by_chance(&self.experiment.train));
            }
        }
        Ok(())
    }

    /// Chooses `size` rows for validation among the training rows of all the sources.
    fn set_exactly_aside(&mut self, size: Amount, reporter: &dyn Reporter) -> Result<()> {
        let mut draws = Vec::new();
        for source in &self.sources {
            draws.push(source.draws(self.experiment, reporter)?);
        }

        let chosen = RowDraws::exactly(&draws, size)?;
        for (source, is_validation) in self.sources.iter_mut().zip(chosen) {
            source.is_validation = Some(is_validation);
        }
        Ok(())
    }

    /// Leaves out the files for which `keep` does not hold, and reads none of the rest as a document. That gives the
    /// splits of a run whose release read fewer kinds of file.
    pub fn keep_only_files(&mut self, keep: impl Fn(&Path) -> bool, reporter: &dyn Reporter) -> Result<()> {
        let has_documents = self.sources.iter().any(|source| !source.reader.document_folders.is_empty());
        if !has_documents && self.files().all(|file| keep(file)) {
            return Ok(());
        }

        for source in &mut self.sources {
            source.reader.document_folders.clear();
            source.files.train.retain(&keep);
            for held_out in [&mut source.files.val, &mut source.files.test] {
                if let Some(shards) = held_out {
                    shards.retain(&keep);
                }
                held_out.take_if(|shards| shards.files.is_empty());
            }
        }
        self.set_rows_aside(reporter)
    }

    /// Each source's training files, through which a caller can choose other rows for validation.
    pub fn training_files(&mut self) -> Vec<TrainingFiles<'_>> {
        let mut all = Vec::new();
        for source in &mut self.sources {
            let rows_read = source.rows_read(Split::Train);
            let is_validation = source.is_validation.as_mut();
            all.push(TrainingFiles {
                files: &source.files.train.files,
                reader: &source.reader,
                rows_read,
                is_validation,
            });
        }
        all
    }

    /// The config's `val_size`, unless there are to be no validation rows.
    pub fn exact_val_size(&self) -> Option<Amount> {
        let config = &self.experiment.train;
        if config.val_rows == Some(0) { None } else { config.val_size }
    }

    /// The files of all the splits.
    pub(in crate::data) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.sources.iter().flat_map(|source| source.files.all())
    }

    /// The SHA-256 of each source's train files, and of its validation files after them if they count. Runs store it.
    pub fn hash(&self, hashed: HashedSplits) -> Result<String> {
        let mut files = Vec::new();
        for source in &self.sources {
            files.extend(&source.files.train.files);
            let takes_val_from_train = source.is_validation.is_some();
            if hashed == HashedSplits::TrainAndVal
                && !takes_val_from_train
                && let Some(val) = &source.files.val
            {
                files.extend(&val.files);
            }
        }
        digest(files)
    }

    /// Fails if a file has been written to or replaced since it was found, as its rows and its hash may then disagree.
    pub(in crate::data) fn ensure_unchanged(&self) -> Result<()> {
        for (file, stamp) in &self.stamps {
            if FileStamp::of(file) != *stamp {
                bail!("{} changed while it was being read; try again once it is saved", display_path(file));
            }
        }
        Ok(())
    }
}

/// The config key of the source with this index.
fn source_key(data_dir: &DataDir, index: usize) -> String {
    match data_dir {
        DataDir::Path(_) => "data_dir".into(),
        _ => format!("data_dir.{index}"),
    }
}

/// What changes when a regular file is written to or replaced.
#[derive(PartialEq)]
struct FileStamp {
    inode: u64,
    size: u64,
    modified_seconds: i64,
    modified_nanoseconds: i64,
}

impl FileStamp {
    fn of(file: &Path) -> Option<Self> {
        let metadata = file.metadata().ok()?;
        if !metadata.is_file() {
            return None;
        }
        Some(Self {
            inode: metadata.ino(),
            size: metadata.len(),
            modified_seconds: metadata.mtime(),
            modified_nanoseconds: metadata.mtime_nsec(),
        })
    }
}

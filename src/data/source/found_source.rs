//! Finds the files of one source in `data_dir`, and says which of their rows are in each split.
//!
//! A source is a folder with files for each split, a data set on the hub, or one file of which some rows are set aside
//! for validation.

use std::{
    fs::File,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Arc,
};

use indexmap::IndexMap;

use super::{
    holdout::RowDraws,
    hub::{self, HubSplits},
    layout::Layout,
    named_splits::{NamedSplits, takes_from},
    shards::{Shards, Split},
    slices::Slice,
};
use crate::{
    config::{DataDir, DataSource, Experiment},
    data::{
        read::{Declared, Reader, Replies},
        row::Record,
    },
    error::{FileResult, Result, bail},
    files::HubKind,
    report::Reporter,
    text::{display_path, list},
};

/// A source whose files have been found, but not yet loaded.
pub(super) struct FoundSource {
    pub settings: DataSource,
    pub reader: Reader,
    pub files: SourceFiles,
    /// If rows of its training files may be set aside for validation, whether each is.
    pub is_validation: Option<Vec<bool>>,
}

/// The files of a source's splits, and what was learnt while finding them.
pub(super) struct SourceFiles {
    pub train: Shards,
    pub val: Option<Shards>,
    pub test: Option<Shards>,
    /// Whether some of the training rows are set aside for validation even without `val_size`.
    pub sets_rows_aside: bool,
    /// How the card of a data set on the hub says that its files are read.
    declared: Arc<Declared>,
    /// The commit of a data set on the hub.
    pub commit: Option<String>,
    /// A warning about files that look like data and are not read.
    pub warning: Option<String>,
}

impl SourceFiles {
    /// Finds the files, and tells `reader` which of them are documents.
    fn find(
        settings: &DataSource,
        experiment: &Experiment,
        reader: &mut Reader,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let path = &settings.path;
        let mut files = if let Some(id) = settings.hub_id() {
            Self::on_hub(&id, settings, experiment, reader, reporter)?
        } else if has_hub_settings(settings) {
            bail!(
                "{} is not a data set on the hub, so it takes no `subset`, `data_files` or `revision`",
                display_path(path)
            );
        } else if path.is_dir() {
            let layout = Layout::of(path)?;
            reader.document_folders.clone_from(&layout.document_folders);
            Self::in_folder(path, layout, experiment).sliced(settings, reader, reporter)?
        } else {
            Self::one(path)?.sliced(settings, reader, reporter)?
        };

        if let Some(val_path) = &settings.val_path {
            files.val = Some(Shards::one(val_path));
            files.sets_rows_aside = false;
        }
        Ok(files)
    }

    /// Downloads a data set's training files, and its validation split unless the config asks for other rows or none.
    fn on_hub(
        id: &str,
        settings: &DataSource,
        experiment: &Experiment,
        reader: &Reader,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let config = &experiment.train;
        let wants_val = config.val_rows != Some(0) && config.val_size.is_none() && settings.val_path.is_none();
        let wanted = if wants_val { HubSplits::TrainAndVal } else { HubSplits::Train };
        let fetched = hub::fetch(&experiment.commits.apply(HubKind::Dataset, id), settings, wanted, reader, reporter)?;

        Ok(Self {
            sets_rows_aside: wants_val && fetched.val.is_none(),
            train: fetched.train,
            val: fetched.val,
            test: None,
            declared: fetched.declared,
            commit: Some(fetched.commit),
            warning: None,
        })
    }

    fn in_folder(folder: &Path, layout: Layout, experiment: &Experiment) -> Self {
        let is_all_documents = layout.is_all_documents(folder);
        let Layout { train, val, test, unread_files, .. } = layout;

        let mut warning = None;
        // With a seed file, the folder is one that `loradeck prepare` writes, so its other files get no warning.
        if !unread_files.is_empty() && experiment.data.seed_path.is_none() {
            let read = if is_all_documents {
                format!(".md and .txt documents in {}", display_path(folder))
            } else {
                format!("train, val and test files in {}", display_path(&train.name.with_file_name("")))
            };
            warning = Some(format!("only the {read} are read, and not {}", list(unread_files)));
        }
        Self { train, val, test, sets_rows_aside: is_all_documents, declared: Arc::default(), commit: None, warning }
    }

    /// A single file, which must be readable.
    fn one(file: &Path) -> Result<Self> {
        File::open(file).reading(file)?;
        Ok(Self {
            train: Shards::one(file),
            val: None,
            test: None,
            sets_rows_aside: true,
            declared: Arc::default(),
            commit: None,
            warning: None,
        })
    }

    /// Takes the rows that `split` and `val_split` name, of files on this machine.
    fn sliced(mut self, settings: &DataSource, reader: &Reader, reporter: &dyn Reporter) -> Result<Self> {
        let mut files = IndexMap::new();
        let by_split =
            [(Split::Train, Some(&self.train)), (Split::Val, self.val.as_ref()), (Split::Test, self.test.as_ref())];
        for (split, shards) in by_split {
            if let Some(shards) = shards {
                files.insert(split.name().to_owned(), shards.files.clone());
            }
        }
        // The files are on this machine already, so fetching one only gives its path.
        let splits = NamedSplits { source: &settings.path, files, fetch: &|file| Ok(file.into()), reader, reporter };

        if let Some(text) = &settings.split {
            let slices = local_slices(text)?;
            self.train = splits.select(&slices, text)?;

            // A split that is trained on is no longer held out.
            if self.val.is_some() && takes_from(&slices, Split::Val.name()) {
                self.val = None;
                self.sets_rows_aside = true;
            }
            if takes_from(&slices, Split::Test.name()) {
                self.test = None;
            }
        }
        if let Some(text) = &settings.val_split {
            self.val = Some(splits.select(&local_slices(text)?, text)?);
            self.sets_rows_aside = false;
        }
        Ok(self)
    }

    /// The files of all the splits.
    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        let splits = [Some(&self.train), self.val.as_ref(), self.test.as_ref()];
        splits.into_iter().flatten().flat_map(|shards| &shards.files)
    }
}

/// Parses the slices of a folder's splits, each of which goes by any name that its file could have.
fn local_slices(text: &str) -> Result<Vec<Slice>> {
    let mut slices = Slice::parse_all(text)?;
    for slice in &mut slices {
        if let Some(split) = Split::from_stem(&slice.split) {
            slice.split = split.name().into();
        }
    }
    Ok(slices)
}

fn has_hub_settings(settings: &DataSource) -> bool {
    settings.subset.is_some() || settings.revision.is_some() || !settings.data_files.is_empty()
}

impl FoundSource {
    /// Finds a source's files, and downloads those that are on the hub. No row is set aside yet.
    pub fn find(settings: DataSource, experiment: &Experiment, reporter: &dyn Reporter) -> Result<Self> {
        let mut reader = reader_for(experiment, &settings.path);
        if settings.columns.is_some() {
            reader.columns = settings.columns.clone();
        }
        reader.sheet.clone_from(&settings.sheet);

        let files = SourceFiles::find(&settings, experiment, &mut reader, reporter)?;
        for file in &files.train.files {
            reader = reader.with_sheet(file, settings.sheet.as_deref())?;
        }
        reader.declared = files.declared.clone();
        Ok(Self { settings, reader, files, is_validation: None })
    }

    /// The reader of a split's files. A data set's card says nothing about the file in `val_path`.
    pub fn reader_of(&self, split: Split) -> Reader {
        let mut reader = self.reader.clone();
        // With `val_size`, the validation rows come from the training files even if there is a `val_path`.
        let reads_val_path = split == Split::Val && self.settings.val_path.is_some() && !self.shares_files(split);
        if reads_val_path {
            reader.declared = Arc::default();
        }
        reader
    }

    /// The files that hold a split's rows, if it has any.
    pub fn shards(&self, split: Split) -> Option<&Shards> {
        match split {
            Split::Train => Some(&self.files.train),
            Split::Val => match &self.is_validation {
                Some(chosen) => chosen.contains(&true).then_some(&self.files.train),
                None => self.files.val.as_ref(),
            },
            Split::Test => self.files.test.as_ref(),
        }
    }

    /// Whether a split has only some rows of the training files, which it shares with another split.
    pub fn shares_files(&self, split: Split) -> bool {
        self.is_validation.is_some() && split != Split::Test
    }

    /// How many rows of a split's files are looked at. The source's `rows` limits only its training files.
    pub fn rows_read(&self, split: Split) -> usize {
        let reads_train_files = split == Split::Train || self.shares_files(split);
        match self.settings.rows {
            Some(rows) if reads_train_files => rows.get(),
            _ => usize::MAX,
        }
    }

    /// Whether the row with this index in a split's files is in that split.
    pub fn has_row(&self, split: Split, index: usize) -> bool {
        if index >= self.rows_read(split) {
            return false;
        }
        let Some(is_validation) = &self.is_validation else { return true };
        match split {
            Split::Train => is_validation.get(index) == Some(&false),
            Split::Val => is_validation.get(index) == Some(&true),
            Split::Test => true,
        }
    }

    /// The numbers by which its training rows are chosen for validation.
    pub fn draws(&self, experiment: &Experiment, reporter: &dyn Reporter) -> Result<RowDraws> {
        RowDraws::of(&self.files.train, &self.reader, self.rows_read(Split::Train), experiment, reporter)
    }
}

/// A reader for `path`. It ignores `columns` for prepared files, which always have the usual column names.
pub(super) fn reader_for(experiment: &Experiment, path: &Path) -> Reader {
    let folder = experiment.train.data_dir.as_ref().and_then(DataDir::path);
    let is_prepared = experiment.data.seed_path.is_some() && folder.is_some_and(|folder| path.starts_with(folder));

    let mut reader = Reader::new(&experiment.train);
    if is_prepared {
        reader.columns = None;
    }
    reader
}

/// The columns of a source's first training row, which show what kind of data it is.
pub fn first_record(source: &DataSource, reporter: &dyn Reporter) -> Result<Record> {
    let mut reader = Reader { columns: source.columns.clone(), sheet: source.sheet.clone(), ..Reader::default() };
    let file = if let Some(id) = source.hub_id() {
        let mut fetched = hub::fetch(&id, source, HubSplits::Train, &reader, reporter)?;
        reader.declared = fetched.declared;
        fetched.train.files.remove(0)
    } else if source.path.is_dir() {
        Layout::of(&source.path)?.first_file().into()
    } else {
        source.path.clone()
    };

    let mut first = Record::new();
    // The first closure makes a row into its columns, with no use for its line or text. The second keeps one row.
    reader.read_as(&file, Replies::Optional, |raw, _, _| Ok(raw.columns()), &mut |record, _| {
        first = record?;
        Ok(ControlFlow::Break(()))
    })?;
    Ok(first)
}

//! Loads all the data that a training run needs: the encoder, the train and validation datasets, and their hash.

use std::{fs::File, path::Path, sync::Arc};

use indexmap::IndexMap;
use jiff::civil::DateTime;
use sha2::{Digest, Sha256};

use super::{DataWarning, Dataset, Encoder, LoadedSet, SetSource, Split, Splits, warning::RowCount};
use crate::{
    config::Experiment,
    error::{Error, ErrorKind, FileResult, Result, input_error},
    files::{Progress, Staged, copy_open, file_name, hex},
    model::Tokenizer,
};

/// The data that a run trains and evaluates on.
pub struct Corpus {
    pub encoder: Arc<Encoder>,
    pub train: Arc<Dataset>,
    pub val: Option<Arc<Dataset>>,
    /// The validation rows of each source, if there are several, and then the rows of `eval_sets`.
    pub sets: Vec<LoadedSet>,
    /// How many of `sets` are those of sources.
    pub source_sets: usize,
    /// The commit of each source that is on the hub, by its index in `data_dir`.
    pub revisions: IndexMap<usize, String>,
    /// The time that the chat template was told.
    pub now: DateTime,
    /// The SHA-256 of the train and validation files. Runs store it, so what it covers must not change.
    pub hash: String,
    /// The SHA-256 of the tokens of both splits. Runs store it, so what it covers must not change.
    pub token_hash: String,
    /// What loading did that the user should know of, such as preparing the files.
    pub notices: Vec<String>,
    /// What a user may not expect of the data.
    pub warnings: Vec<DataWarning>,
    /// The prepared files by name. They are held open so that a run can copy what was read, even if other data is
    /// prepared in their folder later.
    prepared: Vec<(String, File)>,
}

impl Corpus {
    /// Finds or prepares the experiment's files, and encodes its train and validation rows. `now` is the time that the
    /// chat template is told.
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
        let (val, val_by_source) = splits.load_val_by_source(&encoder, progress)?;
        let hash = splits.hash(val.is_some())?;
        splits.ensure_unchanged()?;
        let mut token_hash = Sha256::new();
        val.iter().chain([&train]).for_each(|data| data.hash_tokens(&mut token_hash));
        let token_hash = hex(&token_hash.finalize());
        let prepared_paths = splits.files().filter(|_| experiment.data.seed_path.is_some());
        let prepared =
            prepared_paths.map(|path| Ok((file_name(path), File::open(path).reading(path)?))).collect::<Result<_>>()?;
        let notices = splits.notices.clone();
        let mut warnings: Vec<_> = splits.warnings.iter().cloned().map(DataWarning::Files).collect();
        warnings.extend(train.stats.data_warnings("train"));
        let mut sets = Vec::new();
        for (index, (name, data)) in experiment.data_dir()?.set_names().into_iter().zip(val_by_source).enumerate() {
            if train.sources.iter().all(|part| part.index != index || part.in_an_epoch == 0) {
                warnings.push(DataWarning::UnusedSource(name.clone()));
            }
            let encoder = splits.own_encoder(index, &encoder)?.map_or(encoder.clone(), Arc::new);
            sets.extend(data.map(|data| LoadedSet { name, data: data.into(), encoder }));
        }
        let (source_sets, revisions) = (sets.len(), splits.revisions.clone());
        // A set may be this experiment's own, whose prepared folder is locked until here.
        drop(splits);
        for source in SetSource::of_config(experiment) {
            let source = source?;
            let blame_set = |error: Error| input_error!("{error}").at_key(format_args!("eval_sets.{}", source.name));
            let loaded = source.load(tokenizer, now, progress);
            sets.push(loaded.map_err(|error| if error.kind() == ErrorKind::Input { blame_set(error) } else { error })?);
        }
        for (name, data) in
            val.iter().map(|val| ("val", val)).chain(sets[source_sets..].iter().map(|set| (&*set.name, &*set.data)))
        {
            warnings.extend(data.stats.data_warnings(name));
            if let count @ 1.. = data.overlap(&train) {
                warnings.push(DataWarning::AlsoInTrain(RowCount { count, split: name.into() }));
            }
        }
        Ok(Self {
            hash,
            token_hash,
            encoder,
            train: train.into(),
            val: val.map(Arc::new),
            sets,
            source_sets,
            revisions,
            now,
            notices,
            warnings,
            prepared,
        })
    }

    /// The datasets that a run evaluates: the validation split, if there is one, and then the sets.
    pub fn evaluated(&self) -> impl Iterator<Item = &Dataset> {
        self.val.iter().chain(self.sets.iter().map(|set| &set.data)).map(|data| &**data)
    }

    /// One of its splits as a named set. It has no test split.
    pub fn split(&self, split: Split) -> Option<LoadedSet> {
        let data = [Some(&self.train), self.val.as_ref(), None][split as usize]?;
        Some(LoadedSet { name: split.name().into(), data: data.clone(), encoder: self.encoder.clone() })
    }

    /// Copies the prepared files, if there are any, into a new folder.
    pub fn copy_prepared(&self, folder: &Path) -> Result<()> {
        self.prepared.iter().try_for_each(|(name, file)| {
            let staged = Staged::new(&folder.join(name))?;
            copy_open(file, &staged.path())?;
            staged.publish()
        })
    }
}

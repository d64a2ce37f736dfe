//! An accepted config together with everything that can be built from it without weights. The planner makes a `Setup`,
//! and hands it to the device thread. Its model and tokenized data are reused for the next config if they are still
//! valid.

use std::{path::PathBuf, sync::Arc, time::SystemTime};

use super::{
    protocol::Event,
    views::{AdapterView, ModelView},
};
use crate::{
    config::{Experiment, changes, keys},
    data::{self, Corpus, Encoder},
    error::Result,
    infer::Probe,
    model::{Model, device::Placement},
    train::Job,
};

/// An accepted config, with its model, tokenizer and data. The weights may or may not be loaded yet.
#[derive(Clone)]
pub struct Setup {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub placement: Placement,
    pub encoder: Arc<Encoder>,
    /// The example prompts for previews: those in the config, or else rows of the data.
    pub probes: Vec<Probe>,
    /// What a run would train. It is `None` when the workbench was opened on a model, with no train file.
    pub job: Option<Job>,
    /// Whether to load the weights at once, before anything needs them.
    pub load: bool,
    /// The versions of the files from which the data was tokenized.
    pub data_files: Vec<FileVersion>,
}

/// A file's path with its size and modification time, which are `None` if it cannot be read.
pub type FileVersion = (PathBuf, Option<(u64, SystemTime)>);

/// The current versions of all files on which an experiment's tokenized data depends.
pub fn data_file_versions(experiment: &Experiment) -> Vec<FileVersion> {
    let version = |file: PathBuf| {
        let metadata = file.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?)));
        (file, metadata.ok())
    };
    experiment.inputs().into_iter().chain(data::own_files(experiment)).map(version).collect()
}

impl Setup {
    /// A setup that can be trained.
    pub fn from_job(job: Job) -> Result<Self> {
        let setup = Self::new(&job.experiment, job.model.clone(), job.placement.clone(), job.corpus.encoder.clone())?;
        Ok(setup.with_job(job))
    }

    /// A setup with no job, which can be previewed but not trained.
    pub fn new(
        experiment: &Experiment,
        model: Arc<Model>,
        placement: Placement,
        encoder: Arc<Encoder>,
    ) -> Result<Self> {
        let probe = |(index, probe)| {
            Probe::given(probe, &encoder).map_err(|error| error.at_key(format_args!("probes.{index}")))
        };
        let probes = experiment.train.probes.iter().enumerate().map(probe).collect::<Result<_>>()?;
        Ok(Self {
            experiment: experiment.clone(),
            model,
            placement,
            encoder,
            probes,
            job: None,
            load: true,
            data_files: data_file_versions(experiment),
        })
    }

    /// Adds the job, and takes the probes from its data if the config has none.
    fn with_job(mut self, job: Job) -> Self {
        if self.probes.is_empty() {
            self.probes = Probe::among(job.corpus.val.as_ref().unwrap_or(&job.corpus.train)).collect();
        }
        Self { job: Some(job), ..self }
    }

    /// Whether any of these dotted config keys has a different value in `other`.
    fn differs(&self, other: &Experiment, keys: &[&str]) -> bool {
        changes(&self.experiment, other).iter().any(|change| keys.contains(&change.key.as_str()))
    }

    /// A model for `experiment` that shares this setup's weights, or `None` if it needs other weights.
    pub fn model_for(&self, experiment: &Experiment) -> Result<Option<(Arc<Model>, Placement)>> {
        // `init_adapter` may bring a vocabulary, or have brought the present one.
        let keeps_vocabulary = || {
            let source = experiment.train.init_adapter.as_ref();
            !self.model.tokenizer.is_changed() && source.is_none_or(|source| !self.model.lacks_vocabulary_of(source))
        };
        let has_other_vocabulary = self.differs(experiment, &["init_adapter"]) && !keeps_vocabulary();
        let model = match (
            has_other_vocabulary || self.differs(experiment, &keys::changing_weights()),
            self.differs(experiment, &["graph"]),
        ) {
            (true, _) => return Ok(None),
            (_, true) => Arc::new(Model::over(self.model.base.clone(), experiment)?),
            _ => self.model.clone(),
        };
        Ok(Some((model, self.placement.clone())))
    }

    /// The tokenized data, if it is still valid for `experiment`, whose files now have the versions `data_files`.
    pub fn corpus_for(&self, experiment: &Experiment, data_files: &[FileVersion]) -> Option<Arc<Corpus>> {
        let is_valid = !self.differs(experiment, &keys::changing_tokens()) && self.data_files == data_files;
        self.job.as_ref().filter(|_| is_valid).map(|job| job.corpus.clone())
    }

    /// The events that describe the model and the planned adapter to viewers.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let device = self.job.as_ref().map_or_else(|| self.placement.to_string(), Job::device);
        let model = Event::Model(ModelView::of(&self.model, device).into());
        let planned = self.job.as_ref().map(|job| AdapterView::of(&self.experiment.name(), "", &job.planned));
        std::iter::once(model).chain(planned.map(Event::Planned))
    }
}

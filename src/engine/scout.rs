//! Turns each new config into a plan, reusing all of the last one that still holds.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    board::Board,
    protocol::{Event, Severity},
    views::{AdapterView, DataView, ModelView},
};
use crate::{
    config::{Experiment, changes},
    data::{self, Corpus, Encoder},
    error::{ErrorKind, Result},
    infer::Probe,
    model::{Model, device::Placement},
    train::Job,
};

/// The keys on which the weights in memory depend, and those on which the tokens do.
const WEIGHT_KEYS: [&str; 6] = ["base_model", "device", "bf16", "fp16", "tf32", "quantize"];
const DATA_KEYS: [&str; 17] = [
    "base_model",
    "language",
    "data_dir",
    "max_seq_length",
    "train_rows",
    "val_rows",
    "val_share",
    "system_prompt",
    "chat_template",
    "template_args",
    "columns",
    "bad_rows",
    "seed_path",
    "splits",
    "random_seed",
    "sampling",
    "ops",
];

/// An accepted config, with all that can be had without weights.
#[derive(Clone)]
pub struct Setup {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub placement: Placement,
    pub encoder: Arc<Encoder>,
    pub probes: Vec<Probe>,
    /// `None` with only a model and no train file.
    pub job: Option<Job>,
    /// Whether to load the weights before they are needed.
    pub load: bool,
    /// The sizes and times of the files that the tokens came from.
    sources: Vec<Stamp>,
}

type Stamp = (PathBuf, Option<(u64, SystemTime)>);

fn sources(experiment: &Experiment) -> Vec<Stamp> {
    let stamp = |file: PathBuf| {
        let about = file.metadata().and_then(|about| Ok((about.len(), about.modified()?)));
        (file, about.ok())
    };
    experiment.inputs().into_iter().chain(data::own_files(experiment)).map(stamp).collect()
}

impl Setup {
    pub fn of(job: Job) -> Result<Self> {
        let setup = Self::new(&job.experiment, job.model.clone(), job.placement.clone(), job.corpus.encoder.clone())?;
        Ok(setup.training(job))
    }

    fn new(experiment: &Experiment, model: Arc<Model>, placement: Placement, encoder: Arc<Encoder>) -> Result<Self> {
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
            sources: sources(experiment),
        })
    }

    fn training(mut self, job: Job) -> Self {
        if self.probes.is_empty() {
            self.probes = Probe::among(job.corpus.val.as_ref().unwrap_or(&job.corpus.train)).collect();
        }
        Self { job: Some(job), ..self }
    }

    /// Whether any of these keys, or a key inside one, is different in `other`.
    pub fn differs(&self, other: &Experiment, keys: &[&str]) -> bool {
        changes(&self.experiment, other)
            .iter()
            .any(|change| keys.contains(&change.key.split('.').next().unwrap_or_default()))
    }

    /// The model that `experiment` needs, if it is this one or has this one's weights.
    pub fn model_for(&self, experiment: &Experiment) -> Result<Option<(Arc<Model>, Placement)>> {
        let model = match (self.differs(experiment, &WEIGHT_KEYS), self.differs(experiment, &["graph"])) {
            (true, _) => return Ok(None),
            (_, true) => Arc::new(Model::over(self.model.base.clone(), experiment)?),
            _ => self.model.clone(),
        };
        Ok(Some((model, self.placement.clone())))
    }

    pub fn show(&self, board: &Board) {
        board.post(Event::Model(ModelView::of(&self.model, self.placement.to_string()).into()));
        if let Some(job) = &self.job {
            board.post(Event::Planned(AdapterView::of(&self.experiment.name(), "", &job.planned)));
        }
    }
}

pub fn scout(board: &Board, mut last: Option<Setup>) {
    loop {
        let epoch = board.epoch();
        let mut inbox = board.inbox();
        inbox.scouting = inbox.configure.is_some();
        let Some((experiment, live, load)) = inbox.configure.take() else {
            drop(inbox);
            board.wait(epoch, Duration::from_secs(3600));
            continue;
        };
        drop(inbox);
        let planned = plan(&experiment, last.as_ref(), board).map(|setup| Setup { load, ..setup });
        board.post(Event::Scouting(None));
        match &planned {
            Ok(setup) => {
                board.post(Event::Problem(None));
                board.post(Event::Accepted(experiment.into()));
                last = Some(setup.clone());
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => {}
            Err(error) => {
                // A graph that cannot be trained can still be drawn. Any other broken config leaves the trees as they were.
                let is_drawable = error.key().is_some_and(|key| key.starts_with("graph."));
                let is_idle = !board.inbox().running;
                for last in last.iter().filter(|_| is_idle && !is_drawable) {
                    last.show(board);
                }
                board.post(Event::Problem(Some(experiment.locate(error.clone()))));
            }
        }
        board.change(|inbox| {
            inbox.scouting = false;
            match (planned, &mut inbox.configure) {
                (Ok(setup), _) => {
                    inbox.edits.extend(live.into_iter().filter(|_| inbox.running));
                    inbox.setup = Some(setup);
                }
                (Err(error), Some((_, newer, _))) if error.kind() == ErrorKind::Cancelled => {
                    drop(newer.splice(0..0, live))
                }
                _ => {}
            }
        });
    }
}

/// Posts each part as it is known, so the graph and the targets show before the data has been read.
fn plan(experiment: &Experiment, last: Option<&Setup>, board: &Board) -> Result<Setup> {
    let mut post = board.progress(Event::Scouting);
    let superseded = || board.inbox().configure.as_ref().is_some_and(|(newer, ..)| newer != experiment);
    let progress = &mut |transfer| if superseded() { Err(crate::Error::cancelled()) } else { post(transfer) };
    let (model, placement) = match last.map(|last| last.model_for(experiment)).transpose()?.flatten() {
        Some(kept) => kept,
        None => {
            let model = Model::plan(experiment, progress)?;
            let (placement, notices) = Placement::choose(&experiment.train)?;
            for notice in notices.into_iter().chain(model.notices()) {
                board.notice(Severity::Info, notice);
            }
            (Arc::new(model), placement)
        }
    };
    // During a run, the trees show what is running.
    let post_if_idle = |event| {
        if !board.inbox().running {
            board.post(event)
        }
    };
    post_if_idle(Event::Model(ModelView::of(&model, placement.to_string()).into()));
    model.ensure_runs()?;
    if experiment.file().is_none() {
        let encoder = Arc::new(Encoder::new(&model.tokenizer, &experiment.train, data::now())?);
        return Setup::new(experiment, model, placement, encoder);
    }
    let planned = Job::planned(experiment, &model, progress)?;
    post_if_idle(Event::Planned(AdapterView::of(&experiment.name(), "", &planned)));
    // Taken before the files are read, so that one that is saved meanwhile is read again.
    let sources = sources(experiment);
    let unchanged = last.filter(|last| !last.differs(experiment, &DATA_KEYS) && last.sources == sources);
    let corpus = match unchanged.and_then(|last| last.job.as_ref()) {
        Some(job) => job.corpus.clone(),
        None => Arc::new(Corpus::load(experiment, &model.tokenizer, data::now(), progress)?),
    };
    let job = Job::of(experiment, model, planned, corpus, placement)?;
    let view = DataView::of(&job);
    let setup = Setup { sources, ..Setup::of(job)? };
    board.post(Event::Data(view.into()));
    Ok(setup)
}

//! Starts or resumes a run. The command line, the worker and the library all take these steps:
//!
//! 1. [`RunStart::claim`] locks the run's folder, so that it can be found and stopped from its first moment.
//! 2. [`RunStart::plan`] loads and checks all but the weights, and refuses a run that would not fit in memory.
//! 3. [`RunStart::load_weights`] is the last step that can be abandoned with nothing written.
//! 4. [`RunStart::open`] writes or restores the run, and gives its trainer.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Setup,
    commits::{at_newest_commits, mark_downloaded, mark_teachers_downloaded},
    load_weights,
};
use crate::{
    config::{Experiment, Setting},
    error::Result,
    files::{BranchFinder, HubKind, absolute},
    report::{Recorder, Reporter, Silent},
    runs,
    train::{
        RunLog, RunPlan, Trainer, ensure_same_reward_programs,
        folder::{self, RunLock},
        memory, plan_to_resume, single_core_notice,
    },
};

/// Which run is to be trained.
pub enum RunRequest {
    New {
        experiment: Box<Experiment>,
        /// `None` is a new folder under the experiment's `output_dir`.
        folder: Option<PathBuf>,
    },
    Resume {
        run: PathBuf,
        /// The settings that change from here on.
        overrides: Vec<Setting>,
        changed_rewards: ChangedRewards,
    },
}

/// What to do about a run whose reward program has changed since it began.
#[derive(Clone, Copy, PartialEq)]
pub enum ChangedRewards {
    Refuse,
    Accept,
}

/// What to do about a run that is estimated not to fit in memory.
#[derive(Clone, Copy)]
pub enum MemoryCheck {
    /// Refuse it, and name this way of starting it anyway.
    Refuse(&'static str),
    Ignore,
}

/// A run whose folder is locked, and that has not begun.
pub struct RunStart<'a> {
    request: RunRequest,
    pub lock: Arc<RunLock>,
    reporter: &'a dyn Reporter,
    /// What the user has been told, for the run's log. That does not exist until the run has begun.
    told: Recorder<'static>,
}

impl<'a> RunStart<'a> {
    /// Locks the run's folder, which is made first if the run is new.
    pub fn claim(request: RunRequest, reporter: &'a dyn Reporter) -> Result<Self> {
        let lock = match &request {
            RunRequest::New { experiment, folder } => folder::claim(experiment, folder.as_deref())?,
            RunRequest::Resume { run, .. } => RunLock::take(run)?,
        };
        Ok(Self { request, lock: Arc::new(lock), reporter, told: Recorder::new(&Silent) })
    }

    /// Does one step, and tells the user and the log what it has reported, even if it fails.
    fn reporting<T>(&self, step: impl FnOnce(&dyn Reporter) -> Result<T>) -> Result<T> {
        // A recorder passes progress on at once, and holds notes and warnings back until they are replayed.
        let messages = Recorder::new(self.reporter);
        let result = step(&messages);
        messages.replay(self.reporter);
        messages.replay(&self.told);
        result
    }

    /// Plans the run. It takes from `loaded` whatever is still valid, so that weights and tokens are not loaded twice.
    pub fn plan(&self, loaded: Option<&Setup>, memory_check: MemoryCheck) -> Result<RunPlan> {
        self.reporting(|reporter| {
            let mut plan = match &self.request {
                RunRequest::New { experiment, .. } => plan_new_run(experiment, loaded, reporter)?,
                RunRequest::Resume { run, overrides, changed_rewards } => {
                    let plan = plan_resume(run, overrides, loaded, reporter)?;
                    if *changed_rewards == ChangedRewards::Refuse {
                        ensure_same_reward_programs(run, &plan)?;
                    }
                    plan
                }
            };

            let is_new = matches!(self.request, RunRequest::New { .. });
            if is_new {
                plan.ensure_trains_as_meant()?;
            }
            if let MemoryCheck::Refuse(way_to_insist) = memory_check {
                memory::ensure_fits(&plan, way_to_insist)?;
            }
            // This chooses the rows of the embedding and the head to train, for tokens that are new or were never
            // learned. It may download the weights to find those, so it waits until nothing else can refuse the run.
            if is_new {
                plan.settle_token_rows(reporter)?;
            }

            let is_on_cpu = plan.placement.ordinal.is_none();
            if is_on_cpu && let Some(notice) = single_core_notice() {
                reporter.note(&notice);
            }
            plan.report_concerns(reporter);
            Ok(plan)
        })
    }

    pub fn load_weights(&self, plan: &RunPlan) -> Result<()> {
        self.reporting(|reporter| {
            load_weights(&plan.model, &plan.experiment, &plan.placement, reporter)?;
            plan.teachers.bind(&plan.model, reporter)
        })
    }

    /// Opens the run for training. `socket` is where viewers can reach this process.
    pub fn open(self, plan: RunPlan, socket: Option<&Path>) -> Result<Trainer> {
        // By now the files of every kind of repository have been loaded.
        mark_downloaded(&plan.experiment, |_| true);
        mark_teachers_downloaded(&plan.experiment);
        let lock = self.lock.clone();
        let trainer = self.reporting(|reporter| match &self.request {
            RunRequest::New { .. } => Trainer::start(plan, lock, socket, reporter),
            RunRequest::Resume { overrides, .. } => Trainer::resume(plan, lock, overrides, socket, reporter),
        })?;

        self.told.replay(&RunLog(trainer.folder()));
        Ok(trainer)
    }
}

/// The plan of a new run, with whatever of `loaded` is valid for it. Planning changes nothing but prepared data.
pub fn plan_new_run(experiment: &Experiment, loaded: Option<&Setup>, reporter: &dyn Reporter) -> Result<RunPlan> {
    let experiment = at_newest_commits(experiment, &mut BranchFinder::default(), reporter)?;
    let setup = Setup::of_model(&experiment, loaded, reporter)?;
    let adapter = RunPlan::plan_adapter(&setup.experiment, &setup.model, reporter)?;
    let plan = setup.plan_run(adapter, loaded, reporter)?;

    // Only the data sets are sure to be wholly downloaded by now, so only their commits become current in the cache.
    mark_downloaded(&experiment, |kind| kind == HubKind::Dataset);
    Ok(plan)
}

fn plan_resume(run: &Path, overrides: &[Setting], loaded: Option<&Setup>, reporter: &dyn Reporter) -> Result<RunPlan> {
    let mut plan = plan_to_resume(run, overrides, reporter)?;

    // The model that is loaded already is used instead, if the run needs the same weights.
    if let Some(loaded) = loaded
        && loaded.model.revision() == plan.model.revision()
        && let Some(model) = loaded.model_for(&runs::experiment(run)?.overridden(overrides.to_vec())?)?
    {
        plan.model = model;
        plan.placement = loaded.placement.clone();
    }
    Ok(plan)
}

/// Trains an experiment to its end in this process, and returns the run's folder.
///
/// If the last checkpoint cannot be written, as on a full disk, this keeps trying and does not return.
///
/// The folder is `run_dir`, which must not already hold a run, or else a new one under the experiment's `output_dir`.
pub fn train(experiment: &Experiment, run_dir: Option<&Path>) -> Result<PathBuf> {
    let request = RunRequest::New { experiment: experiment.clone().into(), folder: run_dir.map(absolute) };
    train_unwatched(request).map_err(|error| experiment.locate(error))
}

fn train_unwatched(request: RunRequest) -> Result<PathBuf> {
    let start = RunStart::claim(request, &Silent)?;
    let plan = start.plan(None, MemoryCheck::Refuse("The command line's `--ignore-memory`"))?;
    start.load_weights(&plan)?;

    let trainer = start.open(plan, None)?;
    let folder = trainer.folder().clone();
    // It has no step to stop at, and `()` is a supervisor that does nothing.
    trainer.run(None, &mut ())?;
    Ok(folder.location())
}

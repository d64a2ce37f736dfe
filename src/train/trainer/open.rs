//! Starting a run, and taking one up again.

use std::path::{Path, PathBuf};

use super::Trainer;
use crate::{
    adapter::file,
    config::{Setting, Timing, changes},
    error::{FileResult, Result, bail},
    files::{self, Staged, write_whole},
    model::{
        MODULES,
        kernel_check::{self, KernelsUsed},
    },
    train::{
        Job, Plan, checkpoint,
        folder::{self, Claim, Record, Status, Worker},
        journal::{Edit, Journal},
        learner::Learner,
    },
};

impl Trainer {
    /// A new run of a bound job, in `run` or else in a new folder. `socket` is where viewers can reach this process.
    pub fn start(job: Job, run: Option<&Path>, socket: Option<&Path>) -> Result<Self> {
        if let Some(run) = run {
            folder::ensure_unused(run)?;
        }
        let learner = Learner::new(job)?;
        let job = &learner.job;
        let experiment = &learner.job.experiment;
        let run = run.map_or_else(
            || folder::reserve(experiment),
            |run| std::fs::create_dir_all(run).writing(run).map(|()| run.into()),
        )?;
        let claim = Claim::take(&run)?;
        folder::ensure_unused(&run)?;
        experiment.write(&run.join(folder::CONFIG))?;
        job.corpus.copy_prepared(&run.join(folder::DATA))?;
        if let Some(template) = &job.corpus.encoder.own_template {
            write_whole(&run.join(folder::TEMPLATE), template)?;
        }
        if let Some(source) = &experiment.train.init_adapter {
            let staged = Staged::folder(&run.join(folder::INITIAL))?;
            let place = file::in_run(source)?;
            file::Files::find(&place, &mut |_| Ok(()))?.copy_to(&staged.path())?;
            let modules = Path::new(&place).join(MODULES);
            if modules.exists() {
                files::copy(&modules, &staged.path().join(MODULES))?;
            }
            staged.publish()?;
        }
        let record = Record { worker: Some(Worker::this(socket)), ..folder::new_record(job, &run) };
        folder::write_record(&run, &record)?;
        Self::open(run, claim, learner, record, &[])
    }

    /// Continues a run from its newest whole checkpoint, with the bound job of [`Job::of_run`].
    pub fn resume(job: Job, run: &Path, overrides: &[Setting], socket: Option<&Path>) -> Result<Self> {
        let claim = Claim::take(run)?;
        Staged::sweep(run)?;
        let device = job.placement.to_string();
        let kernels = Some(KernelsUsed::of(job.model.compute()?));
        let worker = Some(Worker::this(socket));
        let record = Record { status: Status::Running, error: None, device, kernels, worker, ..Record::read(run)? };
        Self::open(run.into(), claim, Learner::new(job)?, record, overrides)
    }

    fn open(run: PathBuf, claim: Claim, mut learner: Learner, record: Record, overrides: &[Setting]) -> Result<Self> {
        // Whatever can refuse the overrides comes before any of them is written.
        let stored = folder::experiment(&run)?;
        let wanted = stored.overridden(overrides.to_vec())?;
        let mut notices = Vec::new();
        let (position, mark) = checkpoint::restore(&run, &mut learner, &record, &mut notices)?;
        let total = Plan::new(&wanted.train, learner.job.corpus.train.len()).total;
        if total < position.step
            && overrides.iter().any(|edit| ["max_steps", "num_epochs"].contains(&edit.key.as_str()))
        {
            bail!("the run has done {} steps, so it cannot end at {total}", position.step);
        }
        let (edits, fixed): (Vec<_>, _) =
            overrides.iter().cloned().partition(|setting| Timing::of(&setting.key) == Timing::Live);
        let kept = stored.overridden(fixed)?;
        if !changes(&stored, &kept).is_empty() {
            kept.write(&run.join(folder::CONFIG))?;
        }
        let (mut journal, warning) = Journal::open(&run, mark)?;
        notices.extend(warning);
        journal.withdraw(&edits)?;
        for notice in learner.job.notices.iter().chain(&kernel_check::warnings(learner.job.model.compute()?)) {
            journal.log(notice);
        }
        let experiment = folder::experiment(&run)?.overridden(journal.made().iter().flat_map(Edit::settings))?;
        let mut trainer =
            Self { run, experiment, learner, journal, record, position, saving: None, notices, _claim: claim };
        trainer.propose(edits)?;
        trainer.record = trainer.record_now();
        folder::write_record(&trainer.run, &trainer.record)?;
        // The last writer may have died between a checkpoint and what follows it.
        let shown = trainer.position.best.map_or(trainer.position.step, |best| best.step);
        if file::checkpoint(&trainer.run, shown).exists() {
            match checkpoint::damage(&trainer.run, shown) {
                None => checkpoint::publish_adapter(&trainer.run, shown, &trainer.record)?,
                Some(damage) => trainer.notices.push(format!(
                    "the best checkpoint, of step {shown}, is damaged ({damage}); adapter/ stays as it is"
                )),
            }
        }
        checkpoint::rotate(&trainer.run, trainer.position.step, trainer.position.best, trainer.limit())?;
        Ok(trainer)
    }
}

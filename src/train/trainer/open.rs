//! Opens a run for training, either by creating its folder or by resuming it from a checkpoint.
//!
//! A new run copies its config, prepared data, template and `init_adapter` into its folder, so that it can be resumed
//! after the originals have changed.

use std::path::{Path, PathBuf};

use super::Trainer;
use crate::{
    adapter::file,
    config::{Setting, Timing, changes, keys},
    error::{FileResult, Result, bail},
    files::{self, Staged, write_atomic},
    model::{
        MODULES,
        kernel_check::{self, KernelsUsed},
    },
    runs::{self, Record, Status, Worker},
    train::{
        checkpoint,
        folder::{self, RunLock},
        job::Job,
        journal::{Journal, LiveEdit},
        schedule::Schedule,
        state::TrainState,
    },
};

impl Trainer {
    /// Starts a new run in the folder `run`, or else in a new one. The job's weights must be loaded. `socket` is where
    /// viewers can reach this process.
    pub fn start(job: Job, run: Option<&Path>, socket: Option<&Path>) -> Result<Self> {
        if let Some(run) = run {
            folder::ensure_unused(run)?;
        }
        let train_state = TrainState::new(job)?;
        let job = &train_state.job;
        let experiment = &train_state.job.experiment;
        let run = run.map_or_else(
            || folder::reserve(experiment),
            |run| std::fs::create_dir_all(run).writing(run).map(|()| run.into()),
        )?;
        let lock = RunLock::take(&run)?;
        folder::ensure_unused(&run)?;
        experiment.write(&run.join(runs::CONFIG))?;
        job.corpus.copy_prepared(&run.join(runs::DATA))?;
        if let Some(template) = &job.corpus.encoder.own_template {
            write_atomic(&run.join(runs::TEMPLATE), template)?;
        }
        if let Some(source) = &experiment.train.init_adapter {
            let staged = Staged::folder(&run.join(runs::INITIAL))?;
            let place = file::adapter_path(source)?;
            file::AdapterFiles::find(&place, &mut |_| Ok(()))?.copy_to(&staged.path())?;
            let modules = Path::new(&place).join(MODULES);
            if modules.exists() {
                files::copy(&modules, &staged.path().join(MODULES))?;
            }
            staged.publish()?;
        }
        let record = Record { worker: Some(Worker::this(socket)), ..folder::new_record(job, &run) };
        folder::write_record(&run, &record)?;
        Self::open(run, lock, train_state, record, &[])
    }

    /// Continues a run from its newest intact checkpoint. `job` comes from [`Job::for_resume`], with its weights loaded.
    pub fn resume(job: Job, run: &Path, overrides: &[Setting], socket: Option<&Path>) -> Result<Self> {
        let lock = RunLock::take(run)?;
        Staged::remove_leftovers(run)?;
        let device = job.placement.to_string();
        let kernels = Some(KernelsUsed::of(job.model.compute()?));
        let worker = Some(Worker::this(socket));
        let record = Record { status: Status::Running, error: None, device, kernels, worker, ..Record::read(run)? };
        Self::open(run.into(), lock, TrainState::new(job)?, record, overrides)
    }

    /// Restores the newest checkpoint, if there is one, opens the journal and applies `overrides`.
    fn open(
        run: PathBuf,
        lock: RunLock,
        mut train_state: TrainState,
        record: Record,
        overrides: &[Setting],
    ) -> Result<Self> {
        // The overrides are fully checked before any of them is written.
        let stored = runs::experiment(&run)?;
        let wanted = stored.overridden(overrides.to_vec())?;
        let mut notices = Vec::new();
        let (position, journal_position) = checkpoint::restore(&run, &mut train_state, &record, &mut notices)?;
        let total = Schedule::new(&wanted.train, train_state.job.corpus.train.len()).total;
        if total < position.step && overrides.iter().any(|edit| keys::setting_run_length().contains(&edit.key.as_str()))
        {
            bail!("the run has done {} steps, so it cannot end at {total}", position.step);
        }
        let (edits, fixed): (Vec<_>, _) =
            overrides.iter().cloned().partition(|setting| Timing::of(&setting.key) == Timing::Live);
        let kept = stored.overridden(fixed)?;
        if !changes(&stored, &kept).is_empty() {
            kept.write(&run.join(runs::CONFIG))?;
        }
        let (mut journal, warning) = Journal::open(&run, journal_position)?;
        notices.extend(warning);
        journal.cancel_pending_edits(&edits)?;
        for notice in train_state.job.notices.iter().chain(&kernel_check::warnings(train_state.job.model.compute()?)) {
            journal.log(notice);
        }
        let experiment =
            runs::experiment(&run)?.overridden(journal.applied_edits().iter().flat_map(LiveEdit::settings))?;
        let mut trainer =
            Self { run, experiment, train_state, journal, record, position, saving: None, notices, _lock: lock };
        trainer.queue_edit(edits)?;
        trainer.record = trainer.current_record();
        folder::write_record(&trainer.run, &trainer.record)?;
        // The previous process may have died after writing a checkpoint but before updating `adapter/` or rotating.
        let shown = trainer.position.best.map_or(trainer.position.step, |best| best.step);
        if file::checkpoint(&trainer.run, shown).exists() {
            match checkpoint::damage(&trainer.run, shown) {
                None => checkpoint::publish_adapter(&trainer.run, shown, &trainer.record)?,
                Some(damage) => trainer.notices.push(format!(
                    "the best checkpoint, of step {shown}, is damaged ({damage}); adapter/ stays as it is"
                )),
            }
        }
        checkpoint::rotate(&trainer.run, trainer.position.step, trainer.position.best, trainer.checkpoint_limit())?;
        Ok(trainer)
    }
}

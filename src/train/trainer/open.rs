//! Opens a locked run folder for training, either as a new run or by resuming it from a checkpoint.

use std::{path::Path, sync::Arc};

use super::{Trainer, save::with_retries};
use crate::{
    config::{Experiment, Setting, Timing, changes, keys},
    error::{Result, bail},
    files::Staged,
    model::kernel_check::KernelsUsed,
    report::Reporter,
    runs::{self, Record, Status, Worker},
    train::{
        checkpoint::{self, CheckpointWriter, RunProgress},
        folder::{self, Journal, LiveEdit, RunLock},
        plan::{RunPlan, ensure_same_weights},
        step::{Schedule, TrainState},
    },
};

impl Trainer {
    /// Starts a new run in a folder from [`folder::claim`]. The plan's weights must be loaded. `socket` is where
    /// viewers can reach this process.
    pub fn start(plan: RunPlan, lock: Arc<RunLock>, socket: Option<&Path>, reporter: &dyn Reporter) -> Result<Self> {
        let train_state = TrainState::new(plan)?;
        let run = &lock.folder;
        folder::write_inputs(&train_state.plan, run)?;
        let rows = folder::write_rows(&train_state.plan, run)?;

        let mut record = folder::new_record(&train_state.plan, &run.location(), rows);
        record.worker = Some(Worker::this(socket));
        folder::write_record(run, &record)?;
        Self::open(lock, train_state, record, &[], reporter)
    }

    /// Continues a run from its newest intact checkpoint. `plan` comes from `plan_to_resume`, with its weights
    /// loaded.
    pub fn resume(
        plan: RunPlan,
        lock: Arc<RunLock>,
        overrides: &[Setting],
        socket: Option<&Path>,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let stored = Record::stored(&lock.folder)?;
        ensure_same_weights(&stored, &plan)?;
        Staged::remove_leftovers(&lock.folder)?;

        let record = Record {
            format: runs::FORMAT,
            status: Status::Running,
            error: None,
            device: plan.device(),
            bf16_products: plan.bf16_products.are_chosen,
            kernels: Some(KernelsUsed::of(plan.model.compute()?)),
            worker: Some(Worker::this(socket)),
            weights_checksum: plan.model.weights_checksum(),
            rows: Some(with_retries(|| folder::write_rows(&plan, &lock.folder))?),
            ..stored
        };
        Self::open(lock, TrainState::new(plan)?, record, overrides, reporter)
    }

    /// Restores the newest checkpoint, if there is one, opens the journal and applies `overrides`.
    fn open(
        lock: Arc<RunLock>,
        mut train_state: TrainState,
        record: Record,
        overrides: &[Setting],
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let run = &lock.folder.clone();

        // The overrides are fully checked before any of them is written.
        let stored = runs::experiment(&run.location())?;
        let wanted = stored.overridden(overrides.to_vec())?;
        let RunProgress { position, journal: journal_position, applied_edits, .. } =
            checkpoint::restore(run, &mut train_state, &record, reporter)?;
        ensure_end_is_ahead(&wanted, overrides, &train_state.plan, position.step)?;

        // An override of a live key becomes a live edit. Any other is stored in the run's config.
        let (live, fixed): (Vec<_>, Vec<_>) =
            overrides.iter().cloned().partition(|setting| Timing::of(&setting.key) == Timing::Live);
        let kept = stored.overridden(fixed)?;
        if !changes(&stored, &kept).is_empty() {
            kept.write(&run.join(runs::CONFIG))?;
        }
        let mut journal = Journal::open(run, journal_position, &applied_edits, reporter)?;
        journal.cancel_pending_edits(&live);

        let mut trainer = Self {
            experiment: kept.overridden(journal.applied_edits().iter().flat_map(LiveEdit::settings))?,
            writer: CheckpointWriter::new(run.clone()),
            saved_step: position.step,
            save_error: None,
            is_stop_planned: false,
            journal_is_failing: false,
            lock,
            train_state,
            journal,
            record,
            position,
        };
        if let Some(edit) = trainer.live_edit_of(live)? {
            trainer.journal.queue_edit(edit);
        }
        trainer.bring_folder_up_to_date(reporter)?;
        Ok(trainer)
    }

    /// Makes the run's files agree with the state that has been restored, and marks the run as started.
    fn bring_folder_up_to_date(&mut self, reporter: &dyn Reporter) -> Result<()> {
        self.record = self.current_record();
        with_retries(|| self.journal.flush())?;

        // The model card is recognised by the old record, so that is replaced last.
        if let Err(error) = with_retries(|| self.catch_up_with_checkpoint(reporter)) {
            reporter.warn(&error.to_string());
        }
        with_retries(|| folder::write_record(self.folder(), &self.record))?;

        self.lock.mark_started();
        Ok(())
    }

    /// Updates `adapter/` and removes old checkpoints, in case the previous process died before it had done that.
    fn catch_up_with_checkpoint(&self, reporter: &dyn Reporter) -> Result<()> {
        let run = self.folder();
        let best = self.position.best.as_ref();
        let shown = best.map_or(self.position.step, |best| best.step);
        if runs::checkpoint(run, shown).exists() {
            match checkpoint::damage(run, shown) {
                None => checkpoint::publish_adapter(run, shown, &self.record)?,
                Some(damage) => reporter.warn(&format!(
                    "the best checkpoint, of step {shown}, is damaged ({damage}); adapter/ stays as it is"
                )),
            }
        }

        checkpoint::rotate(run, self.position.step, best, self.checkpoint_limit())
    }
}

/// Refuses `overrides` that would end a run before the `done` steps that it has trained. `wanted` has them applied.
fn ensure_end_is_ahead(wanted: &Experiment, overrides: &[Setting], plan: &RunPlan, done: usize) -> Result<()> {
    let total = Schedule::new(&wanted.train, plan.corpus.train.len()).total;
    let sets_length = overrides.iter().any(|setting| keys::setting_run_length().contains(&setting.key.as_str()));
    if sets_length && total < done {
        bail!("the run has done {done} steps, so it cannot end at {total}");
    }
    Ok(())
}

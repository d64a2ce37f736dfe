//! Opens a locked run folder for training, either as a new run or by resuming it from a checkpoint.

use std::{path::Path, sync::Arc};

use super::{Trainer, save::with_retries};
use crate::{
    config::{Experiment, Setting, Timing, changes, keys},
    error::{Result, bail},
    eval::rewards::digest_programs,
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

        let mut record = folder::new_record(&train_state.plan, &run.location(), rows)?;
        record.worker = Some(Worker::this(socket));
        folder::write_record(run, &record)?;
        let no_overrides: &[Setting] = &[];
        Self::open(lock, train_state, record, no_overrides, reporter)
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
        let old_record = Record::stored(&lock.folder)?;
        ensure_same_weights(&old_record, &plan)?;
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
            row_digests: Some(plan.corpus.digests(&runs::experiment(&lock.folder.location())?)),
            reward_programs: digest_programs(&plan.experiment.train)?,
            ..old_record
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
        let stored_config = runs::experiment(&run.location())?;
        let with_all_overrides = stored_config.overridden(overrides.to_vec())?;
        let RunProgress { mut position, journal: journal_position, applied_edits, .. } =
            checkpoint::restore(run, &mut train_state, &record, reporter)?;
        ensure_end_is_ahead(&with_all_overrides, overrides, &train_state.plan, position.step)?;
        // If a reward program has changed, earlier rewards cannot be compared with later ones, and are forgotten.
        position.go_on_with(&record.reward_programs);

        // An override of a live key becomes a live edit. Any other is stored in the run's config.
        let (live_overrides, fixed_overrides): (Vec<_>, Vec<_>) =
            overrides.iter().cloned().partition(|setting| Timing::of(&setting.key) == Timing::Live);
        let with_fixed_overrides = stored_config.overridden(fixed_overrides)?;
        if !changes(&stored_config, &with_fixed_overrides).is_empty() {
            with_fixed_overrides.write(&run.join(runs::CONFIG))?;
        }

        let mut journal = Journal::open(run, journal_position, &applied_edits, reporter)?;
        // Edits from after the checkpoint are replayed, and would otherwise undo the overrides of the same keys.
        journal.cancel_pending_edits(&live_overrides);
        let earlier_edits = journal.applied_edits().iter().flat_map(LiveEdit::settings);
        let with_earlier_edits = with_fixed_overrides.overridden(earlier_edits)?;

        let mut trainer = Self {
            experiment: with_earlier_edits,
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
        if let Some(edit) = trainer.live_edit_of(live_overrides)? {
            trainer.journal.queue_edit(edit);
        }
        trainer.bring_folder_up_to_date(reporter)?;
        Ok(trainer)
    }

    /// Makes the run's files agree with the state that has been restored, and marks the run as started.
    fn bring_folder_up_to_date(&mut self, reporter: &dyn Reporter) -> Result<()> {
        self.record = self.current_record();
        with_retries(|| self.journal.flush())?;

        // run.json is written last. Publishing the adapter replaces its model card only if the user has not edited it,
        // and a card that has no hash is checked for that against the run.json that is on disk.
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
        let published_step = match best {
            Some(best) if self.experiment.train.load_best_model_at_end => best.step,
            _ => self.position.step,
        };
        if runs::checkpoint(run, published_step).exists() {
            match checkpoint::damage(run, published_step) {
                None => checkpoint::publish_adapter(run, published_step, &self.record)?,
                Some(damage) => reporter.warn(&format!(
                    "the best checkpoint, of step {published_step}, is damaged ({damage}); adapter/ stays as it is"
                )),
            }
        }

        checkpoint::rotate(run, self.position.step, best, self.checkpoint_limit())
    }
}

/// Refuses `overrides` that would end a run before the `done` steps that it has trained. `config` has them applied.
fn ensure_end_is_ahead(config: &Experiment, overrides: &[Setting], plan: &RunPlan, done: usize) -> Result<()> {
    let total = Schedule::new(&config.train, plan.corpus.train.len()).total;
    let sets_length = overrides.iter().any(|setting| keys::setting_run_length().contains(&setting.key.as_str()));
    if sets_length && total < done {
        bail!("the run has done {done} steps, so it cannot end at {total}");
    }
    Ok(())
}

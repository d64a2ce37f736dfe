//! Decides whether the current step may be saved, hands it to the checkpoint writer, and reports how writing goes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Supervisor, TrainEvent, Trainer};
use crate::{
    error::{Error, Result},
    train::checkpoint::{RunProgress, Save, Snapshot, Written},
};

/// At the end of a run, how long a write is tried again when no trained step depends on it.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How long a checkpoint is kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// Until there is a newer one. It is only a precaution, before an evaluation or a live edit.
    UntilNext,
    /// As `save_total_limit` says.
    ByLimit,
}

/// The result of copying the current step's tensors.
pub enum SnapshotResult {
    Finite(Arc<Snapshot>),
    /// The weights have diverged, so they must not replace a checkpoint. The text says how that shows.
    Diverged(String),
}

impl Trainer {
    /// Copies the current tensors, and checks that they and what they compute are finite.
    pub(super) fn take_snapshot(&mut self, supervisor: &mut dyn Supervisor) -> Result<SnapshotResult> {
        // The previous snapshot is written and freed first, so that two are not in memory at once.
        self.wait_for_writer(supervisor);
        if self.train_state.is_half_updated {
            return Err(Error::failure("the last optimiser step failed partway, so its weights cannot be saved"));
        }
        // Steps that may have been trained on wrong rewards must not be saved either. Viewers are served while that is
        // found out.
        self.train_state.objective.ensure_steps_were_sound(&mut || {
            supervisor.between_layers();
            Ok(())
        })?;

        let config = &self.experiment.train;
        // If the check itself fails, as when memory has run out, the weights are saved all the same.
        let gives_finite_results = self.train_state.gives_finite_results(config).unwrap_or(true);
        // An `init_adapter` keeps the dropout that it came with, so there is none to record.
        let dropout = config.init_adapter.is_none().then_some(config.lora.dropout);
        let snapshot = Snapshot::take(&self.train_state, dropout)?;

        let step = self.position.step;
        if let Some(name) = snapshot.non_finite_tensor()? {
            let why = format!("step {step} has made `{name}` not finite, and is not saved");
            return Ok(SnapshotResult::Diverged(why));
        }
        if !gives_finite_results {
            let why = format!("step {step} gives results that are not finite, and is not saved");
            return Ok(SnapshotResult::Diverged(why));
        }
        Ok(SnapshotResult::Finite(snapshot.into()))
    }

    /// Starts to save the current step, and returns its tensors. Weights that have diverged get a warning instead.
    pub(super) fn save(&mut self, keep: Keep, supervisor: &mut dyn Supervisor) -> Result<Option<Arc<Snapshot>>> {
        match self.take_snapshot(supervisor)? {
            SnapshotResult::Finite(snapshot) => {
                self.submit(snapshot.clone(), keep, supervisor);
                Ok(Some(snapshot))
            }
            SnapshotResult::Diverged(why) => {
                self.warn(why, supervisor);
                Ok(None)
            }
        }
    }

    /// Starts to write `snapshot` as the current step's checkpoint, with the loop's state as it is now.
    pub(super) fn submit(&mut self, snapshot: Arc<Snapshot>, keep: Keep, supervisor: &mut dyn Supervisor) {
        self.wait_for_writer(supervisor);
        // This puts back any of the run's logs that has been deleted, and flushes them. A failure is tried again at the
        // next save, and reported at the end.
        let _ = self.journal.repair();

        let progress = RunProgress {
            position: self.position.clone(),
            journal: self.journal.position,
            applied_edits: self.journal.applied_edits().into(),
            // These are sampled replies that the next step trains on again.
            rollout: self.train_state.objective.unfinished_rollout(self.position.step),
            is_temporary: keep == Keep::UntilNext,
        };
        let limit = self.checkpoint_limit();
        self.saved_step = self.position.step;
        self.writer.submit(Save { snapshot, progress, record: self.current_record(), limit, is_on_disk: false });
    }

    /// Reports a save that has ended, or tries a failed one again. It does not wait.
    pub(super) fn poll_writer(&mut self, supervisor: &mut dyn Supervisor) {
        if let Some(written) = self.writer.poll() {
            self.report_attempt(written, supervisor);
        }
    }

    /// Waits for the attempt to save that is under way, if there is one, and reports it.
    fn wait_for_writer(&mut self, supervisor: &mut dyn Supervisor) {
        if let Some(written) = self.writer.wait() {
            self.report_attempt(written, supervisor);
        }
    }

    /// Takes note of how an attempt to save has ended. The user is told of the first failure, and of the success that
    /// follows it.
    fn report_attempt(&mut self, written: Written, supervisor: &mut dyn Supervisor) {
        let was_failing = self.save_error.is_some();
        match written {
            Written::All(record) => {
                let saved = format!("saved checkpoint-{}", record.step);
                if was_failing {
                    self.notice(saved, supervisor);
                } else {
                    self.journal.log(&saved);
                }

                self.save_error = None;
                self.record = *record;
                supervisor.on_event(TrainEvent::Saved(self.folder().clone()));
            }
            Written::Failed(error) => {
                if !was_failing {
                    let step = self.saved_step;
                    let warning =
                        format!("{error}. Step {step} is kept in memory, and saving it is tried again until it works.");
                    self.warn(warning, supervisor);
                }
                self.save_error = Some(error);
            }
        }
    }

    /// Waits until every save is on disk. For as long as a checkpoint exists only in memory, this does not give up,
    /// unless the run's folder is gone.
    pub(super) fn wait_until_saved(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        let mut deadline = Instant::now() + RETRY_TIMEOUT;
        loop {
            self.wait_for_writer(supervisor);
            // The timeout does not begin to run until every checkpoint is on disk.
            if self.writer.has_unsaved_steps() {
                deadline = Instant::now() + RETRY_TIMEOUT;
            }
            if self.writer.is_idle() || Instant::now() > deadline || self.folder().is_deleted() {
                break;
            }

            // Viewers are still served meanwhile. A request to stop is ignored, since the run is ending already.
            supervisor.between_layers();
            std::thread::sleep(POLL_INTERVAL);
            self.poll_writer(supervisor);
        }

        match self.save_error.take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}

/// Calls `write` until it succeeds, or for a few seconds.
pub fn with_retries<T>(mut write: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let mut delay = POLL_INTERVAL;
    loop {
        let result = write();
        if result.is_ok() || start.elapsed() + delay >= RETRY_TIMEOUT {
            return result;
        }
        std::thread::sleep(delay);
        delay *= 2;
    }
}

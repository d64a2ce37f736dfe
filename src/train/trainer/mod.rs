//! [`Trainer`], which runs the training loop and is the single writer of the run folder.
//!
//! It runs on rank 0 only. A run that is stopped and resumed produces the same numbers as one that ran without a break.
//! Only a failed step ends a run, and then the steps before it are saved.
//!
//! This file has the trainer's state. Its methods are divided by topic: `open` starts or resumes a run, `steps` is the
//! loop, which calls on `live_edits`, `logging`, `save` and `evaluate`, and `finish` ends the run. A caller
//! watches and steers it as a `supervisor`, may end it early with `stop_at`, and measures its speed with `throughput`.

mod evaluate;
#[cfg(test)]
mod fault_tests;
mod finish;
mod live_edits;
mod logging;
mod open;
mod save;
mod steps;
mod stop_at;
mod supervisor;
mod throughput;

use std::sync::Arc;

pub use stop_at::StopAt;
pub use supervisor::{StepRequest, Supervisor, TrainEvent};
pub use throughput::Throughput;

use super::{
    checkpoint::{CheckpointWriter, LoopState},
    folder::{Journal, RunLock},
    step::{Schedule, TrainState},
};
use crate::{
    adapter::Adapter,
    config::{Experiment, Interval, flatten},
    error::Error,
    files::HeldFolder,
    runs::Record,
};

/// A run fails after this many consecutive steps whose loss or gradient is not finite.
const MAX_NON_FINITE_STEPS: usize = 3;
const DIVERGENCE_HINT: &str = "A lower `learning_rate` usually prevents this.";

/// How a run ended, if it did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    Stopped,
}

/// How a piece of work has ended that a stop can interrupt.
#[derive(Clone, Copy, PartialEq)]
#[must_use]
enum Completion {
    Done,
    Interrupted,
}

/// A run that is open for training, with its folder locked.
pub struct Trainer {
    lock: Arc<RunLock>,
    /// The experiment, with the live edits so far applied.
    experiment: Experiment,
    train_state: TrainState,
    journal: Journal,
    /// Whether the journal's latest write failed. The user is told once, and not for each row.
    journal_is_failing: bool,
    /// The run.json that is on disk.
    record: Record,
    position: LoopState,
    writer: CheckpointWriter,
    /// The step of the newest checkpoint that is on disk or has been given to the writer.
    saved_step: usize,
    /// Why the latest attempt to save failed, if it did.
    save_error: Option<Error>,
    /// Whether the caller has ended the run at a step of its choice, so that nobody is waiting for the process to end.
    is_stop_planned: bool,
}

impl Trainer {
    pub fn folder(&self) -> &HeldFolder {
        &self.lock.folder
    }

    pub fn adapter(&self) -> Arc<Adapter> {
        self.train_state.adapter.clone()
    }

    pub fn data_hash(&self) -> &str {
        &self.record.data_hash
    }

    pub fn steps_done(&self) -> usize {
        self.position.step
    }

    fn schedule(&self) -> Schedule {
        Schedule::new(&self.experiment.train, self.train_state.plan.corpus.train.len())
    }

    /// How many checkpoints to keep, or `None` for all. While steps are not finite, the newest weights may be to blame,
    /// so older checkpoints stay.
    fn checkpoint_limit(&self) -> Option<usize> {
        if !self.position.not_finite.is_empty() {
            return None;
        }
        self.experiment.train.save_total_limit.map(usize::from)
    }

    /// The record, updated with the loop's current step, loss and settings.
    fn current_record(&self) -> Record {
        let position = &self.position;
        Record {
            step: position.step,
            total_steps: self.schedule().total,
            // A run that stops before its first logged row is still compared with others by its loss.
            loss: position.last_loss.or(position.window.mean_loss()),
            best: position.best.clone(),
            baseline: position.baseline.clone(),
            evaluation: position.evaluation.clone(),
            stopped_early: self.should_stop_early(),
            settings: flatten(&self.experiment),
            ..self.record.clone()
        }
    }

    /// Whether the current step is one of those that come `every` so many steps.
    fn is_multiple_of(&self, every: Option<Interval>) -> bool {
        every.is_some_and(|every| self.position.step.is_multiple_of(self.schedule().steps_in(every)))
    }
}

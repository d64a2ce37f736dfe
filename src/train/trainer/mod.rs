//! The training loop: steps, logging, live edits and stopping.
//!
//! It runs on rank 0 only, and is the single writer of the run folder. A run that is stopped and resumed produces the
//! same numbers as one that ran without a break. Only a failed step ends a run, and then the steps before it are saved.
//! The caller owns the loop: it calls `begin`, then `step` until that gives an outcome, and then `finish`. Starting and
//! resuming are in `open`.

mod evaluate;
mod finish;
mod open;
mod save;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    checkpoint::{CheckpointWriter, LoopState},
    folder::{self, RunLock},
    journal::{Journal, LiveEdit},
    ranks,
    schedule::{Schedule, StopAt},
    state::{StepResult, TrainState},
    supervisor::{Supervisor, TrainEvent},
};
use crate::{
    adapter::Adapter,
    config::{Experiment, Interval, Setting, Timing, changes, flatten},
    error::{Error, ErrorKind, Result, without_panic},
    files::HeldFolder,
    runs::{ObjectiveFigures, Record, metrics::Row},
    text::{display_path, list},
};

/// A run fails after this many consecutive steps whose loss or gradient is not finite.
const MAX_NON_FINITE_STEPS: usize = 3;
const DIVERGENCE_HINT: &str = "A lower `learning_rate` is the usual cure.";

/// How a run ended, if it did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    Stopped,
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
    /// Messages from opening the run, which are sent when the loop starts.
    notices: Vec<String>,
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
        Schedule::new(&self.experiment.train, self.train_state.job.corpus.train.len())
    }

    fn checkpoint_limit(&self) -> Option<usize> {
        self.experiment.train.save_total_limit.map(usize::from)
    }

    /// The record, updated with the loop's current step, loss and settings.
    fn current_record(&self) -> Record {
        let LoopState { step, best, baseline, evaluation, last_loss, window, .. } = self.position.clone();
        // A run that stops before its first logged row is still compared with others by its loss.
        let loss = last_loss.or((window.steps > 0).then(|| window.loss_sum / window.steps as f64));
        let (total_steps, stopped_early) = (self.schedule().total, self.has_lost_patience());
        let settings = flatten(&self.experiment);
        Record { step, best, baseline, evaluation, stopped_early, loss, total_steps, settings, ..self.record.clone() }
    }

    /// Trains until the last step, a stop or `stop_at`, and writes the final status to run.json.
    pub fn run(mut self, stop_at: Option<StopAt>, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        let mut outcome = self.begin(supervisor).map(|()| None);
        while let Ok(None) = outcome {
            outcome = match stop_at.filter(|stop_at| self.has_reached(*stop_at)) {
                Some(_) => Ok(Some(self.plan_stop())),
                None => self.step(supervisor),
            };
        }
        self.finish(outcome.map(|outcome| outcome.unwrap_or(Outcome::Stopped)), supervisor)
    }

    /// Reports the start of training.
    pub fn begin(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.journal.log(&format!("training from step {} on {}", self.position.step, self.record.device));
        for notice in std::mem::take(&mut self.notices) {
            self.notice(notice, supervisor);
        }
        supervisor.on_event(TrainEvent::Config(self.experiment.clone().into(), self.schedule()));
        Ok(self.train_state.job.model.compute()?.keep_memory(true)?)
    }

    /// Whether the run has come to `stop_at` and would go on from there.
    fn has_reached(&self, stop_at: StopAt) -> bool {
        let total = self.schedule().total;
        (stop_at.step(total)..total).contains(&self.position.step)
            && !self.position.evaluation_is_due
            && !self.has_lost_patience()
    }

    /// The outcome with which to finish the run here, after a whole evaluation of this step.
    fn plan_stop(&mut self) -> Outcome {
        self.is_stop_planned = true;
        Outcome::Stopped
    }

    /// Trains one step, with its logging, evaluation and checkpoint. Returns an outcome when the run is over.
    pub fn step(&mut self, supervisor: &mut dyn Supervisor) -> Result<Option<Outcome>> {
        without_panic(|| {
            if !self.evaluate_if_due(supervisor)? {
                return Ok(Some(Outcome::Stopped));
            }
            self.poll_writer(supervisor);
            if self.folder().is_deleted() {
                return Err(Error::failure(format!("{} has been deleted", display_path(&self.folder().location()))));
            }
            let request = supervisor.before_step();
            self.apply_due_edits(supervisor)?;
            self.take_edits(request.edits, supervisor)?;
            if self.position.step >= self.schedule().total || self.has_lost_patience() {
                self.log_window(supervisor);
                self.position.evaluation_is_due = self.is_unevaluated();
                return Ok(Some(if self.evaluate_if_due(supervisor)? { Outcome::Finished } else { Outcome::Stopped }));
            }
            let goes_on = !request.stop
                && !folder::stop_is_requested(self.folder())
                && self.update_weights(request.wants_diagnostics, supervisor)?
                && self.log_save_and_evaluate(supervisor)?;
            Ok((!goes_on).then_some(Outcome::Stopped))
        })
    }

    /// Runs the step's passes and its update. Returns false if a stop has interrupted it.
    fn update_weights(&mut self, wants_diagnostics: bool, supervisor: &mut dyn Supervisor) -> Result<bool> {
        let start = Instant::now();
        let mut paused = Duration::ZERO;
        let mut pause = || {
            let began = Instant::now();
            let stops = supervisor.between_layers();
            paused += began.elapsed();
            // Ranks must agree on every step, so with several a stop waits for the step's end.
            if stops && ranks::count() == 1 { Err(Error::cancelled()) } else { Ok(()) }
        };
        match self.train_state.step(&self.experiment.train, self.position.step, wants_diagnostics, &mut pause) {
            Err(error) if error.kind() == ErrorKind::Cancelled => Ok(false),
            result => self.record_step(result?, start.elapsed() - paused, supervisor).map(|()| true),
        }
    }

    /// Does whichever of these are due after the step that has just finished. Returns false if a stop has interrupted it.
    fn log_save_and_evaluate(&mut self, supervisor: &mut dyn Supervisor) -> Result<bool> {
        if self.position.step % self.experiment.train.logging_steps == 0 {
            self.log_window(supervisor);
        }
        // The last step is evaluated and saved whatever its number.
        if self.position.step < self.schedule().total {
            self.position.evaluation_is_due =
                self.is_multiple_of(self.experiment.train.eval_steps) && self.is_unevaluated();
            if !self.position.evaluation_is_due && self.is_multiple_of(self.experiment.train.save_steps) {
                self.save(save::Keep::ByLimit, supervisor)?;
            }
        }
        self.evaluate_if_due(supervisor)
    }

    /// Whether the current step is one of those that come `every` so many steps.
    fn is_multiple_of(&self, every: Option<Interval>) -> bool {
        every.is_some_and(|every| self.position.step.is_multiple_of(self.schedule().steps_in(every)))
    }

    /// Applies a viewer's live edits. An edit can ruin the weights, so the steps before it are saved first.
    fn take_edits(&mut self, settings: Vec<Setting>, supervisor: &mut dyn Supervisor) -> Result<()> {
        match self.queue_edit(settings) {
            Ok(false) => return Ok(()),
            Ok(true) => self.flush_journal(supervisor),
            Err(error) => self.warn(format!("the edit is not applied: {error}"), supervisor),
        }
        if self.position.step > self.saved_step {
            self.save(save::Keep::UntilNext, supervisor)?;
        }
        self.apply_due_edits(supervisor)
    }

    /// Queues, as one edit, those of `settings` that are live keys and differ from the current config. Returns whether
    /// there were any.
    fn queue_edit(&mut self, settings: Vec<Setting>) -> Result<bool> {
        if settings.is_empty() {
            return Ok(false);
        }
        let wanted = changes(&self.experiment, &self.experiment.overridden(settings)?).into_iter();
        let live = wanted.filter(|change| change.timing() == Timing::Live);
        let changed: serde_json::Map<_, _> = live.map(|change| (change.key, change.to)).collect();
        let has_changes = !changed.is_empty();
        if has_changes {
            self.journal.queue_edit(LiveEdit { step: self.position.step, changed });
        }
        Ok(has_changes)
    }

    /// Applies the queued edits that are due at this step, and logs each as a row of metrics.
    fn apply_due_edits(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        while let Some(edit) = self.journal.next_edit(self.position.step) {
            self.experiment = self.experiment.overridden(edit.settings())?;
            if self.experiment.train.init_adapter.is_some() && edit.changed.contains_key("lora.dropout") {
                self.notice("`lora.dropout` has no effect here: `init_adapter` keeps its own".into(), supervisor);
            }
            self.write_row(Row { step: self.position.step, changed: Some(edit.changed), ..Row::default() }, supervisor);
            supervisor.on_event(TrainEvent::Config(self.experiment.clone().into(), self.schedule()));
        }
        Ok(())
    }

    /// Counts a finished step and reports it. Fails if too many consecutive steps were not finite.
    fn record_step(&mut self, result: StepResult, time: Duration, supervisor: &mut dyn Supervisor) -> Result<()> {
        let data = &self.train_state.job.corpus.train;
        let position = &mut self.position;
        let is_finite = result.is_finite();
        position.step += 1;
        let step = position.step;
        result.group.into_iter().for_each(|group| supervisor.on_event(TrainEvent::Group(group)));
        supervisor.on_event(TrainEvent::Step {
            step,
            loss: is_finite.then_some(result.loss),
            reward: result.figures.reward,
            tokens: result.tokens,
            time,
            diagnostics: result.diagnostics,
        });
        if is_finite {
            let window = &mut position.window;
            window.steps += 1;
            window.loss_sum += result.loss;
            window.tokens += result.trained_tokens;
            window.figure_sums.add(result.figures, 1.0);
            window.grad_norm = result.grad_norm;
            window.learning_rate = result.learning_rate;
            position.not_finite.clear();
            return Ok(());
        }
        position.not_finite.push(result.sequences.iter().map(|&index| data.line_of(index)).collect());
        let lines = position.not_finite.iter().map(list).collect::<Vec<_>>().join("; ");
        let diverged = (position.not_finite.len() >= MAX_NON_FINITE_STEPS).then(|| {
            Error::failure(format!(
                "{MAX_NON_FINITE_STEPS} steps in a row were not finite, on lines {lines} of {}",
                display_path(&data.path)
            ))
            .note(format_args!("None of them was applied. {DIVERGENCE_HINT}"))
        });
        let why = format!("the loss is {} and the gradient's norm {}", result.loss as f32, result.grad_norm as f32);
        self.write_row(Row { step, skipped: Some(why), ..Row::default() }, supervisor);
        diverged.map_or(Ok(()), Err)
    }

    /// Writes a row of metrics for the steps since the last such row, if there were any.
    fn log_window(&mut self, supervisor: &mut dyn Supervisor) {
        let window = std::mem::take(&mut self.position.window);
        let step = self.position.step;
        if window.steps == 0 {
            return;
        }
        self.position.last_loss = Some(window.loss_sum / window.steps as f64);
        let epoch = Some(step as f64 / self.schedule().steps_per_epoch as f64);
        let loss = self.position.last_loss;
        let grad_norm = Some(window.grad_norm);
        let learning_rate = Some(window.learning_rate);
        let tokens = Some(window.tokens);
        let mut figures = ObjectiveFigures::default();
        figures.add(window.figure_sums, 1.0 / window.steps as f64);
        self.write_row(
            Row { step, epoch, loss, grad_norm, learning_rate, tokens, figures, ..Row::default() },
            supervisor,
        )
    }

    fn write_row(&mut self, row: Row, supervisor: &mut dyn Supervisor) {
        self.journal.add(&row);
        self.flush_journal(supervisor);
        supervisor.on_event(TrainEvent::Row(row.into()));
    }

    fn flush_journal(&mut self, supervisor: &mut dyn Supervisor) {
        let flushed = self.journal.flush();
        if let (Err(error), false) = (&flushed, self.journal_is_failing) {
            self.warn(format!("{error}. Training goes on, and this will be written as soon as it can be."), supervisor);
        }
        self.journal_is_failing = flushed.is_err();
    }

    fn notice(&self, notice: String, supervisor: &mut dyn Supervisor) {
        self.journal.log(&notice);
        supervisor.on_event(TrainEvent::Notice(notice));
    }

    fn warn(&self, warning: String, supervisor: &mut dyn Supervisor) {
        self.journal.log(&format!("warning: {warning}"));
        supervisor.on_event(TrainEvent::Warning(warning));
    }
}

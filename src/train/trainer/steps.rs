//! The training loop. Each step applies any live edits, updates the weights, and then logs, saves and evaluates if due.

use std::time::{Duration, Instant};

use super::{
    Completion, DIVERGENCE_HINT, MAX_NON_FINITE_STEPS, Outcome, StopAt, Supervisor, TrainEvent, Trainer, save::Keep,
};
use crate::{
    error::{Error, ErrorKind, Result, without_panic},
    runs::metrics::MetricsRow,
    text::{display_path, list},
    train::{
        distributed::termination,
        folder, ranks,
        step::{Diagnostics, StepResult},
    },
};

impl Trainer {
    /// Trains until the last step, a stop or `stop_at`, and writes the final status to run.json.
    pub fn run(mut self, stop_at: Option<StopAt>, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        let outcome = self.train(stop_at, supervisor);
        self.finish(outcome, supervisor)
    }

    fn train(&mut self, stop_at: Option<StopAt>, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        self.begin(supervisor)?;
        loop {
            if stop_at.is_some_and(|stop_at| self.has_reached(stop_at)) {
                // Nobody is waiting for the process to end, so an evaluation after this stop may take its time.
                self.is_stop_planned = true;
                return Ok(Outcome::Stopped);
            }
            if let Some(outcome) = without_panic(|| self.step(supervisor))? {
                return Ok(outcome);
            }
        }
    }

    /// Reports the start of training, and has the device keep the memory that one step frees for the next.
    fn begin(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        if ranks::count() > 1 {
            termination::watch()?;
        }

        self.journal.log(&format!("training from step {} on {}", self.position.step, self.record.device));
        if let Some(warning) = self.train_state.all_reduce.warning.take() {
            self.warn(warning, supervisor);
        }
        supervisor.on_event(TrainEvent::Config(self.experiment.clone().into(), self.schedule()));

        self.train_state.plan.model.compute()?.keep_memory(true)?;
        Ok(())
    }

    /// Whether the run has come to `stop_at` and would go on from there. An evaluation that is due is done first.
    fn has_reached(&self, stop_at: StopAt) -> bool {
        let total = self.schedule().total;
        let step = self.position.step;
        let goes_on = step < total && !self.should_stop_early();
        step >= stop_at.step(total) && goes_on && !self.position.evaluation_is_due
    }

    /// Trains one step, with its logging, evaluation and checkpoint. Returns an outcome when the run is over.
    fn step(&mut self, supervisor: &mut dyn Supervisor) -> Result<Option<Outcome>> {
        // This is the evaluation before the first step, or one that was still due in the checkpoint of a resume.
        if self.evaluate_if_due(supervisor)? == Completion::Interrupted {
            return Ok(Some(Outcome::Stopped));
        }
        self.poll_writer(supervisor);
        if self.folder().is_deleted() {
            return Err(Error::failure(format!("{} has been deleted", display_path(&self.folder().location()))));
        }

        let request = supervisor.before_step();
        // The edits that a resume replays come before the new ones.
        self.apply_due_edits(supervisor)?;
        self.take_edits(request.edits, supervisor)?;

        if self.position.step >= self.schedule().total || self.should_stop_early() {
            return self.log_and_evaluate_last_step(supervisor).map(Some);
        }
        if request.stop || folder::stop_is_requested(self.folder()) {
            return Ok(Some(Outcome::Stopped));
        }

        let diagnostics = if request.wants_diagnostics { Diagnostics::Collect } else { Diagnostics::Skip };
        if self.update_weights(diagnostics, supervisor)? == Completion::Interrupted {
            return Ok(Some(Outcome::Stopped));
        }
        match self.log_save_and_evaluate(supervisor)? {
            Completion::Done => Ok(None),
            Completion::Interrupted => Ok(Some(Outcome::Stopped)),
        }
    }

    /// Runs the step's passes and its update.
    fn update_weights(&mut self, diagnostics: Diagnostics, supervisor: &mut dyn Supervisor) -> Result<Completion> {
        let start = Instant::now();
        let mut paused = Duration::ZERO;
        let stepped = self.train_state.step(&self.experiment.train, self.position.step, diagnostics, &mut || {
            pause_between_layers(supervisor, &mut paused)
        });

        let result = match stepped {
            Ok(result) => result,
            Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(Completion::Interrupted),
            Err(error) => return Err(error),
        };
        self.record_step(result, start.elapsed() - paused, supervisor)?;
        Ok(Completion::Done)
    }

    /// Does whichever of these are due after the step that has just finished.
    fn log_save_and_evaluate(&mut self, supervisor: &mut dyn Supervisor) -> Result<Completion> {
        if self.position.step % self.experiment.train.logging_steps == 0 {
            self.log_window(supervisor);
        }

        // The last step is left to `log_and_evaluate_last_step`, which evaluates it whatever its number.
        if self.position.step < self.schedule().total {
            self.position.evaluation_is_due =
                self.is_multiple_of(self.experiment.train.eval_steps) && self.is_unevaluated();
            // An evaluation saves its step itself.
            if !self.position.evaluation_is_due && self.is_multiple_of(self.experiment.train.save_steps) {
                self.save(Keep::ByLimit, supervisor)?;
            }
        }
        self.evaluate_if_due(supervisor)
    }

    /// Logs and evaluates a run that has no step left. It has finished, unless a stop interrupts that evaluation.
    fn log_and_evaluate_last_step(&mut self, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        self.log_window(supervisor);
        self.position.evaluation_is_due = self.is_unevaluated();
        if self.evaluate_if_due(supervisor)? == Completion::Interrupted {
            return Ok(Outcome::Stopped);
        }

        if let Err(error) = self.train_state.objective.finish() {
            // A reward program has failed. If that spoiled the last evaluation, a resume has it left to do.
            if self.position.evaluation_failed {
                self.position.evaluated_at = None;
            }
            return Err(error);
        }
        Ok(Outcome::Finished)
    }

    /// Counts a finished step and reports it. Fails if too many consecutive steps were not finite.
    fn record_step(&mut self, mut result: StepResult, time: Duration, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.position.step += 1;
        // This is one group of the replies that the step has sampled, to be shown.
        if let Some(group) = result.group.take() {
            supervisor.on_event(TrainEvent::Group(group));
        }
        supervisor.on_event(TrainEvent::Step {
            step: self.position.step,
            loss: result.is_finite().then_some(result.loss),
            reward: result.figures.reward,
            tokens: result.tokens,
            time,
            diagnostics: result.diagnostics.take(),
        });

        if !result.is_finite() {
            return self.record_skipped_step(&result, supervisor);
        }

        // The window sums up the steps since the last row of metrics.
        let window = &mut self.position.window;
        window.steps += 1;
        window.loss_sum += result.loss;
        window.tokens += result.trained_tokens;
        window.figure_sums.add(result.figures, 1.0);
        window.grad_norm = result.grad_norm;
        window.learning_rate = result.learning_rate;
        self.position.not_finite.clear();
        Ok(())
    }

    /// Logs a step that was not finite, and fails if that makes too many in a row.
    fn record_skipped_step(&mut self, result: &StepResult, supervisor: &mut dyn Supervisor) -> Result<()> {
        let data = &self.train_state.plan.corpus.train;
        let line_numbers = result.sequences.iter().map(|&index| data.line_of(index)).collect();
        self.position.not_finite.push(line_numbers);

        let why = format!("the loss is {} and the gradient's norm {}", result.loss as f32, result.grad_norm as f32);
        let row = MetricsRow { step: self.position.step, skipped: Some(why), ..MetricsRow::default() };
        self.write_row(row, supervisor);

        if self.position.not_finite.len() < MAX_NON_FINITE_STEPS {
            return Ok(());
        }
        let lines_of_steps: Vec<_> = self.position.not_finite.iter().map(list).collect();
        let error = Error::failure(format!(
            "{MAX_NON_FINITE_STEPS} steps in a row were not finite, on lines {} of {}",
            lines_of_steps.join("; "),
            display_path(&self.train_state.plan.corpus.train.path)
        ));
        Err(error.note(format_args!("None of them was applied. {DIVERGENCE_HINT}")))
    }
}

/// Lets the supervisor work in the middle of a step, and adds that time to `paused`. A stop cancels the step.
fn pause_between_layers(supervisor: &mut dyn Supervisor, paused: &mut Duration) -> Result<()> {
    let start = Instant::now();
    let wants_stop = supervisor.between_layers();
    *paused += start.elapsed();

    // Ranks must agree on every step, so with several a stop waits for the step's end, unless the job is terminated.
    if wants_stop && ranks::count() == 1 {
        return Err(Error::cancelled());
    }
    termination::cancel_if_begun()
}

//! The training loop. Each step applies any live edits, updates the weights, and then logs, saves and evaluates if due.

use std::time::{Duration, Instant};

use super::{DIVERGENCE_HINT, MAX_NON_FINITE_STEPS, Outcome, StopAt, Supervisor, TrainEvent, Trainer, save::Keep};
use crate::{
    error::{Error, ErrorKind, Result, without_panic},
    runs::metrics::MetricsRow,
    text::{display_path, list},
    train::{folder, ranks, step::StepResult},
};

impl Trainer {
    /// Trains until the last step, a stop or `stop_at`, and writes the final status to run.json.
    pub fn run(mut self, stop_at: Option<StopAt>, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        let mut outcome = self.begin(supervisor).map(|()| None);
        while let Ok(None) = outcome {
            self.is_stop_planned = stop_at.is_some_and(|stop_at| self.has_reached(stop_at));
            outcome = if self.is_stop_planned { Ok(Some(Outcome::Stopped)) } else { self.step(supervisor) };
        }
        self.finish(outcome.map(|outcome| outcome.unwrap_or(Outcome::Stopped)), supervisor)
    }

    /// Reports the start of training.
    fn begin(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.journal.log(&format!("training from step {} on {}", self.position.step, self.record.device));
        if let Some(warning) = self.train_state.all_reduce.warning.take() {
            self.warn(warning, supervisor);
        }
        supervisor.on_event(TrainEvent::Config(self.experiment.clone().into(), self.schedule()));
        Ok(self.train_state.plan.model.compute()?.keep_memory(true)?)
    }

    /// Whether the run has come to `stop_at` and would go on from there.
    fn has_reached(&self, stop_at: StopAt) -> bool {
        let total = self.schedule().total;
        (stop_at.step(total)..total).contains(&self.position.step)
            && !self.position.evaluation_is_due
            && !self.should_stop_early()
    }

    /// Trains one step, with its logging, evaluation and checkpoint. Returns an outcome when the run is over.
    fn step(&mut self, supervisor: &mut dyn Supervisor) -> Result<Option<Outcome>> {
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
            if self.position.step >= self.schedule().total || self.should_stop_early() {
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

    /// Does whichever of these are due after the step that has just finished. Returns false if a stop has interrupted
    /// it.
    fn log_save_and_evaluate(&mut self, supervisor: &mut dyn Supervisor) -> Result<bool> {
        if self.position.step % self.experiment.train.logging_steps == 0 {
            self.log_window(supervisor);
        }
        // The last step is evaluated and saved whatever its number.
        if self.position.step < self.schedule().total {
            self.position.evaluation_is_due =
                self.is_multiple_of(self.experiment.train.eval_steps) && self.is_unevaluated();
            if !self.position.evaluation_is_due && self.is_multiple_of(self.experiment.train.save_steps) {
                self.save(Keep::ByLimit, supervisor)?;
            }
        }
        self.evaluate_if_due(supervisor)
    }

    /// Counts a finished step and reports it. Fails if too many consecutive steps were not finite.
    fn record_step(&mut self, result: StepResult, time: Duration, supervisor: &mut dyn Supervisor) -> Result<()> {
        let data = &self.train_state.plan.corpus.train;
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
        self.write_row(MetricsRow { step, skipped: Some(why), ..MetricsRow::default() }, supervisor);
        diverged.map_or(Ok(()), Err)
    }
}

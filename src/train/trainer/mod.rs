//! The training loop: steps, logging, evaluation, checkpoints, live edits and stopping.
//!
//! It runs on rank 0 only, and is the single writer of the run folder. A run that is stopped and resumed produces the
//! same numbers as one that ran without a break. Starting and resuming are in `open`.

mod open;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    checkpoint::{self, LoopState, Snapshot},
    folder::{self, RunLock},
    journal::{Journal, LiveEdit},
    rank_command::dismiss,
    ranks,
    schedule::Schedule,
    state::{StepResult, TrainState},
    supervisor::{Supervisor, TrainEvent},
};
use crate::{
    adapter::{Adapter, file::ADAPTER},
    config::{Experiment, Metric, Quantize, Setting, Timing, changes, flatten},
    error::{Error, ErrorKind, Result},
    files::Staged,
    infer::TextMetrics,
    runs::{Best, Record, Status, metrics::Row},
    text::{display_path, list, shell_word},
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
    /// The run folder.
    run: PathBuf,
    /// The experiment, with the live edits so far applied.
    experiment: Experiment,
    train_state: TrainState,
    journal: Journal,
    /// The run.json that is on disk.
    record: Record,
    position: LoopState,
    /// The thread that is writing a checkpoint, and the record that will be current once it has finished.
    saving: Option<(Record, JoinHandle<Result<()>>)>,
    /// Messages from opening the run, which are sent when the loop starts.
    notices: Vec<String>,
    _lock: RunLock,
}

impl Trainer {
    pub fn folder(&self) -> &Path {
        &self.run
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
        let LoopState { step, best, last_loss: loss, .. } = self.position;
        let settings = flatten(&self.experiment);
        Record { step, best, loss, total_steps: self.schedule().total, settings, ..self.record.clone() }
    }

    /// Trains until the last step or a stop, and writes the final status to run.json.
    pub fn run(mut self, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        self.journal.log(&format!("training from step {} on {}", self.position.step, self.record.device));
        for notice in std::mem::take(&mut self.notices) {
            self.notice(notice, supervisor);
        }
        supervisor.on_event(TrainEvent::Config(self.experiment.clone().into(), self.schedule()));
        let compute = self.train_state.job.model.compute()?.clone();
        compute.keep_memory(true)?;
        let outcome =
            self.run_steps(supervisor).and_then(|outcome| self.finish_run(outcome, supervisor).map(|()| outcome));
        let saved = self.finish_saving(supervisor);
        // This fails too if the GPU has failed, and then the run's own error is the one to report.
        let _ = compute.keep_memory(false);
        let outcome = outcome
            .and_then(|outcome| saved.and_then(|()| dismiss()).map(|()| outcome))
            .map_err(|error| self.add_resume_hint(error));
        (self.record.status, self.record.error) = match &outcome {
            Ok(Outcome::Finished) => (Status::Finished, None),
            Ok(Outcome::Stopped) => (Status::Stopped, None),
            Err(error) => (Status::Failed, Some(error.to_string())),
        };
        self.journal.log(&format!(
            "{} at step {}. {}",
            self.record.status.name(),
            self.position.step,
            self.record.error.as_deref().unwrap_or_default()
        ));
        self.record.worker = None;
        let recorded = folder::write_record(&self.run, &self.record);
        outcome.and_then(|outcome| recorded.map(|()| outcome))
    }

    /// Adds the command that resumes the run to an error, with a leaner setting if memory ran out.
    fn add_resume_hint(&self, error: Error) -> Error {
        let resume = format!("loradeck resume {}", shell_word(&display_path(&self.run)));
        let next = match self.record.step {
            0 => format!("No checkpoint was saved yet. To start again: {resume}"),
            step => format!("The checkpoints so far are good. To go on from step {step}: {resume}"),
        };
        let config = &self.experiment.train;
        match error.kind() {
            // A checkpoint may hold the very weights that diverged.
            _ if self.has_diverged() => error,
            ErrorKind::OutOfMemory => {
                let leaner = match (config.gradient_checkpointing, config.quantize) {
                    (false, _) => "gradient_checkpointing=true",
                    (_, Quantize::None) => "quantize=q8",
                    _ => "quantize=q4",
                };
                error.note(format_args!("{next} --set {leaner}"))
            }
            _ => error.note(next),
        }
    }

    /// Whether too many consecutive steps were not finite, or the run's last step or evaluation was not finite and
    /// there is no best checkpoint to fall back on.
    fn has_diverged(&self) -> bool {
        let LoopState { step, best, evaluated_at, ref not_finite, .. } = self.position;
        let ends_badly =
            step >= self.schedule().total && best.is_none() && (!not_finite.is_empty() || evaluated_at == Some(step));
        ends_badly || not_finite.len() >= MAX_NON_FINITE_STEPS
    }

    /// Runs steps, with their logging, evaluation and checkpoints, until the schedule ends or a stop is requested.
    fn run_steps(&mut self, supervisor: &mut dyn Supervisor) -> Result<Outcome> {
        loop {
            if self.saving.as_ref().is_some_and(|(_, writer)| writer.is_finished()) {
                self.finish_saving(supervisor)?;
            }
            let request = supervisor.before_step();
            self.apply_due_edits(supervisor)?;
            self.queue_edit(request.edits)?;
            self.apply_due_edits(supervisor)?;
            if self.position.step >= self.schedule().total {
                return Ok(Outcome::Finished);
            }
            if request.stop || folder::stop_is_requested(&self.run) {
                return Ok(Outcome::Stopped);
            }
            // Ranks must agree on every step, so with several a stop waits for the step's end.
            let start = Instant::now();
            let mut paused = Duration::ZERO;
            let mut pause = || {
                let began = Instant::now();
                let stops = supervisor.between_layers();
                paused += began.elapsed();
                if stops && ranks::count() == 1 { Err(Error::cancelled()) } else { Ok(()) }
            };
            match self.train_state.step(
                &self.experiment.train,
                self.position.step,
                request.wants_diagnostics,
                &mut pause,
            ) {
                Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(Outcome::Stopped),
                result => self.record_step(result?, start.elapsed() - paused, supervisor)?,
            }
            let config = &self.experiment.train;
            let step = self.position.step;
            let [logs, evaluates, saves] = [Some(config.logging_steps), config.eval_steps, config.save_steps]
                .map(|every| every.is_some_and(|every| step % every == 0));
            if logs {
                self.log_window(supervisor)?;
            }
            // The last step is evaluated and saved by `finish_run`.
            if step < self.schedule().total && ((evaluates && self.evaluate(supervisor)?) | saves) {
                self.save(supervisor)?;
            }
        }
    }

    /// Does the last evaluation and checkpoint of a run that has finished or been stopped.
    fn finish_run(&mut self, outcome: Outcome, supervisor: &mut dyn Supervisor) -> Result<()> {
        let step = self.position.step;
        if outcome == Outcome::Finished {
            self.log_window(supervisor)?;
            if self.position.evaluated_at != Some(step) {
                self.evaluate(supervisor)?;
            }
            self.save(supervisor)?;
            self.finish_saving(supervisor)?;
            if self.has_diverged() {
                return Err(Error::failure("the run's last loss is not finite").note(DIVERGENCE_HINT));
            }
            return self.write_model();
        }
        // A stop saves before it evaluates, since a scheduler may kill the process within seconds. The evaluation is
        // then not part of the checkpoint, so a resume drops that row and matches an unbroken run.
        self.save(supervisor)?;
        self.finish_saving(supervisor)?;
        if self.position.evaluated_at != Some(step) && step > 0 && self.evaluate(supervisor)? {
            self.record = self.current_record();
            checkpoint::publish_adapter(&self.run, step, &self.record)?;
        }
        Ok(())
    }

    /// For a model trained from scratch, writes a `model/` folder that can be used as a `base_model`.
    fn write_model(&self) -> Result<()> {
        let model = &self.train_state.job.model;
        if model.base.is_some() {
            return Ok(());
        }
        model.set_modules(model.read_modules(&self.run.join(ADAPTER))?.as_deref())?;
        let staged = Staged::folder(&self.run.join("model"))?;
        crate::export::write_model(
            model,
            &Default::default(),
            &self.train_state.job.corpus.encoder,
            None,
            &staged.path(),
            &mut |_| Ok(()),
        )?;
        staged.publish()
    }

    /// Queues, as one edit, those of `settings` that are live keys and differ from the current config.
    fn queue_edit(&mut self, settings: Vec<Setting>) -> Result<()> {
        let wanted = if settings.is_empty() {
            Vec::new()
        } else {
            changes(&self.experiment, &self.experiment.overridden(settings)?)
        };
        let changed: serde_json::Map<_, _> = wanted
            .into_iter()
            .filter(|change| change.timing() == Timing::Live)
            .map(|change| (change.key, change.to))
            .collect();
        if changed.is_empty() {
            Ok(())
        } else {
            self.journal.queue_edit(LiveEdit { step: self.position.step, changed })
        }
    }

    /// Applies the queued edits that are due at this step, and logs each as a row of metrics.
    fn apply_due_edits(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        while let Some(edit) = self.journal.next_edit(self.position.step) {
            self.experiment = self.experiment.overridden(edit.settings())?;
            if self.experiment.train.init_adapter.is_some() && edit.changed.contains_key("lora.dropout") {
                self.notice("`lora.dropout` has no effect here: `init_adapter` keeps its own".into(), supervisor);
            }
            self.write_row(
                Row { step: self.position.step, changed: Some(edit.changed), ..Row::default() },
                supervisor,
            )?;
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
        let tokens = result.sequences.iter().map(|&index| data.sequence(index).len()).sum();
        supervisor.on_event(TrainEvent::Step {
            step,
            loss: is_finite.then_some(result.loss),
            tokens,
            time,
            diagnostics: result.diagnostics,
        });
        if is_finite {
            let window = &mut position.window;
            window.steps += 1;
            window.loss_sum += result.loss;
            window.tokens += result.trained_tokens;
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
        self.write_row(Row { step, skipped: Some(why), ..Row::default() }, supervisor)?;
        diverged.map_or(Ok(()), Err)
    }

    /// Writes a row of metrics for the steps since the last such row, if there were any.
    fn log_window(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        let window = std::mem::take(&mut self.position.window);
        let step = self.position.step;
        if window.steps == 0 {
            return Ok(());
        }
        self.position.last_loss = Some(window.loss_sum / window.steps as f64);
        let epoch = Some(step as f64 / self.schedule().steps_per_epoch as f64);
        let loss = self.position.last_loss;
        let grad_norm = Some(window.grad_norm);
        let learning_rate = Some(window.learning_rate);
        let tokens = Some(window.tokens);
        self.write_row(Row { step, epoch, loss, grad_norm, learning_rate, tokens, ..Row::default() }, supervisor)
    }

    /// Evaluates on the validation rows, if there are any. Returns whether the result is the best so far.
    fn evaluate(&mut self, supervisor: &mut dyn Supervisor) -> Result<bool> {
        let corpus = self.train_state.job.corpus.clone();
        let config = &self.experiment.train;
        let step = self.position.step;
        let Some(val) = &corpus.val else { return Ok(false) };
        supervisor.on_event(TrainEvent::Evaluating);
        let mut pause = || {
            supervisor.between_layers();
            Ok(())
        };
        let loss = self.train_state.evaluate(val, config.eval_batch_size.get(), &mut pause)?;
        let metric = config.metric_for_best_model;
        let mut row = Row { step, eval_loss: loss.is_finite().then_some(loss), ..Row::default() };
        row.skipped = (!loss.is_finite()).then(|| format!("the evaluation's loss is {loss}"));
        if metric != Metric::Loss {
            let text = TextMetrics::generate(self.train_state.runner(), &corpus.encoder, val, &mut pause, &mut |_| {})?;
            row.eval_exact_match = Some(text.exact_match);
            row.eval_chrf = Some(text.chrf);
            row.eval_wer = Some(text.wer);
        }
        let improves = |&value: &f64| {
            self.position
                .best
                .is_none_or(|best| if config.maximises() { value > best.value } else { value < best.value })
        };
        let best = row.metric(metric).filter(improves).map(|value| Best { step, metric, value });
        self.position.best = best.or(self.position.best);
        self.position.evaluated_at = Some(step);
        self.write_row(row, supervisor).map(|()| best.is_some())
    }

    /// Copies the current state, and starts writing it as a checkpoint on another thread.
    fn save(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.finish_saving(supervisor)?;
        let config = &self.experiment.train;
        let dropout = config.init_adapter.is_none().then_some(config.lora.dropout);
        let snapshot = Snapshot::take(&self.train_state, &self.position, self.journal.position, dropout)?;
        let run = self.run.clone();
        let record = self.current_record();
        let limit = self.checkpoint_limit();
        self.saving = Some((record.clone(), std::thread::spawn(move || snapshot.save(&run, &record, limit))));
        Ok(())
    }

    /// Waits for the checkpoint that is being written, if there is one.
    fn finish_saving(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        let Some((record, writer)) = self.saving.take() else { return Ok(()) };
        writer.join().unwrap_or_else(|_| Err(Error::failure("the thread that writes checkpoints crashed")))?;
        self.journal.log(&format!("saved checkpoint-{}", record.step));
        self.record = record;
        supervisor.on_event(TrainEvent::Saved);
        Ok(())
    }

    fn write_row(&mut self, row: Row, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.journal.write(&row)?;
        supervisor.on_event(TrainEvent::Row(row));
        Ok(())
    }

    fn notice(&mut self, notice: String, supervisor: &mut dyn Supervisor) {
        self.journal.log(&notice);
        supervisor.on_event(TrainEvent::Notice(notice));
    }
}

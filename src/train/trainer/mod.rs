//! The loop: steps, logging, evaluation, checkpoints, live edits and stops.

mod open;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    News, Plan, Supervisor,
    checkpoint::{self, Position, Snapshot},
    folder::{self, Best, Claim, Record, Status},
    journal::{Edit, Journal},
    learner::{Learner, Outcome},
    metrics::Row,
    ranks,
};
use crate::{
    adapter::{Adapter, file::ADAPTER},
    config::{Experiment, Metric, Quantize, Setting, Timing, changes, flatten},
    error::{Error, ErrorKind, Result},
    files::Staged,
    infer::TextMetrics,
    text::{display_path, list, shell_word},
};

/// This many steps in a row that are not finite end a run.
const MOST_NOT_FINITE: usize = 3;
const CURE: &str = "A lower `learning_rate` is the usual cure.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    Stopped,
}

pub struct Trainer {
    run: PathBuf,
    /// With the live edits so far.
    experiment: Experiment,
    learner: Learner,
    journal: Journal,
    record: Record,
    position: Position,
    /// The checkpoint that is being written, with what the record will be once it is whole.
    saving: Option<(Record, JoinHandle<Result<()>>)>,
    notices: Vec<String>,
    _claim: Claim,
}

impl Trainer {
    pub fn folder(&self) -> &Path {
        &self.run
    }

    pub fn adapter(&self) -> Arc<Adapter> {
        self.learner.adapter.clone()
    }

    pub fn data_hash(&self) -> &str {
        &self.record.data_hash
    }

    pub fn steps_done(&self) -> usize {
        self.position.step
    }

    fn plan(&self) -> Plan {
        Plan::new(&self.experiment.train, self.learner.job.corpus.train.len())
    }

    fn limit(&self) -> Option<usize> {
        self.experiment.train.save_total_limit.map(usize::from)
    }

    fn record_now(&self) -> Record {
        let Position { step, best, last_loss: loss, .. } = self.position;
        let settings = flatten(&self.experiment);
        Record { step, best, loss, total_steps: self.plan().total, settings, ..self.record.clone() }
    }

    /// Trains until the end or a stop, and records how it went.
    pub fn run(mut self, supervisor: &mut dyn Supervisor) -> Result<Ending> {
        self.journal.log(&format!("training from step {} on {}", self.position.step, self.record.device));
        for notice in std::mem::take(&mut self.notices) {
            self.notice(notice, supervisor);
        }
        supervisor.hear(News::Config(self.experiment.clone().into(), self.plan()));
        let compute = self.learner.job.model.compute()?.clone();
        compute.keep_memory(true)?;
        let ending = self.steps(supervisor).and_then(|ending| self.conclude(ending, supervisor).map(|()| ending));
        let saved = self.finish_saving(supervisor);
        // A card that has failed cannot do this either, and the run's own error says why.
        let _ = compute.keep_memory(false);
        let ending = ending
            .and_then(|ending| saved.and_then(|()| super::dismiss()).map(|()| ending))
            .map_err(|error| self.advise(error));
        (self.record.status, self.record.error) = match &ending {
            Ok(Ending::Finished) => (Status::Finished, None),
            Ok(Ending::Stopped) => (Status::Stopped, None),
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
        ending.and_then(|ending| recorded.map(|()| ending))
    }

    fn advise(&self, error: Error) -> Error {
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

    /// Whether too many steps in a row were not finite, or the run has ended on one or on such an evaluation, with
    /// no best checkpoint to fall back on.
    fn has_diverged(&self) -> bool {
        let Position { step, best, evaluated_at, ref not_finite, .. } = self.position;
        let ends_badly =
            step >= self.plan().total && best.is_none() && (!not_finite.is_empty() || evaluated_at == Some(step));
        ends_badly || not_finite.len() >= MOST_NOT_FINITE
    }

    fn steps(&mut self, supervisor: &mut dyn Supervisor) -> Result<Ending> {
        loop {
            if self.saving.as_ref().is_some_and(|(_, writer)| writer.is_finished()) {
                self.finish_saving(supervisor)?;
            }
            let directive = supervisor.direct();
            self.make_edits(supervisor)?;
            self.propose(directive.edits)?;
            self.make_edits(supervisor)?;
            if self.position.step >= self.plan().total {
                return Ok(Ending::Finished);
            }
            if directive.stop || folder::stop_is_requested(&self.run) {
                return Ok(Ending::Stopped);
            }
            // Ranks must agree on every step, so with several a stop waits for the step's end.
            let start = Instant::now();
            let mut paused = Duration::ZERO;
            let mut pause = || {
                let began = Instant::now();
                let stops = supervisor.pause();
                paused += began.elapsed();
                if stops && ranks::count() == 1 { Err(Error::cancelled()) } else { Ok(()) }
            };
            match self.learner.step(&self.experiment.train, self.position.step, directive.wants_insight, &mut pause) {
                Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(Ending::Stopped),
                outcome => self.account(outcome?, start.elapsed() - paused, supervisor)?,
            }
            let config = &self.experiment.train;
            let step = self.position.step;
            let [logs, evaluates, saves] = [Some(config.logging_steps), config.eval_steps, config.save_steps]
                .map(|every| every.is_some_and(|every| step % every == 0));
            if logs {
                self.log_window(supervisor)?;
            }
            // The last step is logged, evaluated and saved as the run concludes.
            if step < self.plan().total && ((evaluates && self.evaluate(supervisor)?) | saves) {
                self.save(supervisor)?;
            }
        }
    }

    fn conclude(&mut self, ending: Ending, supervisor: &mut dyn Supervisor) -> Result<()> {
        let step = self.position.step;
        if ending == Ending::Finished {
            self.log_window(supervisor)?;
            if self.position.evaluated_at != Some(step) {
                self.evaluate(supervisor)?;
            }
            self.save(supervisor)?;
            self.finish_saving(supervisor)?;
            if self.has_diverged() {
                return Err(Error::failure("the run's last loss is not finite").note(CURE));
            }
            return self.write_model();
        }
        // A stop is saved first, since it may have only seconds. Its evaluation is then no part of the checkpoint, so
        // a resume drops that row and gives the numbers of an unbroken run.
        self.save(supervisor)?;
        self.finish_saving(supervisor)?;
        if self.position.evaluated_at != Some(step) && step > 0 && self.evaluate(supervisor)? {
            self.record = self.record_now();
            checkpoint::publish_adapter(&self.run, step, &self.record)?;
        }
        Ok(())
    }

    /// A model from nothing ends as a folder that can be a `base_model`.
    fn write_model(&self) -> Result<()> {
        let model = &self.learner.job.model;
        if model.base.is_some() {
            return Ok(());
        }
        model.set_modules(model.read_modules(&self.run.join(ADAPTER))?.as_deref())?;
        let staged = Staged::folder(&self.run.join("model"))?;
        crate::export::write_model(
            model,
            &Default::default(),
            &self.learner.job.corpus.encoder,
            None,
            &staged.path(),
            &mut |_| Ok(()),
        )?;
        staged.publish()
    }

    /// Keeps the settings that are live and would change something, as one edit.
    fn propose(&mut self, settings: Vec<Setting>) -> Result<()> {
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
        if changed.is_empty() { Ok(()) } else { self.journal.propose(Edit { step: self.position.step, changed }) }
    }

    fn make_edits(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        while let Some(edit) = self.journal.next_edit(self.position.step) {
            self.experiment = self.experiment.overridden(edit.settings())?;
            if self.experiment.train.init_adapter.is_some() && edit.changed.contains_key("lora.dropout") {
                self.notice("`lora.dropout` has no effect here: `init_adapter` keeps its own".into(), supervisor);
            }
            self.write(Row { step: self.position.step, changed: Some(edit.changed), ..Row::default() }, supervisor)?;
            supervisor.hear(News::Config(self.experiment.clone().into(), self.plan()));
        }
        Ok(())
    }

    fn account(&mut self, outcome: Outcome, time: Duration, supervisor: &mut dyn Supervisor) -> Result<()> {
        let data = &self.learner.job.corpus.train;
        let position = &mut self.position;
        let is_finite = outcome.is_finite();
        position.step += 1;
        let step = position.step;
        let tokens = outcome.sequences.iter().map(|&index| data.sequence(index).len()).sum();
        supervisor.hear(News::Step {
            step,
            loss: is_finite.then_some(outcome.loss),
            tokens,
            time,
            insight: outcome.insight,
        });
        if is_finite {
            let window = &mut position.window;
            window.steps += 1;
            window.loss_sum += outcome.loss;
            window.tokens += outcome.trained_tokens;
            window.grad_norm = outcome.grad_norm;
            window.learning_rate = outcome.learning_rate;
            position.not_finite.clear();
            return Ok(());
        }
        position.not_finite.push(outcome.sequences.iter().map(|&index| data.line_of(index)).collect());
        let lines = position.not_finite.iter().map(list).collect::<Vec<_>>().join("; ");
        let diverged = (position.not_finite.len() >= MOST_NOT_FINITE).then(|| {
            Error::failure(format!(
                "{MOST_NOT_FINITE} steps in a row were not finite, on lines {lines} of {}",
                display_path(&data.path)
            ))
            .note(format_args!("None of them was applied. {CURE}"))
        });
        let why = format!("the loss is {} and the gradient's norm {}", outcome.loss as f32, outcome.grad_norm as f32);
        self.write(Row { step, skipped: Some(why), ..Row::default() }, supervisor)?;
        diverged.map_or(Ok(()), Err)
    }

    fn log_window(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        let window = std::mem::take(&mut self.position.window);
        let step = self.position.step;
        if window.steps == 0 {
            return Ok(());
        }
        self.position.last_loss = Some(window.loss_sum / window.steps as f64);
        let epoch = Some(step as f64 / self.plan().steps_per_epoch as f64);
        let loss = self.position.last_loss;
        let grad_norm = Some(window.grad_norm);
        let learning_rate = Some(window.learning_rate);
        let tokens = Some(window.tokens);
        self.write(Row { step, epoch, loss, grad_norm, learning_rate, tokens, ..Row::default() }, supervisor)
    }

    /// Evaluates, if there are rows for it, and says whether this is the best so far.
    fn evaluate(&mut self, supervisor: &mut dyn Supervisor) -> Result<bool> {
        let corpus = self.learner.job.corpus.clone();
        let config = &self.experiment.train;
        let step = self.position.step;
        let Some(val) = &corpus.val else { return Ok(false) };
        supervisor.hear(News::Evaluating);
        let mut pause = || {
            supervisor.pause();
            Ok(())
        };
        let loss = self.learner.evaluate(val, config.eval_batch_size.get(), &mut pause)?;
        let metric = config.metric_for_best_model;
        let mut row = Row { step, eval_loss: loss.is_finite().then_some(loss), ..Row::default() };
        row.skipped = (!loss.is_finite()).then(|| format!("the evaluation's loss is {loss}"));
        if metric != Metric::Loss {
            let text = TextMetrics::generate(self.learner.runner(), &corpus.encoder, val, &mut pause, &mut |_| {})?;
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
        self.write(row, supervisor).map(|()| best.is_some())
    }

    fn save(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.finish_saving(supervisor)?;
        let config = &self.experiment.train;
        let dropout = config.init_adapter.is_none().then_some(config.lora.dropout);
        let snapshot = Snapshot::take(&self.learner, &self.position, self.journal.mark, dropout)?;
        let run = self.run.clone();
        let record = self.record_now();
        let limit = self.limit();
        self.saving = Some((record.clone(), std::thread::spawn(move || snapshot.save(&run, &record, limit))));
        Ok(())
    }

    fn finish_saving(&mut self, supervisor: &mut dyn Supervisor) -> Result<()> {
        let Some((record, writer)) = self.saving.take() else { return Ok(()) };
        writer.join().unwrap_or_else(|_| Err(Error::failure("the thread that writes checkpoints crashed")))?;
        self.journal.log(&format!("saved checkpoint-{}", record.step));
        self.record = record;
        supervisor.hear(News::Saved);
        Ok(())
    }

    fn write(&mut self, row: Row, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.journal.write(&row)?;
        supervisor.hear(News::Row(row));
        Ok(())
    }

    fn notice(&mut self, notice: String, supervisor: &mut dyn Supervisor) {
        self.journal.log(&notice);
        supervisor.hear(News::Notice(notice));
    }
}

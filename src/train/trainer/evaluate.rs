//! Evaluation during a run. The step is saved first, a stop interrupts it, and an error in it never ends the run.

use std::time::{Duration, Instant};

use super::{Trainer, save::Keep};
use crate::{
    config::Metric,
    error::{Error, ErrorKind, Result, without_panic},
    graph::Pause,
    infer::TextMetrics,
    runs::{Best, metrics::Row},
    train::{
        folder,
        supervisor::{Supervisor, TrainEvent},
    },
};

/// How long the evaluation after a stop may take. A scheduler waits only half a minute for the process to end.
const TIME_AFTER_STOP: Duration = Duration::from_secs(10);

impl Trainer {
    /// Whether there are validation rows, and the current step has not been evaluated on them.
    pub(super) fn is_unevaluated(&self) -> bool {
        self.train_state.job.corpus.val.is_some() && self.position.evaluated_at != Some(self.position.step)
    }

    /// Saves the current step, evaluates it, and adds the result to its checkpoint. Returns false if a stop has
    /// interrupted the evaluation, which is then still due.
    pub(super) fn save_and_evaluate(&mut self, supervisor: &mut dyn Supervisor) -> Result<bool> {
        let is_scheduled =
            self.is_multiple_of(self.experiment.train.save_steps) || self.position.step >= self.schedule().total;
        let keep = |is_kept: bool| if is_kept { Keep::ByLimit } else { Keep::UntilNext };
        let Some(snapshot) = self.save(keep(is_scheduled), supervisor)? else {
            self.position.evaluation_is_due = false;
            return Ok(true);
        };
        let run = self.folder().clone();
        let Some(is_best) = self.evaluate(supervisor, &|stops| stops || folder::stop_is_requested(&run)) else {
            return Ok(false);
        };
        self.submit(snapshot, keep(is_scheduled || is_best), supervisor);
        Ok(true)
    }

    /// Evaluates a run that has been stopped and saved, if that is quick. Returns whether the result is the best so far.
    pub(super) fn evaluate_after_stop(&mut self, supervisor: &mut dyn Supervisor) -> bool {
        let start = Instant::now();
        self.evaluate(supervisor, &|_| start.elapsed() > TIME_AFTER_STOP).unwrap_or(false)
    }

    /// Evaluates and logs the current step. Returns whether it is the best so far, or `None` if it was abandoned because
    /// `gives_up` said so. That is asked between layers, and is told whether a stop has been requested.
    fn evaluate(&mut self, supervisor: &mut dyn Supervisor, gives_up: &dyn Fn(bool) -> bool) -> Option<bool> {
        supervisor.on_event(TrainEvent::Evaluating);
        let step = self.position.step;
        let mut row = Row { step, ..Row::default() };
        let mut pause = || if gives_up(supervisor.between_layers()) { Err(Error::cancelled()) } else { Ok(()) };
        let measured = without_panic(|| self.measure(&mut row, &mut pause));
        if let Err(error) = &measured {
            if error.kind() == ErrorKind::Cancelled {
                return None;
            }
            row.skipped = Some(format!("the evaluation failed: {}", error.headline()));
            self.warn(
                format!("the evaluation of step {step} failed, and the run goes on without it: {error}"),
                supervisor,
            );
        }
        let config = &self.experiment.train;
        let metric = config.metric_for_best_model;
        let improves = |&value: &f64| {
            self.position
                .best
                .is_none_or(|best| if config.maximises() { value > best.value } else { value < best.value })
        };
        let best = row.metric(metric).filter(improves).map(|value| Best { step, metric, value });
        let position = &mut self.position;
        position.best = best.or(position.best);
        position.evaluated_at = Some(step);
        position.evaluation_is_due = false;
        position.evaluation_failed = measured.is_err();
        self.write_row(row, supervisor);
        Some(best.is_some())
    }

    /// Fills in the row's validation loss, and then its text metrics if one of those picks the best checkpoint.
    fn measure(&self, row: &mut Row, pause: Pause) -> Result<()> {
        let (corpus, config) = (&self.train_state.job.corpus, &self.experiment.train);
        let Some(val) = &corpus.val else { return Ok(()) };
        let loss = self.train_state.evaluate(val, config.eval_batch_size.get(), pause)?;
        row.eval_loss = loss.is_finite().then_some(loss);
        row.skipped = (!loss.is_finite()).then(|| format!("the evaluation's loss is {loss}"));
        if config.metric_for_best_model != Metric::Loss {
            let text = TextMetrics::generate(self.train_state.runner(), &corpus.encoder, val, pause, &mut |_| {})?;
            row.eval_exact_match = Some(text.exact_match);
            row.eval_chrf = Some(text.chrf);
            row.eval_wer = Some(text.wer);
        }
        Ok(())
    }
}

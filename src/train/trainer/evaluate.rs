//! Evaluation during a run. The step is saved first, a stop interrupts it, and an error in it never ends the run.

use std::time::{Duration, Instant};

use super::{Supervisor, TrainEvent, Trainer, save::Keep};
use crate::{
    data::Split,
    error::{Error, ErrorKind, Result, without_panic},
    eval::{Measure, reply_labels},
    graph::Pause,
    runs::{Best, metrics::MetricsRow},
    train::{folder, objective::judge_replies},
};

/// How long the evaluation after a stop may take. Slurm by default waits only half a minute for the process to end.
const TIME_AFTER_STOP: Duration = Duration::from_secs(10);

impl Trainer {
    /// Whether there are rows to evaluate, and the current step has not been evaluated on them.
    pub(super) fn is_unevaluated(&self) -> bool {
        self.train_state.plan.corpus.evaluated().next().is_some()
            && self.position.evaluated_at != Some(self.position.step)
    }

    /// Whether the evaluation of the current step has used up `early_stopping_patience`.
    pub(super) fn should_stop_early(&self) -> bool {
        let position = &self.position;
        let patience = self.experiment.train.early_stopping_patience;
        position.evaluated_at == Some(position.step)
            && position.step < self.schedule().total
            && patience.is_some_and(|patience| position.evaluations_without_gain >= patience.get())
    }

    /// Does the evaluation that is due at the current step, if one is. Returns false if a stop has interrupted it.
    pub(super) fn evaluate_if_due(&mut self, supervisor: &mut dyn Supervisor) -> Result<bool> {
        // Before the first step there is nothing to save.
        if self.position.step == 0 && self.experiment.train.eval_on_start && self.is_unevaluated() {
            return Ok(self.evaluate_until_stopped(supervisor).is_some());
        }
        Ok(!self.position.evaluation_is_due || self.save_and_evaluate(supervisor)?)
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
        let Some(is_best) = self.evaluate_until_stopped(supervisor) else {
            return Ok(false);
        };
        self.submit(snapshot, keep(is_scheduled || is_best), supervisor);
        Ok(true)
    }

    /// Calls [`Self::evaluate`], and abandons it on any request to stop.
    fn evaluate_until_stopped(&mut self, supervisor: &mut dyn Supervisor) -> Option<bool> {
        let run = self.folder().clone();
        self.evaluate(supervisor, &|stops| stops || folder::stop_is_requested(&run))
    }

    /// Evaluates a run that has been stopped and saved, if that is quick or the stop was planned. Returns whether the
    /// result is the best so far.
    pub(super) fn evaluate_after_stop(&mut self, supervisor: &mut dyn Supervisor) -> bool {
        let (start, is_planned) = (Instant::now(), self.is_stop_planned);
        self.evaluate(supervisor, &|stops| (stops || !is_planned) && start.elapsed() > TIME_AFTER_STOP).unwrap_or(false)
    }

    /// Evaluates and logs the current step. Returns whether it is the best so far, or `None` if it was abandoned.
    /// `should_abandon` is called between layers, with whether a stop has been requested.
    fn evaluate(&mut self, supervisor: &mut dyn Supervisor, should_abandon: &dyn Fn(bool) -> bool) -> Option<bool> {
        supervisor.on_event(TrainEvent::Evaluating);
        let step = self.position.step;
        let mut row = MetricsRow { step, ..MetricsRow::default() };
        let mut pause = || if should_abandon(supervisor.between_layers()) { Err(Error::cancelled()) } else { Ok(()) };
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
        let is_best = self.compare_with_best(&row, measured.is_ok());
        let position = &mut self.position;
        position.evaluated_at = Some(step);
        position.evaluation_is_due = false;
        position.evaluation_failed = measured.is_err();
        self.write_row(row, supervisor);
        Some(is_best)
    }

    /// Updates the best evaluation and the count for early stopping, and returns whether `row` is the best. As in
    /// transformers, any gain makes a new best, and only one above the threshold resets the count.
    fn compare_with_best(&mut self, row: &MetricsRow, is_complete: bool) -> bool {
        let (config, position) = (&self.experiment.train, &mut self.position);
        if row.step == 0 {
            position.baseline = is_complete.then(|| row.clone());
            return false;
        }
        let (metric, sign) = (&config.metric_for_best_model, if config.maximises() { 1.0 } else { -1.0 });
        let value = row.metric(metric);
        let gain = value.map(|value| position.best.as_ref().map_or(f64::INFINITY, |best| sign * (value - best.value)));
        if gain.is_some_and(|gain| gain > config.early_stopping_threshold) {
            position.evaluations_without_gain = 0;
        } else if is_complete && position.best.is_some() {
            position.evaluations_without_gain += 1;
        }
        let best =
            value.filter(|_| gain > Some(0.0)).map(|value| Best { step: row.step, metric: metric.clone(), value });
        let is_best = best.is_some();
        if is_best || position.best.is_none() {
            (position.best, position.evaluation) = (best, Some(row.clone()));
        }
        is_best
    }

    /// Fills in the row's losses, and then its text metrics if one of those picks the best checkpoint.
    fn measure(&mut self, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        let config = &self.experiment.train;
        let evaluated = self.train_state.evaluate(config, row, pause);
        let not_finite = row.evaluation().find(|(_, value)| !value.is_finite());
        if let Some((_, value)) = not_finite {
            row.skipped = Some(format!("the evaluation's loss is {value}"));
            row.set_losses.retain(|_, loss| loss.is_finite());
            if [row.eval_loss, row.eval_reward_margin, row.eval_reward]
                .into_iter()
                .flatten()
                .any(|value| !value.is_finite())
            {
                *row = MetricsRow {
                    step: row.step,
                    skipped: row.skipped.take(),
                    set_losses: row.set_losses.clone(),
                    ..MetricsRow::default()
                };
            }
        }
        evaluated?;
        let corpus = &self.train_state.plan.corpus;
        if config.metric_for_best_model.needs_replies()
            && let Some(val) = corpus.split(Split::Val)
        {
            let summary = judge_replies(self.train_state.runner(), &val, reply_labels(&corpus.train.stats), pause)?;
            row.eval_exact_match = summary.value(&Measure::ExactMatch);
            row.eval_chrf = summary.value(&Measure::Chrf);
            row.eval_wer = summary.value(&Measure::Wer);
        }
        Ok(())
    }
}

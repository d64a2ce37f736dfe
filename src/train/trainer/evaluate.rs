//! Evaluation during a run. The step is saved first, a stop interrupts it, and an error in it does not end the
//! run. A reward program that has failed here fails again when it is next needed.

use std::time::{Duration, Instant};

use super::{Completion, Supervisor, TrainEvent, Trainer, save::Keep};
use crate::{
    config::TrainConfig,
    data::Split,
    error::{Error, ErrorKind, Result, without_panic},
    eval::{Measure, reply_labels},
    files::HeldFolder,
    graph::Pause,
    runs::{Best, metrics::MetricsRow},
    train::{folder, objective::judge_replies},
};

/// How long the evaluation after a stop may take. Slurm by default waits only half a minute for the process to end.
const TIME_AFTER_STOP: Duration = Duration::from_secs(10);

/// What has come of an evaluation.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// It is the best so far.
    Best,
    /// It is not the best so far, or it has failed.
    NotBest,
    /// It was given up, and has left no row.
    Abandoned,
}

/// When an evaluation is given up.
enum GiveUp {
    /// On any request to stop, from the supervisor or through this run folder.
    OnStop(HeldFolder),
    /// Once this time has passed.
    After(Instant),
    /// On the supervisor's request to stop, but not until this time has passed.
    OnStopAfter(Instant),
}

impl GiveUp {
    /// Lets the supervisor work between two layers, and cancels the evaluation if it is to be given up.
    fn pause(&self, supervisor: &mut dyn Supervisor) -> Result<()> {
        let wants_stop = supervisor.between_layers();
        let gives_up = match self {
            Self::OnStop(run) => wants_stop || folder::stop_is_requested(run),
            Self::After(deadline) => Instant::now() > *deadline,
            Self::OnStopAfter(deadline) => wants_stop && Instant::now() > *deadline,
        };
        if gives_up { Err(Error::cancelled()) } else { Ok(()) }
    }
}

impl Trainer {
    /// Whether there are rows to evaluate, and the current step has not been evaluated on them.
    pub(super) fn is_unevaluated(&self) -> bool {
        let has_rows_to_evaluate = self.train_state.plan.corpus.evaluated().next().is_some();
        has_rows_to_evaluate && self.position.evaluated_at != Some(self.position.step)
    }

    /// Whether the evaluation of the current step has used up `early_stopping_patience`.
    pub(super) fn should_stop_early(&self) -> bool {
        let position = &self.position;
        let patience = self.experiment.train.early_stopping_patience;
        position.evaluated_at == Some(position.step)
            && position.step < self.schedule().total
            && patience.is_some_and(|patience| position.evaluations_without_gain >= patience.get())
    }

    /// Does the evaluation that is due at the current step, if one is.
    pub(super) fn evaluate_if_due(&mut self, supervisor: &mut dyn Supervisor) -> Result<Completion> {
        // Before the first step there is nothing to save.
        if self.position.step == 0 && self.experiment.train.eval_on_start && self.is_unevaluated() {
            return match self.evaluate_until_stopped(supervisor) {
                Verdict::Best | Verdict::NotBest => Ok(Completion::Done),
                Verdict::Abandoned => Ok(Completion::Interrupted),
            };
        }

        if !self.position.evaluation_is_due {
            return Ok(Completion::Done);
        }
        self.save_and_evaluate(supervisor)
    }

    /// Saves the current step, evaluates it, and adds the result to its checkpoint. An evaluation that a stop has
    /// interrupted is still due.
    fn save_and_evaluate(&mut self, supervisor: &mut dyn Supervisor) -> Result<Completion> {
        let is_regular_save =
            self.is_multiple_of(self.experiment.train.save_steps) || self.position.step >= self.schedule().total;
        // A checkpoint that is saved only for this evaluation goes at the next save, unless it proves the best.
        let keep = if is_regular_save { Keep::ByLimit } else { Keep::UntilNext };
        let Some(snapshot) = self.save(keep, supervisor)? else {
            // The weights have diverged, so they are neither saved nor evaluated.
            self.position.evaluation_is_due = false;
            return Ok(Completion::Done);
        };

        match self.evaluate_until_stopped(supervisor) {
            Verdict::Best => self.submit(snapshot, Keep::ByLimit, supervisor),
            Verdict::NotBest => self.submit(snapshot, keep, supervisor),
            Verdict::Abandoned => return Ok(Completion::Interrupted),
        }
        Ok(Completion::Done)
    }

    /// Calls [`Self::evaluate`], and abandons it on any request to stop.
    fn evaluate_until_stopped(&mut self, supervisor: &mut dyn Supervisor) -> Verdict {
        self.evaluate(GiveUp::OnStop(self.folder().clone()), supervisor)
    }

    /// Evaluates a run that has been stopped and saved. That is given up after [`TIME_AFTER_STOP`], unless the stop was
    /// planned and the supervisor is not asking for one.
    /// A stop is planned if the caller chose its step beforehand, so that nobody is waiting for the process to end.
    pub(super) fn evaluate_after_stop(&mut self, supervisor: &mut dyn Supervisor) -> Verdict {
        let deadline = Instant::now() + TIME_AFTER_STOP;
        let give_up = if self.is_stop_planned { GiveUp::OnStopAfter(deadline) } else { GiveUp::After(deadline) };
        self.evaluate(give_up, supervisor)
    }

    /// Evaluates and logs the current step.
    fn evaluate(&mut self, give_up: GiveUp, supervisor: &mut dyn Supervisor) -> Verdict {
        supervisor.on_event(TrainEvent::Evaluating);
        let step = self.position.step;
        let mut row = MetricsRow { step, ..MetricsRow::default() };
        let measured = without_panic(|| self.measure(&mut row, &mut || give_up.pause(supervisor)));

        if let Err(error) = &measured {
            if error.kind() == ErrorKind::Cancelled {
                return Verdict::Abandoned;
            }
            row.skipped = Some(format!("the evaluation failed: {}", error.headline()));
            let warning = format!("the evaluation of step {step} failed, and the run goes on without it: {error}");
            self.warn(warning, supervisor);
        }

        self.position.evaluated_at = Some(step);
        self.position.evaluation_is_due = false;
        self.position.evaluation_failed = measured.is_err();
        let verdict = self.update_best(&row);
        self.write_row(row, supervisor);
        verdict
    }

    /// Updates the best evaluation and the count for early stopping with the latest evaluation's `row`. As in
    /// transformers, any gain makes a new best, and only one above the threshold resets the count.
    fn update_best(&mut self, row: &MetricsRow) -> Verdict {
        let config = &self.experiment.train;
        let position = &mut self.position;
        let has_succeeded = !position.evaluation_failed;
        // The evaluation before the first step is the baseline. It has no checkpoint, and so cannot be the best.
        if row.step == 0 {
            position.baseline = has_succeeded.then(|| row.clone());
            return Verdict::NotBest;
        }

        let metric = &config.metric_for_best_model;
        let value = row.metric(metric);
        let gain = value.map(|value| gain_over(position.best.as_ref(), value, config));
        if gain.is_some_and(|gain| gain > config.early_stopping_threshold) {
            position.evaluations_without_gain = 0;
        } else if has_succeeded && position.best.is_some() {
            position.evaluations_without_gain += 1;
        }

        if let Some(value) = value
            && gain.is_some_and(|gain| gain > 0.0)
        {
            position.best = Some(Best { step: row.step, metric: metric.clone(), value });
            position.evaluation = Some(row.clone());
            return Verdict::Best;
        }
        // `evaluation` describes what `adapter/` has, which is the newest checkpoint unless a best one is kept there.
        if position.best.is_none() || !config.load_best_model_at_end {
            position.evaluation = Some(row.clone());
        }
        Verdict::NotBest
    }

    /// Fills in the row's losses, and then the metrics of its replies if one of those picks the best checkpoint.
    fn measure(&mut self, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        let config = &self.experiment.train;
        // An evaluation that fails partway leaves its figures so far in the row, and those are logged too.
        let evaluated = self.train_state.evaluate(config, row, pause);
        remove_non_finite_figures(row);
        evaluated?;

        let corpus = &self.train_state.plan.corpus;
        if config.metric_for_best_model.needs_replies()
            && let Some(val) = corpus.split(Split::Val)
        {
            let summary = judge_replies(self.train_state.runner(), &val, reply_labels(&corpus.train.stats), pause)?;
            row.eval_exact_match = summary.value(&Measure::ExactMatch);
            row.eval_chrf = summary.value(&Measure::Chrf);
            row.eval_wer = summary.value(&Measure::Wer);
            row.eval_call_accuracy = summary.value(&Measure::CallAccuracy);
            row.eval_tool_accuracy = summary.value(&Measure::ToolAccuracy);
            row.eval_cut_replies = Some(summary.cuts.judged.replies);
        }
        Ok(())
    }
}

/// By how much a `value` of `metric_for_best_model` beats the best so far. The first beats it without limit.
fn gain_over(best: Option<&Best>, value: f64, config: &TrainConfig) -> f64 {
    let Some(best) = best else { return f64::INFINITY };
    let increase = value - best.value;
    if config.maximises() { increase } else { -increase }
}

/// Marks a row as skipped if any of its figures is not finite, and removes those figures. If one is of the validation
/// split, all of that split's figures go.
fn remove_non_finite_figures(row: &mut MetricsRow) {
    let Some((_, value)) = row.evaluation().find(|(_, value)| !value.is_finite()) else { return };
    row.skipped = Some(format!("the evaluation's loss is {value}"));
    row.set_losses.retain(|_, loss| loss.is_finite());

    let validation_figures = [row.eval_loss, row.eval_reward_margin, row.eval_reward];
    if validation_figures.iter().flatten().any(|value| !value.is_finite()) {
        *row = MetricsRow {
            step: row.step,
            skipped: row.skipped.take(),
            set_losses: std::mem::take(&mut row.set_losses),
            ..MetricsRow::default()
        };
    }
}

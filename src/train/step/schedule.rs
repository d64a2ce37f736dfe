//! The schedule of a run: how many steps it has, which rows each step takes, and at what learning rate.
//!
//! The formulas are those of the Hugging Face Trainer. Everything is a function of the config and the step number, so a
//! resumed or edited run needs no scheduler state.

use std::{f64::consts::PI, ops::Range};

use crate::{
    config::{Interval, ObjectiveName, Scheduler, TrainConfig},
    random::Key,
};

/// The step counts of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    /// The rows in the training set.
    sequences: usize,
    /// The rows in a full step. The last step of an epoch takes whatever is left.
    rows: usize,
    /// How many steps in a row take the same rows. Only GRPO has more than one.
    repeats: usize,
    pub steps_per_epoch: usize,
    /// The number of steps in the run.
    pub total: usize,
    /// The number of warm-up steps.
    pub warmup: usize,
}

/// The rows that one step takes.
pub struct StepRows {
    pub epoch: usize,
    /// Their places in that epoch's [`Schedule::order`].
    pub places: Range<usize>,
}

impl Schedule {
    /// The schedule for a training set of `sequences` rows.
    pub fn new(config: &TrainConfig, sequences: usize) -> Self {
        // GRPO's batch size counts sampled replies, of which each row has several.
        let rows = (config.rows_in_a_step() / config.samples_of_a_row()).max(1);
        let repeats = if config.objective == ObjectiveName::Grpo { config.num_iterations.get() } else { 1 };
        let steps_per_epoch = sequences.div_ceil(rows).max(1).saturating_mul(repeats);
        let total = crate::runs::total_steps(config, steps_per_epoch);
        let warmup = config.warmup_steps.unwrap_or((total as f64 * config.warmup_ratio).ceil() as usize);
        Self { sequences, rows, repeats, steps_per_epoch, total, warmup }
    }

    /// The length in steps of an interval such as `eval_steps`.
    pub fn steps_in(self, interval: Interval) -> usize {
        interval.steps(self.steps_per_epoch, self.total)
    }

    /// The rows of the step after `done` finished steps.
    pub fn rows_of_step(self, done: usize) -> StepRows {
        let done_in_epoch = done % self.steps_per_epoch;
        let row_groups_done = done_in_epoch / self.repeats;
        let start = row_groups_done * self.rows;
        let end = self.sequences.min(start.saturating_add(self.rows));
        StepRows { epoch: done / self.steps_per_epoch, places: start..end }
    }

    /// The dataset indices in the order in which an epoch visits them.
    pub fn order(self, config: &TrainConfig, epoch: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.sequences).collect();
        if config.shuffle {
            Key(config.seed).named("order").with(epoch as u64).draws().shuffle(&mut order);
        }
        order
    }

    /// The learning rate of the step after `done` finished steps.
    pub fn learning_rate(self, config: &TrainConfig, done: usize) -> f64 {
        /// The rate at which `polynomial` ends, and the time scale of `inverse_sqrt` when there is no warm-up.
        const FINAL_RATE: f64 = 1e-7;
        const TIME_SCALE: f64 = 10_000.0;

        let peak = config.learning_rate;
        let t = done as f64;
        let warmup = self.warmup as f64;
        if done < self.warmup && config.lr_scheduler_type != Scheduler::Constant {
            return peak * t / warmup;
        }

        let progress = (t - warmup) / (self.total as f64 - warmup).max(1.0);
        let least = config.min_learning_rate;
        match config.lr_scheduler_type {
            Scheduler::Constant | Scheduler::ConstantWithWarmup => peak,
            Scheduler::Linear => decay(peak, least, 1.0 - progress),
            // The Trainer's default is a single cycle, which has no restart.
            Scheduler::Cosine | Scheduler::CosineWithRestarts => {
                decay(peak, least, (1.0 + (PI * progress).cos()) / 2.0)
            }
            // The Trainer's default power is 1.
            Scheduler::Polynomial => {
                let end = if least > 0.0 { least } else { FINAL_RATE };
                decay(peak, end, 1.0 - progress)
            }
            Scheduler::InverseSqrt if self.warmup == 0 => peak * (TIME_SCALE / (t + TIME_SCALE)).sqrt(),
            Scheduler::InverseSqrt => peak * (warmup / t).sqrt(),
        }
    }
}

/// The rate that is `peak` where `factor` is 1, and falls to `end` where it is 0.
fn decay(peak: f64, end: f64, factor: f64) -> f64 {
    let end = end.min(peak);
    (peak - end) * factor + end
}

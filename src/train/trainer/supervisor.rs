//! The callbacks by which a caller observes and controls a run, like `TrainerCallback` in transformers.
//!
//! They are called on the training thread, so a callback may use the device, for example to serve a preview.

use std::time::Duration;

use crate::{
    config::{Experiment, Setting},
    files::HeldFolder,
    runs::metrics::MetricsRow,
    train::{
        objective::GroupView,
        step::{Schedule, StepDiagnostics},
    },
};

/// Callbacks from the training loop. `()` implements it by doing nothing.
pub trait Supervisor {
    /// Called between layers, where it may do other work. Returns whether the run should stop.
    fn between_layers(&mut self) -> bool {
        false
    }

    /// Called before each step, to ask what the loop should do next.
    fn before_step(&mut self) -> StepRequest {
        StepRequest::default()
    }

    /// Called with each event of the run.
    fn on_event(&mut self, _: TrainEvent) {}
}

impl Supervisor for () {}

/// What the caller asks of the training loop before a step.
#[derive(Default)]
pub struct StepRequest {
    /// Save a checkpoint and stop.
    pub stop: bool,
    /// Changes to live config keys, which apply from the next step on.
    pub edits: Vec<Setting>,
    /// Collect diagnostics during the next step.
    pub wants_diagnostics: bool,
}

/// An event in a run.
#[derive(Clone)]
pub enum TrainEvent {
    /// A step has finished. `tokens` counts prompts too, and `loss` is `None` if the step was skipped as not finite.
    /// Only GRPO has a `reward`, which is the mean of its replies.
    Step {
        step: usize,
        loss: Option<f64>,
        reward: Option<f64>,
        tokens: usize,
        time: Duration,
        diagnostics: Option<StepDiagnostics>,
    },
    /// The config and schedule in force. This is sent at the start and after each live edit.
    Config(Box<Experiment>, Schedule),
    /// A group of replies that the step has sampled.
    Group(GroupView),
    /// An evaluation has begun.
    Evaluating,
    /// A row was appended to metrics.jsonl.
    Row(Box<MetricsRow>),
    /// A checkpoint is completely on disk, in this run folder.
    Saved(HeldFolder),
    /// A message for the user.
    Notice(String),
    /// A failure that the run has survived, which the user must not miss.
    Warning(String),
}

//! The events that a worker sends to its viewers.

use serde::{Deserialize, Serialize};

use super::{
    chat::{ChatFormat, ChatReplies},
    grid::Grid,
    mixer_state::MixerState,
    preview::{Curve, Preview, Sample},
    results::ResultsPage,
    run::RunView,
    sets::SetFigures,
    views::{AdapterView, DataView, ModelView},
};
use crate::{
    adapter::Report,
    config::Experiment,
    error::Error,
    report::ProgressReport,
    train::{GroupView, StepDiagnostics},
};

/// The latest value of one part of the worker's state. It replaces the previous event of the same variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The last config that was planned without error.
    Accepted(Box<Experiment>),
    /// Why the latest config was rejected or its weights could not be loaded. `None` clears the error.
    Problem(Option<Error>),
    /// The model's name, device and graph.
    Model(Box<ModelView>),
    /// The adapter that a run would train.
    Planned(AdapterView),
    /// Statistics and sample rows of the tokenized data.
    Data(Box<DataView>),
    /// The planner's progress, or `None` when it is idle.
    Planning(Option<ProgressReport>),
    /// The progress of loading weights or adapters, or `None` when nothing is being loaded.
    Loading(Option<ProgressReport>),
    /// Whether the weights are on the device.
    Ready {
        is_ready: bool,
    },
    /// The mixer state, after a viewer or the worker has changed it.
    MixerState(Box<MixerState>),
    /// The adapters of the mix that are loaded.
    Adapters(Vec<AdapterView>),
    /// How many targets each of the mix's scale settings matched.
    Reports(Vec<Report>),
    /// For each adapter's name, ‖ΔW‖/‖W‖ of each of its targets with its sliders at 1.
    DeltaNorms(Vec<(String, Vec<f32>)>),
    Grid(Box<Grid>),
    Preview(Box<Preview>),
    Curve(Curve),
    /// The figures of each of the sets on which the mix is judged.
    SetFigures(Vec<SetFigures>),
    Results(Box<ResultsPage>),
    /// The progress of the active run, or the outcome of the last one.
    Run(Box<RunView>),
    /// The run's config with its live edits, and the number of steps in an epoch.
    RunConfig {
        experiment: Box<Experiment>,
        steps_per_epoch: usize,
    },
    /// Measurements from inside a recent training step.
    StepDiagnostics(StepDiagnostics),
    Sample(Box<Sample>),
    /// The newest group of replies that the run has sampled, if it samples any.
    Group(Option<GroupView>),
    /// How the mix's prompts are made from what a user types.
    ChatFormat(Box<ChatFormat>),
    Chat(Box<ChatReplies>),
    /// The URL of the HTTP server, or `None` when there is none.
    Serving(Option<String>),
    /// The progress of an export or a tuning task, or `None` when there is none.
    TaskProgress(Option<ProgressReport>),
    /// The most recent messages for the user, oldest first.
    Notices(Vec<Notice>),
}

/// A message for the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// Counts up from 1, so that a viewer can tell which notices it has already shown.
    pub serial: u64,
    pub severity: Severity,
    /// For a task's result, one line that says what was done. The text then has the rest.
    pub title: Option<String>,
    pub text: String,
}

/// What kind of message a notice is, which decides how a viewer shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Severity {
    /// A passing remark, shown as a line in the footer.
    Info,
    /// A task's result, shown in a dialog until it is dismissed.
    Result,
    /// A failure, or a warning that must not be missed.
    Error,
}

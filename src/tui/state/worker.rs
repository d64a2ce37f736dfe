//! What the workbench knows of its worker: the state of the connection, and the newest value of each event.

use crate::{
    adapter::Report,
    config::Experiment,
    engine::{
        protocol::{
            ChatFormat, Curve, Grid, GroupView, Launch, Notice, Preview, ResultsPage, RunView, Sample, SetFigures,
            StepDiagnostics,
        },
        views::{AdapterView, DataView, ModelView},
    },
    error::Error,
    report::ProgressReport,
};

/// The state of the connection to a worker. `is_own` is true for this experiment's own worker, and false for a process
/// that was joined because it is training a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConnectionState {
    /// Waiting for the worker's first events.
    Connecting {
        is_own: bool,
        mix: MixOnConnect,
    },
    Connected {
        is_own: bool,
    },
    /// There is no worker. Another is started once the user has read why the last one is gone.
    Lost,
}

/// Which mix is used if the worker has one already when the connection is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MixOnConnect {
    TakeShared,
    KeepOurs,
}

/// The newest value of each thing that the worker reports. Most fields mirror one variant of its `Event`.
#[derive(Default)]
pub struct WorkerState {
    /// The last config that the worker accepted.
    pub accepted: Option<Experiment>,
    /// Why the worker could not use the newest config.
    pub problem: Option<Error>,
    pub model: Option<ModelView>,
    /// The adapter that a new run would train.
    pub planned: Option<AdapterView>,
    pub data: Option<DataView>,
    /// The progress of reading the model's description and the data.
    pub planning: Option<ProgressReport>,
    /// The progress of fetching and loading the weights.
    pub loading: Option<ProgressReport>,
    /// The progress of a task that can be cancelled: auto-tuning or an export.
    pub working: Option<ProgressReport>,
    /// The weights are loaded, so previews can be computed.
    pub ready: bool,
    /// The adapters of the mix that are loaded.
    pub adapters: Vec<AdapterView>,
    /// For each adapter, how many of its targets had their scale set.
    pub reports: Vec<Report>,
    /// For each adapter by name, ‖ΔW‖/‖W‖ of each of its targets.
    pub sizes: Vec<(String, Vec<f32>)>,
    /// How the mix's prompts are made from what the user types.
    pub chat_format: ChatFormat,
    pub grid: Grid,
    pub preview: Option<Preview>,
    /// The loss as a function of the selected slider.
    pub curve: Curve,
    /// The figures of the Mixer's sets.
    pub sets: Vec<SetFigures>,
    pub results: Option<ResultsPage>,
    pub run: Option<RunView>,
    /// The config that the run is using, with the live edits that it has taken.
    pub run_config: Option<Experiment>,
    pub steps_per_epoch: usize,
    /// Measurements from the run: gradient norms, and the time and the values of the graph's nodes.
    pub diagnostics: StepDiagnostics,
    pub sample: Option<Sample>,
    pub group: Option<GroupView>,
    /// The URL of the worker's HTTP server, if that is running.
    pub serving: Option<String>,
    /// The newest notice that has been handled, so that none is shown twice.
    pub last_notice: Option<Notice>,
    /// A run that has been requested, and that the worker has not reported yet.
    pub launching: Option<Launch>,
    /// Another viewer's mixer state has arrived since ours was sent. The worker may have applied ours after it, so the
    /// echo of ours must not be ignored.
    pub saw_other_viewer: bool,
}

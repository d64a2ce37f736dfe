//! Commands and events: one JSON object on each line of the socket.
//!
//! An event is the newest value of one part of the worker's state, never a step from the value before. So a viewer
//! that comes late, or falls behind, needs only the last event of each kind.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::views::{AdapterView, DataView, ModelView};
use crate::{
    adapter::Report,
    config::{Experiment, Mix, Selector, Setting},
    error::Error,
    export,
    files::Transfer,
    model::gpu::Gpu,
    random::Key,
};
// These travel in events, so a viewer imports them from here.
pub use crate::train::{Insight, folder::Status};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The first line from a worker. It never changes, so that any two versions can tell each other apart.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// The files as they are now. If they are accepted, a running job takes the `live` settings.
    /// Without `load`, the weights wait until they are needed.
    Configure {
        experiment: Box<Experiment>,
        live: Vec<Setting>,
        load: bool,
    },
    MixerState(MixerState),
    /// Stops any run, and starts one.
    Launch(Launch),
    Edit(Vec<Setting>),
    Pause(bool),
    Stop,
    Task(Task),
    CancelTask,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Launch {
    /// With the accepted config, perhaps from an adapter.
    New {
        from: Option<PathBuf>,
        ignore_memory: bool,
    },
    Resume(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Tune { layers: bool },
    Export(export::Request),
}

/// What all viewers share: the mix, and what to show evidence for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MixerState {
    pub mix: Mix,
    /// Which of the probes, unless a prompt was typed.
    pub probe: usize,
    pub typed: Option<String>,
    /// The slider along which to draw the loss.
    pub slider: Option<Selector>,
    pub focus: Focus,
    /// The viewer that set it, which ignores its own echo. 0 is the worker.
    pub author: u64,
}

/// What is on screen, and so worth computing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Focus {
    #[default]
    Elsewhere,
    Mixer,
    Targets,
}

impl MixerState {
    /// Names what a preview depends on. A result with another stamp is for an older position.
    pub fn stamp(&self) -> Key {
        let paths = self.mix.adapters.values().map(|channel| channel.path.clone());
        let texts = self.mix.settings().into_iter().chain(paths).chain(self.typed.clone());
        texts.fold(Key(self.probe as u64), |key, text| key.named(&text))
    }

    /// The same for the curve along the slider, which does not depend on where that slider is.
    pub fn curve_stamp(&self) -> Option<Key> {
        let mut others = self.clone();
        let slider = self.slider.as_ref()?;
        // At 0, muting it would make no difference.
        others.mix.set(slider, 1.0).ok()?;
        Some(others.stamp().named(&slider.to_string()))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The last config that was accepted, and what is wrong with a newer one.
    Accepted(Box<Experiment>),
    Problem(Option<Error>),
    Model(Box<ModelView>),
    /// The adapter that a run would train.
    Planned(AdapterView),
    Data(Box<DataView>),
    /// Planning, and loading the weights.
    Scouting(Option<Transfer>),
    Loading(Option<Transfer>),
    Ready(bool),
    MixerState(MixerState),
    Adapters(Vec<AdapterView>),
    Reports(Vec<Report>),
    /// ‖ΔW‖/‖W‖ at a slider of 1, for each target of each adapter.
    Sizes(Vec<(String, Vec<f32>)>),
    Preview(Preview),
    Curve(Curve),
    Run(Box<RunView>),
    /// The config in force in the run, and the steps in its epoch.
    RunConfig(Box<Experiment>, usize),
    Insight(Insight),
    Sample(Sample),
    /// A task's progress.
    Working(Option<Transfer>),
    Notices(Vec<Notice>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    pub done: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preview {
    pub stamp: Key,
    /// How many probes there are. With none, the rest is empty.
    pub probes: usize,
    pub input: String,
    pub base: Reply,
    pub mix: Reply,
    /// The reference's tokens with their probabilities under the mix.
    pub want: Vec<(String, f32)>,
    /// With no reference, the base model's reply stands in.
    pub has_reference: bool,
    pub figures: Option<Figures>,
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub loss: f32,
    pub base_loss: f32,
    pub divergence: f32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    pub stamp: Key,
    /// Scale and loss, by scale.
    pub points: Vec<(f64, f64)>,
}

/// What the adapter in training, alone and at 1, makes of the first probe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub step: usize,
    pub input: String,
    pub output: String,
    pub want: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Training,
    Evaluating,
    Paused,
    Stopping,
    Ended(Status),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunView {
    pub folder: PathBuf,
    pub phase: Phase,
    pub error: Option<String>,
    pub step: usize,
    pub total: usize,
    pub loss: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub seconds_left: Option<f64>,
    pub memory: Option<u64>,
    pub gpu: Option<Gpu>,
    /// The steps of the checkpoints that there are.
    pub checkpoints: Vec<usize>,
    pub data_hash: Option<String>,
}

pub fn checkpoint_steps(run: &std::path::Path) -> Vec<usize> {
    crate::adapter::file::checkpoints(run).into_iter().flatten().map(|(step, _)| step).collect()
}

impl RunView {
    pub fn new(folder: PathBuf, phase: Phase, step: usize, total: usize) -> Self {
        Self {
            folder,
            phase,
            error: None,
            step,
            total,
            loss: None,
            tokens_per_second: None,
            seconds_left: None,
            memory: None,
            gpu: None,
            checkpoints: Vec::new(),
            data_hash: None,
        }
    }

    pub fn count_checkpoints(&mut self) {
        self.checkpoints = checkpoint_steps(&self.folder);
    }

    pub fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Ended(_))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub serial: u64,
    pub severity: Severity,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Severity {
    /// A line in the footer.
    Info,
    /// A box that waits to be read.
    Result,
    Error,
}

/// Reads a line. A graph's tree may be nested more deeply than serde_json allows by default.
pub fn parse<T: serde::de::DeserializeOwned>(line: &str) -> serde_json::Result<T> {
    let mut reader = serde_json::Deserializer::from_str(line);
    reader.disable_recursion_limit();
    T::deserialize(&mut reader)
}

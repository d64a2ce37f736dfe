//! The commands that a viewer sends to a worker. None has a direct reply: its effect shows in later events.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{chat::ChatRequest, mixer_state::MixerState, results::ResultsRequest};
use crate::{
    config::{Experiment, Setting, SliderSentences},
    export, serve,
};

/// A request from a viewer to the worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Gives the worker the config files' current contents, to validate and plan.
    Configure {
        experiment: Box<Experiment>,
        /// Settings that the active run takes on, if the config is accepted.
        live: Vec<Setting>,
        /// Whether to load the weights at once. Otherwise they are loaded when something needs them.
        load: bool,
    },
    /// Replaces the mixer state that all viewers share.
    MixerState(Box<MixerState>),
    /// Stops the active run, if there is one, and starts another.
    Launch(Launch),
    /// Changes live config keys of the active run, from its next step.
    Edit(Vec<Setting>),
    /// Pauses the active run.
    Pause,
    /// Lets a paused run continue.
    Unpause,
    /// Saves and stops the active run, and cancels a launch that has not begun.
    Stop,
    /// Starts a task on the current mix.
    Task(Task),
    CancelTask,
    /// Sets the conversation to reply to. `None` stops a reply, and any rewriting of it.
    Chat(Option<ChatRequest>),
    /// Says what the Results view shows.
    Results(Box<ResultsRequest>),
    /// Starts the HTTP server, or with `None` stops it.
    Serve(Option<serve::Options>),
}

/// Which run to start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Launch {
    /// A new run with the last accepted config.
    New {
        /// An adapter or checkpoint from which to take the initial values.
        from: Option<PathBuf>,
        /// Whether to start even if the memory estimate says that the run will not fit.
        ignore_memory: bool,
    },
    /// The run in this folder, from its last checkpoint.
    Resume(PathBuf),
    /// A new slider with these sentences, on the model that the mix is used on. It gets a train file of its own.
    Slider(SliderSentences),
    /// A new run of this train file, which is not the viewers' own.
    TrainFile(PathBuf),
}

/// A long job on the current mix. It can be cancelled, and its result arrives as a notice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Searches for the scales that meet a `goal`, which is as the user wrote it, or else for those with the lowest loss.
    /// There is one for each adapter, and with `layers` for groups of layers too.
    Tune { layers: bool, goal: Option<String> },
    /// Writes the mix as an adapter or a merged model.
    Export(export::Request),
}

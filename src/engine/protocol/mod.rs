//! The messages between a worker and its viewers: one JSON object on each line of the socket.
//!
//! The worker sends a [`Hello`], then its current state as [`Event`]s, then an empty line, and then each new event. A
//! viewer sends [`Command`]s. An event is the latest value of one part of the worker's state, never a difference from
//! the previous value, so a viewer that connects late or falls behind needs only the last event of each kind.
//!
//! The names of fields and variants are the JSON's keys. A change to any type that travels here needs a new protocol
//! number in [`VERSION`].

mod chat;
mod command;
mod event;
mod grid;
mod mixer_state;
mod preview;
mod results;
mod run;
mod sets;
pub mod views;
mod wire;

pub use chat::{ChatFormat, ChatPrompt, ChatReplies, ChatRequest};
pub use command::{Command, Launch, Task};
pub use event::{Event, Notice, Severity};
pub use grid::{Grid, GridCell, GridRequest, GridRow};
pub use mixer_state::{Focus, MixerState, RowProbe, hash_of_mix};
pub use preview::{Curve, Preview, ProbeScores, Reply, Sample};
pub use results::{Comparison, PAGE_ROWS, ResultsPage, ResultsRequest, Scored};
pub use run::{Phase, RunView, checkpoint_steps};
pub use sets::{MixFigures, ScaleFigures, SetFigures, charted_quantity};
pub use wire::{Hello, VERSION, parse};

// Events carry these types, so a viewer imports them from here and does not depend on `train`.
pub use crate::train::{GroupView, ReplyView, StepDiagnostics};

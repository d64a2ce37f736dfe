//! All that the device thread does besides training, each piece as a [`Job`](super::scheduler::Job).
//!
//! After every command, each file's `follow` starts the jobs that the viewers now want. A job owns what it computes with,
//! and keeps its results in the [`Workspace`] under a hash of the weights' version and the mix. So a job can be dropped at
//! any moment, and the next one finds what is still valid.

pub mod chat;
pub mod curve;
pub mod delta_norms;
pub mod grid;
mod mixer_sets;
pub mod preview;
mod probe_reply;
pub mod requests;
pub mod results;
pub mod sample;
pub mod set_losses;
pub mod tasks;

use std::sync::Arc;

use super::{protocol::ChatReplies, scheduler::Scheduler, shared::SharedState};
use crate::{eval::SetLoader, infer::SharedDecoder, serve::Server};

/// The worker's jobs. Of two that have the same priority, the one that is listed first runs first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Slot {
    Preview,
    Sample,
    DeltaNorms,
    Grid,
    SetLosses,
    Curve,
    SetCurves,
    ChatWithMix,
    ChatWithBase,
    Requests,
    Results,
    /// Tuning or an export.
    Task,
}

impl Slot {
    /// The jobs of the Mixer view, while it does not show its grid.
    pub const OF_MIXER: [Self; 4] = [Self::Preview, Self::SetLosses, Self::Curve, Self::SetCurves];
    /// The jobs that end when their model is replaced. Requests are finished on the old one, and a task ends first.
    pub const OF_MODEL: [Self; 10] = [
        Self::Grid,
        Self::Preview,
        Self::Sample,
        Self::DeltaNorms,
        Self::SetLosses,
        Self::Curve,
        Self::SetCurves,
        Self::ChatWithMix,
        Self::ChatWithBase,
        Self::Results,
    ];
}

pub type Jobs = Scheduler<Slot, Workspace>;

/// What the jobs share, and what outlives them.
pub struct Workspace {
    pub shared: Arc<SharedState>,
    /// It serves every job: previews, curves, the training sample, the chat, the server and the results.
    pub decoder: SharedDecoder,
    pub server: Option<Server>,
    pub sets: SetLoader,
    previews: preview::Memory,
    grid_replies: grid::Replies,
    curve_losses: curve::Losses,
    samples: mixer_sets::Samples,
    set_figures: set_losses::Memory,
    delta_norms: delta_norms::Memory,
    /// The tokens of the last training sample, which are the draft for the next.
    sample_draft: Vec<u32>,
    chat: ChatReplies,
    results: results::Memory,
}

impl Workspace {
    /// Drops all that would keep a model's weights in memory.
    pub fn release_model(&mut self) {
        self.samples = mixer_sets::Samples::default();
        self.set_figures = set_losses::Memory::default();
    }

    pub fn new(shared: Arc<SharedState>) -> Self {
        Self {
            shared,
            decoder: SharedDecoder::default(),
            server: None,
            sets: SetLoader::default(),
            previews: preview::Memory::default(),
            grid_replies: grid::Replies::default(),
            curve_losses: curve::Losses::default(),
            samples: mixer_sets::Samples::default(),
            set_figures: set_losses::Memory::default(),
            delta_norms: delta_norms::Memory::default(),
            sample_draft: Vec::new(),
            chat: ChatReplies::default(),
            results: results::Memory::default(),
        }
    }
}

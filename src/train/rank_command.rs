//! The commands by which rank 0 keeps the other MPI ranks in step with it.
//!
//! Only rank 0 owns the run folder and decides what happens next. It broadcasts each decision as one of these commands.

use serde::{Deserialize, Serialize};

use super::{loss_scale::LossScale, objective::Rollout, ranks};
use crate::{
    config::{Experiment, TrainConfig},
    error::Result,
};

/// What rank 0 tells the other ranks to do.
#[derive(Serialize, Deserialize)]
pub enum RankCommand {
    /// Load this experiment, with this time for the chat template, and check that the data has this hash.
    Begin(Box<(Experiment, jiff::civil::DateTime, String)>),
    /// Take these values from a checkpoint, then receive the optimiser's buffers.
    Restore { updates: usize, loss_scale: LossScale, rollout: Option<Rollout> },
    /// Run the step that follows this many finished steps, with this config.
    Step(Box<TrainConfig>, usize),
    /// Evaluate with this config.
    Evaluate(Box<TrainConfig>),
    /// The run is over.
    End,
}

/// Tells the other ranks that the run is over.
pub fn dismiss() -> Result<()> {
    ranks::broadcast(&RankCommand::End)
}

//! The commands by which rank 0 keeps the other MPI ranks in step with it.
//!
//! Only rank 0 owns the run folder and decides what happens next. It broadcasts each decision as one of these commands.

use serde::{Deserialize, Serialize};

use super::{loss_scale::LossScale, objective::Rollout, ranks};
use crate::{
    config::{Experiment, TrainConfig},
    error::Result,
};

/// What a rank needs in order to plan the same job as rank 0.
#[derive(Serialize, Deserialize)]
pub struct Beginning {
    pub experiment: Experiment,
    /// The time that the chat template sees.
    pub now: jiff::civil::DateTime,
    /// The hash that its tokens must have.
    pub token_hash: String,
    pub has_bf16_products: bool,
}

/// What rank 0 tells the other ranks to do.
#[derive(Serialize, Deserialize)]
pub enum RankCommand {
    /// Load this job.
    Begin(Box<Beginning>),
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

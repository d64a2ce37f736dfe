//! The commands by which rank 0 keeps the other MPI ranks in step with it.
//!
//! Only rank 0 owns the run folder and decides what happens next. It broadcasts each decision as one of these commands.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ranks;
use crate::{
    config::{Experiment, TrainConfig},
    data::{Corpus, CorpusOrigin, Dataset, Datasets, Encoder},
    error::{ErrorKind, Result},
    model::{Model, device::Placement},
    ops::BackendKind,
    report::Silent,
    train::{
        objective::Rollout,
        plan::{PlanParts, RunPlan},
        step::LossScale,
    },
};

/// What a rank needs in order to make the same plan as rank 0.
#[derive(Serialize, Deserialize)]
pub struct Beginning {
    pub experiment: Experiment,
    pub origin: CorpusOrigin,
    /// The number of rows of each dataset. The datasets themselves are sent next, so only rank 0 needs the data files.
    pub rows: Datasets<usize>,
    pub has_bf16_products: bool,
    pub token_rows: Vec<u32>,
}

/// What rank 0 tells the other ranks to do.
#[derive(Serialize, Deserialize)]
pub enum RankCommand {
    /// Make this plan, and load its weights.
    Begin(Box<Beginning>),
    /// Take these values from a checkpoint, then receive the optimiser's buffers.
    Restore { updates: usize, loss_scale: LossScale, rollout: Option<Rollout> },
    /// Run the step that follows `done` finished steps, with this config.
    Step { config: Box<TrainConfig>, done: usize },
    /// Evaluate with this config.
    Evaluate(Box<TrainConfig>),
    /// The run is over.
    End,
}

/// On rank 0, gives the other ranks all that they need to make the same plan.
pub fn send_plan(plan: &RunPlan) -> Result<()> {
    if ranks::count() == 1 {
        return Ok(());
    }

    let datasets = plan.corpus.datasets();
    let beginning = Beginning {
        experiment: plan.experiment.clone(),
        origin: plan.corpus.origin.clone(),
        rows: datasets.try_map(|data| Ok(data.stats.rows))?,
        has_bf16_products: plan.bf16_products.are_used,
        token_rows: plan.token_rows.clone(),
    };
    ranks::broadcast(&RankCommand::Begin(beginning.into()))?;
    datasets.try_map(|data| ranks::broadcast_bytes(data.to_bytes()?))?;
    Ok(())
}

/// On any other rank, receives the rest of what [`send_plan`] has sent.
pub fn receive_plan(
    Beginning { experiment, origin, rows, has_bf16_products, token_rows }: Beginning,
) -> Result<RunPlan> {
    // One dataset arrives for each entry of `rows`, in the order in which they were sent.
    let datasets = rows.try_map(|_| Dataset::from_bytes(&ranks::receive_bytes()?).map(Arc::new))?;

    let model = Arc::new(Model::plan(&experiment, &Silent)?);
    let adapter = RunPlan::plan_adapter(&experiment, &model, &Silent)?;
    let encoder = Arc::new(Encoder::new(&model.tokenizer, &experiment.train, origin.now)?);
    let corpus = Arc::new(Corpus::from_datasets(datasets, encoder, origin));
    let placement = Placement::choose(&experiment.train, &Silent)?;

    let mut plan = RunPlan::from_parts(PlanParts { experiment, model, adapter, corpus, placement })?;
    plan.set_token_rows(token_rows)?;
    // All ranks round alike, even one whose processor must imitate the instruction.
    plan.bf16_products.are_used = has_bf16_products && plan.placement.backend == BackendKind::Cpu;
    Ok(plan)
}

/// On rank 0, sends a step or an evaluation to the other ranks. It fails if the step before has failed on one of them.
pub fn start_work(command: &RankCommand) -> Result<()> {
    ranks::broadcast(command)?;
    // The other ranks answer each such command with the result of their latest step.
    ranks::agree(Ok(()))
}

/// Tells the other ranks that the run is over.
pub fn dismiss() -> Result<()> {
    match ranks::broadcast(&RankCommand::End) {
        // The job is being terminated, so `ranks::leave` aborts them.
        Err(error) if error.kind() == ErrorKind::Cancelled => Ok(()),
        sent => sent,
    }
}

//! The main loop of every MPI rank except rank 0. These ranks only compute: they never write to the run folder.

use super::{
    command::{RankCommand, receive_plan},
    ranks,
};
use crate::{
    error::{ErrorKind, Result},
    report::Silent,
    runs::metrics::MetricsRow,
    train::step::{Diagnostics, TrainState},
};

/// Loads the run that rank 0 has planned, then carries out its commands until it ends the run.
pub fn follow() -> Result<()> {
    let RankCommand::Begin(beginning) = ranks::receive()? else { return Ok(()) };
    let plan = receive_plan(*beginning)?;
    plan.bind(&Silent)?;
    plan.model.compute()?.keep_memory(true)?;
    let mut train_state = TrainState::new(plan)?;

    // Only rank 0 has viewers to serve between layers.
    let mut no_pause = || -> Result<()> { Ok(()) };
    loop {
        match ranks::receive()? {
            RankCommand::Restore { updates, loss_scale, rollout } => {
                train_state.optimizer.updates = updates;
                train_state.loss_scale = loss_scale;
                train_state.restore(None, rollout)?;
            }
            RankCommand::Step { config, done } => {
                let stepped = train_state.step(&config, done, Diagnostics::Skip, &mut no_pause);
                // A cancellation means that rank 0 has failed, for example in a reward command. It will save the run
                // before it ends it.
                if let Err(error) = stepped
                    && error.kind() != ErrorKind::Cancelled
                {
                    return Err(error);
                }
            }
            RankCommand::Evaluate(config) => {
                let mut unused_row = MetricsRow::default();
                // Rank 0 hears of a failure here, and training goes on.
                let _ = train_state.evaluate(&config, &mut unused_row, &mut no_pause);
            }
            RankCommand::Begin(_) | RankCommand::End => return Ok(()),
        }
    }
}

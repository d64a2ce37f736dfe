//! The main loop of every MPI rank except rank 0. These ranks only compute: they never write to the run folder.

use super::{
    command::{RankCommand, receive_plan},
    ranks,
};
use crate::{
    error::Result,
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
    // A rank whose step has failed must not end, since that would abort rank 0 before it has saved the run. Rank 0 hears
    // of the failure during the step, or if the update has failed, at its next command.
    let mut latest_step = Ok(());
    loop {
        match ranks::receive()? {
            RankCommand::Restore { updates, loss_scale, rollout } => {
                train_state.optimizer.updates = updates;
                train_state.loss_scale = loss_scale;
                train_state.restore(None, rollout)?;
            }
            RankCommand::Step { config, done } => {
                if ranks::agree(latest_step.clone()).is_ok() {
                    latest_step = train_state.step(&config, done, Diagnostics::Skip, &mut no_pause).map(drop);
                }
                if train_state.all_reduce.is_stuck() {
                    return latest_step;
                }
            }
            RankCommand::Evaluate(config) => {
                if ranks::agree(latest_step.clone()).is_ok() {
                    let mut unused_row = MetricsRow::default();
                    // Rank 0 hears of a failure here, and training goes on.
                    let _ = train_state.evaluate(&config, &mut unused_row, &mut no_pause);
                }
            }
            RankCommand::Begin(_) | RankCommand::End => return Ok(()),
        }
    }
}

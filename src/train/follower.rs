//! The main loop of every MPI rank except rank 0. These ranks only compute: they never write to the run folder.

use super::{
    job::Job,
    rank_command::{Beginning, RankCommand},
    ranks,
    state::TrainState,
};
use crate::{
    error::{ErrorKind, Result, input_error},
    ops::BackendKind,
};

/// Loads the job that rank 0 broadcasts, then carries out its commands until it ends the run.
pub fn follow() -> Result<()> {
    let RankCommand::Begin(begin) = ranks::receive()? else { return Ok(()) };
    let Beginning { experiment, now, token_hash, has_bf16_products } = *begin;
    let mut job = Job::plan(&experiment, Some(now), &mut |_| Ok(()))?;
    // All ranks round alike, even one whose processor must imitate the instruction.
    job.bf16_products.are_used = has_bf16_products && job.placement.backend == BackendKind::Cpu;
    if job.corpus.token_hash != token_hash {
        return Err(input_error!(
            "MPI process {} reads other data than process 0 in {}: every host needs the same files",
            ranks::rank(),
            experiment.data_dir()?
        ));
    }
    job.bind(&mut |_| Ok(()))?;
    job.model.compute()?.keep_memory(true)?;
    let mut train_state = TrainState::new(job)?;
    loop {
        match ranks::receive()? {
            RankCommand::Restore { updates, loss_scale, rollout } => {
                train_state.optimizer.updates = updates;
                train_state.loss_scale = loss_scale;
                train_state.restore(None, rollout)?;
            }
            RankCommand::Step(config, done) => match train_state.step(&config, done, false, &mut || Ok(())) {
                // Rank 0 has failed, for example in a reward command, and will save the run before it ends it.
                Err(error) if error.kind() == ErrorKind::Cancelled => {}
                stepped => drop(stepped?),
            },
            // Rank 0 hears of a failure here, and training goes on.
            RankCommand::Evaluate(config) => {
                drop(train_state.evaluate(&config, &mut Default::default(), &mut || Ok(())))
            }
            RankCommand::Begin(_) | RankCommand::End => return Ok(()),
        }
    }
}

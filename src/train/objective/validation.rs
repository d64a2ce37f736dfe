//! A run's evaluation on a set, of which each MPI rank computes its share.

use crate::{
    data::LoadedSet,
    error::Result,
    eval::{Evaluation, Judge, Scope, Summary, total_loss},
    graph::Pause,
    infer::Runner,
    report::Silent,
    train::ranks,
};

/// The mean cross-entropy of a trained token. Of a preference pair, only the chosen side counts.
pub fn mean_loss(runner: &Runner, set: &LoadedSet, batch_size: usize, pause: Pause) -> Result<f64> {
    let all: Vec<_> = (0..set.data.len()).collect();
    let evaluation = Evaluation::of_sequences(runner.clone(), set, ranks::share(&all).into(), Scope::Loss, batch_size);

    let of_this_rank = evaluation.run(pause, &Silent).map(|outcomes| total_loss(&outcomes));
    let sums = ranks::sum_or_fail(of_this_rank.map(|loss| vec![loss.sum, loss.tokens as f64]), 2)?;
    let loss_sum = sums[0];
    let tokens = sums[1];
    Ok(loss_sum / tokens)
}

/// The metrics of the replies on a set. `training_labels` are those of the run's training rows. Only rank 0 generates.
pub fn judge_replies(runner: Runner, set: &LoadedSet, training_labels: Vec<String>, pause: Pause) -> Result<Summary> {
    let loss_batch_size = 1;
    let outcomes = Evaluation::new(runner, set, Scope::Reply, loss_batch_size).run(pause, &Silent)?;
    let judge = Judge::new(set, |_| training_labels);
    Ok(judge.tally(&outcomes).summary(None))
}

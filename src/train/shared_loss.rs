//! A dataset's mean loss, of which each MPI rank computes its share.

use super::ranks;
use crate::{data::Dataset, error::Result, graph::Pause, infer::Runner};

/// The mean cross-entropy of a trained token. Of a preference pair, only the chosen side counts.
pub fn mean_loss(runner: &Runner, data: &Dataset, batch_size: usize, pause: Pause) -> Result<f64> {
    let all: Vec<_> = (0..data.len()).collect();
    let own = runner.loss(data, ranks::share(&all), batch_size, pause);
    if ranks::count() == 1 {
        return Ok(own?.0);
    }
    let sums = ranks::sum_or_fail(own.map(|(loss, tokens)| vec![loss * tokens as f64, tokens as f64]), 2)?;
    Ok(sums[0] / sums[1])
}

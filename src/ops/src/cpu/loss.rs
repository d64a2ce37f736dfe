//! The cross-entropy loss on the CPU, with one task for each row of logits.

use super::{
    parallel::for_each,
    simd::{softmax, vectorised},
};

/// The loss of each row of `logits: [targets, width]`.
pub fn losses(logits: &[f32], width: usize, targets: &[u32]) -> Vec<f32> {
    let mut losses = vec![0.0; targets.len()];
    let rows = logits.chunks_exact(width.max(1)).zip(targets).zip(&mut losses);
    for_each(rows, targets.len() * width, |((row, &target), loss)| {
        // The gradient is written to a copy and discarded.
        *loss = differentiate_row(&mut row.to_vec(), target as usize, 1.0);
    });
    losses
}

/// Replaces `logits: [targets, width]` by `weight` times their gradient, and gives each row's loss.
pub fn differentiate(logits: &mut [f32], width: usize, targets: &[u32], weight: f32) -> Vec<f32> {
    let mut losses = vec![0.0; targets.len()];
    let rows = logits.chunks_exact_mut(width.max(1)).zip(targets).zip(&mut losses);
    for_each(rows, targets.len() * width, |((row, &target), loss)| {
        *loss = differentiate_row(row, target as usize, weight);
    });
    losses
}

/// Replaces a row of logits by `weight` times its gradient, and gives its loss.
fn differentiate_row(row: &mut [f32], target: usize, weight: f32) -> f32 {
    let logit = row[target];
    let log_sum = vectorised!(softmax(row, weight));
    // The gradient is the softmax less the one-hot target.
    row[target] -= weight;
    log_sum - logit
}

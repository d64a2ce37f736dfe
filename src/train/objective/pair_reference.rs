//! The reference model's log-probabilities of the training pairs. They are computed when they are first needed, and kept.
//!
//! Their last bits depend on what shares the batch, so a training pair's are always computed with the pairs of its step
//! in the first epoch. A resumed run then has the same ones without storing any.

use std::ops::Range;

use crate::{
    config::TrainConfig,
    data::Dataset,
    error::Result,
    eval::preference::{ReferenceLogProbs, ReferenceScores},
    graph::Pause,
    infer::Runner,
    train::{plan::RunPlan, ranks},
};

/// The reference's scores of the train split, which are filled in during the first epoch.
pub struct TrainReference {
    /// The pairs' indices in the order of the first epoch.
    order: Vec<usize>,
    /// Each pair's place in that order.
    places: Vec<usize>,
    pub scores: ReferenceScores,
}

impl TrainReference {
    pub fn new(plan: &RunPlan) -> Self {
        let order = plan.schedule().order(&plan.experiment.train, 0);
        let mut places = vec![0; order.len()];
        for (place, &index) in order.iter().enumerate() {
            places[index] = place;
        }
        Self { order, places, scores: ReferenceScores::new() }
    }

    /// Scores those of the pairs at `rows` that have no score yet, each with its neighbours in the first epoch.
    pub fn score_missing(
        &mut self,
        reference: &Runner,
        config: &TrainConfig,
        data: &Dataset,
        rows: &[usize],
        pause: Pause,
    ) -> Result<()> {
        let pairs_in_a_step = config.rows_in_a_step();
        let batch_size = ranks::per_rank_batch_size(config.train_batch_size.get());
        let tokens_in_a_batch = batch_size.saturating_mul(2 * data.stats.longest);

        for &index in rows {
            if self.scores.contains_key(&index) {
                continue;
            }

            let step_in_first_epoch = self.places[index] / pairs_in_a_step;
            let steps = steps_scored_together(step_in_first_epoch, tokens_in_a_batch);
            let start = steps.start * pairs_in_a_step;
            let end = self.order.len().min(steps.end.saturating_mul(pairs_in_a_step));
            let scores = score_pairs(reference, data, &self.order[start..end], batch_size * steps.len(), pause)?;
            self.scores.extend(scores);
        }
        Ok(())
    }
}

/// The steps of the first epoch whose pairs the reference scores together with those of `step`.
///
/// Small batches are joined, so that their system prompt is computed once and each weight is read once. The first two
/// steps stay apart: the model is still the reference then, and only equal batches give it a margin of exactly 0.
fn steps_scored_together(step: usize, tokens_in_a_batch: usize) -> Range<usize> {
    const MOST_TOKENS: usize = 4096;
    const MOST_STEPS: usize = 4;

    let steps_that_fit = MOST_TOKENS / tokens_in_a_batch;
    // Joining no more than `step` steps is what keeps steps 0 and 1 apart.
    let most = steps_that_fit.min(step).clamp(1, MOST_STEPS);
    // The count is rounded down to a power of two, so that every step of a range gives that same range.
    let count = 1 << most.ilog2();
    let first = step / count * count;
    first..first + count
}

/// The reference's log-probabilities of the pairs at these indices. Each rank computes its share, and all get all.
fn score_pairs(
    reference: &Runner,
    data: &Dataset,
    pairs: &[usize],
    batch_size: usize,
    pause: Pause,
) -> Result<ReferenceScores> {
    let local = score_share(reference, data, pairs, batch_size, pause);
    let log_probs = ranks::sum_or_fail(local, 2 * pairs.len())?;
    let (by_pair, _) = log_probs.as_chunks();

    let mut scores = ReferenceScores::with_capacity(pairs.len());
    for (&index, &[chosen, rejected]) in pairs.iter().zip(by_pair) {
        scores.insert(index, ReferenceLogProbs { chosen, rejected });
    }
    Ok(scores)
}

/// The chosen and then the rejected side's log-probability of each pair, with zeros for the other ranks' pairs.
fn score_share(
    reference: &Runner,
    data: &Dataset,
    pairs: &[usize],
    batch_size: usize,
    pause: Pause,
) -> Result<Vec<f64>> {
    let all_places: Vec<_> = (0..pairs.len()).collect();
    let mut log_probs = vec![0.0; 2 * pairs.len()];
    for places in ranks::share(&all_places).chunks(batch_size) {
        // A rank's share is contiguous, so these places are one range.
        let first = places[0];
        let losses = reference.pair_losses(data, &pairs[first..first + places.len()], pause)?;
        for (&place, pair) in places.iter().zip(losses) {
            let ReferenceLogProbs { chosen, rejected } = ReferenceLogProbs::of(pair);
            log_probs[2 * place] = chosen;
            log_probs[2 * place + 1] = rejected;
        }
    }
    Ok(log_probs)
}

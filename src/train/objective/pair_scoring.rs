//! Adds up the losses of a step's or a split's preference pairs, and gives each token its weight in the gradient.

use std::collections::HashMap;

use super::interface::Pass;
use crate::{
    config::TrainConfig,
    data::Dataset,
    error::Result,
    eval::preference::{Formula, PairVerdict, ReferenceScores, ScoredPair, nll_positions, pair_batch},
    model::Model,
    train::{ranks, step::PassLoss},
};

/// Means over the pairs of a step or of the validation split. Until the ranks are summed, it holds one rank's terms.
#[derive(Clone, Copy, Default)]
pub struct PairMeans {
    pub loss: f64,
    pub margin: f64,
    /// The share of pairs whose margin is above 0.
    pub accuracy: f64,
}

impl PairMeans {
    /// Adds up the terms of all ranks. A rank that has failed must call it too.
    pub fn sum_over_ranks(local: Result<Self>) -> Result<Self> {
        let local = local.map(|means| vec![means.loss, means.margin, means.accuracy]);
        let sums = ranks::sum_or_fail(local, 3)?;
        Ok(Self { loss: sums[0], margin: sums[1], accuracy: sums[2] })
    }
}

/// The pairs of a step or of the validation split, with how much each counts.
pub struct Scoring<'a> {
    config: &'a TrainConfig,
    data: &'a Dataset,
    /// The indices in `data` of the pairs of all ranks.
    pairs: &'a [usize],
    /// For each pair, the weight in ORPO's cross-entropy of each of its tokens.
    nll_weights: HashMap<usize, f64>,
    pub means: PairMeans,
}

impl<'a> Scoring<'a> {
    /// ORPO's cross-entropy is a mean over the tokens of each `nll_batch_size` pairs.
    pub fn new(config: &'a TrainConfig, data: &'a Dataset, pairs: &'a [usize], nll_batch_size: usize) -> Self {
        let mut nll_weights = HashMap::with_capacity(pairs.len());
        for batch in pairs.chunks(nll_batch_size) {
            let tokens: usize = batch.iter().map(|&index| nll_positions(config, data.sides(index).chosen).len()).sum();
            // This is the batch's share of all the pairs, divided by its tokens.
            let weight = if tokens == 0 { 0.0 } else { batch.len() as f64 / (pairs.len() * tokens) as f64 };
            for &index in batch {
                nll_weights.insert(index, weight);
            }
        }
        Self { config, data, pairs, nll_weights, means: PairMeans::default() }
    }

    /// Runs this rank's share of the pairs forward and backward, and returns its terms of the means.
    pub fn train_share(
        mut self,
        formula: Formula,
        reference: &ReferenceScores,
        model: &Model,
        pass: Pass,
    ) -> Result<PairMeans> {
        let batch_size = ranks::per_rank_batch_size(self.config.train_batch_size.get());
        for pairs in ranks::share(self.pairs).chunks(batch_size) {
            let batch = pair_batch(model, self.config, self.data, pairs);
            let mut weigh = |losses: &[f32]| {
                let by_sequence = batch.by_sequence(losses);
                let scored = ScoredPair::all(formula, self.config, self.data, pairs, &by_sequence, reference);
                self.count_and_weigh(pairs, &scored)
            };
            pass(&batch, PassLoss::Computed { temperature: 1.0, weigh: &mut weigh })?;
        }
        Ok(self.means)
    }

    fn share_of_a_pair(&self) -> f64 {
        1.0 / self.pairs.len() as f64
    }

    /// Adds the pair with this index to the means.
    pub fn count(&mut self, index: usize, verdict: PairVerdict) {
        let share = self.share_of_a_pair();
        self.means.loss += share * verdict.loss + self.nll_weights[&index] * verdict.nll.sum;
        self.means.margin += share * verdict.margin;
        if verdict.margin > 0.0 {
            self.means.accuracy += share;
        }
    }

    /// Counts a batch's pairs, and returns each of its tokens' weights.
    fn count_and_weigh(&mut self, pairs: &[usize], scored: &[ScoredPair]) -> Vec<f64> {
        let share = self.share_of_a_pair();

        let mut weights = Vec::new();
        for (&index, scored) in pairs.iter().zip(scored) {
            self.count(index, scored.verdict());

            // A cross-entropy is the negative of a log-probability, so the formula's gradients change their sign.
            let nll_weight = self.nll_weights[&index];
            let reply_weight = nll_weight - share * scored.pair.chosen_gradient;
            let rejected_weight = -share * scored.pair.rejected_gradient;
            weights.extend(scored.is_reply.iter().map(|&is_reply| if is_reply { reply_weight } else { nll_weight }));
            weights.extend(std::iter::repeat_n(rejected_weight, scored.replies.rejected.tokens));
        }
        weights
    }
}

//! Makes a batch of preference pairs, and turns its tokens' cross-entropies into the pairs' losses and a weight for
//! each token.

use std::{collections::HashMap, ops::Range};

use super::{
    interface::Pass,
    pair_loss::{Formula, Side},
    pair_reference::ReferenceScores,
};
use crate::{
    config::{ObjectiveName, TrainConfig},
    data::{Batch, Dataset, OwnedSequence, Sequence, Sides},
    error::Result,
    graph::Pause,
    infer::{LossSum, Runner},
    model::Model,
    train::{ranks, step::TokenWeights},
};

/// The positions of the chosen side that ORPO's cross-entropy counts, which are all but the first, or else none.
fn nll_positions(config: &TrainConfig, chosen: Sequence) -> Range<usize> {
    if config.objective == ObjectiveName::Orpo
        && let Some(last) = chosen.trained().next_back()
    {
        return 1..last + 1;
    }
    1..1
}

/// The chosen side with its prompt trained too, if the objective counts the prompt.
fn with_trained_prompt(config: &TrainConfig, chosen: Sequence) -> Option<OwnedSequence> {
    let positions = nll_positions(config, chosen);
    if positions.is_empty() {
        return None;
    }
    let ids = chosen.ids();
    // Nothing predicts the first token, so that alone stays untrained.
    let untrained = &ids[..1];
    let trained = &ids[positions];
    Some(OwnedSequence::new(untrained, trained))
}

/// The batch of the pairs at these indices, with each chosen side before its rejected one.
pub fn pair_batch(model: &Model, config: &TrainConfig, data: &Dataset, pairs: &[usize]) -> Batch {
    let with_prompts: Vec<_> =
        pairs.iter().map(|&index| with_trained_prompt(config, data.sides(index).chosen)).collect();

    let mut sequences = Vec::with_capacity(2 * pairs.len());
    for (&index, with_prompt) in pairs.iter().zip(&with_prompts) {
        let Sides { chosen, rejected } = data.sides(index);
        sequences.push(with_prompt.as_ref().map_or(chosen, OwnedSequence::as_sequence));
        sequences.push(rejected);
    }
    // The two sides of a pair are a group, which shares its prompt.
    let group_sizes = vec![2; pairs.len()];
    Batch::of_groups(&sequences, &group_sizes, model.rope_switch_length)
}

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

/// The pairs of a step or of the validation split, with what their losses depend on besides the model.
pub struct Scoring<'a> {
    formula: Formula,
    config: &'a TrainConfig,
    data: &'a Dataset,
    reference: &'a ReferenceScores,
    /// The indices in `data` of the pairs of all ranks.
    pairs: &'a [usize],
    /// For each pair, the weight in ORPO's cross-entropy of each of its tokens.
    nll_weights: HashMap<usize, f64>,
    means: PairMeans,
}

impl<'a> Scoring<'a> {
    /// ORPO's cross-entropy is a mean over the tokens of each `nll_batch_size` pairs.
    pub fn new(
        formula: Formula,
        config: &'a TrainConfig,
        data: &'a Dataset,
        reference: &'a ReferenceScores,
        pairs: &'a [usize],
        nll_batch_size: usize,
    ) -> Self {
        let mut nll_weights = HashMap::with_capacity(pairs.len());
        for batch in pairs.chunks(nll_batch_size) {
            let tokens: usize = batch.iter().map(|&index| nll_positions(config, data.sides(index).chosen).len()).sum();
            // This is the batch's share of all the pairs, divided by its tokens.
            let weight = if tokens == 0 { 0.0 } else { batch.len() as f64 / (pairs.len() * tokens) as f64 };
            for &index in batch {
                nll_weights.insert(index, weight);
            }
        }
        Self { formula, config, data, reference, pairs, nll_weights, means: PairMeans::default() }
    }

    /// Runs this rank's share of the pairs forward and backward, and returns its terms of the means.
    pub fn train_share(mut self, model: &Model, batch_size: usize, pass: Pass) -> Result<PairMeans> {
        for pairs in ranks::share(self.pairs).chunks(batch_size) {
            let batch = pair_batch(model, self.config, self.data, pairs);
            let mut weigh = |losses: &[f32]| self.add_batch(&batch, pairs, losses);
            pass(&batch, TokenWeights::Computed { temperature: 1.0, weigh: &mut weigh })?;
        }
        Ok(self.means)
    }

    /// Scores this rank's share of the pairs without a gradient, and returns its terms of the means.
    pub fn evaluate_share(mut self, policy: &Runner, batch_size: usize, pause: Pause) -> Result<PairMeans> {
        for pairs in ranks::share(self.pairs).chunks(batch_size) {
            let batch = pair_batch(&policy.model, self.config, self.data, pairs);
            let temperature = 1.0;
            let losses = policy.token_losses(&batch, temperature, pause)?;
            self.add_batch(&batch, pairs, &losses);
        }
        Ok(self.means)
    }

    /// Counts a batch of pairs whose tokens have these cross-entropies, and returns each token's weight.
    fn add_batch(&mut self, batch: &Batch, pairs: &[usize], losses: &[f32]) -> Vec<f64> {
        let by_sequence = batch.by_sequence(losses);
        let (by_pair, _) = by_sequence.as_chunks();

        let mut weights = Vec::with_capacity(losses.len());
        for (&index, &[chosen, rejected]) in pairs.iter().zip(by_pair) {
            self.add_pair(index, chosen, rejected, &mut weights);
        }
        weights
    }

    /// Counts one pair, given the cross-entropies of each side's tokens, and appends those tokens' weights.
    fn add_pair(&mut self, index: usize, chosen: &[f32], rejected: &[f32], weights: &mut Vec<f64>) {
        // With ORPO, the chosen side's losses include those of its prompt, which are no part of the reply.
        let chosen_sequence = self.data.sides(index).chosen;
        let positions = nll_positions(self.config, chosen_sequence);
        let mut is_reply: Vec<_> = positions.map(|position| chosen_sequence.is_trained(position)).collect();
        // With any other objective there are no such positions, and every loss is of the reply.
        is_reply.resize(chosen.len(), true);

        let mut chosen_reply = Vec::with_capacity(chosen.len());
        for (&loss, &is_reply) in chosen.iter().zip(&is_reply) {
            if is_reply {
                chosen_reply.push(loss);
            }
        }

        let reference = self.reference.get(&index).copied().unwrap_or_default();
        let chosen_side = side_of(&chosen_reply, reference.chosen);
        let rejected_side = side_of(rejected, reference.rejected);
        let pair = (self.formula)(self.config, chosen_side, rejected_side);

        let share = 1.0 / self.pairs.len() as f64;
        let nll_weight = self.nll_weights[&index];
        self.means.loss += share * pair.loss + nll_weight * LossSum::of(chosen).sum;
        self.means.margin += share * pair.margin;
        if pair.margin > 0.0 {
            self.means.accuracy += share;
        }

        // A cross-entropy is the negative of a log-probability, so the formula's gradients change their sign.
        let reply_weight = nll_weight - share * pair.chosen_gradient;
        weights.extend(is_reply.iter().map(|&is_reply| if is_reply { reply_weight } else { nll_weight }));
        weights.extend(std::iter::repeat_n(-share * pair.rejected_gradient, rejected.len()));
    }
}

/// The side of a pair whose reply's tokens have these cross-entropies.
fn side_of(losses: &[f32], reference: f64) -> Side {
    // The reference's sum has passed between ranks as an f32, and an unchanged model must equal it.
    let log_prob = f64::from(-LossSum::of(losses).sum as f32);
    Side { log_prob, reference, tokens: losses.len() as f64 }
}

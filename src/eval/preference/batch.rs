//! Makes a batch of preference pairs, and turns its tokens' cross-entropies into each pair's loss and margin.

use std::ops::Range;

use super::{
    pair_loss::{Formula, PairLoss, Side},
    reference::ReferenceScores,
};
use crate::{
    config::{ObjectiveName, TrainConfig},
    data::{Batch, Dataset, OwnedSequence, Sequence, Sides},
    infer::{LossSum, PairLosses},
    model::Model,
};

/// The positions of the chosen side that ORPO's cross-entropy counts, which are all but the first, or else none.
pub fn nll_positions(config: &TrainConfig, chosen: Sequence) -> Range<usize> {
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

/// What an objective makes of one pair.
#[derive(Clone, Copy, Debug)]
pub struct PairVerdict {
    /// The formula's loss.
    pub loss: f64,
    /// The chosen side's implicit reward less the rejected one's. Above 0, the pair is ranked correctly.
    pub margin: f64,
    /// The cross-entropy at the [`nll_positions`], whose mean over many pairs is added to their loss.
    pub nll: LossSum,
}

/// A pair that a model has scored.
pub struct ScoredPair {
    /// The cross-entropy of each reply.
    pub replies: PairLosses,
    pub pair: PairLoss,
    nll: LossSum,
    /// For each trained token of the chosen side, whether it is of the reply. With ORPO, the prompt is trained too.
    pub is_reply: Vec<bool>,
}

impl ScoredPair {
    /// Scores the `pairs` of a [`pair_batch`], given the cross-entropies of each of its sequences.
    pub fn all(
        formula: Formula,
        config: &TrainConfig,
        data: &Dataset,
        pairs: &[usize],
        by_sequence: &[&[f32]],
        reference: &ReferenceScores,
    ) -> Vec<Self> {
        let (by_pair, _) = by_sequence.as_chunks();

        let mut scored = Vec::with_capacity(pairs.len());
        for (&index, &[chosen, rejected]) in pairs.iter().zip(by_pair) {
            let sequence = data.sides(index).chosen;
            let positions = nll_positions(config, sequence);
            let nll = LossSum::of(&chosen[..positions.len()]);
            let mut is_reply: Vec<_> = positions.map(|position| sequence.is_trained(position)).collect();
            // With any objective but ORPO there are no such positions, and every loss is of the reply.
            is_reply.resize(chosen.len(), true);

            let replies = PairLosses { chosen: sum_of_reply(chosen, &is_reply), rejected: LossSum::of(rejected) };
            let reference = reference.get(&index).copied().unwrap_or_default();
            let chosen_side = side_of(replies.chosen, reference.chosen);
            let rejected_side = side_of(replies.rejected, reference.rejected);
            scored.push(Self { replies, pair: formula(config, chosen_side, rejected_side), nll, is_reply });
        }
        scored
    }

    pub fn verdict(&self) -> PairVerdict {
        PairVerdict { loss: self.pair.loss, margin: self.pair.margin, nll: self.nll }
    }
}

fn sum_of_reply(losses: &[f32], is_reply: &[bool]) -> LossSum {
    let mut of_reply = Vec::with_capacity(losses.len());
    for (&loss, &is_reply) in losses.iter().zip(is_reply) {
        if is_reply {
            of_reply.push(loss);
        }
    }
    LossSum::of(&of_reply)
}

/// The side of a pair whose reply has this cross-entropy.
fn side_of(loss: LossSum, reference: f64) -> Side {
    // The reference's sum has been rounded to f32, and an unchanged model must equal it.
    Side { log_prob: f64::from(-loss.sum as f32), reference, tokens: loss.tokens as f64 }
}

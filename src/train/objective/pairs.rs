//! Trains and evaluates on preference pairs, by any of their formulas. A step's loss is the mean over its pairs.
//!
//! A pair's reference log-probabilities are computed when they are first needed, and kept. Their last bits depend on
//! what shares the batch, so they are always computed with the pairs of their step in the first epoch. A resumed run
//! then has the same ones without storing any.

use std::{collections::HashMap, sync::Arc};

use super::{
    interface::{Objective, Pass, Step, StepFigures},
    pair_loss::{Formula, PairLoss, Side},
};
use crate::{
    config::{ObjectiveName, TrainConfig},
    data::{Batch, Dataset, OwnedSequence, Sequence},
    error::Result,
    graph::Pause,
    infer::{LossSum, Runner},
    model::Model,
    nn::Attached,
    runs::{ObjectiveFigures, metrics::MetricsRow},
    train::{plan::RunPlan, ranks, step::TokenWeights},
};

/// Validation takes this many pairs at once, whatever the live `eval_batch_size` is.
const VALIDATION_BATCH: usize = 4;

pub struct Pairs {
    formula: Formula,
    /// The adapters of the reference model, if the formula has one.
    reference: Option<Arc<Attached>>,
    /// The order of the first epoch, and each pair's place in it.
    order: Vec<usize>,
    places: Vec<usize>,
    /// The reference's log-probabilities of both sides, by the pair's index in the train and in the validation split.
    known: [HashMap<usize, [f64; 2]>; 2],
}

/// The positions of the chosen side that ORPO's cross-entropy counts, which are all but the first, or else none.
fn nll_positions(config: &TrainConfig, chosen: Sequence) -> std::ops::Range<usize> {
    1..chosen.trained().next_back().filter(|_| config.objective == ObjectiveName::Orpo).map_or(1, |last| last + 1)
}

/// The batch of the pairs at these indices, with each chosen side before its rejected one.
pub fn pair_batch(model: &Model, config: &TrainConfig, data: &Dataset, pairs: &[usize]) -> Batch {
    let with_prompt = |&index: &usize| {
        let (ids, positions) = (data.sequence(index).ids(), nll_positions(config, data.sequence(index)));
        (!positions.is_empty()).then(|| OwnedSequence::new(&ids[..1], &ids[positions]))
    };
    let whole: Vec<_> = pairs.iter().map(with_prompt).collect();
    let sequences = pairs.iter().zip(&whole).flat_map(|(&index, whole)| {
        let [chosen, rejected] = data.sides(index);
        [whole.as_ref().map_or(chosen, OwnedSequence::as_sequence), rejected]
    });
    Batch::of_groups(&Vec::from_iter(sequences), &vec![2; pairs.len()], model.rope_switch_length)
}

/// The pairs of a step or of the validation split, with what their losses depend on besides the model.
struct Scoring<'a> {
    formula: Formula,
    config: &'a TrainConfig,
    data: &'a Dataset,
    known: &'a HashMap<usize, [f64; 2]>,
    /// For each pair, the weight in ORPO's cross-entropy of each of its tokens.
    token_weights: HashMap<usize, f64>,
    /// The sums of the pairs' losses, margins and right rankings, each divided by the number of pairs.
    means: [f64; 3],
}

impl<'a> Scoring<'a> {
    /// ORPO's cross-entropy is a mean over the tokens of each `batch_size` pairs.
    fn new(
        formula: Formula,
        config: &'a TrainConfig,
        data: &'a Dataset,
        known: &'a HashMap<usize, [f64; 2]>,
        pairs: &[usize],
        batch_size: usize,
    ) -> Self {
        let token_weights = pairs.chunks(batch_size).flat_map(|batch| {
            let tokens: usize = batch.iter().map(|&index| nll_positions(config, data.sequence(index)).len()).sum();
            let weight = if tokens == 0 { 0.0 } else { batch.len() as f64 / (pairs.len() * tokens) as f64 };
            batch.iter().map(move |&index| (index, weight))
        });
        Self { formula, config, data, known, token_weights: token_weights.collect(), means: [0.0; 3] }
    }

    /// Counts a batch of pairs whose tokens have these cross-entropies, and returns each token's weight.
    fn add(&mut self, batch: &Batch, pairs: &[usize], losses: &[f32]) -> Vec<f64> {
        let (share, mut weights) = (1.0 / self.token_weights.len() as f64, Vec::with_capacity(losses.len()));
        for (&index, &[chosen, rejected]) in pairs.iter().zip(batch.by_sequence(losses).as_chunks().0) {
            let (sequence, token_weight) = (self.data.sequence(index), self.token_weights[&index]);
            let mut is_reply: Vec<_> =
                nll_positions(self.config, sequence).map(|position| sequence.is_trained(position)).collect();
            is_reply.resize(chosen.len(), true);
            let reply: Vec<_> =
                chosen.iter().zip(&is_reply).filter(|(_, is_reply)| **is_reply).map(|(loss, _)| *loss).collect();
            let references = self.known.get(&index).copied().unwrap_or_default();
            // The reference's sum has passed between ranks as an f32, and an unchanged model must equal it.
            let side = |losses, reference| Side {
                log_prob: f64::from(-LossSum::of(losses).sum as f32),
                reference,
                tokens: losses.len() as f64,
            };
            let PairLoss { loss, gradients, margin } =
                (self.formula)(self.config, [side(&reply, references[0]), side(rejected, references[1])]);
            self.means[0] += share * loss + token_weight * LossSum::of(chosen).sum;
            self.means[1] += share * margin;
            self.means[2] += share * f64::from(margin > 0.0);
            weights.extend(
                is_reply.iter().map(|&is_reply| token_weight - if is_reply { share * gradients[0] } else { 0.0 }),
            );
            weights.extend(rejected.iter().map(|_| -share * gradients[1]));
        }
        weights
    }
}

impl Pairs {
    pub fn new(plan: &RunPlan, formula: Formula) -> Result<Self> {
        let reference = plan.reference_adapters()?;
        let order = plan.schedule().order(&plan.experiment.train, 0);
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &index)| places[index] = place);
        Ok(Self { formula, reference, order, places, known: Default::default() })
    }
}

/// The reference's log-probabilities of both sides of each pair. Each rank computes its share.
fn reference_sums(
    reference: &Runner,
    data: &Dataset,
    pairs: &[usize],
    batch_size: usize,
    pause: Pause,
) -> Result<Vec<[f64; 2]>> {
    let places = Vec::from_iter(0..pairs.len());
    let mut compute = || {
        let mut sums = vec![[0.0; 2]; pairs.len()];
        for places in ranks::share(&places).chunks(batch_size) {
            let losses = reference.pair_losses(data, &pairs[places[0]..][..places.len()], pause)?;
            for (&place, sides) in places.iter().zip(losses) {
                sums[place] = [sides.chosen, sides.rejected].map(|side| f64::from(-side.sum as f32));
            }
        }
        Ok(sums.into_flattened())
    };
    Ok(ranks::sum_or_fail(compute(), 2 * pairs.len())?.as_chunks().0.into())
}

/// The steps of the first epoch whose pairs the reference scores together with those of `step`.
///
/// Small batches are joined, so that their system prompt is computed once and each weight is read once. The first two
/// steps stay apart: the model is still the reference then, and only equal batches give it a margin of exactly 0.
fn steps_scored_together(step: usize, tokens_in_a_batch: usize) -> std::ops::Range<usize> {
    const MOST_TOKENS: usize = 4096;
    const MOST_STEPS: usize = 4;
    let count = 1 << (MOST_TOKENS / tokens_in_a_batch).min(step).clamp(1, MOST_STEPS).ilog2();
    let first = step / count * count;
    first..first + count
}

impl Objective for Pairs {
    fn prepare(&mut self, Step { plan, config, rows, .. }: &Step, pause: Pause) -> Result<()> {
        let Some(attached) = self.reference.clone() else { return Ok(()) };
        let reference = plan.training_reference(attached)?;
        let size = config.rows_in_a_step();
        let batch_size = ranks::per_rank_batch_size(config.train_batch_size.get());
        for index in *rows {
            if !self.known[0].contains_key(index) {
                let tokens = batch_size.saturating_mul(2 * plan.corpus.train.stats.longest);
                let steps = steps_scored_together(self.places[*index] / size, tokens);
                let places = steps.start * size..self.order.len().min(steps.end.saturating_mul(size));
                let pairs = &self.order[places];
                let sums = reference_sums(&reference, &plan.corpus.train, pairs, batch_size * steps.len(), pause)?;
                self.known[0].extend(pairs.iter().copied().zip(sums));
            }
        }
        Ok(())
    }

    fn run_passes(&mut self, Step { plan, config, rows, .. }: &Step, pass: Pass) -> Result<StepFigures> {
        let (data, batch_size) = (&*plan.corpus.train, config.train_batch_size.get());
        let mut scoring = Scoring::new(self.formula, config, data, &self.known[0], rows, batch_size);
        let passed = ranks::share(rows).chunks(ranks::per_rank_batch_size(batch_size)).try_for_each(|pairs| {
            let batch = pair_batch(&plan.model, config, data, pairs);
            pass(
                &batch,
                TokenWeights::Computed { temperature: 1.0, weigh: &mut |losses| scoring.add(&batch, pairs, losses) },
            )
        });
        let means = ranks::sum_or_fail(passed.map(|()| scoring.means.into()), 3)?;
        let sequences = || rows.iter().flat_map(|&index| data.sides(index));
        Ok(StepFigures {
            loss: Some(means[0]),
            trained_tokens: sequences().map(|sequence| sequence.trained().count()).sum(),
            tokens: sequences().map(Sequence::len).sum(),
            figures: ObjectiveFigures {
                reward_margin: Some(means[1]),
                reward_accuracy: Some(means[2]),
                ..Default::default()
            },
            group: None,
        })
    }

    fn validate(&mut self, Step { plan, config, policy, .. }: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        let Some(data) = &plan.corpus.val else { return Ok(()) };
        let all: Vec<_> = (0..data.len()).collect();
        if let Some(attached) = self.reference.clone()
            && self.known[1].is_empty()
        {
            let reference = Runner { attached, ..policy.clone() };
            self.known[1] = (0..).zip(reference_sums(&reference, data, &all, VALIDATION_BATCH, pause)?).collect();
        }
        let mut scoring = Scoring::new(self.formula, config, data, &self.known[1], &all, all.len());
        // Before the first step the model is the reference, and only equal batches give it a margin of exactly 0.
        let scored = ranks::share(&all).chunks(VALIDATION_BATCH).try_for_each(|pairs| {
            let batch = pair_batch(&plan.model, config, data, pairs);
            policy.token_losses(&batch, 1.0, pause).map(|losses| drop(scoring.add(&batch, pairs, &losses)))
        });
        let means = ranks::sum_or_fail(scored.map(|()| scoring.means.into()), 3)?;
        [row.eval_loss, row.eval_reward_margin, row.eval_reward_accuracy] = [0, 1, 2].map(|index| Some(means[index]));
        Ok(())
    }
}

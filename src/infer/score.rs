//! Computes a model's cross-entropy on one batch. The output head runs only on trained tokens, in chunks, so the logits
//! of a whole batch are never held at once.

use std::sync::Arc;

use candle_core::Tensor;

use crate::{
    adapter::Scales,
    data::{Batch, Dataset, Sides},
    error::Result,
    graph::{Context, Pause},
    model::Model,
    nn::Attached,
    ops::{BatchIndices, Compute},
};

/// The temperature that leaves the logits as they are.
const PLAIN_TEMPERATURE: f64 = 1.0;

/// A model with its adapters at fixed scales, for forward passes without dropout or gradients.
#[derive(Clone)]
pub struct Runner {
    pub model: Arc<Model>,
    pub attached: Arc<Attached>,
    /// The backend for its layers, if not the model's own: one on the same device that rounds as training does.
    pub compute: Option<Compute>,
}

/// The cross-entropy of some trained tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct LossSum {
    pub sum: f64,
    pub tokens: usize,
}

/// The cross-entropy of both sides of a preference pair.
#[derive(Clone, Copy)]
pub struct PairLosses {
    pub chosen: LossSum,
    pub rejected: LossSum,
}

impl LossSum {
    pub fn of(token_losses: &[f32]) -> Self {
        Self { sum: token_losses.iter().copied().map(f64::from).sum(), tokens: token_losses.len() }
    }

    pub fn add(&mut self, other: Self) {
        self.sum += other.sum;
        self.tokens += other.tokens;
    }

    /// The loss per token, if there are any tokens.
    pub fn mean(self) -> Option<f64> {
        if self.tokens == 0 { None } else { Some(self.sum / self.tokens as f64) }
    }
}

impl Runner {
    pub fn new(model: &Arc<Model>, scales: &Scales) -> Self {
        let dropout = 0.0;
        Self { model: model.clone(), attached: scales.attached(dropout), compute: None }
    }

    /// A context with its adapters attached.
    pub(super) fn context<'a>(&self) -> Result<Context<'a>> {
        let compute = self.compute.as_ref().unwrap_or(self.model.compute()?);
        Ok(Context::new(compute, None).attaching(self.attached.clone()))
    }

    /// The hidden states `[targets, width]` of the tokens that predict a batch's trained ones.
    pub(super) fn trained_features(&self, indices: &BatchIndices, cx: &mut Context) -> Result<Tensor> {
        let features = self.model.features(&indices.ids, cx)?.detach();
        Ok(self.model.compute()?.backend.select_rows(&features, &indices.sources.rows)?)
    }

    /// The loss of each trained token, in the order of the batch's targets. The logits are divided by `temperature`, and
    /// `pause` is called between layers.
    pub fn token_losses(&self, batch: &Batch, temperature: f64, pause: Pause) -> Result<Vec<f32>> {
        let model_compute = self.model.compute()?;
        let indices = batch.upload(&model_compute.device)?;
        let mut cx = self.context()?.packed(batch.packing.clone()).pausing(pause);
        let trained_features = self.trained_features(&indices, &mut cx)?;

        let mut token_losses = Vec::new();
        for chunk in self.model.chunks(batch.targets.len())? {
            cx.pause()?;
            let mut logits = self.model.logits(&trained_features.narrow(0, chunk.start, chunk.len())?, &mut cx)?;
            if temperature != PLAIN_TEMPERATURE {
                logits = (logits / temperature)?;
            }

            let targets = indices.targets.narrow(0, chunk.start, chunk.len())?;
            let (losses, _no_gradient) = model_compute.backend.cross_entropy(logits, &targets, None)?;
            token_losses.push(losses);
        }
        Ok(Tensor::cat(&token_losses, 0)?.to_vec1()?)
    }

    /// The loss of each of the sequences at these indices in `data`, in one pass.
    pub fn sequence_losses(&self, data: &Dataset, sequences: &[usize], pause: Pause) -> Result<Vec<LossSum>> {
        let batch = Batch::new(sequences.iter().map(|&index| data.sequence(index)), self.model.rope_switch_length);
        let token_losses = self.token_losses(&batch, PLAIN_TEMPERATURE, pause)?;

        let mut losses = vec![LossSum::default(); sequences.len()];
        for (loss, &sequence) in token_losses.into_iter().zip(&batch.target_sequences) {
            losses[sequence].add(LossSum { sum: loss.into(), tokens: 1 });
        }
        Ok(losses)
    }

    /// The losses of the pairs at these indices in `data`, in one pass. A row that is no pair gives its own loss twice.
    pub fn pair_losses(&self, data: &Dataset, pairs: &[usize], pause: Pause) -> Result<Vec<PairLosses>> {
        let mut sides = Vec::with_capacity(2 * pairs.len());
        for &index in pairs {
            let Sides { chosen, rejected } = data.sides(index);
            sides.push(chosen);
            sides.push(rejected);
        }

        let group_sizes = vec![2; pairs.len()];
        let batch = Batch::of_groups(&sides, &group_sizes, self.model.rope_switch_length);
        let token_losses = self.token_losses(&batch, PLAIN_TEMPERATURE, pause)?;

        let mut losses = Vec::new();
        for pair in batch.by_sequence(&token_losses).chunks_exact(2) {
            losses.push(PairLosses { chosen: LossSum::of(pair[0]), rejected: LossSum::of(pair[1]) });
        }
        Ok(losses)
    }
}

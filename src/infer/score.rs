//! Computes a model's cross-entropy on a dataset, per trained token and per row. The output head runs only on trained
//! tokens, in chunks, so the logits of a whole batch are never held at once.

use std::sync::Arc;

use candle_core::Tensor;
use serde::Serialize;

use crate::{
    adapter::Scales,
    data::{Batch, Dataset},
    error::Result,
    graph::{Context, Pause},
    model::Model,
    nn::Attached,
    ops::{Compute, Packing},
};

/// A model with its adapters at fixed scales, for forward passes without dropout or gradients.
#[derive(Clone)]
pub struct Runner {
    pub model: Arc<Model>,
    pub attached: Arc<Attached>,
    /// What it scores with, if not with the model's own backend.
    pub compute: Option<Compute>,
}

/// The result of scoring a dataset.
#[derive(Clone, Debug, Serialize)]
pub struct Scores {
    /// The mean cross-entropy of the trained tokens, in nats.
    pub loss: f64,
    /// The number of trained tokens that were scored.
    pub tokens: usize,
    /// The mean loss of each row of the file. It is `None` for a row that was skipped as bad, has no trained token, or
    /// was not scored.
    pub row_losses: Vec<Option<f64>>,
}

/// The cross-entropy of some trained tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct LossSum {
    pub sum: f64,
    pub tokens: usize,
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
        (self.tokens > 0).then(|| self.sum / self.tokens as f64)
    }

    /// The sum for each of a dataset's rows, from the losses of the sequences at these indices.
    pub fn by_row(data: &Dataset, losses: impl Iterator<Item = (usize, Self)>) -> Vec<Self> {
        let mut rows = vec![Self::default(); data.stats.rows];
        losses.for_each(|(sequence, loss)| rows[data.row_of(sequence)].add(loss));
        rows
    }
}

impl Scores {
    /// The scores of a dataset whose rows have these losses.
    pub fn of(data: &Dataset, rows: &[LossSum]) -> Self {
        let mut total = LossSum::default();
        rows.iter().for_each(|&row| total.add(row));
        let row_losses = data.in_file_order(rows.iter().map(|row| row.mean()));
        Self { loss: total.mean().unwrap_or(0.0), tokens: total.tokens, row_losses }
    }
}

impl Runner {
    pub fn new(model: &Arc<Model>, scales: &Scales) -> Self {
        Self { model: model.clone(), attached: scales.attached(0.0), compute: None }
    }

    /// The context for one forward pass over this packing. `pause` is called between layers.
    fn context<'p>(&self, packing: Arc<Packing>, pause: Pause<'p>) -> Result<Context<'p>> {
        let compute = self.compute.as_ref().unwrap_or(self.model.compute()?);
        Ok(Context::new(compute, None).packed(packing).attaching(self.attached.clone()).pausing(pause))
    }

    /// The loss of each trained token, in the order of the batch's targets. The logits are divided by `temperature`.
    pub fn token_losses(&self, batch: &Batch, temperature: f64, pause: Pause) -> Result<Vec<f32>> {
        let mut cx = self.context(batch.packing.clone(), pause)?;
        let Compute { backend, device, .. } = self.model.compute()?;
        let indices = batch.upload(device)?;
        let features = self.model.features(&indices.ids, &mut cx)?.detach();
        let chosen = backend.select_rows(&features, &indices.sources.rows)?;
        let mut token_losses = Vec::new();
        for chunk in self.model.chunks(batch.targets.len())? {
            cx.pause()?;
            let logits = self.model.logits(&chosen.narrow(0, chunk.start, chunk.len())?, &mut cx)?;
            let logits = if temperature == 1.0 { logits } else { (logits / temperature)? };
            let targets = indices.targets.narrow(0, chunk.start, chunk.len())?;
            token_losses.push(backend.cross_entropy(logits, &targets, None)?.0);
        }
        Ok(Tensor::cat(&token_losses, 0)?.to_vec1()?)
    }

    /// The loss of each of the sequences at these indices in `data`.
    pub fn sequence_losses(
        &self,
        data: &Dataset,
        sequences: &[usize],
        batch_size: usize,
        pause: Pause,
    ) -> Result<Vec<LossSum>> {
        let mut losses = vec![LossSum::default(); sequences.len()];
        for (chosen, losses) in sequences.chunks(batch_size).zip(losses.chunks_mut(batch_size)) {
            let batch = Batch::new(chosen.iter().map(|&index| data.sequence(index)), self.model.rope_switch_length);
            for (loss, in_batch) in self.token_losses(&batch, 1.0, pause)?.into_iter().zip(&batch.target_sequences) {
                losses[*in_batch].add(LossSum { sum: loss.into(), tokens: 1 });
            }
        }
        Ok(losses)
    }

    /// The losses of both sides of the pairs at these indices in `data`, in one pass. A row that is no pair gives its own
    /// loss twice.
    pub fn pair_losses(&self, data: &Dataset, pairs: &[usize], pause: Pause) -> Result<Vec<[LossSum; 2]>> {
        let batch = Batch::of_groups(
            &Vec::from_iter(pairs.iter().flat_map(|&index| data.sides(index))),
            &vec![2; pairs.len()],
            self.model.rope_switch_length,
        );
        let sums: Vec<_> =
            batch.by_sequence(&self.token_losses(&batch, 1.0, pause)?).into_iter().map(LossSum::of).collect();
        Ok(sums.as_chunks().0.into())
    }

    /// The mean loss of the trained tokens of the sequences at these indices in `data`, and their number.
    pub fn loss(&self, data: &Dataset, sequences: &[usize], batch_size: usize, pause: Pause) -> Result<(f64, usize)> {
        let mut total = LossSum::default();
        let losses = self.sequence_losses(data, sequences, batch_size, pause)?;
        losses.into_iter().for_each(|loss| total.add(loss));
        Ok((total.mean().unwrap_or(0.0), total.tokens))
    }
}

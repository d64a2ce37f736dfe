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
pub struct Runner<'a> {
    pub model: &'a Model,
    pub attached: Arc<Attached>,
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

impl<'a> Runner<'a> {
    pub fn new(model: &'a Model, scales: &Scales) -> Self {
        Self { model, attached: scales.attached(0.0) }
    }

    /// The context for one forward pass over this packing. `pause` is called between layers.
    fn context<'p>(&self, packing: Arc<Packing>, pause: Pause<'p>) -> Result<Context<'p>> {
        Ok(Context::new(self.model.compute()?, None).packed(packing).attaching(self.attached.clone()).pausing(pause))
    }

    /// The loss of each trained token, in the order of the batch's targets.
    fn token_losses(&self, batch: &Batch, pause: Pause) -> Result<Vec<f32>> {
        let mut cx = self.context(batch.packing.clone(), pause)?;
        let Compute { backend, device, .. } = self.model.compute()?;
        let indices = batch.upload(device)?;
        let features = self.model.features(&indices.ids, &mut cx)?.detach();
        let chosen = backend.select_rows(&features, &indices.sources.rows)?;
        let mut token_losses = Vec::new();
        for chunk in self.model.chunks(batch.targets.len())? {
            cx.pause()?;
            let logits = self.model.logits(&chosen.narrow(0, chunk.start, chunk.len())?, &mut cx)?;
            let targets = indices.targets.narrow(0, chunk.start, chunk.len())?;
            token_losses.push(backend.cross_entropy(logits, &targets, None)?.0);
        }
        Ok(Tensor::cat(&token_losses, 0)?.to_vec1()?)
    }

    /// Scores the sequences at these indices in `data`. After each batch, `on_progress` is called with the number
    /// scored so far.
    pub fn score(
        &self,
        data: &Dataset,
        sequences: &[usize],
        batch_size: usize,
        pause: Pause,
        on_progress: &mut dyn FnMut(usize),
    ) -> Result<Scores> {
        let mut rows = vec![(0.0, 0usize); data.stats.rows];
        for (index, chosen) in sequences.chunks(batch_size).enumerate() {
            let batch = Batch::new(chosen.iter().map(|&index| data.sequence(index)), self.model.rope_switch_length);
            for (loss, in_batch) in self.token_losses(&batch, pause)?.into_iter().zip(&batch.target_sequences) {
                let (sum, count) = &mut rows[data.row_of(chosen[*in_batch])];
                *sum += f64::from(loss);
                *count += 1;
            }
            on_progress(index * batch_size + chosen.len());
        }
        let (sum, tokens) = rows.iter().fold((0.0, 0), |(sum, tokens), row| (sum + row.0, tokens + row.1));
        let row_losses =
            data.in_file_order(rows.into_iter().map(|(sum, count)| (count > 0).then(|| sum / count as f64)));
        Ok(Scores { loss: sum / tokens.max(1) as f64, tokens, row_losses })
    }
}

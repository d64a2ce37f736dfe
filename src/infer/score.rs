//! Cross-entropy per trained token.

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

/// A model under one setting of the sliders, outside training.
#[derive(Clone)]
pub struct Runner<'a> {
    pub model: &'a Model,
    attached: Arc<Attached>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Scores {
    pub loss: f64,
    pub tokens: usize,
    /// For each row of the file, unless it was skipped as bad, has nothing trained or was not scored.
    pub row_losses: Vec<Option<f64>>,
}

impl<'a> Runner<'a> {
    pub fn new(model: &'a Model, scales: &Scales) -> Self {
        Self { model, attached: scales.attached(0.0) }
    }

    pub(super) fn context<'p>(&self, packing: Arc<Packing>, pause: Pause<'p>) -> Result<Context<'p>> {
        Ok(Context::new(self.model.compute()?, None).packed(packing).attaching(self.attached.clone()).pausing(pause))
    }

    /// The loss of each trained token.
    fn losses(&self, batch: &Batch, pause: Pause) -> Result<Vec<f32>> {
        let mut cx = self.context(batch.packing.clone(), pause)?;
        let Compute { backend, device, .. } = self.model.compute()?;
        let indices = batch.upload(device)?;
        let features = self.model.features(&indices.ids, &mut cx)?.detach();
        let chosen = backend.select_rows(&features, &indices.sources.rows)?;
        let mut losses = Vec::new();
        for chunk in self.model.chunks(batch.targets.len())? {
            cx.pause()?;
            let logits = self.model.logits(&chosen.narrow(0, chunk.start, chunk.len())?, &mut cx)?;
            let targets = indices.targets.narrow(0, chunk.start, chunk.len())?;
            losses.push(backend.cross_entropy(logits, &targets, None)?.0);
        }
        Ok(Tensor::cat(&losses, 0)?.to_vec1()?)
    }

    /// Scores the given sequences. `done` is told how many have been, after each batch.
    pub fn score(
        &self,
        data: &Dataset,
        sequences: &[usize],
        batch_size: usize,
        pause: Pause,
        done: &mut dyn FnMut(usize),
    ) -> Result<Scores> {
        let mut rows = vec![(0.0, 0usize); data.stats.rows];
        for (index, chosen) in sequences.chunks(batch_size).enumerate() {
            let batch = Batch::new(chosen.iter().map(|&index| data.sequence(index)));
            for (loss, owner) in self.losses(&batch, pause)?.into_iter().zip(&batch.owners) {
                let (sum, count) = &mut rows[data.row_of(chosen[*owner])];
                *sum += f64::from(loss);
                *count += 1;
            }
            done(index * batch_size + chosen.len());
        }
        let (sum, tokens) = rows.iter().fold((0.0, 0), |(sum, tokens), row| (sum + row.0, tokens + row.1));
        let row_losses =
            data.in_file_order(rows.into_iter().map(|(sum, count)| (count > 0).then(|| sum / count as f64)));
        Ok(Scores { loss: sum / tokens.max(1) as f64, tokens, row_losses })
    }
}

//! Compares two models' next-token distributions on the same trained tokens. Their prompts may differ.
//!
//! A teacher's layers run once for a batch. Only its hidden states are kept, and its logits are computed from them a
//! chunk at a time, beside the student's.

use std::ops::Range;

use candle_core::Tensor;

use super::Runner;
use crate::{
    data::Batch,
    error::Result,
    graph::Pause,
    ops::{Divergence, LEAST_LOG_PROB},
};

/// A teacher, with its hidden states `[targets, width]` at the tokens that predict a batch's trained ones.
#[derive(Clone)]
pub struct TeacherStates {
    teacher: Runner,
    features: Tensor,
}

impl TeacherStates {
    /// The teacher's logits for some of the trained tokens, in the width of the student's `vocabulary`.
    ///
    /// Models with the same tokens may pad their tables to different sizes. Any padding that the teacher lacks is
    /// ruled out.
    pub fn logits(&self, chunk: &Range<usize>, vocabulary: usize) -> Result<Tensor> {
        let model = &self.teacher.model;
        let features = self.features.narrow(0, chunk.start, chunk.len())?;
        let logits = model.logits(&features, &mut self.teacher.context()?)?.detach();

        if model.vocabulary() == vocabulary {
            return Ok(logits);
        }
        if model.vocabulary() > vocabulary {
            return Ok(model.compute()?.backend.copy_columns(&logits, 0, vocabulary)?);
        }
        let padding_shape = (chunk.len(), vocabulary - model.vocabulary());
        let padding = Tensor::full(LEAST_LOG_PROB, padding_shape, logits.device())?.to_dtype(logits.dtype())?;
        Ok(Tensor::cat(&[logits, padding], 1)?)
    }
}

/// A student's figures for each trained token of a batch.
pub struct TokenComparison {
    /// Its cross-entropy.
    pub losses: Vec<f32>,
    pub divergences: Vec<f32>,
}

impl Runner {
    /// Runs its layers on a batch, as a teacher.
    pub fn teacher_states(&self, batch: &Batch, pause: Pause) -> Result<TeacherStates> {
        let indices = batch.upload(&self.model.compute()?.device)?;
        let mut cx = self.context()?.packed(batch.packing.clone()).pausing(pause);
        let features = self.trained_features(&indices, &mut cx)?;
        Ok(TeacherStates { teacher: self.clone(), features })
    }

    /// Each trained token's divergence from the teacher, whose batch had the same trained tokens in the same order.
    pub fn divergences(
        &self,
        batch: &Batch,
        teacher: &TeacherStates,
        divergence: Divergence,
        pause: Pause,
    ) -> Result<Vec<f32>> {
        Ok(self.compare(batch, teacher, divergence, pause)?.divergences)
    }

    /// The same, with each token's cross-entropy.
    pub fn compare(
        &self,
        batch: &Batch,
        teacher: &TeacherStates,
        divergence: Divergence,
        pause: Pause,
    ) -> Result<TokenComparison> {
        let compute = self.model.compute()?;
        let indices = batch.upload(&compute.device)?;
        let mut cx = self.context()?.packed(batch.packing.clone()).pausing(pause);
        let features = self.trained_features(&indices, &mut cx)?;

        let mut losses = Vec::new();
        let mut divergences = Vec::new();
        let no_gradient = None;
        for chunk in self.model.chunks(batch.targets.len())? {
            cx.pause()?;
            let logits = self.model.logits(&features.narrow(0, chunk.start, chunk.len())?, &mut cx)?;
            let targets = indices.targets.narrow(0, chunk.start, chunk.len())?;
            let (of_chunk, _) = compute.backend.cross_entropy(logits.clone(), &targets, no_gradient)?;
            losses.push(of_chunk);

            let teacher_logits = teacher.logits(&chunk, self.model.vocabulary())?;
            let (of_chunk, _) = compute.backend.divergence(logits, &teacher_logits, divergence, no_gradient)?;
            divergences.push(of_chunk);
        }
        Ok(TokenComparison {
            losses: Tensor::cat(&losses, 0)?.to_vec1()?,
            divergences: Tensor::cat(&divergences, 0)?.to_vec1()?,
        })
    }
}

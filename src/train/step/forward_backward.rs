//! The forward and backward pass of one batch, for a loss that is a weighted sum of its tokens' cross-entropies, or of
//! their divergences from a teacher.
//!
//! The output head runs only on the trained tokens, one chunk at a time, and each chunk's backward pass follows its
//! forward pass at once. The `[tokens, vocabulary]` logits of a whole batch therefore never exist.
//!
//! The weights may depend on all the cross-entropies, and so be unknown until the last chunk is done. A token's
//! gradient is linear in its weight, so each is then scaled below the head. Only a head that is trained itself must be
//! run twice.

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Device, Tensor, Var};

use crate::{
    data::Batch,
    error::Result,
    graph::{Context, Observation, Stopwatch},
    infer::{LossSum, Runner, TeacherStates},
    model::Model,
    ops::{BatchIndices, Divergence, Gradients, to_host},
};

/// What the passes of a step produce besides gradients.
#[derive(Default)]
pub struct PassRecord {
    /// The unweighted token losses, one `[chunk tokens]` tensor for each chunk. They stay on the device.
    pub losses: Vec<Tensor>,
    /// It times the graph's nodes.
    pub stopwatch: Arc<Stopwatch>,
    /// The tagged activations of the latest pass. They are kept only if this starts as `Some`, because they hold memory
    /// through the backward pass.
    pub values: Option<Vec<Observation>>,
    /// For each pass and each of its layers of experts, where each expert's slots begin. They stay on the device.
    pub expert_offsets: Vec<Vec<Tensor>>,
}

impl PassRecord {
    /// One that also keeps what a step's diagnostics need.
    pub fn for_diagnostics(device: &Device) -> Self {
        Self { stopwatch: Stopwatch::on(device).into(), values: Some(Vec::new()), ..Self::default() }
    }

    /// Takes what a forward pass has left in its context. Activations that are not kept are freed.
    fn take_from(&mut self, cx: &mut Context) {
        let observations = cx.take_observations();
        if let Some(values) = &mut self.values {
            *values = observations.map(|observed| Observation { value: observed.value.detach(), ..observed }).collect();
        }
        self.expert_offsets.push(std::mem::take(&mut cx.expert_offsets));
    }
}

/// The loss whose gradient a pass adds.
pub enum PassLoss<'a> {
    /// The sum of the trained tokens' cross-entropies, over this number.
    MeanOf(usize),
    /// A weighted sum of those cross-entropies.
    Computed {
        /// What the logits are divided by.
        temperature: f64,
        /// Gives each token's weight, from all the tokens' cross-entropies.
        weigh: &'a mut dyn FnMut(&[f32]) -> Vec<f64>,
    },
    Divergence(TaughtPass<'a>),
}

/// A pass whose loss is the trained tokens' divergence from a teacher.
pub struct TaughtPass<'a> {
    pub teacher: &'a Runner,
    /// The same trained tokens, after the teacher's own prompts.
    pub teacher_batch: &'a Batch,
    pub divergence: Divergence,
    /// The scale of the adapter in training.
    pub scale: f32,
    /// How much each token's divergence counts.
    pub token_weight: f64,
    /// The tokens' unweighted divergences are added to this.
    pub sum: &'a mut f64,
}

impl PassLoss<'_> {
    /// The scale of the adapter in training.
    pub fn scale(&self) -> f32 {
        if let Self::Divergence(taught) = self { taught.scale } else { 1.0 }
    }
}

/// What the logits of the trained tokens are compared with.
enum Target<'a> {
    /// The tokens' ids.
    Tokens(&'a Tensor),
    Teacher {
        states: TeacherStates,
        divergence: Divergence,
    },
}

/// What a pass needs to know besides its batch.
#[derive(Clone, Copy)]
pub struct PassOptions<'a> {
    pub model: &'a Model,
    /// A factor for the whole gradient.
    pub loss_scale: f64,
    pub is_head_trained: bool,
}

/// Multiplies each row by its f32 factor, which is not rounded to the rows' type.
fn scale_rows(rows: &Tensor, factors: &Tensor) -> Result<Tensor> {
    let scaled = rows.to_dtype(DType::F32)?.broadcast_mul(&factors.unsqueeze(1)?)?;
    Ok(scaled.to_dtype(rows.dtype())?)
}

/// The rows of `all` that belong to a chunk.
fn rows_in(all: &Tensor, chunk: &Range<usize>) -> Result<Tensor> {
    Ok(all.narrow(0, chunk.start, chunk.len())?)
}

/// Runs the model up to its head, and gives the hidden states `[targets, width]` of the trained tokens.
fn trained_features(model: &Model, indices: &BatchIndices, cx: &mut Context) -> Result<Tensor> {
    let features = model.features(&indices.ids, cx)?;
    cx.tape.gather(&features, &indices.sources)
}

/// The output head, on the hidden states `[targets, width]` of a batch's trained tokens.
struct Head<'a> {
    model: &'a Model,
    features: Tensor,
    target: Target<'a>,
    temperature: f64,
}

impl Head<'_> {
    /// Appends each chunk's losses to `losses`. With a `weight`, and perhaps a further factor for each token, it also
    /// adds the head's own gradients to `gradients`, and returns that of the hidden states.
    fn run(
        &self,
        weight: Option<f64>,
        factors: Option<&Tensor>,
        cx: &mut Context,
        gradients: &mut Gradients,
        losses: &mut Vec<Tensor>,
    ) -> Result<Option<Tensor>> {
        // By the chain rule, dividing the logits by the temperature divides their gradient by it too.
        let tempered_weight = weight.map(|weight| (weight / self.temperature) as f32);
        let mut feature_gradients = Vec::new();
        for chunk in self.model.chunks(self.features.dim(0)?)? {
            cx.pause()?;
            // The chunk becomes a leaf variable, so the head's backward pass ends there and leaves its gradient.
            let features = Var::from_tensor(&rows_in(&self.features, &chunk)?)?;
            let mut head_cx = cx.aside();
            let logits = self.model.logits(&features, &mut head_cx)?;

            let tempered = self.temper(&logits)?;
            let backend = &cx.compute().backend;
            let (chunk_losses, d_logits) = match &self.target {
                Target::Tokens(ids) => backend.cross_entropy(tempered, &rows_in(ids, &chunk)?, tempered_weight)?,
                Target::Teacher { states, divergence } => {
                    let teacher_logits = states.logits(&chunk, self.model.vocabulary())?;
                    backend.divergence(tempered, &teacher_logits, *divergence, tempered_weight)?
                }
            };

            if let Some(mut d_logits) = d_logits {
                if let Some(factors) = factors {
                    d_logits = scale_rows(&d_logits, &rows_in(factors, &chunk)?)?;
                }
                head_cx.backward_from(logits, d_logits, gradients)?;
            }
            if let Some(d_features) = gradients.take(&features) {
                feature_gradients.push(d_features);
            }
            losses.push(chunk_losses);
        }

        if weight.is_none() {
            return Ok(None);
        }
        Ok(Some(Tensor::cat(&feature_gradients, 0)?))
    }

    /// The logits divided by the temperature, off the tape.
    fn temper(&self, logits: &Tensor) -> Result<Tensor> {
        if self.temperature == 1.0 {
            return Ok(logits.detach());
        }
        Ok((logits.detach() / self.temperature)?)
    }

    /// The gradient of the hidden states, when `weigh` gives each token's weight from all the tokens' losses.
    fn run_with_computed_weights(
        &self,
        options: PassOptions,
        weigh: &mut dyn FnMut(&[f32]) -> Vec<f64>,
        cx: &mut Context,
        gradients: &mut Gradients,
    ) -> Result<Option<Tensor>> {
        // Each token's weight is applied in two parts: `1 / tokens` in the head, and the rest as that token's factor.
        // The first keeps the head's gradients as small as those of a mean, so that fp16 holds them.
        let tokens = self.features.dim(0)? as f64;
        let mean_weight = options.loss_scale / tokens;

        // A trained head's own gradient cannot be scaled afterwards, so its first run gives only the losses.
        let first_weight = if options.is_head_trained { None } else { Some(mean_weight) };
        let mut losses = Vec::new();
        let d_features_of_mean = self.run(first_weight, None, cx, gradients, &mut losses)?;

        let weights = weigh(&to_host(&Tensor::cat(&losses, 0)?)?);
        let factors = weights.into_iter().map(|weight| (weight * tokens) as f32);
        let factors = Tensor::from_iter(factors, &cx.compute().device)?;
        if let Some(d_features) = d_features_of_mean {
            return Ok(Some(scale_rows(&d_features, &factors)?));
        }

        // The head is trained, so it runs a second time, now with the factors.
        let mut unused_losses = Vec::new();
        self.run(Some(mean_weight), Some(&factors), cx, gradients, &mut unused_losses)
    }
}

/// Adds the gradient of the batch's loss to `gradients`, and for a mean its tokens' cross-entropies to `record`.
pub fn forward_backward(
    options: PassOptions,
    batch: &Batch,
    loss: PassLoss,
    cx: Context,
    gradients: &mut Gradients,
    record: &mut PassRecord,
) -> Result<()> {
    let model = options.model;
    let mut cx = cx.packed(batch.packing.clone()).timed(record.stopwatch.clone());
    let indices = batch.upload(&cx.compute().device)?;

    // The teacher goes first, so that its layers' activations are freed before the student's are kept.
    let mut target = Target::Tokens(&indices.targets);
    if let PassLoss::Divergence(taught) = &loss {
        let states = taught.teacher.teacher_states(taught.teacher_batch, &mut || cx.pause())?;
        target = Target::Teacher { states, divergence: taught.divergence };
    }

    let features = trained_features(model, &indices, &mut cx)?;
    record.take_from(&mut cx);

    let head = Head { model, features: features.detach(), target, temperature: 1.0 };
    let d_features = match loss {
        PassLoss::MeanOf(count) => {
            let weight = options.loss_scale / count as f64;
            head.run(Some(weight), None, &mut cx, gradients, &mut record.losses)?
        }
        PassLoss::Computed { temperature, weigh } => {
            let head = Head { temperature, ..head };
            head.run_with_computed_weights(options, weigh, &mut cx, gradients)?
        }
        PassLoss::Divergence(TaughtPass { token_weight, sum, .. }) => {
            let mut divergences = Vec::new();
            let d_features =
                head.run(Some(options.loss_scale * token_weight), None, &mut cx, gradients, &mut divergences)?;
            *sum += LossSum::of(&to_host(&Tensor::cat(&divergences, 0)?)?).sum;
            d_features
        }
    };

    if let Some(d_features) = d_features {
        cx.backward_from(features, d_features, gradients)?;
    }
    // The time until the next pass belongs to no node.
    record.stopwatch.switch_to(None);
    Ok(())
}

//! The forward and backward pass of one batch, for a loss that is a weighted sum of its tokens' cross-entropies.
//!
//! The output head runs only on the trained tokens, one chunk at a time, and each chunk's backward pass follows its
//! forward pass at once. The `[tokens, vocabulary]` logits of a whole batch therefore never exist.
//!
//! The weights may depend on all the cross-entropies, and so be unknown until the last chunk is done. A token's
//! gradient is linear in its weight, so each is then scaled below the head. Only a head that is trained itself must be
//! run twice.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor, Var};

use crate::{
    data::Batch,
    error::Result,
    graph::{Context, Stopwatch},
    model::Model,
    ops::{Gradients, to_host},
    random::Key,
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
    pub values: Option<Vec<(Key, String, Tensor)>>,
    /// For each pass and each of its layers of experts, where each expert's slots begin. They stay on the device.
    pub expert_offsets: Vec<Vec<Tensor>>,
}

impl PassRecord {
    /// One that also keeps what a step's diagnostics need.
    pub fn for_diagnostics(device: &Device) -> Self {
        Self { stopwatch: Stopwatch::on(device).into(), values: Some(Vec::new()), ..Self::default() }
    }
}

/// How much each trained token's cross-entropy counts in the gradient.
pub enum TokenWeights<'a> {
    /// Each counts by one over this number.
    MeanOf(usize),
    Computed {
        /// What the logits are divided by.
        temperature: f64,
        /// Gives each token's weight, from all the tokens' cross-entropies.
        weigh: &'a mut dyn FnMut(&[f32]) -> Vec<f64>,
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
    Ok(rows.to_dtype(DType::F32)?.broadcast_mul(&factors.unsqueeze(1)?)?.to_dtype(rows.dtype())?)
}

/// The output head, on the hidden states `[targets, width]` of a batch's trained tokens.
struct Head<'a> {
    model: &'a Model,
    features: Tensor,
    targets: &'a Tensor,
    temperature: f64,
}

impl Head<'_> {
    /// Appends each chunk's losses to `losses`. With a `weight`, and perhaps a further factor for each token, it also
    /// returns the gradient of the hidden states.
    fn run(
        &self,
        weight: Option<f64>,
        factors: Option<&Tensor>,
        cx: &mut Context,
        gradients: &mut Gradients,
        losses: &mut Vec<Tensor>,
    ) -> Result<Option<Tensor>> {
        let mut feature_gradients = Vec::new();
        for chunk in self.model.chunks(self.targets.elem_count())? {
            cx.pause()?;
            let own = |all: &Tensor| all.narrow(0, chunk.start, chunk.len());
            let (rows, mut head) = (Var::from_tensor(&own(&self.features)?)?, cx.aside());
            let logits = self.model.logits(&rows, &mut head)?;
            let tempered =
                if self.temperature == 1.0 { logits.detach() } else { (logits.detach() / self.temperature)? };
            let weight = weight.map(|weight| (weight / self.temperature) as f32);
            let (own_losses, d_logits) = cx.compute().backend.cross_entropy(tempered, &own(self.targets)?, weight)?;
            if let Some(d_logits) = d_logits {
                let d_logits = factors.map_or(Ok(d_logits.clone()), |factors| scale_rows(&d_logits, &own(factors)?))?;
                head.backward_from(logits, d_logits, gradients)?;
            }
            feature_gradients.extend(gradients.take(&rows));
            losses.push(own_losses);
        }
        Ok(weight.map(|_| Tensor::cat(&feature_gradients, 0)).transpose()?)
    }
}

/// Adds the gradient of the batch's weighted cross-entropies to `gradients`, and for a mean the unweighted ones to
/// `record`.
pub fn forward_backward(
    PassOptions { model, loss_scale, is_head_trained }: PassOptions,
    batch: &Batch,
    weights: TokenWeights,
    cx: Context,
    gradients: &mut Gradients,
    record: &mut PassRecord,
) -> Result<()> {
    let mut cx = cx.packed(batch.packing.clone()).timed(record.stopwatch.clone());
    let indices = batch.upload(&cx.compute().device)?;
    let target_features =
        model.features(&indices.ids, &mut cx).and_then(|features| cx.tape.gather(&features, &indices.sources))?;
    let observations = cx.take_observations().map(|(node, name, value)| (node, name, value.detach()));
    record.values = record.values.is_some().then(move || observations.collect());
    record.expert_offsets.push(std::mem::take(&mut cx.expert_offsets));
    let head = Head { model, features: target_features.detach(), targets: &indices.targets, temperature: 1.0 };
    let d_features = match weights {
        TokenWeights::MeanOf(count) => {
            head.run(Some(loss_scale / count as f64), None, &mut cx, gradients, &mut record.losses)?
        }
        TokenWeights::Computed { temperature, weigh } => {
            // This keeps the head's gradients as small as those of a mean, so that fp16 holds them.
            let (head, tokens, mut losses) = (Head { temperature, ..head }, batch.targets.len() as f64, Vec::new());
            let weight = Some(loss_scale / tokens);
            let unscaled = head.run(weight.filter(|_| !is_head_trained), None, &mut cx, gradients, &mut losses)?;
            let factors = weigh(&to_host(&Tensor::cat(&losses, 0)?)?).into_iter().map(|own| (own * tokens) as f32);
            let factors = Tensor::from_iter(factors, &cx.compute().device)?;
            match unscaled {
                Some(unscaled) => Some(scale_rows(&unscaled, &factors)?),
                None => head.run(weight, Some(&factors), &mut cx, gradients, &mut Vec::new())?,
            }
        }
    };
    d_features.map_or(Ok(()), |d_features| cx.backward_from(target_features, d_features, gradients))?;
    record.stopwatch.switch_to(None);
    Ok(())
}

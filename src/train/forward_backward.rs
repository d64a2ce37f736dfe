//! The forward and backward pass of one batch, with cross-entropy as the loss.
//!
//! The output head runs only on the trained tokens, one chunk at a time, and each chunk's backward pass follows its
//! forward pass at once. The `[tokens, vocabulary]` logits of a whole batch therefore never exist.

use candle_core::{Tensor, Var};

use crate::{
    data::Batch,
    error::Result,
    graph::{Context, Times},
    model::Model,
    ops::Gradients,
    random::Key,
};

/// What the passes of a step produce besides gradients.
#[derive(Default)]
pub struct PassRecord {
    /// The unweighted token losses, one `[chunk tokens]` tensor for each chunk. They stay on the device.
    pub losses: Vec<Tensor>,
    /// The time spent in each graph node.
    pub times: Times,
    /// The tagged activations of the latest pass. They are kept only if this starts as `Some`, because they hold memory
    /// through the backward pass.
    pub values: Option<Vec<(Key, String, Tensor)>>,
    /// For each pass and each of its layers of experts, where each expert's slots begin. They stay on the device.
    pub expert_offsets: Vec<Vec<Tensor>>,
}

/// Adds the gradient of `weight` times the batch's summed loss to `gradients`, and its losses to `record`.
pub fn forward_backward(
    model: &Model,
    batch: &Batch,
    weight: f32,
    cx: Context,
    gradients: &mut Gradients,
    record: &mut PassRecord,
) -> Result<()> {
    let mut cx = cx.packed(batch.packing.clone());
    let indices = batch.upload(&cx.compute().device)?;
    let target_features =
        model.features(&indices.ids, &mut cx).and_then(|features| cx.tape.gather(&features, &indices.sources))?;
    let observations = cx.take_observations().map(|(node, name, value)| (node, name, value.detach()));
    record.values = record.values.is_some().then(move || observations.collect());
    record.expert_offsets.push(std::mem::take(&mut cx.expert_offsets));
    let mut feature_gradients = Vec::new();
    for chunk in model.chunks(batch.targets.len())? {
        cx.pause()?;
        let rows = Var::from_tensor(&target_features.detach().narrow(0, chunk.start, chunk.len())?)?;
        let targets = indices.targets.narrow(0, chunk.start, chunk.len())?;
        let mut head = cx.aside();
        let logits = model.logits(&rows, &mut head)?;
        let (losses, d_logits) = cx.compute().backend.cross_entropy(logits.detach(), &targets, Some(weight))?;
        if let Some(d_logits) = d_logits {
            head.backward_from(logits, d_logits, gradients)?;
        }
        feature_gradients.extend(gradients.take(&rows));
        record.losses.push(losses);
        cx.absorb(&head);
    }
    let joined = Tensor::cat(&feature_gradients, 0)?;
    drop(feature_gradients);
    cx.backward_from(target_features, joined, gradients)?;
    for (node, time) in cx.times().iter() {
        *record.times.entry(*node).or_default() += *time;
    }
    Ok(())
}

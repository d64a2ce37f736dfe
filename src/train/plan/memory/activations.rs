//! The memory that the forward and backward pass of one batch needs, on each backend.

use super::{F32_BYTES, batch_size::BatchSize};
use crate::{
    adapter::Adapter,
    config::{Quantize, TrainConfig},
    graph::Operation,
    model::{Model, device::Placement},
    nn::{Experts, Widths},
    ops::{BackendKind, cuda::fused_scan_bytes, queries_at_once},
};

/// A training pass over the largest batch.
pub struct Workload<'a> {
    pub model: &'a Model,
    pub adapter: &'a Adapter,
    pub placement: &'a Placement,
    pub config: &'a TrainConfig,
    pub batch: BatchSize,
}

impl Workload<'_> {
    /// The bytes that the forward pass saves, plus the most that the head or one layer's backward pass needs on top.
    pub fn pass_bytes(&self) -> u64 {
        let backend = self.placement.backend;
        let checkpointing = self.config.gradient_checkpointing;
        let saved = self.model.graph().saved_activations_per_token(checkpointing, backend);
        let mut kept_values = saved.total;
        // With gradient checkpointing, the adapter's values are recomputed with their layer.
        if !checkpointing {
            kept_values = kept_values.saturating_add(self.adapter_values_per_token());
        }
        let kept_bytes = self.bytes_of_tokens(kept_values);
        let layer_bytes = self.bytes_of_tokens(saved.largest_layer);

        let mut backward_bytes = match backend {
            // A backward pass allocates about as much as its forward pass saved.
            BackendKind::Cpu => layer_bytes,
            BackendKind::Composed => self.composed_backward_bytes(layer_bytes),
            BackendKind::Fused => self.fused_backward_bytes(),
        };
        // With gradient checkpointing, a layer's backward pass first recomputes that layer's activations.
        if checkpointing {
            backward_bytes = backward_bytes.saturating_add(layer_bytes);
        }

        kept_bytes.saturating_add(self.head_bytes().max(backward_bytes))
    }

    /// The bytes of one value in the precision of training.
    fn value_bytes(&self) -> u64 {
        self.placement.dtype.size_in_bytes() as u64
    }

    /// The bytes of this many values for each of the batch's tokens.
    fn bytes_of_tokens(&self, values: usize) -> u64 {
        (values as u64).saturating_mul(self.batch.tokens as u64 * self.value_bytes())
    }

    /// The most experts that a token visits in one layer, or 1 in a model that has none.
    fn experts_per_token(&self) -> usize {
        self.model.graph().modules_of::<Experts>().map(|experts| experts.per_token).max().unwrap_or(1)
    }

    /// The values that the adapter's low-rank products save for each token.
    fn adapter_values_per_token(&self) -> usize {
        let visits = self.experts_per_token();
        let mut values = 0;
        for part in &self.adapter.parts {
            let Some(rank) = part.rank else { continue };
            if part.module.experts().is_some() {
                // An adapter on experts keeps its input too, once for each of a token's experts.
                let input_width = part.module.widths().input;
                values += visits * (rank + input_width);
            } else {
                values += rank;
            }
        }
        values
    }

    /// The bytes that the output head needs, for one chunk of logits at a time.
    fn head_bytes(&self) -> u64 {
        let model = self.model;
        let backend = self.placement.backend;
        let value_bytes = self.value_bytes();

        let mut bytes_for_a_logit = match backend {
            // Besides the logits, its cross-entropy holds two f32 tensors of their size.
            BackendKind::Composed => value_bytes + 2 * F32_BYTES,
            // cuBLAS is slow on rows that are not aligned to 8 values, so the logits pass through a padded copy.
            BackendKind::Fused if !model.vocabulary().is_multiple_of(8) => 2 * value_bytes,
            // These write the gradient over the logits.
            BackendKind::Cpu | BackendKind::Fused => value_bytes,
        };
        if model.caps_logits() {
            // The cap keeps its input for the backward pass, where it makes a gradient of the same size.
            bytes_for_a_logit += 2 * value_bytes;
        }
        if self.config.objective.has_teacher() || self.config.keeps_base() {
            // These are the teacher's. The composed divergence holds eight more tensors of their size, in f32.
            bytes_for_a_logit += value_bytes;
            if backend == BackendKind::Composed {
                bytes_for_a_logit += 8 * F32_BYTES;
            }
        }
        let logit_count = self.batch.trained.min(model.rows_of_logits(backend)) as u64 * model.vocabulary() as u64;

        // These are the hidden states of the trained tokens, and their gradient both in chunks and concatenated.
        let hidden_state_bytes = self.bytes_of_tokens(3 * model.width());
        hidden_state_bytes + logit_count * bytes_for_a_logit
    }

    /// The composed backend needs twice what a layer has saved, and attention's scores or a dequantised weight.
    fn composed_backward_bytes(&self, layer_bytes: u64) -> u64 {
        let mut most_heads = 0;
        for module in self.model.graph().modules() {
            if let Operation::Attention { heads, .. } = module.describe().operation {
                most_heads = most_heads.max(heads.query);
            }
        }
        // At one position, each head of each row has a score for every key. A block of positions is computed at a time.
        let scores_per_query_position = self.batch.padded * most_heads;
        let queries = queries_at_once(scores_per_query_position).min(self.batch.longest);
        // The softmax holds both its input and its result in f32.
        let score_bytes = (scores_per_query_position * queries) as u64 * 2 * F32_BYTES;

        let dequantized_bytes = self.largest_quantized_weight() * (F32_BYTES + self.value_bytes());
        layer_bytes.saturating_mul(2).saturating_add(score_bytes.max(dequantized_bytes))
    }

    /// The fused backend needs the most that any one linear layer, layer of experts or scan does.
    fn fused_backward_bytes(&self) -> u64 {
        let modules = &self.model.base_modules;

        // A linear layer needs the hidden states' gradient, and its own input, output and dequantised weight.
        let mut widest = 0;
        for module in modules.linears().filter(|module| !module.is_head) {
            let Widths { input, output } = module.widths();
            widest = widest.max(input + output);
        }
        let dequantized_bytes = self.largest_quantized_weight() * self.value_bytes();
        let mut most_bytes = self.bytes_of_tokens(self.model.width() + widest).saturating_add(dequantized_bytes);

        let visits = self.experts_per_token();
        for module in modules.experts() {
            let Widths { input, output } = module.widths();
            most_bytes = most_bytes.max(self.bytes_of_tokens(visits * 2 * input.max(output)));
        }

        if let Some(heads) = modules.scan_heads {
            // `padded` is the number of rows times the length of the longest.
            let rows = self.batch.padded / self.batch.longest.max(1);
            most_bytes = most_bytes.max(fused_scan_bytes(heads, self.placement.dtype, self.batch.tokens, rows));
        }
        most_bytes
    }

    /// The number of values in the largest quantised weight below the head, or 0 if the weights are not quantised.
    fn largest_quantized_weight(&self) -> u64 {
        let is_stored_quantized = self.model.base.as_ref().is_some_and(|base| base.is_quantized());
        if self.config.quantize == Quantize::None && !is_stored_quantized {
            return 0;
        }

        let below_head = self.model.base_modules.linears().filter(|module| !module.is_head);
        below_head.map(|module| module.weight.count() as u64).max().unwrap_or(0)
    }
}

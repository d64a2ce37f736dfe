//! The operations that a device provides.
//!
//! Every method's default body composes candle calls or simpler methods. A backend overrides what it can do faster,
//! and the default stays as its test oracle and its fallback. Methods take and give tensors that no autograd follows.
//! A result is in storage of its own, unless the method takes a tensor by value, whose storage it may then reuse.
//!
//! A `Packing` lays out a batch's rows in one matrix, and its *past* is the earlier tokens that are cached. In
//! `CacheSlots`, a *slot* is a token's row in the cache. In a `Routing`, it is one token at one of its experts.
//! A *scan* is the recurrence of the gated delta net and of Mamba2, with a log-decay g and a strength β for each token.

use candle_core::{DType, Device, Result, Tensor};

use crate::{
    Activation, AdamStep, Angles, CacheSlots, Divergence, Glu, Heads, Mask, Matrix, Moments, NormWeights, Packing,
    PickRule, Picked, Rotary, Routing, Scan, Selection, StepWeights, TopK,
    attention::AttentionOutput,
    cached_rows::{self, Taps},
    composed,
    direction::Direction,
    experts::{ExpertLayout, ExpertOutput, ExpertProduct, GroupedMatmul},
    lora::{LoraExpansion, LoraGradient, LoraProjection},
};

/// The tensor operations of one kind of device. Each method's default body is its composed form.
pub trait Backend: Send + Sync {
    /// `accumulator + scale·a·b` for `a: [m, k]` and `b: [k, n]`, in `a`'s type.
    fn matmul(&self, a: &Tensor, b: &Matrix, scale: f32, accumulator: Option<Tensor>) -> Result<Tensor> {
        composed::matmul(a, b, scale, accumulator)
    }

    /// The sum of two tensors of one shape.
    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        a + b
    }

    /// Adds `term` to `sum` in place. Both are in f32, and `sum` is contiguous.
    fn accumulate(&self, sum: &Tensor, term: &Tensor) -> Result<()> {
        sum.slice_set(&(sum + term)?, 0, 0)
    }

    /// `[count, n]`, each row of which is `row: [n]`.
    fn repeat(&self, row: &Tensor, count: usize) -> Result<Tensor> {
        row.broadcast_left(count)?.force_contiguous()
    }

    /// The rows of `x: [n, width]` at the u32 indices `rows`, which may repeat.
    fn select_rows(&self, x: &Tensor, rows: &Tensor) -> Result<Tensor> {
        x.contiguous()?.index_select(rows, 0)
    }

    /// The gradient of [`Self::select_rows`]: for each row of its input, the sum of the rows of `dy` that came from it.
    fn select_rows_backward(&self, dy: &Tensor, selection: &Selection) -> Result<Tensor> {
        composed::select_rows_backward(dy, selection)
    }

    /// A copy of `width` columns of `x` from `start` on, along its last dimension.
    fn copy_columns(&self, x: &Tensor, start: usize, width: usize) -> Result<Tensor> {
        x.narrow(x.rank().saturating_sub(1), start, width)?.force_contiguous()
    }

    /// Zeroes what the mask drops of `x: [tokens, width]`, and scales up the rest. It is its own backward pass.
    fn dropout(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        x * mask.factors_like(x)?
    }

    /// Each job's `[tokens, rank]` result. All the jobs have the same tokens.
    fn lora_project(&self, jobs: &[LoraProjection]) -> Result<Vec<Tensor>> {
        jobs.iter().map(|job| composed::lora::project(self, job)).collect()
    }

    /// Each job's `[tokens, width]` result, in `dtype`.
    fn lora_expand(&self, tokens: usize, dtype: DType, jobs: &[LoraExpansion]) -> Result<Vec<Tensor>> {
        jobs.iter().map(|job| composed::lora::expand(self, tokens, dtype, job)).collect()
    }

    /// Adds each job's product to its sum. All the jobs have the same tokens, and no two have the same sum.
    fn lora_gradients(&self, jobs: &[LoraGradient]) -> Result<()> {
        for job in jobs {
            composed::lora::add_gradient(self, job)?;
        }
        Ok(())
    }

    /// Normalises each run of the weight's length in `x`: a whole row, or one head of it.
    fn norm(&self, x: &Tensor, norm: &NormWeights) -> Result<Tensor> {
        composed::norm(x, norm)
    }

    /// `x + residual`, and that sum's norm.
    fn add_and_norm(&self, x: &Tensor, residual: &Tensor, norm: &NormWeights) -> Result<[Tensor; 2]> {
        let sum = self.add(x, residual)?;
        let normed = self.norm(&sum, norm)?;
        Ok([sum, normed])
    }

    /// The gradient of a norm's input `x`, plus any gradient that `x` has had `earlier`.
    fn norm_backward(&self, x: &Tensor, norm: &NormWeights, dy: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
        composed::norm_backward(x, norm, dy, earlier)
    }

    /// The rotary angles of a packing's tokens.
    fn rope_angles(&self, rotary: Rotary, packing: &Packing, device: &Device) -> Result<Angles> {
        composed::rope_angles(rotary, packing, device)
    }

    /// Rotates each head of q, and of k if that follows, by its token's angles. They are `[tokens, heads·size]`.
    fn rope(&self, parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
        composed::rope(parts, angles, direction)
    }

    /// Causal attention within each row of the packing, for `q: [tokens, query heads·size]`. k and v are
    /// `[past + tokens, key heads·size]`. `sinks` has an f32 score for each query head, which joins every softmax.
    fn attention(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Packing,
    ) -> Result<AttentionOutput> {
        let y = composed::attention::forward(qkv, heads, sinks, packing)?;
        Ok(AttentionOutput { y, sinks: sinks.cloned(), log_sums: None })
    }

    /// The gradients of q, k and v, given what [`Self::attention`] gave for a packing with no past.
    fn attention_backward(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
        attended: &AttentionOutput,
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        composed::attention::backward(qkv, heads, packing, attended, dy)
    }

    /// Writes the packed tokens' `new` keys and values to their slots in the two `pools`, which are `[slots, width]`.
    fn write_cache(&self, pools: [&Tensor; 2], new: [&Tensor; 2], slots: &CacheSlots) -> Result<()> {
        // `scatter_set` takes an index for each element, so a token's slot is repeated across its row.
        let places = slots.written.unsqueeze(1)?.broadcast_as(new[0].shape())?.force_contiguous()?;
        for (pool, new) in pools.iter().zip(new) {
            pool.scatter_set(&places, &new.force_contiguous()?, 0)?;
        }
        Ok(())
    }

    /// Attention for the first rows of `slots`, which have one query each in `q`, over all their cached tokens.
    fn decoding_attention(
        &self,
        q: &Tensor,
        pools: [&Tensor; 2],
        heads: Heads,
        sinks: Option<&Tensor>,
        slots: &CacheSlots,
    ) -> Result<Tensor> {
        let mut rows = Vec::new();
        for row in 0..slots.decoding {
            rows.push(cached_rows::attend_to_gathered(self, q, pools, heads, sinks, slots, row)?);
        }
        Tensor::cat(&rows, 0)
    }

    /// Each row's next token, from `logits: [rows, vocabulary]`. A row whose logits are not finite gets none.
    fn pick_tokens(&self, logits: &Tensor, rules: &[PickRule]) -> Result<Vec<Option<Picked>>> {
        crate::pick::on_host(logits, rules)
    }

    /// A causal convolution of each column within each row of the packing, as `[tokens, channels]`. `x` may begin with
    /// rows for cached tokens. `taps` is `[size, channels]` in f32, and its last row weighs the token itself.
    fn convolve(&self, x: &Tensor, taps: &Tensor, bias: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
        composed::convolution::forward(x, taps, bias, packing)
    }

    /// [`Self::convolve`] for the rows of `slots`. Each has a window with its last inputs, unless it has had none, and
    /// is given its next one.
    fn cached_convolution(
        &self,
        x: &Tensor,
        taps: Taps,
        slots: &CacheSlots,
        windows: &mut [Option<Tensor>],
    ) -> Result<Tensor> {
        let first_row = 0;
        let outputs = cached_rows::convolve(self, x, taps, slots, windows, first_row)?;
        Tensor::cat(&outputs, 0)
    }

    /// The gradient of a convolution's input, for a packing with no past.
    fn convolve_backward(&self, dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
        composed::convolution::backward(dy, taps, packing)
    }

    /// A scan's g and β in f32, from projections of `[tokens, value heads]`. β is σ(b), or without `b` the step itself.
    fn scan_steps(&self, a: &Tensor, b: Option<&Tensor>, weights: &StepWeights) -> Result<[Tensor; 2]> {
        composed::scan_steps::forward(a, b, weights)
    }

    /// The gradients of a and b, from those of g and β.
    fn scan_steps_backward(
        &self,
        a: &Tensor,
        b: Option<&Tensor>,
        weights: &StepWeights,
        gradients: [&Tensor; 2],
    ) -> Result<(Tensor, Option<Tensor>)> {
        composed::scan_steps::backward(a, b, weights, gradients)
    }

    /// A scan's output, shaped like v. Given the initial `state` of a packing's only row, it also gives the final one.
    fn scan(&self, scan: &Scan, packing: &Packing, state: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        composed::scan::forward(scan, packing, state)
    }

    /// [`Self::scan`] for the rows of `slots`. Each has a state, unless it has seen no token, and is given its next
    /// one.
    fn cached_scan(&self, scan: &Scan, slots: &CacheSlots, states: &mut [Option<Tensor>]) -> Result<Tensor> {
        let first_row = 0;
        let outputs = cached_rows::scan(self, scan, slots, states, first_row)?;
        Tensor::cat(&outputs, 0)
    }

    /// The gradients of the inputs of a scan that began with zeros.
    fn scan_backward(&self, scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
        composed::scan::backward(scan, packing, dy)
    }

    /// Chooses each token's experts by `logits: [tokens, experts]`, the first among equals. It also gives each slot's
    /// weight, as `[slots, 1]`.
    fn route(&self, logits: &Tensor, top_k: &TopK) -> Result<(Routing, Tensor)> {
        composed::experts::route(logits, top_k)
    }

    /// The gradient of the logits, from that of the slots' weights.
    fn route_backward(&self, logits: &Tensor, top_k: &TopK, routing: &Routing, dy: &Tensor) -> Result<Tensor> {
        composed::experts::route_backward(logits, top_k, routing, dy)
    }

    /// Multiplies each slot by its expert's matrix, and adds the result to `accumulator` if that is given.
    fn grouped_matmul(&self, job: &GroupedMatmul, routing: &Routing, accumulator: Option<Tensor>) -> Result<Tensor> {
        composed::experts::matmul(job, routing, accumulator)
    }

    /// The gradient of a grouped matmul's weights: `dyᵀ·x` over each expert's slots, as one f32 matrix in this layout.
    fn grouped_gradient(&self, dy: &Tensor, x: &Tensor, routing: &Routing, layout: ExpertLayout) -> Result<Tensor> {
        composed::experts::gradient(dy, x, routing, layout)
    }

    /// The experts' linear layer with its adapters, added to `accumulator` if that is given.
    fn expert_product(
        &self,
        job: &ExpertProduct,
        routing: &Routing,
        accumulator: Option<Tensor>,
    ) -> Result<ExpertOutput> {
        composed::experts::product(self, job, routing, accumulator)
    }

    /// Adds a [`Self::grouped_gradient`] to `sum` in place. It is that of an adapter's A if stacked, and otherwise of its B.
    fn add_grouped_gradient(
        &self,
        sum: &Tensor,
        dy: &Tensor,
        x: &Tensor,
        routing: &Routing,
        layout: ExpertLayout,
    ) -> Result<()> {
        self.accumulate(sum, &self.grouped_gradient(dy, x, routing, layout)?)
    }

    /// `factor · a ⊙ b`, where `b` is absent, has the shape of `a: [rows, width]`, or is `[rows, 1]`.
    fn multiply(&self, a: &Tensor, b: Option<&Tensor>, factor: f32) -> Result<Tensor> {
        composed::gating::multiply(a, b, factor)
    }

    /// The dot product of each row of `a` with that of `b`, as `[rows, 1]`.
    fn row_dots(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        composed::gating::row_dots(a, b)
    }

    /// `cap · tanh(x / cap)`, or with `dy` the gradient of `x` in that.
    fn soft_cap(&self, x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
        composed::gating::soft_cap(x, cap, dy)
    }

    /// The gated activation of `x: [tokens, 2·inner]`, as `[tokens, inner]`.
    fn glu(&self, glu: Glu, x: &Tensor) -> Result<Tensor> {
        composed::gating::glu(glu, x)
    }

    /// The gradient of `x` in [`Self::glu`].
    fn glu_backward(&self, glu: Glu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        composed::gating::glu_backward(glu, x, dy)
    }

    /// `f(x)`, times `up` if that is given.
    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        composed::activate(f, x, up)
    }

    /// The gradient of `x` in `f(x)`.
    fn activate_backward(&self, f: Activation, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        dy * composed::derivative(f, x)?
    }

    /// The gradients of `gate` and of `up` in `f(gate)·up`.
    fn gated_backward(&self, f: Activation, gate: Tensor, up: Tensor, dy: &Tensor) -> Result<[Tensor; 2]> {
        let d_gate = (dy * composed::derivative(f, &gate)? * up)?;
        // This is f(gate)·dy, so `dy` takes the place that `up` has in the forward pass.
        let d_up = composed::activate(f, &gate, Some(dy))?;
        Ok([d_gate, d_up])
    }

    /// The f32 loss of each row of `logits: [rows, vocabulary]`, given its u32 target. With a `weight`, it also gives
    /// the gradient of `weight · Σ loss` by the logits, which it may write over them.
    fn cross_entropy(&self, logits: Tensor, targets: &Tensor, weight: Option<f32>) -> Result<(Tensor, Option<Tensor>)> {
        composed::cross_entropy(&logits, targets, weight)
    }

    /// As [`Self::cross_entropy`], for the divergence of each row's distribution from that of the teacher's logits.
    fn divergence(
        &self,
        logits: Tensor,
        teacher_logits: &Tensor,
        divergence: Divergence,
        weight: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        composed::divergence::divergence(&logits, teacher_logits, divergence, weight)
    }

    /// Σx² of each row of a matrix, as `[rows]` in f32.
    fn squared_row_norms(&self, matrix: &Matrix) -> Result<Tensor> {
        matrix.to_dtype(DType::F32)?.sqr()?.sum(1)
    }

    /// Σx of an f32 tensor, as a tensor of one element.
    fn sum(&self, x: &Tensor) -> Result<Tensor> {
        x.flatten_all()?.sum_keepdim(0)
    }

    /// Σx² of an f32 tensor, as a tensor of one element.
    fn sum_of_squares(&self, x: &Tensor) -> Result<Tensor> {
        composed::sum_of_squares(x)
    }

    /// One AdamW update of the flat f32 buffers, in place.
    fn adamw(&self, state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
        composed::adamw(state, gradient, step)
    }
}

/// The backend that overrides nothing.
pub struct Composed;

impl Backend for Composed {}

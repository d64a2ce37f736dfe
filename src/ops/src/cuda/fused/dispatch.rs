//! Decides for each operation whether its fused kernel runs.
//!
//! A kernel runs only if it has passed its check, and only for tensors of the type that it was checked in. Otherwise
//! the composed form does, which is the operation in plain candle calls. Where the operands are in f32 whatever the
//! element type, as the optimiser's are, `trusts` alone decides.

use candle_core::{DType, Device, Result, Tensor};

use super::{
    attention::{ForwardResults, Variant},
    decoding,
    elementwise::Summed,
    lora,
    norm::ResidualAdd,
    quantized::{self, Quantized},
    scan,
    state::Fused,
};
use crate::{
    Activation, AdamStep, Angles, Backend, CacheSlots, Divergence, Glu, Heads, Kernel, Mask, Matrix, Moments,
    NormWeights, Packing, PickRule, Picked, Rotary, Routing, Scan, Selection, StepWeights, TopK,
    attention::AttentionOutput,
    backend::Composed,
    composed,
    direction::Direction,
    experts::{ExpertLayout, ExpertOutput, ExpertProduct},
    lora::{LoraExpansion, LoraGradient, LoraProjection},
};

impl Fused {
    /// Whether a kernel is to run on activations like `x`.
    fn runs(&self, kernel: Kernel, x: &Tensor) -> bool {
        self.trusts(kernel) && x.dtype() == self.dtype && x.elem_count() > 0
    }

    fn runs_scan(&self, scan: &Scan) -> bool {
        let [_, _, v, ..] = &scan.inputs;
        let is_contiguous = scan.inputs.iter().all(Tensor::is_contiguous);
        self.runs(Kernel::Scan, v) && scan.heads.key_size <= scan::MAX_KEY_SIZE && is_contiguous
    }
}

impl Backend for Fused {
    fn matmul(&self, a: &Tensor, b: &Matrix, scale: f32, accumulator: Option<Tensor>) -> Result<Tensor> {
        // A quantised weight is read as it is stored for a few tokens, and is made dense for more.
        let dense_b = if self.runs(Kernel::Dequantize, a) {
            if quantized::is_for_few_tokens(a, b)
                && let Some(weight) = Quantized::of(b)?
            {
                let (_, width) = b.dims2()?;
                return self.launch_quantized_matmul(a, &weight, width, scale, accumulator);
            }
            self.launch_dequantize(b)?
        } else {
            b.to_dtype(a.dtype())?
        };

        if self.runs(Kernel::Matmul, a) {
            self.launch_gemm(a, &dense_b, scale, accumulator)
        } else {
            Composed.matmul(a, &Matrix::Dense(dense_b), scale, accumulator)
        }
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        if self.runs(Kernel::Rows, a) && a.shape() == b.shape() { self.launch_add(a, b) } else { Composed.add(a, b) }
    }

    fn accumulate(&self, sum: &Tensor, term: &Tensor) -> Result<()> {
        if self.trusts(Kernel::Optimizer) { self.launch_accumulate(sum, term) } else { Composed.accumulate(sum, term) }
    }

    fn repeat(&self, row: &Tensor, count: usize) -> Result<Tensor> {
        if self.runs(Kernel::Rows, row) {
            // The broadcast is only a view, and the copy writes its rows out.
            self.launch_contiguous(&row.contiguous()?.broadcast_left(count)?)
        } else {
            Composed.repeat(row, count)
        }
    }

    fn select_rows(&self, x: &Tensor, rows: &Tensor) -> Result<Tensor> {
        if self.runs(Kernel::Rows, x) && rows.dtype() == DType::U32 {
            self.launch_select_rows(x, rows)
        } else {
            Composed.select_rows(x, rows)
        }
    }

    fn select_rows_backward(&self, dy: &Tensor, selection: &Selection) -> Result<Tensor> {
        if self.runs(Kernel::Rows, dy) {
            self.launch_select_rows_backward(dy, selection)
        } else {
            Composed.select_rows_backward(dy, selection)
        }
    }

    fn copy_columns(&self, x: &Tensor, start: usize, width: usize) -> Result<Tensor> {
        if self.runs(Kernel::Rows, x) && x.rank() == 2 {
            self.launch_contiguous(&x.contiguous()?.narrow(1, start, width)?)
        } else {
            Composed.copy_columns(x, start, width)
        }
    }

    fn dropout(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        if self.runs(Kernel::Dropout, x) { self.launch_dropout(x, mask) } else { Composed.dropout(x, mask) }
    }

    fn lora_project(&self, jobs: &[LoraProjection]) -> Result<Vec<Tensor>> {
        // A factor is thin if its rank is small enough for the kernels.
        if jobs.iter().all(|job| self.runs(Kernel::Lora, job.x) && lora::is_thin(job.factor)) {
            return self.launch_lora_project(jobs);
        }
        // The composed form is given this backend, so its matmul and its dropout can still be the fused ones.
        jobs.iter().map(|job| composed::lora::project(self, job)).collect()
    }

    fn lora_expand(&self, tokens: usize, dtype: DType, jobs: &[LoraExpansion]) -> Result<Vec<Tensor>> {
        if self.trusts(Kernel::Lora) && dtype == self.dtype && jobs.iter().all(lora::fits_one_launch) {
            return self.expand_and_add_products(tokens, jobs);
        }
        jobs.iter().map(|job| composed::lora::expand(self, tokens, dtype, job)).collect()
    }

    fn lora_gradients(&self, jobs: &[LoraGradient]) -> Result<()> {
        if jobs.iter().all(|job| self.runs(Kernel::Lora, job.x) && lora::is_thin(&job.sum)) {
            return self.launch_lora_gradients(jobs);
        }
        for job in jobs {
            composed::lora::add_gradient(self, job)?;
        }
        Ok(())
    }

    fn norm(&self, x: &Tensor, norm: &NormWeights) -> Result<Tensor> {
        if self.runs(Kernel::Norm, x) { self.launch_norm(x, None, norm) } else { Composed.norm(x, norm) }
    }

    fn add_and_norm(&self, x: &Tensor, residual: &Tensor, norm: &NormWeights) -> Result<[Tensor; 2]> {
        if !self.runs(Kernel::Norm, x) || x.shape() != residual.shape() {
            return Composed.add_and_norm(x, residual, norm);
        }
        let sum = self.output(x.shape(), self.dtype)?;
        let add = ResidualAdd { residual: &residual.contiguous()?, sum: &sum };
        let normed = self.launch_norm(x, Some(add), norm)?;
        Ok([sum, normed])
    }

    fn norm_backward(&self, x: &Tensor, norm: &NormWeights, dy: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
        if self.runs(Kernel::Norm, x) {
            self.launch_norm_backward(x, norm, dy, earlier)
        } else {
            Composed.norm_backward(x, norm, dy, earlier)
        }
    }

    fn rope_angles(&self, rotary: Rotary, packing: &Packing, device: &Device) -> Result<Angles> {
        if self.trusts(Kernel::Rope) {
            self.launch_rope_angles(rotary, packing)
        } else {
            Composed.rope_angles(rotary, packing, device)
        }
    }

    fn rope(&self, parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
        if self.runs(Kernel::Rope, &parts[0]) {
            self.launch_rope(parts, angles, direction)
        } else {
            Composed.rope(parts, angles, direction)
        }
    }

    fn attention(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Packing,
    ) -> Result<AttentionOutput> {
        let [q, ..] = qkv;
        if let Some(variant) = Variant::for_heads(heads)
            && self.runs(variant.kernel, q)
        {
            return self.launch_attention(variant, qkv, heads, sinks, packing);
        }
        Composed.attention(qkv, heads, sinks, packing)
    }

    fn attention_backward(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
        attended: &AttentionOutput,
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        // Only the fused forward pass gives the sums, so having them shows that this variant has passed its check.
        if let Some(log_sums) = &attended.log_sums
            && let Some(variant) = Variant::for_heads(heads)
        {
            let forward = ForwardResults { y: &attended.y, log_sums };
            return self.launch_attention_backward(variant, qkv, heads, packing, forward, dy);
        }
        Composed.attention_backward(qkv, heads, packing, attended, dy)
    }

    fn write_cache(&self, pools: [&Tensor; 2], new: [&Tensor; 2], slots: &CacheSlots) -> Result<()> {
        if self.runs(Kernel::Decoding, new[0]) {
            self.launch_write_cache(pools, new, slots)
        } else {
            Composed.write_cache(pools, new, slots)
        }
    }

    fn decoding_attention(
        &self,
        q: &Tensor,
        pools: [&Tensor; 2],
        heads: Heads,
        sinks: Option<&Tensor>,
        slots: &CacheSlots,
    ) -> Result<Tensor> {
        if self.runs(Kernel::Decoding, q) {
            self.launch_decoding_attention(q, pools, heads, sinks, slots)
        } else {
            Composed.decoding_attention(q, pools, heads, sinks, slots)
        }
    }

    fn pick_tokens(&self, logits: &Tensor, rules: &[PickRule]) -> Result<Vec<Option<Picked>>> {
        if self.runs(Kernel::Sampling, logits) && logits.dim(1)? <= decoding::MAX_VOCABULARY {
            self.launch_pick(logits, rules)
        } else {
            Composed.pick_tokens(logits, rules)
        }
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor, bias: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
        if self.runs(Kernel::Convolution, x) {
            self.launch_convolve(x, taps, bias, packing)
        } else {
            Composed.convolve(x, taps, bias, packing)
        }
    }

    fn convolve_backward(&self, dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
        if self.runs(Kernel::Convolution, dy) {
            self.launch_convolve_backward(dy, taps, packing)
        } else {
            Composed.convolve_backward(dy, taps, packing)
        }
    }

    fn scan_steps(&self, a: &Tensor, b: Option<&Tensor>, weights: &StepWeights) -> Result<[Tensor; 2]> {
        if self.runs(Kernel::Scan, a) {
            self.launch_scan_steps(a, b, weights)
        } else {
            Composed.scan_steps(a, b, weights)
        }
    }

    fn scan_steps_backward(
        &self,
        a: &Tensor,
        b: Option<&Tensor>,
        weights: &StepWeights,
        gradients: [&Tensor; 2],
    ) -> Result<(Tensor, Option<Tensor>)> {
        if self.runs(Kernel::Scan, a) {
            self.launch_scan_steps_backward(a, b, weights, gradients)
        } else {
            Composed.scan_steps_backward(a, b, weights, gradients)
        }
    }

    fn scan(&self, scan: &Scan, packing: &Packing, state: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        if self.runs_scan(scan) { self.launch_scan(scan, packing, state) } else { Composed.scan(scan, packing, state) }
    }

    fn scan_backward(&self, scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
        if self.runs_scan(scan) {
            self.launch_scan_backward(scan, packing, dy)
        } else {
            Composed.scan_backward(scan, packing, dy)
        }
    }

    fn route(&self, logits: &Tensor, top_k: &TopK) -> Result<(Routing, Tensor)> {
        if self.runs(Kernel::Experts, logits) {
            self.launch_route(logits, top_k)
        } else {
            Composed.route(logits, top_k)
        }
    }

    fn route_backward(&self, logits: &Tensor, top_k: &TopK, routing: &Routing, dy: &Tensor) -> Result<Tensor> {
        if self.runs(Kernel::Experts, logits) {
            self.launch_route_backward(logits, top_k, routing, dy)
        } else {
            Composed.route_backward(logits, top_k, routing, dy)
        }
    }

    fn expert_product(
        &self,
        job: &ExpertProduct,
        routing: &Routing,
        accumulator: Option<Tensor>,
    ) -> Result<ExpertOutput> {
        if self.runs(Kernel::Experts, job.x) {
            self.launch_expert_product(job, routing, accumulator)
        } else {
            Composed.expert_product(job, routing, accumulator)
        }
    }

    fn add_grouped_gradient(
        &self,
        sum: &Tensor,
        dy: &Tensor,
        x: &Tensor,
        routing: &Routing,
        layout: ExpertLayout,
    ) -> Result<()> {
        if self.runs(Kernel::Experts, dy) {
            self.launch_add_grouped_gradient(sum, dy, x, routing, layout)
        } else {
            Composed.add_grouped_gradient(sum, dy, x, routing, layout)
        }
    }

    fn multiply(&self, a: &Tensor, b: Option<&Tensor>, factor: f32) -> Result<Tensor> {
        if self.runs(Kernel::Gating, a) { self.launch_multiply(a, b, factor) } else { Composed.multiply(a, b, factor) }
    }

    fn row_dots(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        if self.runs(Kernel::Gating, a) { self.launch_row_dots(a, b) } else { Composed.row_dots(a, b) }
    }

    fn soft_cap(&self, x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
        if self.runs(Kernel::Gating, x) { self.launch_soft_cap(x, cap, dy) } else { Composed.soft_cap(x, cap, dy) }
    }

    fn glu(&self, glu: Glu, x: &Tensor) -> Result<Tensor> {
        if self.runs(Kernel::Gating, x) { self.launch_glu(glu, x) } else { Composed.glu(glu, x) }
    }

    fn glu_backward(&self, glu: Glu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        if self.runs(Kernel::Gating, x) {
            self.launch_glu_backward(glu, x, dy)
        } else {
            Composed.glu_backward(glu, x, dy)
        }
    }

    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        if self.runs(Kernel::Activation, x) { self.launch_activation(f, x, up) } else { Composed.activate(f, x, up) }
    }

    fn activate_backward(&self, f: Activation, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        if self.runs(Kernel::Activation, x) {
            self.launch_activation_backward(f, x, dy)
        } else {
            Composed.activate_backward(f, x, dy)
        }
    }

    fn gated_backward(&self, f: Activation, gate: Tensor, up: Tensor, dy: &Tensor) -> Result<[Tensor; 2]> {
        if self.runs(Kernel::Activation, &gate) {
            self.launch_gated_backward(f, &gate, &up, dy)
        } else {
            Composed.gated_backward(f, gate, up, dy)
        }
    }

    fn cross_entropy(&self, logits: Tensor, targets: &Tensor, weight: Option<f32>) -> Result<(Tensor, Option<Tensor>)> {
        if self.runs(Kernel::CrossEntropy, &logits) {
            self.launch_cross_entropy(&logits, targets, weight)
        } else {
            Composed.cross_entropy(logits, targets, weight)
        }
    }

    fn divergence(
        &self,
        logits: Tensor,
        teacher_logits: &Tensor,
        divergence: Divergence,
        weight: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        if self.runs(Kernel::Divergence, &logits) {
            self.launch_divergence(&logits, teacher_logits, divergence, weight)
        } else {
            Composed.divergence(logits, teacher_logits, divergence, weight)
        }
    }

    fn squared_row_norms(&self, matrix: &Matrix) -> Result<Tensor> {
        let has_other_type = matches!(matrix, Matrix::Dense(values) if values.dtype() != self.dtype);
        // This kernel is checked together with the one that dequantises.
        if self.trusts(Kernel::Dequantize) && !has_other_type && !matrix.is_transposed() {
            self.launch_squared_row_norms(matrix)
        } else {
            Composed.squared_row_norms(matrix)
        }
    }

    fn sum(&self, x: &Tensor) -> Result<Tensor> {
        if self.trusts(Kernel::Optimizer) { self.launch_sum(x, Summed::Values) } else { Composed.sum(x) }
    }

    fn sum_of_squares(&self, x: &Tensor) -> Result<Tensor> {
        if self.trusts(Kernel::Optimizer) { self.launch_sum(x, Summed::Squares) } else { Composed.sum_of_squares(x) }
    }

    fn adamw(&self, state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
        if self.trusts(Kernel::Optimizer) {
            self.launch_adamw(state, gradient, step)
        } else {
            Composed.adamw(state, gradient, step)
        }
    }
}

//! The backend that is tuned for a CPU.
//!
//! Its kernels compute in f32, use the vector instructions that are found at run time, and run on all cores. This file
//! implements [`Backend`] by borrowing each tensor's values as a slice and handing them to a kernel.

mod access;
mod attention;
mod blocks;
mod by_rows;
mod convolution;
mod decoding;
mod divergence;
mod experts;
mod heap;
mod instructions;
mod linear;
mod loss;
mod matmul;
mod optimizer;
mod parallel;
mod recurrent_step;
mod rows;
mod scan;
mod simd;
mod stored;
mod thread_pool;

use candle_core::{D, DType, Result, Tensor, bail};

use self::{
    access::{floats_or_empty, read, tensor, write},
    attention::Attention,
    by_rows::{map_rows, remap_rows},
    parallel::{fill_rows, for_each},
    simd::vectorised,
};
pub use self::{
    heap::{keep_heap, trim_heap},
    matmul::{Rounding, bf16_speedup},
    simd::vector_instructions,
    thread_pool::threads,
};

use crate::{
    Activation, AdamStep, Angles, Backend, CacheSlots, Divergence, Glu, Heads, Mask, Matrix, Moments, NormWeights,
    Packing, PickRule, Picked, Routing, Scan, Selection,
    attention::AttentionOutput,
    cached_rows::{self, Taps},
    direction::Direction,
    experts::{ExpertLayout, GroupedMatmul},
    lora::{LoraExpansion, LoraGradient, LoraProjection},
};

/// The CPU backend, with what it may round in the products of the base's linear layers and experts.
pub struct Cpu(pub Rounding);

impl Backend for Cpu {
    fn matmul(&self, a: &Tensor, b: &Matrix, scale: f32, accumulator: Option<Tensor>) -> Result<Tensor> {
        linear::matmul(a, b, scale, accumulator)
    }

    fn lora_project(&self, jobs: &[LoraProjection]) -> Result<Vec<Tensor>> {
        linear::lora_project(jobs)
    }

    fn lora_expand(&self, tokens: usize, _: DType, jobs: &[LoraExpansion]) -> Result<Vec<Tensor>> {
        linear::lora_expand(tokens, jobs, self.0)
    }

    fn lora_gradients(&self, jobs: &[LoraGradient]) -> Result<()> {
        linear::lora_gradients(jobs)
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let width = a.dims().last().copied().unwrap_or(1);
        map_rows([a, b], width, |_, [a, b], y| rows::add(a, b, y))
    }

    fn accumulate(&self, sum: &Tensor, term: &Tensor) -> Result<()> {
        if sum.shape() != term.shape() {
            bail!("the shapes {:?} and {:?} differ", sum.shape(), term.shape());
        }
        read([term], |[term]| write(sum, |sum| rows::add_to(sum, term)))?
    }

    fn repeat(&self, row: &Tensor, count: usize) -> Result<Tensor> {
        let [values] = read([row], |[row]| fill_rows(count, [row.len()], |_, [y]| y.copy_from_slice(row)))?;
        tensor(values, (count, row.elem_count()))
    }

    fn dropout(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        map_rows([x], x.dim(1)?, |row, [x], y| rows::multiply(x, mask.factors(row), y))
    }

    fn norm(&self, x: &Tensor, norm: &NormWeights) -> Result<Tensor> {
        let gain = norm.gain()?;
        // Without a bias, the gain is read in its place and is not added.
        let bias = norm.bias.as_ref().unwrap_or(&gain);
        read([&gain, bias], |[gain, bias]| {
            map_rows([x], gain.len(), |_, [x], y| {
                rows::norm(x, gain, norm.spec, y);
                if norm.bias.is_some() {
                    rows::add_to(y, bias);
                }
            })
        })?
    }

    fn norm_backward(&self, x: &Tensor, norm: &NormWeights, dy: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
        let gain = norm.gain()?;
        // `earlier` is a gradient that `x` has already had from another use, and is added to this one.
        read([&gain], |[gain]| match earlier {
            Some(earlier) => map_rows([x, dy, earlier], gain.len(), |_, [x, dy, earlier], dx| {
                rows::norm_backward(x, gain, norm.spec, dy, dx);
                rows::add_to(dx, earlier);
            }),
            None => map_rows([x, dy], gain.len(), |_, [x, dy], dx| rows::norm_backward(x, gain, norm.spec, dy, dx)),
        })?
    }

    fn select_rows_backward(&self, dy: &Tensor, selection: &Selection) -> Result<Tensor> {
        // The rows of `dy` that came from the input's row r are `places[starts[r]..starts[r + 1]]`.
        let [starts, places] = &*selection.reverse_map()?;
        let width = dy.dim(1)?;
        let count = starts.len() - 1;

        let [values] = read([dy], |[dy]| {
            fill_rows(count, [width], |row, [sum]| {
                for &place in &places[starts[row] as usize..starts[row + 1] as usize] {
                    rows::add_to(sum, &dy[place as usize * width..]);
                }
            })
        })?;
        tensor(values, (count, width))
    }

    fn rope(&self, parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
        // A token has one angle for each pair of elements that is rotated.
        let half = angles.cos.dim(1)?;
        read([&angles.cos, &angles.sin], |[cos, sin]| {
            let mut rotated = Vec::with_capacity(parts.len());
            for x in parts {
                let y = map_rows([x], x.dim(1)?, |row, [x], y| {
                    let cos = &cos[row * half..][..half];
                    let sin = &sin[row * half..];
                    rows::rope(x, angles.head_size, cos, sin, direction.sign(), y);
                })?;
                rotated.push(y);
            }
            Ok(rotated)
        })?
    }

    fn attention(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Packing,
    ) -> Result<AttentionOutput> {
        let [q, k, v] = qkv;
        let sink_scores = floats_or_empty(sinks)?;
        let y = read([q, k, v], |[q, k, v]| Attention { q, k, v, heads, sinks: &sink_scores, packing }.forward())?;
        let y = tensor(y, q.shape())?;
        Ok(AttentionOutput { y, sinks: sinks.cloned(), log_sums: None })
    }

    fn attention_backward(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
        attended: &AttentionOutput,
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        let [q, k, v] = qkv;
        let sinks = floats_or_empty(attended.sinks.as_ref())?;
        let attention::Gradients { dq, dk, dv } =
            read([q, k, v, dy], |[q, k, v, dy]| Attention { q, k, v, heads, sinks: &sinks, packing }.backward(dy))?;
        Ok([tensor(dq, q.shape())?, tensor(dk, k.shape())?, tensor(dv, v.shape())?])
    }

    fn write_cache(&self, pools: [&Tensor; 2], new: [&Tensor; 2], slots: &CacheSlots) -> Result<()> {
        let places = slots.written.to_vec1::<u32>()?;
        let width = pools[0].dim(1)?;
        for (pool, new) in pools.into_iter().zip(new) {
            read([new], |[new]| write(pool, |pool| copy_to_slots(new, &places, width, pool)))??;
        }
        Ok(())
    }

    fn decoding_attention(
        &self,
        q: &Tensor,
        [keys, values]: [&Tensor; 2],
        heads: Heads,
        sinks: Option<&Tensor>,
        slots: &CacheSlots,
    ) -> Result<Tensor> {
        let sinks = floats_or_empty(sinks)?;
        let y =
            read([q, keys, values], |[q, keys, values]| decoding::attention(q, keys, values, heads, &sinks, slots))?;
        tensor(y, q.shape())
    }

    fn pick_tokens(&self, logits: &Tensor, rules: &[PickRule]) -> Result<Vec<Option<Picked>>> {
        let width = logits.dim(1)?;
        let mut picked = vec![None; rules.len()];
        read([logits], |[logits]| {
            let rows = picked.iter_mut().zip(rules).zip(logits.chunks_exact(width));
            // A pick is counted as about sixteen multiply-adds for each logit.
            let work = 16 * logits.len();
            for_each(rows, work, |((picked, rule), logits)| *picked = rule.apply(logits));
        })?;
        Ok(picked)
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor, bias: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
        let channels = x.dim(1)?;
        let bias = floats_or_empty(bias)?;
        let y = read([x, taps], |[x, taps]| convolution::forward(x, taps, &bias, channels, packing))?;
        tensor(y, (packing.tokens(), channels))
    }

    fn cached_convolution(
        &self,
        x: &Tensor,
        taps: Taps,
        slots: &CacheSlots,
        windows: &mut [Option<Tensor>],
    ) -> Result<Tensor> {
        // The rows with one new token come first, and are computed together. The others are taken one at a time.
        // `slots.decoding` counts the former, so this call starts at the first of the others.
        let mut outputs = cached_rows::convolve(self, x, taps, slots, windows, slots.decoding)?;
        if slots.decoding > 0 {
            let decoded = recurrent_step::convolve(x, taps, &mut windows[..slots.decoding])?;
            outputs.insert(0, decoded);
        }
        Tensor::cat(&outputs, 0)
    }

    fn convolve_backward(&self, dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
        let channels = dy.dim(1)?;
        let dx = read([dy, taps], |[dy, taps]| convolution::backward(dy, taps, channels, packing))?;
        tensor(dx, dy.shape())
    }

    fn scan(&self, scan: &Scan, packing: &Packing, state: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        let [q, k, v, g, beta] = &scan.inputs;
        let skip = floats_or_empty(scan.skip.as_ref())?;
        let initial_state = floats_or_empty(state)?;
        let output = read([q, k, v, g, beta], |[q, k, v, g, beta]| {
            let layer = scan::Layer { heads: scan.heads, q, k, v, g, beta, skip: &skip, packing };
            layer.forward(initial_state)
        })?;

        let y = tensor(output.y, v.shape())?;
        let Some(state) = state else { return Ok((y, None)) };
        let final_state = tensor(output.final_state, state.shape())?;
        Ok((y, Some(final_state)))
    }

    fn cached_scan(&self, scan: &Scan, slots: &CacheSlots, states: &mut [Option<Tensor>]) -> Result<Tensor> {
        // The rows with one new token come first, and are computed together. The others are taken one at a time.
        // `slots.decoding` counts the former, so this call starts at the first of the others.
        let mut outputs = cached_rows::scan(self, scan, slots, states, slots.decoding)?;
        if slots.decoding > 0 {
            let decoded = recurrent_step::scan(scan, &mut states[..slots.decoding])?;
            outputs.insert(0, decoded);
        }
        Tensor::cat(&outputs, 0)
    }

    fn scan_backward(&self, scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
        let [q, k, v, g, beta] = &scan.inputs;
        let skip = floats_or_empty(scan.skip.as_ref())?;
        let gradients = read([q, k, v, g, beta, dy], |[q, k, v, g, beta, dy]| {
            let layer = scan::Layer { heads: scan.heads, q, k, v, g, beta, skip: &skip, packing };
            layer.backward(dy)
        })?;

        Ok([
            tensor(gradients.dq, q.shape())?,
            tensor(gradients.dk, k.shape())?,
            tensor(gradients.dv, v.shape())?,
            tensor(gradients.dg, g.shape())?,
            tensor(gradients.d_beta, beta.shape())?,
        ])
    }

    fn grouped_matmul(&self, job: &GroupedMatmul, routing: &Routing, accumulator: Option<Tensor>) -> Result<Tensor> {
        experts::matmul(job, routing, accumulator, self.0)
    }

    fn grouped_gradient(&self, dy: &Tensor, x: &Tensor, routing: &Routing, layout: ExpertLayout) -> Result<Tensor> {
        experts::gradient(dy, x, routing, layout)
    }

    fn multiply(&self, a: &Tensor, b: Option<&Tensor>, factor: f32) -> Result<Tensor> {
        let width = a.dim(D::Minus1)?;
        if let Some(b) = b
            && b.shape() == a.shape()
        {
            return map_rows([a, b], width, |_, [a, b], y| rows::multiply_and_scale(a, b, factor, y));
        }

        // Here `b` has one factor for each row, or is absent.
        let by_row = floats_or_empty(b)?;
        map_rows([a], width, |row, [a], y| {
            let row_factor = by_row.get(row).unwrap_or(&1.0);
            rows::scale(a, factor * row_factor, y);
        })
    }

    fn row_dots(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        remap_rows([a, b], 1, |[a, b], y| y[0] = vectorised!(simd::dot(a, b)))
    }

    fn soft_cap(&self, x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
        let width = x.dim(D::Minus1)?;
        match dy {
            Some(dy) => map_rows([x, dy], width, |_, [x, dy], dx| rows::soft_cap_backward(x, cap, dy, dx)),
            None => map_rows([x], width, |_, [x], y| rows::soft_cap(x, cap, y)),
        }
    }

    fn glu(&self, glu: Glu, x: &Tensor) -> Result<Tensor> {
        remap_rows([x], x.dim(1)? / 2, |[x], y| rows::glu(glu, x, y))
    }

    fn glu_backward(&self, glu: Glu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        remap_rows([x, dy], x.dim(1)?, |[x, dy], dx| rows::glu_backward(glu, x, dy, dx))
    }

    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let width = x.dim(D::Minus1)?;
        match up {
            Some(up) => map_rows([x, up], width, |_, [x, up], y| rows::activate(f, x, Some(up), y)),
            None => map_rows([x], width, |_, [x], y| rows::activate(f, x, None, y)),
        }
    }

    fn activate_backward(&self, f: Activation, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        map_rows([x, dy], x.dim(D::Minus1)?, |_, [x, dy], dx| rows::activate_backward(f, x, dy, dx))
    }

    fn gated_backward(&self, f: Activation, gate: Tensor, up: Tensor, dy: &Tensor) -> Result<[Tensor; 2]> {
        let width = gate.dim(D::Minus1)?.max(1);
        let count = gate.elem_count() / width;
        let [d_gate, d_up] = read([&gate, &up, dy], |[gate, up, dy]| {
            fill_rows(count, [width; 2], |row, [d_gate, d_up]| {
                let gate = &gate[row * width..][..width];
                let up = &up[row * width..][..width];
                let dy = &dy[row * width..][..width];
                rows::gated_backward(f, gate, up, dy, d_gate, d_up);
            })
        })?;
        Ok([tensor(d_gate, gate.shape())?, tensor(d_up, gate.shape())?])
    }

    fn cross_entropy(&self, logits: Tensor, targets: &Tensor, weight: Option<f32>) -> Result<(Tensor, Option<Tensor>)> {
        let targets = targets.to_vec1::<u32>()?;
        let (count, width) = logits.dims2()?;
        if count != targets.len() || targets.iter().any(|&target| target as usize >= width) {
            bail!("the targets do not fit logits of [{count}, {width}]");
        }

        // With a `weight` the gradient is wanted too, and is written over the logits.
        let Some(weight) = weight else {
            let losses = read([&logits], |[logits]| loss::losses(logits, width, &targets))?;
            return Ok((tensor(losses, count)?, None));
        };
        let logits = logits.contiguous()?;
        let losses = write(&logits, |logits| loss::differentiate(logits, width, &targets, weight))?;
        Ok((tensor(losses, count)?, Some(logits)))
    }

    fn divergence(
        &self,
        logits: Tensor,
        teacher_logits: &Tensor,
        divergence: Divergence,
        weight: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (count, width) = logits.dims2()?;
        if teacher_logits.shape() != logits.shape() || width == 0 {
            bail!("the teacher's logits of {:?} do not fit those of [{count}, {width}]", teacher_logits.shape());
        }

        let Some(weight) = weight else {
            let losses = read([&logits, teacher_logits], |[logits, teacher]| {
                divergence::losses(logits, teacher, width, divergence)
            })?;
            return Ok((tensor(losses, count)?, None));
        };
        let logits = logits.contiguous()?;
        let losses = read([teacher_logits], |[teacher]| {
            write(&logits, |logits| divergence::differentiate(logits, teacher, width, divergence, weight))
        })??;
        Ok((tensor(losses, count)?, Some(logits)))
    }

    fn sum_of_squares(&self, x: &Tensor) -> Result<Tensor> {
        let sum = read([x], |[x]| rows::sum_of_squares(x))?;
        tensor(vec![sum as f32], 1)
    }

    fn adamw(&self, state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
        read([gradient], |[gradient]| optimizer::adamw(state, gradient, step))?
    }
}

/// Copies each row of `new` to its slot in `pool`.
fn copy_to_slots(new: &[f32], slots: &[u32], width: usize, pool: &mut [f32]) {
    for (row, &slot) in new.chunks_exact(width).zip(slots) {
        pool[slot as usize * width..][..width].copy_from_slice(row);
    }
}

//! The backend that is tuned for a CPU.
//!
//! Its kernels compute in f32, use the vector instructions that are found at run time, and run on all cores. This file
//! implements [`Backend`] by borrowing each tensor's values as a slice and handing them to a kernel.

mod access;
mod attention;
mod blocks;
mod convolution;
mod decoding;
mod experts;
mod heap;
mod instructions;
mod linear;
mod matmul;
mod parallel;
mod recurrent_step;
mod rows;
mod scan;
mod simd;
mod stored;
mod thread_pool;

use candle_core::{D, DType, Result, Tensor, bail};

use self::{
    access::{floats_or_none, read, tensor, write},
    attention::Attention,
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
    Activation, AdamStep, Angles, Backend, CacheSlots, Glu, Heads, Mask, Matrix, Moments, NormWeights, Packing,
    PickRule, Picked, Routing, Scan, Selection,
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
        map_rows([a, b], a.dims().last().copied().unwrap_or(1), |_, [a, b], y| {
            vectorised!(y.iter_mut().zip(a).zip(b).for_each(|((y, a), b)| *y = a + b));
        })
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
        map_rows([x], x.dim(1)?, |row, [x], y| {
            let factors = mask.factors(row);
            vectorised!(y.iter_mut().zip(x).zip(factors).for_each(|((y, x), factor)| *y = x * factor));
        })
    }

    fn norm(&self, x: &Tensor, norm: &NormWeights) -> Result<Tensor> {
        let gain = norm.gain()?;
        read([&gain, norm.bias.as_ref().unwrap_or(&gain)], |[gain, bias]| {
            map_rows([x], gain.len(), |_, [x], y| {
                rows::norm(x, gain, norm.spec, y);
                if norm.bias.is_some() {
                    rows::add_to(y, bias);
                }
            })
        })?
    }

    fn norm_backward(&self, x: &Tensor, norm: &NormWeights, dy: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
        read([&norm.gain()?], |[gain]| {
            map_rows([x, dy, earlier.unwrap_or(dy)], gain.len(), |_, [x, dy, sum], dx| {
                rows::norm_backward(x, gain, norm.spec, dy, dx);
                if earlier.is_some() {
                    rows::add_to(dx, sum);
                }
            })
        })?
    }

    fn select_rows_backward(&self, dy: &Tensor, selection: &Selection) -> Result<Tensor> {
        let ([starts, places], width) = (&*selection.reverse_map()?, dy.dim(1)?);
        let [values] = read([dy], |[dy]| {
            fill_rows(starts.len() - 1, [width], |row, [sum]| {
                for &place in &places[starts[row] as usize..starts[row + 1] as usize] {
                    rows::add_to(sum, &dy[place as usize * width..]);
                }
            })
        })?;
        tensor(values, (starts.len() - 1, width))
    }

    fn rope(&self, parts: &[Tensor], angles: &Angles, direction: Direction) -> Result<Vec<Tensor>> {
        let half = angles.cos.dim(1)?;
        read([&angles.cos, &angles.sin], |[cos, sin]| {
            let apply_rope = |x: &Tensor| {
                map_rows([x], x.dim(1)?, |row, [x], y| {
                    rows::rope(
                        x,
                        angles.head_size,
                        &cos[row * half..][..half],
                        &sin[row * half..],
                        direction.sign(),
                        y,
                    );
                })
            };
            parts.iter().map(apply_rope).collect()
        })?
    }

    fn attention(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Packing,
    ) -> Result<AttentionOutput> {
        let scores = floats_or_none(sinks)?;
        let y = tensor(read(qkv, |qkv| Attention { qkv, heads, sinks: &scores, packing }.forward())?, qkv[0].shape())?;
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
        let ([q, k, v], sinks) = (qkv, &floats_or_none(attended.sinks.as_ref())?);
        let [dq, dk, dv] =
            read([q, k, v, dy], |[q, k, v, dy]| Attention { qkv: [q, k, v], heads, sinks, packing }.backward(dy))?;
        Ok([tensor(dq, q.shape())?, tensor(dk, k.shape())?, tensor(dv, v.shape())?])
    }

    fn write_cache(&self, pools: [&Tensor; 2], new: [&Tensor; 2], slots: &CacheSlots) -> Result<()> {
        let (places, width) = (slots.written.to_vec1::<u32>()?, pools[0].dim(1)?);
        let copy = |new: &[f32], pool: &mut [f32]| {
            for (row, &slot) in new.chunks_exact(width).zip(&places) {
                pool[slot as usize * width..][..width].copy_from_slice(row);
            }
        };
        pools.iter().zip(new).try_for_each(|(pool, new)| read([new], |[new]| write(pool, |pool| copy(new, pool)))?)
    }

    fn decoding_attention(
        &self,
        q: &Tensor,
        [keys, values]: [&Tensor; 2],
        heads: Heads,
        sinks: Option<&Tensor>,
        slots: &CacheSlots,
    ) -> Result<Tensor> {
        let sinks = floats_or_none(sinks)?;
        tensor(read([q, keys, values], |qkv| decoding::attention(qkv, heads, &sinks, slots))?, q.shape())
    }

    fn pick_tokens(&self, logits: &Tensor, rules: &[PickRule]) -> Result<Vec<Option<Picked>>> {
        let (mut picked, width) = (vec![None; rules.len()], logits.dim(1)?);
        read([logits], |[logits]| {
            let rows = picked.iter_mut().zip(rules).zip(logits.chunks_exact(width));
            for_each(rows, 16 * logits.len(), |((picked, rule), logits)| *picked = rule.apply(logits));
        })?;
        Ok(picked)
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor, bias: Option<&Tensor>, packing: &Packing) -> Result<Tensor> {
        let (channels, bias) = (x.dim(1)?, floats_or_none(bias)?);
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
        let mut outputs = cached_rows::convolve(self, x, taps, slots, windows, slots.decoding)?;
        if slots.decoding > 0 {
            outputs.insert(0, recurrent_step::convolve(x, taps, &mut windows[..slots.decoding])?);
        }
        Tensor::cat(&outputs, 0)
    }

    fn convolve_backward(&self, dy: &Tensor, taps: &Tensor, packing: &Packing) -> Result<Tensor> {
        let channels = dy.dim(1)?;
        tensor(read([dy, taps], |[dy, taps]| convolution::backward(dy, taps, channels, packing))?, dy.shape())
    }

    fn scan(&self, scan: &Scan, packing: &Packing, state: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        let (heads, skip, first) = (scan.heads, &floats_or_none(scan.skip.as_ref())?, floats_or_none(state)?);
        let (y, last) =
            read(scan.inputs.each_ref(), |inputs| scan::Layer { heads, inputs, skip, packing }.forward(first))?;
        Ok((tensor(y, scan.inputs[2].shape())?, state.map(|state| tensor(last, state.shape())).transpose()?))
    }

    fn cached_scan(&self, scan: &Scan, slots: &CacheSlots, states: &mut [Option<Tensor>]) -> Result<Tensor> {
        let mut outputs = cached_rows::scan(self, scan, slots, states, slots.decoding)?;
        if slots.decoding > 0 {
            outputs.insert(0, recurrent_step::scan(scan, &mut states[..slots.decoding])?);
        }
        Tensor::cat(&outputs, 0)
    }

    fn scan_backward(&self, scan: &Scan, packing: &Packing, dy: &Tensor) -> Result<[Tensor; 5]> {
        let (heads, skip, [q, k, v, g, beta]) = (scan.heads, &floats_or_none(scan.skip.as_ref())?, &scan.inputs);
        let [dq, dk, dv, dg, d_beta] = read([q, k, v, g, beta, dy], |[inputs @ .., dy]| {
            scan::Layer { heads, inputs, skip, packing }.backward(dy)
        })?;
        let like = |values, input: &Tensor| tensor(values, input.shape());
        Ok([like(dq, q)?, like(dk, k)?, like(dv, v)?, like(dg, g)?, like(d_beta, beta)?])
    }

    fn grouped_matmul(&self, job: &GroupedMatmul, routing: &Routing, accumulator: Option<Tensor>) -> Result<Tensor> {
        experts::matmul(job, routing, accumulator, self.0)
    }

    fn grouped_gradient(&self, dy: &Tensor, x: &Tensor, routing: &Routing, layout: ExpertLayout) -> Result<Tensor> {
        experts::gradient(dy, x, routing, layout)
    }

    fn multiply(&self, a: &Tensor, b: Option<&Tensor>, factor: f32) -> Result<Tensor> {
        let width = a.dim(D::Minus1)?;
        if let Some(b) = b.filter(|b| b.shape() == a.shape()) {
            return map_rows([a, b], width, |_, [a, b], y| {
                vectorised!(y.iter_mut().zip(a).zip(b).for_each(|((y, a), b)| *y = a * b * factor));
            });
        }
        let by_row = floats_or_none(b)?;
        map_rows([a], width, |row, [a], y| {
            let factor = factor * by_row.get(row).unwrap_or(&1.0);
            vectorised!(y.iter_mut().zip(a).for_each(|(y, a)| *y = a * factor));
        })
    }

    fn row_dots(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        remap_rows([a, b], 1, |[a, b], y| y[0] = vectorised!(simd::dot(a, b)))
    }

    fn soft_cap(&self, x: &Tensor, cap: f32, dy: Option<&Tensor>) -> Result<Tensor> {
        map_rows([x, dy.unwrap_or(x)], x.dim(D::Minus1)?, |_, [x, gradient], y| {
            rows::soft_cap(x, cap, dy.map(|_| gradient), y)
        })
    }

    fn glu(&self, glu: Glu, x: &Tensor) -> Result<Tensor> {
        remap_rows([x], x.dim(1)? / 2, |[x], y| rows::glu(glu, x, y))
    }

    fn glu_backward(&self, glu: Glu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        remap_rows([x, dy], x.dim(1)?, |[x, dy], dx| rows::glu_backward(glu, x, dy, dx))
    }

    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let width = x.dim(D::Minus1)?;
        let gated = up.is_some();
        map_rows([x, up.unwrap_or(x)], width, |_, [x, up], y| rows::activate(f, x, gated.then_some(up), y))
    }

    fn activate_backward(&self, f: Activation, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        map_rows([x, dy], x.dim(D::Minus1)?, |_, [x, dy], dx| rows::activate_backward(f, x, None, dy, dx, &mut []))
    }

    fn gated_backward(&self, f: Activation, gate: Tensor, up: Tensor, dy: &Tensor) -> Result<[Tensor; 2]> {
        let width = gate.dim(D::Minus1)?.max(1);
        let [d_gate, d_up] = read([&gate, &up, dy], |all| {
            fill_rows(gate.elem_count() / width, [width; 2], |row, [d_gate, d_up]| {
                let [gate, up, dy] = all.map(|values| &values[row * width..][..width]);
                rows::activate_backward(f, gate, Some(up), dy, d_gate, d_up);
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
        // Replaces a row of logits by `factor` times its gradient, and gives its loss.
        let differentiate = |row: &mut [f32], target: usize, factor: f32| {
            let logit = row[target];
            let log_sum = vectorised!(simd::softmax(row, factor));
            row[target] -= factor;
            log_sum - logit
        };
        let mut losses = vec![0.0; count];
        let Some(weight) = weight else {
            read([&logits], |[values]| {
                let rows = values.chunks_exact(width.max(1)).zip(&targets).zip(&mut losses);
                for_each(rows, count * width, |((row, &target), loss)| {
                    *loss = differentiate(&mut row.to_vec(), target as usize, 1.0)
                });
            })?;
            return Ok((tensor(losses, count)?, None));
        };
        let logits = logits.contiguous()?;
        write(&logits, |values| {
            let rows = values.chunks_exact_mut(width.max(1)).zip(&targets).zip(&mut losses);
            for_each(rows, count * width, |((row, &target), loss)| *loss = differentiate(row, target as usize, weight));
        })?;
        Ok((tensor(losses, count)?, Some(logits)))
    }

    fn sum_of_squares(&self, x: &Tensor) -> Result<Tensor> {
        tensor(vec![read([x], |[x]| rows::sum_of_squares(x))? as f32], 1)
    }

    fn adamw(&self, state: &Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
        const CHUNK: usize = 1 << 14;
        let update = |values: &mut [f32], first: &mut [f32], second: &mut [f32], gradient: &[f32]| {
            for (part, decay_factor) in
                [(0..step.decayed, step.decay_factor as f32), (step.decayed..gradient.len(), 1.0)]
            {
                let [w, m, v] = [&mut *values, first, second].map(|all| all[part.clone()].chunks_mut(CHUNK));
                let chunks = w.zip(m).zip(v).zip(gradient[part.clone()].chunks(CHUNK));
                for_each(chunks, part.len(), |(((w, m), v), g)| rows::adamw([w, m, v], g, step, decay_factor));
            }
        };
        read([gradient], |[g]| {
            write(&state.values, |w| write(&state.first, |m| write(&state.second, |v| update(w, m, v, g))))
        })???
    }
}

/// Builds a tensor with the inputs' common shape. `fill(row, input_rows, output_row)` writes each row of `width`
/// values.
fn map_rows<const N: usize>(
    inputs: [&Tensor; N],
    width: usize,
    fill: impl Fn(usize, [&[f32]; N], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let shape = inputs[0].shape();
    let width = width.max(1);
    if let Some(other) = inputs.iter().find(|input| input.shape() != shape) {
        bail!("the shapes {shape:?} and {:?} differ", other.shape());
    }
    if !shape.elem_count().is_multiple_of(width) {
        bail!("the shape {shape:?} is not made of runs of {width}");
    }
    let [values] = read(inputs, |inputs| {
        fill_rows(shape.elem_count() / width, [width], |row, [y]| {
            fill(row, inputs.map(|input| &input[row * width..][..width]), y);
        })
    })?;
    tensor(values, shape)
}

/// Builds `[rows, width]` from matrices that have those rows and any widths. `fill` writes each row.
fn remap_rows<const N: usize>(
    inputs: [&Tensor; N],
    width: usize,
    fill: impl Fn([&[f32]; N], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let rows = inputs[0].dim(0)?;
    let [values] = read(inputs, |inputs| {
        fill_rows(rows, [width], |row, [y]| {
            fill(inputs.map(|all| &all[row * (all.len() / rows)..][..all.len() / rows]), y)
        })
    })?;
    tensor(values, (rows, width))
}

//! The backend that is tuned for a CPU.
//!
//! Its kernels compute in f32, use the vector instructions that are found at run time, and run on all cores. This file
//! implements [`Backend`] by borrowing each tensor's values as a slice and handing them to a kernel.

mod access;
mod attention;
mod heap;
mod matmul;
mod parallel;
mod rows;
mod simd;
mod stored;
mod thread_pool;

use access::{ReadGuard, read, tensor, write};
use attention::Attention;
use candle_core::{D, DType, Result, Tensor, bail};
pub use heap::{keep_heap, trim_heap};
use matmul::{Left, Matmul, Right};
use parallel::{fill_rows, for_each};
pub use simd::vector_instructions;
use simd::vectorised;
use stored::StoredWeights;
pub use thread_pool::threads;

use crate::{
    Activation, AdamStep, Angles, Backend, Heads, Mask, Matrix, Moments, NormWeights, Packing, attention::Attended,
    rope::Direction,
};

/// The CPU backend. It has no state.
pub struct Cpu;

impl Backend for Cpu {
    fn matmul(&self, a: &Tensor, b: &Matrix, scale: f32, accumulator: Option<Tensor>) -> Result<Tensor> {
        let (m, k) = a.dims2()?;
        let multiply_by = |right: Right, (depth, n): (usize, usize)| {
            if depth != k || accumulator.as_ref().is_some_and(|accumulator| accumulator.dims() != [m, n]) {
                bail!("cannot multiply [{m}, {k}] by [{depth}, {n}]");
            }
            let lock = ReadGuard::new(a);
            let left = Left { values: lock.floats()?, row_stride: a.stride()[0], column_stride: a.stride()[1] };
            let matmul = Matmul { left, right, size: [m, k, n], scale };
            match &accumulator {
                Some(accumulator) => write(accumulator, |result| matmul.add_to(result)).map(|()| accumulator.clone()),
                None => tensor(matmul.compute(), (m, n)),
            }
        };
        match b {
            // A tall, transposed `a` would cost a cache line for every six values read. Computing (bᵀ·aᵀ)ᵀ makes it
            // the right operand, which is packed into panels.
            Matrix::Dense(b)
                if a.stride()[1] != 1 && b.dim(1)? < m && b.dtype() == DType::F32 && accumulator.is_none() =>
            {
                let transposed = self.matmul(&b.detach().t()?, &Matrix::Dense(a.t()?), scale, None)?;
                let [values] = read([&transposed], |[transposed]| {
                    fill_rows(m, [transposed.len() / m], |row, [out]| {
                        out.iter_mut().zip(transposed[row..].iter().step_by(m)).for_each(|(out, value)| *out = *value);
                    })
                })?;
                tensor(values, (m, b.dim(1)?))
            }
            Matrix::Dense(b) => {
                let b = if b.stride().contains(&1) { b.clone() } else { b.force_contiguous()? };
                let (size, lock) = (b.dims2()?, ReadGuard::new(&b));
                let transposed = b.stride()[1] != 1;
                multiply_by(
                    Right { values: lock.stored()?, stride: b.stride()[usize::from(transposed)], transposed },
                    size,
                )
            }
            &Matrix::Blocks { ref blocks, format, transposed } => {
                let (rows, stride) = blocks.shape().dims2()?;
                let bytes = blocks.data()?;
                let size = if transposed { (stride, rows) } else { (rows, stride) };
                multiply_by(Right { values: StoredWeights::Blocks(format, &bytes), stride, transposed }, size)
            }
        }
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
        let table = mask.table.factors();
        map_rows([x], x.dim(1)?, |row, [x], y| {
            let factors = &table[mask.offset(row)..];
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

    fn rope(&self, [q, k]: [&Tensor; 2], angles: &Angles, direction: Direction) -> Result<[Tensor; 2]> {
        let half = angles.cos.dim(1)?;
        read([&angles.cos, &angles.sin], |[cos, sin]| {
            let apply_rope = |x: &Tensor| {
                map_rows([x], x.dim(1)?, |row, [x], y| {
                    rows::rope(x, &cos[row * half..][..half], &sin[row * half..], direction.sign(), y);
                })
            };
            Ok([apply_rope(q)?, apply_rope(k)?])
        })?
    }

    fn attention(&self, qkv: [&Tensor; 3], heads: Heads, packing: &Packing) -> Result<Attended> {
        let y = tensor(read(qkv, |qkv| Attention { qkv, heads, packing }.forward())?, qkv[0].shape())?;
        Ok(Attended { y, log_sums: None })
    }

    fn attention_backward(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
        _: &Attended,
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        let [q, k, v] = qkv;
        let [dq, dk, dv] =
            read([q, k, v, dy], |[q, k, v, dy]| Attention { qkv: [q, k, v], heads, packing }.backward(dy))?;
        Ok([tensor(dq, q.shape())?, tensor(dk, k.shape())?, tensor(dv, v.shape())?])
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
        let factor = weight.unwrap_or(1.0);
        let [losses, gradient] = read([&logits], |[logits]| {
            fill_rows(count, [1, width], |row, [loss, p]| {
                let logits = &logits[row * width..][..width];
                let target = targets[row] as usize;
                p.copy_from_slice(logits);
                loss[0] = vectorised!(simd::softmax(p, factor)) - logits[target];
                p[target] -= factor;
            })
        })?;
        Ok((tensor(losses, count)?, weight.map(|_| tensor(gradient, (count, width))).transpose()?))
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

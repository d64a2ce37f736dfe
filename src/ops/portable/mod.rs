//! The kernels in candle calls, for any device and precision. This is what a GPU runs.
//!
//! Nothing here reads a value back to the host or loops over rows. CUDA's matmul takes a matrix or its transpose
//! but no other strides, and its fused kernels take contiguous tensors only. Norms, softmax and the loss are in f32.

mod attention;

pub(super) use attention::Grid;
pub use attention::queries_at_once;
use candle_core::{D, DType, Result, Tensor};
use candle_nn::ops::{sigmoid, softmax_last_dim};

use super::{Activation, AdamStep, Angles, Heads, Kernels, Mask, Matrix, Moments, NormSpec, Packing};

pub struct Portable;

impl Kernels for Portable {
    fn product(&self, a: &Tensor, b: &Matrix, scale: f32, onto: Option<Tensor>) -> Result<Tensor> {
        let mut y = matmul(a, &b.widen(a.dtype())?)?;
        if scale != 1.0 {
            y = y.affine(scale.into(), 0.0)?;
        }
        onto.map_or(Ok(y.clone()), |onto| onto + &y)
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        a + b
    }

    fn repeat(&self, row: &Tensor, count: usize) -> Result<Tensor> {
        row.broadcast_left(count)?.force_contiguous()
    }

    fn dropout(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        x * mask.factors_like(x)?
    }

    fn norm(&self, x: &Tensor, weight: &Tensor, spec: NormSpec) -> Result<Tensor> {
        let runs = x.reshape(((), weight.elem_count()))?;
        let y = if spec.centred {
            unit(&runs, spec)?.0.broadcast_mul(&weight.to_dtype(DType::F32)?)?.to_dtype(x.dtype())?
        } else {
            candle_nn::ops::rms_norm(&runs.contiguous()?, &weight.to_dtype(x.dtype())?, spec.epsilon)?
        };
        y.reshape(x.shape())
    }

    /// With n the normalised x, r the factor that made it, and g = dy·weight: dx = r·(g − n·mean(g·n) − [mean g]).
    fn norm_backward(&self, x: &Tensor, weight: &Tensor, spec: NormSpec, dy: &Tensor) -> Result<Tensor> {
        let (unit, factor) = unit(&x.reshape(((), weight.elem_count()))?, spec)?;
        let g = dy.reshape(unit.shape())?.to_dtype(DType::F32)?.broadcast_mul(&weight.to_dtype(DType::F32)?)?;
        let mut dx = (&g - unit.broadcast_mul(&(&g * &unit)?.mean_keepdim(1)?)?)?;
        if spec.centred {
            dx = dx.broadcast_sub(&g.mean_keepdim(1)?)?;
        }
        dx.broadcast_mul(&factor)?.to_dtype(x.dtype())?.reshape(x.shape())
    }

    fn rotate(&self, x: &Tensor, angles: &Angles) -> Result<Tensor> {
        let (tokens, half) = angles.cos.dims2()?;
        let heads = x.contiguous()?.reshape((1, tokens, (), 2 * half))?;
        candle_nn::rotary_emb::rope_thd(&heads, &angles.cos, &angles.sin)?.reshape(x.shape())
    }

    fn attend(&self, qkv: [&Tensor; 3], heads: Heads, packing: &Packing) -> Result<Tensor> {
        attention::forward(qkv, heads, packing)
    }

    fn attend_backward(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        attention::backward(qkv, heads, packing, y, dy)
    }

    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let y = match f {
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
            Activation::Gelu => x.gelu_erf(),
            Activation::GeluTanh => x.gelu(),
            Activation::Tanh => x.tanh(),
            Activation::Sigmoid => sigmoid(x),
        }?;
        up.map_or(Ok(y.clone()), |up| y * up)
    }

    fn activate_backward(
        &self,
        f: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        dy: &Tensor,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let y = self.activate(f, x, None)?;
        let slope = match f {
            Activation::Relu => x.gt(0.0)?.to_dtype(x.dtype())?,
            Activation::Silu => (&y + (sigmoid(x)? * y.affine(-1.0, 1.0)?)?)?,
            Activation::Gelu => {
                let below = x.affine(0.5f64.sqrt(), 0.0)?.erf()?.affine(0.5, 0.5)?;
                let density = x.sqr()?.affine(-0.5, 0.0)?.exp()?.affine(Activation::NORMAL_PEAK.into(), 0.0)?;
                (below + (x * density)?)?
            }
            Activation::GeluTanh => {
                // In f32, because x³ overflows f16 from x = 41.
                let wide = x.to_dtype(DType::F32)?;
                let (c, d) = Activation::GELU_TANH;
                let square = wide.sqr()?;
                let s = sigmoid(&(&wide * square.affine(d.into(), c.into())?)?)?;
                let inner = (wide * square.affine((3.0 * d).into(), c.into())?)?;
                (&s * (inner * s.affine(-1.0, 1.0)?)?.affine(1.0, 1.0)?)?.to_dtype(x.dtype())?
            }
            Activation::Tanh => y.sqr()?.affine(-1.0, 1.0)?,
            Activation::Sigmoid => (&y * y.affine(-1.0, 1.0)?)?,
        };
        let dx = (dy * slope)?;
        up.map_or(Ok((dx.clone(), None)), |up| Ok(((dx * up)?, Some((dy * y)?))))
    }

    fn cross_entropy(&self, logits: &Tensor, targets: &[u32], weight: Option<f32>) -> Result<(Tensor, Option<Tensor>)> {
        let logits = logits.contiguous()?;
        let targets = Tensor::new(targets, logits.device())?.unsqueeze(1)?;
        let mut p = softmax_last_dim(&logits.to_dtype(DType::F32)?)?;
        // log Σeˡ = max l − log max p, which cannot underflow as log p(target) can.
        let log_sum = (logits.max_keepdim(1)?.to_dtype(DType::F32)? - p.max_keepdim(1)?.log()?)?;
        let losses = (log_sum - logits.gather(&targets, 1)?.to_dtype(DType::F32)?)?.squeeze(1)?;
        let Some(weight) = weight else { return Ok((losses, None)) };
        p.scatter_add_set(&targets, &Tensor::full(-1f32, targets.shape(), p.device())?.contiguous()?, 1)?;
        p = p.affine(weight.into(), 0.0)?;
        Ok((losses, Some(p.to_dtype(logits.dtype())?)))
    }

    fn sum_of_squares(&self, x: &Tensor) -> Result<Tensor> {
        // In two stages: CUDA gives each sum one block of threads.
        const RUN: usize = 4096;
        let x = x.flatten_all()?;
        let padded = x.sqr()?.pad_with_zeros(0, 0, x.elem_count().next_multiple_of(RUN) - x.elem_count())?;
        padded.reshape(((), RUN))?.sum(D::Minus1)?.sum_keepdim(0)
    }

    fn adamw(&self, state: &mut Moments, gradient: &Tensor, step: &AdamStep) -> Result<()> {
        let (beta1, beta2) = step.betas;
        let g = gradient.affine(step.gradient_scale, 0.0)?;
        let first = (state.first.affine(beta1, 0.0)? + g.affine(1.0 - beta1, 0.0)?)?;
        let second = (state.second.affine(beta2, 0.0)? + g.sqr()?.affine(1.0 - beta2, 0.0)?)?;
        let change =
            (first.affine(step.rate, 0.0)? / second.sqrt()?.affine(step.bias.sqrt().recip(), step.epsilon)?)?;
        let kept = state.values.force_contiguous()?;
        if step.decayed > 0 {
            kept.slice_set(&state.values.narrow(0, 0, step.decayed)?.affine(step.keep, 0.0)?, 0, 0)?;
        }
        *state = Moments { values: (kept - change)?, first, second };
        Ok(())
    }
}

/// candle's matmul, held on every device to the strides that cuBLAS takes, so that a test on a CPU finds a mismatch.
fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    for operand in [a, b] {
        // The batch's strides need no check, since a CPU holds them to the same rule.
        let is_dense = |rows, columns, (down, across)| (across == 1 || columns == 1) && (down == columns || rows == 1);
        let last = operand.rank().saturating_sub(2);
        if let (&[rows, columns], &[down, across]) = (&operand.dims()[last..], &operand.stride()[last..])
            && !is_dense(rows, columns, (down, across))
            && !is_dense(columns, rows, (across, down))
        {
            candle_core::bail!("a product's operand has the strides {:?}, which CUDA refuses", operand.stride());
        }
    }
    a.matmul(b)
}

/// The normalised rows in f32, and each row's factor 1/√(mean(x²) + ε).
fn unit(x: &Tensor, spec: NormSpec) -> Result<(Tensor, Tensor)> {
    let mut x = x.to_dtype(DType::F32)?;
    if spec.centred {
        x = x.broadcast_sub(&x.mean_keepdim(1)?)?;
    }
    let factor = x.sqr()?.mean_keepdim(1)?.affine(1.0, spec.epsilon.into())?.sqrt()?.recip()?;
    Ok((x.broadcast_mul(&factor)?, factor))
}

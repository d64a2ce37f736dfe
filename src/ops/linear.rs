//! A linear layer with its low-rank adapters, as one operation.

use candle_core::{DType, Tensor};

use super::{Gradients, Mask, Matrix, Tape, tape::Slot};
use crate::error::{Result, refuse};

/// One term `scale · dropout(x)·Aᵀ·Bᵀ`, with `a: [rank, in]` and `b: [out, rank]`.
pub struct LowRank {
    pub a: Tensor,
    pub b: Tensor,
    pub scale: f32,
    pub mask: Option<Mask>,
}

/// What a term's backward pass needs.
struct Saved {
    term: LowRank,
    /// u = scale · dropout(x)·Aᵀ: `[tokens, rank]`.
    u: Tensor,
    to_a: Slot,
    to_b: Slot,
}

impl Tape {
    /// y = x·Wᵀ + bias + Σ terms, for `x: [tokens, in]` and `weight: [out, in]`. Any part may be absent, but not all.
    pub fn linear(
        &mut self,
        x: &Tensor,
        weight: Option<&Matrix>,
        bias: Option<&Tensor>,
        terms: Vec<LowRank>,
    ) -> Result<Tensor> {
        let kernels = self.kernels;
        let (x, to_x) = self.input(x);
        let to_weight = weight.and_then(Matrix::trained).map(|weight| self.input(weight).1);
        let (bias, to_bias) = bias.map(|bias| self.input(bias)).unzip();

        let mut y = bias.map(|bias| kernels.repeat(&bias.to_dtype(x.dtype())?, x.dim(0)?)).transpose()?;
        if let Some(weight) = weight {
            y = Some(kernels.product(&x, &weight.t()?, 1.0, y)?);
        }
        let mut saved = Vec::with_capacity(terms.len());
        for mut term in terms {
            let (a, to_a) = self.input(&term.a);
            let (b, to_b) = self.input(&term.b);
            let a = a.to_dtype(x.dtype())?;
            let b = b.to_dtype(x.dtype())?;
            let dropped = term.mask.as_ref().map_or(Ok(x.clone()), |mask| kernels.dropout(&x, mask))?;
            if let Some(mask) = &mut term.mask {
                mask.shrink();
            }
            let u = kernels.product(&dropped, &Matrix::Dense(a.t()?), term.scale, None)?;
            y = Some(kernels.product(&u, &Matrix::Dense(b.t()?), 1.0, y)?);
            saved.push(Saved { term: LowRank { a, b, ..term }, u, to_a, to_b });
        }
        let Some(y) = y else { refuse!("a linear layer needs a weight, a bias or an adapter") };

        let reads_x = to_weight.is_some_and(Slot::wanted) || saved.iter().any(|term| term.to_a.wanted());
        let others = [Some(to_x), to_bias].into_iter().flatten().chain(saved.iter().map(|term| term.to_b));
        let wanted = reads_x || others.into_iter().any(Slot::wanted);
        let x = reads_x.then_some(x);
        let weight = weight.cloned();
        self.output(y, wanted, move |dy, gradients| {
            let mut dx = None;
            for term in saved {
                dx = term.backward(x.as_ref(), &dy, to_x.wanted(), dx, gradients)?;
            }
            if let (Some(x), Some(slot)) = (&x, to_weight) {
                gradients.add(slot, || kernels.product(&dy.t()?, &x.into(), 1.0, None)?.to_dtype(DType::F32))?;
            }
            if let Some(slot) = to_bias.filter(|slot| slot.wanted()) {
                let sums = gradients.column_sums(&dy)?;
                gradients.add(slot, || Ok(sums))?;
            }
            match (weight, dx) {
                (Some(weight), dx) => gradients.add(to_x, || kernels.product(&dy, &weight, 1.0, dx)),
                (None, Some(dx)) => gradients.add(to_x, || Ok(dx)),
                (None, None) => Ok(()),
            }
        })
    }

    /// y = x ⊙ factors, for `x: [tokens, width]` and `factors: [width]` in f32.
    pub fn scale_columns(&mut self, x: &Tensor, factors: &Tensor) -> Result<Tensor> {
        let (x, to_x) = self.input(x);
        let (factors, to_factors) = self.input(factors);
        let factors = factors.to_dtype(x.dtype())?;
        self.output(x.broadcast_mul(&factors)?, to_x.wanted() || to_factors.wanted(), move |dy, gradients| {
            if to_factors.wanted() {
                let sums = gradients.column_sums(&(&x * &dy)?)?;
                gradients.add(to_factors, || Ok(sums))?;
            }
            gradients.add(to_x, || dy.broadcast_mul(&factors))
        })
    }
}

impl Saved {
    /// dB = dyᵀ·u; du = scale · dy·B; dA = duᵀ·dropout(x). Gives `dx + dropout(du·A)` if `wants_dx`.
    fn backward(
        self,
        x: Option<&Tensor>,
        dy: &Tensor,
        wants_dx: bool,
        dx: Option<Tensor>,
        gradients: &mut Gradients,
    ) -> Result<Option<Tensor>> {
        let kernels = gradients.kernels;
        let LowRank { a, b, scale, mask } = self.term;
        gradients
            .add(self.to_b, || kernels.product(&dy.t()?, &Matrix::Dense(self.u), 1.0, None)?.to_dtype(DType::F32))?;
        let du = kernels.product(dy, &Matrix::Dense(b), scale, None)?;
        if let Some(x) = x {
            gradients.add(self.to_a, || {
                let dropped = mask.as_ref().map_or(Ok(x.clone()), |mask| kernels.dropout(x, mask))?;
                kernels.product(&du.t()?, &Matrix::Dense(dropped), 1.0, None)?.to_dtype(DType::F32)
            })?;
        }
        if !wants_dx {
            return Ok(None);
        }
        let a = Matrix::Dense(a);
        let Some(mask) = mask else { return Ok(Some(kernels.product(&du, &a, 1.0, dx)?)) };
        let own = kernels.dropout(&kernels.product(&du, &a, 1.0, None)?, &mask)?;
        Ok(Some(dx.map_or(Ok(own.clone()), |dx| kernels.add(&dx, &own))?))
    }
}

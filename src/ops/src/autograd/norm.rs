//! RMS and layer normalisation on the tape, alone or together with the residual add before it.

use candle_core::{DType, Tensor};

use super::tape::{EarlyNorm, Tape, TapeError};
use crate::{NormSpec, NormWeights};

impl<E: TapeError> Tape<E> {
    /// y = x + residual, when `next` is the norm that is expected to take y.
    ///
    /// The backend computes that norm in the same pass, and [`Self::norm`] finds it ready. So the add and the norm stay
    /// two nodes of the graph, and a wrong expectation costs only time.
    pub fn add_before_norm(&mut self, x: &Tensor, residual: &Tensor, next: &NormWeights) -> Result<Tensor, E> {
        let [sum, y] = self.backend.add_and_norm(&x.detach(), &residual.detach(), &next.detach())?;
        let sum = self.declare_sum(sum, x, residual)?;
        self.early_norm = Some(EarlyNorm { of: [sum.id(), next.weight.id()], y });
        Ok(sum)
    }

    /// Normalises each run of the weight's length in `x`: a whole row, or one head of it.
    pub fn norm(&mut self, x: &Tensor, norm: &NormWeights) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let early = self.early_norm.take().filter(|early| early.of == [x.id(), norm.weight.id()]);
        let (x, to_x) = self.input(x);
        let to_weight = self.input(&norm.weight).1;
        let to_bias = norm.bias.as_ref().map(|bias| self.input(bias).1).filter(|slot| slot.wanted());
        let norm = norm.detach();
        let y = early.map_or_else(|| backend.norm(&x, &norm), |early| Ok(early.y))?;
        self.output(y, to_x.wanted() || to_weight.wanted() || to_bias.is_some(), move |dy, gradients| {
            let runs = ((), norm.weight.elem_count());
            gradients.add_column_sums(to_weight, || {
                let spec = NormSpec { adds_one: false, ..norm.spec };
                let normalized =
                    backend.norm(&x, &NormWeights { weight: norm.weight.ones_like()?, bias: None, spec })?;
                normalized.to_dtype(DType::F32)?.mul(&dy.to_dtype(DType::F32)?)?.reshape(runs)
            })?;
            if let Some(slot) = to_bias {
                gradients.add_column_sums(slot, || dy.reshape(runs))?;
            }
            Ok(gradients.update(to_x, |earlier| backend.norm_backward(&x, &norm, &dy, earlier))?)
        })
    }
}

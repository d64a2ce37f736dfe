//! RMS and layer normalisation on the tape, alone or together with the residual add before it.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.

use candle_core::{DType, Tensor};

use super::tape::{EarlyNorm, Tape, TapeError};
use crate::{Backend, NormSpec, NormWeights};

impl<E: TapeError> Tape<E> {
    /// y = x + residual, when `next` is the norm that is expected to take y.
    ///
    /// The backend computes that norm in the same pass, and [`Self::norm`] finds it ready. So the add and the norm stay
    /// two nodes of the graph, and a wrong expectation costs only time.
    pub fn add_before_norm(&mut self, x: &Tensor, residual: &Tensor, next: &NormWeights) -> Result<Tensor, E> {
        let [sum, y] = self.backend.add_and_norm(&x.detach(), &residual.detach(), &next.detach())?;
        let sum = self.declare_sum(sum, x, residual)?;
        self.early_norm = Some(EarlyNorm { input: sum.id(), weight: next.weight.id(), y });
        Ok(sum)
    }

    /// Normalises each run of the weight's length in `x`: a whole row, or one head of it.
    pub fn norm(&mut self, x: &Tensor, norm: &NormWeights) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        // `add_before_norm` may have computed this very norm already.
        let early = self.early_norm.take().filter(|early| early.input == x.id() && early.weight == norm.weight.id());
        let (x, to_x) = self.input(x);
        let to_weight = self.slot(&norm.weight);
        let to_bias = self.optional_slot(norm.bias.as_ref());

        let norm = norm.detach();
        let y = match early {
            Some(early) => early.y,
            None => backend.norm(&x, &norm)?,
        };

        let wanted = to_x.wanted() || to_weight.wanted() || to_bias.wanted();
        self.output(y, wanted, move |dy, gradients| {
            // With a row for each normalised run, the gradients of the weight and the bias are sums of columns.
            let by_run_shape = ((), norm.weight.elem_count());
            gradients.add_column_sums(to_weight, || weight_terms(&*backend, &x, &norm, &dy)?.reshape(by_run_shape))?;
            gradients.add_column_sums(to_bias, || dy.reshape(by_run_shape))?;
            // The backend adds any earlier gradient of x in the same pass.
            gradients.update(to_x, |earlier| backend.norm_backward(&x, &norm, &dy, earlier))?;
            Ok(())
        })
    }
}

/// What each element adds to the weight's gradient: dy times the normalised x, in f32.
fn weight_terms(backend: &dyn Backend, x: &Tensor, norm: &NormWeights, dy: &Tensor) -> candle_core::Result<Tensor> {
    let spec = NormSpec { adds_one: false, ..norm.spec };
    let without_gain = NormWeights { weight: norm.weight.ones_like()?, bias: None, spec };
    let normalized = backend.norm(x, &without_gain)?;
    normalized.to_dtype(DType::F32)? * dy.to_dtype(DType::F32)?
}

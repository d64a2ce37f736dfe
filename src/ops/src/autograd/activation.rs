//! Activations on the tape, alone or as the gate of an MLP.

use candle_core::Tensor;

use super::tape::{ActivationInputs, Tape, TapeError};
use crate::{Activation, Glu};

impl<E: TapeError> Tape<E> {
    /// y = f(x), or f(x)·up.
    ///
    /// With `up`, the backward pass may write the two gradients over the two inputs, so nothing else may keep those.
    pub fn activate(&mut self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        let (up, to_up) = up.map(|up| self.input(up)).unzip();
        let inputs = ActivationInputs::Separate { f, x: x.clone(), up: up.clone() };
        let wanted = to_x.wanted() || to_up.is_some_and(|slot| slot.wanted());
        let y = self.output(inputs.compute(&*backend)?, wanted, move |dy, gradients| {
            let Some((up, to_up)) = up.zip(to_up) else {
                return Ok(gradients.add(to_x, || backend.activate_backward(f, &x, &dy))?);
            };
            let [dx, d_up] = backend.gated_backward(f, x, up, &dy)?;
            gradients.add(to_x, || Ok(dx))?;
            Ok(gradients.add(to_up, || Ok(d_up))?)
        })?;
        // The inputs are kept in any case, and whatever takes y has its backward pass before they are overwritten.
        self.recomputable = (wanted && self.kind.recomputes_activations()).then(|| (y.id(), inputs));
        Ok(y)
    }

    /// The gated activation of one projection, from `[tokens, 2·inner]` to `[tokens, inner]`.
    pub fn glu(&mut self, glu: Glu, x: &Tensor) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        let inputs = ActivationInputs::Joined(glu, x.clone());
        let y = self.output(inputs.compute(&*backend)?, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.glu_backward(glu, &x, &dy))?)
        })?;
        self.recomputable = (to_x.wanted() && self.kind.recomputes_activations()).then(|| (y.id(), inputs));
        Ok(y)
    }
}

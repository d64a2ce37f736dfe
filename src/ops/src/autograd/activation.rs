//! Activations on the tape, alone or as the gate of an MLP.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.

use candle_core::Tensor;

use super::tape::{ActivationInputs, Recomputable, Tape, TapeError};
use crate::{Activation, Glu};

impl<E: TapeError> Tape<E> {
    /// y = f(x), or f(x)·up.
    ///
    /// With `up`, the backward pass may write the two gradients over the two inputs, so nothing else may keep those.
    pub fn activate(&mut self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        let to_up = self.optional_slot(up);
        let up = up.map(Tensor::detach);
        let inputs = ActivationInputs::Separate { f, x: x.clone(), up: up.clone() };
        let y = inputs.compute(&*backend)?;

        let wanted = to_x.wanted() || to_up.wanted();
        let y = self.output(y, wanted, move |dy, gradients| {
            if let Some(up) = up {
                let [dx, d_up] = backend.gated_backward(f, x, up, &dy)?;
                gradients.add(to_x, || Ok(dx))?;
                gradients.add(to_up, || Ok(d_up))?;
            } else {
                gradients.add(to_x, || backend.activate_backward(f, &x, &dy))?;
            }
            Ok(())
        })?;

        // Computing y again needs no more memory, since the inputs are kept in any case. They are still intact then:
        // the backward pass of whatever takes y runs before the one above, which may overwrite them.
        self.note_latest_activation(&y, inputs, wanted);
        Ok(y)
    }

    /// The gated activation of one projection, from `[tokens, 2·inner]` to `[tokens, inner]`.
    pub fn glu(&mut self, glu: Glu, x: &Tensor) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        let inputs = ActivationInputs::Joined(glu, x.clone());
        let y = inputs.compute(&*backend)?;

        let y = self.output(y, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.glu_backward(glu, &x, &dy))?)
        })?;
        self.note_latest_activation(&y, inputs, to_x.wanted());
        Ok(y)
    }

    /// Lets the linear layer that takes `y` compute it again in its backward pass instead of keeping it, if its
    /// gradient is `wanted` and the backend does that.
    fn note_latest_activation(&mut self, y: &Tensor, inputs: ActivationInputs, wanted: bool) {
        if wanted && self.kind.recomputes_activations() {
            self.recomputable = Some(Recomputable { result: y.id(), inputs });
        } else {
            self.recomputable = None;
        }
    }
}

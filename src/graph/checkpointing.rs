//! Gradient checkpointing: a layer keeps only its input, and runs again when its backward pass is due.

use std::collections::HashMap;

use candle_core::{Tensor, Var};

use super::{
    Context, Graph, Module, SharedValue,
    context::{PassState, Position},
};
use crate::{
    error::Result,
    ops::{Angles, Gradients, Tape},
    random::Key,
};

impl Context<'_> {
    pub(super) fn wants_checkpoint(&self) -> bool {
        self.checkpointing && self.tape.recording()
    }

    /// Runs a layer without recording, and records one backward step that runs it again.
    pub(super) fn checkpoint(&mut self, layer: &Graph, x: &Tensor) -> Result<Tensor> {
        // The next layer runs on another tape, which could not use a norm that was computed on this one.
        self.take_next_norm();
        let state = self.state.clone();
        let position = self.position.clone();
        let shared_before = self.shared.clone();
        let (x, to_x) = self.tape.input(x);

        let non_recording_tape = Tape::new(&state.compute, false);
        // The layer's error, if any, is returned only after the outer tape is back in place.
        let outer_tape = std::mem::replace(&mut self.tape, non_recording_tape);
        let y = layer.forward(&x, self);
        self.tape = outer_tape;

        let angles = self.angles.clone();
        let shared_by_layer = self.make_new_shared_values_variables(&shared_before)?;
        let recomputation = Recomputation {
            layer: layer.clone(),
            x,
            wants_dx: to_x.wanted(),
            state,
            position,
            angles,
            shared_before,
            shared_by_layer,
        };

        // A copy, because a layer may give back its input or a value that it also tagged.
        let y = y?.detach().force_contiguous()?;
        // The layer may have trained parameters, even where its input needs no gradient.
        let wants_dy = true;
        self.tape.output(y, wants_dy, move |dy, gradients| {
            if let Some(dx) = recomputation.backward(dy, gradients)? {
                gradients.add(to_x, || Ok(dx))?;
            }
            Ok(())
        })
    }

    /// Makes a variable of each shared value that is not in `before`, and returns those. What a layer has left for
    /// later ones must gather gradients, as its output does.
    fn make_new_shared_values_variables(
        &mut self,
        before: &HashMap<SharedValue, Tensor>,
    ) -> Result<Vec<(SharedValue, Tensor)>> {
        let mut variables = Vec::new();
        for (name, value) in &mut self.shared {
            let is_new = before.get(name).is_none_or(|earlier| earlier.id() != value.id());
            if is_new {
                *value = Var::from_tensor(value)?.into_inner();
                variables.push((name.clone(), value.clone()));
            }
        }
        Ok(variables)
    }
}

/// All that is needed to run a layer again exactly as it ran the first time.
struct Recomputation {
    layer: Graph,
    x: Tensor,
    /// Whether anything needs the gradient of `x`.
    wants_dx: bool,
    state: PassState,
    position: Position,
    angles: HashMap<Key, Angles>,
    /// The values that earlier layers had left.
    shared_before: HashMap<SharedValue, Tensor>,
    /// The values that the layer's first run left for later layers.
    shared_by_layer: Vec<(SharedValue, Tensor)>,
}

impl Recomputation {
    /// Runs the layer on a tape of its own, and backpropagates `dy`, the gradient of its output, through that.
    /// Returns the gradient of its input, if it has one.
    fn backward(self, dy: Tensor, gradients: &mut Gradients) -> Result<Option<Tensor>> {
        let recording_tape = Tape::new(&self.state.compute, true);
        let mut cx = Context::from_parts(self.state, self.position, recording_tape);
        cx.angles = self.angles;
        cx.shared = self.shared_before;

        let input = if self.wants_dx { Var::from_tensor(&self.x)?.into_inner() } else { self.x.clone() };
        // A variable is a copy, so the original can be freed before the layer runs.
        drop(self.x);
        let y = self.layer.forward(&input, &mut cx)?;

        // Later layers have sent their gradients to the first run's values, which this tape does not know.
        for (name, first_value) in self.shared_by_layer {
            let recomputed = cx.shared(&name)?;
            let (_, to_recomputed) = cx.tape.input(&recomputed);
            if let Some(gradient) = gradients.take(&first_value) {
                gradients.add(to_recomputed, || Ok(gradient))?;
            }
        }

        cx.backward_from(y, dy, gradients)?;
        Ok(gradients.take(&input))
    }
}

//! Gradient checkpointing: a layer keeps only its input, and runs again when its backward pass is due.
//!
//! The tape (`ops::Tape`) is the list of backward steps. Its `input` gives a tensor's detached value and the slot that
//! its gradient is added to, and its `output` records a step. A shared value is one that a layer leaves for later
//! layers besides its output, such as keys that they use again.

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
        // A layer's last add may also compute the next layer's first norm, and leave the result on the tape. Here each
        // layer has a tape of its own, where the next would not find it, so this one is told to expect no norm.
        self.expect_norm(None);
        let state = self.state.clone();
        let position = self.position.clone();
        let shared_before = self.shared.clone();
        let (x, to_x) = self.tape.input(x);

        let non_recording_tape = Tape::new(&state.compute, false);
        // The layer's error, if any, is returned only after the outer tape is back in place.
        let outer_tape = std::mem::replace(&mut self.tape, non_recording_tape);
        let y = layer.forward(&x, self);
        self.tape = outer_tape;

        // This cache of rotary angles is copied after the run, so that it has any that the layer has just computed.
        let angles = self.angles.clone();
        let shared_by_layer = self.track_new_shared_values(&shared_before)?;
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

        // `output` takes a tensor's storage away from it, so it gets a copy. The layer's result may share its storage
        // with `x`, or with a value that the context keeps for `Context::tagged`, and both are read again.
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

    /// Replaces each shared value that is not in `before` by a variable, and returns those. They were computed without
    /// recording, and only as variables will they gather the gradients of the later layers that use them.
    fn track_new_shared_values(&mut self, before: &HashMap<SharedValue, Tensor>) -> Result<Vec<(SharedValue, Tensor)>> {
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
    /// The state and the position give the second run the same adapters and dropout masks.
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
            move_gradient(&first_value, &recomputed, &mut cx, gradients)?;
        }

        cx.backward_from(y, dy, gradients)?;
        Ok(gradients.take(&input))
    }
}

/// Moves any gradient that `from` has gathered to `to`, so that the backward pass of `cx` carries it on from there.
fn move_gradient(from: &Tensor, to: &Tensor, cx: &mut Context, gradients: &mut Gradients) -> Result<()> {
    // The tape gives the slot for a tensor's gradient to whatever declares that tensor as its input.
    let (_detached, slot) = cx.tape.input(to);
    if let Some(gradient) = gradients.take(from) {
        gradients.add(slot, || Ok(gradient))?;
    }
    Ok(())
}

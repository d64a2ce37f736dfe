//! Rotary position embeddings on the tape.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.

use candle_core::Tensor;

use super::tape::{Output, Tape, TapeError, ZerosLike};
use crate::{Angles, direction::Direction};

impl<E: TapeError> Tape<E> {
    /// Rotates each head of q, and of k if that follows, by its token's angles. They are `[tokens, heads·size]`.
    pub fn rope(&mut self, parts: &[Tensor], angles: &Angles) -> Result<Vec<Tensor>, E> {
        let backend = self.backend.clone();
        let angles = angles.clone();
        let mut inputs = Vec::new();
        let mut slots = Vec::new();
        for part in parts {
            let (x, to_x) = self.input(part);
            inputs.push(x);
            slots.push(to_x);
        }
        let rotated = backend.rope(&inputs, &angles, Direction::Forward)?;

        let wanted = slots.iter().any(|slot| slot.wanted());
        let outputs = rotated.into_iter().map(|y| Output { y, wanted });
        let zeros = ZerosLike::new(&inputs);
        self.outputs(outputs, move |d_outputs, gradients| {
            // A rotation's gradient is the opposite rotation. A result that nothing has used has a gradient of zeros.
            let d_inputs = backend.rope(&zeros.fill_in(d_outputs)?, &angles, Direction::Backward)?;
            for (slot, dx) in slots.into_iter().zip(d_inputs) {
                gradients.add(slot, || Ok(dx))?;
            }
            Ok(())
        })
    }
}

//! Dropout on the tape. The backward pass makes the mask again, so no mask is kept.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.

use candle_core::Tensor;

use super::tape::{Tape, TapeError};
use crate::Mask;

impl<E: TapeError> Tape<E> {
    /// Zeroes what the mask drops of `x: [tokens, width]`, and scales up the rest.
    pub fn dropout(&mut self, x: &Tensor, mask: Mask) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        self.output(backend.dropout(&x, &mask)?, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.dropout(&dy, &mask))?)
        })
    }
}

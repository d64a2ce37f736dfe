//! Rotary position embeddings on the tape.

use candle_core::Tensor;

use super::tape::{Tape, TapeError, zeros_for_missing};
use crate::{Angles, direction::Direction};

impl<E: TapeError> Tape<E> {
    /// Rotates each head of q, and of k if that follows, by its token's angles. They are `[tokens, heads·size]`.
    pub fn rope(&mut self, parts: &[Tensor], angles: &Angles) -> Result<Vec<Tensor>, E> {
        let (backend, angles) = (self.backend.clone(), angles.clone());
        let (parts, slots): (Vec<_>, Vec<_>) = parts.iter().map(|x| self.input(x)).unzip();
        let rotated = backend.rope(&parts, &angles, Direction::Forward)?;
        let results = rotated.into_iter().map(|y| (y, slots.iter().any(|slot| slot.wanted()))).collect::<Vec<_>>();
        let or_zeros = zeros_for_missing(&parts);
        self.outputs(results, move |found, gradients| {
            let found = backend.rope(&or_zeros(found)?, &angles, Direction::Backward)?;
            slots.into_iter().zip(found).try_for_each(|(slot, dx)| gradients.add(slot, || Ok(dx)))
        })
    }
}

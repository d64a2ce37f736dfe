//! Rotary position embeddings on the tape.

use candle_core::Tensor;

use super::tape::{Tape, TapeError};
use crate::{Angles, rope::Direction};

impl<E: TapeError> Tape<E> {
    /// Turns each head of q and of k, which are `[tokens, heads·size]`, by its token's angles.
    pub fn rope(&mut self, [q, k]: [&Tensor; 2], angles: &Angles) -> Result<[Tensor; 2], E> {
        let (backend, angles) = (self.backend.clone(), angles.clone());
        let [(q, to_q), (k, to_k)] = [q, k].map(|x| self.input(x));
        let turned = backend.rope([&q, &k], &angles, Direction::Forward)?;
        let (shapes, dtype) = ([q.shape().clone(), k.shape().clone()], q.dtype());
        let wanted = to_q.wanted() || to_k.wanted();
        let turned = self.outputs(turned.map(|y| (y, wanted)), move |found, gradients| {
            let or_zeros = |index: usize| {
                found[index].clone().map_or_else(|| Tensor::zeros(&shapes[index], dtype, angles.cos.device()), Ok)
            };
            let [dq, dk] = backend.rope([&or_zeros(0)?, &or_zeros(1)?], &angles, Direction::Backward)?;
            gradients.add(to_q, || Ok(dq))?;
            gradients.add(to_k, || Ok(dk))
        })?;
        Ok([turned[0].clone(), turned[1].clone()])
    }
}

//! Causal attention over a packed batch.
//!
//! Every backend takes queries a block at a time and computes the scores again in the backward pass, so memory grows
//! with a row's length and not with its square.

use std::{ops::Range, sync::Arc};

use candle_core::Tensor;

use crate::{
    Packing, Tape,
    tape::{TapeError, into_variable},
};

/// The shape and settings of an attention layer.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    /// Each key and value head serves `query / key_value` neighbouring query heads.
    pub key_value: usize,
    pub size: usize,
    /// The factor on q·k.
    pub scale: f32,
    /// A token sees this many positions, its own included.
    pub window: Option<usize>,
}

impl Heads {
    pub(crate) fn group(self) -> usize {
        self.query / self.key_value
    }

    /// The positions that the queries at `positions` see between them.
    pub(crate) fn seen(self, positions: Range<usize>) -> Range<usize> {
        self.window.map_or(0, |window| (positions.start + 1).saturating_sub(window))..positions.end
    }
}

/// What attention's forward pass gives.
pub struct Attended {
    /// `[tokens, query heads·size]`
    pub y: Tensor,
    /// The logarithm of each softmax's denominator, as `[query heads, tokens]`, if the backward pass will need it.
    pub log_sums: Option<Tensor>,
}

impl<E: TapeError> Tape<E> {
    /// y = softmax(scale · q·kᵀ)·v for each head, each token seeing its own row up to itself.
    pub fn attention(&mut self, qkv: [&Tensor; 3], heads: Heads, packing: &Arc<Packing>) -> Result<Tensor, E> {
        let (backend, packing) = (self.backend.clone(), packing.clone());
        let [(q, to_q), (k, to_k), (v, to_v)] = qkv.map(|x| self.input(x));
        let slots = [to_q, to_k, to_v];
        let Attended { y, log_sums } = backend.attention([&q, &k, &v], heads, &packing)?;
        if !slots.iter().any(|slot| slot.wanted()) {
            return Ok(y);
        }
        let y = into_variable(y)?;
        let attended = Attended { y: y.detach(), log_sums };
        self.on_gradient(&y, move |dy, gradients| {
            let found = backend.attention_backward([&q, &k, &v], heads, &packing, &attended, &dy)?;
            Ok(slots.into_iter().zip(found).try_for_each(|(slot, gradient)| gradients.add(slot, || Ok(gradient)))?)
        });
        Ok(y)
    }
}

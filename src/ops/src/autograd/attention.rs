//! Causal attention on the tape. Only q, k, v and the output are kept for the backward pass.

use std::sync::Arc;

use candle_core::Tensor;

use super::tape::{Tape, TapeError, into_variable};
use crate::{CacheSlots, Heads, Packing, attention::AttentionOutput, backend::attend_to_gathered};

impl<E: TapeError> Tape<E> {
    /// y = softmax(scale · q·kᵀ)·v for each head, each token seeing its own row up to itself. The `sinks` are frozen.
    pub fn attention(
        &mut self,
        qkv: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Arc<Packing>,
    ) -> Result<Tensor, E> {
        let (backend, packing) = (self.backend.clone(), packing.clone());
        let [(q, to_q), (k, to_k), (v, to_v)] = qkv.map(|x| self.input(x));
        let slots = [to_q, to_k, to_v];
        let AttentionOutput { y, sinks, log_sums } = backend.attention([&q, &k, &v], heads, sinks, &packing)?;
        if !slots.iter().any(|slot| slot.wanted()) {
            return Ok(y);
        }
        let y = into_variable(y)?;
        let attended = AttentionOutput { y: y.detach(), sinks, log_sums };
        self.on_gradient(&y, move |dy, gradients| {
            let found = backend.attention_backward([&q, &k, &v], heads, &packing, &attended, &dy)?;
            Ok(slots.into_iter().zip(found).try_for_each(|(slot, gradient)| gradients.add(slot, || Ok(gradient)))?)
        });
        Ok(y)
    }

    /// Attention for rows whose keys and values are in the `pools` of a cache. It has no backward pass.
    pub fn cached_attention(
        &self,
        q: &Tensor,
        pools: [&Tensor; 2],
        heads: Heads,
        sinks: Option<&Tensor>,
        slots: &CacheSlots,
    ) -> Result<Tensor, E> {
        let (backend, q, mut parts) = (&*self.backend, q.detach(), Vec::new());
        if slots.decoding > 0 {
            parts.push(backend.decoding_attention(&q.narrow(0, 0, slots.decoding)?, pools, heads, sinks, slots)?);
        }
        for row in slots.decoding..slots.rows.len() {
            parts.push(attend_to_gathered(backend, &q, pools, heads, sinks, slots, row)?);
        }
        Ok(Tensor::cat(&parts, 0)?)
    }
}

//! Causal attention on the tape. Only q, k, v and the output are kept for the backward pass.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.

use std::sync::Arc;

use candle_core::Tensor;

use super::tape::{Tape, TapeError, into_variable};
use crate::{CacheSlots, Heads, Packing, attention::AttentionOutput, cached_rows::attend_to_gathered};

impl<E: TapeError> Tape<E> {
    /// y = softmax(scale · q·kᵀ)·v for each head, each token seeing its own row up to itself. The `sinks`, a score
    /// for each query head that joins its softmax and has no value, are frozen.
    pub fn attention(
        &mut self,
        qkv: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Arc<Packing>,
    ) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let packing = packing.clone();
        let [q, k, v] = qkv;
        let (q, to_q) = self.input(q);
        let (k, to_k) = self.input(k);
        let (v, to_v) = self.input(v);

        let AttentionOutput { y, sinks, log_sums } = backend.attention([&q, &k, &v], heads, sinks, &packing)?;
        if !to_q.wanted() && !to_k.wanted() && !to_v.wanted() {
            return Ok(y);
        }

        // This does what `output` does, in two steps. The backward pass keeps y, and must take it after `into_variable`
        // has moved its storage.
        let y = into_variable(y)?;
        let attended = AttentionOutput { y: y.detach(), sinks, log_sums };
        self.on_gradient(&y, move |dy, gradients| {
            let [dq, dk, dv] = backend.attention_backward([&q, &k, &v], heads, &packing, &attended, &dy)?;
            gradients.add(to_q, || Ok(dq))?;
            gradients.add(to_k, || Ok(dk))?;
            gradients.add(to_v, || Ok(dv))?;
            Ok(())
        });
        Ok(y)
    }

    /// Attention for rows whose keys and values are in the two `pools` of a cache, at the places that `slots` gives. It
    /// has no backward pass.
    pub fn cached_attention(
        &self,
        q: &Tensor,
        pools: [&Tensor; 2],
        heads: Heads,
        sinks: Option<&Tensor>,
        slots: &CacheSlots,
    ) -> Result<Tensor, E> {
        let backend = &*self.backend;
        let q = q.detach();

        // The first `slots.decoding` rows have one new token each, and are taken together. The others go one by one.
        let mut parts = Vec::new();
        if slots.decoding > 0 {
            let single_queries = q.narrow(0, 0, slots.decoding)?;
            parts.push(backend.decoding_attention(&single_queries, pools, heads, sinks, slots)?);
        }
        for row in slots.decoding..slots.rows.len() {
            parts.push(attend_to_gathered(backend, &q, pools, heads, sinks, slots, row)?);
        }
        Ok(Tensor::cat(&parts, 0)?)
    }
}

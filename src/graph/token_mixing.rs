//! The operations of a [`Context`] by which a token sees earlier ones: attention, the convolution and the scan.
//!
//! Without a cache they are operations of the tape over the packed batch. With one, each row continues from its state.
//!
//! A site key identifies one such operation in the model, and so its entry in the cache. `scan.rs` of the operations'
//! crate defines the scan.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Context, KeysAndValues};
use crate::{
    error::Result,
    ops::{Heads, Packing, Scan, Taps},
};

impl Context<'_> {
    /// Adds the packed tokens' keys and values to the KV cache, and returns the layer's whole cache for
    /// [`Self::attention`]. Without a cache, it returns them unchanged.
    pub(crate) fn update_kv_cache(&mut self, new: KeysAndValues) -> Result<KeysAndValues> {
        let site = self.next_site_key();
        let compute = self.compute().clone();
        match &mut self.cache {
            Some(cache) => cache.write(site, new, &compute),
            None => Ok(new),
        }
    }

    /// Causal attention within each row. With a cache, `keys_and_values` are the whole cache from
    /// [`Self::update_kv_cache`].
    pub(crate) fn attention(
        &mut self,
        queries: &Tensor,
        keys_and_values: &KeysAndValues,
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Arc<Packing>,
    ) -> Result<Tensor> {
        let KeysAndValues { keys, values } = keys_and_values;
        match &self.cache {
            Some(cache) => self.tape.cached_attention(queries, [keys, values], heads, sinks, &cache.slots),
            None => self.tape.attention([queries, keys, values], heads, sinks, packing),
        }
    }

    /// A causal convolution of `x: [tokens, channels]` within each row, with `taps: [size, channels]`.
    pub(crate) fn convolve(&mut self, x: &Tensor, taps: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let site = self.next_site_key();
        let (tokens, _) = x.dims2()?;
        let packing = self.packing(tokens);
        let backend = self.compute().backend.clone();

        let Some(cache) = &mut self.cache else {
            return self.tape.convolve(x, taps, bias, &packing);
        };
        let taps = Taps { weights: taps, bias };
        // A row's state here is its window: its last inputs, which the next tokens' taps reach back to.
        cache.advance_states(site, |slots, windows| backend.cached_convolution(&x.detach(), taps, slots, windows))
    }

    /// The recurrence of the gated delta net or Mamba2 over each row.
    pub(crate) fn scan(&mut self, scan: Scan) -> Result<Tensor> {
        let site = self.next_site_key();
        let [queries, ..] = &scan.inputs;
        let tokens = queries.dim(0)?;
        let packing = self.packing(tokens);
        let backend = self.compute().backend.clone();

        let Some(cache) = &mut self.cache else {
            return self.tape.scan(scan, &packing);
        };
        let scan = Scan { inputs: scan.inputs.map(|input| input.detach()), ..scan };
        cache.advance_states(site, |slots, states| backend.cached_scan(&scan, slots, states))
    }
}

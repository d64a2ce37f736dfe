//! The operations of a [`Context`] by which a token sees earlier ones: attention, the convolution and the scan.
//!
//! Without a cache they are operations of the tape over the packed batch. With one, each row continues from its state.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::Context;
use crate::{
    error::Result,
    ops::{Heads, Packing, Scan},
};

impl Context<'_> {
    /// Adds the packed tokens' keys and values to the KV cache, and returns the layer's whole cache for
    /// [`Self::attention`]. Without a cache, it returns them unchanged.
    pub(crate) fn update_kv_cache(&mut self, new: [Tensor; 2]) -> Result<[Tensor; 2]> {
        let (site, compute) = (self.next_site_key(), self.compute().clone());
        self.cache.as_mut().map_or(Ok(new.clone()), |cache| cache.write(site, new, &compute))
    }

    /// Causal attention within each row.
    pub(crate) fn attention(
        &mut self,
        [q, k, v]: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        packing: &Arc<Packing>,
    ) -> Result<Tensor> {
        match &self.cache {
            Some(cache) => self.tape.cached_attention(q, [k, v], heads, sinks, &cache.slots),
            None => self.tape.attention([q, k, v], heads, sinks, packing),
        }
    }

    /// A causal convolution of `x: [tokens, channels]` within each row, with `taps: [size, channels]`.
    pub(crate) fn convolve(&mut self, x: &Tensor, taps: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (site, packing, backend) =
            (self.next_site_key(), self.packing(x.dims2()?.0), self.compute().backend.clone());
        let Some(cache) = &mut self.cache else { return self.tape.convolve(x, taps, bias, &packing) };
        cache.by_row(|state, packing, tokens| {
            let x = state.slide_window(site, &x.detach().narrow(0, tokens.start, tokens.len())?, taps.dim(0)? - 1)?;
            Ok(backend.convolve(&x, taps, bias, packing)?)
        })
    }

    /// The recurrence of the gated delta net or Mamba2 over each row.
    pub(crate) fn scan(&mut self, scan: Scan) -> Result<Tensor> {
        let (site, packing, compute) =
            (self.next_site_key(), self.packing(scan.inputs[0].dim(0)?), self.compute().clone());
        let Some(cache) = &mut self.cache else { return self.tape.scan(scan, &packing) };
        cache.by_row(|state, packing, tokens| {
            let mut own = scan.clone();
            for input in &mut own.inputs {
                *input = input.detach().narrow(0, tokens.start, tokens.len())?;
            }
            let zeros = || Tensor::zeros(scan.heads.state_shape(), DType::F32, &compute.device);
            let (y, last) =
                compute.backend.scan(&own, packing, Some(&state.recurrent_state(site).map_or_else(zeros, Ok)?))?;
            last.into_iter().for_each(|last| state.set_recurrent_state(site, last));
            Ok(y)
        })
    }
}

//! The trials of the kernels that only generation uses. `trials` says what a trial is.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::inputs::Trial;
use crate::{CacheSlots, Heads, Packing, PickRule};

impl Trial<'_> {
    /// The aligned shape has large heads, in a group of more than 16, and a row whose keys are split. The other has a window
    /// and sinks, and is tried with keys that are split and that are not. The slots are in no order.
    pub fn decoding(&mut self, is_aligned: bool) -> Result<()> {
        if is_aligned {
            return self.decode(Heads { query: 18, key_value: 1, size: 136, scale: 0.1, window: None });
        }
        for window in [self.between(2, 40), self.between(129, 139)] {
            let size = self.between(3, 70) | 1;
            self.decode(Heads { query: 4, key_value: 2, size, scale: 0.2, window: Some(window) })?;
        }
        Ok(())
    }

    fn decode(&mut self, heads: Heads) -> Result<()> {
        const SLOTS: usize = 170;
        let lengths = [self.between(140, 160), 1, self.between(2, 9)];
        let mut free: Vec<_> = (0..SLOTS as u32).collect();
        self.draws.shuffle(&mut free);
        let rows = lengths.map(|length| free.split_off(free.len() - length));
        let packing = Arc::new(Packing::continuing(&lengths.map(|length| (length - 1..length, length))));
        let slots = CacheSlots::upload(&packing, &rows, &self.compute.device)?;

        let width = heads.key_value * heads.size;
        let [keys, values] = [self.matrix(SLOTS, width)?, self.matrix(SLOTS, width)?];
        let [q, k, v] = [self.matrix(3, heads.query * heads.size)?, self.matrix(3, width)?, self.matrix(3, width)?];
        let sinks = if heads.window.is_some() { Some(self.vector(heads.query)?) } else { None };
        self.backend.write_cache([&keys, &values], [&k, &v], &slots)?;
        let y = self.backend.decoding_attention(&q, [&keys, &values], heads, sinks.as_ref(), &slots)?;
        self.keep("decoding", [keys, values, y])
    }

    /// Many logits are equal. A token is kept as its bits, so that one that is off by one is far off.
    pub fn sampling(&mut self, is_aligned: bool) -> Result<()> {
        let width = if is_aligned { self.width(600, 700, true) } else { self.width(4200, 5000, false) };
        let mut rule = |temperature, top_k, top_p, min_p| PickRule {
            temperature,
            top_k,
            top_p,
            min_p,
            penalty: 2.0,
            penalized: (self.between(0, 2) as u32..width as u32).step_by(3).collect(),
            draw: self.draws.unit(),
            alternatives: Some(3).filter(|_| is_aligned),
        };
        let rules = [rule(0.0, 0, 1.0, 0.0), rule(0.3, 0, 1.0, 0.4), rule(0.7, 40, 0.6, 0.0)];
        let logits = self.matrix(rules.len(), width)?;
        for picked in self.backend.pick_tokens(&logits, &rules)? {
            let picked = picked.unwrap_or_default();
            let (mut tokens, mut log_probs): (Vec<_>, Vec<_>) = picked.alternatives.into_iter().unzip();
            tokens.push(picked.token);
            log_probs.push(picked.log_prob.unwrap_or(1.0));
            tokens.resize(4, 0);
            log_probs.resize(4, 0.0);
            let bits = tokens.iter().flat_map(|token| (0..13).map(move |bit| (token >> bit & 1) as f32));
            self.keep("sampling", [Tensor::from_iter(bits, &Device::Cpu)?, Tensor::new(log_probs, &Device::Cpu)?])?;
        }
        Ok(())
    }
}

//! The trials of the kernels that only generation uses. `trials` says what a trial is.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::inputs::Trial;
use crate::{CacheSlots, Heads, Packing, PickRule};

impl Trial<'_> {
    /// The aligned shape has the largest heads. The other has a window and sinks. The slots are in no order.
    pub fn decoding(&mut self, is_aligned: bool) -> Result<()> {
        let (size, key_value) = if is_aligned { (512, 1) } else { (self.between(3, 70) | 1, 2) };
        let window = (!is_aligned).then(|| self.between(2, 40));
        let heads = Heads { query: 2 * key_value, key_value, size, scale: (size as f32).sqrt().recip(), window };
        let lengths = [self.between(41, 70), 1, self.between(2, 9)];
        let mut free: Vec<_> = (0..90).collect();
        self.draws.shuffle(&mut free);
        let rows = lengths.map(|length| free.split_off(free.len() - length));
        let packing = Arc::new(Packing::continuing(&lengths.map(|length| (length - 1..length, length))));
        let slots = CacheSlots::upload(&packing, &rows, &self.compute.device)?;
        let width = key_value * size;
        let (keys, values) = (self.matrix(90, width)?, self.matrix(90, width)?);
        let (q, k, v) = (self.matrix(3, 2 * width)?, self.matrix(3, width)?, self.matrix(3, width)?);
        let sinks = (!is_aligned).then(|| self.vector(heads.query)).transpose()?;
        self.backend.write_cache([&keys, &values], [&k, &v], &slots)?;
        let y = self.backend.decoding_attention(&q, [&keys, &values], heads, sinks.as_ref(), &slots)?;
        self.keep("decoding", [keys, values, y])
    }

    /// Many logits are equal. A token is kept as its bits, so that one that is off by one is far off.
    pub fn sampling(&mut self, is_aligned: bool) -> Result<()> {
        let width = self.width(600, 700, is_aligned);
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
            let bits = tokens.iter().flat_map(|token| (0..10).map(move |bit| (token >> bit & 1) as f32));
            self.keep("sampling", [Tensor::from_iter(bits, &Device::Cpu)?, Tensor::new(log_probs, &Device::Cpu)?])?;
        }
        Ok(())
    }
}

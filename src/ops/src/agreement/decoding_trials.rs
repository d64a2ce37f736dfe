//! The trials of the kernels that only generation uses. `trials` says what a trial is.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::inputs::Trial;
use crate::{CacheSlots, Heads, Packing, PickRule, Picked, TokenSet};

impl Trial<'_> {
    /// The aligned shape has large heads, in a group of more than 16, and a row whose keys are split. The other has a window
    /// and sinks, and is tried with keys that are split and that are not. The slots are in no order.
    pub fn decoding(&mut self, is_aligned: bool) -> Result<()> {
        if is_aligned {
            return self.decode(Heads { query: 18, key_value: 1, size: 136, scale: 0.1, window: None });
        }

        let short = self.between(2, 40);
        let long = self.between(129, 139);
        for window in [short, long] {
            let size = self.odd_width(3, 70);
            self.decode(Heads { query: 4, key_value: 2, size, scale: 0.2, window: Some(window) })?;
        }
        Ok(())
    }

    /// Writes one new token of each of three rows to a cache, and attends. The rows are long, of one token, and short.
    fn decode(&mut self, heads: Heads) -> Result<()> {
        const SLOTS: usize = 170;
        let lengths = [self.between(140, 160), 1, self.between(2, 9)];
        let mut free_slots: Vec<_> = (0..SLOTS as u32).collect();
        self.draws.shuffle(&mut free_slots);
        let mut rows = Vec::new();
        for length in lengths {
            rows.push(free_slots.split_off(free_slots.len() - length));
        }
        let last_tokens = lengths.map(|length| (length - 1..length, length));
        let packing = Arc::new(Packing::continuing(&last_tokens));
        let slots = CacheSlots::upload(&packing, &rows, &self.compute.device)?;

        let width = heads.key_value * heads.size;
        let keys = self.matrix(SLOTS, width)?;
        let values = self.matrix(SLOTS, width)?;
        let q = self.matrix(3, heads.query * heads.size)?;
        let k = self.matrix(3, width)?;
        let v = self.matrix(3, width)?;
        let sinks = if heads.window.is_some() { Some(self.vector(heads.query)?) } else { None };

        self.backend.write_cache([&keys, &values], [&k, &v], &slots)?;
        let y = self.backend.decoding_attention(&q, [&keys, &values], heads, sinks.as_ref(), &slots)?;
        self.keep("decoding", [keys, values, y])
    }

    /// Picks a token by each of four rules. The logits take few values, so many are equal and ties are tried too.
    pub fn sampling(&mut self, is_aligned: bool) -> Result<()> {
        let width = if is_aligned { self.aligned_width(600, 700) } else { self.odd_width(4200, 5000) };
        let biases: Vec<_> = (1..width as u32).step_by(7).map(|token| (token, 0.5)).collect();
        // A word has a bit for each of 32 tokens, of which two are set. The words cover only half of the tokens.
        let allowed = Some(TokenSet::from_words(vec![0x0100_0008; width / 64]).into());
        let rules = [
            PickRule { allowed: allowed.clone(), ..self.greedy_rule(width, is_aligned) },
            PickRule { temperature: 0.3, min_p: 0.4, biases, ..self.greedy_rule(width, is_aligned) },
            PickRule { temperature: 0.7, top_k: 40, top_p: 0.6, allowed, ..self.greedy_rule(width, is_aligned) },
            PickRule { temperature: 0.7, top_k: 40, top_p: 0.6, ..self.greedy_rule(width, is_aligned) },
        ];
        let logits = self.matrix(rules.len(), width)?;

        for picked in self.backend.pick_tokens(&logits, &rules)? {
            self.keep_pick(picked.unwrap_or_default())?;
        }
        Ok(())
    }

    /// It penalises every third token, and for the aligned shape it asks for alternatives.
    fn greedy_rule(&mut self, width: usize, is_aligned: bool) -> PickRule {
        let first_penalized = self.between(0, 2) as u32;
        PickRule {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            penalty: 2.0,
            penalized: (first_penalized..width as u32).step_by(3).collect(),
            biases: Vec::new(),
            allowed: None,
            draw: self.draws.unit(),
            alternatives: if is_aligned { Some(3) } else { None },
        }
    }

    /// A token is kept as its bits, so that one that is off by one is far off.
    fn keep_pick(&mut self, picked: Picked) -> Result<()> {
        let mut candidates = picked.alternatives;
        candidates.push((picked.token, picked.log_prob.unwrap_or(1.0)));
        // Every pick gives tensors of one shape: three alternatives and the token itself.
        candidates.resize(4, (0, 0.0));

        let mut bits = Vec::new();
        let mut log_probs = Vec::new();
        for (token, log_prob) in candidates {
            // Thirteen bits hold any token of the trials' vocabularies.
            bits.extend((0..13).map(|bit| (token >> bit & 1) as f32));
            log_probs.push(log_prob);
        }
        self.keep("sampling", [Tensor::new(bits, &Device::Cpu)?, Tensor::new(log_probs, &Device::Cpu)?])
    }
}

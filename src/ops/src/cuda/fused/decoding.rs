//! Launches the kernels of decoding.cuh and sampling.cuh.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    CacheSlots, Heads, PickRule, Picked,
    cuda::launch::{Span, arguments, int},
};

/// `TOKEN_BITS` in sampling.cuh.
pub const MAX_VOCABULARY: usize = 1 << 20;
/// The words of `Rule` in sampling.cuh.
const RULE_WORDS: usize = 8;

/// `Decoding` in decoding.cuh.
#[repr(C)]
struct Decoding<'a> {
    slots: Span<'a>,
    starts: Span<'a>,
    sinks: Span<'a>,
    query_heads: i32,
    key_heads: i32,
    size: i32,
    window: i32,
    spans: i32,
    scale: f32,
}

/// `SpanResults` in decoding.cuh.
#[derive(Default)]
#[repr(C)]
struct SpanResults<'a> {
    outputs: Span<'a>,
    log_sums: Span<'a>,
}

arguments!(Decoding<'_>, SpanResults<'_>);

impl Fused {
    pub(super) fn launch_write_cache(
        &self,
        [keys, values]: [&Tensor; 2],
        [k, v]: [&Tensor; 2],
        slots: &CacheSlots,
    ) -> Result<()> {
        let (k, v, (tokens, width)) = (k.contiguous()?, v.contiguous()?, k.dims2()?);
        let (new, pool) =
            (|x| Span::new(x, self.dtype, tokens * width), |x| Span::new(x, self.dtype, keys.dim(0)? * width));
        let (places, [k, v, keys, values]) =
            (Span::new(&slots.written, DType::U32, tokens)?, [new(&k)?, new(&v)?, pool(keys)?, pool(values)?]);
        // SAFETY: these are the parameters in decoding.cuh, and a pool has a row for every slot that was given out.
        unsafe {
            self.module.launch("write_cache", [tokens, width, 1], &[&places, &k, &v, &keys, &values, &int(width)?])
        }
    }

    pub(super) fn launch_decoding_attention(
        &self,
        q: &Tensor,
        [keys, values]: [&Tensor; 2],
        heads: Heads,
        sinks: Option<&Tensor>,
        slots: &CacheSlots,
    ) -> Result<Tensor> {
        let q = q.contiguous()?;
        let y = self.output(q.shape(), self.dtype)?;
        let longest = slots.ranges[..slots.decoding].iter().map(|row| row.len()).max().unwrap_or(0);
        let window = heads.window.unwrap_or(longest).min(longest);
        let [heads_in_block, _, span] = self.module.tile("decoding_attention")?;
        let spans = window.div_ceil(span);
        let problem = Decoding {
            slots: Span::new(&slots.slots, DType::U32, slots.on_host.len())?,
            starts: Span::new(&slots.starts, DType::U32, slots.rows.len() + 1)?,
            sinks: Span::optional(sinks, DType::F32, heads.query)?,
            query_heads: int(heads.query)?,
            key_heads: int(heads.key_value)?,
            size: int(heads.size)?,
            window: int(window)?,
            spans: int(spans)?,
            scale: heads.scale,
        };
        let queries = |x| Span::new(x, self.dtype, slots.decoding * heads.query * heads.size);
        let pool = |x| Span::new(x, self.dtype, keys.dim(0)? * heads.key_value * heads.size);
        let [q, keys, values, to] = [queries(&q)?, pool(keys)?, pool(values)?, queries(&y)?];
        let attend = |results: &SpanResults| {
            let work = [heads.key_value * heads.group().next_multiple_of(heads_in_block), slots.decoding, window];
            // SAFETY: as above, and the tensors have the problem's sizes.
            unsafe { self.module.launch("decoding_attention", work, &[&problem, &q, &keys, &values, &to, results]) }
        };
        if spans == 1 {
            attend(&SpanResults::default())?;
            return Ok(y);
        }

        let outputs = self.output((slots.decoding, heads.query, spans, heads.size), DType::F32)?;
        let log_sums = self.output((slots.decoding, heads.query, spans), DType::F32)?;
        let results =
            SpanResults { outputs: Span::whole(&outputs, DType::F32)?, log_sums: Span::whole(&log_sums, DType::F32)? };
        attend(&results)?;
        let work = [heads.query, slots.decoding, heads.size];
        // SAFETY: as above, and each span that a row has was written by the launch before.
        unsafe { self.module.launch("decoding_join", work, &[&problem, &results, &to]) }?;
        Ok(y)
    }

    /// Uploads the rules once, and reads back only the tokens with their log-probabilities.
    pub(super) fn launch_pick(&self, logits: &Tensor, rules: &[PickRule]) -> Result<Vec<Option<Picked>>> {
        let (logits, rows, width) = (logits.contiguous()?, rules.len(), logits.dim(1)?);
        let mut words = vec![0; rows * RULE_WORDS];
        for (row, rule) in rules.iter().enumerate() {
            let first = words.len() as u32;
            words.extend(rule.penalized.iter().filter(|&&token| (token as usize) < width));
            let numbers = [rule.temperature as f32, rule.top_p as f32, rule.min_p as f32, rule.penalty, rule.draw];
            let own =
                [&numbers.map(f32::to_bits)[..], &[rule.top_k.min(width) as u32, first, words.len() as u32]].concat();
            words[row * RULE_WORDS..][..RULE_WORDS].copy_from_slice(&own);
        }
        let count = rules.iter().filter_map(|rule| rule.alternatives).max().unwrap_or(0).min(width);
        let scores = self.output((rows, width), DType::F32)?;
        let candidates = self.output((rows, width), DType::U32)?;
        let pairs = self.output((rows, 2 + 2 * count), DType::F32)?;
        let words = Tensor::new(words, &self.device)?;
        let from = Span::new(&logits, self.dtype, rows * width)?;
        let [table, lists] = [Span::whole(&words, DType::U32)?, Span::whole(&candidates, DType::U32)?];
        let [scratch, to] = [Span::whole(&scores, DType::F32)?, Span::whole(&pairs, DType::F32)?];
        // SAFETY: these are the parameters in sampling.cuh, and every penalised token is in the vocabulary.
        unsafe {
            self.module.launch(
                "pick",
                [rows, 1, 1],
                &[&from, &table, &scratch, &lists, &to, &int(width)?, &int(count)?],
            )
        }?;
        let picked = |(pairs, rule): (Vec<f32>, &PickRule)| {
            let mut pairs = pairs.chunks_exact(2).map(|pair| (pair[0] as u32, pair[1]));
            let (token, log_prob) = pairs.next().filter(|(_, log_prob)| !log_prob.is_nan())?;
            let alternatives = pairs.take(rule.alternatives.unwrap_or(0)).collect();
            Some(Picked { token, log_prob: rule.alternatives.map(|_| log_prob), alternatives })
        };
        Ok(pairs.to_vec2()?.into_iter().zip(rules).map(picked).collect())
    }
}

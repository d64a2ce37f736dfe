//! Launches the kernels of decoding.cuh and sampling.cuh.
//!
//! A pool is a layer's cached keys or values, and a token's slot is its row there, as `crate::cache_slots` describes. A
//! `Span` is a tensor's elements as a kernel's argument. A launch's work is its extent in x, y and z, and each block
//! takes one tile of that. The `spans` of attention are something else: the parts into which a row's keys are cut.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    CacheSlots, Heads, PickRule, Picked,
    cuda::launch::{Span, arguments, int},
};

/// The kernel holds a token's id in 20 bits, which is `TOKEN_BITS` in sampling.cuh.
pub const MAX_VOCABULARY: usize = 1 << 20;
/// The words of `Rule` in sampling.cuh.
const RULE_WORDS: usize = 10;

/// `Decoding` in decoding.cuh.
#[repr(C)]
struct Decoding<'a> {
    /// Each row's slots by position, one row after another.
    slots: Span<'a>,
    /// Where each row begins among those, with the end of the last.
    starts: Span<'a>,
    /// For each query head, a score that joins the softmax and has no value. It is absent if the model has none.
    sinks: Span<'a>,
    query_heads: i32,
    key_heads: i32,
    size: i32,
    window: i32,
    /// How many spans the longest row has.
    spans: i32,
    scale: f32,
}

/// `SpanResults` in decoding.cuh: each span's attention over its own keys, and the logarithm of its softmax's
/// denominator, by which the spans are weighed when they are joined.
#[repr(C)]
struct SpanResults<'a> {
    outputs: Span<'a>,
    log_sums: Span<'a>,
}

arguments!(Decoding<'_>, SpanResults<'_>);

impl<'a> Decoding<'a> {
    fn new(
        heads: Heads,
        sinks: Option<&'a Tensor>,
        slots: &'a CacheSlots,
        window: usize,
        spans: usize,
    ) -> Result<Self> {
        Ok(Self {
            slots: Span::new(&slots.slots, DType::U32, slots.on_host.len())?,
            starts: Span::new(&slots.starts, DType::U32, slots.rows.len() + 1)?,
            sinks: Span::optional(sinks, DType::F32, heads.query)?,
            query_heads: int(heads.query)?,
            key_heads: int(heads.key_value)?,
            size: int(heads.size)?,
            window: int(window)?,
            spans: int(spans)?,
            scale: heads.scale,
        })
    }
}

/// A `Rule` of sampling.cuh for each row, and after them each row's penalised tokens, biases and allowed tokens.
/// Only tokens below `width` are there. A rule ends with the indices at which its three lists begin and the last ends.
fn rule_table(rules: &[PickRule], width: usize) -> Vec<u32> {
    let mut words = vec![0; rules.len() * RULE_WORDS];
    for (row, rule) in rules.iter().enumerate() {
        let first_penalized = words.len() as u32;
        words.extend(rule.penalized.iter().filter(|&&token| (token as usize) < width));

        let first_bias = words.len() as u32;
        for &(token, bias) in rule.biases.iter().filter(|(token, _)| (*token as usize) < width) {
            words.extend([token, bias.to_bits()]);
        }

        let first_allowed = words.len() as u32;
        if let Some(allowed) = &rule.allowed {
            // A word has a bit for each of 32 tokens.
            words.extend((0..width.div_ceil(32)).map(|index| allowed.word(index)));
        }

        let fields: [u32; RULE_WORDS] = [
            (rule.temperature as f32).to_bits(),
            (rule.top_p as f32).to_bits(),
            (rule.min_p as f32).to_bits(),
            rule.penalty.to_bits(),
            rule.draw.to_bits(),
            rule.top_k.min(width) as u32,
            first_penalized,
            first_bias,
            first_allowed,
            words.len() as u32,
        ];
        words[row * RULE_WORDS..][..RULE_WORDS].copy_from_slice(&fields);
    }
    words
}

/// Reads a row of the kernel's result. It has pairs of a token and its log-probability, and the first is the pick.
/// There is none if the logits were not finite, which the kernel shows by a NaN there.
fn read_pick(row: &[f32], rule: &PickRule) -> Option<Picked> {
    let mut pairs = row.chunks_exact(2).map(|pair| (pair[0] as u32, pair[1]));
    let (token, log_prob) = pairs.next()?;
    if log_prob.is_nan() {
        return None;
    }
    match rule.alternatives {
        Some(count) => Some(Picked { token, log_prob: Some(log_prob), alternatives: pairs.take(count).collect() }),
        None => Some(Picked { token, ..Picked::default() }),
    }
}

impl Fused {
    pub(super) fn launch_write_cache(
        &self,
        [keys, values]: [&Tensor; 2],
        [k, v]: [&Tensor; 2],
        slots: &CacheSlots,
    ) -> Result<()> {
        let k = k.contiguous()?;
        let v = v.contiguous()?;
        let (tokens, width) = k.dims2()?;
        let pool_size = keys.dim(0)? * width;

        let places = Span::new(&slots.written, DType::U32, tokens)?;
        let k = Span::new(&k, self.dtype, tokens * width)?;
        let v = Span::new(&v, self.dtype, tokens * width)?;
        let keys = Span::new(keys, self.dtype, pool_size)?;
        let values = Span::new(values, self.dtype, pool_size)?;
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
        // It takes the first rows of the batch, each of which has one new token.
        let rows = slots.decoding;
        let longest = slots.ranges[..rows].iter().map(|row| row.len()).max().unwrap_or(0);
        let window = heads.window.unwrap_or(longest).min(longest);
        // The keys that a row sees are cut into spans, each of which a block takes.
        let [heads_in_block, _, keys_in_span] = self.module.tile("decoding_attention")?;
        let spans = window.div_ceil(keys_in_span);

        let problem = Decoding::new(heads, sinks, slots, window, spans)?;
        let q_size = rows * heads.query * heads.size;
        let pool_size = keys.dim(0)? * heads.key_value * heads.size;
        let q = Span::new(&q, self.dtype, q_size)?;
        let keys = Span::new(keys, self.dtype, pool_size)?;
        let values = Span::new(values, self.dtype, pool_size)?;
        let to = Span::new(&y, self.dtype, q_size)?;

        // A single span writes the result itself.
        let needs_join = spans != 1;
        let mut outputs = None;
        let mut log_sums = None;
        if needs_join {
            outputs = Some(self.output((rows, heads.query, spans, heads.size), DType::F32)?);
            log_sums = Some(self.output((rows, heads.query, spans), DType::F32)?);
        }
        let results = SpanResults {
            outputs: Span::whole_or_absent(outputs.as_ref(), DType::F32)?,
            log_sums: Span::whole_or_absent(log_sums.as_ref(), DType::F32)?,
        };

        // A block's query heads share one key head, so each group of them is padded to whole blocks.
        let work = [heads.key_value * heads.group().next_multiple_of(heads_in_block), rows, window];
        // SAFETY: these are the parameters in decoding.cuh, and the tensors have the problem's sizes.
        unsafe { self.module.launch("decoding_attention", work, &[&problem, &q, &keys, &values, &to, &results]) }?;
        if needs_join {
            // SAFETY: as above, and each span that a row has was written by the launch before.
            unsafe {
                self.module.launch("decoding_join", [heads.query, rows, heads.size], &[&problem, &results, &to])
            }?;
        }
        Ok(y)
    }

    /// Uploads the rules once, and reads back only the tokens with their log-probabilities.
    pub(super) fn launch_pick(&self, logits: &Tensor, rules: &[PickRule]) -> Result<Vec<Option<Picked>>> {
        let logits = logits.contiguous()?;
        let rows = rules.len();
        let width = logits.dim(1)?;
        let most_alternatives = rules.iter().filter_map(|rule| rule.alternatives).max().unwrap_or(0);
        let alternatives = most_alternatives.min(width);
        // These two are only the kernel's working memory.
        let scores = self.output((rows, width), DType::F32)?;
        let candidates = self.output((rows, width), DType::U32)?;
        // A token and its log-probability, for the pick and then for each alternative.
        let pairs = self.output((rows, 2 + 2 * alternatives), DType::F32)?;
        let words = Tensor::new(rule_table(rules, width), &self.device)?;

        let from = Span::new(&logits, self.dtype, rows * width)?;
        let table = Span::whole(&words, DType::U32)?;
        let candidate_scratch = Span::whole(&candidates, DType::U32)?;
        let score_scratch = Span::whole(&scores, DType::F32)?;
        let to = Span::whole(&pairs, DType::F32)?;
        // SAFETY: these are the parameters in sampling.cuh, and every token in the table is in the vocabulary.
        unsafe {
            self.module.launch(
                "pick",
                [rows, 1, 1],
                &[&from, &table, &score_scratch, &candidate_scratch, &to, &int(width)?, &int(alternatives)?],
            )
        }?;

        let results = pairs.to_vec2()?;
        Ok(results.iter().zip(rules).map(|(row, rule)| read_pick(row, rule)).collect())
    }
}

//! Causal self-attention, with grouped queries, rotary positions, norms on q and k, and a sliding window as options.
//!
//! The projections and norms are child modules, so adapters attach to them by their paths. The attention itself is one
//! operation of the tape (`ops::Tape`). q is `[tokens, query heads · size]`, and k and v are
//! `[tokens, key heads · size]`. The packing (`ops::Packing`) gives each token's row and position.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Activation, Linear, Norm, Rope, norm::FixedNorm, split::split};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, KeysAndValues, Module, Operation, Parameter, Reach, SharedValue, hash_of},
    ops::{Heads, Packing},
    random::Key,
};

/// Causal self-attention over `[tokens, width]`. Outside a packed batch, the tokens are one sequence.
pub struct Attention {
    path: String,
    width: usize,
    heads: Heads,
    rope: Option<Rope>,
    /// As in [`AttentionSpec`]. As children, they come before the norms and the output.
    projections: Vec<Arc<Linear>>,
    /// The norms of q and of k, as far as there are any.
    norms: Vec<Arc<Norm>>,
    value_norm: Option<FixedNorm>,
    output: Arc<Linear>,
    options: AttentionOptions,
}

/// The parts from which a model family assembles an [`Attention`].
pub struct AttentionSpec {
    pub path: String,
    pub heads: Heads,
    pub rope: Option<Rope>,
    /// q, k and v; or q and a k whose output is also v; or one layer that gives all three side by side. A layer that takes
    /// another's keys and values has only q.
    pub projections: Vec<Linear>,
    /// The norms of q and of k, as far as there are any. Each is over one head or over all of them.
    pub norms: Vec<Norm>,
    pub output: Linear,
    pub options: AttentionOptions,
}

/// What only a few families' attention has.
#[derive(Default)]
pub struct AttentionOptions {
    /// Whether q's projection also gives a gate after each head, whose sigmoid multiplies that head's output.
    pub has_output_gate: bool,
    /// The ε of an RMSNorm without a weight on each head of v.
    pub value_norm: Option<f32>,
    /// A score for each query head that joins its softmax, and has no value.
    pub sinks: Option<Parameter>,
    pub query_growth: Option<QueryGrowth>,
    pub sharing: KvSharing,
}

/// The query at position p is multiplied by 1 + `beta`·ln(1 + ⌊p / `period`⌋).
#[derive(Clone, Copy, Default)]
pub struct QueryGrowth {
    pub beta: f32,
    pub period: usize,
}

/// Whether later layers use a layer's keys and values in place of their own.
#[derive(Clone, Default, PartialEq)]
pub enum KvSharing {
    #[default]
    None,
    /// Later layers use its keys and values.
    Gives,
    /// It uses those of the attention at this path.
    Takes(String),
}

/// What the projections make of the new tokens.
struct Projected {
    queries: Tensor,
    /// `None` in a layer that uses another's keys and values.
    keys_and_values: Option<KeysAndValues>,
    /// The output gate, before its sigmoid.
    gate: Option<Tensor>,
}

impl Attention {
    /// `heads` heads that share the width, with rotary positions and no biases.
    pub fn new(path: impl Into<String>, width: usize, heads: usize) -> Result<Self> {
        if heads == 0 || width == 0 || !width.is_multiple_of(heads.saturating_mul(2)) {
            bail!("a width of {width} cannot be split into {heads} heads of an even size, which rotary positions need");
        }

        let path = path.into();
        let size = width / heads;
        let linear = |name: &str| Linear::new(format!("{path}.{name}_proj"), width, width).bias(false);
        Self::of(AttentionSpec {
            heads: Heads { query: heads, key_value: heads, size, scale: (size as f32).sqrt().recip(), window: None },
            rope: Some(Rope::new(10_000.0, size)),
            projections: vec![linear("q"), linear("k"), linear("v")],
            norms: Vec::new(),
            options: AttentionOptions::default(),
            output: linear("o"),
            path,
        })
    }

    /// Assembles the module, and checks that its numbers of heads, head size and window are possible.
    pub(crate) fn of(spec: AttentionSpec) -> Result<Self> {
        let AttentionSpec { path, heads, rope, projections, norms, output, options } = spec;
        if heads.key_value == 0 || !heads.query.is_multiple_of(heads.key_value) {
            bail!("{} query heads cannot share {} key and value heads evenly", heads.query, heads.key_value);
        }
        let rotates_odd_size = rope.is_some() && heads.size % 2 == 1;
        if heads.size == 0 || rotates_odd_size || heads.window == Some(0) {
            bail!("attention needs an even head size and a window of at least 1");
        }

        Ok(Self {
            path,
            width: output.output_width(),
            heads,
            rope,
            projections: projections.into_iter().map(Arc::new).collect(),
            norms: norms.into_iter().map(Arc::new).collect(),
            value_norm: options.value_norm.map(|epsilon| FixedNorm::rms(heads.size, epsilon)),
            output: Arc::new(output),
            options,
        })
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn heads(&self) -> Heads {
        self.heads
    }

    pub(crate) fn rope(&self) -> Option<&Rope> {
        self.rope.as_ref()
    }

    pub(crate) fn options(&self) -> &AttentionOptions {
        &self.options
    }

    /// The length beyond which a row has other rotary frequencies, if there is one.
    pub(crate) fn rope_switch_length(&self) -> Option<usize> {
        self.rope.as_ref()?.switch_length()
    }

    /// How many values it keeps in a cache for each token: a key and a value for each key head.
    pub(crate) fn cached_values(&self) -> usize {
        if self.takes_keys() { 0 } else { 2 * self.heads.key_value * self.heads.size }
    }

    /// Whether it uses another layer's keys and values.
    pub(crate) fn takes_keys(&self) -> bool {
        matches!(self.options.sharing, KvSharing::Takes(_))
    }

    /// The path of the attention whose keys and values it uses, if that is another layer's.
    fn source_path(&self) -> Option<&str> {
        match &self.options.sharing {
            KvSharing::Takes(source) => Some(source),
            KvSharing::None | KvSharing::Gives => None,
        }
    }

    /// Runs the projections, and takes apart any that gives several things side by side.
    fn project(&self, x: &Tensor, cx: &mut Context) -> Result<Projected> {
        let Heads { query, key_value, size, .. } = self.heads;

        let mut outputs = Linear::forward_all(&self.projections, x, cx)?;
        // A single projection gives q, k and v side by side, unless the layer computes only q.
        let is_fused = outputs.len() == 1 && !self.takes_keys();
        if is_fused {
            outputs = cx.tape.split(&outputs[0], &[query * size, key_value * size, key_value * size])?;
        }

        let queries = outputs.remove(0);
        let keys_and_values = match outputs.as_slice() {
            // The layer uses another's keys and values.
            [] => None,
            // The output of k's projection is also v.
            [keys] => Some(KeysAndValues { keys: keys.clone(), values: keys.clone() }),
            [keys, .., values] => Some(KeysAndValues { keys: keys.clone(), values: values.clone() }),
        };
        if !self.options.has_output_gate {
            return Ok(Projected { queries, keys_and_values, gate: None });
        }

        // This cuts each head in two: its query, and then its gate.
        let [queries, gate] = split(&queries, [size, size], cx)?;
        Ok(Projected { queries, keys_and_values, gate: Some(gate) })
    }

    /// Applies the norms of the queries and of the keys, as far as it has them.
    fn normalise(&self, projected: &mut Projected, cx: &mut Context) -> Result<()> {
        let first_norm_child = self.projections.len();
        if let Some(norm) = self.norms.first() {
            projected.queries = cx.run(first_norm_child, &**norm, &projected.queries)?;
        }
        if let Some(norm) = self.norms.get(1)
            && let Some(new) = &mut projected.keys_and_values
        {
            new.keys = cx.run(first_norm_child + 1, &**norm, &new.keys)?;
        }
        Ok(())
    }

    /// Rotates the queries and the keys by their positions in one operation, if it has rotary positions.
    fn rotate(&self, projected: &mut Projected, packing: &Packing, cx: &mut Context) -> Result<()> {
        let Some(rope) = &self.rope else {
            return Ok(());
        };
        let angles = rope.angles(self.heads.size, packing, cx)?;

        let mut parts = Vec::with_capacity(2);
        parts.push(projected.queries.clone());
        if let Some(new) = &projected.keys_and_values {
            parts.push(new.keys.clone());
        }

        let mut rotated = cx.tape.rope(&parts, &angles)?;
        projected.queries = rotated.remove(0);
        if let Some(new) = &mut projected.keys_and_values {
            new.keys = rotated.remove(0);
        }
        Ok(())
    }

    /// Multiplies each query by the factor for its position.
    fn grow_queries(&self, queries: Tensor, packing: &Packing, cx: &mut Context) -> Result<Tensor> {
        let Some(QueryGrowth { beta, period }) = self.options.query_growth else {
            return Ok(queries);
        };
        // Within the first period, every factor is 1.
        if packing.positions().all(|position| position < period) {
            return Ok(queries);
        }

        let factors = packing.positions().map(|position| 1.0 + beta * ((position / period) as f32).ln_1p());
        let column = Tensor::from_iter(factors, queries.device())?.unsqueeze(1)?.to_dtype(queries.dtype())?;
        cx.tape.multiply(&queries, &column)
    }

    /// Adds the new tokens' keys and values to the cache, leaves the result for any layers that share it, and returns
    /// the keys and values of all the tokens so far.
    fn store_keys_and_values(&self, mut new: KeysAndValues, cx: &mut Context) -> Result<KeysAndValues> {
        if let Some(norm) = &self.value_norm {
            new.values = norm.apply(&new.values, cx)?;
        }

        let all = cx.update_kv_cache(new)?;
        if self.options.sharing == KvSharing::Gives {
            cx.share(SharedValue::Keys(self.path.clone()), all.keys.clone());
            cx.share(SharedValue::Values(self.path.clone()), all.values.clone());
        }
        Ok(all)
    }

    /// The keys and values that an earlier layer has left for this one.
    fn shared_keys_and_values(&self, cx: &Context) -> Result<KeysAndValues> {
        let Some(source) = self.source_path() else {
            bail!("an attention without projections for keys and values must name a layer to take them from");
        };

        let keys = cx.shared(&SharedValue::Keys(source.into()))?;
        let values = cx.shared(&SharedValue::Values(source.into()))?;
        Ok(KeysAndValues { keys, values })
    }

    /// A hash of the options for the graph's fingerprint, or `None` if none is in use. An unused one counts as 0.
    ///
    /// Two are left out. The sinks are a parameter, which the fingerprint hashes by itself. Giving keys and values to
    /// later layers does not change this layer's output, and those layers hash its path.
    fn options_hash(&self) -> Option<Key> {
        let options = &self.options;
        let QueryGrowth { beta, period } = options.query_growth.unwrap_or_default();
        let numbers = [f32::from(options.has_output_gate), options.value_norm.unwrap_or(0.0), beta, period as f32];
        let source = self.source_path().unwrap_or_default();

        let has_no_options = numbers == [0.0; 4] && source.is_empty();
        if has_no_options {
            return None;
        }
        Some(hash_of(numbers).named(source))
    }

    /// How many values it and its children save for the backward pass, per token.
    fn saved_activations(&self) -> usize {
        let Heads { query, key_value, size, .. } = self.heads;
        let query_width = query * size;
        let key_width = key_value * size;

        // The projections keep their input.
        let for_projections = self.width;
        // The attention itself keeps q and its result, and k and v.
        let for_attention = 2 * query_width + 2 * key_width;
        // The norms keep q and k as they were before.
        let for_norms = if self.norms.is_empty() { 0 } else { query_width + key_width };
        // A gate keeps its input, its sigmoid, and the gated result.
        let for_gate = if self.options.has_output_gate { 3 * query_width } else { 0 };

        for_projections + for_attention + for_norms + for_gate
    }

    /// Its settings, as they are shown.
    fn detail(&self) -> String {
        let Heads { query, key_value, window, .. } = self.heads;
        let mut parts = vec![format!("{query} heads")];
        if key_value != query {
            parts.push(format!("{key_value} for keys and values"));
        }
        if let Some(window) = window {
            parts.push(format!("sliding window {window}"));
        }
        if self.options.has_output_gate {
            parts.push("output gate".into());
        }
        if self.options.sinks.is_some() {
            parts.push("attention sinks".into());
        }
        if self.takes_keys() {
            parts.push("reuses an earlier layer's keys and values".into());
        }
        parts.join(", ")
    }
}

impl Module for Attention {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let (tokens, _) = x.dims2()?;
        let packing = cx.packing(tokens);

        let mut projected = self.project(x, cx)?;
        self.normalise(&mut projected, cx)?;
        self.rotate(&mut projected, &packing, cx)?;

        let queries = self.grow_queries(projected.queries, &packing, cx)?;
        let keys_and_values = match projected.keys_and_values {
            Some(new) => self.store_keys_and_values(new, cx)?,
            None => self.shared_keys_and_values(cx)?,
        };
        let sinks = self.options.sinks.as_ref().map(Parameter::operand).transpose()?;
        let mut attended = cx.attention(&queries, &keys_and_values, self.heads, sinks.as_ref(), &packing)?;

        if let Some(gate) = projected.gate {
            let weights = cx.tape.activate(Activation::Sigmoid, &gate, None)?;
            attended = cx.tape.multiply(&attended, &weights)?;
        }

        let output_child = self.projections.len() + self.norms.len();
        cx.run(output_child, &*self.output, &attended)
    }

    fn describe(&self) -> Description {
        Description::new("Attention")
            .path(&self.path)
            .detail(self.detail())
            .widths(self.width, self.width)
            .with_saved_activations(self.saved_activations())
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Attention {
                heads: self.heads,
                rope: self.rope.as_ref().map(|rope| rope.settings),
                options: self.options_hash(),
            })
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.options.sinks.as_slice().to_vec()
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        let mut children: Vec<Arc<dyn Module>> = Vec::new();
        for projection in &self.projections {
            children.push(projection.clone());
        }
        for norm in &self.norms {
            children.push(norm.clone());
        }
        children.push(self.output.clone());
        children
    }
}

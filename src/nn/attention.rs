//! Causal self-attention, with grouped queries, rotary positions, norms on q and k, and a sliding window as options.
//!
//! The projections and norms are child modules, so adapters attach to them by their paths. The attention itself is one
//! operation of the tape.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Activation, Linear, Norm, Rope, norm::FixedNorm};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Module, Operation, Parameter, Reach, SharedValue, hash_of},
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
    /// With (β, n), the query at position p is multiplied by 1 + β·ln(1 + ⌊p / n⌋).
    pub query_growth: Option<(f32, usize)>,
    pub sharing: KvSharing,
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

/// The names under which the attention at `path` shares its keys and its values.
fn shared_names(path: &str) -> [SharedValue; 2] {
    [SharedValue::Keys(path.into()), SharedValue::Values(path.into())]
}

impl Attention {
    /// `heads` heads that share the width, with rotary positions and no biases.
    pub fn new(path: impl Into<String>, width: usize, heads: usize) -> Result<Self> {
        if heads == 0 || width == 0 || !width.is_multiple_of(heads.saturating_mul(2)) {
            bail!("a width of {width} cannot be split into {heads} heads of an even size, which rotary positions need");
        }
        let (path, size) = (path.into(), width / heads);
        let linear = |name: &str| Linear::new(format!("{path}.{name}_proj"), width, width).bias(false);
        Self::of(AttentionSpec {
            heads: Heads { query: heads, key_value: heads, size, scale: (size as f32).sqrt().recip(), window: None },
            rope: Some(Rope::new(10_000.0, size)),
            projections: ["q", "k", "v"].map(linear).into(),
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
        if heads.size == 0 || heads.size % 2 == 1 && rope.is_some() || heads.window == Some(0) {
            bail!("attention needs an even head size and a window of at least 1");
        }
        let width = output.widths().1;
        let (projections, norms) =
            (projections.into_iter().map(Arc::new).collect(), norms.into_iter().map(Arc::new).collect());
        let value_norm = options.value_norm.map(|epsilon| FixedNorm::rms(heads.size, epsilon));
        Ok(Self { path, width, heads, rope, projections, norms, value_norm, output: output.into(), options })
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

    /// How many values it keeps in a cache for each token.
    pub(crate) fn cached_values(&self) -> usize {
        if self.takes_keys() { 0 } else { 2 * self.heads.key_value * self.heads.size }
    }

    /// Whether it uses another layer's keys and values.
    pub(crate) fn takes_keys(&self) -> bool {
        matches!(self.options.sharing, KvSharing::Takes(_))
    }

    /// Multiplies each query by the factor for its position.
    fn grow_queries(&self, q: Tensor, packing: &Packing, cx: &mut Context) -> Result<Tensor> {
        let Some((beta, period)) =
            self.options.query_growth.filter(|(_, period)| packing.positions().any(|at| at >= *period))
        else {
            return Ok(q);
        };
        let factors = packing.positions().map(|position| 1.0 + beta * ((position / period) as f32).ln_1p());
        cx.tape.multiply(&q, &Tensor::from_iter(factors, q.device())?.unsqueeze(1)?.to_dtype(q.dtype())?)
    }

    /// The keys and values of all the tokens so far, given those of the new tokens if the layer has its own.
    fn keys_and_values(&self, own: Option<[Tensor; 2]>, cx: &mut Context) -> Result<[Tensor; 2]> {
        let Some([k, v]) = own else {
            let source = if let KvSharing::Takes(source) = &self.options.sharing { source } else { &self.path };
            let [keys, values] = shared_names(source);
            return Ok([cx.shared(&keys)?, cx.shared(&values)?]);
        };
        let v = self.value_norm.as_ref().map_or(Ok(v.clone()), |norm| norm.apply(&v, cx))?;
        let both = cx.update_kv_cache([k, v])?;
        if self.options.sharing == KvSharing::Gives {
            shared_names(&self.path).into_iter().zip(both.clone()).for_each(|(name, value)| cx.share(name, value));
        }
        Ok(both)
    }

    /// A hash of the options, if there are any. Sinks are known by their parameter.
    fn options_hash(&self) -> Option<Key> {
        let AttentionOptions { has_output_gate, value_norm, query_growth, sharing, .. } = &self.options;
        let (beta, period) = query_growth.unwrap_or_default();
        let numbers = [f32::from(*has_output_gate), value_norm.unwrap_or(0.0), beta, period as f32];
        let source = if let KvSharing::Takes(source) = sharing { source } else { "" };
        (numbers != [0.0; 4] || !source.is_empty()).then(|| hash_of(numbers).named(source))
    }
}

impl Module for Attention {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let heads = self.heads;
        let packing = cx.packing(x.dims2()?.0);
        let mut qk = Linear::forward_all(&self.projections, x, cx)?;
        if qk.len() == 1 && !self.takes_keys() {
            qk = cx.tape.split(&qk[0], &[heads.query, heads.key_value, heads.key_value].map(|n| n * heads.size))?;
        }
        let v = qk[1..].last().cloned();
        qk.truncate(2);
        let mut gate = None;
        if self.options.has_output_gate {
            let halves = cx.tape.split(&qk[0], &[heads.size; 2])?;
            (qk[0], gate) = (halves[0].clone(), Some(halves[1].clone()));
        }
        for (index, norm) in self.norms.iter().enumerate() {
            qk[index] = cx.run(self.projections.len() + index, &**norm, &qk[index])?;
        }
        if let Some(rope) = &self.rope {
            let angles = rope.angles(heads.size, &packing, cx)?;
            qk = cx.tape.rope(&qk, &angles)?;
        }
        let q = self.grow_queries(qk.remove(0), &packing, cx)?;
        let [k, v] = self.keys_and_values(qk.pop().zip(v).map(Into::into), cx)?;
        let sinks = self.options.sinks.as_ref().map(Parameter::operand).transpose()?;
        let mut attended = cx.attention([&q, &k, &v], heads, sinks.as_ref(), &packing)?;
        if let Some(gate) = gate {
            let gate = cx.tape.activate(Activation::Sigmoid, &gate, None)?;
            attended = cx.tape.multiply(&attended, &gate)?;
        }
        cx.run(self.projections.len() + self.norms.len(), &*self.output, &attended)
    }

    fn describe(&self) -> Description {
        let Heads { query, key_value, window, size, .. } = self.heads;
        let for_gate = if self.options.has_output_gate { 3 * query * size } else { 0 };
        let saved_activations =
            self.width + (2 + usize::from(!self.norms.is_empty())) * (query + key_value) * size + for_gate;
        let mut detail = format!("{query} heads");
        if key_value != query {
            detail.push_str(&format!(", {key_value} for keys and values"));
        }
        detail.extend(window.map(|window| format!(", sliding window {window}")));
        let features = [
            (self.options.has_output_gate, ", output gate"),
            (self.options.sinks.is_some(), ", attention sinks"),
            (self.takes_keys(), ", reuses an earlier layer's keys and values"),
        ];
        detail.extend(features.into_iter().filter(|(has, _)| *has).map(|(_, text)| text));
        Description::new("Attention")
            .path(&self.path)
            .detail(detail)
            .widths(self.width, self.width)
            .with_saved_activations(saved_activations)
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Attention {
                heads: self.heads,
                rope: self.rope.as_ref().map(|rope| rope.settings),
                options: self.options_hash(),
            })
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.options.sinks.iter().cloned().collect()
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        let projections = self.projections.iter().map(|linear| linear.clone() as Arc<dyn Module>);
        let norms = self.norms.iter().map(|norm| norm.clone() as Arc<dyn Module>);
        projections.chain(norms).chain([self.output.clone() as Arc<dyn Module>]).collect()
    }
}

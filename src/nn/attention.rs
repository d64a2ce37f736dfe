//! Causal self-attention, with grouped queries, rotary positions, norms on q and k, and a sliding window as options.
//!
//! The projections and norms are child modules, so adapters attach to them by their paths. The attention itself is one
//! operation of the tape.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Linear, Norm, Rope};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Module, Operation, Reach},
    ops::Heads,
};

/// Causal self-attention over `[tokens, width]`. Outside a packed batch, the tokens are one sequence.
pub struct Attention {
    path: String,
    width: usize,
    heads: Heads,
    rope: Option<Rope>,
    /// q, k and v, or one that gives them side by side. As children, they come before the norms and the output.
    projections: Vec<Arc<Linear>>,
    /// The norms that are applied to each head of q and of k. Empty if the model has none.
    norms: Vec<Arc<Norm>>,
    output: Arc<Linear>,
}

/// The linear layers that give the queries, keys and values.
pub enum Projections {
    /// q, k and v.
    Separate([Linear; 3]),
    /// One layer whose output is q, k and v side by side.
    Fused(Box<Linear>),
}

/// The parts from which a model family assembles an [`Attention`].
pub struct AttentionSpec {
    pub path: String,
    pub heads: Heads,
    pub rope: Option<Rope>,
    pub projections: Projections,
    /// The norms that are applied to each head of q and of k.
    pub norms: Option<[Norm; 2]>,
    pub output: Linear,
}

impl Attention {
    /// `heads` heads that share the width, with rotary positions and no biases.
    pub fn new(path: impl Into<String>, width: usize, heads: usize) -> Result<Self> {
        if heads == 0 || width == 0 || !width.is_multiple_of(heads.saturating_mul(2)) {
            bail!("a width of {width} does not divide into {heads} heads of an even size");
        }
        let (path, size) = (path.into(), width / heads);
        let linear = |name: &str| Linear::new(format!("{path}.{name}_proj"), width, width).bias(false);
        Self::of(AttentionSpec {
            heads: Heads { query: heads, key_value: heads, size, scale: (size as f32).sqrt().recip(), window: None },
            rope: Some(Rope::new(10_000.0, size)),
            projections: Projections::Separate(["q", "k", "v"].map(linear)),
            norms: None,
            output: linear("o"),
            path,
        })
    }

    /// Assembles the module, and checks that its numbers of heads, head size and window are possible.
    pub(crate) fn of(spec: AttentionSpec) -> Result<Self> {
        let AttentionSpec { path, heads, rope, projections, norms, output } = spec;
        if heads.key_value == 0 || !heads.query.is_multiple_of(heads.key_value) {
            bail!("{} query heads cannot share {} key and value heads evenly", heads.query, heads.key_value);
        }
        if heads.size == 0 || heads.size % 2 == 1 && rope.is_some() || heads.window == Some(0) {
            bail!("attention needs an even head size and a window of at least 1");
        }
        let width = output.widths().1;
        let projections = match projections {
            Projections::Separate(linears) => linears.map(Arc::new).into(),
            Projections::Fused(linear) => vec![linear.into()],
        };
        let norms = norms.into_iter().flatten().map(Arc::new).collect();
        Ok(Self { path, width, heads, rope, projections, norms, output: output.into() })
    }
}

impl Module for Attention {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let heads = self.heads;
        let packing = cx.packing(x.dims2()?.0);
        let mut qkv = Linear::forward_all(&self.projections, x, cx)?;
        if let [fused] = &qkv[..] {
            qkv = cx.tape.split(fused, &[heads.query, heads.key_value, heads.key_value].map(|n| n * heads.size))?;
        }
        for (index, norm) in self.norms.iter().enumerate() {
            qkv[index] = cx.run(self.projections.len() + index, &**norm, &qkv[index])?;
        }
        if let Some(Rope { frequencies, .. }) = &self.rope {
            let angles = cx.angles(frequencies, &packing)?;
            [qkv[0], qkv[1]] = cx.tape.rope([&qkv[0], &qkv[1]], &angles)?;
        }
        let k = cx.extend_kv_cache(packing.past(), qkv[1].clone())?;
        let v = cx.extend_kv_cache(packing.past(), qkv[2].clone())?;
        let attended = cx.tape.attention([&qkv[0], &k, &v], heads, &packing)?;
        cx.run(self.projections.len() + self.norms.len(), &*self.output, &attended)
    }

    fn describe(&self) -> Description {
        let Heads { query, key_value, window, size, .. } = self.heads;
        let saved_activations = self.width + (2 + usize::from(!self.norms.is_empty())) * (query + key_value) * size;
        let mut detail = format!("{query} heads");
        if key_value != query {
            detail.push_str(&format!(" on {key_value}"));
        }
        detail.extend(window.map(|window| format!(", window {window}")));
        Description::new("Attention")
            .path(&self.path)
            .detail(detail)
            .widths(self.width, self.width)
            .with_saved_activations(saved_activations)
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Attention {
                heads: self.heads,
                rope: self.rope.as_ref().map(|rope| rope.settings),
            })
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        let projections = self.projections.iter().map(|linear| linear.clone() as Arc<dyn Module>);
        let norms = self.norms.iter().map(|norm| norm.clone() as Arc<dyn Module>);
        projections.chain(norms).chain([self.output.clone() as Arc<dyn Module>]).collect()
    }
}

//! The building blocks that the model families share. Every module gets the path that it has in transformers.

use std::sync::Arc;

use super::{Config, config::LayerType, size};
use crate::{
    error::{Result, bail},
    graph::{FlowBuilder, Graph, IntoModule, Module},
    nn::{Attention, AttentionOptions, AttentionSpec, Embedding, ExpertLinear, Experts, Linear, Mlp, Norm},
    ops::{Glu, Heads},
    sequence,
};

/// The prefix of the layers' paths in Llama and its relatives.
pub const LAYERS: &str = "model.layers";

/// Builds the modules of one transformer layer.
#[derive(Clone)]
pub struct Layer<'a> {
    pub config: &'a Config,
    pub index: usize,
    pub path: String,
}

impl Layer<'_> {
    /// The full path of this layer's module `name`.
    pub fn path(&self, name: &str) -> String {
        format!("{}.{name}", self.path)
    }

    /// An empty graph for this layer.
    pub fn flow(&self) -> FlowBuilder {
        FlowBuilder::new().path(&self.path).layer()
    }

    /// An RMSNorm over the hidden size.
    pub fn norm(&self, name: &str) -> Norm {
        Norm::rms(self.path(name), self.config.hidden_size, self.config.rms_norm_eps)
    }

    /// The RMSNorms that are applied to each head of q and of k.
    pub fn head_norms(&self) -> Vec<Norm> {
        ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|name| Norm::rms(self.path(name), self.config.head_size(), self.config.rms_norm_eps))
            .into()
    }

    pub fn linear(&self, name: &str, input: usize, output: usize, bias: bool) -> Linear {
        Linear::new(self.path(name), input, output).bias(bias)
    }

    /// The attention heads' counts, size and scale, with an optional sliding `window`.
    pub fn heads(&self, window: Option<usize>) -> Result<Heads> {
        let query = self.config.num_attention_heads;
        let head_size = self.config.head_size();
        let key_value = size("`num_key_value_heads`", self.config.num_key_value_heads.or(Some(query)))?;
        Ok(Heads { query, key_value, size: head_size, scale: (head_size as f32).sqrt().recip(), window })
    }

    /// Grouped-query attention with RoPE. `biases` says whether q, k and v have a bias, and whether the output has one.
    pub fn attention(&self, window: Option<usize>, biases: (bool, bool)) -> Result<AttentionSpec> {
        if self.config.is(self.index, LayerType::Recurrent, false) {
            bail!(
                "`layer_types` has a kind of layer that this family lacks; it has full_attention and sliding_attention"
            );
        }
        let heads = self.heads(window)?;
        let width = self.config.hidden_size;
        let projections = [("q", heads.query), ("k", heads.key_value), ("v", heads.key_value)]
            .map(|(name, count)| self.linear(&format!("self_attn.{name}_proj"), width, count * heads.size, biases.0));
        Ok(AttentionSpec {
            path: self.path("self_attn"),
            heads,
            rope: Some(self.config.rope(window.is_some())?),
            projections: projections.into(),
            norms: Vec::new(),
            options: AttentionOptions::default(),
            output: self.linear("self_attn.o_proj", heads.query * heads.size, width, biases.1),
        })
    }

    /// The MLP `down(activation(gate(x)) · up(x))`.
    pub fn gated_mlp(&self) -> Result<Mlp> {
        self.gated_mlp_at("mlp", self.config.inner_size()?)
    }

    /// A gated MLP with this name and intermediate size.
    pub fn gated_mlp_at(&self, name: &str, inner: usize) -> Result<Mlp> {
        let width = self.config.hidden_size;
        let linears =
            [("gate", width, inner), ("up", width, inner), ("down", inner, width)].map(|(part, input, output)| {
                self.linear(&format!("{name}.{part}_proj"), input, output, self.config.mlp_bias)
            });
        Ok(Mlp::of(self.path(name), linears, self.config.activation()?))
    }

    /// A gated MLP whose gate and up projections are one linear layer, given the names of its two layers.
    pub fn fused_mlp(&self, name: &str, [first, last]: [&str; 2], inner: usize) -> Result<Mlp> {
        let width = self.config.hidden_size;
        let linear = |part, input, output| self.linear(&format!("{name}.{part}"), input, output, false);
        Ok(Mlp::of(
            self.path(name),
            [linear(first, width, 2 * inner), linear(last, inner, width)],
            self.config.activation()?,
        ))
    }

    /// Routed experts whose weights sum to 1, given the names of the whole, of its router and of its experts.
    pub fn experts(&self, [name, router, experts]: [&str; 3], inner: usize, has_biases: bool) -> Result<Experts> {
        let (width, count) = (self.config.hidden_size, size("`num_experts`", self.config.num_experts)?);
        let per_token = size("`num_experts_per_tok`", self.config.num_experts_per_tok)?;
        if per_token > count {
            bail!("`num_experts_per_tok` is {per_token}, and there are {count} experts");
        }
        let linear = |part, output, input| {
            ExpertLinear::new(self.path(&format!("{experts}.{part}")), [count, output, input], has_biases).into()
        };
        Ok(Experts {
            path: self.path(name),
            router: Arc::new(self.linear(router, width, count, has_biases).routing()),
            per_token,
            is_normalized: true,
            scales: None,
            gate_up: linear("gate_up_proj", 2 * inner, width),
            glu: Glu::Halves(self.config.activation()?),
            down: linear("down_proj", width, inner),
            norm: None,
        })
    }

    /// The pre-norm layer of Llama and its relatives.
    pub fn pre_norm(&self, attention: AttentionSpec, mlp: impl IntoModule) -> Result<Graph> {
        self.flow()
            .also(sequence![self.norm("input_layernorm"), Attention::of(attention)?])
            .also(sequence![self.norm("post_attention_layernorm"), mlp])
            .build()
    }
}

/// The modules outside the layers: the token embedding, any learned positions, and the final norm.
pub struct OuterModules {
    pub embedding: Embedding,
    pub positions: Option<Arc<dyn Module>>,
    pub norm: Norm,
    /// A factor on the logits.
    pub logit_scale: Option<f32>,
}

impl OuterModules {
    pub fn llama(config: &Config) -> Self {
        let embedding = Embedding::new(config.path("embed_tokens"), config.vocab_size, config.hidden_size);
        Self {
            embedding,
            positions: None,
            norm: Norm::rms(config.path("norm"), config.hidden_size, config.rms_norm_eps),
            logit_scale: None,
        }
    }

    /// Builds the whole model: embedding, layers, final norm and head. `layer` builds each layer.
    pub fn build_model(self, label: &str, config: &Config, layer: impl Fn(&Layer) -> Result<Graph>) -> Result<Graph> {
        let head = match config.tie_word_embeddings {
            true => Linear::tied("lm_head", self.embedding.weight().clone()),
            false => Linear::new("lm_head", config.hidden_size, config.vocab_size).bias(false),
        };
        let mut flow = FlowBuilder::from(self.embedding).label(label);
        flow = self.positions.into_iter().fold(flow, FlowBuilder::also).tag("embedded");
        for index in 0..config.num_hidden_layers {
            flow = flow
                .through(layer(&Layer { config, index, path: format!("{}.{index}", config.layers) })?.into_module());
        }
        flow.through(self.norm)
            .tag("hidden")
            .through(head.with_logits(self.logit_scale, config.final_logit_softcapping))
            .build()
    }
}

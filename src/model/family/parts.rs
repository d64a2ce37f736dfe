//! The building blocks that the model families share. Every module gets the path that it has in transformers.

use std::sync::Arc;

use super::{Config, size};
use crate::{
    error::Result,
    graph::{FlowBuilder, Graph, IntoModule},
    nn::{Attention, AttentionSpec, Embedding, Linear, Mlp, Norm, Projections},
    ops::Heads,
    sequence,
};

/// The prefix of the layers' paths in Llama and its relatives.
pub const LAYERS: &str = "model.layers";

/// Builds the modules of one transformer layer.
pub struct Layer<'a> {
    pub config: &'a Config,
    pub index: usize,
    path: String,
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
    pub fn head_norms(&self) -> [Norm; 2] {
        ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|name| Norm::rms(self.path(name), self.config.head_size(), self.config.rms_norm_eps))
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
        let heads = self.heads(window)?;
        let width = self.config.hidden_size;
        let projections = [("q", heads.query), ("k", heads.key_value), ("v", heads.key_value)]
            .map(|(name, count)| self.linear(&format!("self_attn.{name}_proj"), width, count * heads.size, biases.0));
        Ok(AttentionSpec {
            path: self.path("self_attn"),
            heads,
            rope: Some(self.config.rope(window.is_some())?),
            projections: Projections::Separate(projections),
            norms: None,
            output: self.linear("self_attn.o_proj", heads.query * heads.size, width, biases.1),
        })
    }

    /// The MLP `down(activation(gate(x)) · up(x))`.
    pub fn gated_mlp(&self) -> Result<Mlp> {
        let width = self.config.hidden_size;
        let inner = self.config.inner_size()?;
        let linears = [("gate", width, inner), ("up", width, inner), ("down", inner, width)]
            .map(|(name, input, output)| self.linear(&format!("mlp.{name}_proj"), input, output, self.config.mlp_bias));
        Ok(Mlp::of(self.path("mlp"), linears, self.config.activation()?))
    }

    /// The pre-norm layer of Llama and its relatives.
    pub fn pre_norm(&self, attention: AttentionSpec, mlp: Mlp) -> Result<Graph> {
        self.flow()
            .also(sequence![self.norm("input_layernorm"), Attention::of(attention)?])
            .also(sequence![self.norm("post_attention_layernorm"), mlp])
            .build()
    }
}

/// The modules outside the layers: the token embedding, any learned positions, and the final norm.
pub struct OuterModules {
    pub embedding: Embedding,
    pub positions: Option<Arc<dyn crate::graph::Module>>,
    pub norm: Norm,
}

impl OuterModules {
    pub fn llama(config: &Config) -> Self {
        let embedding = Embedding::new("model.embed_tokens", config.vocab_size, config.hidden_size);
        Self { embedding, positions: None, norm: Norm::rms("model.norm", config.hidden_size, config.rms_norm_eps) }
    }

    /// Builds the whole model: embedding, layers, final norm and head. `layers` is the prefix of the layers' paths, and
    /// `layer` builds each one.
    pub fn build_model(
        self,
        label: &str,
        config: &Config,
        layers: &str,
        layer: impl Fn(&Layer) -> Result<Graph>,
    ) -> Result<Graph> {
        let head = match config.tie_word_embeddings {
            true => Linear::tied("lm_head", self.embedding.weight().clone()),
            false => Linear::new("lm_head", config.hidden_size, config.vocab_size).bias(false),
        };
        let mut flow = FlowBuilder::from(self.embedding).label(label);
        flow = self.positions.into_iter().fold(flow, FlowBuilder::also).tag("embedded");
        for index in 0..config.num_hidden_layers {
            flow = flow.through(layer(&Layer { config, index, path: format!("{layers}.{index}") })?.into_module());
        }
        flow.through(self.norm).tag("hidden").through(head).build()
    }
}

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

/// Which of attention's projections have a bias.
#[derive(Clone, Copy, PartialEq)]
pub enum Biases {
    /// All or none, as the config's `attention_bias` says.
    AsConfigured,
    /// Those of q, k and v, and not that of the output.
    Qkv,
    None,
}

/// A family's names for the parts of its routed experts, and whether those have biases.
pub struct ExpertsForm {
    /// The name of the whole module.
    pub name: &'static str,
    pub router: &'static str,
    pub experts: &'static str,
    pub has_biases: bool,
}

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
        let norm = |name| Norm::rms(self.path(name), self.config.head_size(), self.config.rms_norm_eps);
        vec![norm("self_attn.q_norm"), norm("self_attn.k_norm")]
    }

    /// A linear layer, which has a bias unless [`Linear::bias`] takes it away.
    pub fn linear(&self, name: &str, input: usize, output: usize) -> Linear {
        Linear::new(self.path(name), input, output)
    }

    pub fn linear_without_bias(&self, name: &str, input: usize, output: usize) -> Linear {
        self.linear(name, input, output).bias(false)
    }

    /// The attention heads' counts, size and scale, with an optional sliding `window`.
    pub fn heads(&self, window: Option<usize>) -> Result<Heads> {
        let query = self.config.num_attention_heads;
        let head_size = self.config.head_size();
        let key_value = size("`num_key_value_heads`", self.config.num_key_value_heads.or(Some(query)))?;
        Ok(Heads { query, key_value, size: head_size, scale: (head_size as f32).sqrt().recip(), window })
    }

    /// Grouped-query attention with RoPE.
    pub fn attention(&self, window: Option<usize>, biases: Biases) -> Result<AttentionSpec> {
        if self.config.layer_type(self.index, LayerType::Full) == LayerType::Recurrent {
            bail!(
                "`layer_types` has a kind of layer that this family lacks; it has full_attention and sliding_attention"
            );
        }

        let heads = self.heads(window)?;
        let layer_type = if window.is_some() { LayerType::Sliding } else { LayerType::Full };
        let rope = self.config.rope(layer_type)?;

        let has_output_bias = biases == Biases::AsConfigured && self.config.attention_bias;
        // The output has a bias only if the config gives one to all four projections.
        let has_qkv_bias = biases == Biases::Qkv || has_output_bias;
        let width = self.config.hidden_size;
        let query_width = heads.query * heads.size;
        let key_value_width = heads.key_value * heads.size;

        Ok(AttentionSpec {
            path: self.path("self_attn"),
            heads,
            rope: Some(rope),
            projections: vec![
                self.linear("self_attn.q_proj", width, query_width).bias(has_qkv_bias),
                self.linear("self_attn.k_proj", width, key_value_width).bias(has_qkv_bias),
                self.linear("self_attn.v_proj", width, key_value_width).bias(has_qkv_bias),
            ],
            norms: Vec::new(),
            options: AttentionOptions::default(),
            output: self.linear("self_attn.o_proj", query_width, width).bias(has_output_bias),
        })
    }

    /// The MLP `down(activation(gate(x)) · up(x))`.
    pub fn gated_mlp(&self) -> Result<Mlp> {
        self.gated_mlp_at("mlp", self.config.inner_size()?)
    }

    /// A gated MLP with this name and intermediate size.
    pub fn gated_mlp_at(&self, name: &str, inner: usize) -> Result<Mlp> {
        let width = self.config.hidden_size;
        let has_bias = self.config.mlp_bias;
        let gate = self.linear(&format!("{name}.gate_proj"), width, inner).bias(has_bias);
        let up = self.linear(&format!("{name}.up_proj"), width, inner).bias(has_bias);
        let down = self.linear(&format!("{name}.down_proj"), inner, width).bias(has_bias);
        Ok(Mlp::of(self.path(name), [gate, up, down], self.config.activation()?))
    }

    /// A gated MLP whose gate and up projections are one linear layer, given its name and those of its two layers.
    pub fn fused_mlp(&self, name: &str, gate_up: &str, down: &str, inner: usize) -> Result<Mlp> {
        let width = self.config.hidden_size;
        let gate_up = self.linear_without_bias(&format!("{name}.{gate_up}"), width, 2 * inner);
        let down = self.linear_without_bias(&format!("{name}.{down}"), inner, width);
        Ok(Mlp::of(self.path(name), [gate_up, down], self.config.activation()?))
    }

    /// Routed experts whose weights sum to 1.
    pub fn experts(&self, form: &ExpertsForm, inner: usize) -> Result<Experts> {
        let expert_count = size("`num_experts`", self.config.num_experts)?;
        let per_token = size("`num_experts_per_tok`", self.config.num_experts_per_tok)?;
        if per_token > expert_count {
            bail!("`num_experts_per_tok` is {per_token}, and there are {expert_count} experts");
        }

        let width = self.config.hidden_size;
        let experts_path = self.path(form.experts);
        let router = self.linear(form.router, width, expert_count).bias(form.has_biases).routing();
        let gate_up = ExpertLinear::new(
            format!("{experts_path}.gate_up_proj"),
            [expert_count, 2 * inner, width],
            form.has_biases,
        );
        let down =
            ExpertLinear::new(format!("{experts_path}.down_proj"), [expert_count, width, inner], form.has_biases);

        Ok(Experts {
            path: self.path(form.name),
            router: Arc::new(router),
            per_token,
            is_normalized: true,
            scales: None,
            gate_up: gate_up.into(),
            glu: Glu::Halves(self.config.activation()?),
            down: down.into(),
            norm: None,
        })
    }

    /// The pre-norm layer of Llama and its relatives. Each `also` is a residual connection: x + module(x).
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

    /// Builds the whole model: embedding, layers, final norm and head.
    pub fn build_model(
        self,
        label: &str,
        config: &Config,
        build_layer: impl Fn(&Layer) -> Result<Graph>,
    ) -> Result<Graph> {
        let head = if config.tie_word_embeddings {
            Linear::tied("lm_head", self.embedding.weight().clone())
        } else {
            Linear::new("lm_head", config.hidden_size, config.vocab_size).bias(false)
        };
        let head = head.with_logits(self.logit_scale, config.final_logit_softcapping);

        let mut flow = FlowBuilder::from(self.embedding).label(label);
        if let Some(positions) = self.positions {
            flow = flow.also(positions);
        }
        flow = flow.tag("embedded");

        for index in 0..config.num_hidden_layers {
            let layer = Layer { config, index, path: format!("{}.{index}", config.layer_prefix) };
            flow = flow.through(build_layer(&layer)?);
        }

        flow.through(self.norm).tag("hidden").through(head).build()
    }
}

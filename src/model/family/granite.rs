//! Granite: Llama with factors on its embedding, scores, residual branches and logits. Granite 4's hybrid type may also
//! have Mamba2 layers, experts, and no rotary positions.

use serde::Deserialize;

use super::{
    Config, Family, Layout,
    config::{LayerType, Size},
    llama,
    parts::{Layer, OuterModules},
    size,
};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, bail, input_error},
    graph::{FlowBuilder, Graph, IntoModule, Merge},
    modules,
    nn::{Attention, Mamba2, RecurrentSpec, Scale},
    ops::ScanHeads,
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "granite",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000,
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
        "num_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2,
        "mamba_conv_bias": true, "mamba_proj_bias": false
    }"#,
    build,
    gguf: GgufArchitecture::permuted("granite"),
    ..llama::FAMILY
};

pub const HYBRID: Family = Family {
    model_type: "granitemoehybrid",
    build: build_hybrid,
    gguf: GgufArchitecture::permuted("granitehybrid"),
    layout: Layout {
        renames: &[
            ("experts.gate_up_proj", "input_linear.weight"),
            ("experts.down_proj", "output_linear.weight"),
            ("router.weight", "router.layer.weight"),
        ],
        ..Layout::PLAIN
    },
    ..FAMILY
};

#[derive(Deserialize)]
struct Keys {
    embedding_multiplier: f64,
    attention_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
    position_embedding_type: Option<String>,
    shared_intermediate_size: Size,
    mamba_n_heads: Size,
    mamba_n_groups: Size,
    mamba_d_state: Size,
    mamba_d_conv: Size,
    mamba_expand: Size,
    mamba_conv_bias: bool,
    mamba_proj_bias: bool,
    /// An infinite limit is written as an object.
    time_step_limit: Option<(f32, serde_json::Value)>,
}

impl Keys {
    fn outer(&self, config: &Config) -> OuterModules {
        let outer = OuterModules::llama(config);
        OuterModules {
            embedding: outer.embedding.scaled(self.embedding_multiplier),
            logit_scale: Some(self.logits_scaling.recip()),
            ..outer
        }
    }

    fn attention(&self, layer: &Layer, has_rope: bool) -> Result<Attention> {
        let mut spec = layer.attention(None, (layer.config.attention_bias, layer.config.attention_bias))?;
        (spec.heads.scale, spec.rope) = (self.attention_multiplier, spec.rope.filter(|_| has_rope));
        Attention::of(spec)
    }

    fn mamba(&self, layer: &Layer) -> Result<Mamba2> {
        let (width, value) = (layer.config.hidden_size, self.mamba_n_heads.0);
        let inner = size("`mamba_expand` times `hidden_size`", Some(self.mamba_expand.0 * width))?;
        if !inner.is_multiple_of(value) {
            bail!("`mamba_n_heads` is {value}, which does not divide the layer's {inner} values");
        }
        let limits =
            self.time_step_limit.as_ref().map(|(least, most)| (*least, most.as_f64().unwrap_or(f64::INFINITY) as f32));
        let limits = Some(limits.unwrap_or((0.0, f32::INFINITY))).filter(|(least, most)| least <= most);
        let spec = RecurrentSpec {
            path: layer.path("mamba"),
            width,
            heads: ScanHeads {
                key: self.mamba_n_groups.0,
                value,
                key_size: self.mamba_d_state.0,
                value_size: inner / value,
                is_delta_rule: false,
            },
            conv_size: self.mamba_d_conv.0,
            activation: layer.config.activation()?,
            epsilon: layer.config.rms_norm_eps,
        };
        Mamba2::new(
            spec,
            [self.mamba_conv_bias, self.mamba_proj_bias],
            limits.ok_or_else(|| input_error!("`time_step_limit` has its minimum above its maximum"))?,
        )
    }

    fn layer(&self, layer: &Layer, mixer: impl IntoModule, mlp: impl IntoModule) -> Result<Graph> {
        let scale = || Scale::Constant(self.residual_multiplier);
        layer
            .flow()
            .also(sequence![layer.norm("input_layernorm"), mixer, scale()])
            .also(sequence![layer.norm("post_attention_layernorm"), mlp, scale()])
            .build()
    }
}

fn build(config: &Config) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    keys.outer(config)
        .build_model("Granite", config, |layer| keys.layer(layer, keys.attention(layer, true), layer.gated_mlp()))
}

fn build_hybrid(config: &Config) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    keys.outer(config).build_model("Granite 4", config, |layer| {
        let mixer = match config.is(layer.index, LayerType::Recurrent, true) {
            true => keys.mamba(layer).into_module(),
            false => keys.attention(layer, keys.position_embedding_type.as_deref() == Some("rope")).into_module(),
        };
        let shared = layer.fused_mlp("shared_mlp", ["input_linear", "output_linear"], keys.shared_intermediate_size.0);
        if config.num_experts == Some(0) {
            return keys.layer(layer, mixer, shared);
        }
        let names = ["block_sparse_moe", "block_sparse_moe.router", "block_sparse_moe.experts"];
        let routed = layer.experts(names, config.inner_size()?, false);
        keys.layer(layer, mixer, FlowBuilder::new().split(modules![routed, shared]).merge(Merge::Add))
    })
}

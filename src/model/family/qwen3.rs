//! Qwen3, which is Llama with a norm on each head of q and k; its form with experts; and Qwen3-VL's text tower.

use serde::Deserialize;

use super::{
    Config, Family,
    config::Size,
    parts::{Layer, OuterModules},
    qwen2, size,
};
use crate::{
    adapter::GgufArchitecture,
    error::Result,
    graph::Graph,
    nn::{AttentionSpec, Experts},
};

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000, "head_dim": 128,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    build,
    gguf: GgufArchitecture::named("qwen3"),
    ..qwen2::FAMILY
};

/// For text, its three axes of rotary positions are equal, and so act as one.
pub const VL: Family = Family {
    model_type: "qwen3_vl_text",
    defaults: r#"{"rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 500000, "head_dim": 128}"#,
    gguf: GgufArchitecture::named("qwen3vl"),
    ..FAMILY
};

pub const MOE: Family = Family {
    model_type: "qwen3_moe",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000, "num_key_value_heads": 4,
        "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "decoder_sparse_step": 1, "norm_topk_prob": false
    }"#,
    build: build_sparse,
    gguf: GgufArchitecture::named("qwen3moe"),
    ..FAMILY
};

#[derive(Deserialize)]
struct SparseKeys {
    decoder_sparse_step: Size,
    mlp_only_layers: Option<Vec<usize>>,
    norm_topk_prob: bool,
}

fn attention(layer: &Layer, window: Option<usize>) -> Result<AttentionSpec> {
    let bias = layer.config.attention_bias;
    Ok(AttentionSpec { norms: layer.head_norms(), ..layer.attention(window, (bias, bias))? })
}

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Qwen3", config, |layer| {
        layer.pre_norm(attention(layer, qwen2::window(layer))?, layer.gated_mlp()?)
    })
}

fn build_sparse(config: &Config) -> Result<Graph> {
    let SparseKeys { decoder_sparse_step: Size(step), mlp_only_layers, norm_topk_prob } = config.keys()?;
    OuterModules::llama(config).build_model("Qwen3-MoE", config, |layer| {
        let attention = attention(layer, config.sliding_window.filter(|_| config.use_sliding_window))?;
        let is_dense = mlp_only_layers.iter().flatten().any(|&index| index == layer.index);
        if is_dense || config.num_experts == Some(0) || !(layer.index + 1).is_multiple_of(step) {
            return layer.pre_norm(attention, layer.gated_mlp()?);
        }
        let inner = size("`moe_intermediate_size`", config.moe_intermediate_size)?;
        let experts = layer.experts(["mlp", "mlp.gate", "mlp.experts"], inner, false)?;
        layer.pre_norm(attention, Experts { is_normalized: norm_topk_prob, ..experts })
    })
}

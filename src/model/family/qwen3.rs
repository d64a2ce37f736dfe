//! Qwen3, which is Llama with a norm on each head of q and k; its form with experts; and Qwen3-VL's text tower.

use serde::Deserialize;

use super::{
    Config, Family,
    config::{LOCAL_EXPERTS, Size},
    parts::{Biases, ExpertsForm, Layer, OuterModules},
    qwen2, size,
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph, nn::AttentionSpec};

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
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
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 500000, "head_dim": 128
    }"#,
    gguf: GgufArchitecture::named("qwen3vl"),
    ..FAMILY
};

pub const MOE: Family = Family {
    model_type: "qwen3_moe",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000,
        "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "decoder_sparse_step": 1, "norm_topk_prob": false
    }"#,
    aliases: &[LOCAL_EXPERTS],
    build: build_sparse,
    gguf: GgufArchitecture::named("qwen3moe"),
    ..FAMILY
};

const EXPERTS: ExpertsForm = ExpertsForm { name: "mlp", router: "mlp.gate", experts: "mlp.experts", has_biases: false };

#[derive(Deserialize)]
struct SparseKeys {
    decoder_sparse_step: Size,
    mlp_only_layers: Option<Vec<usize>>,
    norm_topk_prob: bool,
}

fn attention(layer: &Layer, window: Option<usize>) -> Result<AttentionSpec> {
    let mut spec = layer.attention(window, Biases::AsConfigured)?;
    spec.norms = layer.head_norms();
    Ok(spec)
}

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Qwen3", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let attention = attention(layer, qwen2::window(layer))?;
    layer.pre_norm(attention, layer.gated_mlp()?)
}

fn build_sparse(config: &Config) -> Result<Graph> {
    let keys = config.keys::<SparseKeys>()?;
    OuterModules::llama(config).build_model("Qwen3-MoE", config, |layer| build_sparse_layer(layer, &keys))
}

fn build_sparse_layer(layer: &Layer, keys: &SparseKeys) -> Result<Graph> {
    let config = layer.config;
    let window = if config.use_sliding_window { config.sliding_window } else { None };
    let attention = attention(layer, window)?;

    let is_mlp_only = keys.mlp_only_layers.as_ref().is_some_and(|layers| layers.contains(&layer.index));
    let is_on_step = (layer.index + 1).is_multiple_of(keys.decoder_sparse_step.get());
    let has_experts = is_on_step && !is_mlp_only && config.num_experts != Some(0);
    if !has_experts {
        return layer.pre_norm(attention, layer.gated_mlp()?);
    }

    let inner = size("`moe_intermediate_size`", config.moe_intermediate_size)?;
    let mut experts = layer.experts(&EXPERTS, inner)?;
    experts.is_normalized = keys.norm_topk_prob;
    layer.pre_norm(attention, experts)
}

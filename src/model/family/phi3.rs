//! Phi-3, 3.5 and 4-mini: Llama with q, k and v in one projection, and gate and up in another.

use super::{
    Config, Family,
    config::{LayerType, PARTIAL_ROTARY},
    llama,
    parts::{Biases, Layer, OuterModules},
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "phi3",
    defaults: r#"{
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 10000, "original_max_position_embeddings": 4096
    }"#,
    options: &[PARTIAL_ROTARY],
    build,
    gguf: GgufArchitecture::named("phi3"),
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Phi-3", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let config = layer.config;
    let window = config.window(layer.index, LayerType::Sliding);
    let mut attention = layer.attention(window, Biases::None)?;

    let heads = attention.heads;
    let qkv_width = (heads.query + 2 * heads.key_value) * heads.size;
    attention.projections = vec![layer.linear_without_bias("self_attn.qkv_proj", config.hidden_size, qkv_width)];

    let mlp = layer.fused_mlp("mlp", "gate_up_proj", "down_proj", config.inner_size()?)?;
    layer.pre_norm(attention, mlp)
}

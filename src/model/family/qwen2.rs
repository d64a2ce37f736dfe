//! Qwen2 and 2.5: Llama with biases on q, k and v.

use super::{
    Config, Family,
    config::LayerType,
    llama,
    parts::{Biases, Layer, OuterModules},
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    build,
    gguf: GgufArchitecture::named("qwen2"),
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Qwen2", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let attention = layer.attention(window(layer), Biases::Qkv)?;
    layer.pre_norm(attention, layer.gated_mlp()?)
}

/// A layer's sliding window. With `use_sliding_window`, the layers from `max_window_layers` on have one.
pub fn window(layer: &Layer) -> Option<usize> {
    let config = layer.config;
    if !config.use_sliding_window {
        return None;
    }

    let first_sliding = config.max_window_layers.unwrap_or(0);
    let default_type = if layer.index >= first_sliding { LayerType::Sliding } else { LayerType::Full };
    config.window(layer.index, default_type)
}

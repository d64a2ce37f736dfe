//! Qwen3: Llama with a norm on each head of q and k.

use super::{
    Config, Family,
    parts::{LAYERS, OuterModules},
    qwen2,
};
use crate::{error::Result, graph::Graph, nn::AttentionSpec};

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000, "head_dim": 128,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    build,
    gguf: "qwen3",
    ..qwen2::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Qwen3", config, LAYERS, |layer| {
        let attention = layer.attention(qwen2::window(layer), (config.attention_bias, config.attention_bias))?;
        layer.pre_norm(AttentionSpec { norms: Some(layer.head_norms()), ..attention }, layer.gated_mlp()?)
    })
}

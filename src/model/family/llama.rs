//! Llama 2 and 3, and SmolLM2.

use super::{
    Config, Family, Layout,
    parts::{Biases, LAYERS, Layer, OuterModules},
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "llama",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000
    }"#,
    aliases: &[],
    options: &[],
    build,
    layer_prefix: LAYERS,
    gguf: GgufArchitecture::permuted("llama"),
    layout: Layout::PLAIN,
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Llama", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let attention = layer.attention(None, Biases::AsConfigured)?;
    layer.pre_norm(attention, layer.gated_mlp()?)
}

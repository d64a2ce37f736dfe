//! Mistral and Ministral, which are Llama with a sliding window, and Ministral 3, which scales its queries by position.

use super::{
    Config, Family,
    config::LayerType,
    llama,
    parts::{Biases, Layer, OuterModules},
    rope_config::RopeKeys,
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000, "sliding_window": 4096
    }"#,
    build,
    ..llama::FAMILY
};

pub const MINISTRAL: Family = Family { model_type: "ministral", ..FAMILY };

pub const MINISTRAL_3: Family = Family {
    model_type: "ministral3",
    defaults: r#"{
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 34,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 10000, "head_dim": 128,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1000000, "factor": 16, "original_max_position_embeddings": 16384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1
        }
    }"#,
    build: build_ministral_3,
    gguf: GgufArchitecture::permuted("mistral3"),
    ..FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Mistral", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let window = layer.config.window(layer.index, LayerType::Sliding);
    let attention = layer.attention(window, Biases::None)?;
    layer.pre_norm(attention, layer.gated_mlp()?)
}

fn build_ministral_3(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Ministral 3", config, build_ministral_3_layer)
}

fn build_ministral_3_layer(layer: &Layer) -> Result<Graph> {
    let mut attention = layer.attention(layer.config.sliding_window, Biases::None)?;
    attention.options.query_growth = layer.config.keys::<RopeKeys>()?.query_growth()?;
    layer.pre_norm(attention, layer.gated_mlp()?)
}

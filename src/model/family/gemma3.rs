//! Gemma 3's text tower: norms on both sides of each block, and in most layers a sliding window and its own RoPE base.

use super::{
    Config, Family,
    config::{HIDDEN_ACTIVATION, LayerType, SOFT_CAP},
    llama,
    parts::{Biases, Layer, OuterModules},
};
use crate::{
    adapter::GgufArchitecture,
    error::Result,
    graph::Graph,
    nn::{Attention, Norm},
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "gemma3_text",
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "query_pre_attn_scalar": 256, "rope_theta": 1000000, "rope_local_base_freq": 10000,
        "sliding_window": 4096, "sliding_window_pattern": 6
    }"#,
    aliases: &[HIDDEN_ACTIVATION],
    options: &[SOFT_CAP],
    build,
    gguf: GgufArchitecture::named("gemma3"),
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    let mut outer = OuterModules::llama(config);
    outer.embedding = outer.embedding.scaled((config.hidden_size as f64).sqrt());
    outer.norm = outer.norm.plus_one();
    outer.build_model("Gemma 3", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let config = layer.config;
    let default_type = match config.sliding_window_pattern {
        Some(period) => LayerType::Sliding.with_full_every(period, layer.index),
        None => LayerType::Full,
    };

    let mut attention = layer.attention(config.window(layer.index, default_type), Biases::AsConfigured)?;
    attention.norms = layer.head_norms().into_iter().map(Norm::plus_one).collect();
    if let Some(scalar) = config.query_pre_attn_scalar {
        attention.heads.scale = scalar.sqrt().recip();
    }

    let norm = |name| layer.norm(name).plus_one();
    layer
        .flow()
        .also(sequence![norm("input_layernorm"), Attention::of(attention)?, norm("post_attention_layernorm")])
        .also(sequence![norm("pre_feedforward_layernorm"), layer.gated_mlp()?, norm("post_feedforward_layernorm")])
        .build()
}

//! Gemma 3's text tower: norms on both sides of each block, and in most layers a sliding window and its own RoPE base.

use super::{
    Config, Family,
    config::SOFT_CAP,
    llama,
    parts::{Layer, OuterModules},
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
        "rms_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "query_pre_attn_scalar": 256, "rope_theta": 1000000, "rope_local_base_freq": 10000,
        "sliding_window": 4096, "sliding_window_pattern": 6
    }"#,
    options: &[SOFT_CAP],
    build,
    gguf: GgufArchitecture::named("gemma3"),
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    let OuterModules { embedding, positions, norm, logit_scale } = OuterModules::llama(config);
    let outer = OuterModules {
        embedding: embedding.scaled((config.hidden_size as f64).sqrt()),
        positions,
        norm: norm.plus_one(),
        logit_scale,
    };
    outer.build_model("Gemma 3", config, layer)
}

fn layer(layer: &Layer) -> Result<Graph> {
    let config = layer.config;
    let norm = |name| layer.norm(name).plus_one();
    let is_sliding = config.sliding_window_pattern.is_some_and(|every| !(layer.index + 1).is_multiple_of(every));
    let mut attention =
        layer.attention(config.window(layer.index, is_sliding), (config.attention_bias, config.attention_bias))?;
    attention.norms = layer.head_norms().into_iter().map(Norm::plus_one).collect();
    attention.heads.scale = config.query_pre_attn_scalar.map_or(attention.heads.scale, |size| size.sqrt().recip());
    layer
        .flow()
        .also(sequence![norm("input_layernorm"), Attention::of(attention)?, norm("post_attention_layernorm")])
        .also(sequence![norm("pre_feedforward_layernorm"), layer.gated_mlp()?, norm("post_feedforward_layernorm")])
        .build()
}

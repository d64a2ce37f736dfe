//! OLMo 3: its norms come after each block, q and k are normalised as a whole, and most layers have a sliding window.

use super::{
    Config, Family,
    config::LayerType,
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
    model_type: "olmo3",
    // With a base frequency of their own, the sliding layers are left out of `rope_scaling`.
    defaults: r#"{
        "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 500000, "rope_local_base_freq": 500000,
        "sliding_window": 4096
    }"#,
    build,
    gguf: GgufArchitecture::named("olmo2"),
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("OLMo 3", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let config = layer.config;
    let window = config.window(layer.index, LayerType::Sliding.with_full_every(4, layer.index));
    let mut attention = layer.attention(window, Biases::AsConfigured)?;

    let heads = attention.heads;
    attention.norms = vec![
        Norm::rms(layer.path("self_attn.q_norm"), heads.query * heads.size, config.rms_norm_eps),
        Norm::rms(layer.path("self_attn.k_norm"), heads.key_value * heads.size, config.rms_norm_eps),
    ];

    layer
        .flow()
        .also(sequence![Attention::of(attention), layer.norm("post_attention_layernorm")])
        .also(sequence![layer.gated_mlp(), layer.norm("post_feedforward_layernorm")])
        .build()
}

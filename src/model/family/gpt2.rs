//! GPT-2, which has learned positions, layer norms and biases everywhere, and stores linear weights as `[in, out]`.

use std::sync::Arc;

use super::{
    Config, Family, Layout,
    config::Alias,
    parts::{Layer, OuterModules},
    size,
};
use crate::{
    adapter::GgufArchitecture,
    error::Result,
    graph::Graph,
    nn::{Attention, AttentionOptions, AttentionSpec, Embedding, Mlp, Norm, Positions},
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "gpt2",
    defaults: r#"{
        "vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "max_position_embeddings": 1024, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
        "tie_word_embeddings": true
    }"#,
    aliases: &[
        Alias { spelling: "n_embd", usual: "hidden_size" },
        Alias { spelling: "n_layer", usual: "num_hidden_layers" },
        Alias { spelling: "n_head", usual: "num_attention_heads" },
        Alias { spelling: "n_inner", usual: "intermediate_size" },
        Alias { spelling: "n_positions", usual: "max_position_embeddings" },
        Alias { spelling: "layer_norm_epsilon", usual: "rms_norm_eps" },
        Alias { spelling: "activation_function", usual: "hidden_act" },
    ],
    options: &[],
    build,
    layer_prefix: "transformer.h",
    gguf: GgufArchitecture::named("gpt2"),
    layout: Layout { fan_in_fan_out: true, ..Layout::PLAIN },
};

fn build(config: &Config) -> Result<Graph> {
    let width = config.hidden_size;
    let position_count = size("`n_positions`", config.max_position_embeddings)?;
    let positions = Positions(Embedding::new("transformer.wpe", position_count, width));

    let outer = OuterModules {
        embedding: Embedding::new("transformer.wte", config.vocab_size, width),
        positions: Some(Arc::new(positions)),
        norm: Norm::layer("transformer.ln_f", width, config.rms_norm_eps),
        logit_scale: None,
    };
    outer.build_model("GPT-2", config, build_layer)
}

fn build_layer(layer: &Layer) -> Result<Graph> {
    let config = layer.config;
    let width = config.hidden_size;
    let attention = Attention::of(AttentionSpec {
        path: layer.path("attn"),
        heads: layer.heads(None)?,
        rope: None,
        projections: vec![layer.linear("attn.c_attn", width, 3 * width)],
        norms: Vec::new(),
        options: AttentionOptions::default(),
        output: layer.linear("attn.c_proj", width, width),
    })?;

    let inner = config.intermediate_size.unwrap_or(4 * width);
    let up = layer.linear("mlp.c_fc", width, inner);
    let down = layer.linear("mlp.c_proj", inner, width);
    let mlp = Mlp::of(layer.path("mlp"), [up, down], config.activation()?);

    let norm = |name| Norm::layer(layer.path(name), width, config.rms_norm_eps);
    layer.flow().also(sequence![norm("ln_1"), attention]).also(sequence![norm("ln_2"), mlp]).build()
}

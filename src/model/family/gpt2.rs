//! GPT-2, which has learned positions, layer norms and biases everywhere, and stores linear weights as `[in, out]`.

use std::sync::Arc;

use super::{
    Config, Family, Layout,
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
    defaults: r#"{"rms_norm_eps": 1e-5, "hidden_act": "gelu_new", "n_positions": 1024, "tie_word_embeddings": true}"#,
    options: &[],
    build,
    layer_prefix: "transformer.h",
    gguf: GgufArchitecture::named("gpt2"),
    layout: Layout { fan_in_fan_out: true, ..Layout::PLAIN },
};

fn build(config: &Config) -> Result<Graph> {
    let width = config.hidden_size;
    let position_count = size("`n_positions`", config.n_positions)?;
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

//! GPT-2, which has learned positions, layer norms and biases everywhere, and stores linear weights as `[in, out]`.

use std::sync::Arc;

use super::{
    Config, Family,
    parts::{Layer, OuterModules},
    size,
};
use crate::{
    error::Result,
    graph::Graph,
    nn::{Attention, AttentionSpec, Embedding, Mlp, Norm, Positions, Projections},
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "gpt2",
    defaults: r#"{"rms_norm_eps": 1e-5, "hidden_act": "gelu_new", "n_positions": 1024, "tie_word_embeddings": true}"#,
    build,
    layers: "transformer.h",
    gguf: "gpt2",
    fan_in_fan_out: true,
};

fn build(config: &Config) -> Result<Graph> {
    let width = config.hidden_size;
    let outer = OuterModules {
        embedding: Embedding::new("transformer.wte", config.vocab_size, width),
        positions: Some(Arc::new(Positions(Embedding::new(
            "transformer.wpe",
            size("`n_positions`", config.n_positions)?,
            width,
        )))),
        norm: Norm::layer("transformer.ln_f", width, config.rms_norm_eps),
    };
    outer.build_model("GPT-2", config, FAMILY.layers, layer)
}

fn layer(layer: &Layer) -> Result<Graph> {
    let config = layer.config;
    let width = layer.config.hidden_size;
    let norm = |name| Norm::layer(layer.path(name), width, config.rms_norm_eps);
    let inner = config.intermediate_size.unwrap_or(4 * width);
    let attention = Attention::of(AttentionSpec {
        path: layer.path("attn"),
        heads: layer.heads(None)?,
        rope: None,
        projections: Projections::Fused(layer.linear("attn.c_attn", width, 3 * width, true).into()),
        norms: None,
        output: layer.linear("attn.c_proj", width, width, true),
    })?;
    let linears = [layer.linear("mlp.c_fc", width, inner, true), layer.linear("mlp.c_proj", inner, width, true)];
    let mlp = Mlp::of(layer.path("mlp"), linears, config.activation()?);
    layer.flow().also(sequence![norm("ln_1"), attention]).also(sequence![norm("ln_2"), mlp]).build()
}

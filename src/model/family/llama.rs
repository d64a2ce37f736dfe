//! Llama 2 and 3, and SmolLM2.

use super::{
    Config, Family, Layout,
    parts::{Biases, LAYERS, Layer, OuterModules},
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "llama",
    defaults: r#"{"rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000}"#,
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

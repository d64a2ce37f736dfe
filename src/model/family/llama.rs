//! Llama 2 and 3, and SmolLM2.

use super::{
    Config, Family, Layout,
    parts::{LAYERS, OuterModules},
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "llama",
    defaults: r#"{"rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000}"#,
    options: &[],
    build,
    layers: LAYERS,
    gguf: GgufArchitecture::permuted("llama"),
    layout: Layout::PLAIN,
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Llama", config, |layer| {
        layer.pre_norm(layer.attention(None, (config.attention_bias, config.attention_bias))?, layer.gated_mlp()?)
    })
}

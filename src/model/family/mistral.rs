//! Mistral: Llama with a sliding window.

use super::{
    Config, Family, llama,
    parts::{LAYERS, OuterModules},
};
use crate::{error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000,
        "num_key_value_heads": 8, "sliding_window": 4096
    }"#,
    build,
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Mistral", config, LAYERS, |layer| {
        layer.pre_norm(layer.attention(config.window(layer.index, true), (false, false))?, layer.gated_mlp()?)
    })
}

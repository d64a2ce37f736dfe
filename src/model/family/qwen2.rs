//! Qwen2 and 2.5: Llama with biases on q, k and v.

use super::{
    Config, Family, llama,
    parts::{Layer, OuterModules},
};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    build,
    gguf: GgufArchitecture::named("qwen2"),
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("Qwen2", config, |layer| {
        layer.pre_norm(layer.attention(window(layer), (true, false))?, layer.gated_mlp()?)
    })
}

/// A layer's sliding window. With `use_sliding_window`, the layers from `max_window_layers` on have one.
pub fn window(Layer { config, index, .. }: &Layer) -> Option<usize> {
    config.window(*index, Some(*index) >= config.max_window_layers).filter(|_| config.use_sliding_window)
}

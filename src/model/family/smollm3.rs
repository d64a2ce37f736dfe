//! SmolLM3: Llama in which some layers have no rotary positions.

use serde::Deserialize;

use super::{Config, Family, config::Size, llama, parts::OuterModules};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, input_error},
    graph::Graph,
};

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 2000000, "tie_word_embeddings": true,
        "num_key_value_heads": 4, "no_rope_layer_interval": 4
    }"#,
    build,
    gguf: GgufArchitecture::permuted("smollm3"),
    ..llama::FAMILY
};

#[derive(Deserialize)]
struct Keys {
    /// In spite of its name, it has a 1 for each layer that has rotary positions.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Size,
}

fn build(config: &Config) -> Result<Graph> {
    let Keys { no_rope_layers, no_rope_layer_interval: Size(interval) } = config.keys()?;
    OuterModules::llama(config).build_model("SmolLM3", config, |layer| {
        let has_rope = match &no_rope_layers {
            Some(flags) => {
                *flags
                    .get(layer.index)
                    .ok_or_else(|| input_error!("`no_rope_layers` lacks an entry for some layers"))?
                    != 0
            }
            None => !(layer.index + 1).is_multiple_of(interval),
        };
        let window = config.window(layer.index, !has_rope && config.use_sliding_window);
        let mut attention = layer.attention(window, (config.attention_bias, config.attention_bias))?;
        attention.rope.take_if(|_| !has_rope);
        layer.pre_norm(attention, layer.gated_mlp()?)
    })
}

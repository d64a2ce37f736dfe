//! SmolLM3: Llama in which some layers have no rotary positions.

use serde::Deserialize;

use super::{
    Config, Family,
    config::{LayerType, Size},
    llama,
    parts::{Biases, Layer, OuterModules},
};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, bail},
    graph::Graph,
};

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    defaults: r#"{
        "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 2000000, "tie_word_embeddings": true,
        "no_rope_layer_interval": 4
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
    let keys = config.keys::<Keys>()?;
    OuterModules::llama(config).build_model("SmolLM3", config, |layer| build_layer(layer, &keys))
}

fn build_layer(layer: &Layer, keys: &Keys) -> Result<Graph> {
    let config = layer.config;
    let has_rope = has_rope(layer.index, keys)?;
    let default_type = if config.use_sliding_window && !has_rope { LayerType::Sliding } else { LayerType::Full };

    let mut attention = layer.attention(config.window(layer.index, default_type), Biases::AsConfigured)?;
    if !has_rope {
        attention.rope = None;
    }
    layer.pre_norm(attention, layer.gated_mlp()?)
}

fn has_rope(index: usize, keys: &Keys) -> Result<bool> {
    let Some(flags) = &keys.no_rope_layers else {
        return Ok(!(index + 1).is_multiple_of(keys.no_rope_layer_interval.get()));
    };
    let Some(&flag) = flags.get(index) else { bail!("`no_rope_layers` lacks an entry for some layers") };
    Ok(flag != 0)
}

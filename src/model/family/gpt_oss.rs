//! gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped activation.

use serde::Deserialize;

use super::{
    Config, Family, Layout,
    config::{LOCAL_EXPERTS, LayerType},
    definition::Rename,
    llama,
    parts::{Biases, ExpertsForm, Layer, OuterModules},
};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, bail},
    graph::{Graph, Init, Parameter},
    ops::Glu,
};

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    defaults: r#"{
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "attention_bias": true, "head_dim": 64,
        "sliding_window": 128, "num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}
    }"#,
    aliases: &[LOCAL_EXPERTS],
    build,
    gguf: GgufArchitecture::named("gpt-oss"),
    layout: Layout {
        // Unsloth saves the router under these names.
        renames: &[
            Rename { in_graph: "router.weight", in_files: "router.linear.weight" },
            Rename { in_graph: "router.bias", in_files: "router.linear.bias" },
        ],
        transposes_experts: true,
        ..Layout::PLAIN
    },
    ..llama::FAMILY
};

const EXPERTS: ExpertsForm =
    ExpertsForm { name: "mlp", router: "mlp.router", experts: "mlp.experts", has_biases: true };

#[derive(Deserialize)]
struct Keys {
    swiglu_alpha: f32,
    swiglu_limit: f32,
}

fn build(config: &Config) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    if keys.swiglu_limit <= 0.0 {
        bail!("`swiglu_limit` must be above 0");
    }
    OuterModules::llama(config).build_model("gpt-oss", config, |layer| build_layer(layer, &keys))
}

fn build_layer(layer: &Layer, keys: &Keys) -> Result<Graph> {
    let config = layer.config;
    let window = config.window(layer.index, LayerType::Sliding.with_full_every(2, layer.index));
    let mut attention = layer.attention(window, Biases::AsConfigured)?;
    let sinks = Parameter::new(layer.path("self_attn.sinks"), &[attention.heads.query], Init::Constant(0.0));
    attention.options.sinks = Some(sinks);

    let mut experts = layer.experts(&EXPERTS, config.inner_size()?)?;
    experts.glu = Glu::Clamped { alpha: keys.swiglu_alpha, limit: keys.swiglu_limit };

    layer.pre_norm(attention, experts)
}

//! gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped activation.

use serde::Deserialize;

use super::{Config, Family, Layout, llama, parts::OuterModules};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, bail},
    graph::{Graph, Init, Parameter},
    nn::Experts,
    ops::Glu,
};

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    defaults: r#"{
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "attention_bias": true, "head_dim": 64, "num_key_value_heads": 8,
        "sliding_window": 128, "num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}
    }"#,
    build,
    gguf: GgufArchitecture::named("gpt-oss"),
    layout: Layout {
        // Unsloth saves the router under these names.
        renames: &[("router.weight", "router.linear.weight"), ("router.bias", "router.linear.bias")],
        transposes_experts: true,
        ..Layout::PLAIN
    },
    ..llama::FAMILY
};

#[derive(Deserialize)]
struct Keys {
    swiglu_alpha: f32,
    swiglu_limit: f32,
}

fn build(config: &Config) -> Result<Graph> {
    let Keys { swiglu_alpha: alpha, swiglu_limit: limit } = config.keys()?;
    if limit <= 0.0 {
        bail!("`swiglu_limit` must be above 0");
    }
    OuterModules::llama(config).build_model("gpt-oss", config, |layer| {
        let window = config.window(layer.index, layer.index.is_multiple_of(2));
        let mut attention = layer.attention(window, (config.attention_bias, config.attention_bias))?;
        let sinks = Parameter::new(layer.path("self_attn.sinks"), &[attention.heads.query], Init::Constant(0.0));
        attention.options.sinks = Some(sinks);
        let experts = layer.experts(["mlp", "mlp.router", "mlp.experts"], config.inner_size()?, true)?;
        layer.pre_norm(attention, Experts { glu: Glu::Clamped { alpha, limit }, ..experts })
    })
}

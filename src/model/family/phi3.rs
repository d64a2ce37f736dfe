//! Phi-3: Llama with q, k and v in one projection, and gate and up in another.

use super::{
    Config, Family, llama,
    parts::{LAYERS, OuterModules},
};
use crate::{
    error::Result,
    graph::Graph,
    nn::{Mlp, Projections},
};

pub const FAMILY: Family = Family {
    model_type: "phi3",
    defaults: r#"{"rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 10000}"#,
    build,
    gguf: "phi3",
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    let width = config.hidden_size;
    let inner = config.inner_size()?;
    OuterModules::llama(config).build_model("Phi-3", config, LAYERS, |layer| {
        let mut attention = layer.attention(config.window(layer.index, true), (false, false))?;
        let qkv = (attention.heads.query + 2 * attention.heads.key_value) * attention.heads.size;
        attention.projections = Projections::Fused(layer.linear("self_attn.qkv_proj", width, qkv, false).into());
        let linears = [
            layer.linear("mlp.gate_up_proj", width, 2 * inner, false),
            layer.linear("mlp.down_proj", inner, width, false),
        ];
        layer.pre_norm(attention, Mlp::of(layer.path("mlp"), linears, config.activation()?))
    })
}

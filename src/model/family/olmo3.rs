//! OLMo 3: its norms come after each block, q and k are normalised as a whole, and most layers have a sliding window.

use super::{Config, Family, llama, parts::OuterModules};
use crate::{
    adapter::GgufArchitecture,
    error::Result,
    graph::Graph,
    nn::{Attention, Norm},
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "olmo3",
    // With a base frequency of their own, the sliding layers are left out of `rope_scaling`.
    defaults: r#"{
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 500000, "rope_local_base_freq": 500000,
        "sliding_window": 4096
    }"#,
    build,
    gguf: GgufArchitecture::named("olmo2"),
    ..llama::FAMILY
};

fn build(config: &Config) -> Result<Graph> {
    OuterModules::llama(config).build_model("OLMo 3", config, |layer| {
        let window = config.window(layer.index, !(layer.index + 1).is_multiple_of(4));
        let mut attention = layer.attention(window, (config.attention_bias, config.attention_bias))?;
        let norm = |name, heads: usize| Norm::rms(layer.path(name), heads * attention.heads.size, config.rms_norm_eps);
        attention.norms =
            vec![norm("self_attn.q_norm", attention.heads.query), norm("self_attn.k_norm", attention.heads.key_value)];
        layer
            .flow()
            .also(sequence![Attention::of(attention), layer.norm("post_attention_layernorm")])
            .also(sequence![layer.gated_mlp(), layer.norm("post_feedforward_layernorm")])
            .build()
    })
}

//! LFM2: most layers are a gated short convolution in place of attention.

use serde::Deserialize;

use super::{
    Config, Family,
    config::{LayerType, Size},
    llama,
    parts::{Layer, OuterModules},
    size,
};
use crate::{
    adapter::GgufArchitecture,
    error::Result,
    graph::{Graph, IntoModule},
    nn::{Activation, Attention, CausalConv, Mlp, Norm, ShortConv},
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "lfm2",
    defaults: r#"{
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 1000000, "tie_word_embeddings": true,
        "num_key_value_heads": 8, "conv_bias": false, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1, "block_multiple_of": 256
    }"#,
    build,
    gguf: GgufArchitecture::named("lfm2"),
    ..llama::FAMILY
};

#[derive(Deserialize)]
struct Keys {
    conv_bias: bool,
    #[serde(rename = "conv_L_cache")]
    conv_size: Size,
    full_attn_idxs: Option<Vec<usize>>,
    block_auto_adjust_ff_dim: bool,
    block_ffn_dim_multiplier: Option<f64>,
    block_multiple_of: Size,
}

fn build(config: &Config) -> Result<Graph> {
    let (keys, width) = (config.keys::<Keys>()?, config.hidden_size);
    let inner = match (keys.block_auto_adjust_ff_dim, keys.block_ffn_dim_multiplier, config.inner_size()?) {
        (false, _, given) => Some(given),
        (true, None, given) => Some(2 * given / 3),
        (true, Some(factor), given) => {
            ((factor * (2 * given / 3) as f64) as usize).checked_next_multiple_of(keys.block_multiple_of.0)
        }
    };
    let inner = size("the MLP's width", inner)?;
    let norm = Norm::rms(config.path("embedding_norm"), width, config.rms_norm_eps);
    OuterModules { norm, ..OuterModules::llama(config) }.build_model("LFM2", config, |layer| {
        let by_default = keys.full_attn_idxs.as_ref().is_some_and(|attending| !attending.contains(&layer.index));
        let mixer = match config.is(layer.index, LayerType::Recurrent, by_default) {
            true => short_conv(layer, &keys).into_module(),
            false => attention(layer).into_module(),
        };
        let linears = [("w1", width, inner), ("w3", width, inner), ("w2", inner, width)]
            .map(|(name, input, output)| layer.linear(&format!("feed_forward.{name}"), input, output, false));
        let mlp = Mlp::of(layer.path("feed_forward"), linears, Activation::Silu);
        layer
            .flow()
            .also(sequence![layer.norm("operator_norm"), mixer])
            .also(sequence![layer.norm("ffn_norm"), mlp])
            .build()
    })
}

fn short_conv(layer: &Layer, keys: &Keys) -> ShortConv {
    let width = layer.config.hidden_size;
    ShortConv {
        path: layer.path("conv"),
        input: layer.linear("conv.in_proj", width, 3 * width, keys.conv_bias).into(),
        conv: CausalConv::new(layer.path("conv.conv"), width, keys.conv_size.0, keys.conv_bias).into(),
        output: layer.linear("conv.out_proj", width, width, keys.conv_bias).into(),
    }
}

fn attention(layer: &Layer) -> Result<Attention> {
    let mut spec = layer.attention(None, (false, false))?;
    let norm = |name| Norm::rms(layer.path(name), spec.heads.size, layer.config.rms_norm_eps);
    spec.norms = vec![norm("self_attn.q_layernorm"), norm("self_attn.k_layernorm")];
    spec.output = layer.linear("self_attn.out_proj", spec.output.widths().0, layer.config.hidden_size, false);
    Attention::of(spec)
}

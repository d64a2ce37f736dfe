//! LFM2: most layers are a gated short convolution in place of attention.

use serde::Deserialize;

use super::{
    Config, Family,
    config::{Alias, LayerType, Size},
    llama,
    parts::{Biases, Layer, OuterModules},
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
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000,
        "norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 1000000, "tie_word_embeddings": true,
        "conv_bias": false, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1, "block_multiple_of": 256
    }"#,
    aliases: &[
        Alias { spelling: "block_ff_dim", usual: "intermediate_size" },
        Alias { spelling: "norm_eps", usual: "rms_norm_eps" },
        Alias { spelling: "tie_embedding", usual: "tie_word_embeddings" },
    ],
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
    let keys = config.keys::<Keys>()?;
    let inner = mlp_width(config, &keys)?;

    let mut outer = OuterModules::llama(config);
    outer.norm = Norm::rms(config.path("embedding_norm"), config.hidden_size, config.rms_norm_eps);
    outer.build_model("LFM2", config, |layer| build_layer(layer, &keys, inner))
}

/// The MLP's intermediate size, which may be derived from the one in the config.
fn mlp_width(config: &Config, keys: &Keys) -> Result<usize> {
    let given = config.inner_size()?;
    if !keys.block_auto_adjust_ff_dim {
        return Ok(given);
    }

    // A gated MLP has three matrices and not two, so two thirds of the width keep its size.
    let two_thirds = 2 * given / 3;
    let adjusted = match keys.block_ffn_dim_multiplier {
        Some(factor) => {
            let scaled = (factor * two_thirds as f64) as usize;
            scaled.checked_next_multiple_of(keys.block_multiple_of.get())
        }
        None => Some(two_thirds),
    };
    size("the MLP's width", adjusted)
}

fn build_layer(layer: &Layer, keys: &Keys, inner: usize) -> Result<Graph> {
    let default_type = match &keys.full_attn_idxs {
        Some(attending) if !attending.contains(&layer.index) => LayerType::Recurrent,
        _ => LayerType::Full,
    };
    let mixer = match layer.config.layer_type(layer.index, default_type) {
        LayerType::Recurrent => short_conv(layer, keys).into_module(),
        LayerType::Full | LayerType::Sliding => attention(layer).into_module(),
    };

    let width = layer.config.hidden_size;
    let gate = layer.linear_without_bias("feed_forward.w1", width, inner);
    let up = layer.linear_without_bias("feed_forward.w3", width, inner);
    let down = layer.linear_without_bias("feed_forward.w2", inner, width);
    let mlp = Mlp::of(layer.path("feed_forward"), [gate, up, down], Activation::Silu);

    layer
        .flow()
        .also(sequence![layer.norm("operator_norm"), mixer])
        .also(sequence![layer.norm("ffn_norm"), mlp])
        .build()
}

fn short_conv(layer: &Layer, keys: &Keys) -> ShortConv {
    let width = layer.config.hidden_size;
    ShortConv {
        path: layer.path("conv"),
        input: layer.linear("conv.in_proj", width, 3 * width).bias(keys.conv_bias).into(),
        conv: CausalConv::new(layer.path("conv.conv"), width, keys.conv_size.get(), keys.conv_bias).into(),
        output: layer.linear("conv.out_proj", width, width).bias(keys.conv_bias).into(),
    }
}

fn attention(layer: &Layer) -> Result<Attention> {
    let mut spec = layer.attention(None, Biases::None)?;
    let heads = spec.heads;

    let norm = |name| Norm::rms(layer.path(name), heads.size, layer.config.rms_norm_eps);
    spec.norms = vec![norm("self_attn.q_layernorm"), norm("self_attn.k_layernorm")];
    spec.output = layer.linear_without_bias("self_attn.out_proj", heads.query * heads.size, layer.config.hidden_size);
    Attention::of(spec)
}

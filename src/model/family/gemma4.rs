//! Gemma 4's text tower. Its global layers have larger heads, its last layers may use earlier ones' keys and values, and
//! each layer may have an embedding of its own, or experts beside its MLP.

use std::collections::HashMap;

use serde::Deserialize;

use super::{
    Config, Family,
    config::{LayerType, SOFT_CAP, Size},
    llama,
    parts::{Layer, OuterModules},
    size,
};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, bail, input_error},
    graph::{FlowBuilder, Graph, Init, IntoModule, Merge, Parameter},
    nn::{Attention, Embedding, Experts, KvSharing, Linear, Norm, PerLayerEmbeddings, Scale, TimesLayerInput},
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true, "vocab_size": 262144,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 10000},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}
        },
        "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256
    }"#,
    options: &[SOFT_CAP],
    build,
    gguf: GgufArchitecture::named("gemma4"),
    ..llama::FAMILY
};

/// The 12B model's type, which has no embeddings for each layer.
pub const UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    defaults: r#"{
        "rms_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "sliding_window": 1024
    }"#,
    ..FAMILY
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    global_head_dim: Option<Size>,
    num_global_key_value_heads: Option<Size>,
    /// The newer spelling of those two, by the layer's index.
    per_layer_config: Option<HashMap<String, LayerKeys>>,
    attention_k_eq_v: bool,
    num_kv_shared_layers: usize,
    use_double_wide_mlp: bool,
    enable_moe_block: bool,
    vocab_size_per_layer_input: Option<usize>,
    hidden_size_per_layer_input: Option<usize>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerKeys {
    head_dim: Option<Size>,
    num_key_value_heads: Option<Size>,
}

fn build(config: &Config) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    let (mut outer, width, layers) = (OuterModules::llama(config), config.hidden_size, config.num_hidden_layers);
    outer.embedding = outer.embedding.scaled((width as f64).sqrt());
    let own_width = keys.hidden_size_per_layer_input.filter(|&own| own > 0);
    if let Some(own) = own_width {
        let all = size("`hidden_size_per_layer_input` times the layers", own.checked_mul(layers))?;
        let count = size("`vocab_size_per_layer_input`", keys.vocab_size_per_layer_input)?;
        if count < config.vocab_size {
            bail!("`vocab_size_per_layer_input` is below `vocab_size`, which is not implemented");
        }
        outer.embedding = outer.embedding.with_side(PerLayerEmbeddings {
            layers,
            table: Embedding::new(config.path("embed_tokens_per_layer"), count, all).scaled((own as f64).sqrt()).into(),
            projection: Linear::new(config.path("per_layer_model_projection"), width, all).bias(false).into(),
            norm: Norm::rms(config.path("per_layer_projection_norm"), own, config.rms_norm_eps).into(),
        });
    }
    outer.build_model("Gemma 4", config, |layer| {
        let attention =
            sequence![layer.norm("input_layernorm"), attention(layer, &keys), layer.norm("post_attention_layernorm")];
        let mut flow = layer
            .flow()
            .also(attention)
            .also(feed_forward(layer, &keys)?.through(layer.norm("post_feedforward_layernorm")));
        if let Some(own) = own_width {
            flow = flow.also(sequence![
                layer.linear("per_layer_input_gate", width, own, false),
                config.activation()?,
                TimesLayerInput(layer.index),
                layer.linear("per_layer_projection", own, width, false),
                layer.norm("post_per_layer_input_norm"),
            ]);
        }
        flow.through(Scale::stored(layer.path("layer_scalar"))).build()
    })
}

/// The last layer is always global.
fn is_sliding(config: &Config, index: usize) -> bool {
    index + 1 < config.num_hidden_layers && config.is(index, LayerType::Sliding, !(index + 1).is_multiple_of(6))
}

/// Each of the last `num_kv_shared_layers` layers uses the keys and values of the last unshared layer of its own type.
fn sharing(Layer { config, index, .. }: &Layer, keys: &Keys) -> Result<KvSharing> {
    let first_sharing = config.num_hidden_layers.saturating_sub(keys.num_kv_shared_layers);
    let source = (0..first_sharing).rfind(|&other| is_sliding(config, other) == is_sliding(config, *index));
    let source =
        source.ok_or_else(|| input_error!("`num_kv_shared_layers` leaves layer {index} no keys and values to use"))?;
    Ok(if *index >= first_sharing {
        KvSharing::Takes(format!("{}.{source}.self_attn", config.layers))
    } else if source == *index && keys.num_kv_shared_layers > 0 {
        KvSharing::Gives
    } else {
        KvSharing::None
    })
}

fn attention(layer: &Layer, keys: &Keys) -> Result<Attention> {
    let (mut config, is_sliding) = (layer.config.clone(), is_sliding(layer.config, layer.index));
    let own = match &keys.per_layer_config {
        Some(all) => all.iter().find(|(index, _)| index.parse() == Ok(layer.index)).map(|(_, own)| *own),
        None => (!is_sliding).then_some(LayerKeys {
            head_dim: keys.global_head_dim.or(Some(Size(512))),
            num_key_value_heads: keys.num_global_key_value_heads.filter(|_| keys.attention_k_eq_v),
        }),
    };
    let LayerKeys { head_dim, num_key_value_heads } = own.unwrap_or_default();
    config.head_dim = head_dim.map(|size| size.0).or(config.head_dim);
    config.num_key_value_heads = num_key_value_heads.map(|size| size.0).or(config.num_key_value_heads);
    let layer = Layer { config: &config, ..layer.clone() };
    let mut spec = layer
        .attention(config.sliding_window.filter(|_| is_sliding), (config.attention_bias, config.attention_bias))?;
    (spec.heads.scale, spec.norms) = (1.0, layer.head_norms());
    (spec.options.value_norm, spec.options.sharing) = (Some(config.rms_norm_eps), sharing(&layer, keys)?);
    if matches!(spec.options.sharing, KvSharing::Takes(_)) {
        spec.projections.truncate(1);
        spec.norms.truncate(1);
    } else if keys.attention_k_eq_v && !is_sliding {
        spec.projections.truncate(2);
    }
    Attention::of(spec)
}

/// The MLP, and any experts beside it, up to their last norm.
fn feed_forward(layer: &Layer, keys: &Keys) -> Result<FlowBuilder> {
    let Config { hidden_size: width, rms_norm_eps: epsilon, moe_intermediate_size, num_experts, .. } = *layer.config;
    let is_double = keys.use_double_wide_mlp && matches!(sharing(layer, keys)?, KvSharing::Takes(_));
    let mlp = layer.gated_mlp_at("mlp", layer.config.inner_size()? * (1 + usize::from(is_double)));
    let dense = FlowBuilder::from(layer.norm("pre_feedforward_layernorm")).through(mlp);
    if !keys.enable_moe_block {
        return Ok(dense);
    }
    let plain = layer.experts(
        ["experts", "router.proj", "experts"],
        size("`moe_intermediate_size`", moe_intermediate_size)?,
        false,
    )?;
    let normed = Norm::rms_of_weight(layer.path("router.scale"), width, epsilon);
    let experts = Experts {
        router: sequence![normed, Scale::Constant((width as f32).sqrt().recip()), plain.router].into_module()?,
        scales: num_experts
            .map(|count| Parameter::new(layer.path("router.per_expert_scale"), &[count], Init::Constant(1.0))),
        norm: Some(layer.norm("pre_feedforward_layernorm_2").into()),
        ..plain
    };
    let branches = [(dense, 1), (FlowBuilder::from(experts), 2)]
        .map(|(flow, number)| flow.through(layer.norm(&format!("post_feedforward_layernorm_{number}"))));
    Ok(FlowBuilder::new().split(branches).merge(Merge::Add))
}

//! Gemma 4's text tower. Its global layers have larger heads, its last layers may use earlier ones' keys and values, and
//! each layer may have an embedding of its own, or experts beside its MLP.

use std::collections::HashMap;

use serde::Deserialize;

use super::{
    Config, Family,
    config::{Alias, HIDDEN_ACTIVATION, LayerType, SOFT_CAP, Size},
    llama,
    parts::{Biases, ExpertsForm, Layer, OuterModules},
    size,
};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, bail},
    graph::{FlowBuilder, Graph, Init, IntoModule, Merge, Parameter},
    nn::{Attention, Embedding, Experts, KvSharing, Linear, Norm, PerLayerEmbeddings, Scale, TimesLayerInput},
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    defaults: r#"{
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "sliding_window": 512, "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 10000},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}
        }
    }"#,
    aliases: &[HIDDEN_ACTIVATION, Alias { spelling: "top_k_experts", usual: "num_experts_per_tok" }],
    options: &[SOFT_CAP],
    build,
    gguf: GgufArchitecture::named("gemma4"),
    ..llama::FAMILY
};

/// The 12B model's type, which has no embeddings for each layer.
pub const UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    defaults: r#"{
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "head_dim": 256,
        "sliding_window": 1024,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 10000},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}
        }
    }"#,
    ..FAMILY
};

const EXPERTS: ExpertsForm =
    ExpertsForm { name: "experts", router: "router.proj", experts: "experts", has_biases: false };

// What transformers assumes if the config does not say.
const DEFAULT_GLOBAL_HEAD_SIZE: Size = Size(512);
const DEFAULT_GLOBAL_LAYER_PERIOD: usize = 6;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    global_head_dim: Option<Size>,
    num_global_key_value_heads: Option<Size>,
    /// The newer spelling of those two, by the layer's index.
    per_layer_config: Option<HashMap<String, LayerKeys>>,
    /// Whether a global layer's values come from the projection for its keys.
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

impl Keys {
    /// The width of each layer's own embedding, if the layers have one.
    fn per_layer_width(&self) -> Option<usize> {
        self.hidden_size_per_layer_input.filter(|&width| width > 0)
    }

    /// What one layer has in place of the config's head size and number of key and value heads.
    fn of_layer(&self, config: &Config, index: usize) -> LayerKeys {
        if let Some(by_layer) = &self.per_layer_config {
            let found = by_layer.iter().find(|(index_text, _)| index_text.parse() == Ok(index));
            return found.map(|(_, keys)| *keys).unwrap_or_default();
        }
        if is_sliding(config, index) {
            return LayerKeys::default();
        }

        LayerKeys {
            head_dim: Some(self.global_head_dim.unwrap_or(DEFAULT_GLOBAL_HEAD_SIZE)),
            num_key_value_heads: if self.attention_k_eq_v { self.num_global_key_value_heads } else { None },
        }
    }
}

fn build(config: &Config) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    let mut outer = OuterModules::llama(config);
    outer.embedding = outer.embedding.scaled((config.hidden_size as f64).sqrt());
    if let Some(width) = keys.per_layer_width() {
        // This side module runs with the embedding, and leaves each layer's input for its `TimesLayerInput` to read.
        outer.embedding = outer.embedding.with_side(per_layer_embeddings(config, &keys, width)?);
    }
    outer.build_model("Gemma 4", config, |layer| build_layer(layer, &keys))
}

/// The embeddings of all layers, each of this `width`.
fn per_layer_embeddings(config: &Config, keys: &Keys, width: usize) -> Result<PerLayerEmbeddings> {
    let layers = config.num_hidden_layers;
    let total_width = size("`hidden_size_per_layer_input` times the layers", width.checked_mul(layers))?;
    let count = size("`vocab_size_per_layer_input`", keys.vocab_size_per_layer_input)?;
    if count < config.vocab_size {
        bail!("`vocab_size_per_layer_input` is below `vocab_size`, which is not implemented");
    }

    let table = Embedding::new(config.path("embed_tokens_per_layer"), count, total_width).scaled((width as f64).sqrt());
    let projection =
        Linear::new(config.path("per_layer_model_projection"), config.hidden_size, total_width).bias(false);
    let norm = Norm::rms(config.path("per_layer_projection_norm"), width, config.rms_norm_eps);
    Ok(PerLayerEmbeddings { layers, table: table.into(), projection: projection.into(), norm: norm.into() })
}

fn build_layer(layer: &Layer, keys: &Keys) -> Result<Graph> {
    let config = layer.config;
    let attention =
        sequence![layer.norm("input_layernorm"), attention(layer, keys), layer.norm("post_attention_layernorm")];
    let feed_forward = feed_forward(layer, keys)?.through(layer.norm("post_feedforward_layernorm"));
    // `also` is a residual connection: x + module(x).
    let mut flow = layer.flow().also(attention).also(feed_forward);

    if let Some(width) = keys.per_layer_width() {
        flow = flow.also(sequence![
            layer.linear_without_bias("per_layer_input_gate", config.hidden_size, width),
            config.activation()?,
            TimesLayerInput(layer.index),
            layer.linear_without_bias("per_layer_projection", width, config.hidden_size),
            layer.norm("post_per_layer_input_norm"),
        ]);
    }
    flow.through(Scale::stored(layer.path("layer_scalar"))).build()
}

/// Whether a layer has a sliding window. The last one never has, whatever the config says.
fn is_sliding(config: &Config, index: usize) -> bool {
    let is_last = index + 1 >= config.num_hidden_layers;
    let default_type = LayerType::Sliding.with_full_every(DEFAULT_GLOBAL_LAYER_PERIOD, index);
    !is_last && config.layer_type(index, default_type) == LayerType::Sliding
}

/// Each of the last `num_kv_shared_layers` layers uses the keys and values of the last unshared layer of its own type.
fn sharing(layer: &Layer, keys: &Keys) -> Result<KvSharing> {
    let Layer { config, index, .. } = *layer;
    let first_sharing = config.num_hidden_layers.saturating_sub(keys.num_kv_shared_layers);
    let has_same_type = |other: usize| is_sliding(config, other) == is_sliding(config, index);
    let Some(source) = (0..first_sharing).rfind(|&other| has_same_type(other)) else {
        bail!("`num_kv_shared_layers` leaves layer {index} no keys and values to use");
    };

    if index >= first_sharing {
        Ok(KvSharing::Takes(format!("{}.{source}.self_attn", config.layer_prefix)))
    } else if index == source && keys.num_kv_shared_layers > 0 {
        Ok(KvSharing::Gives)
    } else {
        Ok(KvSharing::None)
    }
}

fn attention(layer: &Layer, keys: &Keys) -> Result<Attention> {
    // The shared builders read the heads from the config, so this layer gets a copy with its own.
    let overrides = keys.of_layer(layer.config, layer.index);
    let mut config = layer.config.clone();
    config.head_dim = overrides.head_dim.map(Size::get).or(config.head_dim);
    config.num_key_value_heads = overrides.num_key_value_heads.map(Size::get).or(config.num_key_value_heads);
    let layer = Layer { config: &config, ..layer.clone() };

    let is_sliding = is_sliding(&config, layer.index);
    let window = if is_sliding { config.sliding_window } else { None };
    let mut spec = layer.attention(window, Biases::AsConfigured)?;
    // Gemma 4 does not divide its scores by √size.
    spec.heads.scale = 1.0;
    spec.norms = layer.head_norms();
    spec.options.value_norm = Some(config.rms_norm_eps);
    spec.options.sharing = sharing(&layer, keys)?;

    // The projections are those of q, k and v, and the norms those of q and k. A layer that takes another's keys and
    // values keeps only q's. One whose keys are also its values has no projection for v.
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
    let is_double = keys.use_double_wide_mlp && matches!(sharing(layer, keys)?, KvSharing::Takes(_));
    let mut inner = layer.config.inner_size()?;
    if is_double {
        inner *= 2;
    }

    let dense = FlowBuilder::from(layer.norm("pre_feedforward_layernorm")).through(layer.gated_mlp_at("mlp", inner));
    if !keys.enable_moe_block {
        return Ok(dense);
    }

    let dense = dense.through(layer.norm("post_feedforward_layernorm_1"));
    let sparse = FlowBuilder::from(experts(layer)?).through(layer.norm("post_feedforward_layernorm_2"));
    Ok(FlowBuilder::new().split([dense, sparse]).merge(Merge::Add))
}

/// The routed experts. They and their router each normalise the input in their own way.
fn experts(layer: &Layer) -> Result<Experts> {
    let config = layer.config;
    let inner = size("`moe_intermediate_size`", config.moe_intermediate_size)?;
    let mut experts = layer.experts(&EXPERTS, inner)?;

    let router_norm = Norm::rms_of_weight(layer.path("router.scale"), config.hidden_size, config.rms_norm_eps);
    let router_scale = Scale::Constant((config.hidden_size as f32).sqrt().recip());
    experts.router = sequence![router_norm, router_scale, experts.router].into_module()?;

    if let Some(count) = config.num_experts {
        experts.scales = Some(Parameter::new(layer.path("router.per_expert_scale"), &[count], Init::Constant(1.0)));
    }
    experts.norm = Some(layer.norm("pre_feedforward_layernorm_2").into());
    Ok(experts)
}

//! Granite: Llama with factors on its embedding, scores, residual branches and logits. Granite 4's hybrid type may also
//! have Mamba2 layers, experts, and no rotary positions.

use serde::Deserialize;

use super::{
    Config, Family, Layout,
    config::{Alias, LOCAL_EXPERTS, LayerType, Size},
    definition::Rename,
    llama,
    parts::{Biases, ExpertsForm, Layer, OuterModules},
    size,
};
use crate::{
    adapter::GgufArchitecture,
    error::{Result, bail},
    graph::{FlowBuilder, Graph, IntoModule, Merge},
    modules,
    nn::{Attention, AttentionSpec, Mamba2, RecurrentBiases, RecurrentSpec, Scale, StepLimits},
    ops::ScanHeads,
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "granite",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000,
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
        "num_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2,
        "mamba_conv_bias": true, "mamba_proj_bias": false
    }"#,
    build,
    gguf: GgufArchitecture::permuted("granite"),
    ..llama::FAMILY
};

pub const HYBRID: Family = Family {
    model_type: "granitemoehybrid",
    aliases: &[LOCAL_EXPERTS, Alias { spelling: "layers_block_type", usual: "layer_types" }],
    build: build_hybrid,
    gguf: GgufArchitecture::permuted("granitehybrid"),
    layout: Layout {
        renames: &[
            Rename { in_graph: "experts.gate_up_proj", in_files: "input_linear.weight" },
            Rename { in_graph: "experts.down_proj", in_files: "output_linear.weight" },
            Rename { in_graph: "router.weight", in_files: "router.layer.weight" },
        ],
        ..Layout::PLAIN
    },
    ..FAMILY
};

const EXPERTS: ExpertsForm = ExpertsForm {
    name: "block_sparse_moe",
    router: "block_sparse_moe.router",
    experts: "block_sparse_moe.experts",
    has_biases: false,
};

#[derive(Deserialize)]
struct Keys {
    embedding_multiplier: f64,
    attention_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
    position_embedding_type: Option<String>,
    shared_intermediate_size: Size,
    mamba_n_heads: Size,
    mamba_n_groups: Size,
    mamba_d_state: Size,
    mamba_d_conv: Size,
    mamba_expand: Size,
    mamba_conv_bias: bool,
    mamba_proj_bias: bool,
    /// The least and the greatest time step. An infinite one is written as an object, and not as a number.
    time_step_limit: Option<(f32, serde_json::Value)>,
}

fn build(config: &Config) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    outer_modules(config, &keys).build_model("Granite", config, |layer| build_layer(layer, &keys))
}

fn build_hybrid(config: &Config) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    outer_modules(config, &keys).build_model("Granite 4", config, |layer| build_hybrid_layer(layer, &keys))
}

fn outer_modules(config: &Config, keys: &Keys) -> OuterModules {
    let mut outer = OuterModules::llama(config);
    outer.embedding = outer.embedding.scaled(keys.embedding_multiplier);
    outer.logit_scale = Some(keys.logits_scaling.recip());
    outer
}

fn build_layer(layer: &Layer, keys: &Keys) -> Result<Graph> {
    let attention = attention_spec(layer, keys).and_then(Attention::of);
    scaled_pre_norm(layer, keys, attention, layer.gated_mlp())
}

fn build_hybrid_layer(layer: &Layer, keys: &Keys) -> Result<Graph> {
    let config = layer.config;
    // The mixer is the part that mixes tokens. It is Mamba2 in every layer if the config has no `layer_types`.
    let mixer = match config.layer_type(layer.index, LayerType::Recurrent) {
        LayerType::Recurrent => mamba(layer, keys).into_module(),
        LayerType::Full | LayerType::Sliding => hybrid_attention(layer, keys).into_module(),
    };

    let shared = layer.fused_mlp("shared_mlp", "input_linear", "output_linear", keys.shared_intermediate_size.get());
    if config.num_experts == Some(0) {
        return scaled_pre_norm(layer, keys, mixer, shared);
    }

    let routed = layer.experts(&EXPERTS, config.inner_size()?);
    let mlp = FlowBuilder::new().split(modules![routed, shared]).merge(Merge::Add);
    scaled_pre_norm(layer, keys, mixer, mlp)
}

/// Llama's pre-norm layer, with a factor on each residual branch. `also(f)` gives x + f(x).
fn scaled_pre_norm(layer: &Layer, keys: &Keys, mixer: impl IntoModule, mlp: impl IntoModule) -> Result<Graph> {
    let scale = || Scale::Constant(keys.residual_multiplier);
    layer
        .flow()
        .also(sequence![layer.norm("input_layernorm"), mixer, scale()])
        .also(sequence![layer.norm("post_attention_layernorm"), mlp, scale()])
        .build()
}

fn attention_spec(layer: &Layer, keys: &Keys) -> Result<AttentionSpec> {
    // `None` means that there is no sliding window.
    let mut spec = layer.attention(None, Biases::AsConfigured)?;
    spec.heads.scale = keys.attention_multiplier;
    Ok(spec)
}

fn hybrid_attention(layer: &Layer, keys: &Keys) -> Result<Attention> {
    let mut spec = attention_spec(layer, keys)?;
    if keys.position_embedding_type.as_deref() != Some("rope") {
        spec.rope = None;
    }
    Attention::of(spec)
}

fn mamba(layer: &Layer, keys: &Keys) -> Result<Mamba2> {
    let width = layer.config.hidden_size;
    let head_count = keys.mamba_n_heads.get();
    let inner = size("`mamba_expand` times `hidden_size`", Some(keys.mamba_expand.get() * width))?;
    if !inner.is_multiple_of(head_count) {
        bail!("`mamba_n_heads` is {head_count}, which does not divide the layer's {inner} values");
    }

    // To the scan, each of Mamba2's groups is a key head whose size is that of the state.
    let spec = RecurrentSpec {
        path: layer.path("mamba"),
        width,
        heads: ScanHeads {
            key: keys.mamba_n_groups.get(),
            value: head_count,
            key_size: keys.mamba_d_state.get(),
            value_size: inner / head_count,
            is_delta_rule: false,
        },
        conv_size: keys.mamba_d_conv.get(),
        activation: layer.config.activation()?,
        epsilon: layer.config.rms_norm_eps,
    };
    let biases = RecurrentBiases { conv: keys.mamba_conv_bias, linear: keys.mamba_proj_bias };
    Mamba2::new(spec, biases, time_step_limits(keys)?)
}

/// The least and the greatest time step of a Mamba2 layer.
fn time_step_limits(keys: &Keys) -> Result<StepLimits> {
    let Some((least, most)) = &keys.time_step_limit else { return Ok(StepLimits::NONE) };

    let most = most.as_f64().unwrap_or(f64::INFINITY) as f32;
    if *least > most {
        bail!("`time_step_limit` has its minimum above its maximum");
    }
    Ok(StepLimits { least: *least, greatest: most })
}

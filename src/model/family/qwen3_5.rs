//! Qwen3.5, dense and with experts: most layers are a gated delta net, attention has an output gate, and norms are 1 + w.

use std::sync::Arc;

use serde::Deserialize;

use super::{
    Config, Family,
    config::{LayerType, PARTIAL_ROTARY, Size},
    llama,
    parts::{Biases, ExpertsForm, Layer, OuterModules},
    size,
};
use crate::{
    adapter::GgufArchitecture,
    error::Result,
    graph::{FlowBuilder, Graph, IntoModule, Merge, Module},
    modules,
    nn::{Attention, Gated, GatedDeltaNet, Norm, RecurrentSpec},
    ops::ScanHeads,
    sequence,
};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    defaults: r#"{
        "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000, "partial_rotary_factor": 0.25, "head_dim": 256,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32
    }"#,
    options: &[PARTIAL_ROTARY],
    build: |config| build(config, dense_mlp),
    gguf: GgufArchitecture::named("qwen35"),
    ..llama::FAMILY
};

pub const MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    defaults: r#"{
        "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000, "partial_rotary_factor": 0.25, "head_dim": 256,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512
    }"#,
    build: |config| build(config, experts),
    gguf: GgufArchitecture::named("qwen35moe"),
    ..FAMILY
};

const EXPERTS: ExpertsForm =
    ExpertsForm { name: "mlp.experts", router: "mlp.gate", experts: "mlp.experts", has_biases: false };

#[derive(Deserialize)]
struct Keys {
    full_attention_interval: Size,
    linear_conv_kernel_dim: Size,
    linear_key_head_dim: Size,
    linear_value_head_dim: Size,
    linear_num_key_heads: Size,
    linear_num_value_heads: Size,
    shared_expert_intermediate_size: Option<usize>,
}

type BuildMlp = fn(&Layer, &Keys) -> Result<Arc<dyn Module>>;

fn build(config: &Config, build_mlp: BuildMlp) -> Result<Graph> {
    let keys = config.keys::<Keys>()?;
    let mut outer = OuterModules::llama(config);
    outer.norm = outer.norm.plus_one();
    outer.build_model("Qwen3.5", config, |layer| build_layer(layer, &keys, build_mlp))
}

fn build_layer(layer: &Layer, keys: &Keys, build_mlp: BuildMlp) -> Result<Graph> {
    let default_type = LayerType::Recurrent.with_full_every(keys.full_attention_interval.get(), layer.index);
    let mixer = match layer.config.layer_type(layer.index, default_type) {
        LayerType::Recurrent => delta_net(layer, keys).into_module(),
        LayerType::Full | LayerType::Sliding => attention(layer).into_module(),
    };

    layer
        .flow()
        .also(sequence![layer.norm("input_layernorm").plus_one(), mixer])
        .also(sequence![layer.norm("post_attention_layernorm").plus_one(), build_mlp(layer, keys)])
        .build()
}

fn attention(layer: &Layer) -> Result<Attention> {
    let config = layer.config;
    let mut spec = layer.attention(None, Biases::AsConfigured)?;

    // The queries' projection also gives the output gate.
    let query_and_gate = 2 * spec.heads.query * spec.heads.size;
    spec.projections[0] =
        layer.linear("self_attn.q_proj", config.hidden_size, query_and_gate).bias(config.attention_bias);
    spec.norms = layer.head_norms().into_iter().map(Norm::plus_one).collect();
    spec.options.has_output_gate = true;
    Attention::of(spec)
}

fn delta_net(layer: &Layer, keys: &Keys) -> Result<GatedDeltaNet> {
    GatedDeltaNet::new(RecurrentSpec {
        path: layer.path("linear_attn"),
        width: layer.config.hidden_size,
        heads: ScanHeads {
            key: keys.linear_num_key_heads.get(),
            value: keys.linear_num_value_heads.get(),
            key_size: keys.linear_key_head_dim.get(),
            value_size: keys.linear_value_head_dim.get(),
            is_delta_rule: true,
        },
        conv_size: keys.linear_conv_kernel_dim.get(),
        activation: layer.config.activation()?,
        epsilon: layer.config.rms_norm_eps,
    })
}

fn dense_mlp(layer: &Layer, _: &Keys) -> Result<Arc<dyn Module>> {
    layer.gated_mlp().into_module()
}

/// The routed experts, and beside them one that every token shares.
fn experts(layer: &Layer, keys: &Keys) -> Result<Arc<dyn Module>> {
    let inner = size("`moe_intermediate_size`", layer.config.moe_intermediate_size)?;
    let routed = layer.experts(&EXPERTS, inner);
    let shared_inner = size("`shared_expert_intermediate_size`", keys.shared_expert_intermediate_size)?;
    let shared = Gated {
        body: layer.gated_mlp_at("mlp.shared_expert", shared_inner).into_module()?,
        gate: layer.linear_without_bias("mlp.shared_expert_gate", layer.config.hidden_size, 1).into(),
    };
    FlowBuilder::new().path(layer.path("mlp")).split(modules![routed, shared]).merge(Merge::Add).into_module()
}

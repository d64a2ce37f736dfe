//! Parses a model's config.json, in the spelling of transformers 4 or 5. An option that would change the model's
//! numbers and is not implemented is refused, never ignored.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    error::{Error, Result, bail, input_error},
    nn::{Activation, Rope},
    text::{clip, quote},
};

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 4096;

/// Options that would change the numbers, and the only value besides null that is implemented for each.
const UNSUPPORTED_OPTIONS: [(&str, Value); 7] = [
    ("quantization_config", Value::Null),
    ("attn_logit_softcapping", Value::Null),
    ("final_logit_softcapping", Value::Null),
    ("use_bidirectional_attention", Value::Bool(false)),
    ("add_cross_attention", Value::Bool(false)),
    ("scale_attn_by_inverse_layer_idx", Value::Bool(false)),
    ("scale_attn_weights", Value::Bool(true)),
];

/// Pairs of another spelling of a key, and the name used here.
const KEY_ALIASES: [(&str, &str); 7] = [
    ("n_embd", "hidden_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("activation_function", "hidden_act"),
    ("hidden_activation", "hidden_act"),
];

/// The keys of config.json that any family reads, under their Llama names.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: Option<usize>,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub rms_norm_eps: f32,
    hidden_act: String,
    pub n_positions: Option<usize>,
    pub max_position_embeddings: Option<usize>,
    pub query_pre_attn_scalar: Option<f32>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,

    pub sliding_window: Option<usize>,
    #[serde(default)]
    pub use_sliding_window: bool,
    pub max_window_layers: Option<usize>,
    pub sliding_window_pattern: Option<usize>,
    layer_types: Option<Vec<LayerType>>,

    rope_theta: Option<f32>,
    rope_local_base_freq: Option<f32>,
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
    partial_rotary_factor: Option<f32>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

/// `rope_parameters` or `rope_scaling`. It may hold separate settings for each type of layer.
#[derive(Clone, Default, Deserialize)]
struct RopeConfig {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    partial_rotary_factor: Option<f32>,
    full_attention: Option<Box<Self>>,
    sliding_attention: Option<Box<Self>>,
}

/// Checks that the dimension `name` is present and within range, and returns it.
pub fn size(name: &str, size: Option<usize>) -> Result<usize> {
    match size {
        Some(size @ 1..=MAX_SIZE) => Ok(size),
        Some(size) => bail!("{name} is {size}, and must be from 1 to {MAX_SIZE}"),
        None => bail!("{name} is missing"),
    }
}

impl Config {
    /// Parses and checks `given`, taking missing keys from the JSON text `defaults`.
    pub fn parse(defaults: &str, mut given: Map<String, Value>) -> Result<Self> {
        if let Some((key, _)) = UNSUPPORTED_OPTIONS
            .iter()
            .find(|(key, fixed)| given.get(*key).is_some_and(|value| !value.is_null() && value != fixed))
        {
            bail!("`{key}` is {}, which is not implemented", clip(&given[*key].to_string(), 60));
        }
        for (synonym, key) in KEY_ALIASES {
            let value = given.remove(synonym).filter(|value| !value.is_null());
            given.extend(value.map(|value| (key.to_owned(), value)));
        }
        let mut all: Map<_, _> = serde_json::from_str(defaults).map_err(Error::failure)?;
        all.extend(given);
        let config: Self = serde_path_to_error::deserialize(Value::from(all))
            .map_err(|error| input_error!("{}", clip(&error.to_string(), 300)))?;
        size("`vocab_size`", Some(config.vocab_size))?;
        size("`hidden_size`", Some(config.hidden_size))?;
        size("`num_attention_heads`", Some(config.num_attention_heads))?;
        size("`head_dim`", Some(config.head_size()))?;
        if config.num_hidden_layers > MAX_LAYERS {
            bail!("`num_hidden_layers` is {}, and the most is {MAX_LAYERS}", config.num_hidden_layers);
        }
        if let (Some(new), Some(old)) = (&config.rope_parameters, &config.rope_scaling)
            && new.full_attention.as_deref().unwrap_or(new).factor != old.factor
        {
            bail!("its `rope_parameters` and `rope_scaling` disagree: put the scaling into `rope_parameters` alone");
        }
        if config.layer_types.as_ref().is_some_and(|types| types.len() != config.num_hidden_layers) {
            bail!("`layer_types` does not have one entry for each layer");
        }
        Ok(config)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn inner_size(&self) -> Result<usize> {
        size("`intermediate_size`", self.intermediate_size)
    }

    pub fn activation(&self) -> Result<Activation> {
        Ok(match self.hidden_act.as_str() {
            "silu" | "swish" => Activation::Silu,
            "gelu" => Activation::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            other => bail!("the activation {} is not implemented", quote(other)),
        })
    }

    /// A layer's sliding window, if it has one. `layer_types` decides that if present, and otherwise `is_sliding`.
    pub fn window(&self, layer: usize, is_sliding: bool) -> Option<usize> {
        let is_sliding =
            self.layer_types.as_ref().map_or(is_sliding, |types| types[layer] == LayerType::SlidingAttention);
        self.sliding_window.filter(|_| is_sliding)
    }

    /// The rotary embedding of a layer. In Gemma, sliding-window layers have their own base frequency.
    pub fn rope(&self, is_sliding: bool) -> Result<Rope> {
        let given = self.rope_parameters.as_ref().or(self.rope_scaling.as_ref()).cloned().unwrap_or_default();
        let local = self.rope_local_base_freq.filter(|_| is_sliding);
        let rope = match if is_sliding { &given.sliding_attention } else { &given.full_attention } {
            Some(own) => (**own).clone(),
            None if local.is_some() => RopeConfig::default(),
            None => given,
        };
        if let Some(share) = rope.partial_rotary_factor.or(self.partial_rotary_factor).filter(|&share| share != 1.0) {
            bail!("`partial_rotary_factor` is {share}, which is not implemented");
        }
        let need = |name: &str, value: Option<f32>| {
            value.filter(|&value| value > 0.0).ok_or_else(|| input_error!("RoPE needs a `{name}` above 0"))
        };
        let plain = Rope::new(need("rope_theta", rope.rope_theta.or(local).or(self.rope_theta))?, self.head_size());
        Ok(match rope.rope_type.or(rope.r#type).as_deref() {
            None | Some("default") => plain,
            Some("linear") => plain.linear(need("factor", rope.factor)?),
            Some("llama3") => {
                let turns =
                    (need("low_freq_factor", rope.low_freq_factor)?, need("high_freq_factor", rope.high_freq_factor)?);
                let original = need("original_max_position_embeddings", rope.original_max_position_embeddings)?;
                plain.llama3(need("factor", rope.factor)?, turns, original)
            }
            Some(other) => {
                bail!("the RoPE scaling {} is not implemented; there are default, linear, llama3", quote(other))
            }
        })
    }
}

//! Parses a model's config.json, in the spelling of transformers 4 or 5. An option that would change the model's
//! numbers and is not implemented is refused, never ignored.
//!
//! [`Config`] has the keys that several families read. A family reads its own with [`Config::keys`].

use std::sync::Arc;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::rope_config::RopeKeys;
use crate::{
    error::{Error, Result, bail, input_error},
    nn::{Activation, Rope},
    text::{clip, quote},
};

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 4096;

/// The options that only some families implement.
pub const PARTIAL_ROTARY: &str = "partial_rotary_factor";
pub const SOFT_CAP: &str = "final_logit_softcapping";

/// Options that would change the numbers, each with the only value besides null that every family implements.
const OPTIONS: [(&str, Value); 6] = [
    ("attn_logit_softcapping", Value::Null),
    (SOFT_CAP, Value::Null),
    ("use_bidirectional_attention", Value::Bool(false)),
    ("add_cross_attention", Value::Bool(false)),
    ("scale_attn_by_inverse_layer_idx", Value::Bool(false)),
    ("scale_attn_weights", Value::Bool(true)),
];

/// Pairs of another spelling of a key, and the name used here.
const KEY_ALIASES: [(&str, &str); 13] = [
    ("n_embd", "hidden_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("block_ff_dim", "intermediate_size"),
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("norm_eps", "rms_norm_eps"),
    ("activation_function", "hidden_act"),
    ("hidden_activation", "hidden_act"),
    ("tie_embedding", "tie_word_embeddings"),
    ("layers_block_type", "layer_types"),
    ("num_local_experts", "num_experts"),
    ("top_k_experts", "num_experts_per_tok"),
];

/// The keys of config.json that several families read, under their Llama names.
#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: Option<usize>,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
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
    pub layer_types: Option<Vec<LayerType>>,
    pub final_logit_softcapping: Option<f32>,
    pub num_experts: Option<usize>,
    pub num_experts_per_tok: Option<usize>,
    pub moe_intermediate_size: Option<usize>,
    /// The prefix of the layers' paths.
    #[serde(skip)]
    pub layers: &'static str,
    #[serde(skip)]
    options: &'static [&'static str],
    /// Every key, with the defaults.
    #[serde(skip)]
    all: Arc<Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum LayerType {
    #[serde(rename = "full_attention", alias = "attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    /// The family's own layer in place of attention.
    #[serde(rename = "linear_attention", alias = "mamba", alias = "conv")]
    Recurrent,
}

/// Checks that the dimension `name` is present and within range, and returns it.
pub fn size(name: &str, size: Option<usize>) -> Result<usize> {
    match size {
        Some(size @ 1..=MAX_SIZE) => Ok(size),
        Some(size) => bail!("{name} is {size}, and must be from 1 to {MAX_SIZE}"),
        None => bail!("{name} is missing"),
    }
}

/// A dimension among a family's own keys, which is checked as it is read.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub struct Size(pub usize);

impl TryFrom<usize> for Size {
    type Error = Error;

    fn try_from(given: usize) -> Result<Self> {
        size("it", Some(given)).map(Self)
    }
}

/// Reads the keys that `T` has. An error names the key at fault.
pub fn read_keys<T: DeserializeOwned>(all: &Value) -> Result<T> {
    serde_path_to_error::deserialize(all).map_err(|error| input_error!("{}", clip(&error.to_string(), 300)))
}

impl Config {
    /// Parses and checks `given`, taking missing keys from the JSON text `defaults`. The family implements `options`.
    pub fn parse(defaults: &str, options: &'static [&'static str], mut given: Map<String, Value>) -> Result<Self> {
        // Attention that is bidirectional only among an image's tokens is causal for text.
        given.retain(|key, value| key != "use_bidirectional_attention" || value != "vision");
        let is_set =
            |(key, fixed): &&(&str, Value)| given.get(*key).is_some_and(|value| !value.is_null() && value != fixed);
        if let Some((key, _)) = OPTIONS.iter().filter(is_set).find(|(key, _)| !options.contains(key)) {
            bail!("`{key}` is {}, which is not implemented for this family", clip(&given[*key].to_string(), 60));
        }
        for (synonym, key) in KEY_ALIASES {
            let value = given.remove(synonym).filter(|value| !value.is_null());
            given.extend(value.map(|value| (key.to_owned(), value)));
        }
        let mut all: Map<_, _> = serde_json::from_str(defaults).map_err(Error::failure)?;
        if given.get("rope_scaling").is_some_and(|scaling| !scaling.is_null()) {
            all.remove("rope_parameters");
        }
        all.extend(
            given
                .into_iter()
                .filter(|(key, value)| !["rope_parameters", "rope_theta"].contains(&&**key) || !value.is_null()),
        );
        let all = Arc::new(Value::from(all));
        let config = Self { all: all.clone(), options, ..read_keys(&all)? };
        size("`vocab_size`", Some(config.vocab_size))?;
        size("`hidden_size`", Some(config.hidden_size))?;
        size("`num_attention_heads`", Some(config.num_attention_heads))?;
        size("`head_dim`", Some(config.head_size()))?;
        if config.num_hidden_layers > MAX_LAYERS {
            bail!("`num_hidden_layers` is {}, and the most is {MAX_LAYERS}", config.num_hidden_layers);
        }
        config.keys::<RopeKeys>()?.validate()?;
        if config.layer_types.as_ref().is_some_and(|types| types.len() != config.num_hidden_layers) {
            bail!("`layer_types` does not have one entry for each layer");
        }
        if config.final_logit_softcapping.is_some_and(|cap| cap <= 0.0) {
            bail!("`{SOFT_CAP}` must be above 0");
        }
        if config.rms_norm_eps < 0.0 || all["logits_scaling"].as_f64() == Some(0.0) {
            bail!("`rms_norm_eps` must not be below 0, and `logits_scaling` must not be 0");
        }
        Ok(config)
    }

    /// The keys that only one family has.
    pub fn keys<T: DeserializeOwned>(&self) -> Result<T> {
        read_keys(&self.all)
    }

    /// The full path of a module of the text tower that is outside its layers.
    pub fn path(&self, name: &str) -> String {
        format!("{}.{name}", self.layers.rsplit_once('.').unwrap_or_default().0)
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
            other => bail!(
                "the activation {} is not implemented; the choices are silu, gelu, gelu_new, gelu_pytorch_tanh, relu",
                quote(other)
            ),
        })
    }

    /// Whether a layer is of this type. `layer_types` decides that if present, and otherwise `by_default`.
    pub fn is(&self, layer: usize, wanted: LayerType, by_default: bool) -> bool {
        self.layer_types.as_ref().map_or(by_default, |types| types[layer] == wanted)
    }

    /// A layer's sliding window, if it has one.
    pub fn window(&self, layer: usize, by_default: bool) -> Option<usize> {
        self.sliding_window.filter(|_| self.is(layer, LayerType::Sliding, by_default))
    }

    /// The rotary embedding of a layer.
    pub fn rope(&self, is_sliding: bool) -> Result<Rope> {
        self.keys::<RopeKeys>()?.rope(self.head_size(), is_sliding, self.options.contains(&PARTIAL_ROTARY))
    }
}

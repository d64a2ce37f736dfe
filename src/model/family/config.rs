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

/// A family's own spelling of a key. It overrides the usual one, even if only the family's defaults have it.
pub struct Alias {
    pub spelling: &'static str,
    pub usual: &'static str,
}

pub const LOCAL_EXPERTS: Alias = Alias { spelling: "num_local_experts", usual: "num_experts" };
pub const HIDDEN_ACTIVATION: Alias = Alias { spelling: "hidden_activation", usual: "hidden_act" };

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
    pub layer_prefix: &'static str,
    /// The options that its family implements and others refuse, such as [`SOFT_CAP`].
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

impl LayerType {
    /// The type of a layer in a model where the last of every `period` layers has full attention, and the others are of
    /// this type.
    pub fn with_full_every(self, period: usize, layer: usize) -> Self {
        if (layer + 1).is_multiple_of(period) { Self::Full } else { self }
    }
}

/// Checks that the dimension `name` is present and within range, and returns it.
pub fn size(name: &str, size: Option<usize>) -> Result<usize> {
    let Some(size) = size else { bail!("{name} is missing") };
    if !(1..=MAX_SIZE).contains(&size) {
        bail!("{name} is {size}, and must be from 1 to {MAX_SIZE}");
    }
    Ok(size)
}

/// A dimension among a family's own keys, which is checked as it is read.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub struct Size(pub usize);

impl Size {
    pub fn get(self) -> usize {
        self.0
    }
}

impl TryFrom<usize> for Size {
    type Error = Error;

    fn try_from(given: usize) -> Result<Self> {
        // `read_keys` puts the key's name before the message.
        size("it", Some(given)).map(Self)
    }
}

/// Reads the keys that `T` has. An error names the key at fault.
pub fn read_keys<T: DeserializeOwned>(all: &Value) -> Result<T> {
    serde_path_to_error::deserialize(all).map_err(|error| input_error!("{}", clip(&error.to_string(), 300)))
}

/// Refuses any of [`OPTIONS`] that `given` sets, unless it is among those that the family has `implemented`.
fn ensure_implemented(given: &Map<String, Value>, implemented: &[&str]) -> Result<()> {
    for (key, usual) in &OPTIONS {
        let Some(value) = given.get(*key) else { continue };
        let is_set = !value.is_null() && value != usual;
        if is_set && !implemented.contains(key) {
            bail!("`{key}` is {}, which is not implemented for this family", clip(&value.to_string(), 60));
        }
    }
    Ok(())
}

/// Gives each key that has another spelling its usual name.
fn rename_aliases(keys: &mut Map<String, Value>, aliases: &[Alias]) {
    for Alias { spelling, usual } in aliases {
        if let Some(value) = keys.remove(*spelling)
            && !value.is_null()
        {
            keys.insert((*usual).to_owned(), value);
        }
    }
}

/// The keys of the JSON text `defaults`, overridden by `given`.
fn with_defaults(given: Map<String, Value>, defaults: &str) -> Result<Map<String, Value>> {
    let mut all: Map<_, _> = serde_json::from_str(defaults).map_err(Error::failure)?;
    // `rope_parameters` takes precedence over `rope_scaling`, so a default one would hide the config's own scaling.
    if given.get("rope_scaling").is_some_and(|scaling| !scaling.is_null()) {
        all.remove("rope_parameters");
    }

    for (key, value) in given {
        // For any other key, null turns the default off.
        let keeps_default = value.is_null() && (key == "rope_parameters" || key == "rope_theta");
        if !keeps_default {
            all.insert(key, value);
        }
    }
    Ok(all)
}

impl Config {
    /// Parses and checks `given`, taking missing keys from the JSON text `defaults`. The family implements `options`.
    pub fn parse(
        defaults: &str,
        aliases: &[Alias],
        options: &'static [&'static str],
        mut given: Map<String, Value>,
    ) -> Result<Self> {
        // Attention that is bidirectional only among an image's tokens is causal for text.
        if given.get("use_bidirectional_attention").is_some_and(|value| value == "vision") {
            given.shift_remove("use_bidirectional_attention");
        }
        ensure_implemented(&given, options)?;

        let mut keys = with_defaults(given, defaults)?;
        rename_aliases(&mut keys, aliases);

        let all = Value::Object(keys);
        let mut config: Self = read_keys(&all)?;
        config.all = Arc::new(all);
        config.options = options;

        config.validate()?;
        Ok(config)
    }

    fn validate(&self) -> Result<()> {
        size("`vocab_size`", Some(self.vocab_size))?;
        size("`hidden_size`", Some(self.hidden_size))?;
        size("`num_attention_heads`", Some(self.num_attention_heads))?;
        size("`head_dim`", Some(self.head_size()))?;
        if self.num_hidden_layers > MAX_LAYERS {
            bail!("`num_hidden_layers` is {}, and the most is {MAX_LAYERS}", self.num_hidden_layers);
        }

        self.keys::<RopeKeys>()?.validate()?;

        if self.layer_types.as_ref().is_some_and(|types| types.len() != self.num_hidden_layers) {
            bail!("`layer_types` does not have one entry for each layer");
        }
        if self.final_logit_softcapping.is_some_and(|cap| cap <= 0.0) {
            bail!("`{SOFT_CAP}` must be above 0");
        }
        // The logits are divided by `logits_scaling` in the families that have it.
        if self.rms_norm_eps < 0.0 || self.all["logits_scaling"].as_f64() == Some(0.0) {
            bail!("`rms_norm_eps` must not be below 0, and `logits_scaling` must not be 0");
        }
        Ok(())
    }

    /// The keys that only one family has.
    pub fn keys<T: DeserializeOwned>(&self) -> Result<T> {
        read_keys(&self.all)
    }

    /// The full path of a module of the text tower that is outside its layers.
    pub fn path(&self, name: &str) -> String {
        // The layers are in the tower, so `model.layers` gives `model`.
        let (tower, _) = self.layer_prefix.rsplit_once('.').unwrap_or_default();
        format!("{tower}.{name}")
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

    /// A layer's type. `layer_types` decides that if present, and otherwise `default`.
    pub fn layer_type(&self, layer: usize, default: LayerType) -> LayerType {
        match &self.layer_types {
            Some(types) => types[layer],
            None => default,
        }
    }

    /// A layer's sliding window, if it has one. Without `layer_types`, its type is `default`.
    pub fn window(&self, layer: usize, default: LayerType) -> Option<usize> {
        match self.layer_type(layer, default) {
            LayerType::Sliding => self.sliding_window,
            LayerType::Full | LayerType::Recurrent => None,
        }
    }

    /// The rotary embedding of a layer of this type.
    pub fn rope(&self, layer_type: LayerType) -> Result<Rope> {
        let takes_partial = self.options.contains(&PARTIAL_ROTARY);
        self.keys::<RopeKeys>()?.rope(self.head_size(), layer_type, takes_partial)
    }
}

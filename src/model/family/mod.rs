//! The pretrained architectures. Each family is one file that assembles the shared parts in `parts`, with the module
//! paths that transformers uses, so that weights and PEFT adapters load by name.
//!
//! Of a model that also has a vision or an audio tower, only the text tower is built.

mod config;
mod definition;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod olmo3;
mod parts;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod rope_config;
mod smollm3;
#[cfg(test)]
mod tests;

use candle_core::DType;
pub use config::{Config, read_keys, size};
use definition::Family;
pub use definition::Layout;
use serde_json::{Map, Value};

use crate::{
    error::{Result, bail, input_error},
    graph::Graph,
    text::{list, quote},
};

const FAMILIES: [&Family; 21] = [
    &llama::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &qwen3::MOE,
    &qwen3::VL,
    &qwen3_5::FAMILY,
    &qwen3_5::MOE,
    &mistral::FAMILY,
    &mistral::MINISTRAL,
    &mistral::MINISTRAL_3,
    &gemma3::FAMILY,
    &gemma4::FAMILY,
    &gemma4::UNIFIED,
    &gpt_oss::FAMILY,
    &granite::FAMILY,
    &granite::HYBRID,
    &lfm2::FAMILY,
    &phi3::FAMILY,
    &smollm3::FAMILY,
    &olmo3::FAMILY,
    &gpt2::FAMILY,
];

/// The multimodal model types, each with the family to assume if its `text_config` has no `model_type`.
const WITH_TOWERS: [(&str, &Family); 7] = [
    ("qwen3_vl", &qwen3::VL),
    ("qwen3_5", &qwen3_5::FAMILY),
    ("qwen3_5_moe", &qwen3_5::MOE),
    ("mistral3", &mistral::FAMILY),
    ("gemma3", &gemma3::FAMILY),
    ("gemma4", &gemma4::FAMILY),
    ("gemma4_unified", &gemma4::UNIFIED),
];
const TEXT_TOWER_LAYERS: &str = "model.language_model.layers";
const TIE: &str = "tie_word_embeddings";

/// A graph without weights, and what its config.json says about it.
pub struct BuiltModel {
    pub family: &'static Family,
    pub graph: Graph,
    /// The text tower's config, with the family's defaults.
    pub config: Config,
    /// The prefix of its layers' paths.
    pub layer_prefix: &'static str,
    /// The context length that the model was trained for.
    pub context: Option<usize>,
    /// The dtype of its weight files, if it names one.
    pub stored: Option<DType>,
    pub caveats: Vec<String>,
}

/// The family that a config names, or else `default`.
fn family_of(config: &Map<String, Value>, default: Option<&'static Family>) -> Result<&'static Family> {
    let Some(model_type) = config.get("model_type").and_then(Value::as_str) else {
        return default.ok_or_else(|| input_error!("it has no `model_type`"));
    };
    if let Some(family) = FAMILIES.into_iter().find(|family| family.model_type == model_type) {
        return Ok(family);
    }

    let mut known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
    known.extend(WITH_TOWERS.iter().map(|(name, _)| *name));
    bail!("the family {} is not implemented; the choices are {}", quote(model_type), known.join(", "))
}

/// Whether a model with towers ties its head, if that is said. Both its config and the text tower's may say so, and which
/// one holds has changed with transformers' versions. So unless both say the same, the weights decide.
fn is_head_tied(
    whole: &Map<String, Value>,
    text: &Map<String, Value>,
    has_own_head: impl FnOnce() -> Option<bool>,
) -> Option<bool> {
    let outer = whole.get(TIE).and_then(Value::as_bool);
    let inner = text.get(TIE).and_then(Value::as_bool);
    if outer.is_some() && outer == inner {
        return outer;
    }

    match has_own_head() {
        Some(has_head) => Some(!has_head),
        None => outer,
    }
}

/// Changes the contents of a config.json so that the output head has a weight of its own.
pub fn untie_head(config: &mut Map<String, Value>) {
    // LFM2's older name for the key would override the usual one.
    config.shift_remove("tie_embedding");
    config.insert(TIE.into(), false.into());

    if let Some(Value::Object(text)) = config.get_mut("text_config") {
        untie_head(text);
    }
}

/// Changes the contents of a config.json so that the embeddings and the head have this many rows.
pub fn set_vocabulary(config: &mut Map<String, Value>, rows: usize) {
    config.insert("vocab_size".into(), rows.into());

    // Gemma 4 has a second embedding, for its layers, with a row for each token too.
    let model_type = config.get("model_type").and_then(Value::as_str);
    if model_type.is_some_and(|name| name.starts_with("gemma4")) {
        config.insert("vocab_size_per_layer_input".into(), rows.into());
    }

    if let Some(Value::Object(text)) = config.get_mut("text_config") {
        set_vocabulary(text, rows);
    }
}

/// Builds the graph that the contents of a config.json describe. If that contradicts itself on whether the head is tied,
/// `has_own_head` is asked whether the weights have one.
pub fn build(whole: Map<String, Value>, has_own_head: impl FnOnce() -> Option<bool>) -> Result<BuiltModel> {
    let whole_dtype = stored_dtype(&whole);
    let TextTower { family, layer_prefix, keys } = TextTower::of(whole, has_own_head)?;
    let dtype = whole_dtype.or(stored_dtype(&keys));
    let caveats = caveats(&keys);

    let mut config = Config::parse(family.defaults, family.aliases, family.options, keys)?;
    config.layer_prefix = layer_prefix;
    let graph = (family.build)(&config)?;

    Ok(BuiltModel {
        family,
        graph,
        layer_prefix,
        context: config.max_position_embeddings,
        stored: dtype,
        caveats,
        config,
    })
}

/// The part of a config.json that describes the language model. Without other towers, that is all of it.
struct TextTower {
    family: &'static Family,
    /// The prefix of its layers' paths.
    layer_prefix: &'static str,
    keys: Map<String, Value>,
}

impl TextTower {
    fn of(mut whole: Map<String, Value>, has_own_head: impl FnOnce() -> Option<bool>) -> Result<Self> {
        let text_config = whole.remove("text_config");
        let model_type = whole.get("model_type").and_then(Value::as_str);
        let Some((_, default_family)) = WITH_TOWERS.into_iter().find(|(name, _)| model_type == Some(*name)) else {
            let family = family_of(&whole, None)?;
            return Ok(Self { family, layer_prefix: family.layer_prefix, keys: whole });
        };
        let Some(Value::Object(mut keys)) = text_config else { bail!("it has no `text_config`") };

        if let Some(is_tied) = is_head_tied(&whole, &keys, has_own_head) {
            keys.insert(TIE.into(), is_tied.into());
        }
        // transformers' multimodal Gemma 3 does not cap its logits.
        if model_type == Some("gemma3") {
            keys.remove(config::SOFT_CAP);
        }

        let family = family_of(&keys, Some(default_family))?;
        Ok(Self { family, layer_prefix: TEXT_TOWER_LAYERS, keys })
    }
}

/// The dtype of the weight files, if a config names one.
fn stored_dtype(config: &Map<String, Value>) -> Option<DType> {
    let name = config.get("dtype").or(config.get("torch_dtype"))?;
    match name.as_str()? {
        "bfloat16" => Some(DType::BF16),
        "float16" => Some(DType::F16),
        _ => Some(DType::F32),
    }
}

/// A sentence for each thing that a config asks for in training, and that is not done here.
fn caveats(config: &Map<String, Value>) -> Vec<String> {
    let mut caveats = Vec::new();

    let mut dropouts = vec!["attention_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop"];
    dropouts.retain(|&key| config.get(key).and_then(Value::as_f64).is_some_and(|rate| rate > 0.0));
    if !dropouts.is_empty() {
        caveats.push(format!("the base model trains without its own dropout ({})", list(dropouts)));
    }

    if config.get("output_router_logits") == Some(&Value::Bool(true)) {
        caveats.push("the base model trains without its loss for balancing the experts (output_router_logits)".into());
    }
    caveats
}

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
    pub layers: &'static str,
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
    FAMILIES.into_iter().find(|family| family.model_type == model_type).ok_or_else(|| {
        let known = FAMILIES.map(|family| family.model_type).into_iter().chain(WITH_TOWERS.map(|(name, _)| name));
        input_error!(
            "the family {} is not implemented; the choices are {}",
            quote(model_type),
            known.collect::<Vec<_>>().join(", ")
        )
    })
}

/// Whether a model with towers ties its head, if that is said. Both its config and the text tower's may say so, and which
/// one holds has changed with transformers' versions. So unless both say the same, the weights decide.
fn is_head_tied(
    whole: &Map<String, Value>,
    text: &Map<String, Value>,
    has_own_head: &mut dyn FnMut() -> Option<bool>,
) -> Option<bool> {
    match [whole, text].map(|config| config.get(TIE).and_then(Value::as_bool)) {
        [Some(outer), Some(inner)] if outer == inner => Some(outer),
        [outer, _] => has_own_head().map(|has_head| !has_head).or(outer),
    }
}

/// Changes the contents of a config.json so that the output head has a weight of its own.
pub fn untie_head(config: &mut Map<String, Value>) {
    // LFM2's older name for the key would override the usual one.
    config.shift_remove("tie_embedding");
    config.insert(TIE.into(), false.into());
    config.get_mut("text_config").and_then(Value::as_object_mut).into_iter().for_each(untie_head);
}

/// Changes the contents of a config.json so that the embeddings and the head have this many rows.
pub fn set_vocabulary(config: &mut Map<String, Value>, rows: usize) {
    let is_gemma4 = config.get("model_type").and_then(Value::as_str).is_some_and(|name| name.starts_with("gemma4"));
    let keys = ["vocab_size"].into_iter().chain(is_gemma4.then_some("vocab_size_per_layer_input"));
    config.extend(keys.map(|key| (key.into(), rows.into())));
    config
        .get_mut("text_config")
        .and_then(Value::as_object_mut)
        .into_iter()
        .for_each(|text| set_vocabulary(text, rows));
}

/// Builds the graph that the contents of a config.json describe. If that contradicts itself on whether the head is tied,
/// `has_own_head` is asked whether the weights have one.
pub fn build(mut whole: Map<String, Value>, has_own_head: &mut dyn FnMut() -> Option<bool>) -> Result<BuiltModel> {
    let dtype_of = |config: &Map<String, Value>| match config.get("dtype").or(config.get("torch_dtype"))?.as_str()? {
        "bfloat16" => Some(DType::BF16),
        "float16" => Some(DType::F16),
        _ => Some(DType::F32),
    };
    let stored = dtype_of(&whole);
    let towers = WITH_TOWERS.into_iter().find(|(name, _)| whole.get("model_type").is_some_and(|given| given == name));
    let (family, layers, given) = match (towers, whole.remove("text_config")) {
        (None, _) => family_of(&whole, None).map(|family| (family, family.layers, whole))?,
        (Some((_, default)), Some(Value::Object(mut text))) => {
            text.extend(is_head_tied(&whole, &text, has_own_head).map(|is_tied| (TIE.into(), is_tied.into())));
            if std::ptr::eq(default, &gemma3::FAMILY) {
                // transformers' multimodal Gemma 3 does not cap its logits.
                text.remove(config::SOFT_CAP);
            }
            (family_of(&text, Some(default))?, TEXT_TOWER_LAYERS, text)
        }
        (Some(_), _) => bail!("it has no `text_config`"),
    };
    let dropouts = ["attention_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop"];
    let dropouts: Vec<_> =
        dropouts.into_iter().filter(|key| given.get(*key).and_then(Value::as_f64) > Some(0.0)).collect();
    let notice =
        (!dropouts.is_empty()).then(|| format!("the base model trains without its own dropout ({})", list(dropouts)));
    let balancing = (given.get("output_router_logits") == Some(&true.into()))
        .then(|| "the base model trains without its loss for balancing the experts (output_router_logits)".into());
    let stored = stored.or(dtype_of(&given));
    let mut config = Config::parse(family.defaults, family.options, given)?;
    config.layers = layers;
    Ok(BuiltModel {
        family,
        graph: (family.build)(&config)?,
        layers,
        context: config.max_position_embeddings,
        stored,
        caveats: notice.into_iter().chain(balancing).collect(),
        config,
    })
}

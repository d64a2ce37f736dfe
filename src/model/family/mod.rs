//! The pretrained architectures. Each family is one file that assembles the shared parts in `parts`, with the module
//! paths that transformers uses, so that weights and PEFT adapters load by name.

mod config;
mod definition;
mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod parts;
mod phi3;
mod qwen2;
mod qwen3;

use candle_core::DType;
use config::Config;
pub use config::size;
use definition::Family;
use serde_json::{Map, Value};

use crate::{
    error::{Result, bail, input_error},
    graph::Graph,
    text::{list, quote},
};

const FAMILIES: [&Family; 7] =
    [&llama::FAMILY, &qwen2::FAMILY, &qwen3::FAMILY, &mistral::FAMILY, &gemma3::FAMILY, &phi3::FAMILY, &gpt2::FAMILY];

/// A graph without weights, and what its config.json says about it.
pub struct BuiltModel {
    pub family: &'static Family,
    pub graph: Graph,
    pub head_size: usize,
    /// The context length that the model was trained for.
    pub context: Option<usize>,
    /// The dtype of its weight files.
    pub stored: DType,
    pub notices: Vec<String>,
}

/// Builds the graph that the contents of a config.json describe.
pub fn build(given: Map<String, Value>) -> Result<BuiltModel> {
    let model_type =
        given.get("model_type").and_then(Value::as_str).ok_or_else(|| input_error!("it has no `model_type`"))?;
    let Some(family) = FAMILIES.into_iter().find(|family| family.model_type == model_type) else {
        bail!(
            "the family {} is not implemented; there are {}",
            quote(model_type),
            list(FAMILIES.map(|family| family.model_type))
        );
    };
    let dropouts = ["attention_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop"];
    let dropouts: Vec<_> =
        dropouts.into_iter().filter(|key| given.get(*key).and_then(Value::as_f64) > Some(0.0)).collect();
    let notice =
        (!dropouts.is_empty()).then(|| format!("the base model trains without its own dropout ({})", list(dropouts)));
    let stored = match given.get("dtype").or(given.get("torch_dtype")).and_then(Value::as_str) {
        Some("bfloat16") => DType::BF16,
        Some("float16") => DType::F16,
        _ => DType::F32,
    };
    let config = Config::parse(family.defaults, given)?;
    Ok(BuiltModel {
        family,
        graph: (family.build)(&config)?,
        head_size: config.head_size(),
        context: config.max_position_embeddings,
        stored,
        notices: notice.into_iter().collect(),
    })
}

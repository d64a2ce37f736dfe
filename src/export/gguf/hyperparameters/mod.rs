//! Describes a model in the metadata keys of its llama.cpp architecture.
//!
//! llama.cpp fixes in its code some things that config.json can set, such as the activation and the sliding window's layers. A
//! model that has them otherwise is refused, because it would load and then compute something else.

mod attention;
mod feed_forward;
mod recurrent;
mod rope;

use serde::Deserialize;

use self::rope::SectionKeys;
use super::{
    architecture::Architecture,
    file::{Field, Metadata},
};
use crate::{
    adapter::file::gguf_names::architecture,
    error::{Error, Result, bail, input_error},
    model::{Base, Model},
    nn::{Activation, Attention},
};

/// The context length that the file gives for a model whose config names none.
const DEFAULT_CONTEXT: usize = 4096;

/// The keys of config.json whose values cannot be read from the graph.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    norm_topk_prob: bool,
    swiglu_alpha: f32,
    swiglu_limit: f32,
    embedding_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
    time_step_limit: Option<(f32, serde_json::Value)>,
    mamba_d_conv: usize,
    linear_conv_kernel_dim: usize,
    #[serde(rename = "conv_L_cache")]
    short_conv_size: usize,
    hidden_size_per_layer_input: Option<usize>,
    vocab_size_per_layer_input: Option<usize>,
}

/// Writes the keys of one model.
struct KeyWriter<'a> {
    model: &'a Model,
    architecture: Architecture,
    keys: Keys,
    /// Each layer's attention, or `None` for a recurrent layer.
    attention: Vec<Option<&'a Attention>>,
    width: usize,
    metadata: &'a mut Metadata,
    differences: &'a mut Vec<String>,
}

/// Adds the model's keys to `metadata`, and to `differences` a sentence for each small way in which llama.cpp differs.
pub fn describe(
    model: &Model,
    base: &Base,
    metadata: &mut Metadata,
    differences: &mut Vec<String>,
) -> Result<Architecture> {
    let name = architecture(&model.base_modules)?;
    let Some(config) = &base.config else {
        bail!("llama.cpp has no architecture for a model built from graph.yaml");
    };
    let layers = config.num_hidden_layers;
    let vocabulary = config.vocab_size;
    let width = config.hidden_size;

    let attention_modules: Vec<_> = model.graph().modules_of::<Attention>().collect();
    let mut attention = Vec::new();
    for layer in 0..layers {
        let module = attention_modules.iter().find(|module| layer_of(module.path()) == Some(layer));
        attention.push(module.map(AsRef::as_ref));
    }

    metadata.set("general.architecture", name);
    // The writer changes the last three fields where the model has something that no key can tell llama.cpp.
    let architecture =
        Architecture { name, layers, vocabulary, query_factor: 1.0, constants: Vec::new(), context_limit: None };
    let keys = config.keys::<Keys>()?;
    let mut writer = KeyWriter { model, architecture, keys, attention, width, metadata, differences };

    let fixed_activation =
        if writer.is(&["gemma3", "gemma4", "gpt2"]) { Activation::GeluTanh } else { Activation::Silu };
    writer.require(config.activation()? == fixed_activation, "another activation")?;

    writer.set("block_count", layers);
    writer.set("vocab_size", vocabulary);
    writer.set("embedding_length", width);
    writer.set("context_length", model.context().unwrap_or(DEFAULT_CONTEXT));
    let epsilon_key = if name == "gpt2" { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
    writer.set(epsilon_key, config.rms_norm_eps);
    if writer.is(&["gemma3", "gemma4"]) {
        // 0 means no cap. Without the key, Gemma 4 would get one of 30.
        writer.set("final_logit_softcapping", config.final_logit_softcapping.unwrap_or(0.0));
    }

    writer.set_heads()?;
    writer.set_windows()?;
    writer.set_ropes(config.keys::<SectionKeys>()?)?;
    writer.set_feed_forward(config.num_experts_per_tok)?;
    writer.set_recurrent_layers()?;
    writer.set_family_keys()?;
    Ok(writer.architecture)
}

/// The index of a module's layer, which is the first number in its path.
fn layer_of(path: &str) -> Option<usize> {
    path.split('.').find_map(|part| part.parse().ok())
}

/// The n for which every n-th layer is the exception, if the layers follow that pattern.
fn period(exceptions: &[bool]) -> Option<usize> {
    let first_exception = exceptions.iter().position(|&is_exception| is_exception);
    let period = match first_exception {
        Some(index) => index + 1,
        // A period that is longer than the model makes no layer an exception.
        None => exceptions.len() + 1,
    };

    for (index, &is_exception) in exceptions.iter().enumerate() {
        let ends_a_period = (index + 1).is_multiple_of(period);
        if is_exception != ends_a_period {
            return None;
        }
    }
    Some(period)
}

impl KeyWriter<'_> {
    fn is(&self, names: &[&str]) -> bool {
        self.architecture.is(names)
    }

    fn set(&mut self, key: &str, value: impl Field) {
        self.metadata.set(&format!("{}.{key}", self.architecture.name), value);
    }

    /// Sets a key to one number if all layers agree, and otherwise to a list. The two hybrids of attention and
    /// recurrent layers always get a list.
    fn set_by_layer(&mut self, key: &str, values: &[usize]) {
        let all_agree = values.iter().all(|value| *value == values[0]);
        let is_hybrid = self.is(&["lfm2", "granitehybrid"]);
        if all_agree && !is_hybrid {
            self.set(key, values[0]);
        } else {
            let list: Vec<_> = values.iter().map(|&value| value as i32).collect();
            self.set(key, list);
        }
    }

    /// Limits the context to `tokens`, for a `reason` that the user is told, unless the model's own is no larger.
    fn limit_context(&mut self, tokens: usize, reason: &str) {
        let limit = self.architecture.context_limit.or(self.model.context());
        if limit.is_none_or(|limit| tokens < limit) {
            self.architecture.context_limit = Some(tokens);
            self.differences.push(format!("{reason}, so its context must be at most {tokens} tokens."));
        }
    }

    /// Refuses the model unless `holds`. `what` names the feature that llama.cpp lacks.
    fn require(&self, holds: bool, what: &str) -> Result<()> {
        if !holds {
            return Err(self.refusal(what));
        }
        Ok(())
    }

    /// The [`period`] of the layers that are `exceptions`. A model that has none is refused for having `what`.
    fn require_period(&self, exceptions: &[bool], what: &str) -> Result<usize> {
        period(exceptions).ok_or_else(|| self.refusal(what))
    }

    fn refusal(&self, what: &str) -> Error {
        input_error!("llama.cpp's `{}` cannot run a model with {what}: use `--format merged`", self.architecture.name)
    }

    /// Writes the keys that only Granite, gpt-oss or Gemma 4 has.
    fn set_family_keys(&mut self) -> Result<()> {
        if self.architecture.is_granite() {
            self.set("embedding_scale", self.keys.embedding_multiplier);
            self.set("residual_scale", self.keys.residual_multiplier);
            self.set("logit_scale", self.keys.logits_scaling);
        } else if self.is(&["gpt-oss"]) {
            // llama.cpp has these two values in its code.
            let is_usual = self.keys.swiglu_alpha == 1.702 && self.keys.swiglu_limit == 7.0;
            self.require(is_usual, "its own `swiglu_alpha` or `swiglu_limit`")?;
        } else if self.is(&["gemma4"]) {
            self.set_sliding_head_size()?;
            self.set_shared_layers()?;
            self.set_per_layer_inputs()?;
        }
        Ok(())
    }

    /// Describes the embedding that Gemma 4 has for each layer.
    fn set_per_layer_inputs(&mut self) -> Result<()> {
        let width = self.keys.hidden_size_per_layer_input.unwrap_or(0);
        let has_same_tokens = self.keys.vocab_size_per_layer_input == Some(self.architecture.vocabulary);
        self.require(width == 0 || has_same_tokens, "its own `vocab_size_per_layer_input`")?;
        self.set("embedding_length_per_layer_input", width);
        Ok(())
    }
}

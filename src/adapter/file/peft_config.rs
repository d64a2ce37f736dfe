//! PEFT's `adapter_config.json`.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::peft::MERGE_IT;
use crate::{
    adapter::{Host, HostModule, host::pattern_of},
    config::{Bias, Lora, TargetModules},
    error::{Result, bail},
    text::quote,
};

/// Options that change the numbers and are not implemented, when they are set to anything.
const REFUSED: [&str; 15] = [
    "modules_to_save",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "astra_config",
    "corda_config",
    "kasa_config",
    "loftq_config",
    "lora_ga_config",
    "monteclora_config",
];
/// The other ways of initialising change the base model's weights, which the adapter then depends on.
const HARMLESS_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeftConfig {
    pub peft_type: String,
    #[serde(default)]
    task_type: Option<String>,
    #[serde(default)]
    pub base_model_name_or_path: Option<String>,
    #[serde(default)]
    pub revision: Option<String>,
    /// PEFT's own default stands for a missing `r` or alpha.
    #[serde(default = "eight")]
    pub r: usize,
    #[serde(default = "eight", alias = "alpha", serialize_with = "whole_if_possible")]
    pub lora_alpha: f64,
    #[serde(default)]
    pub lora_dropout: f64,
    #[serde(default = "no_bias")]
    pub bias: Bias,
    pub target_modules: TargetModules,
    #[serde(default)]
    pub use_rslora: bool,
    #[serde(default)]
    pub use_dora: bool,
    #[serde(default)]
    fan_in_fan_out: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rank_pattern: Option<IndexMap<String, usize>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    alpha_pattern: Option<IndexMap<String, f64>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    exclude_modules: Option<TargetModules>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    layers_to_transform: Option<Layers>,
    #[serde(default, skip_serializing)]
    pub feedforward_modules: Option<TargetModules>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Layers {
    One(usize),
    Several(Vec<usize>),
}

fn eight<T: From<u8>>() -> T {
    8.into()
}

fn no_bias() -> Bias {
    Bias::None
}

/// Some servers type alpha as an integer.
fn whole_if_possible<S: serde::Serializer>(alpha: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    if *alpha == (*alpha as i64) as f64 {
        serializer.serialize_i64(*alpha as i64)
    } else {
        serializer.serialize_f64(*alpha)
    }
}

/// A target, with the rank and alpha that apply to it.
pub struct Sized<'a> {
    pub module: &'a HostModule,
    pub rank: usize,
    pub alpha: f64,
}

impl PeftConfig {
    pub fn new(lora: &Lora, target_modules: TargetModules, fan_in_fan_out: bool) -> Self {
        Self {
            lora_alpha: lora.alpha,
            lora_dropout: lora.dropout,
            bias: lora.bias,
            use_rslora: lora.use_rslora,
            use_dora: lora.use_dora,
            ..Self::plain(lora.r.get(), target_modules, fan_in_fan_out)
        }
    }

    /// A LoRA whose scale is 1.
    pub fn plain(r: usize, target_modules: TargetModules, fan_in_fan_out: bool) -> Self {
        Self {
            peft_type: "LORA".into(),
            task_type: Some("CAUSAL_LM".into()),
            base_model_name_or_path: None,
            revision: None,
            r,
            lora_alpha: r as f64,
            lora_dropout: 0.0,
            bias: Bias::None,
            target_modules,
            use_rslora: false,
            use_dora: false,
            fan_in_fan_out,
            rank_pattern: None,
            alpha_pattern: None,
            exclude_modules: None,
            layers_to_transform: None,
            feedforward_modules: None,
        }
    }

    /// The same, naming the model that it is for, and with the dropout that is in force if that is given.
    pub fn for_model(self, name: Option<&str>, revision: Option<String>, dropout: Option<f64>) -> Self {
        Self {
            base_model_name_or_path: name.map(Into::into),
            revision,
            lora_dropout: dropout.unwrap_or(self.lora_dropout),
            ..self
        }
    }

    pub(super) fn parse(settings: Value) -> Result<Self> {
        let is_set = |value: &Value| match value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            other => !other.is_null() && other != false,
        };
        if let Some(option) = REFUSED.iter().find(|option| settings.get(option).is_some_and(is_set)) {
            bail!("it sets `{option}`, which is not implemented; {MERGE_IT}");
        }
        if let Some(init) = settings["init_lora_weights"].as_str().filter(|init| !HARMLESS_INITS.contains(init)) {
            bail!(
                "its `init_lora_weights` is {}, which changes the base model; convert it to a plain LoRA with PEFT",
                quote(init)
            );
        }
        if let Some(other) =
            settings["peft_type"].as_str().filter(|name| !["LORA", "LOHA", "LOKR", "IA3"].contains(name))
        {
            bail!("its `peft_type` is {}, which is not implemented; there are LORA, LOHA, LOKR, IA3", quote(other));
        }
        super::typed(settings)
    }

    pub(super) fn targets<'a>(&self, host: &'a Host) -> Result<Vec<Sized<'a>>> {
        let excluded = self.exclude_modules.as_ref().map_or(Ok(Vec::new()), |names| host.matching(names))?;
        let layers = match &self.layers_to_transform {
            Some(Layers::One(layer)) => std::slice::from_ref(layer),
            Some(Layers::Several(layers)) => layers,
            None => &[],
        };
        let rank = lookup(&self.rank_pattern, self.r)?;
        let alpha = lookup(&self.alpha_pattern, self.lora_alpha)?;
        let mut targets = host.matching(&self.target_modules)?;
        targets.retain(|module| excluded.iter().all(|other| other.id != module.id));
        // PEFT keeps a target that is named by its whole path, whatever its layer.
        let is_named = |module: &HostModule| matches!(&self.target_modules, TargetModules::Names(names) if names.iter().any(|name| **name == *module.path));
        targets.retain(|module| {
            layers.is_empty() || is_named(module) || module.layer().is_some_and(|layer| layers.contains(&layer))
        });
        Ok(targets
            .into_iter()
            .map(|module| Sized { module, rank: rank(&module.path), alpha: alpha(&module.path) })
            .collect())
    }
}

/// The value of the first pattern that matches a dotted end of a path.
fn lookup<T: Copy>(patterns: &Option<IndexMap<String, T>>, default: T) -> Result<impl Fn(&str) -> T> {
    let compiled = patterns.iter().flatten().map(|(pattern, value)| Ok((pattern_of(pattern, r"(?:.*\.)?")?, *value)));
    let compiled = compiled.collect::<Result<Vec<_>>>()?;
    Ok(move |path: &str| {
        compiled.iter().find(|(pattern, _)| pattern.is_match(path).unwrap_or(false)).map_or(default, |found| found.1)
    })
}

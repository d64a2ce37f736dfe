//! Reads and writes PEFT's `adapter_config.json`, and works out which modules it targets.
//!
//! Unknown keys are ignored, so that files from newer versions of PEFT load. Options that are known to change the
//! numbers and are not implemented are refused.

use fancy_regex::Regex;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    base_modules::{BaseModule, BaseModules},
    selection::{full_match_regex, matches_any_spelling, restrict},
};
use crate::{
    config::{Bias, Lora, TargetModules},
    error::{Error, Result, bail, input_error},
    text::{clip, quote},
};

/// The name of an adapter's config file, in both PEFT and mlx-lm.
pub const CONFIG: &str = "adapter_config.json";
/// The advice that ends an error about an adapter feature that is not implemented.
pub const MERGE_ADVICE: &str = "merge it into its model with PEFT, and use that as the base";

/// PEFT options that change the numbers by themselves, and are not implemented. A config that sets any is refused.
const UNSUPPORTED_OPTIONS: [&str; 5] =
    ["layer_replication", "alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config"];
/// PEFT options that are not implemented, but act only through extra tensors or tensors of other shapes. A file that
/// loads as a plain adapter has no such tensors, so these options are blamed only when loading fails.
const OPTIONS_WITH_TENSORS: [&str; 3] = ["lora_bias", "use_qalora", "monteclora_config"];
/// The named values of `init_lora_weights` that leave the base model's weights alone. The others change those weights,
/// and the adapter then depends on the change.
const SUPPORTED_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// Whether an option's value is anything but null, false or empty.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

/// The first of `options` that a config sets.
fn first_set(settings: &Value, options: &[&'static str]) -> Option<&'static str> {
    options.iter().copied().find(|option| is_set(&settings[option]))
}

fn unimplemented(option: &str) -> Error {
    input_error!("it sets `{option}`, which is not implemented; {MERGE_ADVICE}")
}

/// The error for a file that could not be read, if its config has an option that explains that.
pub fn unimplemented_option(settings: &Value) -> Option<Error> {
    first_set(settings, &OPTIONS_WITH_TENSORS).map(unimplemented)
}

/// The fields of `adapter_config.json` that are used here, under PEFT's names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeftConfig {
    pub peft_type: String,
    #[serde(default)]
    task_type: Option<String>,
    #[serde(default)]
    pub base_model_name_or_path: Option<String>,
    #[serde(default)]
    pub revision: Option<String>,
    /// A missing `r` or alpha is 8, as in PEFT.
    #[serde(default = "default_rank_or_alpha")]
    pub r: usize,
    #[serde(default = "default_rank_or_alpha", alias = "alpha", serialize_with = "serialize_alpha")]
    pub lora_alpha: f64,
    #[serde(default)]
    pub lora_dropout: f64,
    #[serde(default = "no_bias")]
    pub bias: Bias,
    pub target_modules: TargetModules,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub target_parameters: Vec<String>,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub modules_to_save: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trainable_token_indices: Option<TokenIndices>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ensure_weight_tying: bool,
    #[serde(default, skip_serializing)]
    pub feedforward_modules: Option<TargetModules>,
}

/// The value of `layers_to_transform`: one layer's index, or a list.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Layers {
    One(usize),
    Several(Vec<usize>),
}

/// The value of `trainable_token_indices`: ids in the embedding, or ids by the end of a module's path.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum TokenIndices {
    OfEmbedding(Vec<u32>),
    ByModule(IndexMap<String, Vec<u32>>),
}

fn default_rank_or_alpha<T: From<u8>>() -> T {
    8.into()
}

fn no_bias() -> Bias {
    Bias::None
}

/// Writes alpha as an integer if it is one, because some inference servers accept nothing else.
fn serialize_alpha<S: serde::Serializer>(alpha: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    let is_whole = *alpha == (*alpha as i64) as f64;
    if is_whole { serializer.serialize_i64(*alpha as i64) } else { serializer.serialize_f64(*alpha) }
}

/// A targeted module, with its rank and alpha after `rank_pattern` and `alpha_pattern`.
pub struct RankedTarget<'a> {
    pub module: &'a BaseModule,
    pub rank: usize,
    pub alpha: f64,
}

impl PeftConfig {
    /// The config of a LoRA on these modules that is trained with these `lora` settings.
    pub fn new(lora: &Lora, base_modules: &BaseModules, targets: &[&BaseModule]) -> Self {
        let ranks: IndexMap<_, _> =
            lora.rank_pattern.iter().map(|(pattern, rank)| (pattern.clone(), rank.get())).collect();
        let config = Self {
            lora_alpha: lora.alpha,
            rank_pattern: (!ranks.is_empty()).then_some(ranks),
            alpha_pattern: (!lora.alpha_pattern.is_empty()).then(|| lora.alpha_pattern.clone()),
            bias: lora.bias,
            use_rslora: lora.use_rslora,
            use_dora: lora.use_dora,
            modules_to_save: lora.modules_to_save.clone(),
            ..Self::plain(lora.r.get(), base_modules, targets)
        };
        config.with_dropout(lora.dropout)
    }

    /// The config of a LoRA with alpha equal to `r`, so that its scale is 1.
    pub fn plain(r: usize, base_modules: &BaseModules, targets: &[&BaseModule]) -> Self {
        Self {
            peft_type: "LORA".into(),
            task_type: Some("CAUSAL_LM".into()),
            base_model_name_or_path: None,
            revision: None,
            r,
            lora_alpha: r as f64,
            lora_dropout: 0.0,
            bias: Bias::None,
            target_modules: base_modules.names_for(targets),
            target_parameters: base_modules.parameter_names_for(targets),
            use_rslora: false,
            use_dora: false,
            fan_in_fan_out: base_modules.fan_in_fan_out,
            rank_pattern: None,
            alpha_pattern: None,
            exclude_modules: None,
            layers_to_transform: None,
            modules_to_save: Vec::new(),
            trainable_token_indices: None,
            ensure_weight_tying: false,
            feedforward_modules: None,
        }
    }

    /// Sets the base model's name and revision, and replaces the dropout if one is given.
    pub fn for_model(self, name: Option<&str>, revision: Option<String>, dropout: Option<f64>) -> Self {
        let dropout = dropout.unwrap_or(self.lora_dropout);
        let config = Self { base_model_name_or_path: name.map(Into::into), revision, ..self };
        config.with_dropout(dropout)
    }

    /// PEFT refuses a config that has both `target_parameters` and dropout, so such a config does not record its dropout.
    fn with_dropout(self, dropout: f64) -> Self {
        let lora_dropout = if self.target_parameters.is_empty() { dropout } else { 0.0 };
        Self { lora_dropout, ..self }
    }

    /// Reads a config, and refuses one whose type or options are not implemented. A null stands for the default, and
    /// without `target_modules` the targets are the `stored_modules`, which have tensors in the file.
    pub(super) fn parse(mut settings: Value, stored_modules: Vec<String>) -> Result<Self> {
        if let Some(option) = first_set(&settings, &UNSUPPORTED_OPTIONS) {
            return Err(unimplemented(option));
        }

        if let Some(fields) = settings.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
            fields.entry("target_modules").or_insert(stored_modules.into());
        }

        if let Some(init) = settings["init_lora_weights"].as_str()
            && !SUPPORTED_INITS.contains(&init.to_lowercase().as_str())
        {
            bail!(
                "its `init_lora_weights` is {}, which changes the base model; convert it to a plain LoRA with PEFT",
                quote(init)
            );
        }
        if let Some(peft_type) = settings["peft_type"].as_str()
            && !["LORA", "LOHA", "LOKR", "IA3"].contains(&peft_type)
        {
            bail!(
                "its `peft_type` is {}, which is not implemented; the choices are LORA, LOHA, LOKR, IA3",
                quote(peft_type)
            );
        }
        deserialize_config(settings)
    }

    /// Whether `modules_to_save` names the module or one around it.
    pub(super) fn saves(&self, module: &BaseModule) -> bool {
        self.modules_to_save.iter().any(|name| is_at_or_inside(module, name) || module.matches_name(name))
    }

    /// The modules that `target_modules` picks, less those that `exclude_modules`, `modules_to_save` or
    /// `layers_to_transform` rule out, and then those that `target_parameters` picks.
    pub(super) fn targets<'a>(&self, base_modules: &'a BaseModules) -> Result<Vec<RankedTarget<'a>>> {
        let excluded = match &self.exclude_modules {
            Some(names) => base_modules.matching(names)?,
            None => Vec::new(),
        };
        let ranks = ValueByPath::compile(self.rank_pattern.as_ref(), self.r)?;
        let alphas = ValueByPath::compile(self.alpha_pattern.as_ref(), self.lora_alpha)?;
        let is_lora = self.peft_type == "LORA";

        let mut modules = base_modules.matching(&self.target_modules)?;
        modules.retain(|module| !self.saves(module));
        // Of the types that are read here, PEFT puts only a LoRA on an embedding.
        if !is_lora {
            modules.retain(|module| !module.is_embedding);
        }
        // PEFT keeps a target that is named by its whole path, whatever its layer.
        restrict(&mut modules, &excluded, self.layers(), |module| self.lists_whole_path(module));
        if self.use_dora && modules.iter().any(|module| module.is_embedding) {
            return Err(input_error!("DoRA on an embedding is not implemented").at_key("lora.use_dora"));
        }

        let by_parameter = base_modules.matching_parameters(&self.target_parameters);
        let has_experts = by_parameter.iter().any(|module| module.experts().is_some());
        if has_experts && (self.use_dora || !is_lora) {
            let error = input_error!("experts take only a plain LoRA, as in PEFT, and not DoRA");
            return Err(error.at_key("lora.use_dora"));
        }
        // A module that both keys pick is a target only once.
        modules.retain(|module| !module.is_among(&by_parameter));
        modules.extend(by_parameter);

        let mut targets = Vec::new();
        for module in modules {
            targets.push(RankedTarget { module, rank: ranks.get(&module.path), alpha: alphas.get(&module.path) });
        }
        Ok(targets)
    }

    /// The layers in `layers_to_transform`, which are none if it is not set.
    fn layers(&self) -> &[usize] {
        match &self.layers_to_transform {
            Some(Layers::One(layer)) => std::slice::from_ref(layer),
            Some(Layers::Several(layers)) => layers,
            None => &[],
        }
    }

    /// Whether `target_modules` is a list that has the module's whole path.
    fn lists_whole_path(&self, module: &BaseModule) -> bool {
        match &self.target_modules {
            TargetModules::Names(names) => names.iter().any(|name| name.as_str() == &*module.path),
            TargetModules::Pattern(_) => false,
        }
    }
}

/// Whether `name` is a run of whole parts anywhere in the module's path.
fn is_at_or_inside(module: &BaseModule, name: &str) -> bool {
    format!(".{}.", module.path).contains(&format!(".{name}."))
}

/// A compiled `rank_pattern` or `alpha_pattern`.
struct ValueByPath<T> {
    patterns: Vec<(Regex, T)>,
    default: T,
}

impl<T: Copy> ValueByPath<T> {
    fn compile(values: Option<&IndexMap<String, T>>, default: T) -> Result<Self> {
        let mut patterns = Vec::new();
        if let Some(values) = values {
            for (pattern, &value) in values {
                let any_parent_modules = r"(?:.*\.)?";
                let regex = full_match_regex(pattern, any_parent_modules)?;
                patterns.push((regex, value));
            }
        }
        Ok(Self { patterns, default })
    }

    /// The value of the first pattern that matches the path in any spelling, or a suffix of that after a dot.
    /// A spelling is the path as one of transformers' model classes has it, such as with `language_model.` in it.
    fn get(&self, path: &str) -> T {
        for (regex, value) in &self.patterns {
            if matches_any_spelling(regex, path) {
                return *value;
            }
        }
        self.default
    }
}

/// Deserializes an adapter's config file. An error names the field at fault.
pub fn deserialize_config<T: serde::de::DeserializeOwned>(settings: Value) -> Result<T> {
    const MAX_MESSAGE_LENGTH: usize = 300;

    serde_path_to_error::deserialize(settings)
        .map_err(|error| input_error!("{}", clip(&error.to_string(), MAX_MESSAGE_LENGTH)).within(CONFIG))
}

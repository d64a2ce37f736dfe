//! Selects a base model's modules by PEFT's rules for `target_modules` and `target_parameters`, and finds the values of
//! those keys that select a given set of modules.
//!
//! A multimodal model has *towers*: one for text, and others for vision or audio. A path in the text tower has several
//! *spellings*, since transformers' classes begin it differently, as with `model.` or `model.language_model.`.

use fancy_regex::{Regex, escape};
use indexmap::{IndexMap, IndexSet};

use super::{
    base_modules::{BaseModule, BaseModules},
    spellings::spellings,
};
use crate::{
    config::TargetModules,
    error::{Error, Result, input_error},
    text::{list, quote},
};

/// The value of `target_modules` that picks every linear layer but the head and the routers.
const ALL_LINEAR: &str = "all-linear";

impl BaseModule {
    /// Whether PEFT reaches it only through `target_parameters`, since it is no linear layer in transformers. That
    /// holds for experts, and for every router but Gemma 4's, which is named `proj`.
    fn is_parameter_in_peft(&self) -> bool {
        self.experts().is_some() || (self.is_router && self.leaf() != "proj")
    }

    /// Whether `name` means its weight, as a name in `target_parameters`.
    fn matches_parameter(&self, name: &str) -> bool {
        if self.experts().is_some() {
            return self.matches_name(name);
        }
        self.is_linear() && name.strip_suffix(".weight").is_some_and(|name| self.matches_name(name))
    }
}

impl BaseModules {
    /// The modules that can take a LoRA by `target_modules`.
    pub(super) fn lora_candidates(&self) -> impl Iterator<Item = &BaseModule> {
        self.linears().chain(self.embedding())
    }

    /// The modules whose weights PEFT would pick for these `target_parameters`.
    pub(super) fn matching_parameters(&self, names: &[String]) -> Vec<&BaseModule> {
        self.modules.iter().filter(|module| names.iter().any(|name| module.matches_parameter(name))).collect()
    }

    /// The modules that `lora.target_parameters` picks. A name that matches nothing is an error.
    pub(super) fn select_parameters(&self, names: &[String]) -> Result<Vec<&BaseModule>> {
        for (index, name) in names.iter().enumerate() {
            if !self.modules.iter().any(|module| module.matches_parameter(name)) {
                return Err(self.unmatched_parameter(name).at_key(format_args!("lora.target_parameters.{index}")));
            }
        }
        Ok(self.matching_parameters(names))
    }

    /// The error for a name in `target_parameters` that matches nothing.
    fn unmatched_parameter(&self, name: &str) -> Error {
        let choices = short_expert_names(self.experts());
        let advice = if choices.is_empty() {
            "this model has no experts".into()
        } else {
            format!("there are {}", list(choices))
        };
        input_error!("no parameter matches {}; {advice}", quote(name))
    }

    /// The linear layers and the embedding that PEFT would pick for these `target_modules`, which may be none.
    pub(super) fn matching(&self, targets: &TargetModules) -> Result<Vec<&BaseModule>> {
        match targets {
            TargetModules::Pattern(pattern) if pattern == ALL_LINEAR => {
                Ok(self.linears().filter(|module| !module.is_head && !module.is_router).collect())
            }
            TargetModules::Pattern(pattern) => self.matching_pattern(pattern),
            TargetModules::Names(names) => {
                let is_named = |module: &&BaseModule| names.iter().any(|name| module.matches_name(name));
                Ok(self.lora_candidates().filter(is_named).collect())
            }
        }
    }

    /// The candidates whose paths match a regular expression. Other spellings count only if no path matches as it is.
    fn matching_pattern(&self, pattern: &str) -> Result<Vec<&BaseModule>> {
        let regex = full_match_regex(pattern, "")?;
        let exact: Vec<_> = self.lora_candidates().filter(|module| is_match(&regex, &module.path)).collect();
        if !exact.is_empty() {
            return Ok(exact);
        }
        Ok(self.lora_candidates().filter(|module| matches_any_spelling(&regex, &module.path)).collect())
    }

    /// The modules that the value of the config `key` picks. Unlike in [`Self::matching`], a name or pattern that matches
    /// nothing is an error. The embedding must be named in a list, since the patterns of stored runs were not meant for it.
    pub(super) fn select(&self, targets: &TargetModules, key: &str) -> Result<Vec<&BaseModule>> {
        let mut chosen = self.matching(targets).map_err(|error| error.at_key(key))?;
        match targets {
            TargetModules::Pattern(pattern) => {
                chosen.retain(|module| !module.is_embedding);
                if chosen.is_empty() && pattern != ALL_LINEAR {
                    let advice = "A string is read as a regular expression for the whole path. \
                                  To give names, write a list, such as `[q_proj]`.";
                    return Err(self.unmatched_module(pattern).note(advice).at_key(key));
                }
            }
            TargetModules::Names(names) => {
                for (index, name) in names.iter().enumerate() {
                    if !chosen.iter().any(|module| module.matches_name(name)) {
                        return Err(self.unmatched_module(name).at_key(format_args!("{key}.{index}")));
                    }
                }
            }
        }
        Ok(chosen)
    }

    /// The error for a name or pattern that matches no module.
    fn unmatched_module(&self, name: &str) -> Error {
        let leaves: IndexSet<_> = self.linears().map(BaseModule::leaf).collect();
        let error = input_error!("no module matches {}; the choices are {}", quote(name), list(leaves));
        if !self.has_experts() {
            return error;
        }
        error.note("For the experts, set `lora.target_parameters: [experts.gate_up_proj, experts.down_proj]`.")
    }

    /// The `target_parameters` that pick exactly the layers of experts and the routers among these modules.
    pub(super) fn parameter_names_for(&self, chosen: &[&BaseModule]) -> Vec<String> {
        let mut experts = Vec::new();
        let mut routers = Vec::new();
        for &module in chosen {
            if module.experts().is_some() {
                experts.push(module);
            } else if module.is_parameter_in_peft() {
                routers.push(module);
            }
        }

        let mut names = short_expert_names(experts.iter().copied());
        let picks_others_too = self.matching_parameters(&names).len() != experts.len();
        if picks_others_too {
            names = whole_paths(&experts);
        }
        names.extend(routers.iter().map(|module| format!("{}.weight", module.path)));
        names
    }

    /// The `target_modules` that pick exactly the linear layers and the embedding among these modules: the last parts
    /// of their paths if those pick no others, or else their whole paths. A model with towers or experts gets a
    /// pattern.
    pub(super) fn names_for(&self, chosen: &[&BaseModule]) -> TargetModules {
        let mut chosen = chosen.to_vec();
        // A weight of two dimensions is that of a linear layer or of an embedding.
        chosen.retain(|module| module.weight.shape().len() == 2 && !module.is_parameter_in_peft());

        // PEFT would match a list of names in the other towers too, and reads some as names of experts. A pattern is exact.
        if !chosen.is_empty() && (self.has_towers() || self.has_experts()) {
            return TargetModules::Pattern(pattern_for(&chosen));
        }

        let leaves: IndexSet<_> = chosen.iter().map(|module| module.leaf().to_owned()).collect();
        let picked_by_leaves = self.lora_candidates().filter(|module| leaves.contains(module.leaf())).count();
        if picked_by_leaves == chosen.len() {
            TargetModules::Names(leaves.into_iter().collect())
        } else {
            TargetModules::Names(whole_paths(&chosen))
        }
    }
}

fn whole_paths(modules: &[&BaseModule]) -> Vec<String> {
    modules.iter().map(|module| module.path.to_string()).collect()
}

/// The distinct names, such as `experts.down_proj`, that mean these layers of experts in every layer of the model.
fn short_expert_names<'a>(experts: impl Iterator<Item = &'a BaseModule>) -> Vec<String> {
    let names: IndexSet<_> = experts.map(|module| format!("experts.{}", module.leaf())).collect();
    names.into_iter().collect()
}

/// Applies `exclude_modules` and `layers_to_transform` to `targets`. It removes the `excluded` modules and, if any
/// `layers` are given, the modules that are in none of them, unless `ignores_layers` holds for those.
pub(super) fn restrict(
    targets: &mut Vec<&BaseModule>,
    excluded: &[&BaseModule],
    layers: &[usize],
    ignores_layers: impl Fn(&BaseModule) -> bool,
) {
    targets.retain(|module| !module.is_among(excluded));
    if layers.is_empty() {
        return;
    }

    let is_in_layers = |module: &BaseModule| module.layer().is_some_and(|layer| layers.contains(&layer));
    targets.retain(|module| ignores_layers(module) || is_in_layers(module));
}

/// Compiles a regular expression that must match a whole path. `prefix` is a pattern for what may come before it.
pub(super) fn full_match_regex(pattern: &str, prefix: &str) -> Result<Regex> {
    Regex::new(&format!("^{prefix}(?:{pattern})$"))
        .map_err(|error| input_error!("{} is not a valid regular expression: {error}", quote(pattern)))
}

/// Whether a path matches. A search that backtracks too much counts as no match.
fn is_match(regex: &Regex, path: &str) -> bool {
    regex.is_match(path).unwrap_or(false)
}

pub(super) fn matches_any_spelling(regex: &Regex, path: &str) -> bool {
    spellings(path).iter().any(|spelling| is_match(regex, spelling))
}

/// A module's path without the number of its layer. For a module in no layer, `before` is the whole path.
#[derive(PartialEq, Eq, Hash)]
struct Place<'a> {
    before: &'a str,
    after: &'a str,
}

/// A regular expression for exactly these modules' paths, with one alternative for each place within a layer.
fn pattern_for(chosen: &[&BaseModule]) -> String {
    let mut layers_by_place: IndexMap<Place, Vec<String>> = IndexMap::new();
    for module in chosen {
        if let Some(layer) = module.layer()
            && let Some((before, after)) = module.path.split_once(&format!(".{layer}."))
        {
            layers_by_place.entry(Place { before, after }).or_default().push(layer.to_string());
        } else {
            layers_by_place.entry(Place { before: &module.path, after: "" }).or_default();
        }
    }

    let mut alternatives = Vec::new();
    for (Place { before, after }, layers) in layers_by_place {
        if layers.is_empty() {
            alternatives.push(escape(before).into_owned());
        } else {
            alternatives.push(format!(r"{}\.({})\.{}", escape(before), layers.join("|"), escape(after)));
        }
    }
    alternatives.join("|")
}

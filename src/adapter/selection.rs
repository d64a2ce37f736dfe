//! Selects a base model's modules by PEFT's rules for `target_modules` and `target_parameters`, and finds the values of
//! those keys that select a given set of modules.

use fancy_regex::Regex;

use super::{
    base_modules::{BaseModule, BaseModules},
    spellings::spellings,
};
use crate::{
    config::TargetModules,
    error::{Result, input_error},
    text::{list, quote},
};

impl BaseModule {
    /// Whether PEFT reaches it only through `target_parameters`. Only Gemma 4's router is a linear layer there.
    fn is_parameter_in_peft(&self) -> bool {
        self.experts().is_some() || self.is_router && self.leaf() != "proj"
    }

    /// Whether `name` means its weight, as a name in `target_parameters`.
    fn matches_parameter(&self, name: &str) -> bool {
        match self.experts() {
            Some(_) => self.matches_name(name),
            None => self.is_linear() && name.strip_suffix(".weight").is_some_and(|name| self.matches_name(name)),
        }
    }
}

impl BaseModules {
    /// The modules that can take a LoRA by `target_modules`.
    fn lora_candidates(&self) -> impl Iterator<Item = &BaseModule> {
        self.linears().chain(self.embedding())
    }

    /// The modules whose weights PEFT would pick for these `target_parameters`.
    pub(super) fn matching_parameters(&self, names: &[String]) -> Vec<&BaseModule> {
        self.modules.iter().filter(|module| names.iter().any(|name| module.matches_parameter(name))).collect()
    }

    /// The modules that `lora.target_parameters` picks. A name that matches nothing is an error.
    pub(super) fn select_parameters(&self, names: &[String]) -> Result<Vec<&BaseModule>> {
        let Some(index) =
            names.iter().position(|name| !self.modules.iter().any(|module| module.matches_parameter(name)))
        else {
            return Ok(self.matching_parameters(names));
        };
        let known: indexmap::IndexSet<_> = self.experts().map(|module| format!("experts.{}", module.leaf())).collect();
        let advice =
            if known.is_empty() { "this model has no experts".into() } else { format!("there are {}", list(known)) };
        Err(input_error!("no parameter matches {}; {advice}", quote(&names[index]))
            .at_key(format_args!("lora.target_parameters.{index}")))
    }

    /// The linear layers and the embedding that PEFT would pick for these `target_modules`, which may be none.
    pub(super) fn matching(&self, targets: &TargetModules) -> Result<Vec<&BaseModule>> {
        Ok(match targets {
            TargetModules::Pattern(all) if all == "all-linear" => {
                self.linears().filter(|module| !module.is_head && !module.is_router).collect()
            }
            TargetModules::Pattern(pattern) => {
                let regex = full_match_regex(pattern, "")?;
                let matches = |path: &str| regex.is_match(path).unwrap_or(false);
                let exact: Vec<_> = self.lora_candidates().filter(|module| matches(&module.path)).collect();
                let in_another_spelling =
                    |module: &&BaseModule| spellings(&module.path).iter().any(|path| matches(path));
                if exact.is_empty() { self.lora_candidates().filter(in_another_spelling).collect() } else { exact }
            }
            TargetModules::Names(names) => {
                self.lora_candidates().filter(|module| names.iter().any(|name| module.matches_name(name))).collect()
            }
        })
    }

    /// The modules that the value of the config `key` picks. Unlike in [`Self::matching`], a name or pattern that matches
    /// nothing is an error. The embedding must be named in a list, since the patterns of stored runs were not meant for it.
    pub(super) fn select(&self, targets: &TargetModules, key: &str) -> Result<Vec<&BaseModule>> {
        let mut chosen = self.matching(targets).map_err(|error| error.at_key(key))?;
        chosen.retain(|module| !module.is_embedding || matches!(targets, TargetModules::Names(_)));
        let unmatched = |name: &str| {
            let leaves: indexmap::IndexSet<_> = self.linears().map(BaseModule::leaf).collect();
            let error = input_error!("no module matches {}; the choices are {}", quote(name), list(leaves));
            match self.experts().next() {
                Some(_) => error
                    .note("For the experts, set `lora.target_parameters: [experts.gate_up_proj, experts.down_proj]`."),
                None => error,
            }
        };
        match targets {
            TargetModules::Pattern(pattern) if chosen.is_empty() && pattern != "all-linear" => Err(unmatched(pattern)
                .note("A string is read as a regular expression for the whole path. To give names, write a list, such as `[q_proj]`.")
                .at_key(key)),
            TargetModules::Names(names) => {
                match names.iter().position(|name| !chosen.iter().any(|module| module.matches_name(name))) {
                    Some(index) => Err(unmatched(&names[index]).at_key(format_args!("{key}.{index}"))),
                    None => Ok(chosen),
                }
            }
            TargetModules::Pattern(_) => Ok(chosen),
        }
    }

    /// The `target_parameters` that pick exactly the layers of experts and the routers among these modules.
    pub(super) fn parameter_names_for(&self, chosen: &[&BaseModule]) -> Vec<String> {
        let (experts, routers): (Vec<&BaseModule>, Vec<_>) =
            chosen.iter().filter(|module| module.is_parameter_in_peft()).partition(|module| module.experts().is_some());
        let short: indexmap::IndexSet<_> = experts.iter().map(|module| format!("experts.{}", module.leaf())).collect();
        let mut names: Vec<_> = short.into_iter().collect();
        if self.matching_parameters(&names).len() != experts.len() {
            names = experts.iter().map(|module| module.path.to_string()).collect();
        }
        names.extend(routers.iter().map(|module| format!("{}.weight", module.path)));
        names
    }

    /// The `target_modules` that pick exactly the linear layers among these modules: the last parts of their paths if
    /// those pick no others, or else their whole paths.
    pub(super) fn names_for(&self, chosen: &[&BaseModule]) -> TargetModules {
        let chosen: Vec<_> = chosen
            .iter()
            .copied()
            .filter(|module| module.weight.shape().len() == 2 && !module.is_parameter_in_peft())
            .collect();
        // PEFT would match a list of names in the other towers too, and reads some as names of experts. A pattern is exact.
        if !chosen.is_empty() && (self.has_towers() || self.experts().next().is_some()) {
            return TargetModules::Pattern(pattern_for(&chosen));
        }
        let leaves: indexmap::IndexSet<_> = chosen.iter().map(|module| module.leaf().to_owned()).collect();
        let leaves_suffice =
            self.lora_candidates().filter(|module| leaves.contains(module.leaf())).count() == chosen.len();
        TargetModules::Names(if leaves_suffice {
            leaves.into_iter().collect()
        } else {
            chosen.iter().map(|module| module.path.to_string()).collect()
        })
    }
}

/// Applies `exclude_modules` and `layers_to_transform` to `targets`. It removes the `excluded` modules and, if any
/// `layers` are given, the modules that are in none of them, unless `ignores_layers` holds for those.
pub(super) fn restrict(
    targets: &mut Vec<&BaseModule>,
    excluded: &[&BaseModule],
    layers: &[usize],
    ignores_layers: impl Fn(&BaseModule) -> bool,
) {
    let is_in_layers = |module: &BaseModule| module.layer().is_some_and(|layer| layers.contains(&layer));
    targets.retain(|module| !module.is_among(excluded));
    targets.retain(|module| layers.is_empty() || ignores_layers(module) || is_in_layers(module));
}

/// Compiles a regular expression that must match a whole path. `prefix` is a pattern for what may come before it.
pub(super) fn full_match_regex(pattern: &str, prefix: &str) -> Result<Regex> {
    Regex::new(&format!("^{prefix}(?:{pattern})$"))
        .map_err(|error| input_error!("{} is not a valid regular expression: {error}", quote(pattern)))
}

/// A regular expression for exactly these modules' paths, with one alternative for each place within a layer.
fn pattern_for(chosen: &[&BaseModule]) -> String {
    let mut places = indexmap::IndexMap::<_, Vec<_>>::new();
    for module in chosen {
        let layer = module.layer().map(|layer| layer.to_string());
        let around = layer.as_ref().and_then(|layer| module.path.split_once(&format!(".{layer}.")));
        places.entry(around.unwrap_or((&module.path, ""))).or_default().extend(layer.filter(|_| around.is_some()));
    }
    let alternatives = places.into_iter().map(|((before, after), layers)| match layers.is_empty() {
        true => fancy_regex::escape(before).into_owned(),
        false => format!(r"{}\.({})\.{}", fancy_regex::escape(before), layers.join("|"), fancy_regex::escape(after)),
    });
    alternatives.collect::<Vec<_>>().join("|")
}

//! What adapters need to know of a model, and which of its modules a config picks.

use std::{any::Any, collections::HashMap, sync::Arc};

use fancy_regex::Regex;

use crate::{
    config::TargetModules,
    error::{Result, input_error},
    graph::{Graph, Module, Parameter},
    nn::{Embedding, Linear, Norm},
    text::{list, quote},
};

/// A model's frozen linear layers, and its norms that have a bias.
#[derive(Clone, Default)]
pub struct Host {
    pub modules: Vec<HostModule>,
    by_path: HashMap<Arc<str>, usize>,
    /// Its frozen embeddings and its head, by path. PEFT may save copies of them with an adapter.
    pub ends: Vec<(String, Parameter)>,
    /// llama.cpp's name for the family, and its head size.
    pub gguf: Option<(&'static str, usize)>,
    /// Files hold its linear weights as `[in, out]`.
    pub fan_in_fan_out: bool,
}

#[derive(Clone)]
pub struct HostModule {
    /// Its place among the graph's named modules.
    pub id: usize,
    pub path: Arc<str>,
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    pub is_head: bool,
}

impl HostModule {
    pub fn is_linear(&self) -> bool {
        self.weight.shape().len() == 2
    }

    /// A linear layer's input and output.
    pub fn widths(&self) -> (usize, usize) {
        (self.weight.shape().last().copied().unwrap_or(0), self.weight.shape().first().copied().unwrap_or(0))
    }

    /// The last part of its path.
    pub fn leaf(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// The first number in its path.
    pub fn layer(&self) -> Option<usize> {
        self.path.split('.').find_map(|part| part.parse().ok())
    }

    /// A glob for every module in its layer.
    pub fn layer_glob(&self) -> Option<String> {
        let parts: Vec<_> = self.path.split('.').collect();
        let number = parts.iter().position(|part| part.parse::<usize>().is_ok()).filter(|at| at + 1 < parts.len())?;
        Some(format!("{}.*", glob::Pattern::escape(&parts[..=number].join("."))))
    }

    /// Whether `name` is its path or a dotted end of it.
    pub fn answers_to(&self, name: &str) -> bool {
        self.path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
    }
}

impl Host {
    pub fn of(graph: &Graph, head: &str) -> Self {
        let adaptable = graph.named_modules().into_iter().enumerate().filter_map(|(id, (path, module))| {
            let kind = &*module as &dyn Any;
            let mut parameters = module.parameters().into_iter();
            let weight = parameters.next().filter(|weight| !weight.is_trained())?;
            let bias = parameters.next();
            let takes = kind.is::<Linear>() || kind.is::<Norm>() && bias.is_some();
            takes.then(|| HostModule { id, is_head: path == head, path: path.into(), weight, bias })
        });
        let modules: Vec<_> = adaptable.collect();
        let by_path = modules.iter().enumerate().map(|(index, module)| (module.path.clone(), index)).collect();
        let end = |(path, module): (String, Arc<dyn Module>)| {
            let weight = module.parameters().into_iter().next().filter(|weight| !weight.is_trained())?;
            (path == head || (&*module as &dyn Any).is::<Embedding>()).then_some((path, weight))
        };
        Self { modules, by_path, ends: graph.named_modules().into_iter().filter_map(end).collect(), ..Self::default() }
    }

    pub fn get(&self, path: &str) -> Option<&HostModule> {
        self.by_path.get(path).map(|&index| &self.modules[index])
    }

    pub fn linears(&self) -> impl Iterator<Item = &HostModule> {
        self.modules.iter().filter(|module| module.is_linear())
    }

    /// The linear layers that PEFT would pick.
    pub fn matching(&self, targets: &TargetModules) -> Result<Vec<&HostModule>> {
        Ok(match targets {
            TargetModules::Pattern(all) if all == "all-linear" => {
                self.linears().filter(|module| !module.is_head).collect()
            }
            TargetModules::Pattern(pattern) => {
                let whole = pattern_of(pattern, "")?;
                self.linears().filter(|module| whole.is_match(&module.path).unwrap_or(false)).collect()
            }
            TargetModules::Names(names) => {
                self.linears().filter(|module| names.iter().any(|name| module.answers_to(name))).collect()
            }
        })
    }

    /// The same, but an entry that matches nothing is an error.
    pub fn select(&self, targets: &TargetModules) -> Result<Vec<&HostModule>> {
        const KEY: &str = "lora.target_modules";
        let chosen = self.matching(targets).map_err(|error| error.at_key(KEY))?;
        let unmatched = |name: &str| {
            let leaves: indexmap::IndexSet<_> = self.linears().map(HostModule::leaf).collect();
            input_error!("no module matches {}; there are {}", quote(name), list(leaves))
        };
        match targets {
            TargetModules::Pattern(pattern) if chosen.is_empty() && pattern != "all-linear" => Err(unmatched(pattern)
                .note("A text is a regular expression for the whole path. For names, give a list.")
                .at_key(KEY)),
            TargetModules::Names(names) => {
                match names.iter().position(|name| !chosen.iter().any(|module| module.answers_to(name))) {
                    Some(index) => Err(unmatched(&names[index]).at_key(format_args!("{KEY}.{index}"))),
                    None => Ok(chosen),
                }
            }
            TargetModules::Pattern(_) => Ok(chosen),
        }
    }

    /// Names that pick exactly these modules: their last parts if that is enough, else their paths.
    pub fn names_for(&self, chosen: &[&HostModule]) -> TargetModules {
        let leaves: indexmap::IndexSet<_> = chosen.iter().map(|module| module.leaf().to_owned()).collect();
        let enough = self.linears().filter(|module| leaves.contains(module.leaf())).count() == chosen.len();
        TargetModules::Names(if enough {
            leaves.into_iter().collect()
        } else {
            chosen.iter().map(|m| m.path.to_string()).collect()
        })
    }
}

/// A regular expression for a whole path, after `lead`.
pub(super) fn pattern_of(pattern: &str, lead: &str) -> Result<Regex> {
    Regex::new(&format!("^{lead}(?:{pattern})$"))
        .map_err(|error| input_error!("{} is no regular expression: {error}", quote(pattern)))
}

//! Lists the modules of a base model that adapters can change, and selects among them by PEFT's rules for
//! `target_modules`.

use std::{any::Any, collections::HashMap, sync::Arc};

use fancy_regex::Regex;

use crate::{
    config::TargetModules,
    error::{Result, input_error},
    graph::{Graph, Module, Parameter},
    nn::{Embedding, Linear, Norm},
    text::{list, quote},
};

/// A model's adaptable modules: its frozen linear layers, and its frozen norms that have a bias.
#[derive(Clone, Default)]
pub struct BaseModules {
    pub modules: Vec<BaseModule>,
    /// Each module's index in `modules`.
    by_path: HashMap<Arc<str>, usize>,
    /// The weights of the frozen embeddings and the output head, by path. PEFT may save copies of them with an adapter.
    pub embeddings_and_head: Vec<(String, Parameter)>,
    /// llama.cpp's name for the architecture, and the size of an attention head. `None` for a model built from
    /// graph.yaml.
    pub gguf: Option<(&'static str, usize)>,
    /// Whether the model's files hold linear weights as `[in, out]`, as GPT-2's do.
    pub fan_in_fan_out: bool,
}

/// One adaptable module of the base model.
#[derive(Clone)]
pub struct BaseModule {
    /// Its index among the graph's named modules.
    pub id: usize,
    /// Its dotted path, such as `model.layers.0.self_attn.q_proj`.
    pub path: Arc<str>,
    /// `[out, in]` for a linear layer, and `[width]` for a norm.
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    /// Whether it is the output head, which gives the logits.
    pub is_head: bool,
}

impl BaseModule {
    pub fn is_linear(&self) -> bool {
        self.weight.shape().len() == 2
    }

    /// Whether it is an output head that shares its weight with the embedding.
    pub fn is_tied_head(&self) -> bool {
        self.is_head && self.weight.name() != format!("{}.weight", self.path)
    }

    /// A linear layer's `(in_features, out_features)`.
    pub fn widths(&self) -> (usize, usize) {
        (self.weight.shape().last().copied().unwrap_or(0), self.weight.shape().first().copied().unwrap_or(0))
    }

    /// The last part of its path, such as `q_proj`.
    pub fn leaf(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// The index of its layer, which is the first number in its path.
    pub fn layer(&self) -> Option<usize> {
        self.path.split('.').find_map(|part| part.parse().ok())
    }

    /// A glob that matches every module in its layer, such as `model.layers.3.*`.
    pub fn layer_glob(&self) -> Option<String> {
        let parts: Vec<_> = self.path.split('.').collect();
        let number = parts.iter().position(|part| part.parse::<usize>().is_ok()).filter(|at| at + 1 < parts.len())?;
        Some(format!("{}.*", glob::Pattern::escape(&parts[..=number].join("."))))
    }

    /// Whether `name` is its whole path, or a suffix of it that starts after a dot.
    pub fn matches_name(&self, name: &str) -> bool {
        self.path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
    }
}

impl BaseModules {
    /// Collects the adaptable modules of a graph. `head` is the path of its output head.
    pub fn of(graph: &Graph, head: &str) -> Self {
        let adaptable = graph.named_modules().into_iter().enumerate().filter_map(|(id, (path, module))| {
            let any = &*module as &dyn Any;
            let mut parameters = module.parameters().into_iter();
            let weight = parameters.next().filter(|weight| !weight.is_trained())?;
            let bias = parameters.next();
            let is_adaptable = any.is::<Linear>() || any.is::<Norm>() && bias.is_some();
            is_adaptable.then(|| BaseModule { id, is_head: path == head, path: path.into(), weight, bias })
        });
        let modules: Vec<_> = adaptable.collect();
        let by_path = modules.iter().enumerate().map(|(index, module)| (module.path.clone(), index)).collect();
        let embedding_or_head = |(path, module): (String, Arc<dyn Module>)| {
            let weight = module.parameters().into_iter().next().filter(|weight| !weight.is_trained())?;
            (path == head || (&*module as &dyn Any).is::<Embedding>()).then_some((path, weight))
        };
        Self {
            modules,
            by_path,
            embeddings_and_head: graph.named_modules().into_iter().filter_map(embedding_or_head).collect(),
            ..Self::default()
        }
    }

    pub fn get(&self, path: &str) -> Option<&BaseModule> {
        self.by_path.get(path).map(|&index| &self.modules[index])
    }

    pub fn linears(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().filter(|module| module.is_linear())
    }

    /// The linear layers that PEFT would pick for these `target_modules`, which may be none.
    pub fn matching(&self, targets: &TargetModules) -> Result<Vec<&BaseModule>> {
        Ok(match targets {
            TargetModules::Pattern(all) if all == "all-linear" => {
                self.linears().filter(|module| !module.is_head).collect()
            }
            TargetModules::Pattern(pattern) => {
                let regex = full_match_regex(pattern, "")?;
                self.linears().filter(|module| regex.is_match(&module.path).unwrap_or(false)).collect()
            }
            TargetModules::Names(names) => {
                self.linears().filter(|module| names.iter().any(|name| module.matches_name(name))).collect()
            }
        })
    }

    /// The linear layers that `lora.target_modules` picks. Unlike in [`Self::matching`], a name or pattern that matches
    /// nothing is an error.
    pub fn select(&self, targets: &TargetModules) -> Result<Vec<&BaseModule>> {
        const KEY: &str = "lora.target_modules";
        let chosen = self.matching(targets).map_err(|error| error.at_key(KEY))?;
        let unmatched = |name: &str| {
            let leaves: indexmap::IndexSet<_> = self.linears().map(BaseModule::leaf).collect();
            input_error!("no module matches {}; there are {}", quote(name), list(leaves))
        };
        match targets {
            TargetModules::Pattern(pattern) if chosen.is_empty() && pattern != "all-linear" => Err(unmatched(pattern)
                .note("A text is a regular expression for the whole path. For names, give a list.")
                .at_key(KEY)),
            TargetModules::Names(names) => {
                match names.iter().position(|name| !chosen.iter().any(|module| module.matches_name(name))) {
                    Some(index) => Err(unmatched(&names[index]).at_key(format_args!("{KEY}.{index}"))),
                    None => Ok(chosen),
                }
            }
            TargetModules::Pattern(_) => Ok(chosen),
        }
    }

    /// The `target_modules` that pick exactly these modules: the last parts of their paths if those pick no others, or
    /// else their whole paths.
    pub fn names_for(&self, chosen: &[&BaseModule]) -> TargetModules {
        let leaves: indexmap::IndexSet<_> = chosen.iter().map(|module| module.leaf().to_owned()).collect();
        let leaves_suffice = self.linears().filter(|module| leaves.contains(module.leaf())).count() == chosen.len();
        TargetModules::Names(if leaves_suffice {
            leaves.into_iter().collect()
        } else {
            chosen.iter().map(|m| m.path.to_string()).collect()
        })
    }
}

/// Compiles a regular expression that must match a whole path. `prefix` is a pattern for what may come before it.
pub(super) fn full_match_regex(pattern: &str, prefix: &str) -> Result<Regex> {
    Regex::new(&format!("^{prefix}(?:{pattern})$"))
        .map_err(|error| input_error!("{} is no regular expression: {error}", quote(pattern)))
}

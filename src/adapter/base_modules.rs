//! Lists the modules of a base model that adapters can change, and selects among them by PEFT's rules for
//! `target_modules`.

use std::{any::Any, collections::HashMap, sync::Arc};

use fancy_regex::Regex;

use super::spellings::{is_in_another_tower, spellings};
use crate::{
    config::TargetModules,
    error::{Result, input_error},
    graph::{Graph, Module, Operation, Parameter},
    nn::{Attention, Embedding, ExpertLinear, GatedDeltaNet, Linear, Mamba2, Norm},
    ops::ScanHeads,
    text::{list, quote},
};

/// A model's adaptable modules: its frozen linear layers, its experts, and its frozen norms that have a bias.
#[derive(Clone, Default)]
pub struct BaseModules {
    pub modules: Vec<BaseModule>,
    /// Each module's index in `modules`.
    by_path: HashMap<Arc<str>, usize>,
    /// Its frozen embeddings and its norms without a bias, which only PEFT's adapters can change.
    pub others: Vec<BaseModule>,
    /// The ids of the tokens that the base model's own tokenizer does not have.
    pub new_tokens: Vec<u32>,
    /// Its architecture in llama.cpp, or `None` for a model built from graph.yaml.
    pub gguf: Option<GgufArchitecture>,
    /// The size of its first attention's heads.
    pub head_size: usize,
    /// The heads of its first recurrent layer that has any.
    pub scan_heads: Option<ScanHeads>,
    /// The starts of the names that files may have for the k and v of layers that use another layer's.
    unused_prefixes: Vec<String>,
    /// Whether the model's files hold linear weights as `[in, out]`, as GPT-2's do.
    pub fan_in_fan_out: bool,
}

/// An architecture of llama.cpp.
#[derive(Clone, Copy)]
pub struct GgufArchitecture {
    pub name: &'static str,
    /// Whether its RoPE turns neighbouring elements of a head together, so that q and k have their rows in another order.
    pub permutes_heads: bool,
}

impl GgufArchitecture {
    pub const fn named(name: &'static str) -> Self {
        Self { name, permutes_heads: false }
    }

    pub const fn permuted(name: &'static str) -> Self {
        Self { name, permutes_heads: true }
    }
}

/// One adaptable module of the base model.
#[derive(Clone)]
pub struct BaseModule {
    /// Its index among the graph's named modules.
    pub id: usize,
    /// Its dotted path, such as `model.layers.0.self_attn.q_proj`.
    pub path: Arc<str>,
    /// `[out, in]` for a linear layer, `[experts, out, in]` for experts, `[ids, width]` for an embedding, and `[width]` for a norm.
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    /// Whether it is the output head, which gives the logits.
    pub is_head: bool,
    /// Whether it is a linear layer that scores experts.
    pub is_router: bool,
    pub is_embedding: bool,
}

impl BaseModule {
    pub fn is_linear(&self) -> bool {
        self.weight.shape().len() == 2 && !self.is_embedding
    }

    /// How many experts it has a matrix for, if it is a layer of experts.
    pub fn experts(&self) -> Option<usize> {
        if let [experts, _, _] = self.weight.shape() { Some(*experts) } else { None }
    }

    /// Whether it is an output head that shares its weight with the embedding.
    pub fn is_tied_head(&self) -> bool {
        self.is_head && self.weight.name() != format!("{}.weight", self.path)
    }

    /// A linear layer's `(in_features, out_features)`. An embedding's input is as wide as the vocabulary.
    pub fn widths(&self) -> (usize, usize) {
        match *self.weight.shape() {
            [ids, width] if self.is_embedding => (ids, width),
            [.., output, input] => (input, output),
            _ => (self.weight.count(), self.weight.count()),
        }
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

    /// Whether `name` is its whole path in any spelling, or a suffix of that which starts after a dot.
    pub fn matches_name(&self, name: &str) -> bool {
        let ends_in_name =
            |path: &str| path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'));
        ends_in_name(&self.path)
            || name.contains("model.") && spellings(&self.path).iter().any(|path| ends_in_name(path))
    }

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
    /// Collects the adaptable modules of a graph. `head` is the path of its output head.
    pub fn of(graph: &Graph, head: &str) -> Self {
        let adaptable = graph.named_modules().into_iter().enumerate().filter_map(|(id, (path, module))| {
            let any = &*module as &dyn Any;
            let mut parameters = module.parameters().into_iter();
            let weight = parameters.next().filter(|weight| !weight.is_trained())?;
            let bias = parameters.next().filter(|_| !any.is::<ExpertLinear>());
            let (is_embedding, is_norm) = (any.is::<Embedding>(), any.is::<Norm>());
            let is_adaptable = any.is::<Linear>() || any.is::<ExpertLinear>() || is_norm || is_embedding;
            let is_router = any.downcast_ref().is_some_and(Linear::is_router);
            is_adaptable.then(|| BaseModule {
                id,
                is_head: path == head,
                is_router,
                is_embedding,
                path: path.into(),
                weight,
                bias,
            })
        });
        let (others, modules): (Vec<_>, Vec<_>) = adaptable
            .partition(|module| module.is_embedding || module.weight.shape().len() == 1 && module.bias.is_none());
        let by_path = modules.iter().enumerate().map(|(index, module)| (module.path.clone(), index)).collect();
        let head_size = |attention: Arc<Attention>| match attention.describe().operation {
            Operation::Attention { heads, .. } => heads.size,
            _ => 0,
        };
        let takers = graph
            .modules_of::<Attention>()
            .filter(|attention| attention.takes_keys())
            .filter_map(|attention| attention.describe().path);
        let delta_nets = graph.modules_of::<GatedDeltaNet>().map(|layer| layer.heads());
        Self {
            head_size: graph.modules_of().next().map_or(0, head_size),
            scan_heads: delta_nets.chain(graph.modules_of::<Mamba2>().map(|layer| layer.heads())).next(),
            unused_prefixes: takers
                .flat_map(|path| ["k_", "v_"].map(|start| format!("{path}.{start}")))
                .flat_map(|start| spellings(&start))
                .collect(),
            modules,
            by_path,
            others,
            ..Self::default()
        }
    }

    pub fn get(&self, path: &str) -> Option<&BaseModule> {
        self.by_path.get(path).map(|&index| &self.modules[index])
    }

    /// The modules and the [`Self::others`].
    pub fn all(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().chain(&self.others)
    }

    /// The module at `path` among [`Self::all`].
    pub fn find(&self, path: &str) -> Option<&BaseModule> {
        self.get(path).or_else(|| self.others.iter().find(|module| *module.path == *path))
    }

    /// The embedding of the input's tokens.
    pub fn embedding(&self) -> Option<&BaseModule> {
        self.others.iter().find(|module| module.is_embedding)
    }

    pub fn head(&self) -> Option<&BaseModule> {
        self.modules.iter().rfind(|module| module.is_head)
    }

    /// The embeddings and the output head, which have a row for each token.
    pub fn tables(&self) -> impl Iterator<Item = &BaseModule> {
        self.others.iter().filter(|module| module.is_embedding).chain(self.head())
    }

    /// The modules that can take a LoRA by `target_modules`.
    fn lora_hosts(&self) -> impl Iterator<Item = &BaseModule> {
        self.linears().chain(self.embedding())
    }

    pub fn linears(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().filter(|module| module.is_linear())
    }

    /// Whether the model's files have other towers beside the one for text.
    pub(super) fn has_towers(&self) -> bool {
        self.linears().any(|module| module.path.starts_with("model.language_model."))
    }

    /// The layers of experts.
    pub fn experts(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().filter(|module| module.experts().is_some())
    }

    /// Whether a tensor of the model's or of an adapter's file is for a part that is not loaded, and so is no mistake.
    pub fn is_not_loaded(&self, name: &str) -> bool {
        let path = name.strip_prefix("base_model.model.").unwrap_or(name);
        is_in_another_tower(name) || self.unused_prefixes.iter().any(|prefix| path.starts_with(prefix))
    }

    /// The modules whose weights PEFT would pick for these `target_parameters`.
    pub fn matching_parameters(&self, names: &[String]) -> Vec<&BaseModule> {
        self.modules.iter().filter(|module| names.iter().any(|name| module.matches_parameter(name))).collect()
    }

    /// The modules that `lora.target_parameters` picks. A name that matches nothing is an error.
    pub fn select_parameters(&self, names: &[String]) -> Result<Vec<&BaseModule>> {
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
    pub fn matching(&self, targets: &TargetModules) -> Result<Vec<&BaseModule>> {
        Ok(match targets {
            TargetModules::Pattern(all) if all == "all-linear" => {
                self.linears().filter(|module| !module.is_head && !module.is_router).collect()
            }
            TargetModules::Pattern(pattern) => {
                let regex = full_match_regex(pattern, "")?;
                let matches = |path: &str| regex.is_match(path).unwrap_or(false);
                let exact: Vec<_> = self.lora_hosts().filter(|module| matches(&module.path)).collect();
                let in_another_spelling =
                    |module: &&BaseModule| spellings(&module.path).iter().any(|path| matches(path));
                if exact.is_empty() { self.lora_hosts().filter(in_another_spelling).collect() } else { exact }
            }
            TargetModules::Names(names) => {
                self.lora_hosts().filter(|module| names.iter().any(|name| module.matches_name(name))).collect()
            }
        })
    }

    /// The modules that `lora.target_modules` picks. Unlike in [`Self::matching`], a name or pattern that matches nothing
    /// is an error, and the embedding must be named, since stored runs have patterns that were not meant for it.
    pub fn select(&self, targets: &TargetModules) -> Result<Vec<&BaseModule>> {
        const KEY: &str = "lora.target_modules";
        let mut chosen = self.matching(targets).map_err(|error| error.at_key(KEY))?;
        chosen.retain(|module| !module.is_embedding || matches!(targets, TargetModules::Names(_)));
        let unmatched = |name: &str| {
            let leaves: indexmap::IndexSet<_> = self.linears().map(BaseModule::leaf).collect();
            let error = input_error!("no module matches {}; there are {}", quote(name), list(leaves));
            match self.experts().next() {
                Some(_) => error
                    .note("For the experts, set `lora.target_parameters: [experts.gate_up_proj, experts.down_proj]`."),
                None => error,
            }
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

    /// The `target_parameters` that pick exactly the layers of experts and the routers among these modules.
    pub fn parameter_names_for(&self, chosen: &[&BaseModule]) -> Vec<String> {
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
    pub fn names_for(&self, chosen: &[&BaseModule]) -> TargetModules {
        let chosen: Vec<_> = chosen
            .iter()
            .copied()
            .filter(|module| module.weight.shape().len() == 2 && !module.is_parameter_in_peft())
            .collect();
        // PEFT would find names in the other towers too, and takes some as names of experts. It leaves a pattern alone.
        if !chosen.is_empty() && (self.has_towers() || self.experts().next().is_some()) {
            return TargetModules::Pattern(pattern_for(&chosen));
        }
        let leaves: indexmap::IndexSet<_> = chosen.iter().map(|module| module.leaf().to_owned()).collect();
        let leaves_suffice = self.lora_hosts().filter(|module| leaves.contains(module.leaf())).count() == chosen.len();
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

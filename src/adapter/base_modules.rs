//! Lists the modules of a base model that adapters can change.
//!
//! A path has several *spellings*, since transformers' classes for a multimodal model give it different prefixes.

use std::{any::Any, collections::HashMap, sync::Arc};

use super::spellings::{is_in_another_tower, spellings};
use crate::{
    graph::{Graph, Module, Operation, Parameter},
    nn::{Attention, Embedding, ExpertLinear, GatedDeltaNet, Linear, Mamba2, Norm, Widths},
    ops::ScanHeads,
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
    /// The head size of its first attention layer.
    pub head_size: usize,
    /// The heads of its first recurrent layer that has any.
    pub scan_heads: Option<ScanHeads>,
    /// The name prefixes of the k and v tensors of layers that share another layer's KV. Files may have them, unused.
    unused_prefixes: Vec<String>,
    /// Whether the model's files hold linear weights as `[in, out]`, as GPT-2's do.
    pub fan_in_fan_out: bool,
}

/// An architecture of llama.cpp.
#[derive(Clone, Copy)]
pub struct GgufArchitecture {
    pub name: &'static str,
    /// Whether its RoPE is interleaved, so that the rows of q and k are in another order than in transformers.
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
    /// Describes one of a graph's named modules, if it is frozen and of a type that adapters can change.
    fn of(id: usize, path: &str, module: &dyn Module, head_path: &str) -> Option<Self> {
        let any = module as &dyn Any;
        let is_embedding = any.is::<Embedding>();
        let is_experts = any.is::<ExpertLinear>();
        let is_adaptable = any.is::<Linear>() || any.is::<Norm>() || is_experts || is_embedding;
        if !is_adaptable {
            return None;
        }

        // Each of these types lists its weight first, and then its bias if it has one.
        let mut parameters = module.parameters().into_iter();
        let weight = parameters.next()?;
        if weight.is_trained() {
            return None;
        }
        // No adapter changes the experts' biases.
        let bias = if is_experts { None } else { parameters.next() };

        let is_router = any.downcast_ref().is_some_and(Linear::is_router);
        Some(Self { id, path: path.into(), weight, bias, is_head: path == head_path, is_router, is_embedding })
    }

    pub(super) fn is_linear(&self) -> bool {
        self.weight.shape().len() == 2 && !self.is_embedding
    }

    /// Whether it is one of these modules.
    pub fn is_among(&self, modules: &[&Self]) -> bool {
        modules.iter().any(|other| other.id == self.id)
    }

    /// How many experts it has a matrix for, if it is a layer of experts.
    pub fn experts(&self) -> Option<usize> {
        match *self.weight.shape() {
            [experts, _, _] => Some(experts),
            _ => None,
        }
    }

    /// Whether it is an output head that shares its weight with the embedding.
    pub fn is_tied_head(&self) -> bool {
        // A shared weight is named after the embedding.
        self.is_head && self.weight.name() != format!("{}.weight", self.path)
    }

    /// A linear layer's widths. An embedding's input is as wide as the vocabulary.
    pub fn widths(&self) -> Widths {
        match *self.weight.shape() {
            [ids, width] if self.is_embedding => Widths { input: ids, output: width },
            [.., output, input] => Widths { input, output },
            // A norm keeps its width.
            _ => Widths { input: self.weight.count(), output: self.weight.count() },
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
        let number_at = parts.iter().position(|part| part.parse::<usize>().is_ok())?;
        let ends_in_number = number_at + 1 == parts.len();
        if ends_in_number {
            return None;
        }

        let layer_path = parts[..=number_at].join(".");
        Some(format!("{}.*", glob::Pattern::escape(&layer_path)))
    }

    /// Whether `name` is its whole path in any spelling, or a suffix of that which starts after a dot.
    pub fn matches_name(&self, name: &str) -> bool {
        if ends_in_name(&self.path, name) {
            return true;
        }
        // The spellings differ only in a prefix that ends in `model.`, so only such a name needs them.
        name.contains("model.") && spellings(&self.path).iter().any(|path| ends_in_name(path, name))
    }
}

/// Whether `name` is all of `path`, or a suffix of it that starts after a dot.
fn ends_in_name(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

impl BaseModules {
    /// Collects the adaptable modules of a graph. `head_path` is the path of its output head.
    pub fn of(graph: &Graph, head_path: &str) -> Self {
        let mut modules = Vec::new();
        let mut by_path = HashMap::new();
        let mut others = Vec::new();
        for (id, (path, module)) in graph.named_modules().into_iter().enumerate() {
            let Some(module) = BaseModule::of(id, &path, &*module, head_path) else { continue };
            let is_norm_without_bias = module.weight.shape().len() == 1 && module.bias.is_none();
            if module.is_embedding || is_norm_without_bias {
                others.push(module);
            } else {
                by_path.insert(module.path.clone(), modules.len());
                modules.push(module);
            }
        }

        Self {
            modules,
            by_path,
            others,
            head_size: first_head_size(graph),
            scan_heads: first_scan_heads(graph),
            unused_prefixes: shared_kv_prefixes(graph),
            ..Self::default()
        }
    }

    /// The module at `path` among `modules`. [`Self::find`] looks among the `others` too.
    pub fn get(&self, path: &str) -> Option<&BaseModule> {
        self.by_path.get(path).map(|&index| &self.modules[index])
    }

    /// Both `modules` and `others`.
    pub fn all(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().chain(&self.others)
    }

    /// The module at `path` among [`Self::all`].
    pub fn find(&self, path: &str) -> Option<&BaseModule> {
        self.get(path).or_else(|| self.others.iter().find(|module| *module.path == *path))
    }

    /// The embedding of the input's tokens, which is the first of the model's embeddings.
    pub fn embedding(&self) -> Option<&BaseModule> {
        self.others.iter().find(|module| module.is_embedding)
    }

    /// Whether `module` is the embedding of the input's tokens, and not another embedding.
    pub(super) fn is_token_embedding(&self, module: &BaseModule) -> bool {
        self.embedding().is_some_and(|embedding| embedding.id == module.id)
    }

    pub fn head(&self) -> Option<&BaseModule> {
        self.modules.iter().rfind(|module| module.is_head)
    }

    /// The embeddings and the output head, which have a row for each token.
    pub fn tables(&self) -> impl Iterator<Item = &BaseModule> {
        self.others.iter().filter(|module| module.is_embedding).chain(self.head())
    }

    pub fn linears(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().filter(|module| module.is_linear())
    }

    /// Whether the model is multimodal, with a vision or an audio tower beside the one for text.
    pub fn has_towers(&self) -> bool {
        self.linears().any(|module| module.path.starts_with("model.language_model."))
    }

    /// The layers of experts.
    pub fn experts(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().filter(|module| module.experts().is_some())
    }

    pub(super) fn has_experts(&self) -> bool {
        self.experts().next().is_some()
    }

    /// Whether a tensor of the model's or of an adapter's file is for a part that is not loaded, and so may be ignored.
    pub fn is_not_loaded(&self, name: &str) -> bool {
        let path = name.strip_prefix("base_model.model.").unwrap_or(name);
        is_in_another_tower(name) || self.unused_prefixes.iter().any(|prefix| path.starts_with(prefix))
    }
}

/// The head size of a graph's first attention layer, or 0 if it has none.
fn first_head_size(graph: &Graph) -> usize {
    let Some(attention) = graph.modules_of::<Attention>().next() else { return 0 };
    match attention.describe().operation {
        Operation::Attention { heads, .. } => heads.size,
        _ => 0,
    }
}

fn first_scan_heads(graph: &Graph) -> Option<ScanHeads> {
    if let Some(delta_net) = graph.modules_of::<GatedDeltaNet>().next() {
        return Some(delta_net.heads());
    }
    graph.modules_of::<Mamba2>().next().map(|mamba| mamba.heads())
}

/// The name prefixes, in every spelling, of the k and v tensors of the layers that share another layer's KV.
fn shared_kv_prefixes(graph: &Graph) -> Vec<String> {
    let mut prefixes = Vec::new();
    for attention in graph.modules_of::<Attention>() {
        if attention.takes_keys()
            && let Some(path) = attention.describe().path
        {
            prefixes.extend(spellings(&format!("{path}.k_")));
            prefixes.extend(spellings(&format!("{path}.v_")));
        }
    }
    prefixes
}

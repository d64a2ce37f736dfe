//! Lists the modules of a base model that adapters can change.

use std::{any::Any, collections::HashMap, sync::Arc};

use super::spellings::{is_in_another_tower, spellings};
use crate::{
    graph::{Graph, Module, Operation, Parameter},
    nn::{Attention, Embedding, ExpertLinear, GatedDeltaNet, Linear, Mamba2, Norm},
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
    pub(super) fn is_linear(&self) -> bool {
        self.weight.shape().len() == 2 && !self.is_embedding
    }

    /// Whether it is one of these modules.
    pub fn is_among(&self, modules: &[&Self]) -> bool {
        modules.iter().any(|other| other.id == self.id)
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
        let sharing_layers = graph
            .modules_of::<Attention>()
            .filter(|attention| attention.takes_keys())
            .filter_map(|attention| attention.describe().path);
        let delta_nets = graph.modules_of::<GatedDeltaNet>().map(|layer| layer.heads());
        Self {
            head_size: graph.modules_of().next().map_or(0, head_size),
            scan_heads: delta_nets.chain(graph.modules_of::<Mamba2>().map(|layer| layer.heads())).next(),
            unused_prefixes: sharing_layers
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

    /// Both `modules` and `others`.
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

    pub fn linears(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().filter(|module| module.is_linear())
    }

    /// Whether the model is multimodal, with a vision or an audio tower beside the one for text.
    pub(super) fn has_towers(&self) -> bool {
        self.linears().any(|module| module.path.starts_with("model.language_model."))
    }

    /// The layers of experts.
    pub fn experts(&self) -> impl Iterator<Item = &BaseModule> {
        self.modules.iter().filter(|module| module.experts().is_some())
    }

    /// Whether a tensor of the model's or of an adapter's file is for a part that is not loaded, and so may be ignored.
    pub fn is_not_loaded(&self, name: &str) -> bool {
        let path = name.strip_prefix("base_model.model.").unwrap_or(name);
        is_in_another_tower(name) || self.unused_prefixes.iter().any(|prefix| path.starts_with(prefix))
    }
}

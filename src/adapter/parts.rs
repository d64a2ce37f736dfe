//! Defines an adapter in memory: a list of parts, each of which changes one module of the base model. Every adapter
//! type and file format is loaded into this form.

use std::{collections::HashSet, sync::Arc};

use super::{BaseModule, BaseModules, NativeScale, delta::Bias, peft_config::PeftConfig};
use crate::{
    graph::Parameter,
    nn::Delta,
    text::{plural, quote},
};

/// An adapter that is loaded or being trained. Clones share their parameters.
#[derive(Clone, Default)]
pub struct Adapter {
    /// Its parts, in the order of the model's modules.
    pub parts: Vec<Part>,
    /// Its type for display, such as `LoRA`, `DoRA` or `IA³`.
    pub method: &'static str,
    /// The model that its file says it was made for.
    pub base_model: Option<String>,
    /// The revision of that model on the hub, if its file names one.
    pub base_revision: Option<String>,
    /// Its PEFT config, if it is a PEFT LoRA. Only those can be trained and saved.
    pub lora: Option<PeftConfig>,
    /// The names of its file's tensors for parts of the model that are not loaded, such as a vision tower.
    pub ignored_tensors: Vec<String>,
    /// The weights of the new modules in a graph.yaml, if they were trained together with it.
    pub modules: Option<Vec<candle_core::Tensor>>,
}

/// An adapter's change to one module's weight or bias.
#[derive(Clone)]
pub struct Part {
    pub module: BaseModule,
    /// Computes the change.
    pub delta: Arc<dyn Delta>,
    /// Whether it changes the module's bias, and not its weight.
    pub is_bias: bool,
    /// Its rank, if its type has one.
    pub rank: Option<usize>,
    pub(super) native_scale: NativeScale,
}

impl Adapter {
    /// The parameters of all its parts. One that the embedding and a tied head share is there once.
    pub fn parameters(&self) -> Vec<Parameter> {
        let mut seen = HashSet::new();
        let mut parameters = Vec::new();
        for part in &self.parts {
            for parameter in part.delta.parameters() {
                if seen.insert(parameter.identity()) {
                    parameters.push(parameter);
                }
            }
        }
        parameters
    }

    /// Those of its parameters that take gradients. A file's copy of an embedding that was not trained takes none.
    pub fn trained_parameters(&self) -> Vec<Parameter> {
        self.parameters().into_iter().filter(Parameter::is_trained).collect()
    }

    /// Whether it changes an embedding or the output head.
    pub fn changes_tables(&self) -> bool {
        self.parts.iter().any(|part| part.module.is_head || part.module.is_embedding)
    }

    /// Whether it can change a token's row in `table`, which is the embedding or the head. Where single tokens are
    /// trained only those rows can change, and any other part on the table's weight can change them all.
    pub fn trains_token(&self, id: u32, table: &BaseModule, base_modules: &BaseModules) -> bool {
        if let Some(lora) = &self.lora
            && let Some(ids) = lora.trained_tokens(table, base_modules).or(lora.shared_tokens(table, base_modules))
        {
            return ids.contains(&id);
        }
        self.parts.iter().any(|part| part.module.id == table.id && !part.is_bias)
    }

    /// A warning if its file has tensors that are not used. `name` says which adapter it is.
    pub fn ignored_tensors_warning(&self, name: &str) -> Option<String> {
        let first = quote(self.ignored_tensors.first()?);
        let count = plural(self.ignored_tensors.len(), "tensor");
        Some(format!(
            "{} has {count} for parts of the model that text does not use, such as {first}; they are ignored",
            quote(name)
        ))
    }

    /// Puts the parts in the order of the model's modules, each weight before its bias.
    pub(super) fn sorted(mut self) -> Self {
        self.parts.sort_by_key(|part| (part.module.id, part.is_bias));
        self
    }
}

impl Part {
    /// A change to a module's weight that has no rank, and is applied as it is stored.
    pub(super) fn unscaled(module: &BaseModule, delta: impl Delta + 'static) -> Self {
        Self {
            module: module.clone(),
            delta: Arc::new(delta),
            is_bias: false,
            rank: None,
            native_scale: NativeScale::lora(1.0),
        }
    }

    /// A change of this rank to a module's weight.
    pub(super) fn ranked(module: &BaseModule, delta: Arc<dyn Delta>, rank: usize, native_scale: NativeScale) -> Self {
        Self { module: module.clone(), delta, is_bias: false, rank: Some(rank), native_scale }
    }

    /// A trained bias in place of the module's.
    pub(super) fn bias(module: &BaseModule, bias: Parameter) -> Self {
        Self { is_bias: true, ..Self::unscaled(module, Bias(bias)) }
    }

    /// The scale at which the library that wrote the adapter would run this part, such as α/r for a LoRA.
    pub fn own_scale(&self) -> f32 {
        self.native_scale.scale
    }
}

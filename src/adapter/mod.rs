//! Adapters, their files, and the registry through which every slider reaches a model.
//!
//! One law holds on every layer: output = base + Σ sᵢ · (adapterᵢ's output − base). Base weights never change.

mod control;
mod delta;
pub mod file;
mod fresh;
mod host;
mod registry;
mod scales;

use std::sync::Arc;

pub use control::Kind;
use control::Native;
pub use host::{Host, HostModule};
pub use registry::{Registry, Target};
pub use scales::{Globs, Report, Scales};

use crate::{graph::Parameter, nn::Delta};

/// What an adapter changes in a model, module by module.
#[derive(Clone, Default)]
pub struct Adapter {
    /// In the model's order.
    pub parts: Vec<Part>,
    /// `LoRA`, `DoRA`, `IA³`, …
    pub method: &'static str,
    /// The model that its file says it was made for.
    pub base_model: Option<String>,
    /// Its settings, if it is a PEFT LoRA, which is what can be trained and saved.
    pub lora: Option<file::PeftConfig>,
    /// The values of a graph.yaml's new modules, if they were trained beside it.
    pub modules: Option<Vec<candle_core::Tensor>>,
}

#[derive(Clone)]
pub struct Part {
    pub module: HostModule,
    pub delta: Arc<dyn Delta>,
    /// It changes the module's bias, and not its weight.
    pub is_bias: bool,
    pub rank: Option<usize>,
    native: Native,
}

impl Adapter {
    pub fn parameters(&self) -> Vec<Parameter> {
        self.parts.iter().flat_map(|part| part.delta.parameters()).collect()
    }

    fn sorted(mut self) -> Self {
        self.parts.sort_by_key(|part| (part.module.id, part.is_bias));
        self
    }
}

impl Part {
    /// The scale that its own library runs it at.
    pub fn own_scale(&self) -> f32 {
        self.native.scale
    }
}

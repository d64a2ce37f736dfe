//! Tells a base model's parameters apart by how they may be stored and held.

use std::collections::HashMap;

use crate::{
    adapter::{BaseModule, BaseModules},
    graph::Parameter,
    model::Base,
};

/// What a parameter is used as.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The weight of an inner module, which is a matrix that may be quantised.
    Inner,
    /// Any other matrix, such as an embedding, the head or a router.
    OtherMatrix,
    /// A parameter that is not multiplied as a matrix. It is held in f32, whatever the activations are.
    NotMatrix,
}

impl Role {
    pub fn is_matrix(self) -> bool {
        self != Self::NotMatrix
    }
}

/// The modules that can take adapters.
pub fn modules_of(base: &Base) -> BaseModules {
    let head_path = base.graph.last().and_then(|(_, head)| head.describe().path);
    BaseModules::of(&base.graph, &head_path.unwrap_or_default())
}

/// The *inner* modules: the linear layers and experts, except the head and the routers. Only these are quantised or stored
/// transposed.
pub struct InnerModules<'a> {
    /// By their weights' identities.
    by_weight: HashMap<usize, &'a BaseModule>,
}

impl<'a> InnerModules<'a> {
    pub fn among(modules: &'a BaseModules) -> Self {
        let mut by_weight = HashMap::new();
        for module in &modules.modules {
            if module.weight.shape().len() > 1 && !module.is_head && !module.is_router {
                by_weight.insert(module.weight.identity(), module);
            }
        }
        Self { by_weight }
    }

    pub fn iter(&self) -> impl Iterator<Item = &'a BaseModule> {
        self.by_weight.values().copied()
    }

    /// The inner module whose weight a parameter is, if any.
    pub fn owner(&self, parameter: &Parameter) -> Option<&'a BaseModule> {
        self.by_weight.get(&parameter.identity()).copied()
    }

    pub fn role(&self, parameter: &Parameter) -> Role {
        if self.owner(parameter).is_some() {
            return Role::Inner;
        }

        // The experts' biases have two dimensions too, and are no matrices.
        let is_matrix = parameter.shape().len() == 2 && !parameter.name().ends_with("bias");
        if is_matrix { Role::OtherMatrix } else { Role::NotMatrix }
    }
}

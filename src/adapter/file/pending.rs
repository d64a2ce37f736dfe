//! Hands out an adapter file's tensors to a format's reader, checks each of them, and makes sure that none is left
//! over.

use candle_core::{DType, Device, Tensor};
use indexmap::IndexMap;

use crate::{
    adapter::Adapter,
    error::{Result, bail},
    graph::Parameter,
    ops::all_finite,
    text::{list, plural, quote},
};

/// The tensors of an adapter file that its reader has not taken yet.
pub struct PendingTensors<'a> {
    pub tensors: IndexMap<String, Tensor>,
    /// Where tensors are put as they are taken.
    pub device: &'a Device,
    /// Whether [`Self::parameter`] gives parameters that take gradients.
    pub trainable: bool,
}

impl PendingTensors<'_> {
    /// Whether the file has a tensor of this name that has not been taken.
    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A tensor's shape, if the file has it and it has not been taken.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(Tensor::dims)
    }

    /// Takes a tensor, in f32 on the device. It is an error if it is missing, has another shape, or is not finite.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Some(tensor) = self.tensors.swap_remove(name) else {
            bail!("it has no tensor {}: it is incomplete, or was made for another model", quote(name));
        };
        if tensor.dims() != shape || shape.contains(&0) {
            bail!(
                "{} has the shape {:?}, and this model needs {shape:?}: it was made for another model",
                quote(name),
                tensor.dims()
            );
        }

        let tensor = tensor.to_dtype(DType::F32)?;
        if !all_finite(&tensor)? {
            bail!("{} holds NaN or infinite values", quote(name));
        }
        Ok(tensor.to_device(self.device)?)
    }

    /// Takes a tensor as a parameter of the same name.
    pub fn parameter(&mut self, name: &str, shape: &[usize]) -> Result<Parameter> {
        let values = self.take(name, shape)?;
        if self.trainable {
            Parameter::trained_holding(name, &values)
        } else {
            Parameter::frozen_holding(name, &values)
        }
    }

    /// Returns the adapter with its parts sorted. It is an error if a tensor is left over, or the adapter has no parts.
    pub fn finish(&self, adapter: Adapter) -> Result<Adapter> {
        if !self.tensors.is_empty() {
            let mut names: Vec<_> = self.tensors.keys().collect();
            names.sort();
            bail!(
                "it has {} that no module of this model takes, such as {}; was it made for another model?",
                plural(names.len(), "tensor"),
                list(names.iter().take(2))
            );
        }
        if adapter.parts.is_empty() {
            bail!("it adapts no module of this model");
        }
        Ok(adapter.sorted())
    }
}

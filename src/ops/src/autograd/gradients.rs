//! The gradients of a backward pass, summed by the tensor that they belong to.
//!
//! A trained parameter can have a buffer, which is its part of the optimiser's flat gradient. Its gradients are then
//! added there in place, and never exist as tensors of their own.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use candle_core::{DType, Result, Tensor, TensorId, backprop::GradStore};

use crate::{Backend, Compute, Matrix};

/// Where the gradient of one input goes: that tensor's id, or `None` if its gradient is not wanted.
#[derive(Clone, Copy)]
pub struct Slot(pub(crate) Option<TensorId>);

impl Slot {
    pub fn wanted(self) -> bool {
        self.0.is_some()
    }
}

/// The gradients that a backward pass has computed so far, by tensor id.
pub struct Gradients {
    pub(crate) backend: Arc<dyn Backend>,
    /// The gradients so far of the tensors that have no buffer.
    sums: HashMap<TensorId, Tensor>,
    /// Each is an f32 sum that is shaped like its parameter, and is added to in place.
    buffers: HashMap<TensorId, Tensor>,
    /// The tensors whose buffers have had a gradient.
    reached: HashSet<TensorId>,
}

impl Gradients {
    pub fn new(compute: &Compute) -> Self {
        Self {
            backend: compute.backend.clone(),
            sums: HashMap::new(),
            buffers: HashMap::new(),
            reached: HashSet::new(),
        }
    }

    /// From now on, adds the gradients of `parameter` to `buffer`, a contiguous f32 tensor of the same shape.
    pub fn sum_into(&mut self, parameter: &Tensor, buffer: Tensor) {
        self.buffers.insert(parameter.id(), buffer);
    }

    /// The slot's buffer if it has one, for the caller to add a gradient to.
    pub(crate) fn buffer(&mut self, slot: Slot) -> Option<Tensor> {
        let Slot(Some(id)) = slot else { return None };
        let buffer = self.buffers.get(&id)?;
        self.reached.insert(id);
        Some(buffer.clone())
    }

    /// Adds a gradient, which is computed only if the slot wants it.
    pub fn add(&mut self, slot: Slot, gradient: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        let backend = self.backend.clone();
        self.update(slot, |earlier| match earlier {
            Some(earlier) => backend.add(earlier, &gradient()?.to_dtype(earlier.dtype())?),
            None => gradient(),
        })
    }

    /// Adds a gradient by a function that is given the slot's sum so far, if it has one, and gives the new sum.
    pub(crate) fn update(&mut self, slot: Slot, new_sum: impl FnOnce(Option<&Tensor>) -> Result<Tensor>) -> Result<()> {
        let Slot(Some(id)) = slot else { return Ok(()) };
        if let Some(buffer) = self.buffer(slot) {
            // The buffer holds the sum so far, so the function gives only the new gradient.
            return self.backend.accumulate(&buffer, &new_sum(None)?.to_dtype(DType::F32)?);
        }

        let sum = new_sum(self.sums.get(&id))?;
        self.sums.insert(id, sum);
        Ok(())
    }

    /// Adds a gradient by a function that adds it to an f32 sum in place: to the slot's buffer if it has one, and
    /// otherwise to zeros that are shaped `like` the input.
    pub(crate) fn add_in_place(
        &mut self,
        slot: Slot,
        like: &Tensor,
        add: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<()> {
        if let Some(buffer) = self.buffer(slot) {
            return add(&buffer);
        }
        self.add(slot, || {
            let sum = like.zeros_like()?;
            add(&sum)?;
            Ok(sum)
        })
    }

    /// Gives `original` the gradient that its `copy` has gathered.
    pub fn transfer(&mut self, copy: &Tensor, original: &Tensor) -> Result<()> {
        let Some(gradient) = self.take(copy) else { return Ok(()) };
        self.add(Slot(Some(original.id())), || Ok(gradient))
    }

    /// Removes a tensor's gradient, if it has one that is not in a buffer.
    pub fn take(&mut self, tensor: &Tensor) -> Option<Tensor> {
        self.take_by_id(tensor.id())
    }

    pub(crate) fn take_by_id(&mut self, id: TensorId) -> Option<Tensor> {
        self.sums.remove(&id)
    }

    /// Whether any gradient has reached a tensor.
    pub fn has(&self, tensor: &Tensor) -> bool {
        self.sums.contains_key(&tensor.id()) || self.reached.contains(&tensor.id())
    }

    /// The gradients that are not in buffers, in the form that candle's optimisers take.
    pub fn into_store(self) -> GradStore {
        let mut store = GradStore::default();
        for (id, gradient) in self.sums {
            store.insert_id(id, gradient);
        }
        store
    }

    /// Passes `root`'s gradient on to the variables behind it in candle's graph.
    pub(crate) fn through_candle(&mut self, root: &Tensor) -> Result<()> {
        let Some(dy) = self.take(root) else { return Ok(()) };
        // candle's backward starts from ones, so the gradient goes in as a factor.
        let mut leaf_gradients = root.mul(&dy.to_dtype(root.dtype())?)?.backward()?;

        let leaves = root.sorted_nodes().into_iter().filter(|node| node.is_variable());
        for leaf in leaves {
            if let Some(gradient) = leaf_gradients.remove(leaf) {
                self.add(Slot(Some(leaf.id())), || gradient.detach().contiguous())?;
            }
        }
        Ok(())
    }

    /// Adds the column sums of `terms: [m, n]`, in f32. They are computed only if the slot wants them.
    pub(crate) fn add_column_sums(&mut self, slot: Slot, terms: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        let backend = self.backend.clone();
        self.add(slot, || {
            let terms = terms()?;
            // A row of ones times a matrix is the sums of its columns. Its scale is 1, and it is added to nothing.
            let ones = Tensor::ones((1, terms.dim(0)?), terms.dtype(), terms.device())?;
            let sums = backend.matmul(&ones, &Matrix::from(&terms), 1.0, None)?;
            sums.squeeze(0)?.to_dtype(DType::F32)
        })
    }
}

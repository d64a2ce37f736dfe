//! Reverse-mode differentiation on a tape of our own, joined to candle's autograd.
//!
//! A tape keeps only what each backward pass needs and frees it as it goes, where candle keeps every intermediate
//! until the end. The two mix freely: an operation's result is a candle variable, so plain candle code downstream
//! records itself as usual, and when such a result comes back into an operation, the stretch of candle's graph
//! behind it becomes one entry on the tape.

use std::collections::{HashMap, HashSet};

use candle_core::{CpuStorage, DType, Storage, StorageRef, Tensor, TensorId, Var, backprop::GradStore, op::BackpropOp};

use super::{Compute, Kernels, kernels::NOTHING};
use crate::{error::Result, random::Key};

type Backward = Box<dyn FnOnce(&mut Gradients) -> Result<()>>;

pub struct Tape {
    pub(super) kernels: &'static dyn Kernels,
    /// `None` when no gradients are wanted.
    entries: Option<Vec<(Key, Backward)>>,
    bridged: HashSet<TensorId>,
    /// The graph node that new entries are charged to.
    pub owner: Key,
}

/// Where the gradient of one input goes, if it is wanted.
#[derive(Clone, Copy)]
pub struct Slot(Option<TensorId>);

impl Slot {
    pub fn wanted(self) -> bool {
        self.0.is_some()
    }
}

impl Tape {
    pub fn new(compute: &Compute, recording: bool) -> Self {
        let entries = recording.then(Vec::new);
        Self { kernels: compute.kernels(), entries, bridged: HashSet::new(), owner: Key::default() }
    }

    pub fn recording(&self) -> bool {
        self.entries.is_some()
    }

    /// Declares an operation's input: its plain value, and the slot for its gradient.
    pub fn input(&mut self, x: &Tensor) -> (Tensor, Slot) {
        let wanted = self.recording() && x.track_op();
        if wanted && !x.is_variable() && self.bridged.insert(x.id()) {
            let root = x.clone();
            self.push(move |gradients| gradients.through_candle(&root));
        }
        (x.detach(), Slot(wanted.then(|| x.id())))
    }

    /// Declares the result of an operation, which must be in storage of its own, and its backward pass.
    pub fn output(
        &mut self,
        y: Tensor,
        wanted: bool,
        backward: impl FnOnce(Tensor, &mut Gradients) -> Result<()> + 'static,
    ) -> Result<Tensor> {
        if !wanted {
            return Ok(y);
        }
        let y = into_variable(y)?;
        self.on_gradient(y.id(), backward);
        Ok(y)
    }

    /// The same for a backward pass that needs the result, which it gets before the result's gradient.
    pub fn output_kept(
        &mut self,
        y: Tensor,
        wanted: bool,
        backward: impl FnOnce(Tensor, Tensor, &mut Gradients) -> Result<()> + 'static,
    ) -> Result<Tensor> {
        if !wanted {
            return Ok(y);
        }
        let y = into_variable(y)?;
        let kept = y.detach();
        self.on_gradient(y.id(), move |dy, gradients| backward(kept, dy, gradients));
        Ok(y)
    }

    fn on_gradient(&mut self, of: TensorId, backward: impl FnOnce(Tensor, &mut Gradients) -> Result<()> + 'static) {
        self.push(move |gradients| gradients.sums.remove(&of).map_or(Ok(()), |dy| backward(dy, gradients)));
    }

    fn push(&mut self, backward: impl FnOnce(&mut Gradients) -> Result<()> + 'static) {
        if let Some(entries) = &mut self.entries {
            entries.push((self.owner, Box::new(backward)));
        }
    }

    /// Adds to `gradients` what follows from `y` having the gradient `dy`, and empties the tape.
    /// `between` is told the owner of each entry before it runs, and may abandon the pass.
    pub fn backward(
        &mut self,
        y: &Tensor,
        dy: Tensor,
        gradients: &mut Gradients,
        between: &mut dyn FnMut(Key) -> Result<()>,
    ) -> Result<()> {
        let (_, slot) = self.input(y);
        gradients.add(slot, || Ok(dy))?;
        self.bridged.clear();
        while let Some((owner, backward)) = self.entries.as_mut().and_then(Vec::pop) {
            between(owner)?;
            backward(gradients)?;
        }
        Ok(())
    }

    pub fn add(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (a, to_a) = self.input(a);
        let (b, to_b) = self.input(b);
        self.output(self.kernels.add(&a, &b)?, to_a.wanted() || to_b.wanted(), move |dy, gradients| {
            gradients.add(to_a, || Ok(dy.clone()))?;
            gradients.add(to_b, || Ok(dy))
        })
    }

    /// The rows of `x` at `rows`, which may repeat.
    pub fn gather(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let ((x, to_x), picked) = (self.input(x), Tensor::new(rows, x.device())?);
        // CUDA's `index_add` takes its indices one after another, so it gets only the repeats. Each other row of the
        // gradient is looked up: the first that picked it, or a row of zeros.
        let mut first = vec![NOTHING; x.dim(0)?];
        let (mut later_places, mut repeated_rows) = (Vec::new(), Vec::new());
        for (place, &row) in (0u32..).zip(rows) {
            if let Some(unknown) = first.get_mut(row as usize).filter(|known| **known == NOTHING) {
                *unknown = place;
            } else {
                later_places.push(place);
                repeated_rows.push(row);
            }
        }
        self.output(x.contiguous()?.index_select(&picked, 0)?, to_x.wanted(), move |dy, gradients| {
            gradients.add(to_x, || {
                let (dy, indices) = (dy.contiguous()?, |values: Vec<u32>| Tensor::new(values, dy.device()));
                let dx = dy.index_select(&indices(first)?, 0)?;
                if repeated_rows.is_empty() {
                    return Ok(dx);
                }
                dx.index_add(&indices(repeated_rows)?, &dy.index_select(&indices(later_places)?, 0)?, 0)
            })
        })
    }

    /// Cuts the last dimension into parts of the given widths.
    pub fn split(&mut self, x: &Tensor, widths: &[usize]) -> Result<Vec<Tensor>> {
        let (x, to_x) = self.input(x);
        let last = x.rank().saturating_sub(1);
        let mut start = 0;
        let cut = widths.iter().map(|&width| {
            start += width;
            let part = x.narrow(last, start - width, width)?.force_contiguous()?;
            if to_x.wanted() { into_variable(part) } else { Ok(part) }
        });
        let parts = cut.collect::<candle_core::Result<Vec<_>>>()?;
        if to_x.wanted() {
            let places: Vec<_> = parts.iter().map(|part| (part.id(), part.shape().clone())).collect();
            let dtype = x.dtype();
            let device = x.device().clone();
            self.push(move |gradients| {
                let found = places.into_iter().map(|(id, shape)| {
                    gradients.sums.remove(&id).map_or_else(|| Tensor::zeros(shape, dtype, &device), Ok)
                });
                let found = found.collect::<candle_core::Result<Vec<_>>>()?;
                gradients.add(to_x, || Tensor::cat(&found, last))
            });
        }
        Ok(parts)
    }
}

/// Marks a tensor as a variable. `Var::from_tensor` would copy every activation, so this moves the storage instead,
/// which is why no other tensor may share it.
fn into_variable(fresh: Tensor) -> candle_core::Result<Tensor> {
    if !fresh.is_contiguous() || fresh.layout().start_offset() != 0 {
        return Ok(Var::from_tensor(&fresh)?.into_inner());
    }
    let lock = StorageRef::rwlock(&fresh.storage_and_layout().0);
    let storage = std::mem::replace(&mut *lock.write(), Storage::Cpu(CpuStorage::U8(Vec::new())));
    Ok(Tensor::from_storage(storage, fresh.shape(), BackpropOp::none(), true))
}

/// Gradients summed so far, by the tensor that they belong to.
pub struct Gradients {
    pub(super) kernels: &'static dyn Kernels,
    sums: HashMap<TensorId, Tensor>,
}

impl Gradients {
    pub fn new(compute: &Compute) -> Self {
        Self { kernels: compute.kernels(), sums: HashMap::new() }
    }

    /// Adds a gradient, which is computed only if the slot wants it.
    pub fn add(&mut self, slot: Slot, gradient: impl FnOnce() -> candle_core::Result<Tensor>) -> Result<()> {
        let Slot(Some(id)) = slot else { return Ok(()) };
        let gradient = gradient()?;
        let sum = match self.sums.remove(&id) {
            Some(earlier) => self.kernels.add(&earlier, &gradient.to_dtype(earlier.dtype())?)?,
            None => gradient,
        };
        self.sums.insert(id, sum);
        Ok(())
    }

    pub fn take(&mut self, tensor: &Tensor) -> Option<Tensor> {
        self.sums.remove(&tensor.id())
    }

    pub fn has(&self, tensor: &Tensor) -> bool {
        self.sums.contains_key(&tensor.id())
    }

    pub fn into_store(self) -> GradStore {
        let mut store = GradStore::default();
        for (id, gradient) in self.sums {
            store.insert_id(id, gradient);
        }
        store
    }

    /// Passes `root`'s gradient on to the variables behind it in candle's graph.
    fn through_candle(&mut self, root: &Tensor) -> Result<()> {
        let Some(dy) = self.take(root) else { return Ok(()) };
        // candle's backward starts from ones, so the gradient goes in as a factor.
        let mut found = root.mul(&dy.to_dtype(root.dtype())?)?.backward()?;
        for leaf in root.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
            if let Some(gradient) = found.remove(leaf) {
                self.add(Slot(Some(leaf.id())), || gradient.detach().contiguous())?;
            }
        }
        Ok(())
    }

    /// The column sums of `dy: [m, n]`, in f32.
    pub(super) fn column_sums(&self, dy: &Tensor) -> candle_core::Result<Tensor> {
        let ones = Tensor::ones((1, dy.dim(0)?), dy.dtype(), dy.device())?;
        self.kernels.product(&ones, &dy.into(), 1.0, None)?.squeeze(0)?.to_dtype(DType::F32)
    }
}

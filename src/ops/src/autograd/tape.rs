//! Reverse-mode differentiation on a tape of our own, joined to candle's autograd.
//!
//! A tape keeps only what each backward pass needs and frees it as it goes, where candle keeps every intermediate
//! until the end. The two mix freely: an operation's result is a candle variable, so plain candle code downstream
//! records itself as usual, and when such a result comes back into an operation, the stretch of candle's graph
//! behind it becomes one entry on the tape.
//!
//! Every operation has the same three steps. [`Tape::input`] gives an input's detached value `x` and its slot `to_x`,
//! which says whether its gradient is wanted and where that goes. The backend computes the result `y`. [`Tape::output`]
//! then records a closure that is given `dy`, the gradient of `y`, and adds each input's gradient to its slot.

use std::{collections::HashSet, sync::Arc};

use candle_core::{CpuStorage, DType, Device, Shape, Storage, StorageRef, Tensor, TensorId, Var, op::BackpropOp};

use super::gradients::{Gradients, Slot};
use crate::{Activation, Backend, BackendKind, Compute, Glu, random::Key};

/// The error type of a tape's user. A backward pass may run the user's code, so its errors pass through the tape.
pub trait TapeError: From<candle_core::Error> + 'static {}

impl<E: From<candle_core::Error> + 'static> TapeError for E {}

type Backward<E> = Box<dyn FnOnce(&mut Gradients) -> Result<(), E>>;

/// One recorded backward pass.
struct Entry<E> {
    /// The graph node that recorded it.
    owner: Key,
    backward: Backward<E>,
}

/// Runs operations, and records their backward passes.
pub struct Tape<E = candle_core::Error> {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) kind: BackendKind,
    /// `None` when no gradients are wanted.
    entries: Option<Vec<Entry<E>>>,
    /// The results of plain candle code that already have an entry.
    bridged: HashSet<TensorId>,
    /// The latest activation, for the linear layer that takes its result.
    pub(crate) recomputable: Option<Recomputable>,
    /// A norm that was computed together with the residual add before it, until it is asked for.
    pub(crate) early_norm: Option<EarlyNorm>,
    /// The graph node for which the time of new entries is counted.
    pub owner: Key,
}

/// An activation's result, and how to compute it again.
pub(crate) struct Recomputable {
    /// The activation's output, by which a linear layer recognises its input.
    pub result: TensorId,
    pub inputs: ActivationInputs,
}

/// An activation and its inputs, from which its result can be computed again.
#[derive(Clone)]
pub(crate) enum ActivationInputs {
    /// f(x), or f(x)·up.
    Separate { f: Activation, x: Tensor, up: Option<Tensor> },
    /// A gated activation whose gate and up values are in one tensor.
    Joined(Glu, Tensor),
}

impl ActivationInputs {
    pub fn compute(&self, backend: &dyn Backend) -> candle_core::Result<Tensor> {
        match self {
            Self::Separate { f, x, up } => backend.activate(*f, x, up.as_ref()),
            Self::Joined(glu, x) => backend.glu(*glu, x),
        }
    }
}

/// The result of a norm that has not been asked for yet.
pub(crate) struct EarlyNorm {
    /// The norm's input and weight, which must both match for `y` to be used.
    pub input: TensorId,
    pub weight: TensorId,
    pub y: Tensor,
}

/// One of an operation's several results.
pub(crate) struct Output {
    pub y: Tensor,
    /// Whether its gradient is wanted.
    pub wanted: bool,
}

impl<E: TapeError> Tape<E> {
    pub fn new(compute: &Compute, recording: bool) -> Self {
        Self {
            backend: compute.backend.clone(),
            kind: compute.kind,
            entries: if recording { Some(Vec::new()) } else { None },
            bridged: HashSet::new(),
            recomputable: None,
            early_norm: None,
            owner: Key::default(),
        }
    }

    pub fn recording(&self) -> bool {
        self.entries.is_some()
    }

    /// Declares an operation's input, and gives its plain value and the slot for its gradient.
    pub fn input(&mut self, x: &Tensor) -> (Tensor, Slot) {
        let slot = self.slot(x);
        (x.detach(), slot)
    }

    /// Declares an operation's input, and gives only the slot for its gradient.
    pub(crate) fn slot(&mut self, x: &Tensor) -> Slot {
        if !self.recording() || !x.track_op() {
            return Slot(None);
        }

        // What is tracked and is no variable came from plain candle code, whose backward pass needs one entry too.
        let is_from_candle = !x.is_variable();
        if is_from_candle && !self.bridged.contains(&x.id()) {
            self.bridged.insert(x.id());
            let root = x.clone();
            self.push(move |gradients| Ok(gradients.through_candle(&root)?));
        }
        Slot(Some(x.id()))
    }

    /// As [`Self::slot`]. An absent input wants no gradient.
    pub(crate) fn optional_slot(&mut self, x: Option<&Tensor>) -> Slot {
        match x {
            Some(x) => self.slot(x),
            None => Slot(None),
        }
    }

    /// Declares the result of an operation, which must be in storage of its own. If its gradient is `wanted`,
    /// `backward` is called with it.
    pub fn output(
        &mut self,
        y: Tensor,
        wanted: bool,
        backward: impl FnOnce(Tensor, &mut Gradients) -> Result<(), E> + 'static,
    ) -> Result<Tensor, E> {
        if !wanted {
            return Ok(y);
        }
        let y = into_variable(y)?;
        self.on_gradient(&y, backward);
        Ok(y)
    }

    /// Declares several results. `backward` is called if any has a gradient.
    pub(crate) fn outputs(
        &mut self,
        outputs: impl IntoIterator<Item = Output>,
        backward: impl FnOnce(Vec<Option<Tensor>>, &mut Gradients) -> candle_core::Result<()> + 'static,
    ) -> Result<Vec<Tensor>, E> {
        let mut results = Vec::new();
        for Output { y, wanted } in outputs {
            results.push(if wanted { into_variable(y)? } else { y });
        }
        if !results.iter().any(Tensor::is_variable) {
            return Ok(results);
        }

        let ids: Vec<_> = results.iter().map(Tensor::id).collect();
        self.push(move |gradients| {
            let mut d_outputs = Vec::with_capacity(ids.len());
            for id in ids {
                d_outputs.push(gradients.take_by_id(id));
            }
            if d_outputs.iter().any(Option::is_some) {
                backward(d_outputs, gradients)?;
            }
            Ok(())
        });
        Ok(results)
    }

    /// Records `backward` for a result that is a variable already.
    pub(crate) fn on_gradient(
        &mut self,
        y: &Tensor,
        backward: impl FnOnce(Tensor, &mut Gradients) -> Result<(), E> + 'static,
    ) {
        let id = y.id();
        self.push(move |gradients| {
            let Some(dy) = gradients.take_by_id(id) else { return Ok(()) };
            backward(dy, gradients)
        });
    }

    fn push(&mut self, backward: impl FnOnce(&mut Gradients) -> Result<(), E> + 'static) {
        if let Some(entries) = &mut self.entries {
            entries.push(Entry { owner: self.owner, backward: Box::new(backward) });
        }
    }

    /// Adds to `gradients` what follows from `y` having the gradient `dy`, and empties the tape. `y` is taken so that
    /// its memory is free during the pass. `before_entry` is told the owner of each entry before it runs, and may
    /// abandon the pass.
    pub fn backward(
        &mut self,
        y: Tensor,
        dy: Tensor,
        gradients: &mut Gradients,
        before_entry: &mut dyn FnMut(Key) -> Result<(), E>,
    ) -> Result<(), E> {
        let slot = self.slot(&y);
        drop(y);
        gradients.add(slot, || Ok(dy))?;

        // These served only the forward pass, and the last two keep tensors alive.
        self.bridged.clear();
        self.recomputable = None;
        self.early_norm = None;

        while let Some(Entry { owner, backward }) = self.entries.as_mut().and_then(Vec::pop) {
            before_entry(owner)?;
            backward(gradients)?;
        }
        Ok(())
    }

    /// y = a + b, for two tensors of one shape.
    pub fn add(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor, E> {
        let sum = self.backend.add(&a.detach(), &b.detach())?;
        self.declare_sum(sum, a, b)
    }

    /// Declares that `sum`, which has been computed, is a + b.
    pub(crate) fn declare_sum(&mut self, sum: Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor, E> {
        let to_a = self.slot(a);
        let to_b = self.slot(b);
        self.output(sum, to_a.wanted() || to_b.wanted(), move |dy, gradients| {
            gradients.add(to_a, || Ok(dy.clone()))?;
            Ok(gradients.add(to_b, || Ok(dy))?)
        })
    }
}

/// Marks a tensor as a variable. `Var::from_tensor` would copy every activation, so this moves the storage instead,
/// which is why no other tensor may share it.
pub(crate) fn into_variable(fresh: Tensor) -> candle_core::Result<Tensor> {
    // The moved storage is read in order from its start, so a tensor with any other layout is copied after all.
    if !fresh.is_contiguous() || fresh.layout().start_offset() != 0 {
        return Ok(Var::from_tensor(&fresh)?.into_inner());
    }
    // candle hands out only a guard for reading. It leads to the lock, and is gone by the end of this statement.
    let lock = StorageRef::rwlock(&fresh.storage_and_layout().0);
    let storage = std::mem::replace(&mut *lock.write(), Storage::Cpu(CpuStorage::U8(Vec::new())));

    let is_variable = true;
    Ok(Tensor::from_storage(storage, fresh.shape(), BackpropOp::none(), is_variable))
}

/// What it takes to make zeros like some tensors, without keeping those.
pub(crate) struct ZerosLike(Vec<TensorKind>);

struct TensorKind {
    shape: Shape,
    dtype: DType,
    device: Device,
}

impl ZerosLike {
    pub fn new(tensors: &[Tensor]) -> Self {
        let kind = |x: &Tensor| TensorKind { shape: x.shape().clone(), dtype: x.dtype(), device: x.device().clone() };
        Self(tensors.iter().map(kind).collect())
    }

    /// Completes the tensors' gradients, with zeros for those that have none.
    pub fn fill_in(self, d_outputs: Vec<Option<Tensor>>) -> candle_core::Result<Vec<Tensor>> {
        let mut gradients = Vec::new();
        for (dy, kind) in d_outputs.into_iter().zip(self.0) {
            match dy {
                Some(dy) => gradients.push(dy),
                None => gradients.push(Tensor::zeros(kind.shape, kind.dtype, &kind.device)?),
            }
        }
        Ok(gradients)
    }
}

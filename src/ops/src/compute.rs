//! Where, in what precision and through which backend a model computes.

use std::{cell::Cell, fmt, sync::Arc};

use candle_core::{DType, Device, Result, Tensor};
use serde::{Deserialize, Serialize};

use crate::{
    Backend, KernelCheck,
    backend::Composed,
    cpu::{Cpu, Rounding, trim_heap},
    cuda,
};

/// Which backend runs. What a step keeps and frees follows from this alone, so memory can be estimated without a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    /// The kernels that are tuned for a CPU, in f32.
    Cpu,
    /// Plain candle calls, on any device.
    Composed,
    /// Our own CUDA kernels.
    Fused,
}

impl BackendKind {
    /// Whether one call does the work of several nodes: the projections that share an input, or a residual add and the
    /// norm after it. On a GPU that saves launches. On a CPU it would save nothing, and would blur each node's time.
    pub fn merges_nodes(self) -> bool {
        self != Self::Cpu
    }

    /// Whether an activation's result is computed again in the backward pass, instead of being kept for it.
    pub fn recomputes_activations(self) -> bool {
        self != Self::Cpu
    }

    /// How many logits to hold at once: what a CPU's last cache holds, or enough to keep a card busy.
    pub fn logits_at_once(self) -> usize {
        match self {
            Self::Cpu => 1 << 23,
            Self::Composed => 1 << 26,
            Self::Fused => 1 << 27,
        }
    }
}

/// A device, the type of the activations on it, and the backend that computes them.
#[derive(Clone)]
pub struct Compute {
    pub device: Device,
    pub dtype: DType,
    pub kind: BackendKind,
    pub backend: Arc<dyn Backend>,
    /// For the fused backend, how each of its kernels did in the check on this card.
    pub checks: Arc<[KernelCheck]>,
}

impl fmt::Debug for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {:?} on {:?}", self.kind, self.dtype, self.device.location())
    }
}

impl Compute {
    /// The fastest backend that needs no check: the CPU's where that applies, and otherwise the composed one.
    pub fn new(device: &Device, dtype: DType) -> Self {
        if device.is_cpu() && dtype == DType::F32 { Self::cpu() } else { Self::composed(device, dtype) }
    }

    /// The backend that is tuned for a CPU, in f32.
    pub fn cpu() -> Self {
        let backend = Arc::new(Cpu(Rounding::Nothing));
        Self { kind: BackendKind::Cpu, backend, ..Self::composed(&Device::Cpu, DType::F32) }
    }

    /// The same, except that the base's weights and what they multiply are rounded to bf16. It takes the same tensors.
    /// A processor without the instruction gives the same numbers, more slowly than in f32.
    pub fn cpu_with_bf16_products() -> Self {
        Self { backend: Arc::new(Cpu(Rounding::Bf16)), ..Self::cpu() }
    }

    /// This one as generation uses it. A CPU may then round the activations that q8 and q4 multiply to 16-bit integers.
    pub fn for_generation(&self) -> Self {
        if self.kind != BackendKind::Cpu {
            return self.clone();
        }
        Self { backend: Arc::new(Cpu(Rounding::Integers)), ..self.clone() }
    }

    /// The backend of plain candle calls.
    pub fn composed(device: &Device, dtype: DType) -> Self {
        Self {
            device: device.clone(),
            dtype,
            kind: BackendKind::Composed,
            backend: Arc::new(Composed),
            checks: [].into(),
        }
    }

    /// Says whether a run is training. While it is, what one step frees is kept for the next. Afterwards it goes back to
    /// the system.
    pub fn keep_memory(&self, is_training: bool) -> Result<()> {
        if !is_training {
            trim_heap();
        }
        if !self.device.is_cpu() {
            cuda::keep_memory(&self.device, is_training)?;
        }
        Ok(())
    }
}

thread_local!(static TRANSFERS: Cell<usize> = const { Cell::new(0) });

/// A flat f32 tensor's values. On a GPU this waits for all the work before it.
pub fn to_host(values: &Tensor) -> Result<Vec<f32>> {
    TRANSFERS.set(TRANSFERS.get() + 1);
    values.to_vec1()
}

/// How often this thread has called [`to_host`].
pub fn transfers_to_host() -> usize {
    TRANSFERS.get()
}

/// Whether a tensor of any float type holds no NaN and no infinity.
pub fn all_finite(values: &Tensor) -> Result<bool> {
    let values = to_host(&values.flatten_all()?.to_dtype(DType::F32)?)?;
    Ok(values.iter().all(|value| value.is_finite()))
}

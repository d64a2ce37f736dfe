//! What a device must provide. Kernels take and give tensors that no autograd follows.

use candle_core::{DType, Device, Result, Tensor};

use super::{
    Activation, Angles, Heads, Mask, Matrix, NormSpec, Packing,
    cpu::{Tuned, trim_heap},
    cuda,
    portable::Portable,
};

/// The index at which candle selects a row of zeros.
pub(super) const NOTHING: u32 = u32::MAX;

/// Every result is a new tensor, in storage of its own.
pub trait Kernels: Sync {
    /// `onto + scale·a·b` for `a: [m, k]` and `b: [k, n]`, in `a`'s type. May reuse the storage of `onto`.
    fn product(&self, a: &Tensor, b: &Matrix, scale: f32, onto: Option<Tensor>) -> Result<Tensor>;

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor>;

    /// `row: [n]`, `count` times over.
    fn repeat(&self, row: &Tensor, count: usize) -> Result<Tensor>;

    /// Zeroes what the mask drops and scales up the rest. It is its own backward.
    fn dropout(&self, x: &Tensor, mask: &Mask) -> Result<Tensor>;

    /// Normalises each run of `weight`'s length, and multiplies by `weight`.
    fn norm(&self, x: &Tensor, weight: &Tensor, spec: NormSpec) -> Result<Tensor>;
    fn norm_backward(&self, x: &Tensor, weight: &Tensor, spec: NormSpec, dy: &Tensor) -> Result<Tensor>;

    /// Turns each head of `x: [tokens, heads·size]` by its token's angles.
    fn rotate(&self, x: &Tensor, angles: &Angles) -> Result<Tensor>;

    /// Causal attention within each row of the packing. `k` and `v` begin with the packing's past.
    fn attend(&self, qkv: [&Tensor; 3], heads: Heads, packing: &Packing) -> Result<Tensor>;
    /// `y` is what [`Self::attend`] gave.
    fn attend_backward(
        &self,
        qkv: [&Tensor; 3],
        heads: Heads,
        packing: &Packing,
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<[Tensor; 3]>;

    /// `f(x)`, times `up` if given.
    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;
    /// The gradients of `x` and of `up`.
    fn activate_backward(
        &self,
        f: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        dy: &Tensor,
    ) -> Result<(Tensor, Option<Tensor>)>;

    /// Each row's loss in f32, and with a `weight` the gradient of `weight · Σ loss` by the logits.
    fn cross_entropy(&self, logits: &Tensor, targets: &[u32], weight: Option<f32>) -> Result<(Tensor, Option<Tensor>)>;

    /// Σx², as a tensor of one element.
    fn sum_of_squares(&self, x: &Tensor) -> Result<Tensor>;

    /// One AdamW update over flat f32 buffers.
    fn adamw(&self, state: &mut Moments, gradient: &Tensor, step: &AdamStep) -> Result<()>;
}

/// Every trained value, and Adam's two running means for it, each as one flat tensor.
pub struct Moments {
    pub values: Tensor,
    pub first: Tensor,
    pub second: Tensor,
}

/// With g the scaled gradient: m ← β₁m + (1−β₁)g; v ← β₂v + (1−β₂)g²; w ← keep·w − rate·m / (√v / √bias₂ + ε).
pub struct AdamStep {
    pub gradient_scale: f64,
    pub betas: (f64, f64),
    pub epsilon: f64,
    /// The learning rate over the first moment's bias correction.
    pub rate: f64,
    /// The second moment's bias correction.
    pub bias: f64,
    /// 1 − learning rate · weight decay, for the first `decayed` values.
    pub keep: f64,
    pub decayed: usize,
}

/// Which kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Tuned,
    Portable,
}

/// Where and in what precision a model computes.
#[derive(Clone, Debug)]
pub struct Compute {
    pub device: Device,
    pub dtype: DType,
    pub form: Form,
}

impl Compute {
    /// The fastest kernels for a device and type.
    pub fn new(device: &Device, dtype: DType) -> Self {
        let form = if device.is_cpu() && dtype == DType::F32 { Form::Tuned } else { Form::Portable };
        Self { device: device.clone(), dtype, form }
    }

    pub fn cpu() -> Self {
        Self::new(&Device::Cpu, DType::F32)
    }

    pub fn portable(device: &Device, dtype: DType) -> Self {
        Self { form: Form::Portable, ..Self::new(device, dtype) }
    }

    /// The portable kernels on a card.
    pub fn cuda(ordinal: usize, dtype: DType, tf32: bool) -> Result<Self> {
        let compute = Self::portable(&cuda::open(ordinal)?, dtype);
        candle_core::cuda::set_gemm_reduced_precision_f32(tf32);
        compute.keep_memory(false).map(|()| compute)
    }

    /// While a run lasts, what one step frees is kept for the next. Afterwards it goes back to the system.
    pub fn keep_memory(&self, is_training: bool) -> Result<()> {
        /// Enough for previews.
        const IDLE: u64 = 256 << 20;
        if !is_training {
            trim_heap();
        }
        if self.device.is_cpu() {
            Ok(())
        } else {
            cuda::keep_freed(&self.device, if is_training { u64::MAX } else { IDLE })
        }
    }

    pub fn kernels(&self) -> &'static dyn Kernels {
        match self.form {
            Form::Tuned => &Tuned,
            Form::Portable => &Portable,
        }
    }
}

/// How many logits to hold at once: what a CPU's last cache holds, or enough to keep a card busy.
pub fn logits_at_once(on_gpu: bool) -> usize {
    if on_gpu { 1 << 26 } else { 1 << 23 }
}

/// A flat f32 tensor's values. On a GPU this waits for all the work before it.
pub fn to_host(values: &Tensor) -> Result<Vec<f32>> {
    #[cfg(test)]
    TRANSFERS.set(TRANSFERS.get() + 1);
    values.to_vec1()
}

pub fn all_finite(values: &Tensor) -> Result<bool> {
    Ok(to_host(&values.flatten_all()?.to_dtype(DType::F32)?)?.iter().all(|value| value.is_finite()))
}

#[cfg(test)]
thread_local!(pub static TRANSFERS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

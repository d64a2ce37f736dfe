//! The state of the fused backend, which every launch needs.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

use crate::{
    Kernel, Packing,
    cuda::{driver::Module, launch::Span},
};

/// The backend that launches our own CUDA kernels, for one element type on one GPU.
pub struct Fused {
    pub(super) module: Arc<Module>,
    pub(super) device: Device,
    pub(super) dtype: DType,
    /// The kernels that have passed their check.
    trusted: Vec<Kernel>,
    /// Each set of rotary frequencies that has been uploaded, by its bits.
    pub(super) frequencies: Mutex<HashMap<Vec<u32>, Tensor>>,
}

impl Fused {
    pub fn new(module: Arc<Module>, device: &Device, dtype: DType, trusted: Vec<Kernel>) -> Self {
        Self { module, device: device.clone(), dtype, trusted, frequencies: Mutex::default() }
    }

    /// Whether a kernel has passed its check.
    pub(super) fn trusts(&self, kernel: Kernel) -> bool {
        self.trusted.contains(&kernel)
    }

    /// Allocates an uninitialised tensor for a kernel to fill.
    pub(super) fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        // SAFETY: the memory is the card's, so the host cannot read it unwritten, and every kernel fills its results.
        unsafe { Tensor::empty(shape, dtype, &self.device) }
    }

    /// For each token, the start and the end of the tokens that it must skip: those of other rows, between its group's
    /// shared prompt (the stem) and its own row. They are absent if the packing has no stems.
    pub(super) fn gaps<'a>(&self, packing: &'a Packing) -> Result<Span<'a>> {
        if !packing.has_stems() {
            return Ok(Span::default());
        }
        Span::new(&packing.indices(&self.device)?.gaps, DType::U32, 2 * packing.tokens())
    }

    /// Where a product of `[rows, columns]` goes: the accumulator if there is one, and otherwise a new tensor.
    pub(super) fn accumulator_or_output(
        &self,
        accumulator: Option<Tensor>,
        rows: usize,
        columns: usize,
    ) -> Result<Tensor> {
        let Some(accumulator) = accumulator else { return self.output((rows, columns), self.dtype) };
        if accumulator.dims() != [rows, columns] {
            bail!("cannot add a product of [{rows}, {columns}] to {:?}", accumulator.shape());
        }
        accumulator.contiguous()
    }
}

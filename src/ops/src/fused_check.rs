//! The check that a fused kernel must pass on a card before it is used there.
//!
//! Each kernel runs by itself on small, awkward shapes, and is compared with the composed form in f32 on the CPU.
//! On the card, that form would first wait many seconds for the driver to compile candle's kernels.
//! The backend then uses the kernels that agreed, and the composed form of the others.

use std::{path::Path, sync::Arc};

use candle_core::{DType, Device, Error, Result};

use crate::{
    BackendKind, Compute, Kernel, KernelCheck, Verdict, agreement,
    cuda::{Fused, Module, TooLittleSharedMemory, is_out_of_memory},
};

impl Verdict {
    /// Compares one kernel of a `candidate` with the composed form on the CPU. An error is one that says
    /// nothing about the candidate: the memory is full, or the composed form itself fails.
    pub fn of(kernel: Kernel, candidate: &Compute) -> Result<Self> {
        let reference = Compute::composed(&Device::Cpu, DType::F32);
        let seed = 0;
        let expected = agreement::run(kernel, &reference, seed)?;
        let found = match agreement::run(kernel, candidate, seed) {
            Ok(found) => found,
            Err(error) => return Self::of_error(error, &candidate.device),
        };

        let mut difference = 0f32;
        for (_, gap) in agreement::differences(&expected, &found) {
            difference = difference.max(gap);
        }

        if difference < agreement::fused_tolerance(candidate.dtype) {
            Ok(Self::Agrees { difference })
        } else if difference.is_finite() {
            Ok(Self::Disagrees { difference: Some(difference) })
        } else {
            Ok(Self::Disagrees { difference: None })
        }
    }

    /// The verdict on a kernel whose trial ended in an error.
    fn of_error(error: Error, device: &Device) -> Result<Self> {
        if matches!(&error, Error::Cuda(cause) if cause.is::<TooLittleSharedMemory>()) {
            return Ok(Self::Unsupported);
        }
        if is_out_of_memory(&error) {
            return Err(error);
        }

        let reason = first_line(&error);
        // After a kernel has faulted, every further call to the card fails too.
        if device.synchronize().is_err() {
            return Ok(Self::Crashes { reason });
        }
        Ok(Self::Fails { reason })
    }
}

fn first_line(error: &Error) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

/// The fused kernels for one element type, loaded on a card and not yet trusted.
pub struct FusedKernels {
    module: Arc<Module>,
    device: Device,
    dtype: DType,
}

impl FusedKernels {
    /// Loads a `file` that was compiled from kernels/module.cu if that is given, and otherwise the built-in kernels.
    pub fn load(device: &Device, dtype: DType, file: Option<&Path>) -> Result<Self> {
        Ok(Self { module: Module::load(device, dtype, file)?.into(), device: device.clone(), dtype })
    }

    /// Runs one kernel's check, with no other fused kernel in use.
    pub fn check(&self, kernel: Kernel) -> Result<Verdict> {
        Verdict::of(kernel, &self.using(vec![kernel]))
    }

    /// The backend that uses the kernels that have agreed.
    pub fn into_compute(self, checks: Vec<KernelCheck>) -> Compute {
        let trusted = checks.iter().filter(|check| check.verdict.agrees()).map(|check| check.kernel).collect();
        Compute { checks: checks.into(), ..self.using(trusted) }
    }

    /// The backend that trusts just these kernels, and takes the composed form of the others.
    pub(crate) fn using(&self, kernels: Vec<Kernel>) -> Compute {
        let backend = Arc::new(Fused::new(self.module.clone(), &self.device, self.dtype, kernels));
        Compute { kind: BackendKind::Fused, backend, ..Compute::composed(&self.device, self.dtype) }
    }
}

//! Loads a base model's weights into its graph, and estimates the memory that they take.
//!
//! Parameters are loaded one at a time, and quantised as they are loaded. One that the checkpoint has quantised stays in
//! that form. For a pass or two they can also be left in their files, and read each time that they are used.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use candle_core::{CpuStorage, DType, Storage, Tensor};

use super::reading::{Weights, dense, inner_weights, modules_of};
use crate::{
    adapter::BaseModule,
    config::Quantize,
    error::{Result, bail, input_error},
    graph::{Init, Parameter},
    model::Base,
    ops::{BackendKind, Compute, Matrix, Quantization},
    report::{ProgressReport, Reporter},
    text::quote,
};

impl Weights {
    /// Loads every parameter that has no values yet onto the device, quantised or cast as needed.
    pub fn bind(&self, base: &Base, compute: &Compute, quantize: Quantize, reporter: &dyn Reporter) -> Result<()> {
        let (parameters, modules) = (base.graph.parameters(), modules_of(base));
        let inner = inner_weights(&modules);
        if quantize != Quantize::None
            && !inner.values().any(|module| block_format(quantize, module).is_some())
            && let Some(module) = inner.values().min_by_key(|module| module.id)
        {
            let (name, width) = (quote(module.weight.name()), module.widths().0);
            return Err(
                input_error!("`quantize` needs widths in multiples of 32, and {name} has {width}").at_key("quantize")
            );
        }
        let (mut done, total) = (0, parameters.iter().map(|parameter| 2 * parameter.count() as u64).sum());
        let mut checksums = BTreeMap::new();
        for parameter in &parameters {
            let (module, is_matrix) = (inner.get(&parameter.identity()), is_matrix(parameter, &inner));
            let stored = self.read_stored(parameter, is_matrix, module.is_some())?;
            checksums.insert(parameter.name(), checksum(&stored)?);
            // An earlier attempt that was cancelled has loaded some.
            if parameter.is_bound() {
                continue;
            }
            let format = module.and_then(|module| block_format(quantize, module));
            parameter.bind(on_device(stored, format, is_matrix, compute)?)?;
            done += 2 * parameter.count() as u64;
            reporter.progress(ProgressReport { what: "loading the weights".into(), done, total, in_bytes: false })?;
        }
        base.checksum
            .get_or_init(|| checksums.values().fold(0, |sum, own| crc32c::crc32c_append(sum, &own.to_le_bytes())));
        Ok(())
    }

    /// Leaves the weights in their files, to be read each time that the CPU backend uses one.
    pub fn bind_on_demand(self, base: &Base) {
        bind_each_on_demand(base, move |parameter, is_matrix, is_inner| {
            self.read_stored(parameter, is_matrix, is_inner)
        });
    }

    /// The bytes that [`Self::bind`] will allocate. This needs only the graph, not the files.
    pub fn footprint(base: &Base, backend: BackendKind, dtype: DType, quantize: Quantize) -> u64 {
        let modules = modules_of(base);
        let inner = inner_weights(&modules);
        let dense = if backend == BackendKind::Cpu { base.stored } else { dtype };
        let bytes = |parameter: &Parameter| {
            let module = inner.get(&parameter.identity());
            let packed = module.zip(base.scheme.as_ref()).and_then(|(module, scheme)| scheme.bytes_per_value(module));
            let blocks = module.and_then(|module| block_format(quantize, module)).map(bytes_per_value);
            let plain = if is_matrix(parameter, &inner) { dense } else { DType::F32 }.size_in_bytes() as f64;
            (parameter.count() as f64 * packed.into_iter().chain(blocks).reduce(f64::min).unwrap_or(plain)) as u64
        };
        base.graph.parameters().iter().map(bytes).fold(0, u64::saturating_add)
    }
}

/// A stored parameter in the form in which the backend takes it. `format` is what `quantize` asks for it.
fn on_device(stored: Matrix, format: Option<Quantization>, is_matrix: bool, compute: &Compute) -> Result<Matrix> {
    Ok(match (format, stored) {
        // Only FP8 is larger than q4.
        (format, Matrix::Packed { weight, transposed })
            if format != Some(Quantization::Q4) || weight.codes_in_a_byte() > 1 =>
        {
            Matrix::Packed { weight: Arc::new(weight.to_device(&compute.device)?), transposed }
        }
        (Some(format), Matrix::Dense(values)) => Matrix::quantize(&values, format, &compute.device)?,
        (Some(format), packed) => Matrix::quantize(&packed.to_dtype(DType::F32)?, format, &compute.device)?,
        (None, Matrix::Dense(values)) if compute.kind != BackendKind::Cpu => {
            let dtype = if is_matrix { compute.dtype } else { DType::F32 };
            Matrix::Dense(values.to_device(&compute.device)?.to_dtype(dtype)?)
        }
        (None, stored) => stored,
    })
}

/// Whether a parameter is multiplied as a matrix. All others are held in f32, whatever the activations are.
fn is_matrix(parameter: &Parameter, inner: &HashMap<usize, &BaseModule>) -> bool {
    inner.contains_key(&parameter.identity()) || parameter.shape().len() == 2 && !parameter.name().ends_with("bias")
}

/// The format that `quantize` gives a module's weight. One whose rows are not whole blocks stays as it is.
fn block_format(quantize: Quantize, module: &BaseModule) -> Option<Quantization> {
    match quantize {
        _ if !module.widths().0.is_multiple_of(Quantization::BLOCK) => None,
        Quantize::None => None,
        Quantize::Q8 => Some(Quantization::Q8),
        Quantize::Q4 => Some(Quantization::Q4),
    }
}

fn bytes_per_value(format: Quantization) -> f64 {
    format.block_bytes() as f64 / Quantization::BLOCK as f64
}

/// Makes every use of a parameter call `read`, which is also told whether it is a matrix, and one of the inner weights.
fn bind_each_on_demand(base: &Base, read: impl Fn(&Parameter, bool, bool) -> Result<Matrix> + Send + Sync + 'static) {
    let (read, modules) = (Arc::new(read), modules_of(base));
    let inner = inner_weights(&modules);
    base.compute.get_or_init(Compute::cpu);
    for parameter in base.graph.parameters() {
        let (is_matrix, is_inner) = (is_matrix(&parameter, &inner), inner.contains_key(&parameter.identity()));
        // A parameter that held itself would never be freed.
        let (read, like) = (read.clone(), Parameter::new(parameter.name(), parameter.shape(), Init::Constant(0.0)));
        parameter.bind_on_demand(move || read(&like, is_matrix, is_inner));
    }
}

/// Makes every use of one of the base's parameters call `read` for its values, on the CPU and in its shape.
pub fn bind_to_reader(base: &Base, read: impl Fn(&Parameter) -> Result<Tensor> + Send + Sync + 'static) {
    bind_each_on_demand(base, move |parameter, is_matrix, _| dense(&read(parameter)?, is_matrix));
}

/// The CRC-32C of the bytes of a parameter that has just been read from its file.
fn checksum(stored: &Matrix) -> Result<u32> {
    let tensors = match stored {
        Matrix::Dense(values) => vec![values],
        Matrix::Packed { weight, .. } => vec![&weight.codes, &weight.scales],
        Matrix::Blocks { .. } => Vec::new(),
    };
    tensors.into_iter().try_fold(0, |sum, tensor| {
        let (storage, _) = tensor.storage_and_layout();
        let bytes = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::U8(values)) => &values[..],
            _ => bail!("a weight has a type that cannot be read"),
        };
        Ok(crc32c::crc32c_append(sum, bytes))
    })
}

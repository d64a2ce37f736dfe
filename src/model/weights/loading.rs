//! Loads a base model's weights into its graph, and estimates the memory that they take.
//!
//! Parameters are loaded one at a time, and quantised as they are loaded. One that the checkpoint has quantised stays in
//! that form. For a pass or two they can also be left in their files, and read each time that they are used.
//!
//! Only the *inner* modules are quantised. They are the linear layers and experts, except the head and the routers.

use std::{collections::BTreeMap, sync::Arc};

use candle_core::{CpuStorage, DType, Storage, Tensor};

use super::{
    reading::{Weights, dense},
    roles::{InnerModules, Role, modules_of},
};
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
        let parameters = base.graph.parameters();
        let modules = modules_of(base);
        let inner = InnerModules::among(&modules);
        ensure_quantizable(&inner, quantize)?;

        let total = parameters.iter().map(progress_size).sum();
        let mut done = 0;
        let mut checksums = BTreeMap::new();
        for parameter in &parameters {
            let role = inner.role(parameter);
            let stored = self.read_stored(parameter, role)?;
            checksums.insert(parameter.name(), checksum(&stored)?);

            // An earlier attempt that was cancelled may have loaded it. It was read all the same, for the checksum.
            if !parameter.is_bound() {
                let format = inner.owner(parameter).and_then(|module| block_format(quantize, module));
                parameter.bind(on_device(stored, format, role, compute)?)?;
            }

            done += progress_size(parameter);
            reporter.progress(ProgressReport { what: "loading the weights".into(), done, total, in_bytes: false })?;
        }

        base.checksum.get_or_init(|| combined_checksum(&checksums));
        Ok(())
    }

    /// Leaves the weights in their files, to be read each time that the CPU backend uses one.
    pub fn bind_on_demand(self, base: &Base) {
        bind_each_on_demand(base, move |parameter, role| self.read_stored(parameter, role));
    }

    /// The bytes that [`Self::bind`] will allocate. This needs only the graph, not the files.
    pub fn footprint(base: &Base, backend: BackendKind, dtype: DType, quantize: Quantize) -> u64 {
        let modules = modules_of(base);
        let inner = InnerModules::among(&modules);
        // The CPU backend keeps a matrix in its stored dtype, and the others cast it.
        let matrix_dtype = if backend == BackendKind::Cpu { base.stored } else { dtype };

        let mut total: u64 = 0;
        for parameter in base.graph.parameters() {
            let plain_dtype = if inner.role(&parameter).is_matrix() { matrix_dtype } else { DType::F32 };
            let quantized =
                inner.owner(&parameter).and_then(|module| quantized_bytes_per_value(base, module, quantize));
            let per_value = quantized.unwrap_or(plain_dtype.size_in_bytes() as f64);

            let bytes = parameter.count() as f64 * per_value;
            total = total.saturating_add(bytes as u64);
        }
        total
    }
}

/// How much a parameter counts towards the progress of loading, which is its bytes in a 16-bit file.
fn progress_size(parameter: &Parameter) -> u64 {
    2 * parameter.count() as u64
}

/// Refuses a `quantize` that would leave every weight as it is.
fn ensure_quantizable(inner: &InnerModules, quantize: Quantize) -> Result<()> {
    if quantize == Quantize::None || inner.iter().any(|module| block_format(quantize, module).is_some()) {
        return Ok(());
    }
    let Some(first) = inner.iter().min_by_key(|module| module.id) else { return Ok(()) };

    let name = quote(first.weight.name());
    let width = first.widths().input;
    Err(input_error!("`quantize` needs widths in multiples of 32, and {name} has {width}").at_key("quantize"))
}

/// A stored parameter in the form in which the backend takes it. `format` is what `quantize` asks for it.
fn on_device(stored: Matrix, format: Option<Quantization>, role: Role, compute: &Compute) -> Result<Matrix> {
    let device = &compute.device;

    if let Matrix::Packed { weight, transposed } = &stored {
        // A stored form is quantised again only if that makes it smaller, which is when q4 is asked of FP8.
        // Any other packed form has 4-bit codes, two in a byte.
        let is_fp8 = weight.codes_in_a_byte() == 1;
        let would_shrink = is_fp8 && format == Some(Quantization::Q4);
        if !would_shrink {
            return Ok(Matrix::Packed { weight: Arc::new(weight.to_device(device)?), transposed: *transposed });
        }
    }

    if let Some(format) = format {
        let values = match stored {
            Matrix::Dense(values) => values,
            packed => packed.to_dtype(DType::F32)?,
        };
        return Ok(Matrix::quantize(&values, format, device)?);
    }

    if compute.kind != BackendKind::Cpu
        && let Matrix::Dense(values) = &stored
    {
        let dtype = if role.is_matrix() { compute.dtype } else { DType::F32 };
        return Ok(Matrix::Dense(values.to_device(device)?.to_dtype(dtype)?));
    }
    Ok(stored)
}

/// The format that `quantize` gives a module's weight. One whose rows are not whole blocks stays as it is.
fn block_format(quantize: Quantize, module: &BaseModule) -> Option<Quantization> {
    let width = module.widths().input;
    if !width.is_multiple_of(Quantization::BLOCK) {
        return None;
    }

    match quantize {
        Quantize::None => None,
        Quantize::Q8 => Some(Quantization::Q8),
        Quantize::Q4 => Some(Quantization::Q4),
    }
}

/// The bytes for each value of a module's weight, if the checkpoint or `quantize` quantises it. If both do, the smaller
/// form counts.
fn quantized_bytes_per_value(base: &Base, module: &BaseModule, quantize: Quantize) -> Option<f64> {
    let stored = base.scheme.as_ref().and_then(|scheme| scheme.bytes_per_value(module));
    let Some(format) = block_format(quantize, module) else { return stored };

    let asked = bytes_per_value(format);
    Some(stored.map_or(asked, |stored| stored.min(asked)))
}

fn bytes_per_value(format: Quantization) -> f64 {
    format.block_bytes() as f64 / Quantization::BLOCK as f64
}

/// Makes every use of a parameter call `read`.
fn bind_each_on_demand(base: &Base, read: impl Fn(&Parameter, Role) -> Result<Matrix> + Send + Sync + 'static) {
    let read = Arc::new(read);
    let modules = modules_of(base);
    let inner = InnerModules::among(&modules);
    // The base now counts as loaded, so that binding the model does not load it again.
    base.compute.get_or_init(Compute::cpu);

    for parameter in base.graph.parameters() {
        let role = inner.role(&parameter);
        let read = read.clone();
        // The closure gets a stand-in, since a parameter that held itself would never be freed.
        let stand_in = Parameter::new(parameter.name(), parameter.shape(), Init::Constant(0.0));
        parameter.bind_on_demand(move || read(&stand_in, role));
    }
}

/// Makes every use of one of the base's parameters call `read` for its values, on the CPU and in its shape.
pub fn bind_to_reader(base: &Base, read: impl Fn(&Parameter) -> Result<Tensor> + Send + Sync + 'static) {
    bind_each_on_demand(base, move |parameter, role| dense(&read(parameter)?, role));
}

/// The CRC-32C of the bytes of a parameter that has just been read from its file.
fn checksum(stored: &Matrix) -> Result<u32> {
    let tensors = match stored {
        Matrix::Dense(values) => vec![values],
        Matrix::Packed { weight, .. } => vec![&weight.codes, &weight.scales],
        // Only `quantize` makes this form, so it never comes from a file.
        Matrix::Blocks { .. } => Vec::new(),
    };

    let mut crc = 0;
    for tensor in tensors {
        let (storage, _) = tensor.storage_and_layout();
        let bytes = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::U8(values)) => &values[..],
            _ => bail!("a weight has a type that cannot be read"),
        };
        crc = crc32c::crc32c_append(crc, bytes);
    }
    Ok(crc)
}

/// The CRC-32C of the parameters' checksums, in the order of their names.
fn combined_checksum(checksums: &BTreeMap<&str, u32>) -> u32 {
    let mut crc = 0;
    for checksum in checksums.values() {
        crc = crc32c::crc32c_append(crc, &checksum.to_le_bytes());
    }
    crc
}

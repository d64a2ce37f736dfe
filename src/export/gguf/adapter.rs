//! Writes a plain LoRA as a GGUF adapter for llama.cpp.

use std::path::Path;

use candle_core::{
    DType, Tensor,
    quantized::{GgmlDType, QTensor},
};

use super::file::{Metadata, TensorEntry, Version, Writer};
use crate::{
    adapter::{
        BaseModules, FactorNames,
        file::{
            gguf::{EXPORT_MARKER, EXPORT_MARKER_KEY, PROVENANCE},
            gguf_names::{architecture, tensors_of},
        },
    },
    data::Encoder,
    error::{Result, bail},
    export::{lora::ModuleFactors, request::Provenance},
    text::quote,
};

const ROW_AXIS: usize = 0;
const COLUMN_AXIS: usize = 1;

/// An A or a B as the file has it.
struct StoredFactor {
    entry: TensorEntry,
    values: QTensor,
}

impl StoredFactor {
    /// The slices of `factor` along `axis` at these indices, in `dtype`.
    fn select(name: String, factor: &Tensor, indices: &[u32], axis: usize, dtype: GgmlDType) -> Result<Self> {
        let indices = Tensor::new(indices, factor.device())?;
        let selected = factor.contiguous()?.index_select(&indices, axis)?;

        let entry = TensorEntry { name, shape: selected.dims().into(), dtype };
        Ok(Self { entry, values: QTensor::quantize(&selected, dtype)? })
    }
}

/// Writes each module's factors. B includes the scale, so the file has an alpha of 0, which makes llama.cpp apply none.
pub fn write_adapter(
    path: &Path,
    base_modules: &BaseModules,
    all_factors: &[ModuleFactors],
    dtype: DType,
    encoder: &Encoder,
    provenance: &Provenance,
) -> Result<()> {
    let mut metadata = Metadata::new();
    metadata.set("general.architecture", architecture(base_modules)?);
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", 0.0f32);
    metadata.set(EXPORT_MARKER_KEY, EXPORT_MARKER);
    metadata.set(PROVENANCE, serde_json::json!(provenance).to_string().as_str());
    if let Some(template) = encoder.template_source() {
        metadata.set("tokenizer.chat_template", template);
    }

    let stored_dtype = match dtype {
        DType::F16 => GgmlDType::F16,
        DType::BF16 => GgmlDType::BF16,
        _ => GgmlDType::F32,
    };
    let mut stored = Vec::new();
    for factors in all_factors {
        stored.extend(stored_factors(factors, base_modules, stored_dtype)?);
    }

    let entries: Vec<_> = stored.iter().map(|factor| &factor.entry).collect();
    let mut writer = Writer::create(path, Version::V2, &metadata, &entries)?;
    for factor in &stored {
        writer.write(&factor.values.data()?)?;
        writer.pad()?;
    }
    writer.finish()
}

/// An A and a B for each of the tensors that llama.cpp makes of a module.
fn stored_factors(factors: &ModuleFactors, base_modules: &BaseModules, dtype: GgmlDType) -> Result<Vec<StoredFactor>> {
    let ModuleFactors { module, a, b } = factors;
    if module.is_tied_head() {
        bail!("llama.cpp refuses an adapter on an output head that is tied to the embedding: use `--format gguf`");
    }
    if module.experts().is_some() {
        bail!("a GGUF adapter on experts is not implemented: use `--format gguf` or `--format peft`");
    }
    let tensors = tensors_of(module, base_modules);
    if tensors.is_empty() {
        bail!("llama.cpp has no name for {}", quote(&module.path));
    }

    let mut stored = Vec::new();
    for tensor in tensors {
        // A has the weight's columns, and B its rows.
        let FactorNames { a_name, b_name } = tensor.factor_names();
        stored.push(StoredFactor::select(a_name, a, &tensor.columns, COLUMN_AXIS, dtype)?);
        stored.push(StoredFactor::select(b_name, b, &tensor.rows, ROW_AXIS, dtype)?);
    }
    Ok(stored)
}

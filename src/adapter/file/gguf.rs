//! Reads llama.cpp's GGUF LoRA files, and the metadata that an export leaves in any GGUF file.

use std::{fs::File, io::BufReader, path::Path, sync::Arc};

use candle_core::{Device, Tensor, quantized::gguf_file::Content};
use indexmap::IndexMap;

use super::{
    gguf_names::{GgufTensor, architecture, tensors_of},
    pending::PendingTensors,
};
use crate::{
    adapter::{Adapter, BaseModule, BaseModules, FactorNames, NativeScale, Part},
    error::{Error, FileResult, Result, bail, catch_panic, input_error},
    graph::Parameter,
    nn::{Factors, Widths},
    text::quote,
};

/// The metadata key that has [`EXPORT_MARKER`] in an exported file.
pub const EXPORT_MARKER_KEY: &str = "general.description";

/// The text by which an exported file is recognized, so that it may be overwritten.
pub const EXPORT_MARKER: &str = "A mix exported by loradeck";

/// The metadata key under which an export has its own SHA-256.
pub const CHECKSUM: &str = "loradeck.sha256";

/// The metadata key under which an export has its base's revision and its prompt format, as JSON.
pub const PROVENANCE: &str = "loradeck.provenance";

/// A file whose metadata and list of tensors have been read.
struct GgufFile {
    content: Content,
    reader: BufReader<File>,
}

/// The factors of one of llama.cpp's tensors, with the rows and columns of the module that it is made of.
struct TensorFactors {
    rank: usize,
    /// `[rank, in]`.
    a: Tensor,
    /// `[out, rank]`.
    b: Tensor,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    input_error!("it is truncated, or is not a GGUF file ({cause})")
}

fn unreadable(error: candle_core::Error) -> Error {
    damaged(Error::from(error).headline())
}

/// The number of elements in a shape, unless that overflows.
fn element_count(shape: &[usize]) -> Option<u64> {
    let mut count: u64 = 1;
    for &size in shape {
        count = count.checked_mul(size as u64)?;
    }
    Some(count)
}

impl GgufFile {
    /// Reads the header, and refuses a tensor that is too large for the file.
    fn open(path: &Path) -> Result<Self> {
        let mut reader = BufReader::new(File::open(path).reading(path)?);
        // candle divides by `general.alignment` without looking at it.
        let Ok(content) = catch_panic(|| Content::read(&mut reader)) else {
            return Err(damaged("a number in its header, such as `general.alignment`, is impossible"));
        };
        let content = content.map_err(unreadable)?;

        let file_bytes = reader.get_ref().metadata().reading(path)?.len();
        // No format stores a value in less than one bit.
        let file_bits = file_bytes.saturating_mul(8);
        for (name, info) in &content.tensor_infos {
            let shape = info.shape.dims();
            if element_count(shape).is_none_or(|count| count == 0 || count > file_bits) {
                return Err(damaged(format_args!("{} has the shape {shape:?}", quote(name))));
            }
        }
        Ok(Self { content, reader })
    }

    /// The value of a metadata key, if it is text.
    fn text(&self, key: &str) -> Option<&str> {
        let text = self.content.metadata.get(key)?.to_string().ok()?;
        Some(text)
    }

    fn ensure_text_is(&self, key: &str, wanted: &str) -> Result<()> {
        let found = match self.text(key) {
            Some(text) if text == wanted => return Ok(()),
            Some(text) => quote(text),
            None => "missing".into(),
        };
        bail!("its `{key}` is {found}, and this model needs `{wanted}`")
    }

    /// Fails unless it is a plain LoRA for this architecture of llama.cpp.
    fn ensure_is_lora_for(&self, architecture: &str) -> Result<()> {
        self.ensure_text_is("general.type", "adapter")?;
        self.ensure_text_is("adapter.type", "lora")?;
        self.ensure_text_is("general.architecture", architecture)?;
        if self.content.metadata.contains_key("adapter.alora.invocation_tokens") {
            bail!("it sets `adapter.alora.invocation_tokens`, which is not implemented");
        }
        Ok(())
    }

    /// The LoRA's α, which is 0 if it is missing.
    fn alpha(&self) -> Result<f32> {
        let Some(value) = self.content.metadata.get("adapter.lora.alpha") else {
            return Ok(0.0);
        };
        let alpha = value.to_f32().map_err(unreadable)?;
        if !alpha.is_finite() {
            bail!("its `adapter.lora.alpha` is {alpha}");
        }
        Ok(alpha)
    }

    /// Reads every tensor onto the CPU, dequantized. On a damaged file, candle may panic.
    fn read_tensors(&mut self) -> Result<IndexMap<String, Tensor>> {
        let mut tensors = IndexMap::new();
        for name in self.content.tensor_infos.keys() {
            let blocks = self.content.tensor(&mut self.reader, name, &Device::Cpu).map_err(unreadable)?;
            let values = blocks.dequantize(&Device::Cpu).map_err(unreadable)?;
            tensors.insert(name.clone(), values);
        }
        Ok(tensors)
    }
}

/// Loads a GGUF LoRA, dequantizing its tensors. Its scale is α/rank, or 1 if α is 0 or missing.
pub(super) fn read(path: &Path, base_modules: &BaseModules, device: &Device) -> Result<Adapter> {
    let mut file = GgufFile::open(path)?;
    file.ensure_is_lora_for(architecture(base_modules)?)?;
    let alpha = file.alpha()?;
    let tensors = match catch_panic(|| file.read_tensors()) {
        Ok(tensors) => tensors?,
        Err(panic) => return Err(damaged(panic)),
    };

    let mut pending = PendingTensors { tensors, device, trainable: false };
    let mut parts = Vec::new();
    for module in base_modules.linears() {
        let mut found = Vec::new();
        // A module is one tensor in llama.cpp, or two if it holds both an MLP's gate and its up projection.
        for tensor in tensors_of(module, base_modules) {
            if let Some(factors) = take_factors(&mut pending, module, &tensor)? {
                found.push(factors);
            }
        }
        if !found.is_empty() {
            parts.push(part_of(module, &found, alpha)?);
        }
    }
    pending.finish(Adapter { parts, method: "GGUF LoRA", ..Adapter::default() })
}

/// Takes the factors of one of a module's tensors, if the file has either of them.
fn take_factors(
    pending: &mut PendingTensors,
    module: &BaseModule,
    tensor: &GgufTensor,
) -> Result<Option<TensorFactors>> {
    let FactorNames { a_name, b_name } = tensor.factor_names();
    let rank_of_a = pending.shape(&a_name).and_then(|shape| shape.first());
    let rank_of_b = pending.shape(&b_name).and_then(|shape| shape.last());
    let Some(&rank) = rank_of_a.or(rank_of_b) else {
        return Ok(None);
    };

    let Widths { input, output } = module.widths();
    let stored_b = pending.take(&b_name, &[tensor.rows.len(), rank])?;
    let stored_a = pending.take(&a_name, &[rank, input])?;

    // llama.cpp reorders the rows or columns of some heads. These put them back in the module's order.
    let a = scatter_rows(&stored_a.t()?, &tensor.columns, input)?.t()?;
    let b = scatter_rows(&stored_b, &tensor.rows, output)?;
    Ok(Some(TensorFactors { rank, a, b }))
}

/// The part that the factors of a module's tensors make. Where llama.cpp has two tensors for a module, their ranks add
/// up, and each keeps its own scale.
fn part_of(module: &BaseModule, tensors: &[TensorFactors], alpha: f32) -> Result<Part> {
    let first_rank = tensors[0].rank;
    // A tensor's scale is α over its rank. An α of 0 stands for none, and then every scale is 1.
    let scale = if alpha == 0.0 { 1.0 } else { alpha / first_rank as f32 };

    let mut all_a = Vec::new();
    let mut all_b = Vec::new();
    for TensorFactors { rank, a, b } in tensors {
        // The part has the first tensor's scale, so each B takes the ratio of its own scale to that.
        let relative_scale = if alpha == 0.0 { 1.0 } else { first_rank as f64 / *rank as f64 };
        all_a.push(a);
        all_b.push((b * relative_scale)?);
    }
    let a = Tensor::cat(&all_a, 0)?;
    let b = Tensor::cat(&all_b, 1)?;

    let factors = Factors {
        a: Parameter::frozen_holding(format!("{}.lora_a", module.path), &a)?,
        b: Parameter::frozen_holding(format!("{}.lora_b", module.path), &b)?,
    };
    Ok(Part {
        module: module.clone(),
        delta: Arc::new(factors),
        is_bias: false,
        rank: Some(a.dim(0)?),
        native_scale: NativeScale::gguf(scale),
    })
}

/// A matrix of `count` rows, in which row `places[i]` is row i of `values`, and all others are zero.
fn scatter_rows(values: &Tensor, places: &[u32], count: usize) -> Result<Tensor> {
    // One row of zeros is appended, and is selected for every row that `places` does not have.
    let padded = values.pad_with_zeros(0, 0, 1)?.contiguous()?;
    let zero_row = places.len() as u32;

    let mut sources = vec![zero_row; count];
    for (source, &place) in places.iter().enumerate() {
        sources[place as usize] = source as u32;
    }
    Ok(padded.index_select(&Tensor::new(sources, values.device())?, 0)?)
}

/// The chat template in the GGUF file at `path`.
pub fn chat_template(path: &Path) -> Option<String> {
    GgufFile::open(path).ok()?.text("tokenizer.chat_template").map(String::from)
}

/// The JSON under [`PROVENANCE`], if `path` is a GGUF file that has it.
pub fn provenance(path: &Path) -> Option<String> {
    if path.extension()? != "gguf" {
        return None;
    }
    let file = GgufFile::open(path).ok()?;
    file.text(PROVENANCE).map(String::from)
}

/// Whether an export made this file, be it an adapter or a whole model.
pub fn is_ours(path: &Path) -> bool {
    GgufFile::open(path).is_ok_and(|file| file.text(EXPORT_MARKER_KEY) == Some(EXPORT_MARKER))
}

/// Whether a file has the key [`CHECKSUM`].
pub fn has_checksum(path: &Path) -> bool {
    GgufFile::open(path).is_ok_and(|file| file.text(CHECKSUM).is_some())
}

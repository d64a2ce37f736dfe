//! Reads and writes llama.cpp's GGUF LoRA files.

use std::{
    fs::File,
    io::{BufReader, Cursor, Write},
    path::Path,
    sync::Arc,
};

use candle_core::{
    DType, Device, Tensor,
    quantized::{
        GgmlDType, QTensor,
        gguf_file::{self, Content, Value},
    },
};

use super::{
    gguf_names::{architecture, tensors_of},
    pending::PendingTensors,
};
use crate::{
    adapter::{Adapter, BaseModule, BaseModules, Kind, NativeScale, Part},
    error::{Error, FileResult, Result, bail, catch_panic, input_error},
    files::DiskWriter,
    graph::Parameter,
    nn::Factors,
    text::quote,
};

/// The metadata key and value by which an exported file is recognized, so that it may be overwritten.
pub const EXPORT_MARKER: (&str, &str) = ("general.description", "A mix exported by loradeck");

fn damaged(cause: impl std::fmt::Display) -> Error {
    input_error!("it is truncated, or is not a GGUF file ({cause})")
}

/// Reads a file's metadata and its list of tensors, and refuses a tensor that is too large for the file.
fn read_header(path: &Path) -> Result<(Content, BufReader<File>)> {
    let mut reader = BufReader::new(File::open(path).reading(path)?);
    // candle divides by `general.alignment` without looking at it.
    let content = catch_panic(|| Content::read(&mut reader))
        .map_err(|_| damaged("a number in its header, such as `general.alignment`, is impossible"))?;
    let content = content.map_err(|error| damaged(Error::from(error).headline()))?;
    let bits = reader.get_ref().metadata().reading(path)?.len().saturating_mul(8);
    for (name, info) in &content.tensor_infos {
        let elements = info.shape.dims().iter().try_fold(1u64, |count, &size| count.checked_mul(size as u64));
        if elements.is_none_or(|count| count == 0 || count > bits) {
            return Err(damaged(format_args!("{} has the shape {:?}", quote(name), info.shape.dims())));
        }
    }
    Ok((content, reader))
}

/// Loads a GGUF LoRA, dequantizing its tensors. Its scale is α/rank, or 1 if α is 0 or missing.
pub(super) fn read(path: &Path, base_modules: &BaseModules, device: &Device) -> Result<Adapter> {
    let read_error = |error: candle_core::Error| damaged(Error::from(error).headline());
    let (content, mut reader) = read_header(path)?;
    let layout = architecture(base_modules)?;
    let text = |key| content.metadata.get(key).and_then(|value| value.to_string().ok());
    for (key, wanted) in [("general.type", "adapter"), ("adapter.type", "lora"), ("general.architecture", layout)] {
        if text(key).is_none_or(|found| found != wanted) {
            bail!(
                "its `{key}` is {}, and this model needs `{wanted}`",
                text(key).map_or("missing".into(), |found| quote(found))
            );
        }
    }
    if content.metadata.contains_key("adapter.alora.invocation_tokens") {
        bail!("it sets `adapter.alora.invocation_tokens`, which is not implemented");
    }
    let alpha = content.metadata.get("adapter.lora.alpha").map_or(Ok(0.0), Value::to_f32).map_err(read_error)?;
    if !alpha.is_finite() {
        bail!("its `adapter.lora.alpha` is {alpha}");
    }
    let read =
        |name: &String| Ok((name.clone(), content.tensor(&mut reader, name, &Device::Cpu)?.dequantize(&Device::Cpu)?));
    let tensors = catch_panic(|| content.tensor_infos.keys().map(read).collect::<candle_core::Result<_>>());
    let tensors = tensors.map_err(damaged)?.map_err(read_error)?;
    let mut file = PendingTensors { tensors, device, trainable: false };
    let mut parts = Vec::new();
    for module in base_modules.linears() {
        let ((input, output), mut pairs) = (module.widths(), Vec::new());
        for tensor in tensors_of(module, base_modules) {
            let [a, b] = tensor.factor_names();
            let Some(&rank) = file.shape(&a).and_then(<[_]>::first).or(file.shape(&b).and_then(<[_]>::last)) else {
                continue;
            };
            let (b, a) = (file.take(&b, &[tensor.rows.len(), rank])?, file.take(&a, &[rank, input])?);
            pairs.push((
                rank,
                scatter_rows(&a.t()?, &tensor.columns, input)?.t()?,
                scatter_rows(&b, &tensor.rows, output)?,
            ));
        }
        let Some(&(rank, ..)) = pairs.first() else { continue };
        // Where llama.cpp has two tensors for a module, their ranks add up, and each keeps its own scale.
        let scaled =
            |(own, _, b): &(usize, Tensor, Tensor)| b * if alpha == 0.0 { 1.0 } else { rank as f64 / *own as f64 };
        let b = Tensor::cat(&pairs.iter().map(scaled).collect::<Result<Vec<_>, _>>()?, 1)?;
        let a = Tensor::cat(&pairs.iter().map(|(_, a, _)| a).collect::<Vec<_>>(), 0)?;
        let holding = |name, values| Parameter::holding(format!("{}.{name}", module.path), values, false);
        let (total_rank, delta) =
            (a.dim(0)?, Arc::new(Factors { a: holding("lora_a", &a)?, b: holding("lora_b", &b)? }));
        let native_scale = NativeScale {
            controls: &[Kind::SetScaleUnknown],
            scale: if alpha == 0.0 { 1.0 } else { alpha / rank as f32 },
        };
        parts.push(Part { module: module.clone(), delta, is_bias: false, rank: Some(total_rank), native_scale });
    }
    file.finish(Adapter { parts, method: "GGUF LoRA", ..Adapter::default() })
}

/// A matrix of `count` rows, in which row `places[i]` is row i of `values`, and all others are zero.
fn scatter_rows(values: &Tensor, places: &[u32], count: usize) -> Result<Tensor> {
    let mut sources = vec![places.len() as u32; count];
    (0..).zip(places).for_each(|(source, &place)| sources[place as usize] = source);
    Ok(values.pad_with_zeros(0, 0, 1)?.contiguous()?.index_select(&Tensor::new(sources, values.device())?, 0)?)
}

/// The metadata key under which an export has its base's revision and its prompt format, as JSON.
pub const PROVENANCE: &str = "loradeck.provenance";

/// The JSON under [`PROVENANCE`], if `path` is a GGUF file that has it.
pub fn provenance(path: &Path) -> Option<String> {
    path.extension().filter(|extension| *extension == "gguf")?;
    read_header(path).ok()?.0.metadata.get(PROVENANCE)?.to_string().ok().cloned()
}

/// Whether an export made this file, be it an adapter or a whole model.
pub fn is_ours(path: &Path) -> bool {
    read_header(path).is_ok_and(|(content, _)| {
        content
            .metadata
            .get(EXPORT_MARKER.0)
            .is_some_and(|marker| marker.to_string().is_ok_and(|text| text == EXPORT_MARKER.1))
    })
}

/// Writes each module's A `[rank, in]` and B `[out, rank]`. B must include the scale, since the file's alpha of 0 makes
/// llama.cpp apply none. `notes` are further metadata.
pub fn write(
    path: &Path,
    base_modules: &BaseModules,
    pairs: &[(&BaseModule, [Tensor; 2])],
    dtype: DType,
    notes: &[(&str, String)],
) -> Result<()> {
    let format = match dtype {
        DType::F16 => GgmlDType::F16,
        DType::BF16 => GgmlDType::BF16,
        _ => GgmlDType::F32,
    };
    let layout = architecture(base_modules)?;
    let mut tensors = Vec::new();
    for (module, [a, b]) in pairs {
        if module.is_tied_head() {
            bail!("llama.cpp refuses an adapter on an output head that is tied to the embedding: use `--format gguf`");
        }
        if module.experts().is_some() {
            bail!("a GGUF adapter on experts is not implemented: use `--format gguf` or `--format peft`");
        }
        let parts = tensors_of(module, base_modules);
        if parts.is_empty() {
            bail!("llama.cpp has no name for {}", quote(&module.path));
        }
        let select = |values: &Tensor, indices: &[u32], axis| {
            values.contiguous()?.index_select(&Tensor::new(indices, values.device())?, axis)
        };
        for part in parts {
            for (name, values) in
                part.factor_names().into_iter().zip([select(a, &part.columns, 1)?, select(b, &part.rows, 0)?])
            {
                tensors.push((name, QTensor::quantize(&values, format)?));
            }
        }
    }
    let [kind, method, architecture, marker] =
        ["adapter", "lora", layout, EXPORT_MARKER.1].map(|text| Value::String(text.into()));
    let metadata = [
        ("general.architecture", &architecture),
        ("general.type", &kind),
        ("adapter.type", &method),
        ("adapter.lora.alpha", &Value::F32(0.0)),
        (EXPORT_MARKER.0, &marker),
    ];
    let notes: Vec<_> = notes.iter().map(|(key, text)| (*key, Value::String(text.clone()))).collect();
    let metadata: Vec<_> = metadata.into_iter().chain(notes.iter().map(|(key, value)| (*key, value))).collect();
    let mut bytes = Cursor::new(Vec::new());
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    gguf_file::write(&mut bytes, &metadata, &tensors)
        .map_err(|error| std::io::Error::other(Error::from(error)))
        .writing(path)?;
    File::create(path).and_then(|file| DiskWriter(&file).write_all(bytes.get_ref())).writing(path)
}

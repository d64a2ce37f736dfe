//! Reads and writes llama.cpp's GGUF LoRA files, translating tensor names and the order of rows in attention heads.

use std::{
    fs::File,
    io::{BufReader, BufWriter, Write},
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

use super::pending::PendingTensors;
use crate::{
    adapter::{Adapter, BaseModule, BaseModules, Kind, NativeScale, Part},
    error::{Error, FileResult, Result, bail, catch_panic, input_error},
    graph::Parameter,
    nn::Factors,
    text::quote,
};

/// The metadata key and value by which an exported file is recognized, so that it may be overwritten.
const EXPORT_MARKER: (&str, &str) = ("general.description", "A mix exported by loradeck");

/// llama.cpp's name for each projection, by the end of its path.
const PROJECTION_NAMES: [(&str, &str); 13] = [
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("qkv_proj", "attn_qkv"),
    ("c_attn", "attn_qkv"),
    ("o_proj", "attn_output"),
    ("attn.c_proj", "attn_output"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("gate_up_proj", "ffn_up"),
    ("c_fc", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("mlp.c_proj", "ffn_down"),
];

/// The GGUF names of a module's A and B, or `None` if llama.cpp has no name for the module.
fn tensor_names(module: &BaseModule) -> Option<[String; 2]> {
    let stem = match module.is_head {
        true => "output".into(),
        false => {
            format!("blk.{}.{}", module.layer()?, PROJECTION_NAMES.iter().find(|(end, _)| module.matches_name(end))?.1)
        }
    };
    Some(["a", "b"].map(|factor| format!("{stem}.weight.lora_{factor}")))
}

/// llama.cpp's name for the model's architecture, and the size of an attention head.
fn architecture(base_modules: &BaseModules) -> Result<(&'static str, usize)> {
    base_modules.gguf.ok_or_else(|| input_error!("llama.cpp has no architecture for a model built from graph.yaml"))
}

/// Permutes the rows of q_proj's or k_proj's B `[out, rank]` to GGUF's order, or back from it.
///
/// RoPE in llama.cpp's `llama` rotates neighbouring elements of a head together, whereas transformers pairs the head's
/// two halves. So in a head of size d, GGUF's row 2i + j is our row j·d/2 + i.
fn permute_rope_rows(
    b: Tensor,
    module: &BaseModule,
    (architecture, head_size): (&str, usize),
    to_gguf: bool,
) -> Result<Tensor> {
    if architecture != "llama" || !["q_proj", "k_proj"].contains(&module.leaf()) {
        return Ok(b);
    }
    let (rows, rank) = b.dims2()?;
    let head = if to_gguf { (2, head_size / 2) } else { (head_size / 2, 2) };
    Ok(b.reshape((rows / head_size, head.0, head.1, rank))?.transpose(1, 2)?.reshape((rows, rank))?)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    input_error!("it is truncated, or is not a GGUF file ({cause})")
}

/// Reads a file's metadata and its list of tensors, and refuses a tensor that cannot be as large as it says.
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
    for (key, wanted) in [("general.type", "adapter"), ("adapter.type", "lora"), ("general.architecture", layout.0)] {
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
    for (module, [a, b]) in base_modules.linears().filter_map(|module| Some((module, tensor_names(module)?))) {
        let Some(&rank) = file.shape(&a).and_then(<[_]>::first).or(file.shape(&b).and_then(<[_]>::last)) else {
            continue;
        };
        let (input, output) = module.widths();
        let b =
            Parameter::holding(&b, &permute_rope_rows(file.take(&b, &[output, rank])?, module, layout, false)?, false)?;
        let delta = Arc::new(Factors { a: file.parameter(&a, &[rank, input])?, b });
        let native_scale = NativeScale {
            controls: &[Kind::SetScaleUnknown],
            scale: if alpha == 0.0 { 1.0 } else { alpha / rank as f32 },
        };
        parts.push(Part { module: module.clone(), delta, is_bias: false, rank: Some(rank), native_scale });
    }
    file.finish(Adapter { parts, method: "GGUF LoRA", ..Adapter::default() })
}

/// The metadata key under which an export has its base's revision and its prompt format, as JSON.
pub const PROVENANCE: &str = "loradeck.provenance";

/// That JSON, if `path` is a GGUF file that has it.
pub(super) fn provenance(path: &Path) -> Option<String> {
    path.extension().filter(|extension| *extension == "gguf")?;
    read_header(path).ok()?.0.metadata.get(PROVENANCE)?.to_string().ok().cloned()
}

/// Whether [`write`] made this file.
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
            bail!(
                "llama.cpp refuses an adapter on an output head that is tied to the embedding: use `--format merged`"
            );
        }
        let names =
            tensor_names(module).ok_or_else(|| input_error!("llama.cpp has no name for {}", quote(&module.path)))?;
        for (name, values) in names.into_iter().zip([a.clone(), permute_rope_rows(b.clone(), module, layout, true)?]) {
            tensors.push((name, QTensor::quantize(&values, format)?));
        }
    }
    let [kind, method, architecture, marker] =
        ["adapter", "lora", layout.0, EXPORT_MARKER.1].map(|text| Value::String(text.into()));
    let metadata = [
        ("general.architecture", &architecture),
        ("general.type", &kind),
        ("adapter.type", &method),
        ("adapter.lora.alpha", &Value::F32(0.0)),
        (EXPORT_MARKER.0, &marker),
    ];
    let notes: Vec<_> = notes.iter().map(|(key, text)| (*key, Value::String(text.clone()))).collect();
    let metadata: Vec<_> = metadata.into_iter().chain(notes.iter().map(|(key, value)| (*key, value))).collect();
    let mut file = BufWriter::new(File::create(path).writing(path)?);
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    gguf_file::write(&mut file, &metadata, &tensors)
        .map_err(|error| std::io::Error::other(Error::from(error)))
        .writing(path)?;
    file.flush().writing(path)
}

//! Writes a whole Hugging Face model folder with a mix merged into its weights.
//!
//! Each original weight and its adapters' changes are summed in f32 and cast once. Tensors are written one at a time,
//! so the model never has to fit in memory.

use std::{fs, path::Path};

use candle_core::{DType, Device, Tensor};
use serde_json::{Map, Value};

use crate::{
    adapter::{BaseModule, Scales, file::CHAT_TEMPLATE},
    data::Encoder,
    error::Result,
    files::{Entry, Progress, ProgressReport, copy, read_json, write_atomic, write_json, write_tensors_by},
    graph::Parameter,
    model::{EXTRA_TEMPLATES, Model, Weights},
    random::Key,
};

/// One tensor of the exported model.safetensors.
struct OutputTensor<'a> {
    source: Parameter,
    /// The module whose adapters change it, if any can.
    module: Option<&'a BaseModule>,
    /// Its name, dtype and shape in the file.
    entry: Entry,
    /// Whether the file stores it as `[in, out]`, as GPT-2's checkpoints do.
    transposed: bool,
}

/// Writes the model, with the adapters merged at `scales`, into `folder`. With no `dtype`, each base weight keeps its
/// stored dtype and trained parameters are f32.
pub fn write_model(
    model: &Model,
    scales: &Scales,
    encoder: &Encoder,
    dtype: Option<DType>,
    folder: &Path,
    progress: Progress,
) -> Result<()> {
    let weights = model.base.as_ref().map(|base| Weights::open(base, progress)).transpose()?;

    let output_tensor = |source: Parameter, name: String| {
        let stored = weights
            .as_ref()
            .filter(|_| !source.is_trained())
            .map(|weights| weights.entry(source.name()))
            .transpose()?;
        let transposed = model.is_standard() && stored.as_ref().is_some_and(|(_, transposed)| *transposed);
        let mut shape = source.shape().to_vec();
        let stored_dtype = stored.map_or(DType::F32, |(entry, _)| entry.dtype);
        if transposed {
            shape.reverse();
        }
        let module = name.rsplit_once('.').and_then(|(path, _)| model.base_modules.get(path));
        Ok(OutputTensor {
            source,
            module,
            entry: Entry { name, dtype: dtype.unwrap_or(stored_dtype), shape },
            transposed,
        })
    };
    let mut outputs = model
        .graph()
        .parameters()
        .into_iter()
        .map(|source| output_tensor(source.clone(), source.name().into()))
        .collect::<Result<Vec<_>>>()?;
    // An adapter on a head that is tied to the embedding must not change the embedding, so the head is untied.
    let head = model.base_modules.modules.iter().find(|module| module.is_tied_head());
    let untied = head.filter(|head| active_deltas(scales, head).next().is_some());
    if let Some(head) = untied {
        if !model.is_standard() {
            crate::error::bail!("an adapter on a tied output head cannot be merged into a model with an edited graph");
        }
        outputs.push(output_tensor(head.weight.clone(), format!("{}.weight", head.path))?);
    }

    let entries: Vec<_> = outputs.iter().map(|output_tensor| output_tensor.entry.clone()).collect();
    write_tensors_by(&folder.join("model.safetensors"), &entries, |index| {
        progress(ProgressReport {
            what: "writing the model".into(),
            done: index as u64,
            total: entries.len() as u64,
            in_bytes: false,
        })?;
        let OutputTensor { source, module, transposed, .. } = &outputs[index];
        let values = match module.filter(|module| active_deltas(scales, module).next().is_some()) {
            Some(module) => merge(scales, module, source, weights.as_ref())?,
            None => read_original(source, weights.as_ref())?,
        };
        Ok(if *transposed { values.t()? } else { values })
    })?;
    write_config_files(model, encoder, dtype, untied.is_some(), folder)
}

/// Estimates the fraction of the mix that survives rounding the merged weights to `dtype`, or else to their stored
/// dtype. It is ⟨rounded change, exact change⟩ / ‖exact change‖², over the first rows of a sample of modules. Rounding
/// loses a change below half of a weight's last place, and a short run's changes are often that small.
pub fn retained_fraction(model: &Model, scales: &Scales, dtype: Option<DType>, progress: Progress) -> Result<f64> {
    const SAMPLED_MODULES: usize = 16;
    const SAMPLED_ROWS: usize = 256;
    let weights = model.base.as_ref().map(|base| Weights::open(base, progress)).transpose()?;
    let mut changed: Vec<_> =
        model.base_modules.modules.iter().filter(|module| active_deltas(scales, module).next().is_some()).collect();
    Key::default().draws().shuffle(&mut changed);
    let (mut projection, mut squared_norm) = (0.0, 0.0);
    for module in changed.into_iter().take(SAMPLED_MODULES) {
        let first_rows = |all: Tensor| all.narrow(0, 0, all.dim(0)?.min(SAMPLED_ROWS));
        let sum = first_rows(merge(scales, module, &module.weight, weights.as_ref())?)?;
        let stored = first_rows(read_original(&module.weight, weights.as_ref())?)?;
        let rounded = sum.to_dtype(dtype.unwrap_or(stored.dtype()))?;
        let change = |weight: Tensor| weight.to_dtype(DType::F64)? - stored.to_dtype(DType::F64)?;
        let exact = change(sum)?;
        projection += (change(rounded)? * &exact)?.sum_all()?.to_scalar::<f64>()?;
        squared_norm += exact.sqr()?.sum_all()?.to_scalar::<f64>()?;
    }
    Ok(if squared_norm > 0.0 { projection / squared_norm } else { 1.0 })
}

/// A parameter's values on the CPU. A base weight is read from its file, because the loaded one may be quantised.
fn read_original(parameter: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    match weights {
        Some(weights) if !parameter.is_trained() => weights.read(parameter.name()),
        _ => Ok(parameter.values()?.to_device(&Device::Cpu)?),
    }
}

/// The adapters' deltas on a module whose scale is not 0, each with its scale.
fn active_deltas<'a>(
    scales: &'a Scales,
    module: &'a BaseModule,
) -> impl Iterator<Item = (&'a dyn crate::nn::Delta, f32)> {
    let targets =
        scales.registry().targets().iter().enumerate().filter(|(_, target)| target.part.module.id == module.id);
    targets.map(|(index, target)| (&*target.part.delta, scales.scale(index))).filter(|(_, scale)| *scale != 0.0)
}

/// Returns `wanted`, which is the module's weight or its bias, in f32 with the adapters' changes added.
fn merge(scales: &Scales, module: &BaseModule, wanted: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    let read_f32 = |parameter| Ok::<_, crate::Error>(read_original(parameter, weights)?.to_dtype(DType::F32)?);
    let weight = read_f32(&module.weight)?;
    let bias = module.bias.as_ref().map(read_f32).transpose()?;
    let wanted_bias = bias.clone().filter(|_| wanted.identity() != module.weight.identity());
    active_deltas(scales, module).try_fold(wanted_bias.clone().unwrap_or(weight.clone()), |sum, (delta, scale)| {
        let change = delta.merged(&weight, bias.as_ref(), scale)?;
        Ok(if wanted_bias.is_some() { change.bias } else { change.weight }
            .map_or(Ok(sum.clone()), |change| sum + change)?)
    })
}

/// Writes everything in the folder except the weights: the tokenizer, chat template, configs, any graph.yaml, and a
/// Modelfile for Ollama. `untied` says that the head no longer shares the embedding's weight.
fn write_config_files(
    model: &Model,
    encoder: &Encoder,
    dtype: Option<DType>,
    untied: bool,
    folder: &Path,
) -> Result<()> {
    model.tokenizer.write(folder)?;
    if let Some(base) = &model.base {
        // Converters read these where there is one, although transformers does not need them.
        for name in ["tokenizer.model", "vocab.json", "merges.txt"] {
            base.repo.find(name, &mut |_| Ok(()))?.map_or(Ok(()), |file| copy(&file, &folder.join(name)))?;
        }
    }
    let edit_json = |name: &str, change: &dyn Fn(&mut Map<String, Value>)| {
        let path = folder.join(name);
        let mut config = if path.exists() { read_json(&path)? } else { Map::new() };
        change(&mut config);
        write_json(&path, &config)
    };
    // llama.cpp prefers the template in tokenizer_config.json, and transformers the file, so both must be right.
    if encoder.template_source() != model.tokenizer.template.as_deref() {
        let _ = (fs::remove_file(folder.join(CHAT_TEMPLATE)), fs::remove_dir_all(folder.join(EXTRA_TEMPLATES)));
        edit_json("tokenizer_config.json", &|config| drop(config.shift_remove("chat_template")))?;
    }
    if let Some(template) = encoder.template_source() {
        let is_in_a_file = encoder.own_template.is_some() || folder.join(CHAT_TEMPLATE).exists();
        if is_in_a_file {
            write_atomic(&folder.join(CHAT_TEMPLATE), template)?;
            edit_json("tokenizer_config.json", &|config| drop(config.insert("chat_template".into(), template.into())))?;
        }
    }
    edit_json("generation_config.json", &|config| {
        drop(config.insert("eos_token_id".into(), encoder.stops.clone().into()))
    })?;
    if let Some(text) = &model.graph_source {
        write_atomic(&folder.join("graph.yaml"), text)?;
    }
    let base_folder = if model.graph_source.is_some() { folder.join("base") } else { folder.into() };
    if let Some(base) = &model.base {
        base.write_graph_sources(&base_folder)?;
    }
    if !model.is_standard() {
        return Ok(());
    }
    edit_json("config.json", &|config| {
        let name = dtype.map(|dtype| match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        });
        // transformers 5 reads `dtype`, and earlier versions and other programs read `torch_dtype`.
        let stored = config.get("dtype").or(config.get("torch_dtype")).cloned();
        if let Some(name) = name.map(Value::from).or(stored) {
            config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), name.clone())));
        }
        if untied {
            config.insert("tie_word_embeddings".into(), false.into());
        }
    })?;
    let system = encoder.system_prompt.iter().map(|system| format!("SYSTEM {}\n", quoted(system)));
    let stops =
        encoder.stops.iter().map(|&id| format!("PARAMETER stop {}\n", quoted(&model.tokenizer.decode(&[id], true))));
    write_atomic(
        &folder.join("Modelfile"),
        std::iter::once("FROM .\n".into()).chain(system).chain(stops).collect::<String>(),
    )
}

/// Text as a Modelfile's string. That has no escape for three quotes in a row, so a space goes after every second one.
fn quoted(text: &str) -> String {
    let mut inner = String::new();
    for character in text.chars() {
        if character == '"' && inner.ends_with("\"\"") {
            inner.push(' ');
        }
        inner.push(character);
    }
    format!("\"\"\"{inner}\"\"\"")
}

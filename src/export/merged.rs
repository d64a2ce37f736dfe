//! A whole model with a mix in its weights: the originals and the changes summed in f32 and cast once, a tensor at a time.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Map, Value};

use crate::{
    adapter::{HostModule, Scales},
    data::Encoder,
    error::Result,
    files::{Entry, Progress, Transfer, read_json, write_json, write_tensors_by, write_whole},
    graph::Parameter,
    model::{Model, Weights},
    random::Key,
};

/// A tensor of the new file.
struct Output<'a> {
    source: Parameter,
    /// The module whose adapters change it, if any can.
    module: Option<&'a HostModule>,
    entry: Entry,
    turned: bool,
}

pub fn write_model(
    model: &Model,
    scales: &Scales,
    encoder: &Encoder,
    dtype: Option<DType>,
    folder: &Path,
    progress: Progress,
) -> Result<()> {
    let weights = model.base.as_ref().map(|base| Weights::open(base, progress)).transpose()?;

    let output = |source: Parameter, name: String| {
        let stored = weights
            .as_ref()
            .filter(|_| !source.is_trained())
            .map(|weights| weights.entry(source.name()))
            .transpose()?;
        let turned = model.is_standard() && stored.as_ref().is_some_and(|(_, turned)| *turned);
        let mut shape = source.shape().to_vec();
        let own = stored.map_or(DType::F32, |(entry, _)| entry.dtype);
        if turned {
            shape.reverse();
        }
        let module = name.rsplit_once('.').and_then(|(path, _)| model.host.get(path));
        Ok(Output { source, module, entry: Entry { name, dtype: dtype.unwrap_or(own), shape }, turned })
    };
    let mut outputs = model
        .graph()
        .parameters()
        .into_iter()
        .map(|source| output(source.clone(), source.name().into()))
        .collect::<Result<Vec<_>>>()?;
    // An adapter on a head that shares the embedding's weight must not change the embedding.
    let head = model
        .host
        .modules
        .iter()
        .find(|module| module.is_head && module.weight.name() != format!("{}.weight", module.path));
    let untied = head.filter(|head| changes(scales, head).next().is_some());
    if let Some(head) = untied {
        if !model.is_standard() {
            crate::error::bail!("an adapter on a tied output head cannot be merged into a model with an edited graph");
        }
        outputs.push(output(head.weight.clone(), format!("{}.weight", head.path))?);
    }

    let entries: Vec<_> = outputs.iter().map(|output| output.entry.clone()).collect();
    write_tensors_by(&folder.join("model.safetensors"), &entries, |index| {
        progress(Transfer {
            what: "writing the model".into(),
            done: index as u64,
            total: entries.len() as u64,
            in_bytes: false,
        })?;
        let Output { source, module, turned, .. } = &outputs[index];
        let values = match module.filter(|module| changes(scales, module).next().is_some()) {
            Some(module) => merge(scales, module, source, weights.as_ref())?,
            None => original(source, weights.as_ref())?,
        };
        Ok(if *turned { values.t()? } else { values })
    })?;
    describe(model, encoder, dtype, untied.is_some(), folder)
}

/// The share of the mix that is left once the weights are rounded to `dtype`, or else to their own type: the rounded
/// change, projected on the exact one. A change below half a weight's last place is lost, as a short run's often is.
pub fn share_kept(model: &Model, scales: &Scales, dtype: Option<DType>, progress: Progress) -> Result<f64> {
    const SAMPLED: usize = 16;
    const ROWS: usize = 256;
    let weights = model.base.as_ref().map(|base| Weights::open(base, progress)).transpose()?;
    let mut changed: Vec<_> =
        model.host.modules.iter().filter(|module| changes(scales, module).next().is_some()).collect();
    Key::default().draws().shuffle(&mut changed);
    let (mut kept, mut whole) = (0.0, 0.0);
    for module in changed.into_iter().take(SAMPLED) {
        let first_rows = |all: Tensor| all.narrow(0, 0, all.dim(0)?.min(ROWS));
        let sum = first_rows(merge(scales, module, &module.weight, weights.as_ref())?)?;
        let stored = first_rows(original(&module.weight, weights.as_ref())?)?;
        let rounded = sum.to_dtype(dtype.unwrap_or(stored.dtype()))?;
        let change = |weight: Tensor| weight.to_dtype(DType::F64)? - stored.to_dtype(DType::F64)?;
        let exact = change(sum)?;
        kept += (change(rounded)? * &exact)?.sum_all()?.to_scalar::<f64>()?;
        whole += exact.sqr()?.sum_all()?.to_scalar::<f64>()?;
    }
    Ok(if whole > 0.0 { kept / whole } else { 1.0 })
}

/// A parameter as it is stored, never quantised.
fn original(parameter: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    match weights {
        Some(weights) if !parameter.is_trained() => weights.read(parameter.name()),
        _ => Ok(parameter.values()?.to_device(&Device::Cpu)?),
    }
}

/// The deltas on a module that are not at 0, with their scales.
fn changes<'a>(scales: &'a Scales, module: &'a HostModule) -> impl Iterator<Item = (&'a dyn crate::nn::Delta, f32)> {
    let targets =
        scales.registry().targets().iter().enumerate().filter(|(_, target)| target.part.module.id == module.id);
    targets.map(|(index, target)| (&*target.part.delta, scales.scale(index))).filter(|(_, scale)| *scale != 0.0)
}

/// A module's weight or bias, whichever `wanted` is, with its changes.
fn merge(scales: &Scales, module: &HostModule, wanted: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    let wide = |parameter| Ok::<_, crate::Error>(original(parameter, weights)?.to_dtype(DType::F32)?);
    let weight = wide(&module.weight)?;
    let bias = module.bias.as_ref().map(wide).transpose()?;
    let own_bias = bias.clone().filter(|_| wanted.identity() != module.weight.identity());
    changes(scales, module).try_fold(own_bias.clone().unwrap_or(weight.clone()), |sum, (delta, scale)| {
        let change = delta.merged(&weight, bias.as_ref(), scale)?;
        Ok(if own_bias.is_some() { change.bias } else { change.weight }
            .map_or(Ok(sum.clone()), |change| sum + change)?)
    })
}

/// All of the folder but its weights.
fn describe(model: &Model, encoder: &Encoder, dtype: Option<DType>, untied: bool, folder: &Path) -> Result<()> {
    model.tokenizer.write(folder)?;
    if let Some(template) = &encoder.own_template {
        write_whole(&folder.join("chat_template.jinja"), template)?;
    }
    let edit = |name: &str, change: &dyn Fn(&mut Map<String, Value>)| {
        let path = folder.join(name);
        let mut config = if path.exists() { read_json(&path)? } else { Map::new() };
        change(&mut config);
        write_json(&path, &config)
    };
    edit("generation_config.json", &|config| drop(config.insert("eos_token_id".into(), encoder.stops.clone().into())))?;
    if let Some(text) = &model.graph_source {
        write_whole(&folder.join("graph.yaml"), text)?;
    }
    let described = if model.graph_source.is_some() { folder.join("base") } else { folder.into() };
    if let Some(base) = &model.base {
        base.write_graph_sources(&described)?;
    }
    if !model.is_standard() {
        return Ok(());
    }
    edit("config.json", &|config| {
        let name = dtype.map(|dtype| match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        });
        let key = if config.contains_key("torch_dtype") { "torch_dtype" } else { "dtype" };
        config.extend(name.map(|name| (key.into(), name.into())));
        if untied {
            config.insert("tie_word_embeddings".into(), false.into());
        }
    })?;
    // A Modelfile has no escape for three quotes in a row.
    let quoted = |text: &str| format!("\"\"\"{}\"\"\"", text.replace("\"\"\"", "\"\" \""));
    let system = encoder.system_prompt.iter().map(|system| format!("SYSTEM {}\n", quoted(system)));
    let stops =
        encoder.stops.iter().map(|&id| format!("PARAMETER stop {}\n", quoted(&model.tokenizer.decode(&[id], true))));
    write_whole(
        &folder.join("Modelfile"),
        std::iter::once("FROM .\n".into()).chain(system).chain(stops).collect::<String>(),
    )
}

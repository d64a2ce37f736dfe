//! Writes a whole Hugging Face model folder with a mix merged into its weights.
//!
//! Each original weight and its adapters' changes are summed in f32 and cast once. Tensors are written one at a time,
//! so the model never has to fit in memory.

use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::model_files::write_config_files;
use crate::{
    adapter::{BaseModule, Scales},
    data::Encoder,
    error::Result,
    files::{Entry, Progress, ProgressReport, write_tensors_by},
    graph::Parameter,
    model::{Model, Weights},
    random::Key,
};

/// Where the values of one tensor of the exported model.safetensors come from.
enum Origin<'a> {
    /// The checkpoint's tensor of this name, which no adapter changes.
    Copied(&'a Weights, &'a str),
    Computed {
        parameter: Parameter,
        /// The module whose adapters change it, if any do.
        module: Option<&'a BaseModule>,
        /// Which of how many equal runs of the parameter's rows it is. Experts may be stored apart.
        piece: (usize, usize),
        /// Whether the file stores it with its last two dimensions swapped, as GPT-2's checkpoints do.
        is_transposed: bool,
    },
}

/// The module that the parameter of this `name` belongs to, if an adapter changes it.
fn changed_module<'a>(model: &'a Model, scales: &Scales, name: &str) -> Option<&'a BaseModule> {
    let module = model.base_modules.find(name).or_else(|| model.base_modules.find(name.rsplit_once('.')?.0));
    module.filter(|module| active_deltas(scales, module).next().is_some())
}

/// The output head, if it is tied to the embedding and an adapter changes either. It then needs a weight of its own.
pub fn untied_head<'a>(model: &'a Model, scales: &Scales) -> Option<&'a BaseModule> {
    let head = model.base_modules.head().filter(|head| head.is_tied_head())?;
    let is_changed = |module: &BaseModule| active_deltas(scales, module).next().is_some();
    (is_changed(head) || model.base_modules.embedding().is_some_and(is_changed)).then_some(head)
}

/// The values of the `parameter` of this `name` on the CPU, with the adapters merged at `scales`.
pub fn merged_values(
    model: &Model,
    scales: &Scales,
    weights: &Weights,
    parameter: &Parameter,
    name: &str,
) -> Result<Tensor> {
    match changed_module(model, scales, name) {
        Some(module) => merge(scales, module, parameter, Some(weights)),
        None => weights.read(parameter),
    }
}

/// The tensors that hold the `parameter` of this `name`. A standard model has them as its base's checkpoint does.
fn outputs_of<'a>(
    model: &'a Model,
    scales: &Scales,
    weights: Option<&'a Weights>,
    parameter: &Parameter,
    name: &str,
) -> Result<Vec<(Entry, Origin<'a>)>> {
    let module = changed_module(model, scales, name);
    let computed =
        |piece, is_transposed| Origin::Computed { parameter: parameter.clone(), module, piece, is_transposed };
    let whole =
        |dtype| vec![(Entry { name: name.into(), dtype, shape: parameter.shape().into() }, computed((0, 1), false))];
    let Some(weights) = weights.filter(|_| !parameter.is_trained()) else { return Ok(whole(DType::F32)) };
    let source = weights.source(parameter.name())?;
    if !model.is_standard() || name != parameter.name() || source.is_resized {
        return Ok(whole(weights.entry(&source.tensors[0])?.dtype));
    }
    let output = |(index, tensor): (usize, &'a String)| {
        let origin = module
            .map_or(Origin::Copied(weights, tensor), |_| computed((index, source.tensors.len()), source.is_transposed));
        // A model that was saved without its head gets the first part of each name back.
        let name = if name.ends_with(&format!(".{tensor}")) { name } else { tensor };
        Ok((Entry { name: name.into(), ..weights.entry(tensor)? }, origin))
    };
    source.tensors.iter().enumerate().map(output).collect()
}

/// Writes the model, with the adapters merged at `scales`, into `folder`. With no `dtype`, each base weight keeps its
/// stored dtype and trained parameters are f32. Quantised weights are written dequantised.
pub fn write_model(
    model: &Model,
    scales: &Scales,
    encoder: &Encoder,
    dtype: Option<DType>,
    folder: &Path,
    progress: Progress,
) -> Result<()> {
    let weights = model.base.as_ref().map(|base| Weights::open(base, progress)).transpose()?;
    let (weights, mut outputs) = (weights.as_ref(), Vec::new());
    for parameter in model.graph().parameters() {
        outputs.extend(outputs_of(model, scales, weights, &parameter, parameter.name())?);
    }
    let untied = untied_head(model, scales);
    if let Some(head) = untied {
        if !model.is_standard() {
            crate::error::bail!("an adapter on a tied output head cannot be merged into a model with an edited graph");
        }
        outputs.extend(outputs_of(model, scales, weights, &head.weight, &format!("{}.weight", head.path))?);
    }
    if let Some(weights) = weights.filter(|_| model.is_standard()) {
        for name in weights.unloaded() {
            outputs.push((weights.entry(name)?, Origin::Copied(weights, name)));
        }
    }
    let (mut entries, origins): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
    entries.iter_mut().for_each(|entry| entry.dtype = dtype.unwrap_or(entry.dtype));
    // The parameter whose pieces are being written.
    let mut current = None;
    write_tensors_by(&folder.join("model.safetensors"), &entries, |index| {
        let (done, total) = (index as u64, entries.len() as u64);
        progress(ProgressReport { what: "writing the model".into(), done, total, in_bytes: false })?;
        let (parameter, module, (piece, pieces), is_transposed) = match &origins[index] {
            Origin::Copied(weights, name) => return weights.read_tensor(name),
            Origin::Computed { parameter, module, piece, is_transposed } => (parameter, module, *piece, is_transposed),
        };
        let values = match (current.take(), module) {
            (Some(values), _) => values,
            (None, Some(module)) => merge(scales, module, parameter, weights)?,
            (None, None) => read_original(parameter, weights)?,
        };
        current = (piece + 1 < pieces).then(|| values.clone());
        Ok(if *is_transposed { values.t()? } else { values.reshape((pieces, ()))?.get(piece)? })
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
        model.base_modules.all().filter(|module| active_deltas(scales, module).next().is_some()).collect();
    Key::default().draws().shuffle(&mut changed);
    let (mut projection, mut squared_norm) = (0.0, 0.0);
    for module in changed.into_iter().take(SAMPLED_MODULES) {
        let first_rows = |all: Tensor| {
            let rows = all.reshape(((), all.dim(candle_core::D::Minus1)?))?;
            rows.narrow(0, 0, rows.dim(0)?.min(SAMPLED_ROWS))
        };
        let sum = first_rows(merge(scales, module, &module.weight, weights.as_ref())?)?;
        let stored = first_rows(read_original(&module.weight, weights.as_ref())?)?;
        let written = weights
            .as_ref()
            .map(|weights| weights.entry(&weights.source(module.weight.name())?.tensors[0]))
            .transpose()?;
        let rounded = sum.to_dtype(dtype.or(written.map(|entry| entry.dtype)).unwrap_or(stored.dtype()))?;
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
        Some(weights) if !parameter.is_trained() => weights.read(parameter),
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
pub(super) fn merge(
    scales: &Scales,
    module: &BaseModule,
    wanted: &Parameter,
    weights: Option<&Weights>,
) -> Result<Tensor> {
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

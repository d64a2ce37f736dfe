//! Adds the changes of a mix's adapters to the base model's weights, for every format that holds whole weights.
//!
//! Each original weight and its adapters' changes are summed in f32, so that the result is rounded only once.

use candle_core::{D, DType, Device, Tensor};

use crate::{
    adapter::{BaseModule, Scales},
    error::{Error, Result},
    graph::Parameter,
    model::{Model, Weights},
    nn::Delta,
    random::Key,
    report::Reporter,
};

/// The module that the parameter of this `name` belongs to, if an adapter changes it.
pub fn changed_module<'a>(model: &'a Model, scales: &Scales, name: &str) -> Option<&'a BaseModule> {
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

/// Estimates the fraction of the mix that survives rounding the merged weights to `dtype`, or else to their stored
/// dtype. It is ⟨rounded change, exact change⟩ / ‖exact change‖², over the first rows of a sample of modules. Rounding
/// loses a change below half of a weight's ULP, and a short run's changes are often that small.
pub fn retained_fraction(model: &Model, scales: &Scales, dtype: Option<DType>, reporter: &dyn Reporter) -> Result<f64> {
    const SAMPLED_MODULES: usize = 16;
    const SAMPLED_ROWS: usize = 256;
    let weights = model.base.as_ref().map(|base| Weights::open(base, reporter)).transpose()?;
    let mut changed: Vec<_> =
        model.base_modules.all().filter(|module| active_deltas(scales, module).next().is_some()).collect();
    Key::default().draws().shuffle(&mut changed);
    let (mut projection, mut squared_norm) = (0.0, 0.0);
    for module in changed.into_iter().take(SAMPLED_MODULES) {
        let first_rows = |all: Tensor| {
            let rows = all.reshape(((), all.dim(D::Minus1)?))?;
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
pub fn read_original(parameter: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    match weights {
        Some(weights) if !parameter.is_trained() => weights.read(parameter),
        _ => Ok(parameter.values()?.to_device(&Device::Cpu)?),
    }
}

/// The adapters' deltas on a module whose scale is not 0, each with its scale.
fn active_deltas<'a>(scales: &'a Scales, module: &'a BaseModule) -> impl Iterator<Item = (&'a dyn Delta, f32)> {
    let targets =
        scales.registry().targets().iter().enumerate().filter(|(_, target)| target.part.module.id == module.id);
    targets.map(|(index, target)| (&*target.part.delta, scales.scale(index))).filter(|(_, scale)| *scale != 0.0)
}

/// Returns `wanted`, which is the module's weight or its bias, in f32 with the adapters' changes added.
pub fn merge(scales: &Scales, module: &BaseModule, wanted: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    let read_f32 = |parameter| Ok::<_, Error>(read_original(parameter, weights)?.to_dtype(DType::F32)?);
    let weight = read_f32(&module.weight)?;
    let bias = module.bias.as_ref().map(read_f32).transpose()?;
    let wanted_bias = bias.clone().filter(|_| wanted.identity() != module.weight.identity());
    active_deltas(scales, module).try_fold(wanted_bias.clone().unwrap_or(weight.clone()), |sum, (delta, scale)| {
        let change = delta.merged(&weight, bias.as_ref(), scale)?;
        Ok(if wanted_bias.is_some() { change.bias } else { change.weight }
            .map_or(Ok(sum.clone()), |change| sum + change)?)
    })
}

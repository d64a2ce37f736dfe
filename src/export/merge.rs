//! Adds the changes of a mix's adapters to the base model's weights, for every format that holds whole weights.
//!
//! Each original weight and its adapters' changes are summed in f32, so that the result is rounded only once.

use candle_core::{DType, Device, Tensor};

use crate::{
    adapter::{BaseModule, Scales},
    error::Result,
    graph::Parameter,
    model::{Model, Weights},
    nn::Delta,
    report::Reporter,
};

/// An adapter's delta on a module, at a scale other than 0.
struct ActiveDelta<'a> {
    delta: &'a dyn Delta,
    scale: f32,
}

fn active_deltas<'a>(scales: &'a Scales, module: &BaseModule) -> Vec<ActiveDelta<'a>> {
    let mut active = Vec::new();
    for (index, target) in scales.registry().targets().iter().enumerate() {
        if target.part.module.id == module.id && scales.scale(index) != 0.0 {
            active.push(ActiveDelta { delta: &*target.part.delta, scale: scales.scale(index) });
        }
    }
    active
}

/// Whether an adapter changes the module.
pub fn is_changed(scales: &Scales, module: &BaseModule) -> bool {
    !active_deltas(scales, module).is_empty()
}

/// The module that the parameter of this `name` belongs to, if an adapter changes it.
pub fn changed_module<'a>(model: &'a Model, scales: &Scales, name: &str) -> Option<&'a BaseModule> {
    let module = match model.base_modules.find(name) {
        Some(module) => module,
        None => {
            // Most parameters are named after their module's path, with an ending such as `.weight`.
            let (path, _) = name.rsplit_once('.')?;
            model.base_modules.find(path)?
        }
    };
    is_changed(scales, module).then_some(module)
}

/// The output head, if it is tied to the embedding and an adapter changes either. It then needs a weight of its own.
pub fn untied_head<'a>(model: &'a Model, scales: &Scales) -> Option<&'a BaseModule> {
    let head = model.base_modules.head().filter(|head| head.is_tied_head())?;
    let changes_embedding = model.base_modules.embedding().is_some_and(|embedding| is_changed(scales, embedding));
    (is_changed(scales, head) || changes_embedding).then_some(head)
}

/// Opens the checkpoint of the model's base, if it has a base.
pub fn open_weights(model: &Model, reporter: &dyn Reporter) -> Result<Option<Weights>> {
    match &model.base {
        Some(base) => Ok(Some(Weights::open(base, reporter)?)),
        None => Ok(None),
    }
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

/// A parameter's values on the CPU. A base weight is read from its file, because the loaded one may be quantised.
pub fn read_original(parameter: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    match weights {
        Some(weights) if !parameter.is_trained() => weights.read(parameter),
        _ => Ok(parameter.values()?.to_device(&Device::Cpu)?),
    }
}

/// Returns `wanted`, which is the module's weight or its bias, in f32 with the adapters' changes added.
pub fn merge(scales: &Scales, module: &BaseModule, wanted: &Parameter, weights: Option<&Weights>) -> Result<Tensor> {
    let weight = read_original(&module.weight, weights)?.to_dtype(DType::F32)?;
    let bias = match &module.bias {
        Some(bias) => Some(read_original(bias, weights)?.to_dtype(DType::F32)?),
        None => None,
    };

    // A delta's changes may depend on both the weight and the bias, so both have been read for either.
    let wants_bias = bias.is_some() && wanted.identity() != module.weight.identity();
    let mut merged = match &bias {
        Some(bias) if wants_bias => bias.clone(),
        _ => weight.clone(),
    };
    for ActiveDelta { delta, scale } in active_deltas(scales, module) {
        let changes = delta.merged(&weight, bias.as_ref(), scale)?;
        let change = if wants_bias { changes.bias_change } else { changes.weight_change };
        if let Some(change) = change {
            merged = (merged + change)?;
        }
    }
    Ok(merged)
}

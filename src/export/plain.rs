//! A mix as one plain LoRA: Σ sᵢ·Bᵢ·Aᵢ is the scaled Bs side by side, times the As stacked.

use std::{collections::BTreeMap, path::Path};

use candle_core::{DType, Device, Tensor};

use crate::{
    adapter::{
        HostModule, Scales,
        file::{self, PeftConfig},
    },
    error::{Result, bail},
    model::Model,
    text::quote,
};

/// Each module's A and B, in the model's order, with all scale in B.
pub fn pairs(scales: &Scales, dtype: Option<DType>) -> Result<Vec<(&HostModule, [Tensor; 2])>> {
    let registry = scales.registry();
    let mut terms = BTreeMap::<_, (_, Vec<_>, Vec<_>)>::new();
    for (name, span) in registry.adapters() {
        for index in span.clone().filter(|&index| scales.scale(index) != 0.0) {
            let part = &registry.targets()[index].part;
            let Some(factors) = part.delta.factors() else {
                let what = if part.is_bias { "has trained biases" } else { "is no plain LoRA" };
                bail!("{} {what}, so this mix cannot be one: use `--format merged`", quote(name));
            };
            let (_, all_a, all_b) = terms.entry(part.module.id).or_insert((&part.module, Vec::new(), Vec::new()));
            all_a.push(factors.a.values()?.to_device(&Device::Cpu)?);
            let b = (factors.b.values()?.to_device(&Device::Cpu)? * f64::from(scales.scale(index)))?;
            let largest = b.abs()?.max_all()?.to_dtype(dtype.unwrap_or(DType::F32))?.to_dtype(DType::F32)?;
            if !largest.to_scalar::<f32>()?.is_finite() {
                bail!(
                    "at its scale, {} has values too large to store: try a smaller one, or `--dtype f32`",
                    quote(name)
                );
            }
            all_b.push(b);
        }
    }
    if terms.is_empty() {
        bail!("no adapter is above or below 0, so there is no adapter to export");
    }
    terms.into_values().map(|(module, a, b)| Ok((module, [Tensor::cat(&a, 0)?, Tensor::cat(&b, 1)?]))).collect()
}

/// Pads every pair to one rank, with alpha = r, so that servers that ignore rsLoRA and rank patterns get it right.
/// Gives the rank.
pub fn write_peft(model: &Model, pairs: Vec<(&HostModule, [Tensor; 2])>, dtype: DType, folder: &Path) -> Result<usize> {
    let rank = pairs.iter().map(|(_, [a, _])| a.dims()[0]).max().unwrap_or(0);
    let names = model.host.names_for(&pairs.iter().map(|(module, _)| *module).collect::<Vec<_>>());
    let mut tensors = Vec::new();
    for (module, [a, b]) in &pairs {
        let spare = rank - a.dim(0)?;
        tensors.push((PeftConfig::tensor(module, "lora_A.weight"), a.pad_with_zeros(0, 0, spare)?.to_dtype(dtype)?));
        tensors.push((PeftConfig::tensor(module, "lora_B.weight"), b.pad_with_zeros(1, 0, spare)?.to_dtype(dtype)?));
    }
    let config =
        PeftConfig::plain(rank, names, model.host.fan_in_fan_out).for_model(model.name(), model.revision(), None);
    file::save(folder, &config, &tensors).map(|()| rank)
}

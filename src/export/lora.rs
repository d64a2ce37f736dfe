//! Combines a mix of LoRA adapters into one plain LoRA, and writes it in PEFT's layout.
//!
//! The combination is exact: Σ sᵢ·Bᵢ·Aᵢ = [s₁·B₁ … sₙ·Bₙ] · [A₁; …; Aₙ], so the ranks add up.

use std::{collections::BTreeMap, path::Path};

use candle_core::{DType, Device, Tensor};

use crate::{
    adapter::{
        BaseModule, Scales,
        file::{self, PeftConfig},
    },
    error::{Result, bail},
    model::Model,
    text::quote,
};

/// Returns `[A, B]` for each adapted module, in the model's order. A is `[rank, in]` and B is `[out, rank]`, with the
/// scales multiplied into B. Fails if an adapter with a non-zero scale is not a plain LoRA, or if B would overflow
/// `dtype`.
pub fn concatenated_factors(scales: &Scales, dtype: Option<DType>) -> Result<Vec<(&BaseModule, [Tensor; 2])>> {
    let registry = scales.registry();
    let mut by_module = BTreeMap::<_, (_, Vec<_>, Vec<_>)>::new();
    for (name, target_range) in registry.adapters() {
        for index in target_range.clone().filter(|&index| scales.scale(index) != 0.0) {
            let part = &registry.targets()[index].part;
            let Some(factors) = part.delta.factors() else {
                let what = if part.is_bias { "has trained biases" } else { "is no plain LoRA" };
                bail!("{} {what}, so this mix cannot be one: use `--format merged`", quote(name));
            };
            let (_, all_a, all_b) = by_module.entry(part.module.id).or_insert((&part.module, Vec::new(), Vec::new()));
            // The rank is the first index of an A, but for experts the second.
            let a = factors.a.values()?.to_device(&Device::Cpu)?;
            all_a.push(a.reshape((part.module.experts().unwrap_or(1), (), a.dim(1)?))?);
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
    if by_module.is_empty() {
        bail!("no adapter is above or below 0, so there is no adapter to export");
    }
    by_module
        .into_values()
        .map(|(module, a, b)| Ok((module, [Tensor::cat(&a, 1)?.flatten_to(1)?, Tensor::cat(&b, 1)?])))
        .collect()
}

/// Writes the `[A, B]` pairs as a PEFT adapter in `folder`, and returns its rank. All pairs are zero-padded to the
/// largest rank and alpha equals that rank, so servers that ignore rsLoRA and rank patterns still scale it correctly.
pub fn write_peft(model: &Model, pairs: Vec<(&BaseModule, [Tensor; 2])>, dtype: DType, folder: &Path) -> Result<usize> {
    let count = |module: &BaseModule| module.experts().unwrap_or(1);
    let rank = pairs.iter().map(|(module, [a, _])| a.dims()[0] / count(module)).max().unwrap_or(0);
    let modules: Vec<_> = pairs.iter().map(|(module, _)| *module).collect();
    let mut tensors = Vec::new();
    for (module, [a, b]) in &pairs {
        let padding = rank - a.dim(0)? / count(module);
        let a = a.reshape((count(module), (), a.dim(1)?))?.pad_with_zeros(1, 0, padding)?.flatten_to(1)?;
        let padded = [a.to_dtype(dtype)?, b.pad_with_zeros(1, 0, padding * count(module))?.to_dtype(dtype)?];
        tensors.extend(PeftConfig::factor_tensors(module, modules.iter().copied()).into_iter().zip(padded));
    }
    let config = PeftConfig::plain(rank, &model.base_modules, &modules).for_model(model.name(), model.revision(), None);
    file::save(folder, &config, &tensors).map(|()| rank)
}

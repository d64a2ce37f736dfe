//! Combines a mix of LoRA adapters into one plain LoRA, and writes it in PEFT's layout.
//!
//! The combination is exact: Σ sᵢ·Bᵢ·Aᵢ = [s₁·B₁ … sₙ·Bₙ] · [A₁; …; Aₙ], so the ranks add up. A module that
//! has a trained weight or trained tokens is written whole, as one of `modules_to_save`.

use std::{collections::BTreeMap, path::Path};

use candle_core::{DType, Device, Tensor};

use super::merge::merge;
use crate::{
    adapter::{
        BaseModule, Part, Scales,
        file::{self, PeftConfig},
    },
    error::{Result, bail},
    model::{Model, Weights},
    report::Silent,
    text::quote,
};

/// Returns `[A, B]` for each adapted module, in the model's order. A is `[rank, in]` and B is `[out, rank]`, with the
/// scales multiplied into B. Fails if an adapter with a non-zero scale is not a plain LoRA, or if B would overflow
/// `dtype`. The modules in `whole` are left out.
pub fn concatenated_factors<'a>(
    scales: &'a Scales,
    whole: &[&BaseModule],
    dtype: Option<DType>,
) -> Result<Vec<(&'a BaseModule, [Tensor; 2])>> {
    let registry = scales.registry();
    let mut by_module = BTreeMap::<_, (_, Vec<_>, Vec<_>)>::new();
    for (name, target_range) in registry.adapters() {
        for index in target_range.clone().filter(|&index| scales.scale(index) != 0.0) {
            let part = &registry.targets()[index].part;
            if part.module.is_among(whole) {
                continue;
            }
            let Some(factors) = part.delta.factors() else {
                let what = if part.is_bias { "has trained biases" } else { "is not a plain LoRA" };
                bail!("{} {what}, so the mix cannot be exported as a LoRA: use `--format merged`", quote(name));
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
    if by_module.is_empty() && !whole.is_empty() {
        bail!("this mix has no LoRA on a linear layer, which PEFT needs: use `--format merged`");
    }
    if by_module.is_empty() {
        bail!("no adapter is applied with a scale other than 0, so there is no adapter to export");
    }
    by_module
        .into_values()
        .map(|(module, a, b)| Ok((module, [Tensor::cat(&a, 1)?.flatten_to(1)?, Tensor::cat(&b, 1)?])))
        .collect()
}

/// The modules that an adapter changes in a way that only their whole weight can hold.
fn whole_modules(scales: &Scales) -> Vec<&BaseModule> {
    let targets = scales.registry().targets().iter().enumerate().filter(|(index, _)| scales.scale(*index) != 0.0);
    let is_whole = |part: &&Part| {
        part.module.is_embedding
            || part.delta.replacement().is_some()
            || part.module.is_head && part.delta.factors().is_none() && !part.is_bias
    };
    let modules = targets.map(|(_, target)| &target.part).filter(is_whole).map(|part| (part.module.id, &part.module));
    BTreeMap::from_iter(modules).into_values().collect()
}

/// Writes the mix as a PEFT adapter in `folder`, and returns its rank. All `[A, B]` pairs are zero-padded to the
/// largest rank and alpha equals that rank, so servers that ignore rsLoRA and rank patterns still scale it correctly.
pub fn write_peft(model: &Model, scales: &Scales, dtype: DType, folder: &Path) -> Result<usize> {
    let whole = whole_modules(scales);
    let pairs = concatenated_factors(scales, &whole, Some(dtype))?;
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
    let mut config =
        PeftConfig::plain(rank, &model.base_modules, &modules).for_model(model.name(), model.revision(), None);
    let weights =
        model.base.as_ref().filter(|_| !whole.is_empty()).map(|base| Weights::open(base, &Silent)).transpose()?;
    for module in whole {
        let bias = module.bias.as_ref().map(|bias| (PeftConfig::bias_tensor(module, false), bias));
        for (name, parameter) in [(module.saved_weight_name(), &module.weight)].into_iter().chain(bias) {
            tensors.push((name, merge(scales, module, parameter, weights.as_ref())?.to_dtype(dtype)?));
        }
        config.modules_to_save.push(module.path.to_string());
    }
    model.tokenizer.write_if_changed(folder)?;
    file::save(folder, &config, &tensors).map(|()| rank)
}

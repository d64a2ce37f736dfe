//! Combines a mix of LoRA adapters into one plain LoRA, and writes it in PEFT's layout.
//!
//! The combination is exact: Σ sᵢ·Bᵢ·Aᵢ = [s₁·B₁ … sₙ·Bₙ] · [A₁; …; Aₙ], so the ranks add up. A module that
//! has a trained weight or trained tokens is written whole, as one of `modules_to_save`.

use std::{collections::BTreeMap, path::Path};

use candle_core::{DType, Device, Tensor};

use super::merge::{merge, open_weights};
use crate::{
    adapter::{
        BaseModule, FactorNames, Part, Scales,
        file::{self, PeftConfig},
    },
    error::{Result, bail},
    model::Model,
    report::Silent,
    text::quote,
};

/// A plain LoRA on one module, on the CPU, with its scale multiplied into B.
pub struct ModuleFactors<'a> {
    pub module: &'a BaseModule,
    /// `[rank, in]`, or for experts `[experts · rank, in]`.
    pub a: Tensor,
    /// `[out, rank]`, or for experts `[out, rank · experts]`.
    pub b: Tensor,
}

impl<'a> ModuleFactors<'a> {
    /// The factors of a `part` of the named `adapter`. Fails if it is not a plain LoRA, or if B would overflow `dtype`.
    fn of(adapter: &str, part: &'a Part, scale: f32, dtype: DType) -> Result<Self> {
        let Some(factors) = part.delta.factors() else {
            let what = if part.is_bias { "has trained biases" } else { "is not a plain LoRA" };
            bail!("{} {what}, so the mix cannot be exported as a LoRA: use `--format merged`", quote(adapter));
        };
        let a = factors.a.values()?.to_device(&Device::Cpu)?;
        let unscaled_b = factors.b.values()?.to_device(&Device::Cpu)?;
        let b = (unscaled_b * f64::from(scale))?;

        let largest = b.abs()?.max_all()?;
        let largest_as_stored: f32 = largest.to_dtype(dtype)?.to_dtype(DType::F32)?.to_scalar()?;
        if !largest_as_stored.is_finite() {
            bail!(
                "at its scale, {} has values too large to store: try a smaller one, or `--dtype f32`",
                quote(adapter)
            );
        }
        Ok(Self { module: &part.module, a, b })
    }

    /// The sum of several LoRAs on one module.
    fn concatenate(terms: &[Self]) -> Result<Self> {
        let mut all_a = Vec::new();
        let mut all_b = Vec::new();
        for term in terms {
            all_a.push(term.a_by_expert()?);
            all_b.push(&term.b);
        }

        // Both are joined along the rank. A is joined within each expert, and then gets its two dimensions back.
        let a = Tensor::cat(&all_a, 1)?.flatten_to(1)?;
        let b = Tensor::cat(&all_b, 1)?;
        Ok(Self { module: terms[0].module, a, b })
    }

    /// The number of experts, which is 1 for a linear layer.
    fn experts(&self) -> usize {
        self.module.experts().unwrap_or(1)
    }

    fn rank(&self) -> usize {
        self.a.dims()[0] / self.experts()
    }

    /// A as `[experts, rank, in]`.
    fn a_by_expert(&self) -> Result<Tensor> {
        Ok(self.a.reshape((self.experts(), (), self.a.dim(1)?))?)
    }

    /// The same LoRA, padded with zeros to a larger `rank`.
    fn padded_to(&self, rank: usize) -> Result<Self> {
        let padding = rank - self.rank();
        let a = self.a_by_expert()?.pad_with_zeros(1, 0, padding)?.flatten_to(1)?;
        // B's columns are ordered by rank and then by expert, so the new ranks of all the experts come last.
        let b = self.b.pad_with_zeros(1, 0, padding * self.experts())?;
        Ok(Self { module: self.module, a, b })
    }
}

/// The mix's factors for each adapted module, in the model's order. Fails if an adapter with a non-zero scale is not a
/// plain LoRA, or if B would overflow `dtype`. The modules in `whole` are left out.
pub fn concatenated_factors<'a>(
    scales: &'a Scales,
    whole: &[&BaseModule],
    dtype: DType,
) -> Result<Vec<ModuleFactors<'a>>> {
    let registry = scales.registry();
    let mut by_module: BTreeMap<usize, Vec<ModuleFactors>> = BTreeMap::new();
    for (adapter, target_range) in registry.adapters() {
        for index in target_range.clone() {
            let part = &registry.targets()[index].part;
            let scale = scales.scale(index);
            if scale == 0.0 || part.module.is_among(whole) {
                continue;
            }
            let factors = ModuleFactors::of(adapter, part, scale, dtype)?;
            by_module.entry(part.module.id).or_default().push(factors);
        }
    }

    if by_module.is_empty() && !whole.is_empty() {
        bail!("this mix has no LoRA on a linear layer, which PEFT needs: use `--format merged`");
    }
    if by_module.is_empty() {
        bail!("no adapter is applied with a scale other than 0, so there is no adapter to export");
    }
    by_module.into_values().map(|terms| ModuleFactors::concatenate(&terms)).collect()
}

/// Whether a part changes its module in a way that only the module's whole weight can hold.
fn needs_whole_weight(part: &Part) -> bool {
    let replaces_weight = part.delta.replacement().is_some();
    if part.module.is_embedding || replaces_weight {
        return true;
    }
    let changes_head_weight = part.module.is_head && !part.is_bias;
    changes_head_weight && part.delta.factors().is_none()
}

/// The modules that must be written whole, in the model's order.
fn whole_modules(scales: &Scales) -> Vec<&BaseModule> {
    let mut by_id = BTreeMap::new();
    for (index, target) in scales.registry().targets().iter().enumerate() {
        let part = &target.part;
        if scales.scale(index) != 0.0 && needs_whole_weight(part) {
            by_id.insert(part.module.id, &part.module);
        }
    }
    by_id.into_values().collect()
}

/// The name of the first adapter for which [`write_peft`] would fail, because no LoRA can hold one of its changes.
pub fn first_without_lora_form(scales: &Scales) -> Option<String> {
    let whole = whole_modules(scales);
    let registry = scales.registry();
    for (adapter, target_range) in registry.adapters() {
        for index in target_range.clone() {
            let part = &registry.targets()[index].part;
            if scales.scale(index) != 0.0 && !part.module.is_among(&whole) && part.delta.factors().is_none() {
                return Some(adapter.to_string());
            }
        }
    }
    None
}

/// The merged weights and biases of the `whole` modules, by their names in PEFT's file.
fn whole_tensors(model: &Model, scales: &Scales, whole: &[&BaseModule], dtype: DType) -> Result<Vec<(String, Tensor)>> {
    if whole.is_empty() {
        return Ok(Vec::new());
    }

    let weights = open_weights(model, &Silent)?;
    let mut tensors = Vec::new();
    for module in whole {
        let weight = merge(scales, module, &module.weight, weights.as_ref())?.to_dtype(dtype)?;
        tensors.push((module.saved_weight_name(), weight));
        if let Some(bias) = &module.bias {
            let bias = merge(scales, module, bias, weights.as_ref())?.to_dtype(dtype)?;
            tensors.push((PeftConfig::bias_tensor(module), bias));
        }
    }
    Ok(tensors)
}

/// What has been written as a PEFT adapter.
pub struct PeftContents {
    pub rank: usize,
    /// The modules that have a LoRA.
    pub targets: Vec<BaseModule>,
    pub has_whole_modules: bool,
}

/// Writes the mix as a PEFT adapter in `folder`. All factors are zero-padded to the largest rank and alpha equals that
/// rank, so servers that ignore rsLoRA and rank patterns still scale it correctly.
pub fn write_peft(model: &Model, scales: &Scales, dtype: DType, folder: &Path) -> Result<PeftContents> {
    let whole = whole_modules(scales);
    let all_factors = concatenated_factors(scales, &whole, dtype)?;
    let rank = all_factors.iter().map(ModuleFactors::rank).max().unwrap_or(0);
    let targets: Vec<_> = all_factors.iter().map(|factors| factors.module).collect();

    let mut tensors = Vec::new();
    for factors in &all_factors {
        let padded = factors.padded_to(rank)?;
        let FactorNames { a_name, b_name } = PeftConfig::factor_tensors(factors.module, targets.iter().copied());
        tensors.push((a_name, padded.a.to_dtype(dtype)?));
        tensors.push((b_name, padded.b.to_dtype(dtype)?));
    }
    tensors.extend(whole_tensors(model, scales, &whole, dtype)?);

    let plain = PeftConfig::plain(rank, &model.base_modules, &targets);
    let dropout = None;
    let mut config = plain.for_model(model.name(), model.revision(), dropout);
    for module in &whole {
        config.modules_to_save.push(module.path.to_string());
    }

    model.tokenizer.write_if_changed(folder)?;
    file::save(folder, &config, &tensors)?;
    Ok(PeftContents { rank, targets: targets.into_iter().cloned().collect(), has_whole_modules: !whole.is_empty() })
}

//! Measures how much each target of an adapter changes its base weight, as the ratio of Frobenius norms ‖ΔW‖/‖W‖ with
//! the sliders at 1. The Targets view shows these.

use std::collections::HashMap;

use candle_core::{DType, Tensor};

use crate::{
    adapter::{BaseModule, Part, squared_product},
    error::Result,
    infer::AdaptedModel,
    ops::{Compute, to_host},
};

/// The norms that have been computed so far.
#[derive(Default)]
pub struct DeltaNormCache {
    /// ‖W‖² by module id.
    base_squares: HashMap<usize, f32>,
    /// ‖ΔW‖/‖W‖ of each target, by the adapter's path.
    by_adapter: HashMap<String, Vec<f32>>,
}

impl DeltaNormCache {
    /// Discards the norms of the adapter at `path`, whose weights have changed.
    pub fn invalidate(&mut self, path: &str) {
        self.by_adapter.remove(path);
    }

    /// Each adapter's name with the relative norms of its targets. `check_cancelled` is called before each target.
    pub fn of_mix(
        &mut self,
        adapted: &AdaptedModel,
        check_cancelled: impl Fn() -> Result<()>,
    ) -> Result<Vec<(String, Vec<f32>)>> {
        let mut all = Vec::new();
        for (name, entry) in &adapted.mix.adapters {
            if !self.by_adapter.contains_key(&entry.path) {
                let parts = adapted.adapter(name).into_iter().flat_map(|adapter| &adapter.parts);
                let mut norms = Vec::new();
                for part in parts {
                    check_cancelled()?;
                    norms.push(self.relative_norm(part, adapted.model.compute()?)?);
                }
                self.by_adapter.insert(entry.path.clone(), norms);
            }
            all.push((name.clone(), self.by_adapter[&entry.path].clone()));
        }
        Ok(all)
    }

    /// ‖ΔW‖/‖W‖ of one target, or 0 if that is not finite.
    fn relative_norm(&mut self, part: &Part, compute: &Compute) -> Result<f32> {
        let change = match part.delta.factors() {
            Some(factors) => {
                let experts = part.module.experts().unwrap_or(1);
                Some(squared_product(factors, experts, compute)? * part.own_scale().powi(2))
            }
            None => part.delta.squared_change(&part.module.weight, part.own_scale(), compute)?,
        };
        let ratio = match change {
            Some(change) => change / self.base_square(&part.module, compute)?,
            None => ratio_by_merging(part, compute)?,
        };
        let norm = ratio.sqrt();
        Ok(if norm.is_finite() { norm } else { 0.0 })
    }

    /// ‖W‖², for which the backend reads the weight as it is stored.
    fn base_square(&mut self, module: &BaseModule, compute: &Compute) -> Result<f32> {
        if let Some(known) = self.base_squares.get(&module.id) {
            return Ok(*known);
        }
        let of_rows = compute.backend.squared_row_norms(&module.weight.matrix()?)?;
        let square = to_host(&compute.backend.sum(&of_rows)?)?[0];
        self.base_squares.insert(module.id, square);
        Ok(square)
    }
}

/// ‖ΔW‖²/‖W‖², or that of the bias, for the kinds of adapter that can give their change only as a whole tensor.
fn ratio_by_merging(part: &Part, compute: &Compute) -> Result<f32> {
    let square = |x: &Tensor| -> Result<f32> { Ok(to_host(&compute.backend.sum_of_squares(x)?)?[0]) };
    let bias = match &part.module.bias {
        Some(bias) => Some(bias.values()?.to_dtype(DType::F32)?),
        None => None,
    };
    // A trained bias takes only its device from the weight.
    let base = match &bias {
        Some(bias) if part.is_bias => bias.clone(),
        _ => part.module.weight.matrix()?.to_dtype(DType::F32)?,
    };
    let merged = part.delta.merged(&base, bias.as_ref(), part.own_scale())?;
    if let Some(change) = merged.weight {
        return Ok(square(&change)? / square(&base)?);
    }
    match merged.bias.zip(bias) {
        Some((change, bias)) => Ok(square(&change)? / square(&bias)?),
        None => Ok(0.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{case, experiment};

    fn adapted(adapter: &str, sets: &[&str]) -> AdaptedModel {
        let plan = crate::testing::plan(&experiment("llama", sets));
        plan.bind(&crate::report::Silent).unwrap();
        let mut adapted = AdaptedModel::new(plan.model);
        adapted.load("a", case(&format!("adapters/{adapter}")), &crate::report::Silent).unwrap();
        adapted
    }

    fn norms(adapted: &AdaptedModel) -> Vec<f32> {
        DeltaNormCache::default().of_mix(adapted, || Ok(())).unwrap().remove(0).1
    }

    #[test]
    fn norms_that_need_no_merging_are_those_of_the_merged_changes() {
        let of_embeddings = ["../../objectives/adapters/llama-embedding", "../../objectives/adapters/llama-tokens"];
        for adapter in [&["llama-lora", "llama-dora", "llama-ia3"][..], &of_embeddings].concat() {
            let adapted = adapted(adapter, &["device=cpu"]);
            let norms = norms(&adapted);
            assert!(!norms.is_empty());
            for (part, norm) in adapted.adapter("a").unwrap().parts.iter().zip(norms) {
                let merged = ratio_by_merging(part, &Compute::cpu()).unwrap().sqrt();
                assert!((norm / merged - 1.0).abs() < 1e-4, "{adapter}: {norm} is not {merged}");
            }
        }
    }

    #[cfg(feature = "cuda")]
    mod gpu {
        use super::*;
        use crate::testing::largest_on_the_stand_in;

        #[test]
        fn the_norms_need_no_copy_of_a_weight() {
            for quantize in ["quantize=none", "quantize=q4"] {
                let on_card = adapted("llama-lora", &["device=cuda", quantize]);
                largest_on_the_stand_in("allocation");
                let found = norms(&on_card);
                let parts = &on_card.adapter("a").unwrap().parts;
                let largest_weight = parts.iter().map(|part| part.module.weight.count()).max().unwrap();
                assert!(largest_on_the_stand_in("allocation") < 2 * largest_weight);
                for (found, expected) in found.iter().zip(norms(&adapted("llama-lora", &["device=cpu", quantize]))) {
                    assert!((found / expected - 1.0).abs() < 1e-2, "{found} is not {expected}");
                }
            }
        }
    }
}

//! The Targets view's norms: how much each target of an adapter changes its base weight, as the ratio of Frobenius norms
//! ‖ΔW‖/‖W‖ with the sliders at 1.

use candle_core::{DType, Tensor};
use tracing::error;

use super::{Jobs, Slot, Workspace};
use crate::{
    adapter::{BaseModule, Part, squared_product},
    cache::Cache,
    engine::{
        protocol::Event,
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, Result},
    graph::Pause,
    infer::AdaptedModel,
    ops::{Compute, to_host},
};

/// The norms that have been computed.
#[derive(Default)]
pub struct Memory {
    /// ‖W‖², by the version of the base model and the module.
    base_squares: Cache<f32, 4096>,
    /// ‖ΔW‖/‖W‖ of an adapter's first targets, by the adapter's version.
    by_adapter: Cache<Vec<f32>>,
}

struct DeltaNormsJob {
    adapted: AdaptedModel,
}

pub fn follow(jobs: &mut Jobs, adapted: &AdaptedModel) {
    jobs.start(Slot::DeltaNorms, DeltaNormsJob { adapted: adapted.clone() });
}

impl Job<Workspace> for DeltaNormsJob {
    fn priority(&self) -> Priority {
        Priority::Urgent
    }

    /// Computes the first norm that is missing, or publishes them all if none is.
    fn step(&mut self, workspace: &mut Workspace, _: Pause) -> Result<JobStatus> {
        let memory = &mut workspace.delta_norms;
        let mut complete = Vec::new();
        for (name, entry) in &self.adapted.mix.adapters {
            let Some(adapter) = self.adapted.adapter(name) else { continue };
            let version = self.adapted.adapter_version(&entry.path);
            let mut norms = memory.by_adapter.get(version).cloned().unwrap_or_default();

            // The norms are computed in the order of the parts, so this is the first part without one.
            if let Some(part) = adapter.parts.get(norms.len()) {
                norms.push(memory.relative_norm(part, &self.adapted)?);
                memory.by_adapter.insert(version, norms);
                return Ok(JobStatus::Unfinished);
            }
            complete.push((name.clone(), norms));
        }

        workspace.shared.publish(Event::DeltaNorms(complete));
        Ok(JobStatus::Finished)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        error!("the norms failed: {error}");
        workspace.shared.alert(format_args!("the sizes of the changes cannot be computed: {}", error.headline()));
    }
}

impl Memory {
    /// ‖ΔW‖/‖W‖ of one target, or 0 if that is not finite.
    fn relative_norm(&mut self, part: &Part, adapted: &AdaptedModel) -> Result<f32> {
        let compute = adapted.model.compute()?;
        let squared_change = match part.delta.factors() {
            Some(factors) => {
                let experts = part.module.experts().unwrap_or(1);
                Some(squared_product(factors, experts, compute)? * part.own_scale().powi(2))
            }
            None => part.delta.squared_change(&part.module.weight, part.own_scale(), compute)?,
        };

        let squared_ratio = match squared_change {
            Some(change) => change / self.base_square(&part.module, adapted)?,
            None => squared_ratio_by_merging(part, compute)?,
        };
        let norm = squared_ratio.sqrt();
        Ok(if norm.is_finite() { norm } else { 0.0 })
    }

    /// ‖W‖², for which the backend reads the weight as it is stored.
    fn base_square(&mut self, module: &BaseModule, adapted: &AdaptedModel) -> Result<f32> {
        let key = adapted.base_version().with(module.id as u64);
        if let Some(known) = self.base_squares.get(key) {
            return Ok(*known);
        }

        let backend = &adapted.model.compute()?.backend;
        let row_squares = backend.squared_row_norms(&module.weight.matrix()?)?;
        let square = to_host(&backend.sum(&row_squares)?)?[0];
        self.base_squares.insert(key, square);
        Ok(square)
    }
}

/// ‖ΔW‖²/‖W‖², or that of the bias, for the kinds of adapter that can give their change only as a whole tensor.
fn squared_ratio_by_merging(part: &Part, compute: &Compute) -> Result<f32> {
    let bias = match &part.module.bias {
        Some(bias) => Some(bias.values()?.to_dtype(DType::F32)?),
        None => None,
    };
    // A change of the bias alone needs no values of the weight, so the bias stands in for it and no matrix is copied.
    let base = match &bias {
        Some(bias) if part.is_bias => bias.clone(),
        _ => part.module.weight.matrix()?.to_dtype(DType::F32)?,
    };

    let merged = part.delta.merged(&base, bias.as_ref(), part.own_scale())?;
    if let Some(change) = merged.weight_change {
        return Ok(sum_of_squares(&change, compute)? / sum_of_squares(&base, compute)?);
    }
    if let Some(change) = merged.bias_change
        && let Some(bias) = bias
    {
        return Ok(sum_of_squares(&change, compute)? / sum_of_squares(&bias, compute)?);
    }
    Ok(0.0)
}

fn sum_of_squares(x: &Tensor, compute: &Compute) -> Result<f32> {
    Ok(to_host(&compute.backend.sum_of_squares(x)?)?[0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        report::Silent,
        testing::{case, experiment},
    };

    fn adapted(adapter: &str, sets: &[&str]) -> AdaptedModel {
        let plan = crate::testing::plan(&experiment("llama", sets));
        plan.bind(&Silent).unwrap();

        let mut adapted = AdaptedModel::new(plan.model);
        adapted.load("a", case(&format!("adapters/{adapter}")), &Silent).unwrap();
        adapted
    }

    fn norms(adapted: &AdaptedModel) -> Vec<f32> {
        let mut memory = Memory::default();
        let parts = &adapted.adapter("a").unwrap().parts;
        parts.iter().map(|part| memory.relative_norm(part, adapted).unwrap()).collect()
    }

    #[test]
    fn norms_that_need_no_merging_are_those_of_the_merged_changes() {
        for adapter in [
            "llama-lora",
            "llama-dora",
            "llama-ia3",
            "../../objectives/adapters/llama-embedding",
            "../../objectives/adapters/llama-tokens",
        ] {
            let adapted = adapted(adapter, &["device=cpu"]);
            let norms = norms(&adapted);
            assert!(!norms.is_empty());

            let parts = &adapted.adapter("a").unwrap().parts;
            for (part, norm) in parts.iter().zip(norms) {
                let merged = squared_ratio_by_merging(part, &Compute::cpu()).unwrap().sqrt();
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

                let on_cpu = adapted("llama-lora", &["device=cpu", quantize]);
                for (found, expected) in found.iter().zip(norms(&on_cpu)) {
                    assert!((found / expected - 1.0).abs() < 1e-2, "{found} is not {expected}");
                }
            }
        }
    }
}

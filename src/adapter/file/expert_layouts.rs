//! Converts a LoRA that has tensors for each expert, as those made with transformers 4 have, to PEFT's present layout.
//!
//! The gate and up projections are one weight now. Their As are stacked and their Bs laid along a diagonal, which gives
//! the same change at twice the rank.

use candle_core::Tensor;
use serde_json::{Value, json};

use super::pending::PendingTensors;
use crate::{
    adapter::{BaseModule, BaseModules, peft_config::PeftConfig},
    error::{Result, bail},
};

/// The factors of one layer of experts.
struct Joined<'a> {
    module: &'a BaseModule,
    factors: [Tensor; 2],
    /// How many projections it was joined from, and the rank of each.
    parts: usize,
    rank: usize,
}

/// Rewrites such tensors in `file`, and the config's `settings` to match.
pub fn standardize(settings: &mut Value, base_modules: &BaseModules, file: &mut PendingTensors) -> Result<()> {
    if [&*settings, &settings["unsloth_fused_expert_lora"]]
        .iter()
        .any(|keys| keys["lora_B_layout"] == "grouped_by_expert")
    {
        bail!(
            "its `lora_B_layout` is `grouped_by_expert`, which is not implemented; merge it into its model with Unsloth"
        );
    }
    let joined = base_modules.experts().map(|module| join(module, file)).filter_map(Result::transpose);
    let joined = joined.collect::<Result<Vec<_>>>()?;
    let Some(settings) = settings.as_object_mut().filter(|_| !joined.is_empty()) else { return Ok(()) };
    if ["rank_pattern", "alpha_pattern"]
        .iter()
        .any(|key| settings.get(*key).and_then(Value::as_object).is_some_and(|set| !set.is_empty()))
    {
        bail!(
            "it has tensors for each expert and a `rank_pattern` or `alpha_pattern`; load it in PEFT and save it again"
        );
    }
    let alpha = settings.get("lora_alpha").and_then(Value::as_f64).unwrap_or(8.0);
    let exponent = if settings.get("use_rslora") == Some(&json!(true)) { 0.5 } else { 1.0 };
    let by_path =
        |value: &dyn Fn(&Joined) -> Value| joined.iter().map(|one| (one.module.path.to_string(), value(one))).collect();
    settings.insert("rank_pattern".into(), by_path(&|one| json!(one.parts * one.rank)));
    settings.insert("alpha_pattern".into(), by_path(&|one| json!(alpha * (one.parts as f64).powf(exponent))));
    settings.insert("target_parameters".into(), joined.iter().map(|one| &*one.module.path).collect());
    settings.insert("lora_dropout".into(), 0.into());
    for Joined { module, factors, .. } in &joined {
        let names = PeftConfig::factor_tensors(module, joined.iter().map(|one| one.module));
        file.tensors.extend(names.into_iter().zip(factors.clone()));
    }
    Ok(())
}

/// Takes one layer's factors out of the file, if it has them for each expert.
fn join<'a>(module: &'a BaseModule, file: &mut PendingTensors) -> Result<Option<Joined<'a>>> {
    let ((parent, leaf), (input, output)) = (module.path.rsplit_once('.').unwrap_or_default(), module.widths());
    // `#` stands for the expert. Unsloth's gpt-oss has a list for each projection.
    let mut stems = vec![(format!("{leaf}s.#"), 0..output), (format!("#.{leaf}"), 0..output)];
    if leaf == "gate_up_proj" {
        stems.extend([("#.gate_proj".into(), 0..output / 2), ("#.up_proj".into(), output / 2..output)]);
    }
    let name = |stem: &str, expert: usize, factor: &str| {
        format!("base_model.model.{parent}.{}.lora_{factor}.weight", stem.replace('#', &expert.to_string()))
    };
    stems.retain(|(stem, _)| file.shape(&name(stem, 0, "A")).is_some());
    let Some(&rank) = stems.first().and_then(|(stem, _)| file.shape(&name(stem, 0, "A"))?.first()) else {
        return Ok(None);
    };
    let (mut all_a, mut all_b) = (Vec::new(), Vec::new());
    for expert in 0..module.experts().unwrap_or(0) {
        let mut columns = Vec::new();
        for (stem, rows) in &stems {
            all_a.push(file.take(&name(stem, expert, "A"), &[rank, input])?);
            columns.push(file.take(&name(stem, expert, "B"), &[rows.len(), rank])?.pad_with_zeros(
                0,
                rows.start,
                output - rows.end,
            )?);
        }
        all_b.push(Tensor::cat(&columns, 1)?);
    }
    let factors = [Tensor::cat(&all_a, 0)?, Tensor::stack(&all_b, 2)?.contiguous()?.reshape((output, ()))?];
    Ok(Some(Joined { module, factors, parts: stems.len(), rank }))
}

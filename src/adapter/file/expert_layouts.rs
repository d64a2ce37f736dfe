//! Converts a LoRA that has tensors for each expert, as those made with transformers 4 have, to PEFT's present layout.
//!
//! The gate and up projections are one weight now. Their As are stacked and their Bs laid along a diagonal, which gives
//! the same change at twice the rank.

use std::ops::Range;

use candle_core::Tensor;
use serde_json::{Map, Value, json};

use super::pending::PendingTensors;
use crate::{
    adapter::{BaseModule, BaseModules, FactorNames, peft_config::PeftConfig},
    error::{Result, bail},
    nn::Widths,
};

/// The factors of one layer of experts.
struct Joined<'a> {
    module: &'a BaseModule,
    /// `[experts · projections · rank, in]`.
    a: Tensor,
    /// `[out, projections · rank · experts]`.
    b: Tensor,
    /// How many projections it was joined from.
    projection_count: usize,
    /// The rank of each of those.
    rank: usize,
}

/// A projection for which a file may have factors for each expert.
struct Projection {
    /// The path of the module that holds the experts.
    parent: String,
    /// The rest of its path, in which `#` stands for the expert.
    stem: String,
    /// Its rows in the joined weight.
    rows: Range<usize>,
}

impl Projection {
    /// The name of an expert's `factor`, which is `A` or `B`.
    fn tensor_name(&self, expert: usize, factor: &str) -> String {
        let stem = self.stem.replace('#', &expert.to_string());
        format!("base_model.model.{}.{stem}.lora_{factor}.weight", self.parent)
    }
}

/// Replaces the tensors that `file` has for each expert by one A and one B for each layer of experts, and makes those
/// layers targets in the config's `settings`. A file with no such tensors is left as it is.
pub fn join_expert_factors(settings: &mut Value, base_modules: &BaseModules, file: &mut PendingTensors) -> Result<()> {
    if is_grouped_by_expert(settings) || is_grouped_by_expert(&settings["unsloth_fused_expert_lora"]) {
        bail!(
            "its `lora_B_layout` is `grouped_by_expert`, which is not implemented; merge it into its model with Unsloth"
        );
    }

    let mut layers = Vec::new();
    for module in base_modules.experts() {
        if let Some(layer) = join(module, file)? {
            layers.push(layer);
        }
    }
    if layers.is_empty() {
        return Ok(());
    }

    // A config that is no object is refused when it is parsed.
    let Some(settings) = settings.as_object_mut() else { return Ok(()) };
    add_to_config(settings, &layers)?;

    for layer in &layers {
        let FactorNames { a_name, b_name } =
            PeftConfig::factor_tensors(layer.module, layers.iter().map(|other| other.module));
        file.tensors.insert(a_name, layer.a.clone());
        file.tensors.insert(b_name, layer.b.clone());
    }
    Ok(())
}

fn is_grouped_by_expert(settings: &Value) -> bool {
    settings["lora_B_layout"] == "grouped_by_expert"
}

/// Makes the joined layers targets in the config, each with its joined rank and an alpha that keeps its scale.
fn add_to_config(settings: &mut Map<String, Value>, layers: &[Joined]) -> Result<()> {
    for key in ["rank_pattern", "alpha_pattern"] {
        if let Some(Value::Object(patterns)) = settings.get(key)
            && !patterns.is_empty()
        {
            bail!(
                "it has tensors for each expert and a `rank_pattern` or `alpha_pattern`; load it in PEFT and save it again"
            );
        }
    }

    const PEFT_DEFAULT_ALPHA: f64 = 8.0;
    let alpha = settings.get("lora_alpha").and_then(Value::as_f64).unwrap_or(PEFT_DEFAULT_ALPHA);
    let is_rslora = settings.get("use_rslora") == Some(&Value::Bool(true));
    // The scale is α/r, or α/√r for rsLoRA, so α must grow as that divisor does.
    let exponent = if is_rslora { 0.5 } else { 1.0 };

    let mut ranks = Map::new();
    let mut alphas = Map::new();
    let mut paths = Vec::new();
    for layer in layers {
        let path = layer.module.path.to_string();
        ranks.insert(path.clone(), json!(layer.projection_count * layer.rank));
        alphas.insert(path.clone(), json!(alpha * (layer.projection_count as f64).powf(exponent)));
        paths.push(path);
    }

    settings.insert("rank_pattern".into(), ranks.into());
    settings.insert("alpha_pattern".into(), alphas.into());
    settings.insert("target_parameters".into(), paths.into());
    // PEFT refuses dropout beside `target_parameters`.
    settings.insert("lora_dropout".into(), 0.into());
    Ok(())
}

/// The projections of a layer of experts for which the file has factors.
fn stored_projections(module: &BaseModule, file: &PendingTensors) -> Vec<Projection> {
    let (parent, leaf) = module.path.rsplit_once('.').unwrap_or_default();
    let output = module.widths().output;
    let projection = |stem: String, rows| Projection { parent: parent.into(), stem, rows };

    // Unsloth's gpt-oss has a list for each projection, as in `down_projs.3`. Others have one of experts, as in
    // `3.down_proj`.
    let mut projections = vec![projection(format!("{leaf}s.#"), 0..output), projection(format!("#.{leaf}"), 0..output)];
    if leaf == "gate_up_proj" {
        projections.push(projection("#.gate_proj".into(), 0..output / 2));
        projections.push(projection("#.up_proj".into(), output / 2..output));
    }

    projections.retain(|projection| file.has(&projection.tensor_name(0, "A")));
    projections
}

/// Takes one layer's factors out of the file, if it has them for each expert.
fn join<'a>(module: &'a BaseModule, file: &mut PendingTensors) -> Result<Option<Joined<'a>>> {
    let projections = stored_projections(module, file);
    let Some(first) = projections.first() else { return Ok(None) };
    let Some(&[rank, ..]) = file.shape(&first.tensor_name(0, "A")) else { return Ok(None) };

    let Widths { input, output } = module.widths();
    let mut all_a = Vec::new();
    let mut all_b = Vec::new();
    for expert in 0..module.experts().unwrap_or(0) {
        let mut columns = Vec::new();
        for projection in &projections {
            let rows = &projection.rows;
            let a = file.take(&projection.tensor_name(expert, "A"), &[rank, input])?;
            let b = file.take(&projection.tensor_name(expert, "B"), &[rows.len(), rank])?;
            all_a.push(a);
            // B is zero outside this projection's own rows.
            columns.push(b.pad_with_zeros(0, rows.start, output - rows.end)?);
        }
        all_b.push(Tensor::cat(&columns, 1)?);
    }

    let a = Tensor::cat(&all_a, 0)?;
    // In B, the expert is the index that changes fastest along a row.
    let b = Tensor::stack(&all_b, 2)?.contiguous()?.reshape((output, ()))?;
    Ok(Some(Joined { module, a, b, projection_count: projections.len(), rank }))
}

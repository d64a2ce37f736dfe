//! Handles the copies of the embedding and the head that PEFT saves besides `modules_to_save`.
//!
//! It saves them when one has a LoRA or the vocabulary has been resized, and loads them over the base's. So a copy that
//! differs from the base's weight becomes a part that is not trained, and any other is ignored.

use candle_core::{DType, Device, Tensor};

use super::pending::PendingTensors;
use crate::{
    adapter::{
        BaseModule, BaseModules, Part,
        delta::{TokenRows, WholeWeight},
        peft_config::{MERGE_ADVICE, PeftConfig},
        saved_modules::check_ids,
        tensor_names::TOKEN_ROWS,
    },
    error::{Result, bail},
    graph::Parameter,
    text::quote,
};

/// Takes the copies out of the file, and gives the parts for those that differ.
pub(super) fn take(config: &PeftConfig, base_modules: &BaseModules, file: &mut PendingTensors) -> Result<Vec<Part>> {
    let shared_head = config.head_sharing_saved_embedding(base_modules);
    let mut parts = Vec::new();
    let mut embedding_copy: Option<Parameter> = None;

    // The embedding comes before the head, which takes the embedding's copy if it is tied and has none.
    for module in base_modules.tables() {
        remove_wrapper_repeats(module, file);
        // The file repeats the saved embedding for a head that shares it.
        if shared_head.is_some_and(|head| head.id == module.id) {
            file.tensors.swap_remove(&PeftConfig::tensor(module, "weight"));
            continue;
        }
        if config.saves(module) {
            continue;
        }

        let shared_ids = config.shared_tokens(module, base_modules);
        // The file repeats the embedding's trained rows for a tied head.
        if shared_ids.is_some() {
            file.tensors.swap_remove(&PeftConfig::tensor(module, TOKEN_ROWS));
        }
        let trained_ids = shared_ids.or(config.trained_tokens(module, base_modules)).unwrap_or_default();

        let copy = match name_of_copy(module, file) {
            Some(name) => take_if_different(name, module, trained_ids, file)?,
            None if module.is_tied_head() => embedding_copy.clone(),
            None => None,
        };
        let Some(copy) = copy else { continue };

        if config.use_dora && file.has(&PeftConfig::tensor(module, "lora_magnitude_vector")) {
            bail!(
                "it both replaces {} and has a DoRA on it, which is not implemented; {MERGE_ADVICE}",
                quote(&module.path)
            );
        }
        if base_modules.is_token_embedding(module) {
            embedding_copy = Some(copy.clone());
        }
        parts.push(Part::unscaled(module, WholeWeight(copy)));
    }
    Ok(parts)
}

/// PEFT's wrapper of a saved module repeats the base's weight and the trained one under further names. This leaves only
/// the trained one, as `weight`.
fn remove_wrapper_repeats(module: &BaseModule, file: &mut PendingTensors) {
    file.tensors.swap_remove(&PeftConfig::tensor(module, "original_module.weight"));
    for name in ["modules_to_save.weight", "modules_to_save.default.weight"] {
        if let Some(trained) = file.tensors.swap_remove(&PeftConfig::tensor(module, name)) {
            file.tensors.entry(PeftConfig::tensor(module, "weight")).or_insert(trained);
        }
    }
}

/// The name under which the file has a copy of the module's weight.
fn name_of_copy(module: &BaseModule, file: &PendingTensors) -> Option<String> {
    const NAMES: [&str; 3] = ["weight", "base_layer.weight", "token_adapter.base_layer.weight"];
    NAMES.iter().map(|name| PeftConfig::tensor(module, name)).find(|name| file.has(name))
}

/// Takes a copy out of the file, and gives it as a frozen parameter unless it equals the module's weight.
fn take_if_different(
    name: String,
    module: &BaseModule,
    trained_ids: &[u32],
    file: &mut PendingTensors,
) -> Result<Option<Parameter>> {
    let mut copy = file.take(&name, module.weight.shape())?;
    // Before the model has its weights only shapes can be compared. The adapter is loaded again once it has them.
    if !module.weight.is_bound() {
        return Ok(None);
    }

    let base = module.weight.values()?;
    // In the copy, the rows of trained tokens are set to the base's. Another part replaces those rows, by adding their
    // difference from the base's, so any difference left in the copy would count twice.
    if !trained_ids.is_empty() {
        check_ids(trained_ids, base.dim(0)?)?;
        let change = (TokenRows::of_base(&base, trained_ids)? - TokenRows::of_base(&copy, trained_ids)?)?;
        copy = copy.index_add(&Tensor::new(trained_ids, copy.device())?, &change, 0)?;
    }

    if equal_within_rounding(&copy, &base)? {
        return Ok(None);
    }
    Ok(Some(Parameter::frozen_holding(name, &copy)?))
}

/// Whether two matrices of the same shape are equal except for rounding to 16 bits.
fn equal_within_rounding(a: &Tensor, b: &Tensor) -> Result<bool> {
    const ROWS_PER_CHUNK: usize = 1024;
    /// A bf16 has 7 bits of fraction, so its neighbours are at most one part in this many away.
    const BF16_STEPS: f32 = 128.0;
    /// Near zero, an f16's neighbours are within this distance.
    const LEAST_TOLERANCE: f32 = 1e-7;

    let rows = a.dim(0)?;
    for start in (0..rows).step_by(ROWS_PER_CHUNK) {
        let count = ROWS_PER_CHUNK.min(rows - start);
        let a_values = rows_on_host(a, start, count)?;
        let b_values = rows_on_host(b, start, count)?;
        let differs =
            a_values.iter().zip(b_values).any(|(a, b)| (a - b).abs() > b.abs() / BF16_STEPS + LEAST_TOLERANCE);
        if differs {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The values of `count` rows of a matrix, from the row `start` on.
fn rows_on_host(matrix: &Tensor, start: usize, count: usize) -> Result<Vec<f32>> {
    let rows = matrix.narrow(0, start, count)?.to_dtype(DType::F32)?;
    Ok(rows.flatten_all()?.to_device(&Device::Cpu)?.to_vec1()?)
}

//! Handles the copies of the embedding and the head that PEFT saves besides `modules_to_save`.
//!
//! It saves them when one has a LoRA or the vocabulary has been resized, and loads them over the base's. So a copy that
//! differs from the base's weight becomes a part that is not trained, and any other is ignored.

use candle_core::{DType, Device, Tensor};

use super::pending::PendingTensors;
use crate::{
    adapter::{
        BaseModules, Part,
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
    let (mut parts, mut embedding_copy) = (Vec::new(), None::<Parameter>);
    for module in base_modules.tables() {
        let name = |suffix: &str| PeftConfig::tensor(module, suffix);
        // PEFT's wrapper of a saved module repeats the base's weight and the trained one under these names.
        for repeated in ["original_module.weight", "modules_to_save.weight", "modules_to_save.default.weight"] {
            let tensor = file.tensors.swap_remove(&name(repeated)).filter(|_| !repeated.starts_with("original"));
            if let Some(tensor) = tensor {
                file.tensors.entry(name("weight")).or_insert(tensor);
            }
        }
        if config.head_sharing_saved_embedding(base_modules).is_some_and(|head| head.id == module.id) {
            file.tensors.swap_remove(&name("weight"));
            continue;
        }
        if config.saves(module) {
            continue;
        }
        let shared_ids = config.shared_tokens(module, base_modules);
        // The file repeats the embedding's trained rows for a tied head.
        if shared_ids.is_some() {
            file.tensors.swap_remove(&name(TOKEN_ROWS));
        }
        let ids = shared_ids.or(config.trained_tokens(module, base_modules));
        let names = ["weight", "base_layer.weight", "token_adapter.base_layer.weight"].map(name);
        let own = names.into_iter().find(|name| file.shape(name).is_some());
        let copy = match own {
            Some(name) => {
                let values = file.take(&name, module.weight.shape())?;
                // Before the model has its weights only shapes can be compared. The adapter is loaded again once it has them.
                let base = module.weight.is_bound().then(|| module.weight.values()).transpose()?;
                let differing = base.map(|base| if_different(values, &base, ids.unwrap_or_default())).transpose()?;
                differing.flatten().map(|values| Parameter::holding(name, &values, false)).transpose()?
            }
            None => embedding_copy.clone().filter(|_| module.is_tied_head()),
        };
        let Some(copy) = copy else { continue };
        if config.use_dora && file.shape(&name("lora_magnitude_vector")).is_some() {
            bail!(
                "it both replaces {} and has a DoRA on it, which is not implemented; {MERGE_ADVICE}",
                quote(&module.path)
            );
        }
        if base_modules.embedding().is_some_and(|embedding| embedding.id == module.id) {
            embedding_copy = Some(copy.clone());
        }
        parts.push(Part::unscaled(module, WholeWeight(copy), false));
    }
    Ok(parts)
}

/// The `copy`, unless it equals the `base`. The rows of `trained` tokens are set to the base's first: they are replaced
/// anyway, and the change that replaces them is measured from the base.
fn if_different(mut copy: Tensor, base: &Tensor, trained: &[u32]) -> Result<Option<Tensor>> {
    if !trained.is_empty() {
        check_ids(trained, base.dim(0)?)?;
        let change = (TokenRows::of_base(base, trained)? - TokenRows::of_base(&copy, trained)?)?;
        copy = copy.index_add(&Tensor::new(trained, copy.device())?, &change, 0)?;
    }
    Ok((!equal_within_rounding(&copy, base)?).then_some(copy))
}

/// Whether two matrices of the same shape are equal except for rounding to 16 bits.
fn equal_within_rounding(a: &Tensor, b: &Tensor) -> Result<bool> {
    const ROWS_PER_CHUNK: usize = 1024;
    let rows = a.dim(0)?;
    for start in (0..rows).step_by(ROWS_PER_CHUNK) {
        let values = |x: &Tensor| {
            x.narrow(0, start, ROWS_PER_CHUNK.min(rows - start))?
                .to_dtype(DType::F32)?
                .flatten_all()?
                .to_device(&Device::Cpu)?
                .to_vec1::<f32>()
        };
        if values(a)?.iter().zip(values(b)?).any(|(a, b)| (a - b).abs() > b.abs() / 128.0 + 1e-7) {
            return Ok(false);
        }
    }
    Ok(true)
}

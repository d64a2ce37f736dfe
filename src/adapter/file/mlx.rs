//! Reads mlx-lm's LoRA adapters. Their factors are stored transposed, as A `[in, rank]` and B `[rank, out]`, and their
//! `scale` is not divided by the rank.

use std::sync::Arc;

use serde::Deserialize;

use super::pending::PendingTensors;
use crate::{
    adapter::{Adapter, BaseModules, NativeScale, Part, peft_config::deserialize_config},
    error::{Result, bail},
    graph::Parameter,
    nn::{Factors, Widths},
    text::quote,
};

/// The fields of mlx-lm's `adapter_config.json` that are used here.
#[derive(Deserialize)]
struct MlxConfig {
    fine_tune_type: Option<String>,
    lora_parameters: LoraParameters,
}

#[derive(Deserialize)]
struct LoraParameters {
    rank: usize,
    scale: f32,
}

/// Builds an adapter with a part for each linear layer that has factors in the file.
pub(super) fn read(
    settings: serde_json::Value,
    base_modules: &BaseModules,
    file: &mut PendingTensors,
) -> Result<Adapter> {
    let config: MlxConfig = deserialize_config(settings)?;
    if let Some(method) = &config.fine_tune_type
        && method != "lora"
    {
        bail!(
            "its `fine_tune_type` is {}, which is not implemented; fuse it with mlx-lm, and use that as the base",
            quote(method)
        );
    }

    let LoraParameters { rank, scale } = config.lora_parameters;
    let native_scale = NativeScale::mlx(scale);
    let mut parts = Vec::new();
    for module in base_modules.linears() {
        let a_name = format!("{}.lora_a", module.path);
        let b_name = format!("{}.lora_b", module.path);
        if !file.has(&a_name) && !file.has(&b_name) {
            continue;
        }

        let Widths { input, output } = module.widths();
        let a = take_transposed(file, &a_name, &[input, rank])?;
        let b = take_transposed(file, &b_name, &[rank, output])?;
        parts.push(Part::ranked(module, Arc::new(Factors { a, b }), rank, native_scale));
    }
    Ok(Adapter { parts, method: "mlx-lm LoRA", ..Adapter::default() })
}

/// Takes a matrix that is stored with this shape, and gives its transpose as a frozen parameter.
fn take_transposed(file: &mut PendingTensors, name: &str, shape: &[usize]) -> Result<Parameter> {
    let stored = file.take(name, shape)?;
    Parameter::frozen_holding(name, &stored.t()?)
}

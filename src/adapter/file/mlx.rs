//! Reads mlx-lm's LoRA adapters. Their factors are stored transposed, as A `[in, rank]` and B `[rank, out]`, and their
//! `scale` is not divided by the rank.

use std::sync::Arc;

use serde::Deserialize;

use super::pending::PendingTensors;
use crate::{
    adapter::{Adapter, BaseModules, Kind, NativeScale, Part, peft_config::deserialize_config},
    error::{Result, bail},
    graph::Parameter,
    nn::Factors,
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
    let MlxConfig { fine_tune_type, lora_parameters: LoraParameters { rank, scale } } = deserialize_config(settings)?;
    if let Some(other) = fine_tune_type.filter(|method| method != "lora") {
        bail!(
            "its `fine_tune_type` is {}, which is not implemented; fuse it with mlx-lm, and use that as the base",
            quote(&other)
        );
    }
    let mut parts = Vec::new();
    for module in base_modules.linears() {
        let [a, b] = ["a", "b"].map(|factor| format!("{}.lora_{factor}", module.path));
        let (input, output) = module.widths();
        if file.shape(&a).or(file.shape(&b)).is_some() {
            let mut transposed =
                |name: &str, shape: [usize; 2]| Parameter::holding(name, &file.take(name, &shape)?.t()?, false);
            let delta = Arc::new(Factors { a: transposed(&a, [input, rank])?, b: transposed(&b, [rank, output])? });
            let native_scale = NativeScale { controls: &[Kind::ScalingScalar], scale };
            parts.push(Part { module: module.clone(), delta, is_bias: false, rank: Some(rank), native_scale });
        }
    }
    Ok(Adapter { parts, method: "mlx-lm LoRA", ..Adapter::default() })
}

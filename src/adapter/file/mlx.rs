//! mlx-lm's LoRA: the factors are stored transposed, and `scale` is not divided by the rank.

use std::sync::Arc;

use serde::Deserialize;

use super::{Unplaced, typed};
use crate::{
    adapter::{Adapter, Host, Kind, Native, Part},
    error::{Result, bail},
    graph::Parameter,
    nn::Factors,
    text::quote,
};

#[derive(Deserialize)]
struct Config {
    fine_tune_type: Option<String>,
    lora_parameters: Settings,
}

#[derive(Deserialize)]
struct Settings {
    rank: usize,
    scale: f32,
}

pub(super) fn read(settings: serde_json::Value, host: &Host, file: &mut Unplaced) -> Result<Adapter> {
    let Config { fine_tune_type, lora_parameters: Settings { rank, scale } } = typed(settings)?;
    if let Some(other) = fine_tune_type.filter(|method| method != "lora") {
        bail!(
            "its `fine_tune_type` is {}, which is not implemented; fuse it with mlx-lm, and use that as the base",
            quote(&other)
        );
    }
    let mut parts = Vec::new();
    for module in host.linears() {
        let [a, b] = ["a", "b"].map(|half| format!("{}.lora_{half}", module.path));
        let (input, output) = module.widths();
        if file.shape(&a).or(file.shape(&b)).is_some() {
            let mut turned =
                |name: &str, shape: [usize; 2]| Parameter::holding(name, &file.take(name, &shape)?.t()?, false);
            let delta = Arc::new(Factors { a: turned(&a, [input, rank])?, b: turned(&b, [rank, output])? });
            let native = Native { offers: &[Kind::ScalingScalar], scale };
            parts.push(Part { module: module.clone(), delta, is_bias: false, rank: Some(rank), native });
        }
    }
    Ok(Adapter { parts, method: "mlx-lm LoRA", ..Adapter::default() })
}

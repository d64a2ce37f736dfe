//! A new LoRA, to be trained.

use candle_core::{DType, Device};

use super::{Adapter, Host, delta::row_squares, file::PeftConfig};
use crate::{
    config::Lora,
    error::{Result, input_error},
    graph::{Init, Parameter},
    ops::Matrix,
    random::Key,
};

impl Adapter {
    /// Its shapes, for which the model needs no weights. A starts uniform in ±1/√in, and B at zero.
    pub fn plan(host: &Host, lora: &Lora) -> Result<Self> {
        let targets = host.select(&lora.target_modules)?;
        let widest = targets.iter().map(|module| module.widths().0.max(module.widths().1)).max();
        if let Some(widest) = widest.filter(|&widest| lora.r.get() > widest) {
            return Err(input_error!("`lora.r` is {}, and no target is wider than {widest}", lora.r).at_key("lora.r"));
        }
        let config = PeftConfig::new(lora, host.names_for(&targets), host.fan_in_fan_out);
        config.lora(host, &mut |name, shape| {
            let init = if name.ends_with("lora_A.weight") {
                Init::Uniform((shape[1] as f32).sqrt().recip())
            } else {
                Init::Constant(0.0)
            };
            Ok(Parameter::new(name, shape, init))
        })
    }

    /// Gives a planned adapter the values with which it changes nothing.
    pub fn initialize(&self, seed: u64, device: &Device) -> Result<()> {
        for part in &self.parts {
            match (&part.delta.parameters()[..], &part.module.bias) {
                ([bias], Some(base)) if part.is_bias => {
                    bias.bind(Matrix::Dense(base.tensor()?.to_dtype(DType::F32)?))?
                }
                ([_, _, magnitude], _) => magnitude.bind(Matrix::Dense(row_squares(&part.module.weight)?.sqrt()?))?,
                _ => {}
            }
        }
        self.parameters().iter().try_for_each(|parameter| parameter.draw(Key(seed), device))
    }
}

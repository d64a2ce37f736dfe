//! Creates a new LoRA for training. Its shapes are planned first and its values are set later, so that a config can be
//! checked before the model's weights are loaded.

use candle_core::{DType, Device};

use super::{Adapter, BaseModules, delta::squared_row_norms, peft_config::PeftConfig};
use crate::{
    config::Lora,
    error::{Result, input_error},
    graph::{Init, Parameter},
    ops::Matrix,
    random::Key,
};

impl Adapter {
    /// Creates a LoRA whose parameters have shapes but no values. A `[r, in]` will start uniform in ±1/√in, and B
    /// `[out, r]` at zero.
    pub fn plan(base_modules: &BaseModules, lora: &Lora) -> Result<Self> {
        let mut targets = base_modules.select(&lora.target_modules)?;
        targets.extend(base_modules.select_parameters(&lora.target_parameters)?);
        targets.sort_by_key(|module| module.id);
        targets.dedup_by_key(|module| module.id);
        let widest = targets.iter().map(|module| module.widths().0.max(module.widths().1)).max();
        if let Some(widest) = widest.filter(|&widest| lora.r.get() > widest) {
            return Err(input_error!("`lora.r` is {}, and no target is wider than {widest}", lora.r).at_key("lora.r"));
        }
        let config = PeftConfig::new(lora, base_modules, &targets);
        config.build_lora(base_modules, &mut |name, shape| {
            let init = if name.ends_with("lora_A.weight") {
                Init::Uniform((shape[1] as f32).sqrt().recip())
            } else {
                Init::Constant(0.0)
            };
            Ok(Parameter::new(name, shape, init))
        })
    }

    /// Gives a planned adapter initial values with which it does not change the model's output. A trained bias starts
    /// as the base's bias, and DoRA's magnitude as the row norms of the base's weight.
    pub fn initialize(&self, seed: u64, device: &Device) -> Result<()> {
        for part in &self.parts {
            match (&part.delta.parameters()[..], &part.module.bias) {
                ([bias], Some(base)) if part.is_bias => {
                    bias.bind(Matrix::Dense(base.tensor()?.to_dtype(DType::F32)?))?
                }
                ([_, _, magnitude], _) => {
                    magnitude.bind(Matrix::Dense(squared_row_norms(&part.module.weight)?.sqrt()?))?
                }
                _ => {}
            }
        }
        self.parameters().iter().try_for_each(|parameter| parameter.draw(Key(seed), device))
    }
}

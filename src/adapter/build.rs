//! Builds the parts of a LoRA or a DoRA from its PEFT config.

use std::sync::Arc;

use super::{
    Adapter, BaseModules, NativeScale, Part,
    delta::{Bias, Dora, EmbeddingLora},
    peft_config::{PeftConfig, RankedTarget},
    saved_modules::ParameterSource,
};
use crate::{
    config,
    error::Result,
    nn::{Delta, Factors},
};

impl PeftConfig {
    /// Builds the LoRA or DoRA that this config describes, with any trained biases, modules and tokens. Both loading a
    /// file and creating a new adapter use this, with different sources of parameters.
    pub(super) fn build_lora(self, base_modules: &BaseModules, get_parameter: ParameterSource) -> Result<Adapter> {
        let targets = self.targets(base_modules)?;
        let mut parts = Vec::new();
        for &RankedTarget { module, rank, alpha } in &targets {
            let (input, output) = module.widths();
            let scale = (alpha / if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 }) as f32;
            let [a, b] = Self::factor_tensors(module, targets.iter().map(|target| target.module));
            let ranks = rank.saturating_mul(module.experts().unwrap_or(1));
            let factors = Factors { a: get_parameter(&a, &[ranks, input])?, b: get_parameter(&b, &[output, ranks])? };
            let delta: Arc<dyn Delta> = match self.use_dora {
                true => Arc::new(Dora::new(
                    factors,
                    get_parameter(&Self::tensor(module, "lora_magnitude_vector"), &[output])?,
                    scale,
                )),
                false if module.is_embedding => Arc::new(EmbeddingLora(factors)),
                false => Arc::new(factors),
            };
            parts.push(Part {
                module: module.clone(),
                delta,
                is_bias: false,
                rank: Some(rank),
                native_scale: NativeScale::lora(scale),
            });
        }
        for (module, base) in base_modules.modules.iter().filter_map(|module| Some((module, module.bias.as_ref()?))) {
            let wrapped = targets.iter().any(|target| target.module.id == module.id);
            let is_trained = self.bias == config::Bias::All || self.bias == config::Bias::LoraOnly && wrapped;
            if is_trained && !self.saves(module) {
                parts.push(Part::unscaled(
                    module,
                    Bias(get_parameter(&Self::bias_tensor(module, wrapped), base.shape())?),
                    true,
                ));
            }
        }
        parts.extend(self.saved_parts(base_modules, get_parameter)?);
        parts.extend(self.token_parts(base_modules, get_parameter)?);
        let method = if self.use_dora {
            "DoRA"
        } else if self.use_rslora {
            "rsLoRA"
        } else {
            "LoRA"
        };
        Ok(Adapter { parts, method, lora: Some(self), ..Adapter::default() }.sorted())
    }
}

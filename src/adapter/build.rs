//! Builds the parts of a LoRA or a DoRA from its PEFT config.

use std::sync::Arc;

use super::{
    Adapter, BaseModule, BaseModules, FactorNames, NativeScale, Part,
    delta::{Dora, EmbeddingLora},
    peft_config::{PeftConfig, RankedTarget},
    saved_modules::ParameterSource,
};
use crate::{
    config::Bias,
    error::Result,
    nn::{Delta, Factors, Widths},
};

impl PeftConfig {
    /// Builds the LoRA or DoRA that this config describes, with any trained biases, modules and tokens. Both loading a
    /// file and creating a new adapter use this, with different sources of parameters.
    pub(super) fn build_lora(self, base_modules: &BaseModules, get_parameter: ParameterSource) -> Result<Adapter> {
        let targets = self.targets(base_modules)?;
        let modules: Vec<&BaseModule> = targets.iter().map(|target| target.module).collect();

        let mut parts = Vec::new();
        for target in &targets {
            parts.push(self.lora_part(target, &modules, get_parameter)?);
        }
        parts.extend(self.bias_parts(base_modules, &modules, get_parameter)?);
        parts.extend(self.saved_parts(base_modules, get_parameter)?);
        parts.extend(self.token_parts(base_modules, get_parameter)?);

        let method = if self.use_dora {
            "DoRA"
        } else if self.use_rslora {
            "rsLoRA"
        } else {
            "LoRA"
        };
        let adapter = Adapter { parts, method, lora: Some(self), ..Adapter::default() };
        Ok(adapter.sorted())
    }

    /// The LoRA or DoRA on one of the adapter's targets.
    fn lora_part(
        &self,
        target: &RankedTarget,
        all_targets: &[&BaseModule],
        get_parameter: ParameterSource,
    ) -> Result<Part> {
        let &RankedTarget { module, rank, alpha } = target;
        let divisor = if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 };
        let scale = (alpha / divisor) as f32;

        let Widths { input, output } = module.widths();
        // A layer of experts has every expert's factors in one A and one B.
        let total_rank = rank.saturating_mul(module.experts().unwrap_or(1));
        let FactorNames { a_name, b_name } = Self::factor_tensors(module, all_targets.iter().copied());
        let a = get_parameter(&a_name, &[total_rank, input])?;
        let b = get_parameter(&b_name, &[output, total_rank])?;
        let factors = Factors { a, b };

        let delta: Arc<dyn Delta> = if self.use_dora {
            let magnitude = get_parameter(&Self::tensor(module, "lora_magnitude_vector"), &[output])?;
            Arc::new(Dora::new(factors, magnitude, scale))
        } else if module.is_embedding {
            Arc::new(EmbeddingLora(factors))
        } else {
            Arc::new(factors)
        };
        Ok(Part::ranked(module, delta, rank, NativeScale::lora(scale)))
    }

    /// The parts for the biases that `bias` trains. Those of `modules_to_save` come with their modules.
    fn bias_parts(
        &self,
        base_modules: &BaseModules,
        targets: &[&BaseModule],
        get_parameter: ParameterSource,
    ) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for module in &base_modules.modules {
            let Some(base_bias) = &module.bias else { continue };
            let is_target = module.is_among(targets);
            let is_trained = match self.bias {
                Bias::All => true,
                Bias::LoraOnly => is_target,
                Bias::None => false,
            };

            if is_trained && !self.saves(module) {
                let name = if is_target { Self::wrapped_bias_tensor(module) } else { Self::bias_tensor(module) };
                let bias = get_parameter(&name, base_bias.shape())?;
                parts.push(Part::bias(module, bias));
            }
        }
        Ok(parts)
    }
}

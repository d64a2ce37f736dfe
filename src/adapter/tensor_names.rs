//! The names that PEFT gives to an adapter's tensors. The parameters of a LoRA have the same names.

use super::{BaseModule, peft_config::PeftConfig};

/// What follows a module's path in the name of its trained tokens' rows.
pub(super) const TOKEN_ROWS: &str = "token_adapter.trainable_tokens_delta";

impl BaseModule {
    /// The name of the adapter's own copy of its weight.
    pub fn saved_weight_name(&self) -> String {
        // A tied head's weight is named after the embedding, so a head goes by its path.
        if self.is_head {
            PeftConfig::tensor(self, "weight")
        } else {
            format!("base_model.model.{}", self.weight.name())
        }
    }

    /// If it is a layer of experts, the path of the module that holds its weight.
    fn experts_holder(&self) -> Option<&str> {
        self.experts()?;
        let (parent, _) = self.path.rsplit_once('.')?;
        Some(parent)
    }
}

/// The names under which a file holds a LoRA's A and B.
pub struct FactorNames {
    pub a_name: String,
    pub b_name: String,
}

impl PeftConfig {
    /// The full name in a PEFT file of a module's tensor, such as `lora_A.weight`.
    pub fn tensor(module: &BaseModule, name: &str) -> String {
        format!("base_model.model.{}.{name}", module.path)
    }

    /// The names of the A and the B of one of an adapter's `targets`. PEFT wraps the module that holds the experts once
    /// for each of its weights that is a target, and names the factors after the wrapper and not after the weight.
    pub fn factor_tensors<'a>(module: &BaseModule, mut targets: impl Iterator<Item = &'a BaseModule>) -> FactorNames {
        if module.is_embedding {
            return FactorNames {
                a_name: Self::tensor(module, "lora_embedding_A"),
                b_name: Self::tensor(module, "lora_embedding_B"),
            };
        }

        let mut path = module.path.to_string();
        if let Some(holder) = module.experts_holder() {
            // A later target in the same module adds an outer wrapper, whose `base_layer` is then this one.
            let is_wrapped_again = targets.any(|other| other.id > module.id && other.experts_holder() == Some(holder));
            path = if is_wrapped_again { format!("{holder}.base_layer") } else { holder.to_owned() };
        }
        FactorNames {
            a_name: format!("base_model.model.{path}.lora_A.weight"),
            b_name: format!("base_model.model.{path}.lora_B.weight"),
        }
    }

    /// The name of a trained bias, if its module is not a target.
    pub fn bias_tensor(module: &BaseModule) -> String {
        Self::tensor(module, "bias")
    }

    /// The name of a trained bias, if its module is a target, which PEFT wraps.
    pub fn wrapped_bias_tensor(module: &BaseModule) -> String {
        Self::tensor(module, "base_layer.bias")
    }
}

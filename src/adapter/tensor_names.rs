//! The names that PEFT gives to an adapter's tensors. The parameters of a LoRA have the same names.

use super::{BaseModule, peft_config::PeftConfig};

/// What follows a module's path in the name of its trained tokens' rows.
pub(super) const TOKEN_ROWS: &str = "token_adapter.trainable_tokens_delta";

impl BaseModule {
    /// The name of the adapter's own copy of its weight.
    pub fn saved_weight_name(&self) -> String {
        if self.is_head {
            PeftConfig::tensor(self, "weight")
        } else {
            format!("base_model.model.{}", self.weight.name())
        }
    }
}

impl PeftConfig {
    /// The full name in a PEFT file of a module's tensor, such as `lora_A.weight`.
    pub fn tensor(module: &BaseModule, name: &str) -> String {
        format!("base_model.model.{}.{name}", module.path)
    }

    /// The names of the A and the B of one of an adapter's `targets`. PEFT wraps a layer of experts once for each of its
    /// weights that is a target, and gives no name but that of the wrapper.
    pub fn factor_tensors<'a>(module: &BaseModule, mut targets: impl Iterator<Item = &'a BaseModule>) -> [String; 2] {
        if module.is_embedding {
            return ["lora_embedding_A", "lora_embedding_B"].map(|name| Self::tensor(module, name));
        }
        let parent = |module: &BaseModule| {
            module.experts().and(module.path.rsplit_once('.')).map(|(parent, _)| parent.to_owned())
        };
        let path = match parent(module) {
            Some(own) if targets.any(|other| other.id > module.id && parent(other).as_ref() == Some(&own)) => {
                own + ".base_layer"
            }
            Some(own) => own,
            None => module.path.to_string(),
        };
        ["A", "B"].map(|factor| format!("base_model.model.{path}.lora_{factor}.weight"))
    }

    /// The name of a trained bias, which depends on whether PEFT has wrapped its module.
    pub fn bias_tensor(module: &BaseModule, wrapped: bool) -> String {
        Self::tensor(module, if wrapped { "base_layer.bias" } else { "bias" })
    }
}

//! The keys of a model's MLPs and experts.

use super::KeyWriter;
use crate::{adapter::BaseModule, error::Result};

/// What the families call the last projection of an MLP.
const DOWN_PROJECTIONS: [&str; 4] = ["down_proj", "mlp.c_proj", "w2", "output_linear"];

fn is_down_projection(module: &BaseModule) -> bool {
    DOWN_PROJECTIONS.iter().any(|name| module.matches_name(name))
}

/// The inner width of the MLP that this projection ends.
fn inner_width(down_projection: &BaseModule) -> usize {
    down_projection.widths().input
}

impl KeyWriter<'_> {
    pub(super) fn set_feed_forward(&mut self, experts_per_token: Option<usize>) -> Result<()> {
        let modules = &self.model.base_modules;
        let dense_widths: Vec<_> =
            modules.linears().filter(|module| is_down_projection(module)).map(inner_width).collect();
        let expert_layers: Vec<_> = modules.experts().filter(|module| is_down_projection(module)).collect();
        let Some(first_layer) = expert_layers.first() else {
            // `qwen3moe` has no dense form.
            self.require(!self.is(&["qwen3moe"]), "no experts")?;
            self.set_by_layer("feed_forward_length", &dense_widths);
            return Ok(());
        };

        self.require(expert_layers.len() == self.architecture.layers, "some layers that have no experts")?;
        if self.is(&["qwen3moe"]) {
            self.require(self.keys.norm_topk_prob, "`norm_topk_prob: false`")?;
        }

        let expert_width = inner_width(first_layer);
        self.set("expert_count", first_layer.experts().unwrap_or(0));
        self.set("expert_used_count", experts_per_token.unwrap_or(1));
        self.set("expert_feed_forward_length", expert_width);
        // Gemma 4 has an ordinary MLP beside its experts. In the other families, such an MLP is the shared expert.
        if self.is(&["gemma4"]) {
            self.set_by_layer("feed_forward_length", &dense_widths);
            return Ok(());
        }

        self.set("feed_forward_length", expert_width);
        if let Some(&shared_width) = dense_widths.first() {
            self.set("expert_shared_feed_forward_length", shared_width);
        }
        Ok(())
    }
}

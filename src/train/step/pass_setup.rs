//! Sets up a training pass: the adapter that is attached, its dropout, and the precision.

use std::sync::Arc;

use super::forward_backward::PassOptions;
use crate::{
    adapter::{Adapter, Scales},
    config::TrainConfig,
    error::Result,
    graph::Context,
    ops::Noise,
    train::plan::RunPlan,
};

/// The parts of the training state from which a pass is set up.
#[derive(Clone, Copy)]
pub struct PassSetup<'a> {
    pub plan: &'a RunPlan,
    pub adapter: &'a Adapter,
    pub scales: &'a Scales,
}

impl<'a> PassSetup<'a> {
    pub fn options(self, loss_scale: f64) -> PassOptions<'a> {
        let model = &*self.plan.model;
        // A model that graph.yaml has changed may have a new module in its head, so that counts as trained.
        let is_head_trained = !model.is_standard() || self.adapter.parts.iter().any(|part| part.module.is_head);
        PassOptions { model, loss_scale, is_head_trained }
    }

    /// A context for a training pass, with the adapter attached at `scale`, and with dropout drawn from `noise`.
    pub fn context<'p>(self, config: &TrainConfig, noise: &Arc<Noise>, scale: f32) -> Result<Context<'p>> {
        let attached = self.scales.attached(self.dropout(config) as f32).scaled(scale);
        let cx = Context::new(&self.plan.training_compute()?, Some(noise.clone())).attaching(attached);
        if config.gradient_checkpointing { Ok(cx.with_checkpointing()) } else { Ok(cx) }
    }

    /// The adapter's dropout rate. An `init_adapter` keeps the one that it came with.
    fn dropout(self, config: &TrainConfig) -> f64 {
        if config.disables_dropout() {
            return 0.0;
        }
        if config.init_adapter.is_some()
            && let Some(lora) = &self.adapter.lora
        {
            return lora.lora_dropout;
        }
        config.lora.dropout
    }
}

//! Gemma 4's per-layer embeddings. They are computed beside the token embedding, and left in the context.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Embedding, Linear, Norm};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Module, Operation, SharedValue, hash_of},
};

/// Gives each layer its part of (norm(projection(x) / √width) + table(ids)) / √2, where x is the token embedding. It
/// returns x.
pub struct PerLayerEmbeddings {
    pub layers: usize,
    pub table: Arc<Embedding>,
    pub projection: Arc<Linear>,
    /// It is over one layer's part.
    pub norm: Arc<Norm>,
}

impl Module for PerLayerEmbeddings {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let Some(ids) = cx.input("ids").cloned() else {
            bail!("the embeddings for each layer need the token ids");
        };
        let width = self.projection.input_width();
        let layer_width = self.projection.output_width() / self.layers;

        let looked_up = cx.run(0, &*self.table, &ids)?;
        let projected = cx.run(1, &*self.projection, x)?;
        let scaled = cx.tape.scale(&projected, (width as f32).sqrt().recip())?;
        let normed = cx.run(2, &*self.norm, &scaled)?;
        let sum = cx.tape.add(&normed, &looked_up)?;
        let combined = cx.tape.scale(&sum, 0.5f32.sqrt())?;

        let parts = cx.tape.split(&combined, &vec![layer_width; self.layers])?;
        for (layer, part) in parts.into_iter().enumerate() {
            cx.share(SharedValue::LayerEmbedding(layer), part);
        }
        Ok(x.clone())
    }

    fn describe(&self) -> Description {
        // It saves the norm's input, and the layers' parts.
        Description::new("PerLayerEmbeddings")
            .keeps_shape()
            .with_saved_activations(2 * self.projection.output_width())
            .with_operation(Operation::Named("PerLayerEmbeddings", hash_of([self.layers as f32])))
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        vec![self.table.clone(), self.projection.clone(), self.norm.clone()]
    }
}

/// Multiplies by the embedding for the layer with this index.
pub struct TimesLayerInput(pub usize);

impl Module for TimesLayerInput {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let embedding = cx.shared(&SharedValue::LayerEmbedding(self.0))?;
        cx.tape.multiply(x, &embedding)
    }

    fn describe(&self) -> Description {
        Description::new("TimesLayerInput")
            .keeps_shape()
            .with_operation(Operation::Named("TimesLayerInput", hash_of([self.0 as f32])))
    }
}

//! Embedding tables: one for token ids, and one for learned absolute positions.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Attached, TargetKind, TargetModule, adapter_hook::weight_in_use, lookup::look_up};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Init, Module, Operation, Parameter, Reach, Role},
};

/// Looks up a vector for each integer id: `[…]` to `[…, width]`, from a weight `[count, width]`.
pub struct Embedding {
    path: String,
    weight: Parameter,
    scale: Option<f64>,
    /// A module that runs on the result, with the ids as its named input, only to leave values for later layers.
    side: Option<Arc<dyn Module>>,
}

impl Embedding {
    /// `count` vectors, which start normal with a deviation of 0.02.
    pub fn new(path: impl Into<String>, count: usize, width: usize) -> Self {
        let path = path.into();
        Self {
            weight: Parameter::new(format!("{path}.weight"), &[count, width], Init::Normal(0.02)),
            path,
            scale: None,
            side: None,
        }
    }

    /// Multiplies the output by `scale`, as Gemma does by √width.
    pub(crate) fn scaled(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    pub(crate) fn with_side(self, side: impl Module) -> Self {
        Self { side: Some(Arc::new(side)), ..self }
    }

    /// The table, which a tied output head shares.
    pub(crate) fn weight(&self) -> &Parameter {
        &self.weight
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let (flat_ids, mut deltas) = (ids.flatten_all()?, Attached::from_context(cx, &self.path));
        let base = look_up(&weight_in_use(&self.weight, &mut deltas), &flat_ids, cx)?;
        let site =
            TargetModule { kind: TargetKind::Embedding, x: &flat_ids, base: &base, weight: &self.weight, bias: None };
        let rows = site.adapt(&deltas, cx)?;
        let rows = self.scale.map_or(Ok(rows.clone()), |scale| rows * scale)?;
        if let Some(side) = &self.side {
            cx.enter(0, 0, vec![("ids".into(), flat_ids)], |cx| side.forward(&rows, cx))?;
        }
        Ok(rows.reshape([ids.dims(), &self.weight.shape()[1..]].concat())?)
    }

    fn describe(&self) -> Description {
        let shape = self.weight.shape();
        Description::new("Embedding")
            .path(&self.path)
            .detail(format!("vocabulary of {}", shape[0]))
            .with_output_width(shape[1])
            .with_saved_activations(self.side.as_ref().map_or(0, |side| side.describe().saved_activations))
            .with_role(Role::TakesIds)
            .with_operation(Operation::Embedding { scale: self.scale })
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.weight.clone()]
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.side.iter().cloned().collect()
    }
}

/// The learned vector of each token's position, as in GPT-2. It returns `[tokens, width]`, and reads only the number of
/// rows of its input.
pub struct Positions(pub Embedding);

impl Module for Positions {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let packing = cx.packing(x.dim(0)?);
        let known = self.0.weight.shape()[0];
        if packing.positions().any(|position| position >= known) {
            bail!("a row is longer than the {known} tokens that this model has position embeddings for: shorten it");
        }
        self.0.forward(packing.positions_on(x.device())?, cx)
    }

    fn describe(&self) -> Description {
        let shape = self.0.weight.shape();
        let description = Description::new("Positions").path(&self.0.path).detail(format!("up to {} tokens", shape[0]));
        description.widths(shape[1], shape[1]).with_reach(Reach::Earlier).with_operation(Operation::Positions)
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.0.parameters()
    }
}

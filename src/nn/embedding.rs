//! Embedding tables: one for token ids, and one for learned absolute positions.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Attached, TargetKind, TargetModule, adapter_hook::take_replacement, lookup::look_up};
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
        let weight = Parameter::new(format!("{path}.weight"), &[count, width], Init::Normal(0.02));
        Self { path, weight, scale: None, side: None }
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

    /// How many vectors it has.
    fn count(&self) -> usize {
        self.weight.shape()[0]
    }

    fn width(&self) -> usize {
        self.weight.shape()[1]
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let flat_ids = ids.flatten_all()?;
        let mut deltas = Attached::from_context(cx, &self.path);
        // A delta that stands in for the whole weight is taken out of `deltas`.
        let replacement = take_replacement(&mut deltas);
        let table = replacement.as_ref().unwrap_or(&self.weight);

        let base = look_up(table, &flat_ids, cx)?;
        let target =
            TargetModule { kind: TargetKind::Embedding, x: &flat_ids, base: &base, weight: &self.weight, bias: None };
        let mut rows = target.adapt(&deltas, cx)?;
        if let Some(scale) = self.scale {
            rows = (rows * scale)?;
        }

        if let Some(side) = &self.side {
            let named_inputs = vec![("ids".into(), flat_ids)];
            let child = 0;
            let pass = 0;
            cx.enter(child, pass, named_inputs, |cx| side.forward(&rows, cx))?;
        }

        let shape = [ids.dims(), &[self.width()]].concat();
        Ok(rows.reshape(shape)?)
    }

    fn describe(&self) -> Description {
        let saved_activations = self.side.as_ref().map_or(0, |side| side.describe().saved_activations);
        Description::new("Embedding")
            .path(&self.path)
            .detail(format!("vocabulary of {}", self.count()))
            .with_output_width(self.width())
            .with_saved_activations(saved_activations)
            .with_role(Role::TakesIds)
            .with_operation(Operation::Embedding { scale: self.scale })
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.weight.clone()]
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.side.as_slice().to_vec()
    }
}

/// The learned vector of each token's position, as in GPT-2. It returns `[tokens, width]`, and reads only the number of
/// rows of its input.
pub struct Positions(pub Embedding);

impl Module for Positions {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let Self(table) = self;
        let packing = cx.packing(x.dim(0)?);

        let max_tokens = table.count();
        if packing.positions().any(|position| position >= max_tokens) {
            bail!(
                "a row is longer than the {max_tokens} tokens that this model has position embeddings for: shorten it"
            );
        }

        table.forward(packing.positions_on(x.device())?, cx)
    }

    fn describe(&self) -> Description {
        let Self(table) = self;
        Description::new("Positions")
            .path(&table.path)
            .detail(format!("up to {} tokens", table.count()))
            .widths(table.width(), table.width())
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Positions)
    }

    fn parameters(&self) -> Vec<Parameter> {
        self.0.parameters()
    }
}

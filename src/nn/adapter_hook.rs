//! How a module takes adapters: output = base + Σ scale · delta(x).
//!
//! Modules never hold adapters. They look them up in the context by their path, so one set of weights serves a training
//! run and its previews at once.

use std::{collections::HashMap, sync::Arc};

use candle_core::Tensor;

use super::lookup::look_up;
use crate::{
    error::Result,
    graph::{Context, Parameter},
    ops::{Compute, LowRank, Matrix, NormSpec, NormWeights},
};

/// What one adapter changes in one module.
pub trait Delta: Send + Sync {
    /// What it adds to the module's output, `[tokens, out]`, with the scale and dropout applied.
    fn difference(&self, target: &TargetModule, scaling: AdapterScale, cx: &mut Context) -> Result<Tensor>;

    /// Its factors, if the difference is `scale · x·Aᵀ·Bᵀ`. A linear layer then computes it in its own pass.
    fn factors(&self) -> Option<&Factors> {
        None
    }

    /// Its factors and a `[tokens, 1]` scale, if the difference is that times `x·Aᵀ·Bᵀ`.
    fn factors_by_token(&self) -> Option<(&Factors, &Tensor)> {
        None
    }

    /// The weight that takes the place of the module's own at a scale of 1, if it has a whole one.
    fn replacement(&self) -> Option<&Parameter> {
        None
    }

    /// What it trains, for display, if that is not what the adapter's type says.
    fn label(&self) -> Option<&'static str> {
        None
    }

    /// ‖ΔW‖², if it has no [`factors`](Self::factors) and can yet give that without making ΔW.
    fn squared_change(&self, _weight: &Parameter, _scale: f32, _compute: &Compute) -> Result<Option<f32>> {
        Ok(None)
    }

    /// What it adds to the stored weight `[out, in]` and to the bias, in f32, given those in f32.
    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged>;

    /// The adapter's own tensors for this module.
    fn parameters(&self) -> Vec<Parameter>;
}

/// What merging a delta adds to a module's stored weight and bias. `None` leaves that tensor as it is.
pub struct Merged {
    pub weight_change: Option<Tensor>,
    pub bias_change: Option<Tensor>,
}

impl Merged {
    /// A change of the weight alone.
    pub fn of_weight_change(change: Tensor) -> Self {
        Self { weight_change: Some(change), bias_change: None }
    }
}

/// A low-rank pair: `a: [rank, in]` and `b: [out, rank]`. For experts, they are `[experts · rank, in]` and
/// `[out, rank · experts]`, as PEFT stores them.
#[derive(Clone)]
pub struct Factors {
    pub a: Parameter,
    pub b: Parameter,
}

impl Factors {
    /// The factors as a LoRA term of the tape's linear operation, with a dropout mask for `x: [tokens, in]`.
    pub fn term(&self, x: &Tensor, scaling: AdapterScale, cx: &mut Context) -> Result<LowRank> {
        let mask = cx.mask(x, scaling.dropout)?;
        Ok(LowRank { a: self.a.operand()?, b: self.b.operand()?, scale: scaling.scale, mask })
    }
}

/// What a delta may read of the module that it adapts, during the forward pass.
pub struct TargetModule<'a> {
    pub kind: TargetKind,
    /// The module's input, `[tokens, in]`, or an embedding's ids, `[tokens]`.
    pub x: &'a Tensor,
    /// The module's output with no adapter, `[tokens, out]`.
    pub base: &'a Tensor,
    pub weight: &'a Parameter,
    pub bias: Option<&'a Parameter>,
}

/// What the module of a [`TargetModule`] does with its weight.
#[derive(Clone, Copy)]
pub enum TargetKind {
    Linear,
    Norm(NormSpec),
    Embedding,
}

/// How a delta is applied in one pass.
#[derive(Clone, Copy)]
pub struct AdapterScale {
    pub scale: f32,
    /// The rate of dropout on the adapter's input, in training.
    pub dropout: f32,
}

/// A delta, and how this pass applies it.
#[derive(Clone)]
pub struct ActiveDelta {
    pub delta: Arc<dyn Delta>,
    pub scaling: AdapterScale,
}

/// The active deltas, by module path. One whose scale is 0 is left out, and so costs nothing.
#[derive(Default)]
pub struct Attached {
    pub(super) by_path: HashMap<Arc<str>, Vec<ActiveDelta>>,
    /// Whether tokens that were added to the vocabulary get their logits, although no delta has trained them.
    pub allows_untrained_tokens: bool,
}

/// If a module's only delta replaces its whole weight at a scale of 1, empties `deltas` and returns the weight to use
/// in place of the module's.
pub(super) fn take_replacement(deltas: &mut Vec<ActiveDelta>) -> Option<Parameter> {
    let [only] = deltas.as_slice() else {
        return None;
    };
    if only.scaling.scale != 1.0 {
        return None;
    }

    let replacement = only.delta.replacement()?.clone();
    deltas.clear();
    Some(replacement)
}

impl Attached {
    /// Makes a delta active at the module with this path, unless its scale is 0.
    pub fn add(&mut self, path: &Arc<str>, delta: &Arc<dyn Delta>, scaling: AdapterScale) {
        if scaling.scale == 0.0 {
            return;
        }
        let active = ActiveDelta { delta: delta.clone(), scaling };
        self.by_path.entry(path.clone()).or_default().push(active);
    }

    /// The same deltas with each scale multiplied by `factor`, which is not 0.
    pub fn scaled(&self, factor: f32) -> Arc<Self> {
        let mut by_path = self.by_path.clone();
        for active in by_path.values_mut().flatten() {
            active.scaling.scale *= factor;
        }
        Arc::new(Self { by_path, allows_untrained_tokens: self.allows_untrained_tokens })
    }

    pub fn is_empty(&self) -> bool {
        self.by_path.is_empty()
    }

    /// The active deltas of the module at `path`.
    pub fn at(&self, path: &str) -> &[ActiveDelta] {
        self.by_path.get(path).map_or(&[], Vec::as_slice)
    }

    /// The deltas that the context has for the module at `path`.
    pub(super) fn from_context(cx: &Context, path: &str) -> Vec<ActiveDelta> {
        match cx.attachment::<Self>() {
            Some(attached) => attached.at(path).to_vec(),
            None => Vec::new(),
        }
    }
}

impl TargetModule<'_> {
    /// What the module would give with another `weight`.
    pub fn output_with(&self, weight: &Parameter, cx: &mut Context) -> Result<Tensor> {
        let bias = self.bias.map(Parameter::operand).transpose()?;
        match self.kind {
            TargetKind::Linear => {
                let matrix = Matrix::Dense(weight.operand()?);
                cx.tape.linear(self.x, Some(&matrix), bias.as_ref(), Vec::new())
            }
            TargetKind::Norm(spec) => {
                let weights = NormWeights { weight: weight.operand()?, bias, spec };
                cx.tape.norm(self.x, &weights)
            }
            TargetKind::Embedding => look_up(weight, self.x, cx),
        }
    }

    /// The base's output plus each delta's difference from it.
    pub(super) fn adapt(&self, deltas: &[ActiveDelta], cx: &mut Context) -> Result<Tensor> {
        let mut y = self.base.clone();
        for active in deltas {
            let difference = active.delta.difference(self, active.scaling, cx)?;
            y = cx.tape.add(&y, &difference)?;
        }
        Ok(y)
    }
}

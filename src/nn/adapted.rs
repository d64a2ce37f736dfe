//! How a module takes adapters: output = base + Σ strength · difference.
//!
//! Modules never hold adapters. The context brings them, so one set of weights serves a run and its previews at once.

use std::{collections::HashMap, sync::Arc};

use candle_core::Tensor;

use crate::{
    error::Result,
    graph::{Context, Parameter},
    ops::LowRank,
};

/// What one adapter changes in one module.
pub trait Delta: Send + Sync {
    /// What it adds to the module's output.
    fn difference(&self, site: &Site, strength: Strength, cx: &mut Context) -> Result<Tensor>;

    /// Its factors, if the difference is `scale · x·Aᵀ·Bᵀ`. A linear layer then computes it in its own pass.
    fn factors(&self) -> Option<&Factors> {
        None
    }

    /// What it adds to the stored weight `[out, in]` and to the bias, in f32, given those in f32.
    fn merged(&self, weight: &Tensor, bias: Option<&Tensor>, scale: f32) -> Result<Merged>;

    fn parameters(&self) -> Vec<Parameter>;
}

/// A delta as a change of a module's stored tensors.
pub struct Merged {
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
}

impl Merged {
    pub fn weight(change: Tensor) -> Self {
        Self { weight: Some(change), bias: None }
    }
}

/// A low-rank pair: `a: [rank, in]` and `b: [out, rank]`.
#[derive(Clone)]
pub struct Factors {
    pub a: Parameter,
    pub b: Parameter,
}

impl Factors {
    pub fn term(&self, x: &Tensor, strength: Strength, cx: &mut Context) -> Result<LowRank> {
        let mask = cx.mask(x, strength.dropout)?;
        Ok(LowRank { a: self.a.operand()?, b: self.b.operand()?, scale: strength.scale, mask })
    }
}

/// A module in the middle of its forward pass.
pub struct Site<'a> {
    pub x: &'a Tensor,
    /// Its output with no adapter.
    pub base: &'a Tensor,
    pub weight: &'a Parameter,
    pub bias: Option<&'a Parameter>,
}

#[derive(Clone, Copy)]
pub struct Strength {
    pub scale: f32,
    /// The rate of dropout on the adapter's input, in training.
    pub dropout: f32,
}

pub(super) type Applied = (Arc<dyn Delta>, Strength);

/// The deltas in force, by module path. One whose scale is 0 is not here, and so costs nothing.
#[derive(Default)]
pub struct Attached(HashMap<Arc<str>, Vec<Applied>>);

impl Attached {
    pub fn add(&mut self, path: &Arc<str>, delta: &Arc<dyn Delta>, strength: Strength) {
        if strength.scale != 0.0 {
            self.0.entry(path.clone()).or_default().push((delta.clone(), strength));
        }
    }

    pub fn at(&self, path: &str) -> &[Applied] {
        self.0.get(path).map_or(&[], Vec::as_slice)
    }

    /// The deltas that a context brings to a module.
    pub(super) fn in_force(cx: &Context, path: &str) -> Vec<Applied> {
        cx.attachment::<Self>().map_or(Vec::new(), |attached| attached.at(path).to_vec())
    }
}

impl Site<'_> {
    /// The base's output plus each delta's difference from it.
    pub(super) fn adapt(&self, deltas: &[Applied], cx: &mut Context) -> Result<Tensor> {
        deltas.iter().try_fold(self.base.clone(), |y, (delta, strength)| {
            let difference = delta.difference(self, *strength, cx)?;
            cx.tape.add(&y, &difference)
        })
    }
}

//! Routers, which weigh or choose the branches of a gate or switch, and halt conditions for loops.
//!
//! The learned ones score their input with a linear layer, after adding to it any named inputs from `using`.

use std::sync::Arc;

use candle_core::{D, DType, Device, Tensor};

use super::{Activation, Linear, StateAdd};
use crate::{
    error::Result,
    graph::{Context, Description, Module, Operation, Reach, Role},
};

/// The linear layer of a learned router or halt condition, which is that module's only child.
struct Scorer {
    linear: Arc<Linear>,
}

impl Scorer {
    fn new(path: impl Into<String>, width: usize, scores: usize) -> Self {
        Self { linear: Arc::new(Linear::new(path, width, scores)) }
    }

    /// The scores of the sum of `x` and the named inputs.
    fn scores(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let sum = StateAdd.forward(x, cx)?;
        // The linear layer runs as child 0 of the module.
        cx.run(0, &*self.linear, &sum)
    }

    /// The description of a module of this kind that gives one value for each score.
    fn describe(&self, kind: &str) -> Description {
        Description::new(kind)
            .widths(self.linear.input_width(), self.linear.output_width())
            .takes_named_inputs()
            .with_role(Role::AddsInputs)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        vec![self.linear.clone()]
    }
}

/// For a gate: each row's weights, which sum to 1.
pub struct SoftmaxRouter {
    scorer: Scorer,
}

impl SoftmaxRouter {
    /// Scores `branches` branches from a stream of this `width`.
    pub fn new(path: impl Into<String>, width: usize, branches: usize) -> Self {
        Self { scorer: Scorer::new(path, width, branches) }
    }
}

impl Module for SoftmaxRouter {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let scores = self.scorer.scores(x, cx)?;
        let weights = candle_nn::ops::softmax(&scores.to_dtype(DType::F32)?, D::Minus1)?;
        Ok(weights.to_dtype(scores.dtype())?)
    }

    fn describe(&self) -> Description {
        self.scorer.describe("SoftmaxRouter").with_operation(Operation::SoftmaxRouter)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.scorer.children()
    }
}

/// For a gate: each row's weights, each between 0 and 1 by itself.
pub struct SigmoidRouter {
    scorer: Scorer,
}

impl SigmoidRouter {
    /// Scores `branches` branches from a stream of this `width`.
    pub fn new(path: impl Into<String>, width: usize, branches: usize) -> Self {
        Self { scorer: Scorer::new(path, width, branches) }
    }
}

impl Module for SigmoidRouter {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let scores = self.scorer.scores(x, cx)?;
        // `None` means that no second tensor multiplies the result, as one does in a gated MLP.
        cx.tape.activate(Activation::Sigmoid, &scores, None)
    }

    fn describe(&self) -> Description {
        self.scorer.describe("SigmoidRouter").with_operation(Operation::SigmoidRouter)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.scorer.children()
    }
}

/// For a switch: the branch with the highest mean score over all rows. No gradient passes through the choice.
pub struct ArgmaxRouter {
    scorer: Scorer,
}

impl ArgmaxRouter {
    /// Scores `branches` branches from a stream of this `width`.
    pub fn new(path: impl Into<String>, width: usize, branches: usize) -> Self {
        Self { scorer: Scorer::new(path, width, branches) }
    }
}

impl Module for ArgmaxRouter {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let scores = self.scorer.scores(x, cx)?;
        let branches = scores.dim(D::Minus1)?;
        let mean_scores = scores.reshape(((), branches))?.mean(0)?;
        Ok(mean_scores.argmax_keepdim(0)?)
    }

    fn describe(&self) -> Description {
        self.scorer
            .describe("ArgmaxRouter")
            .with_output_width(1)
            .with_reach(Reach::Batch)
            .with_operation(Operation::ArgmaxRouter)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.scorer.children()
    }
}

/// For a loop: halts when the mean over all rows of a linear score is above 0. No gradient passes through that.
pub struct LearnedHalt {
    scorer: Scorer,
}

impl LearnedHalt {
    /// Scores a stream of this `width`.
    pub fn new(path: impl Into<String>, width: usize) -> Self {
        Self { scorer: Scorer::new(path, width, 1) }
    }
}

impl Module for LearnedHalt {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let scores = self.scorer.scores(x, cx)?;
        Ok(scores.mean_all()?)
    }

    fn describe(&self) -> Description {
        self.scorer.describe("LearnedHalt").with_reach(Reach::Batch).with_operation(Operation::LearnedHalt)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        self.scorer.children()
    }
}

/// For a switch: always the same branch.
pub struct FixedRouter {
    branch: usize,
}

impl FixedRouter {
    /// Branches count from 0.
    pub fn new(branch: usize) -> Self {
        Self { branch }
    }
}

impl Module for FixedRouter {
    fn forward(&self, _: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok(Tensor::new(&[self.branch as f32], &Device::Cpu)?)
    }

    fn describe(&self) -> Description {
        Description::new("FixedRouter")
            .detail(format!("always branch {}", self.branch))
            .with_output_width(1)
            .with_reach(Reach::Nothing)
            .with_operation(Operation::FixedRouter { branch: self.branch })
    }
}

/// For a loop: halts when any value in the stream is above a threshold.
pub struct ThresholdHalt {
    threshold: f64,
}

impl ThresholdHalt {
    /// Halts above `threshold`.
    pub fn new(threshold: f64) -> Self {
        Self { threshold }
    }
}

impl Module for ThresholdHalt {
    fn forward(&self, x: &Tensor, _: &mut Context) -> Result<Tensor> {
        // A loop halts on a result above 0.
        Ok((x.max_all()? - self.threshold)?)
    }

    fn describe(&self) -> Description {
        Description::new("ThresholdHalt")
            .detail(format!("when any value is above {}", self.threshold))
            .with_output_width(1)
            .with_reach(Reach::Batch)
            .with_operation(Operation::ThresholdHalt { threshold: self.threshold })
    }
}

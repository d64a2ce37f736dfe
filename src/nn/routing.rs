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

/// Defines a module that applies a linear layer, and then the given expression to its scores.
macro_rules! linear_scorer {
    ($(#[$doc:meta])* $name:ident, $reach:expr, |$scores:ident, $cx:pat_param| $finish:expr) => {
        $(#[$doc])*
        pub struct $name(Arc<Linear>);

        impl Module for $name {
            fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
                let x = StateAdd.forward(x, cx)?;
                let ($scores, $cx) = (cx.run(0, &*self.0, &x)?, cx);
                Ok($finish)
            }

            fn describe(&self) -> Description {
                let (input, scores) = self.0.widths();
                let output = if $reach == Reach::Batch { 1 } else { scores };
                let description = Description::new(stringify!($name)).widths(input, output).with_reach($reach);
                description.takes_named_inputs().with_role(Role::AddsInputs).with_operation(Operation::$name)
            }

            fn children(&self) -> Vec<Arc<dyn Module>> {
                vec![self.0.clone()]
            }
        }
    };
}

/// Gives each router its constructor.
macro_rules! router_constructors {
    ($($name:ident),*) => {$(
        impl $name {
            /// Scores `branches` branches from a stream of this `width`.
            pub fn new(path: impl Into<String>, width: usize, branches: usize) -> Self {
                Self(Arc::new(Linear::new(path, width, branches)))
            }
        }
    )*};
}

linear_scorer! {
    /// For a gate: each row's weights, which sum to 1.
    SoftmaxRouter, Reach::Token, |scores, _|
        candle_nn::ops::softmax(&scores.to_dtype(DType::F32)?, D::Minus1)?.to_dtype(scores.dtype())?
}

linear_scorer! {
    /// For a gate: each row's weights, each between 0 and 1 by itself.
    SigmoidRouter, Reach::Token, |scores, cx| cx.tape.activate(Activation::Sigmoid, &scores, None)?
}

linear_scorer! {
    /// For a switch: the branch with the highest mean score over all rows. No gradient passes through the choice.
    ArgmaxRouter, Reach::Batch, |scores, _| scores.reshape(((), scores.dim(D::Minus1)?))?.mean(0)?.argmax_keepdim(0)?
}

linear_scorer! {
    /// For a loop: halts when the mean over all rows of a linear score is above 0. No gradient passes through that.
    LearnedHalt, Reach::Batch, |scores, _| scores.mean_all()?
}

router_constructors!(SoftmaxRouter, SigmoidRouter, ArgmaxRouter);

impl LearnedHalt {
    /// Scores a stream of this `width`.
    pub fn new(path: impl Into<String>, width: usize) -> Self {
        Self(Arc::new(Linear::new(path, width, 1)))
    }
}

/// For a switch: always the same branch.
pub struct FixedRouter(usize);

impl FixedRouter {
    /// Branches count from 0.
    pub fn new(branch: usize) -> Self {
        Self(branch)
    }
}

impl Module for FixedRouter {
    fn forward(&self, _: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok(Tensor::new(&[self.0 as f32], &Device::Cpu)?)
    }

    fn describe(&self) -> Description {
        Description::new("FixedRouter")
            .detail(format!("always branch {}", self.0))
            .with_output_width(1)
            .with_reach(Reach::Nothing)
            .with_operation(Operation::FixedRouter { branch: self.0 })
    }
}

/// For a loop: halts when any value in the stream is above a threshold.
pub struct ThresholdHalt(f64);

impl ThresholdHalt {
    /// Halts above `threshold`.
    pub fn new(threshold: f64) -> Self {
        Self(threshold)
    }
}

impl Module for ThresholdHalt {
    fn forward(&self, x: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok((x.max_all()? - self.0)?)
    }

    fn describe(&self) -> Description {
        Description::new("ThresholdHalt")
            .detail(format!("when any value is above {}", self.0))
            .with_output_width(1)
            .with_reach(Reach::Batch)
            .with_operation(Operation::ThresholdHalt { threshold: self.0 })
    }
}

//! The depthwise causal convolution that every recurrent layer has, and LFM2's gated short convolution.

use std::sync::{Arc, OnceLock};

use candle_core::Tensor;

use super::{Linear, split::split};
use crate::{
    error::Result,
    graph::{Context, Description, Init, Module, Operation, Parameter, Reach},
    ops::get_or_try_init,
    random::Key,
};

/// Each channel of `[tokens, channels]` is a weighted sum of that channel in the last few tokens. Its weights are frozen.
pub struct CausalConv {
    path: String,
    /// `[channels, 1, size]`, as PyTorch stores it.
    weight: Parameter,
    bias: Option<Parameter>,
    /// The weight as `[size, channels]`, made at the first use.
    taps: OnceLock<Tensor>,
}

impl CausalConv {
    pub fn new(path: String, channels: usize, size: usize, has_bias: bool) -> Self {
        let weight = Parameter::new(format!("{path}.weight"), &[channels, 1, size], Init::Constant(0.0));
        let bias = has_bias.then(|| Parameter::new(format!("{path}.bias"), &[channels], Init::Constant(0.0)));
        Self { path, weight, bias, taps: OnceLock::new() }
    }

    /// The weight as `[size, channels]`.
    fn transposed_weight(&self) -> Result<Tensor> {
        Ok(self.weight.values()?.squeeze(1)?.t()?.contiguous()?)
    }
}

impl Module for CausalConv {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let taps = get_or_try_init(&self.taps, || self.transposed_weight())?;
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        cx.convolve(x, taps, bias.as_ref())
    }

    fn describe(&self) -> Description {
        let channels = self.weight.shape()[0];
        let size = self.weight.shape()[2];
        Description::new("CausalConv")
            .path(&self.path)
            .detail(format!("kernel size {size}"))
            .widths(channels, channels)
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Named("CausalConv", Key::default()))
    }

    fn parameters(&self) -> Vec<Parameter> {
        let mut parameters = vec![self.weight.clone()];
        if let Some(bias) = &self.bias {
            parameters.push(bias.clone());
        }
        parameters
    }
}

/// LFM2's gated short convolution: output(C ⊙ conv(B ⊙ u)), where the input layer gives B, C and u side by side.
pub struct ShortConv {
    pub path: String,
    pub input: Arc<Linear>,
    pub conv: Arc<CausalConv>,
    pub output: Arc<Linear>,
}

impl Module for ShortConv {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let projected = cx.run(0, &*self.input, x)?;
        let [b, c, u] = split(&projected, [self.output.input_width(); 3], cx)?;

        let gated_input = cx.tape.multiply(&b, &u)?;
        let convolved = cx.run(1, &*self.conv, &gated_input)?;
        let gated = cx.tape.multiply(&c, &convolved)?;
        cx.run(2, &*self.output, &gated)
    }

    fn describe(&self) -> Description {
        // It saves six widths: its input, B, C, u, the convolution's result and the output layer's input.
        let width = self.input.input_width();
        Description::new("ShortConv")
            .path(&self.path)
            .widths(width, width)
            .with_saved_activations(6 * width)
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Named("ShortConv", Key::default()))
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        vec![self.input.clone(), self.conv.clone(), self.output.clone()]
    }
}

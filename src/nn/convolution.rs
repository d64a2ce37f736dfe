//! The depthwise causal convolution that every recurrent layer has, and LFM2's gated short convolution.

use std::sync::{Arc, OnceLock};

use candle_core::Tensor;

use super::Linear;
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
        let parameter = |name, shape: &[usize]| Parameter::new(format!("{path}.{name}"), shape, Init::Constant(0.0));
        let (weight, bias) =
            (parameter("weight", &[channels, 1, size]), has_bias.then(|| parameter("bias", &[channels])));
        Self { path, weight, bias, taps: OnceLock::new() }
    }
}

impl Module for CausalConv {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let transposed = || -> Result<_> { Ok(self.weight.values()?.squeeze(1)?.t()?.contiguous()?) };
        let taps = get_or_try_init(&self.taps, transposed)?;
        let bias = self.bias.as_ref().map(Parameter::operand).transpose()?;
        cx.convolve(x, taps, bias.as_ref())
    }

    fn describe(&self) -> Description {
        let shape = self.weight.shape();
        Description::new("CausalConv")
            .path(&self.path)
            .detail(format!("kernel size {}", shape[2]))
            .widths(shape[0], shape[0])
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Named("CausalConv", Key::default()))
    }

    fn parameters(&self) -> Vec<Parameter> {
        std::iter::once(self.weight.clone()).chain(self.bias.clone()).collect()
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
        let parts = cx.tape.split(&projected, &[self.output.widths().0; 3])?;
        let gated = cx.tape.multiply(&parts[0], &parts[2])?;
        let convolved = cx.run(1, &*self.conv, &gated)?;
        let gated = cx.tape.multiply(&parts[1], &convolved)?;
        cx.run(2, &*self.output, &gated)
    }

    fn describe(&self) -> Description {
        let width = self.input.widths().0;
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

//! The gated delta net and Mamba2. Each projects its input, convolves it, runs the scan, and gates and normalises that.
//!
//! Their linear layers are child modules, so adapters attach to them by their paths. All their other weights are frozen.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Activation, CausalConv, Linear, Norm, norm::FixedNorm};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Init, Module, Operation, Parameter, Reach, hash_of},
    ops::{Scan, ScanHeads, StepWeights},
};

/// What the two layers have in common.
struct Recurrence {
    path: String,
    width: usize,
    heads: ScanHeads,
    activation: Activation,
    conv: Arc<CausalConv>,
    output: Arc<Linear>,
    /// `A_log` in checkpoints.
    log_rate: Parameter,
    /// `dt_bias` in checkpoints.
    step_bias: Parameter,
    step_limits: (f32, f32),
}

/// The sizes and settings that both layers are built from.
pub struct RecurrentSpec {
    pub path: String,
    pub width: usize,
    pub heads: ScanHeads,
    pub conv_size: usize,
    /// What follows the convolution.
    pub activation: Activation,
    pub epsilon: f32,
}

impl Recurrence {
    fn new(spec: &RecurrentSpec, [conv_bias, output_bias]: [bool; 2], step_limits: (f32, f32)) -> Result<Self> {
        let &RecurrentSpec { ref path, width, heads, conv_size, activation, .. } = spec;
        if !heads.value.is_multiple_of(heads.key) {
            bail!("{} value heads cannot share {} key heads evenly", heads.value, heads.key);
        }
        let (keys, values) = (heads.key * heads.key_size, heads.value * heads.value_size);
        let by_head = |name| Parameter::new(format!("{path}.{name}"), &[heads.value], Init::Constant(0.0));
        Ok(Self {
            conv: CausalConv::new(format!("{path}.conv1d"), 2 * keys + values, conv_size, conv_bias).into(),
            output: Linear::new(format!("{path}.out_proj"), values, width).bias(output_bias).into(),
            log_rate: by_head("A_log"),
            step_bias: by_head("dt_bias"),
            path: path.clone(),
            width,
            heads,
            activation,
            step_limits,
        })
    }

    /// The widths of all the key heads, and of all the value heads.
    fn widths(&self) -> (usize, usize) {
        (self.heads.key * self.heads.key_size, self.heads.value * self.heads.value_size)
    }

    /// Runs the convolution as the child with this index, and cuts its activated result into parts.
    fn convolve(&self, child: usize, x: &Tensor, widths: [usize; 3], cx: &mut Context) -> Result<Vec<Tensor>> {
        let convolved = cx.run(child, &*self.conv, x)?;
        let activated = cx.tape.activate(self.activation, &convolved, None)?;
        cx.tape.split(&activated, &widths)
    }

    /// The scan of q, k and v, with the steps that the projections `a` and `b` give.
    fn scan(
        &self,
        [q, k, v]: [Tensor; 3],
        (a, b): (&Tensor, Option<&Tensor>),
        skip: Option<Tensor>,
        cx: &mut Context,
    ) -> Result<Tensor> {
        let weights = StepWeights {
            log_rate: self.log_rate.operand()?,
            bias: self.step_bias.operand()?,
            limits: self.step_limits,
        };
        let [g, beta] = cx.tape.scan_steps(a, b, weights)?;
        cx.scan(Scan { heads: self.heads, inputs: [q, k, v, g, beta], skip })
    }

    /// `name` is its kind in the stored hashes. It saves `normed_keys` widths of the keys besides the usual activations.
    fn describe(&self, name: &'static str, normed_keys: usize, epsilon: f32) -> Description {
        let (ScanHeads { key, value, key_size, value_size, .. }, (keys, values)) = (self.heads, self.widths());
        let settings = hash_of([key as f32, key_size as f32, self.step_limits.0, self.step_limits.1, epsilon]);
        Description::new(name)
            .path(&self.path)
            .detail(format!("{value} heads, state {key_size} × {value_size}"))
            .widths(self.width, self.width)
            .with_saved_activations(self.width + (4 + normed_keys) * keys + 6 * values)
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Named(name, settings.named(self.activation.name())))
    }
}

/// Qwen3.5's linear attention: output(norm(scan(q, k, v)) ⊙ silu(z)), under the delta rule and with L2-normalised q and k.
pub struct GatedDeltaNet {
    shared: Recurrence,
    /// Those of q, k and v together, of z, of b and of a.
    projections: [Arc<Linear>; 4],
    /// The L2 norms of q and of k.
    qk_norms: [FixedNorm; 2],
    /// It is over each value head.
    norm: Arc<Norm>,
}

impl GatedDeltaNet {
    pub fn heads(&self) -> ScanHeads {
        self.shared.heads
    }

    pub fn new(spec: RecurrentSpec) -> Result<Self> {
        const EPSILON: f32 = 1e-6;
        let shared = Recurrence::new(&spec, [false; 2], (0.0, f32::INFINITY))?;
        let (RecurrentSpec { path, width, heads, epsilon, .. }, (keys, values)) = (spec, shared.widths());
        let projections = [("qkv", 2 * keys + values), ("z", values), ("b", heads.value), ("a", heads.value)]
            .map(|(name, output)| Linear::new(format!("{path}.in_proj_{name}"), width, output).bias(false).into());
        let qk_norms = [(heads.key_size as f32).sqrt().recip(), 1.0]
            .map(|length| FixedNorm::to_length(heads.key_size, EPSILON, length));
        Ok(Self {
            shared,
            projections,
            qk_norms,
            norm: Norm::rms(format!("{path}.norm"), heads.value_size, epsilon).into(),
        })
    }
}

impl Module for GatedDeltaNet {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let (keys, values) = self.shared.widths();
        let projected = Linear::forward_all(&self.projections, x, cx)?;
        let qkv = self.shared.convolve(4, &projected[0], [keys, keys, values], cx)?;
        let qkv = [self.qk_norms[0].apply(&qkv[0], cx)?, self.qk_norms[1].apply(&qkv[1], cx)?, qkv[2].clone()];
        let y = self.shared.scan(qkv, (&projected[3], Some(&projected[2])), None, cx)?;
        let normed = cx.run(5, &*self.norm, &y)?;
        let gated = cx.tape.activate(Activation::Silu, &projected[1], Some(&normed))?;
        cx.run(6, &*self.shared.output, &gated)
    }

    fn describe(&self) -> Description {
        self.shared.describe("GatedDeltaNet", 2, 0.0).with_recomputable(self.shared.widths().1)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        let others: [Arc<dyn Module>; 3] = [self.shared.conv.clone(), self.norm.clone(), self.shared.output.clone()];
        self.projections.iter().map(|linear| linear.clone() as Arc<dyn Module>).chain(others).collect()
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.shared.log_rate.clone(), self.shared.step_bias.clone()]
    }
}

/// output(norm(scan(C, B, x) ⊙ silu(z))), where the input layer gives z, x, B, C and the steps side by side. A group of B
/// and C is a key head, and the norm is over each group.
pub struct Mamba2 {
    shared: Recurrence,
    input: Arc<Linear>,
    /// `D` in checkpoints.
    skip: Parameter,
    group_norm: FixedNorm,
    gain: Parameter,
}

impl Mamba2 {
    pub fn heads(&self) -> ScanHeads {
        self.shared.heads
    }

    /// `biases` says whether the convolution has one, and whether the linear layers do.
    pub fn new(spec: RecurrentSpec, biases: [bool; 2], step_limits: (f32, f32)) -> Result<Self> {
        let shared = Recurrence::new(&spec, biases, step_limits)?;
        let (RecurrentSpec { path, width, heads, epsilon, .. }, (keys, values)) = (spec, shared.widths());
        Ok(Self {
            input: Linear::new(format!("{path}.in_proj"), width, 2 * (keys + values) + heads.value)
                .bias(biases[1])
                .into(),
            skip: Parameter::new(format!("{path}.D"), &[heads.value], Init::Constant(1.0)),
            group_norm: FixedNorm::rms(values / heads.key, epsilon),
            gain: Parameter::new(format!("{path}.norm.weight"), &[values], Init::Constant(1.0)),
            shared,
        })
    }
}

impl Module for Mamba2 {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let ((keys, values), heads) = (self.shared.widths(), self.shared.heads);
        let projected = cx.run(0, &*self.input, x)?;
        let parts = cx.tape.split(&projected, &[values, values + 2 * keys, heads.value])?;
        let xbc = self.shared.convolve(1, &parts[1], [values, keys, keys], cx)?;
        let qkv = [2, 1, 0].map(|index| xbc[index].clone());
        let y = self.shared.scan(qkv, (&parts[2], None), Some(self.skip.operand()?), cx)?;
        let gated = cx.tape.activate(Activation::Silu, &parts[0], Some(&y))?;
        let normed = self.group_norm.apply_with_gain(&gated, self.gain.operand()?, cx)?;
        cx.run(2, &*self.shared.output, &normed)
    }

    fn describe(&self) -> Description {
        self.shared.describe("Mamba2", 0, self.group_norm.epsilon)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        vec![self.input.clone(), self.shared.conv.clone(), self.shared.output.clone()]
    }

    fn parameters(&self) -> Vec<Parameter> {
        [&self.shared.log_rate, &self.shared.step_bias, &self.skip, &self.gain].map(Parameter::clone).into()
    }
}

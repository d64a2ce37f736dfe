//! The gated delta net and Mamba2. Each projects its input, convolves it, runs the scan, and gates and normalises that.
//!
//! Their linear layers are child modules, so adapters attach to them by their paths. All their other weights are frozen.
//!
//! `scan.rs` of the operations' crate has the formulas. Each value head keeps a state, into which a token writes its
//! key k and value v with a strength β, and which its query q reads. The projection a gives the token's step, which
//! sets how much the state decays. β comes from the projection b, or is the step itself. z gates the result.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Activation, CausalConv, Linear, Norm, norm::FixedNorm, split::split};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Init, Module, Operation, Parameter, Reach, hash_of},
    ops::{Scan, ScanHeads, StepWeights},
};

/// What the two layers have in common.
struct Recurrence {
    path: String,
    width: usize,
    /// The width of all the key heads together.
    key_width: usize,
    /// The width of all the value heads together.
    value_width: usize,
    heads: ScanHeads,
    activation: Activation,
    conv: Arc<CausalConv>,
    output: Arc<Linear>,
    /// `A_log` in checkpoints, `[value heads]`. At each token the state decays by exp(−exp(`A_log`)·step).
    log_rate: Parameter,
    /// `dt_bias` in checkpoints, `[value heads]`. The step is softplus(a + `dt_bias`), within the limits.
    step_bias: Parameter,
    step_limits: StepLimits,
}

/// The least and the greatest step.
#[derive(Clone, Copy)]
pub struct StepLimits {
    pub least: f32,
    pub greatest: f32,
}

impl StepLimits {
    pub const NONE: Self = Self { least: 0.0, greatest: f32::INFINITY };
}

/// Which of the parts of a recurrent layer have a bias.
#[derive(Clone, Copy)]
pub struct RecurrentBiases {
    pub conv: bool,
    pub linear: bool,
}

/// What a scan reads, each with a row for each token.
struct ScanInputs {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    /// The projection that the steps come from.
    a: Tensor,
    /// The projection that the delta rule's β comes from.
    b: Option<Tensor>,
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
    fn new(spec: &RecurrentSpec, biases: RecurrentBiases, step_limits: StepLimits) -> Result<Self> {
        let path = &spec.path;
        let heads = spec.heads;
        if !heads.value.is_multiple_of(heads.key) {
            bail!("{} value heads cannot share {} key heads evenly", heads.value, heads.key);
        }

        let key_width = heads.key * heads.key_size;
        let value_width = heads.value * heads.value_size;
        let conv = CausalConv::new(format!("{path}.conv1d"), 2 * key_width + value_width, spec.conv_size, biases.conv);
        let output = Linear::new(format!("{path}.out_proj"), value_width, spec.width).bias(biases.linear);

        Ok(Self {
            path: path.clone(),
            width: spec.width,
            key_width,
            value_width,
            heads,
            activation: spec.activation,
            conv: Arc::new(conv),
            output: Arc::new(output),
            log_rate: Parameter::new(format!("{path}.A_log"), &[heads.value], Init::Constant(0.0)),
            step_bias: Parameter::new(format!("{path}.dt_bias"), &[heads.value], Init::Constant(0.0)),
            step_limits,
        })
    }

    /// Runs the convolution as the child with this index, and cuts its activated result into parts.
    fn convolve(&self, child: usize, x: &Tensor, widths: [usize; 3], cx: &mut Context) -> Result<[Tensor; 3]> {
        let convolved = cx.run(child, &*self.conv, x)?;
        let activated = cx.tape.activate(self.activation, &convolved, None)?;
        split(&activated, widths, cx)
    }

    /// The scan of the queries, keys and values, with the steps that the projections `a` and `b` give. `skip` is each
    /// value head's factor for adding its values to the result.
    fn scan(&self, inputs: ScanInputs, skip: Option<Tensor>, cx: &mut Context) -> Result<Tensor> {
        let ScanInputs { queries, keys, values, a, b } = inputs;
        let weights = StepWeights {
            log_rate: self.log_rate.operand()?,
            bias: self.step_bias.operand()?,
            limits: (self.step_limits.least, self.step_limits.greatest),
        };

        let [log_decay, beta] = cx.tape.scan_steps(&a, b.as_ref(), weights)?;
        cx.scan(Scan { heads: self.heads, inputs: [queries, keys, values, log_decay, beta], skip })
    }

    /// `name` is its kind in the stored hashes. `key_norms` is how many norms it applies to queries and keys, each of
    /// which saves one more `key_width` for the backward pass.
    fn describe(&self, name: &'static str, key_norms: usize, epsilon: f32) -> Description {
        let ScanHeads { key, value, key_size, value_size, .. } = self.heads;
        let StepLimits { least: least_step, greatest: greatest_step } = self.step_limits;
        let settings = hash_of([key as f32, key_size as f32, least_step, greatest_step, epsilon]);

        let for_projections = self.width;
        // The convolution's result and the scan's inputs each have q, k and v.
        let for_convolution_and_scan = 2 * (2 * self.key_width + self.value_width);
        let for_key_norms = key_norms * self.key_width;
        // The gate, the norm and the output layer keep four tensors as wide as v.
        let for_output = 4 * self.value_width;
        let saved_activations = for_projections + for_convolution_and_scan + for_key_norms + for_output;

        Description::new(name)
            .path(&self.path)
            .detail(format!("{value} heads, state {key_size} × {value_size}"))
            .widths(self.width, self.width)
            .with_saved_activations(saved_activations)
            .with_reach(Reach::Earlier)
            .with_operation(Operation::Named(name, settings.named(self.activation.name())))
    }
}

/// Qwen3.5's linear attention: output(norm(scan(q, k, v)) ⊙ silu(z)), under the delta rule and with L2-normalised q and k.
pub struct GatedDeltaNet {
    recurrence: Recurrence,
    /// Those of q, k and v together, of z, of b and of a.
    projections: [Arc<Linear>; 4],
    query_norm: FixedNorm,
    key_norm: FixedNorm,
    /// It is over each value head.
    norm: Arc<Norm>,
}

impl GatedDeltaNet {
    // The indices of the children that follow the four projections.
    const CONV: usize = 4;
    const NORM: usize = 5;
    const OUTPUT: usize = 6;

    pub fn heads(&self) -> ScanHeads {
        self.recurrence.heads
    }

    pub fn new(spec: RecurrentSpec) -> Result<Self> {
        const L2_EPSILON: f32 = 1e-6;

        let recurrence = Recurrence::new(&spec, RecurrentBiases { conv: false, linear: false }, StepLimits::NONE)?;
        let RecurrentSpec { path, width, heads, epsilon, .. } = spec;

        let projection = |name, output| Linear::new(format!("{path}.in_proj_{name}"), width, output).bias(false);
        let projections = [
            Arc::new(projection("qkv", 2 * recurrence.key_width + recurrence.value_width)),
            Arc::new(projection("z", recurrence.value_width)),
            Arc::new(projection("b", heads.value)),
            Arc::new(projection("a", heads.value)),
        ];
        // The scan has no scale of its own, so attention's 1 / √size goes into the length of the queries.
        let query_length = (heads.key_size as f32).sqrt().recip();

        Ok(Self {
            recurrence,
            projections,
            query_norm: FixedNorm::to_length(heads.key_size, L2_EPSILON, query_length),
            key_norm: FixedNorm::to_length(heads.key_size, L2_EPSILON, 1.0),
            norm: Arc::new(Norm::rms(format!("{path}.norm"), heads.value_size, epsilon)),
        })
    }
}

impl Module for GatedDeltaNet {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let Recurrence { key_width, value_width, .. } = self.recurrence;

        let projected = Linear::forward_all(&self.projections, x, cx)?;
        let qkv = &projected[0];
        let z = &projected[1];
        let b = &projected[2];
        let a = &projected[3];

        let [queries, keys, values] =
            self.recurrence.convolve(Self::CONV, qkv, [key_width, key_width, value_width], cx)?;
        let inputs = ScanInputs {
            queries: self.query_norm.apply(&queries, cx)?,
            keys: self.key_norm.apply(&keys, cx)?,
            values,
            a: a.clone(),
            b: Some(b.clone()),
        };
        let y = self.recurrence.scan(inputs, None, cx)?;

        let normed = cx.run(Self::NORM, &*self.norm, &y)?;
        let gated = cx.tape.activate(Activation::Silu, z, Some(&normed))?;
        cx.run(Self::OUTPUT, &*self.recurrence.output, &gated)
    }

    fn describe(&self) -> Description {
        let key_norms = 2;
        // Its output norm is a child, whose own hash has the ε.
        let epsilon = 0.0;
        // Of the values that it saves for each token, a backend may compute one `value_width` again instead.
        self.recurrence.describe("GatedDeltaNet", key_norms, epsilon).with_recomputable(self.recurrence.value_width)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        let mut children: Vec<Arc<dyn Module>> = Vec::new();
        for projection in &self.projections {
            children.push(projection.clone());
        }
        children.push(self.recurrence.conv.clone());
        children.push(self.norm.clone());
        children.push(self.recurrence.output.clone());
        children
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.recurrence.log_rate.clone(), self.recurrence.step_bias.clone()]
    }
}

/// output(norm(scan(C, B, x) ⊙ silu(z))), where the input layer gives z, x, B, C and the steps side by side. A group of B
/// and C is a key head, and the norm is over each group.
pub struct Mamba2 {
    recurrence: Recurrence,
    input: Arc<Linear>,
    /// `D` in checkpoints, `[value heads]`: the factor by which each head's values are added to the scan's output.
    skip: Parameter,
    group_norm: FixedNorm,
    /// The norm's weight, `[value width]`.
    gain: Parameter,
}

impl Mamba2 {
    // The indices of its children.
    const INPUT: usize = 0;
    const CONV: usize = 1;
    const OUTPUT: usize = 2;

    pub fn heads(&self) -> ScanHeads {
        self.recurrence.heads
    }

    pub fn new(spec: RecurrentSpec, biases: RecurrentBiases, step_limits: StepLimits) -> Result<Self> {
        let recurrence = Recurrence::new(&spec, biases, step_limits)?;
        let RecurrentSpec { path, width, heads, epsilon, .. } = spec;

        // z and x are as wide as the values, B and C as the keys, and each value head has a step.
        let projected_width = 2 * (recurrence.key_width + recurrence.value_width) + heads.value;
        let input = Linear::new(format!("{path}.in_proj"), width, projected_width).bias(biases.linear);

        Ok(Self {
            input: Arc::new(input),
            skip: Parameter::new(format!("{path}.D"), &[heads.value], Init::Constant(1.0)),
            group_norm: FixedNorm::rms(recurrence.value_width / heads.key, epsilon),
            gain: Parameter::new(format!("{path}.norm.weight"), &[recurrence.value_width], Init::Constant(1.0)),
            recurrence,
        })
    }
}

impl Module for Mamba2 {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let Recurrence { key_width, value_width, heads, .. } = self.recurrence;

        let projected = cx.run(Self::INPUT, &*self.input, x)?;
        let [z, xbc, steps] = split(&projected, [value_width, value_width + 2 * key_width, heads.value], cx)?;

        // Mamba's x, B and C are the scan's values, keys and queries.
        let [values, keys, queries] =
            self.recurrence.convolve(Self::CONV, &xbc, [value_width, key_width, key_width], cx)?;
        let inputs = ScanInputs { queries, keys, values, a: steps, b: None };
        let y = self.recurrence.scan(inputs, Some(self.skip.operand()?), cx)?;

        let gated = cx.tape.activate(Activation::Silu, &z, Some(&y))?;
        let normed = self.group_norm.apply_with_gain(&gated, self.gain.operand()?, cx)?;
        cx.run(Self::OUTPUT, &*self.recurrence.output, &normed)
    }

    fn describe(&self) -> Description {
        let key_norms = 0;
        self.recurrence.describe("Mamba2", key_norms, self.group_norm.epsilon)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        vec![self.input.clone(), self.recurrence.conv.clone(), self.recurrence.output.clone()]
    }

    fn parameters(&self) -> Vec<Parameter> {
        vec![self.recurrence.log_rate.clone(), self.recurrence.step_bias.clone(), self.skip.clone(), self.gain.clone()]
    }
}

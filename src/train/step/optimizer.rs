//! AdamW with gradient clipping over one flat f32 buffer, so that the number of kernel calls does not grow with the
//! model.
//!
//! The parameters are views of that buffer, and the backward pass adds their gradients to views of a second one. A step
//! therefore copies nothing before or after its update.

use candle_core::{Tensor, Var};

use crate::{
    config::TrainConfig,
    error::Result,
    graph::Parameter,
    ops::{AdamStep, Compute, Gradients, Moments},
};

/// The AdamW optimiser, which owns the values of all trained parameters.
pub struct Optimizer {
    /// The trained parameters in buffer order: by group, and in a group those with weight decay first.
    pub parameters: Vec<Parameter>,
    groups: Vec<Group>,
    /// The values and Adam's two moments, each a flat `[values]` tensor.
    state: Moments,
    /// The number of updates applied, for Adam's bias correction. Skipped steps do not count.
    pub updates: usize,
    compute: Compute,
}

/// A parameter group: a contiguous range of the buffer that has one learning rate. There are two only with LoRA+.
struct Group {
    start: usize,
    length: usize,
    /// How many values at its start have weight decay.
    decayed: usize,
    /// What the schedule's learning rate is multiplied by for this group.
    rate_factor: f64,
}

impl Group {
    /// This group's part of a flat `[values]` tensor.
    fn part_of(&self, flat: &Tensor) -> Result<Tensor> {
        Ok(flat.narrow(0, self.start, self.length)?)
    }
}

/// A step's gradients while they are being summed.
pub struct StepGradients {
    pub sums: Gradients,
    /// The `[values]` buffer, to whose views `sums` adds the parameters' gradients.
    flat: Tensor,
}

/// Whether weight decay applies. It does to matrices and DoRA's magnitudes, and not to biases and norms.
fn decays(parameter: &Parameter) -> bool {
    parameter.shape().len() > 1 || parameter.name().ends_with("lora_magnitude_vector")
}

/// LoRA+'s `ratio`, if it applies to this parameter. As in PEFT, it does to B matrices and to vectors.
fn lora_plus_factor(parameter: &Parameter, ratio: Option<f64>) -> Option<f64> {
    let learns_faster = parameter.name().contains("lora_B") || parameter.shape().len() == 1;
    if learns_faster { ratio } else { None }
}

/// The key by which parameters are sorted into the buffer. The first field counts most, and `false` comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BufferOrder {
    /// This makes each group one range of the buffer.
    has_lora_plus_factor: bool,
    /// This puts a group's decayed values first, so that the kernel needs only their number.
    is_exempt_from_decay: bool,
}

/// The groups of parameters that are in buffer order.
fn groups_of(parameters: &[Parameter], ratio: Option<f64>) -> Vec<Group> {
    let mut groups = Vec::new();
    let mut start = 0;
    for members in parameters.chunk_by(|a, b| lora_plus_factor(a, ratio) == lora_plus_factor(b, ratio)) {
        let length = members.iter().map(Parameter::count).sum();
        let decayed = members.iter().filter(|parameter| decays(parameter)).map(Parameter::count).sum();
        let rate_factor = lora_plus_factor(&members[0], ratio).unwrap_or(1.0);
        groups.push(Group { start, length, decayed, rate_factor });
        start += length;
    }
    groups
}

/// What a gradient of this L2 norm is multiplied by, so that its norm is at most `max_norm`. A limit of 0 is none.
fn clip_factor(norm: f64, max_norm: f64) -> f64 {
    /// What PyTorch adds to the norm that it clips by.
    const CLIP_EPSILON: f64 = 1e-6;
    if max_norm > 0.0 { (max_norm / (norm + CLIP_EPSILON)).min(1.0) } else { 1.0 }
}

impl Optimizer {
    /// Moves the parameters' values into one buffer. With LoRA+'s `ratio`, B matrices and vectors get that factor on
    /// their learning rate, as in PEFT.
    pub fn new(mut parameters: Vec<Parameter>, ratio: Option<f64>, compute: &Compute) -> Result<Self> {
        parameters.sort_by_key(|parameter| BufferOrder {
            has_lora_plus_factor: lora_plus_factor(parameter, ratio).is_some(),
            is_exempt_from_decay: !decays(parameter),
        });
        let groups = groups_of(&parameters, ratio);

        // The buffer is a variable, so that the tape wants gradients for its views.
        let buffer = Var::from_tensor(&flat(&parameters, Parameter::values)?)?;
        let values = buffer.as_detached_tensor();
        let state = Moments { first: values.zeros_like()?, second: values.zeros_like()?, values };

        let optimizer = Self { parameters, groups, state, updates: 0, compute: compute.clone() };
        for (parameter, view) in optimizer.parameters.iter().zip(optimizer.views(&buffer)?) {
            parameter.become_view(view);
        }
        Ok(optimizer)
    }

    pub fn state(&self) -> &Moments {
        &self.state
    }

    /// Replaces the values and moments with stored ones, which must be on this optimiser's device.
    pub fn restore(&mut self, Moments { values, first, second }: Moments) -> Result<()> {
        // The values are copied in place, because the parameters are views of this buffer.
        self.state.values.slice_set(&values, 0, 0)?;
        self.state.first = first;
        self.state.second = second;
        self.mark_parameters_changed();
        Ok(())
    }

    fn mark_parameters_changed(&self) {
        for parameter in &self.parameters {
            parameter.mark_changed();
        }
    }

    /// Zeroed gradients, for a step's backward passes to add to.
    pub fn begin_step(&self) -> Result<StepGradients> {
        let mut sums = Gradients::new(&self.compute);
        let flat = self.state.values.zeros_like()?;
        for (parameter, view) in self.parameters.iter().zip(self.views(&flat)?) {
            sums.sum_into(&parameter.operand()?, view);
        }
        Ok(StepGradients { sums, flat })
    }

    /// The flat `[values]` gradient, after adding the gradients that came through plain candle operations. A parameter
    /// that no row reached has zeros.
    pub fn flat_gradient(&self, gradients: &mut StepGradients) -> Result<Tensor> {
        for parameter in &self.parameters {
            // Plain candle code works on a copy of a parameter. The gradient of that copy is added to the gradient of
            // the parameter's view, which is a part of `gradients.flat`.
            if let Some(copy) = parameter.variable_copy() {
                let view = parameter.operand()?;
                gradients.sums.transfer(&copy, &view)?;
            }
        }
        Ok(gradients.flat.clone())
    }

    /// Cuts a flat `[values]` tensor into one view for each parameter, in that parameter's shape.
    fn views(&self, flat: &Tensor) -> Result<Vec<Tensor>> {
        let mut views = Vec::with_capacity(self.parameters.len());
        let mut start = 0;
        for parameter in &self.parameters {
            views.push(flat.narrow(0, start, parameter.count())?.reshape(parameter.shape())?);
            start += parameter.count();
        }
        Ok(views)
    }

    /// Each parameter's name, and its part of a flat tensor.
    pub fn parts(&self, flat: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let names = self.parameters.iter().map(|parameter| parameter.name().to_owned());
        Ok(names.zip(self.views(flat)?).collect())
    }

    /// Clips and applies the gradient `gradient · scale`, whose L2 norm is `norm`. `gradient` is flat, `[values]`.
    pub fn update(
        &mut self,
        gradient: &Tensor,
        scale: f64,
        norm: f64,
        learning_rate: f64,
        config: &TrainConfig,
    ) -> Result<()> {
        self.updates += 1;
        let gradient_scale = scale * clip_factor(norm, config.max_grad_norm);
        let bias_correction1 = 1.0 - config.adam_beta1.powf(self.updates as f64);
        let bias_correction2 = 1.0 - config.adam_beta2.powf(self.updates as f64);

        for group in &self.groups {
            let rate = learning_rate * group.rate_factor;
            let step = AdamStep {
                gradient_scale,
                betas: (config.adam_beta1, config.adam_beta2),
                epsilon: config.adam_epsilon,
                step_size: rate / bias_correction1,
                bias_correction2,
                decay_factor: 1.0 - rate * config.weight_decay,
                decayed: group.decayed,
            };
            let state = Moments {
                values: group.part_of(&self.state.values)?,
                first: group.part_of(&self.state.first)?,
                second: group.part_of(&self.state.second)?,
            };
            self.compute.backend.adamw(&state, &group.part_of(gradient)?, &step)?;
        }

        self.mark_parameters_changed();
        Ok(())
    }
}

/// Flattens and concatenates the tensor that `tensor_of` gives for each parameter. A single tensor is not copied.
pub fn flat(parameters: &[Parameter], mut tensor_of: impl FnMut(&Parameter) -> Result<Tensor>) -> Result<Tensor> {
    let mut parts = Vec::with_capacity(parameters.len());
    for parameter in parameters {
        parts.push(tensor_of(parameter)?.flatten_all()?);
    }
    Ok(Tensor::cat(&parts, 0)?)
}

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
    values: usize,
    /// How many values at its start have weight decay.
    decayed: usize,
    /// What the schedule's learning rate is multiplied by for this group.
    rate_factor: f64,
}

/// A step's gradients while they are being summed.
pub struct StepGradients {
    pub sums: Gradients,
    flat: Tensor,
}

/// Whether weight decay applies. It does to matrices and DoRA's magnitudes, and not to biases and norms.
fn decays(parameter: &Parameter) -> bool {
    parameter.shape().len() > 1 || parameter.name().ends_with("lora_magnitude_vector")
}

impl Optimizer {
    /// Moves the parameters' values into one buffer. With LoRA+'s `ratio`, B matrices and vectors get that factor on
    /// their learning rate, as in PEFT.
    pub fn new(mut parameters: Vec<Parameter>, ratio: Option<f64>, compute: &Compute) -> Result<Self> {
        let factor = |parameter: &Parameter| {
            ratio.filter(|_| parameter.name().contains("lora_B") || parameter.shape().len() == 1)
        };
        parameters.sort_by_key(|parameter| (factor(parameter).is_some(), !decays(parameter)));
        let mut groups = Vec::<Group>::new();
        for members in parameters.chunk_by(|a, b| factor(a) == factor(b)) {
            groups.push(Group {
                start: groups.last().map_or(0, |last| last.start + last.values),
                values: members.iter().map(Parameter::count).sum(),
                decayed: members.iter().filter(|parameter| decays(parameter)).map(Parameter::count).sum(),
                rate_factor: factor(&members[0]).unwrap_or(1.0),
            });
        }
        // The buffer is a variable, so that the tape wants gradients for its views.
        let buffer = Var::from_tensor(&flat(&parameters, Parameter::values)?)?;
        let values = buffer.as_detached_tensor();
        let state = Moments { first: values.zeros_like()?, second: values.zeros_like()?, values };
        let optimizer = Self { parameters, groups, state, updates: 0, compute: compute.clone() };
        for (parameter, view) in optimizer.parameters.iter().zip(optimizer.views(&buffer)) {
            parameter.become_view(view?);
        }
        Ok(optimizer)
    }

    pub fn state(&self) -> &Moments {
        &self.state
    }

    /// Replaces the values and moments with stored ones, which must be on this optimiser's device.
    pub fn restore(&mut self, Moments { values, first, second }: Moments) -> Result<()> {
        self.state.values.slice_set(&values, 0, 0)?;
        (self.state.first, self.state.second) = (first, second);
        self.parameters.iter().for_each(Parameter::mark_changed);
        Ok(())
    }

    /// Zeroed gradients, for a step's backward passes to add to.
    pub fn begin_step(&self) -> Result<StepGradients> {
        let (mut sums, flat) = (Gradients::new(&self.compute), self.state.values.zeros_like()?);
        for (parameter, view) in self.parameters.iter().zip(self.views(&flat)) {
            sums.sum_into(&parameter.operand()?, view?);
        }
        Ok(StepGradients { sums, flat })
    }

    /// The flat `[values]` gradient, after adding the gradients that came through plain candle operations. A parameter
    /// that no row reached has zeros.
    pub fn flat_gradient(&self, gradients: &mut StepGradients) -> Result<Tensor> {
        for parameter in &self.parameters {
            if let Some(variable) = parameter.variable_copy() {
                gradients.sums.transfer(&variable, &parameter.operand()?)?;
            }
        }
        Ok(gradients.flat.clone())
    }

    /// Cuts a flat `[values]` tensor into one view for each parameter, in that parameter's shape.
    fn views<'a>(&'a self, flat: &'a Tensor) -> impl Iterator<Item = candle_core::Result<Tensor>> + 'a {
        self.parameters.iter().scan(0, move |start, parameter| {
            let view = flat.narrow(0, *start, parameter.count()).and_then(|part| part.reshape(parameter.shape()));
            *start += parameter.count();
            Some(view)
        })
    }

    /// Each parameter's name, and its part of a flat tensor.
    pub fn parts(&self, flat: &Tensor) -> Result<Vec<(String, Tensor)>> {
        self.parameters
            .iter()
            .zip(self.views(flat))
            .map(|(parameter, view)| Ok((parameter.name().into(), view?)))
            .collect()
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
        /// What PyTorch adds to the norm that it clips by.
        const CLIP_EPSILON: f64 = 1e-6;
        self.updates += 1;
        let clip =
            if config.max_grad_norm > 0.0 { (config.max_grad_norm / (norm + CLIP_EPSILON)).min(1.0) } else { 1.0 };
        let bias_correction = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        for group in &self.groups {
            let rate = learning_rate * group.rate_factor;
            let step = AdamStep {
                gradient_scale: scale * clip,
                betas: (config.adam_beta1, config.adam_beta2),
                epsilon: config.adam_epsilon,
                step_size: rate / bias_correction(config.adam_beta1),
                bias_correction2: bias_correction(config.adam_beta2),
                decay_factor: 1.0 - rate * config.weight_decay,
                decayed: group.decayed,
            };
            let own = |all: &Tensor| all.narrow(0, group.start, group.values);
            let Moments { values, first, second } = &self.state;
            let state = Moments { values: own(values)?, first: own(first)?, second: own(second)? };
            self.compute.backend.adamw(&state, &own(gradient)?, &step)?;
        }
        self.parameters.iter().for_each(Parameter::mark_changed);
        Ok(())
    }
}

/// Flattens and concatenates the tensor that `values` gives for each parameter. A single tensor is not copied.
pub fn flat(parameters: &[Parameter], mut values: impl FnMut(&Parameter) -> Result<Tensor>) -> Result<Tensor> {
    let parts = parameters.iter().map(|parameter| Ok(values(parameter)?.flatten_all()?)).collect::<Result<Vec<_>>>()?;
    Ok(Tensor::cat(&parts, 0)?)
}

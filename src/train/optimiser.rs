//! AdamW and clipping over one flat f32 buffer, so that their cost in calls does not grow with the model.
//!
//! The parameters are views of that buffer, and the backward pass adds their gradients to views of a second one. So a
//! step gathers nothing before its update, and hands nothing out after it.

use candle_core::{Tensor, Var};

use crate::{
    config::TrainConfig,
    error::Result,
    graph::Parameter,
    ops::{AdamStep, Compute, Gradients, Moments},
};

pub struct Optimiser {
    /// Those that decay come first. Biases and norms do not.
    pub parameters: Vec<Parameter>,
    decayed: usize,
    state: Moments,
    /// Steps that have been applied.
    pub updates: usize,
    compute: Compute,
}

/// A step's gradients while they are being summed.
pub struct StepGradients {
    pub sums: Gradients,
    flat: Tensor,
}

fn decays(parameter: &Parameter) -> bool {
    parameter.shape().len() > 1 || parameter.name().ends_with("lora_magnitude_vector")
}

impl Optimiser {
    /// Moves the parameters' values into one buffer.
    pub fn new(mut parameters: Vec<Parameter>, compute: &Compute) -> Result<Self> {
        parameters.sort_by_key(|parameter| !decays(parameter));
        let decayed = parameters.iter().filter(|parameter| decays(parameter)).map(Parameter::count).sum();
        // The buffer is a variable, so that the tape wants gradients for its views.
        let buffer = Var::from_tensor(&flat(&parameters, Parameter::values)?)?;
        let values = buffer.as_detached_tensor();
        let state = Moments { first: values.zeros_like()?, second: values.zeros_like()?, values };
        let optimiser = Self { parameters, decayed, state, updates: 0, compute: compute.clone() };
        for (parameter, view) in optimiser.parameters.iter().zip(optimiser.views(&buffer)) {
            parameter.become_view(view?);
        }
        Ok(optimiser)
    }

    pub fn state(&self) -> &Moments {
        &self.state
    }

    /// Takes over a stored state, which is on this optimiser's device.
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

    /// The flat gradient, completed with what plain candle code has sent to the parameters' variables. A parameter that
    /// no row reached has zeros.
    pub fn flat_gradient(&self, gradients: &mut StepGradients) -> Result<Tensor> {
        for parameter in &self.parameters {
            if let Some(variable) = parameter.variable_copy() {
                gradients.sums.transfer(&variable, &parameter.operand()?)?;
            }
        }
        Ok(gradients.flat.clone())
    }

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

    /// Applies `gradient · scale`, whose norm is `norm`.
    pub fn update(
        &mut self,
        gradient: &Tensor,
        scale: f64,
        norm: f64,
        learning_rate: f64,
        config: &TrainConfig,
    ) -> Result<()> {
        /// What PyTorch adds to the norm that it clips by.
        const GUARD: f64 = 1e-6;
        self.updates += 1;
        let clip = if config.max_grad_norm > 0.0 { (config.max_grad_norm / (norm + GUARD)).min(1.0) } else { 1.0 };
        let bias_correction = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        let step = AdamStep {
            gradient_scale: scale * clip,
            betas: (config.adam_beta1, config.adam_beta2),
            epsilon: config.adam_epsilon,
            step_size: learning_rate / bias_correction(config.adam_beta1),
            bias_correction2: bias_correction(config.adam_beta2),
            decay_factor: 1.0 - learning_rate * config.weight_decay,
            decayed: self.decayed,
        };
        self.compute.backend.adamw(&self.state, gradient, &step)?;
        self.parameters.iter().for_each(Parameter::mark_changed);
        Ok(())
    }
}

/// One tensor for each parameter, flattened and joined. A lone tensor is not copied.
pub fn flat(parameters: &[Parameter], mut values: impl FnMut(&Parameter) -> Result<Tensor>) -> Result<Tensor> {
    let parts = parameters.iter().map(|parameter| Ok(values(parameter)?.flatten_all()?)).collect::<Result<Vec<_>>>()?;
    Ok(Tensor::cat(&parts, 0)?)
}

//! AdamW and clipping over one flat f32 buffer, so that their cost in calls does not grow with the model.

use candle_core::{DType, Tensor};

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
    pub state: Moments,
    /// Steps that have been applied.
    pub updates: usize,
    compute: Compute,
}

fn decays(parameter: &Parameter) -> bool {
    parameter.shape().len() > 1 || parameter.name().ends_with("lora_magnitude_vector")
}

impl Optimiser {
    pub fn new(mut parameters: Vec<Parameter>, compute: &Compute) -> Result<Self> {
        parameters.sort_by_key(|parameter| !decays(parameter));
        let decayed = parameters.iter().filter(|parameter| decays(parameter)).map(Parameter::count).sum();
        let values = flat(&parameters, |parameter| Ok(parameter.tensor()?.detach()))?;
        let state = Moments { first: values.zeros_like()?, second: values.zeros_like()?, values };
        Ok(Self { parameters, decayed, state, updates: 0, compute: compute.clone() })
    }

    /// The gradients in the buffer's order. A parameter that no row reached has zeros.
    pub fn gather(&self, mut gradients: Gradients) -> Result<Tensor> {
        flat(&self.parameters, |parameter| {
            let tensor = parameter.tensor()?;
            Ok(gradients.take(&tensor).map_or_else(|| tensor.zeros_like(), |found| found.to_dtype(DType::F32))?)
        })
    }

    /// Each parameter's part of a flat tensor.
    pub fn parts(&self, flat: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let mut start = 0;
        let part = |parameter: &Parameter| {
            start += parameter.count();
            Ok((
                parameter.name().into(),
                flat.narrow(0, start - parameter.count(), parameter.count())?.reshape(parameter.shape())?,
            ))
        };
        self.parameters.iter().map(part).collect()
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
        let bias = |beta: f64| 1.0 - beta.powf(self.updates as f64);
        let step = AdamStep {
            gradient_scale: scale * clip,
            betas: (config.adam_beta1, config.adam_beta2),
            epsilon: config.adam_epsilon,
            rate: learning_rate / bias(config.adam_beta1),
            bias: bias(config.adam_beta2),
            keep: 1.0 - learning_rate * config.weight_decay,
            decayed: self.decayed,
        };
        self.compute.kernels().adamw(&mut self.state, gradient, &step)?;
        self.publish()
    }

    /// Gives the modules the buffer's values.
    pub fn publish(&self) -> Result<()> {
        self.parameters
            .iter()
            .zip(self.parts(&self.state.values)?)
            .try_for_each(|(parameter, (_, values))| parameter.set(&values))
    }
}

pub fn flat(parameters: &[Parameter], mut values: impl FnMut(&Parameter) -> Result<Tensor>) -> Result<Tensor> {
    let parts = parameters.iter().map(|parameter| Ok(values(parameter)?.flatten_all()?)).collect::<Result<Vec<_>>>()?;
    // `cat` gives a lone tensor back as it is, and the buffer must not share its storage.
    Ok(if let [only] = &parts[..] { only.force_contiguous()? } else { Tensor::cat(&parts, 0)? })
}

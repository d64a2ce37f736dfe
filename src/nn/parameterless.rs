//! The modules that have no parameters: the identity, activations, dropout, and the sum of named inputs.

use candle_core::Tensor;

use super::{Activation, flatten::as_rows};
use crate::{
    error::{Result, bail},
    graph::{Context, Description, Module, Operation, Role},
    text::quote,
};

/// Gives its input back.
pub struct Identity;

impl Module for Identity {
    fn forward(&self, x: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok(x.clone())
    }

    fn describe(&self) -> Description {
        Description::new("Identity").keeps_shape().with_operation(Operation::Identity)
    }
}

impl Module for Activation {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        cx.tape.activate(*self, x, None)
    }

    fn describe(&self) -> Description {
        Description::new("Activation").detail(self.name()).keeps_shape().with_operation(Operation::Activation(*self))
    }
}

/// In training, zeroes each value with some probability and scales up the rest.
pub struct Dropout {
    rate: f32,
}

impl Dropout {
    /// `rate` is from 0 up to, but not including, 1.
    pub fn new(rate: f32) -> Result<Self> {
        if !(0.0..1.0).contains(&rate) {
            bail!("a dropout rate must be at least 0 and below 1, but is {rate}");
        }
        Ok(Self { rate })
    }
}

impl Module for Dropout {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        as_rows(x, |x| match cx.mask(x, self.rate)? {
            Some(mask) => cx.tape.dropout(x, mask),
            None => Ok(x.clone()),
        })
    }

    fn describe(&self) -> Description {
        Description::new("Dropout")
            .detail(format!("rate {}", self.rate))
            .keeps_shape()
            .with_operation(Operation::Dropout { rate: self.rate })
    }
}

/// Adds to the stream every value that [`using`](crate::graph::FlowBuilder::using) hands it.
pub struct StateAdd;

impl Module for StateAdd {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let inputs: Vec<_> = cx.inputs().map(|(name, value)| (quote(name), value.clone())).collect();

        let mut sum = x.clone();
        for (name, value) in &inputs {
            if value.shape() != x.shape() {
                bail!("cannot add {name} of shape {:?} to an input of shape {:?}", value.dims(), x.dims());
            }
            sum = cx.tape.add(&sum, value)?;
        }
        Ok(sum)
    }

    fn describe(&self) -> Description {
        Description::new("StateAdd")
            .keeps_shape()
            .takes_named_inputs()
            .with_role(Role::AddsInputs)
            .with_operation(Operation::StateAdd)
    }
}

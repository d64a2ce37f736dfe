//! A module that multiplies its input by one frozen number.

use std::sync::OnceLock;

use candle_core::Tensor;

use crate::{
    error::Result,
    graph::{Context, Description, Init, Module, Operation, Parameter, hash_of},
    ops::get_or_try_init,
    random::Key,
};

/// y = factor·x
pub enum Scale {
    Constant(f32),
    /// The factor is in the checkpoint. It is read from the device once.
    Stored {
        parameter: Parameter,
        factor: OnceLock<f32>,
    },
}

impl Scale {
    pub fn stored(name: String) -> Self {
        let parameter = Parameter::new(name, &[1], Init::Constant(1.0));
        Self::Stored { parameter, factor: OnceLock::new() }
    }

    fn factor(&self) -> Result<f32> {
        match self {
            Self::Constant(factor) => Ok(*factor),
            Self::Stored { parameter, factor } => get_or_try_init(factor, || read_factor(parameter)).copied(),
        }
    }
}

fn read_factor(parameter: &Parameter) -> Result<f32> {
    Ok(parameter.values()?.get(0)?.to_scalar()?)
}

impl Module for Scale {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let factor = self.factor()?;
        if factor == 1.0 {
            return Ok(x.clone());
        }
        cx.tape.scale(x, factor)
    }

    fn describe(&self) -> Description {
        let description = Description::new("Scale").keeps_shape();
        match *self {
            Self::Constant(factor) => description
                .detail(format!("times {factor}"))
                .with_operation(Operation::Named("Scale", hash_of([factor]))),
            Self::Stored { .. } => description.with_operation(Operation::Named("Scale", Key::default())),
        }
    }

    fn parameters(&self) -> Vec<Parameter> {
        match self {
            Self::Constant(_) => Vec::new(),
            Self::Stored { parameter, .. } => vec![parameter.clone()],
        }
    }
}

//! A module that multiplies its input by one frozen number.

use std::sync::OnceLock;

use candle_core::Tensor;

use crate::{
    error::Result,
    graph::{Context, Description, Init, Module, Operation, Parameter, hash_of},
    ops::get_or_try_init,
};

/// y = factor·x
pub enum Scale {
    Constant(f32),
    /// The factor is in the checkpoint. It is read from the device once.
    Stored(Parameter, OnceLock<f32>),
}

impl Scale {
    pub fn stored(name: String) -> Self {
        Self::Stored(Parameter::new(name, &[1], Init::Constant(1.0)), OnceLock::new())
    }
}

impl Module for Scale {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let factor = match self {
            Self::Constant(factor) => *factor,
            Self::Stored(parameter, known) => {
                *get_or_try_init(known, || -> Result<f32> { Ok(parameter.values()?.get(0)?.to_scalar()?) })?
            }
        };
        if factor == 1.0 { Ok(x.clone()) } else { cx.tape.scale(x, factor) }
    }

    fn describe(&self) -> Description {
        let constant = if let Self::Constant(factor) = self { Some(*factor) } else { None };
        Description::new("Scale")
            .detail(constant.map(|factor| format!("times {factor}")).unwrap_or_default())
            .keeps_shape()
            .with_operation(Operation::Named("Scale", hash_of(constant)))
    }

    fn parameters(&self) -> Vec<Parameter> {
        if let Self::Stored(parameter, _) = self { vec![parameter.clone()] } else { Vec::new() }
    }
}

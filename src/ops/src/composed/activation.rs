//! Element-wise activations and their derivatives, in plain candle calls.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::sigmoid;

use crate::Activation;

pub fn activate(f: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
    let y = match f {
        Activation::Relu => x.relu(),
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu_erf(),
        Activation::GeluTanh => x.gelu(),
        Activation::Tanh => x.tanh(),
        Activation::Sigmoid => sigmoid(x),
    }?;
    match up {
        Some(up) => y * up,
        None => Ok(y),
    }
}

/// f′(x)
pub fn derivative(f: Activation, x: &Tensor) -> Result<Tensor> {
    let y = activate(f, x, None)?;
    match f {
        Activation::Relu => x.gt(0.0)?.to_dtype(x.dtype()),
        // σ + x·σ·(1 − σ), written with y = x·σ.
        Activation::Silu => &y + (sigmoid(x)? * one_minus(&y)?)?,
        Activation::Gelu => gelu_derivative(x),
        Activation::GeluTanh => gelu_tanh_derivative(x),
        Activation::Tanh => one_minus(&y.sqr()?),
        Activation::Sigmoid => &y * one_minus(&y)?,
    }
}

pub fn one_minus(x: &Tensor) -> Result<Tensor> {
    x.affine(-1.0, 1.0)
}

/// Φ(x) + x·φ(x)
fn gelu_derivative(x: &Tensor) -> Result<Tensor> {
    let cdf = x.affine(0.5f64.sqrt(), 0.0)?.erf()?.affine(0.5, 0.5)?;
    let density = x.sqr()?.affine(-0.5, 0.0)?.exp()?.affine(Activation::NORMAL_PEAK.into(), 0.0)?;
    cdf + (x * density)?
}

/// s·(1 + x·(C + 3D·x²)·(1 − s)), with s = σ(x·(C + D·x²)).
fn gelu_tanh_derivative(x: &Tensor) -> Result<Tensor> {
    // In f32, because x³ overflows f16 from x = 41.
    let x_f32 = x.to_dtype(DType::F32)?;
    let (c, d) = Activation::GELU_TANH;
    let square = x_f32.sqr()?;

    let s = sigmoid(&(&x_f32 * square.affine(d.into(), c.into())?)?)?;
    let inner = (x_f32 * square.affine((3.0 * d).into(), c.into())?)?;
    let bracket = (inner * one_minus(&s)?)?.affine(1.0, 1.0)?;
    (s * bracket)?.to_dtype(x.dtype())
}

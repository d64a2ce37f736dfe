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
    up.map_or(Ok(y.clone()), |up| y * up)
}

/// f′(x)
pub fn derivative(f: Activation, x: &Tensor) -> Result<Tensor> {
    let y = activate(f, x, None)?;
    Ok(match f {
        Activation::Relu => x.gt(0.0)?.to_dtype(x.dtype())?,
        Activation::Silu => (&y + (sigmoid(x)? * y.affine(-1.0, 1.0)?)?)?,
        Activation::Gelu => {
            let below = x.affine(0.5f64.sqrt(), 0.0)?.erf()?.affine(0.5, 0.5)?;
            let density = x.sqr()?.affine(-0.5, 0.0)?.exp()?.affine(Activation::NORMAL_PEAK.into(), 0.0)?;
            (below + (x * density)?)?
        }
        Activation::GeluTanh => {
            // In f32, because x³ overflows f16 from x = 41.
            let x_f32 = x.to_dtype(DType::F32)?;
            let (c, d) = Activation::GELU_TANH;
            let square = x_f32.sqr()?;
            let s = sigmoid(&(&x_f32 * square.affine(d.into(), c.into())?)?)?;
            let inner = (x_f32 * square.affine((3.0 * d).into(), c.into())?)?;
            (&s * (inner * s.affine(-1.0, 1.0)?)?.affine(1.0, 1.0)?)?.to_dtype(x.dtype())?
        }
        Activation::Tanh => y.sqr()?.affine(-1.0, 1.0)?,
        Activation::Sigmoid => (&y * y.affine(-1.0, 1.0)?)?,
    })
}

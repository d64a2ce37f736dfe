//! The CPU kernels that work on one row at a time: norms, RoPE, activations, soft-capping and AdamW. The caller runs
//! rows in parallel.

use super::simd::{dot, exp, sigmoid, sum, sum_pairs, vectorised};
use crate::{Activation, AdamStep, Glu, NormSpec};

/// The row's mean (0 for RMS norm), and 1/√(variance + ε).
#[inline(always)]
fn statistics(x: &[f32], spec: NormSpec) -> (f32, f32) {
    let mean = if spec.centred { sum(x) / x.len() as f32 } else { 0.0 };
    let variance = sum_pairs(x, x, |x, _| (x - mean) * (x - mean)) / x.len() as f32;
    (mean, (variance + spec.epsilon).sqrt().recip())
}

/// y = (x − mean) / √(variance + ε) · weight
pub fn norm(x: &[f32], weight: &[f32], spec: NormSpec, y: &mut [f32]) {
    vectorised!({
        let (mean, factor) = statistics(x, spec);
        y.iter_mut().zip(x).zip(weight).for_each(|((y, x), weight)| *y = (x - mean) * factor * weight);
    });
}

/// With n the normalised x, r the factor that made it, and g = dy·weight: dx = r·(g − n·mean(g·n) − [mean g]).
pub fn norm_backward(x: &[f32], weight: &[f32], spec: NormSpec, dy: &[f32], dx: &mut [f32]) {
    vectorised!({
        let ((mean, factor), count) = (statistics(x, spec), x.len() as f32);
        dx.iter_mut().zip(dy).zip(weight).for_each(|((g, dy), weight)| *g = dy * weight);
        let along = sum_pairs(dx, x, |g, x| g * (x - mean)) * factor * factor / count;
        let shift = if spec.centred { sum(dx) / count } else { 0.0 };
        dx.iter_mut().zip(x).for_each(|(g, x)| *g = factor * (*g - (x - mean) * along - shift));
    });
}

pub fn add_to(sum: &mut [f32], term: &[f32]) {
    vectorised!(sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term));
}

/// Applies the rotary position embedding to each head of one token. `sign` multiplies the sines.
pub fn rope(x: &[f32], head_size: usize, cos: &[f32], sin: &[f32], sign: f32, y: &mut [f32]) {
    let (half, sin) = (cos.len(), &sin[..cos.len()]);
    vectorised!(for (x, y) in x.chunks_exact(head_size).zip(y.chunks_exact_mut(head_size)) {
        y[2 * half..].copy_from_slice(&x[2 * half..]);
        let ((x1, x2), (y1, y2)) = (x.split_at(half), y.split_at_mut(half));
        for i in 0..half {
            let sin = sign * sin[i];
            (y1[i], y2[i]) = (x1[i] * cos[i] - x2[i] * sin, x2[i] * cos[i] + x1[i] * sin);
        }
    });
}

/// Runs `$body` with `$value_and_derivative` bound to the activation `$f`. The body is compiled once for each
/// activation, so that its loop has no branch on `$f`.
macro_rules! with_activation {
    ($f:expr, $value_and_derivative:ident => $body:expr) => {
        with_activation!(@ $f, $value_and_derivative, $body, Relu Silu Gelu GeluTanh Tanh Sigmoid)
    };
    (@ $f:expr, $value_and_derivative:ident, $body:expr, $($name:ident)*) => {
        match $f {
            $(Activation::$name => vectorised!({
                #[inline(always)]
                fn $value_and_derivative(x: f32) -> (f32, f32) {
                    value_and_derivative(Activation::$name, x)
                }
                $body
            }),)*
        }
    };
}

/// The activation's value and derivative at `x`.
#[inline(always)]
fn value_and_derivative(f: Activation, x: f32) -> (f32, f32) {
    match f {
        Activation::Relu => (if x < 0.0 { 0.0 } else { x }, f32::from(u8::from(x > 0.0))),
        Activation::Silu => {
            let s = sigmoid(x);
            (x * s, s * (1.0 + x * (1.0 - s)))
        }
        Activation::Gelu => {
            let cdf = 0.5 + 0.5 * candle_core::cpu::erf::erf_f32(x * std::f32::consts::FRAC_1_SQRT_2);
            (x * cdf, cdf + x * Activation::NORMAL_PEAK * exp(-0.5 * x * x))
        }
        Activation::GeluTanh => {
            let (c, d) = Activation::GELU_TANH;
            let s = sigmoid(x * (c + d * x * x));
            (x * s, s * (1.0 + x * (1.0 - s) * (c + 3.0 * d * x * x)))
        }
        Activation::Tanh => (x.tanh(), 1.0 - x.tanh().powi(2)),
        Activation::Sigmoid => (sigmoid(x), sigmoid(x) * (1.0 - sigmoid(x))),
    }
}

/// y = f(x), multiplied by `up` in a gated MLP.
pub fn activate(f: Activation, x: &[f32], up: Option<&[f32]>, y: &mut [f32]) {
    with_activation!(f, evaluate => {
        for (y, &x) in y.iter_mut().zip(x) {
            *y = evaluate(x).0;
        }
        y.iter_mut().zip(up.unwrap_or_default()).for_each(|(y, up)| *y *= up);
    });
}

/// dx = dy·f′(x). With `up`, dx = dy·up·f′(x) and d_up = dy·f(x).
pub fn activate_backward(f: Activation, x: &[f32], up: Option<&[f32]>, dy: &[f32], dx: &mut [f32], d_up: &mut [f32]) {
    with_activation!(f, evaluate => match up {
        Some(up) => {
            for ((dx, d_up), ((&x, up), dy)) in dx.iter_mut().zip(d_up).zip(x.iter().zip(up).zip(dy)) {
                let (value, derivative) = evaluate(x);
                (*dx, *d_up) = (dy * up * derivative, dy * value);
            }
        }
        None => {
            for ((dx, &x), dy) in dx.iter_mut().zip(x).zip(dy) {
                *dx = dy * evaluate(x).1;
            }
        }
    });
}

/// y = cap·tanh(x / cap), or with `dy` the gradient of x.
pub fn soft_cap(x: &[f32], cap: f32, dy: Option<&[f32]>, y: &mut [f32]) {
    vectorised!({
        for (y, x) in y.iter_mut().zip(x) {
            let growth = exp(2.0 * x / cap);
            *y = (growth - 1.0) / (growth + 1.0);
        }
        match dy {
            Some(dy) => y.iter_mut().zip(dy).for_each(|(tanh, dy)| *tanh = dy * (1.0 - *tanh * *tanh)),
            None => y.iter_mut().for_each(|tanh| *tanh *= cap),
        }
    });
}

/// gpt-oss's g, σ(α·g) and u + 1. A NaN stays NaN.
#[inline(always)]
fn clamped([gate, up]: [f32; 2], alpha: f32, limit: f32) -> (f32, f32, f32) {
    let g = if gate > limit { limit } else { gate };
    (g, sigmoid(alpha * g), 1.0 + if up.abs() > limit { limit.copysign(up) } else { up })
}

pub fn glu(glu: Glu, x: &[f32], y: &mut [f32]) {
    match glu {
        Glu::Halves(f) => activate(f, &x[..y.len()], Some(&x[y.len()..]), y),
        Glu::Clamped { alpha, limit } => vectorised!(for (y, &pair) in y.iter_mut().zip(x.as_chunks().0) {
            let (g, s, u) = clamped(pair, alpha, limit);
            *y = g * s * u;
        }),
    }
}

pub fn glu_backward(glu: Glu, x: &[f32], dy: &[f32], dx: &mut [f32]) {
    match glu {
        Glu::Halves(f) => {
            let ((gate, up), (d_gate, d_up)) = (x.split_at(dy.len()), dx.split_at_mut(dy.len()));
            activate_backward(f, gate, Some(up), dy, d_gate, d_up);
        }
        Glu::Clamped { alpha, limit } => {
            vectorised!(for ((dx, &pair), dy) in dx.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(dy) {
                let (g, s, u) = clamped(pair, alpha, limit);
                let d_gate = if pair[0] > limit { 0.0 } else { dy * u * s * (1.0 + alpha * g * (1.0 - s)) };
                *dx = [d_gate, if pair[1].abs() > limit { 0.0 } else { dy * g * s }];
            });
        }
    }
}

pub fn sum_of_squares(x: &[f32]) -> f64 {
    x.chunks(4096).map(|chunk| f64::from(vectorised!(dot(chunk, chunk)))).sum()
}

/// One AdamW update, in place, of the parameters and their first and second moments.
pub fn adamw([values, first, second]: [&mut [f32]; 3], gradient: &[f32], step: &AdamStep, decay_factor: f32) {
    let [scale, beta1, one_minus_beta1, beta2, one_minus_beta2, step_size, bias_correction, epsilon, _] =
        step.factors();
    vectorised!(for (((w, m), v), g) in values.iter_mut().zip(first).zip(second).zip(gradient) {
        let g = g * scale;
        *m = beta1 * *m + one_minus_beta1 * g;
        *v = beta2 * *v + one_minus_beta2 * g * g;
        *w = decay_factor * *w - step_size * *m / (v.sqrt() * bias_correction + epsilon);
    });
}

//! The CPU kernels that work on one row at a time: sums, products, norms, RoPE, activations and soft-capping. The caller
//! runs rows in parallel.

use super::simd::{dot, exp, sigmoid, sum, sum_pairs, vectorised};
use crate::{Activation, Glu, NormSpec};

/// What normalises a row.
struct Statistics {
    /// It is 0 for RMS norm.
    mean: f32,
    /// 1/√(variance + ε)
    factor: f32,
}

#[inline(always)]
fn statistics(x: &[f32], spec: NormSpec) -> Statistics {
    let mean = if spec.centred { sum(x) / x.len() as f32 } else { 0.0 };
    let variance = sum_pairs(x, x, |x, _| (x - mean) * (x - mean)) / x.len() as f32;
    Statistics { mean, factor: (variance + spec.epsilon).sqrt().recip() }
}

/// y = (x − mean) / √(variance + ε) · weight
pub fn norm(x: &[f32], weight: &[f32], spec: NormSpec, y: &mut [f32]) {
    vectorised!({
        let Statistics { mean, factor } = statistics(x, spec);
        for ((y, x), weight) in y.iter_mut().zip(x).zip(weight) {
            *y = (x - mean) * factor * weight;
        }
    });
}

/// With n the normalised x, r the factor that made it, and g = dy·weight: dx = r·(g − n·mean(g·n) − [mean g]).
/// The term in [ ] is only for a centred norm.
pub fn norm_backward(x: &[f32], weight: &[f32], spec: NormSpec, dy: &[f32], dx: &mut [f32]) {
    vectorised!({
        let Statistics { mean, factor } = statistics(x, spec);
        let count = x.len() as f32;
        // `dx` holds g until the last loop.
        for ((g, dy), weight) in dx.iter_mut().zip(dy).zip(weight) {
            *g = dy * weight;
        }

        // With n = (x − mean)·r, the term n·mean(g·n) is (x − mean) times this slope.
        let slope = sum_pairs(dx, x, |g, x| g * (x - mean)) * factor * factor / count;
        let mean_g = if spec.centred { sum(dx) / count } else { 0.0 };
        for (g, x) in dx.iter_mut().zip(x) {
            *g = factor * (*g - (x - mean) * slope - mean_g);
        }
    });
}

/// y = a + b
pub fn add(a: &[f32], b: &[f32], y: &mut [f32]) {
    vectorised!(for ((y, a), b) in y.iter_mut().zip(a).zip(b) {
        *y = a + b;
    });
}

pub fn add_to(sum: &mut [f32], term: &[f32]) {
    vectorised!(for (sum, term) in sum.iter_mut().zip(term) {
        *sum += term;
    });
}

/// y = x·factor
pub fn scale(x: &[f32], factor: f32, y: &mut [f32]) {
    vectorised!(for (y, x) in y.iter_mut().zip(x) {
        *y = x * factor;
    });
}

/// y = a ⊙ b
pub fn multiply(a: &[f32], b: &[f32], y: &mut [f32]) {
    vectorised!(for ((y, a), b) in y.iter_mut().zip(a).zip(b) {
        *y = a * b;
    });
}

/// y = (a ⊙ b)·factor
pub fn multiply_and_scale(a: &[f32], b: &[f32], factor: f32, y: &mut [f32]) {
    vectorised!(for ((y, a), b) in y.iter_mut().zip(a).zip(b) {
        *y = a * b * factor;
    });
}

/// Applies the rotary position embedding to each head of one token. `sign` multiplies the sines.
pub fn rope(x: &[f32], head_size: usize, cos: &[f32], sin: &[f32], sign: f32, y: &mut [f32]) {
    let half = cos.len();
    let sin = &sin[..half];
    vectorised!(for (x, y) in x.chunks_exact(head_size).zip(y.chunks_exact_mut(head_size)) {
        // Elements i and i + half are rotated as a pair, and those after the pairs stay as they are.
        y[2 * half..].copy_from_slice(&x[2 * half..]);

        let (x1, x2) = x.split_at(half);
        let (y1, y2) = y.split_at_mut(half);
        for i in 0..half {
            let sin = sign * sin[i];
            let first = x1[i] * cos[i] - x2[i] * sin;
            let second = x2[i] * cos[i] + x1[i] * sin;
            y1[i] = first;
            y2[i] = second;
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
                fn $value_and_derivative(x: f32) -> Evaluated {
                    value_and_derivative(Activation::$name, x)
                }
                $body
            }),)*
        }
    };
}

/// An activation at one point.
struct Evaluated {
    value: f32,
    derivative: f32,
}

#[inline(always)]
fn value_and_derivative(f: Activation, x: f32) -> Evaluated {
    match f {
        Activation::Relu => {
            let value = if x < 0.0 { 0.0 } else { x };
            let derivative = if x > 0.0 { 1.0 } else { 0.0 };
            Evaluated { value, derivative }
        }
        Activation::Silu => {
            let s = sigmoid(x);
            Evaluated { value: x * s, derivative: s * (1.0 + x * (1.0 - s)) }
        }
        Activation::Gelu => {
            let cdf = 0.5 + 0.5 * candle_core::cpu::erf::erf_f32(x * std::f32::consts::FRAC_1_SQRT_2);
            Evaluated { value: x * cdf, derivative: cdf + x * Activation::NORMAL_PEAK * exp(-0.5 * x * x) }
        }
        Activation::GeluTanh => {
            // The tanh approximation of GELU, written with tanh(z) = 2·σ(2z) − 1.
            // It is then x·σ(x·(c + d·x²)).
            let (c, d) = Activation::GELU_TANH;
            let s = sigmoid(x * (c + d * x * x));
            Evaluated { value: x * s, derivative: s * (1.0 + x * (1.0 - s) * (c + 3.0 * d * x * x)) }
        }
        Activation::Tanh => {
            let tanh = x.tanh();
            Evaluated { value: tanh, derivative: 1.0 - tanh.powi(2) }
        }
        Activation::Sigmoid => {
            let s = sigmoid(x);
            Evaluated { value: s, derivative: s * (1.0 - s) }
        }
    }
}

/// y = f(x), multiplied by `up` in a gated MLP.
pub fn activate(f: Activation, x: &[f32], up: Option<&[f32]>, y: &mut [f32]) {
    with_activation!(f, evaluate => {
        for (y, &x) in y.iter_mut().zip(x) {
            *y = evaluate(x).value;
        }
        if let Some(up) = up {
            for (y, up) in y.iter_mut().zip(up) {
                *y *= up;
            }
        }
    });
}

/// dx = dy·f′(x)
pub fn activate_backward(f: Activation, x: &[f32], dy: &[f32], dx: &mut [f32]) {
    with_activation!(f, evaluate => {
        for ((dx, &x), dy) in dx.iter_mut().zip(x).zip(dy) {
            *dx = dy * evaluate(x).derivative;
        }
    });
}

/// d_gate = dy·up·f′(gate), and d_up = dy·f(gate).
pub fn gated_backward(f: Activation, gate: &[f32], up: &[f32], dy: &[f32], d_gate: &mut [f32], d_up: &mut [f32]) {
    with_activation!(f, evaluate => {
        let outputs = d_gate.iter_mut().zip(d_up);
        let inputs = gate.iter().zip(up).zip(dy);
        for ((d_gate, d_up), ((&gate, &up), &dy)) in outputs.zip(inputs) {
            let Evaluated { value, derivative } = evaluate(gate);
            *d_gate = dy * up * derivative;
            *d_up = dy * value;
        }
    });
}

/// y = tanh(x / cap)
#[inline(always)]
fn scaled_tanh(x: &[f32], cap: f32, y: &mut [f32]) {
    for (y, x) in y.iter_mut().zip(x) {
        // tanh(z) = (e²ᶻ − 1) / (e²ᶻ + 1). This `exp` clamps its argument, so it cannot overflow.
        let growth = exp(2.0 * x / cap);
        *y = (growth - 1.0) / (growth + 1.0);
    }
}

/// y = cap·tanh(x / cap)
pub fn soft_cap(x: &[f32], cap: f32, y: &mut [f32]) {
    vectorised!({
        scaled_tanh(x, cap, y);
        for tanh in y {
            *tanh *= cap;
        }
    });
}

/// dx = dy·(1 − tanh²(x / cap))
pub fn soft_cap_backward(x: &[f32], cap: f32, dy: &[f32], dx: &mut [f32]) {
    vectorised!({
        scaled_tanh(x, cap, dx);
        for (tanh, dy) in dx.iter_mut().zip(dy) {
            *tanh = dy * (1.0 - *tanh * *tanh);
        }
    });
}

/// The three factors of gpt-oss's gated activation.
struct Clamped {
    /// The gate, clamped from above.
    g: f32,
    /// σ(α·g)
    s: f32,
    /// 1 + up, with up clamped on both sides.
    u: f32,
}

impl Clamped {
    /// A NaN stays NaN.
    #[inline(always)]
    fn of(gate: f32, up: f32, alpha: f32, limit: f32) -> Self {
        let g = if gate > limit { limit } else { gate };
        let up = if up.abs() > limit { limit.copysign(up) } else { up };
        Self { g, s: sigmoid(alpha * g), u: 1.0 + up }
    }
}

/// A gated activation of `x`, which has a gate and an up value for each element of `y`.
pub fn glu(glu: Glu, x: &[f32], y: &mut [f32]) {
    match glu {
        Glu::Halves(f) => {
            let (gate, up) = x.split_at(y.len());
            activate(f, gate, Some(up), y);
        }
        Glu::Clamped { alpha, limit } => vectorised!({
            let (pairs, _) = x.as_chunks();
            for (y, &[gate, up]) in y.iter_mut().zip(pairs) {
                let Clamped { g, s, u } = Clamped::of(gate, up, alpha, limit);
                *y = g * s * u;
            }
        }),
    }
}

/// The gradient of `x` in [`glu`]. A value that has been clamped gets none.
pub fn glu_backward(glu: Glu, x: &[f32], dy: &[f32], dx: &mut [f32]) {
    match glu {
        Glu::Halves(f) => {
            let (gate, up) = x.split_at(dy.len());
            let (d_gate, d_up) = dx.split_at_mut(dy.len());
            gated_backward(f, gate, up, dy, d_gate, d_up);
        }
        Glu::Clamped { alpha, limit } => vectorised!({
            let (pairs, _) = x.as_chunks();
            let (d_pairs, _) = dx.as_chunks_mut();
            for ((d_pair, &[gate, up]), dy) in d_pairs.iter_mut().zip(pairs).zip(dy) {
                let Clamped { g, s, u } = Clamped::of(gate, up, alpha, limit);
                let d_gate = if gate > limit { 0.0 } else { dy * u * s * (1.0 + alpha * g * (1.0 - s)) };
                let d_up = if up.abs() > limit { 0.0 } else { dy * g * s };
                *d_pair = [d_gate, d_up];
            }
        }),
    }
}

pub fn sum_of_squares(x: &[f32]) -> f64 {
    // Short runs are summed in f32 and their sums in f64, which keeps a long sum accurate.
    x.chunks(4096).map(|chunk| f64::from(vectorised!(dot(chunk, chunk)))).sum()
}

//! Reductions, exp and softmax, written so that the compiler vectorises them.
//!
//! The instruction set is chosen at run time by `vectorised!`. Only inlined code is compiled for that set, which is why
//! these functions are `#[inline(always)]`.

/// Compiles an expression once for each instruction set, and runs the best. What it calls must be inlined.
macro_rules! vectorised {
    ($body:expr) => {
        $crate::cpu::simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorised;

/// Runs `body` with the best instruction set enabled.
///
/// The bound makes the closure a plain `FnOnce`. One that could be called twice would be reached through a shim, which
/// is not always inlined, and is then compiled for no vector instructions but the baseline's.
#[inline(always)]
pub fn dispatch<T>(body: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(body)
}

/// How many f32 values a vector of this processor holds.
pub fn lanes() -> usize {
    struct Lanes;
    impl pulp::WithSimd for Lanes {
        type Output = usize;

        fn with_simd<S: pulp::Simd>(self, _: S) -> usize {
            S::F32_LANES
        }
    }
    pulp::Arch::new().dispatch(Lanes)
}

/// The instructions that the kernels use on this processor.
pub fn vector_instructions() -> &'static str {
    match lanes() {
        16 => "AVX-512",
        8 => "AVX2",
        4 => "NEON",
        _ => "no vector instructions",
    }
}

/// Independent running sums: enough to fill the widest vector, or to hide the latency of narrower ones.
const LANES: usize = 32;

/// Σ term(aᵢ, bᵢ).
#[inline(always)]
pub fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }

    let mut sums = in_memory(sums);
    for ((sum, &a), &b) in sums.iter_mut().zip(a_rest).zip(b_rest) {
        *sum += term(a, b);
    }
    fold(sums, |a, b| a + b)
}

/// Makes the compiler store the lanes side by side. If it sees how they are used afterwards, it often leaves the loop
/// that computes them scalar.
#[inline(always)]
fn in_memory<const N: usize>(lanes: [f32; N]) -> [f32; N] {
    std::hint::black_box(lanes)
}

/// Reduces the lanes to one value, pairwise.
#[inline(always)]
fn fold(lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut eight = [0.0; 8];
    for i in 0..8 {
        eight[i] = join(join(lanes[i], lanes[i + 16]), join(lanes[i + 8], lanes[i + 24]));
    }
    let [a, b, c, d, e, f, g, h] = in_memory(eight);
    join(join(join(a, e), join(c, g)), join(join(b, f), join(d, h)))
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    sum_pairs(values, values, |value, _| value)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

/// `sum += factor·row`
#[inline(always)]
pub fn add_scaled(sum: &mut [f32], factor: f32, row: &[f32]) {
    for (sum, value) in sum.iter_mut().zip(row) {
        *sum += factor * value;
    }
}

#[inline(always)]
fn max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut maximum = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            maximum[lane] = larger(maximum[lane], chunk[lane]);
        }
    }

    let mut maximum = in_memory(maximum);
    for (maximum, &value) in maximum.iter_mut().zip(rest) {
        *maximum = larger(*maximum, value);
    }
    fold(maximum, larger)
}

/// eˣ to two parts in 10⁷, as 2ⁿ·eʳ with |r| ≤ ln 2 / 2. NaN stays NaN.
///
/// x is clamped to ±60. Nothing here can tell 10⁻²⁶ from 0, and smaller values would produce subnormal numbers, which
/// many processors handle a hundred times more slowly.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding 1.5·2²³ leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    /// ln 2 in two parts, the first short enough that n times it is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;

    let x = x.clamp(-60.0, 60.0);
    // n is x / ln 2 rounded to the nearest integer, and r is what that leaves of x.
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = x - n * LN_2_HIGH - n * LN_2_LOW;

    // The Taylor series of eʳ, up to r⁶/6!.
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    // n is in the low bits of `shifted`. With f32's bias of 127 added, it is moved into the exponent.
    let two_to_the_n = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    series * two_to_the_n
}

/// eˣ, or 0 where that is too small to matter. Products of such values would be subnormal, which is slow.
#[inline(always)]
pub fn decay(x: f32) -> f32 {
    // At -30, eˣ is about 10⁻¹³.
    if x < -30.0 { 0.0 } else { exp(x) }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// log(1 + x) for x from 0 to 1, to one part in 10⁷.
#[inline(always)]
pub fn log_one_plus(x: f32) -> f32 {
    // It is 2·atanh(z), whose series converges quickly since z is at most 1/3.
    let z = x / (2.0 + x);
    // Below this, z² would be subnormal, and the later terms do not count.
    let s = if z < 1e-9 { 0.0 } else { z };
    let s = s * s;
    2.0 * z * (1.0 + s * (1.0 / 3.0 + s * (0.2 + s * (1.0 / 7.0 + s * (1.0 / 9.0 + s * (1.0 / 11.0 + s / 13.0))))))
}

/// log Σeˣ
#[inline(always)]
pub fn log_sum_exp(scores: &[f32]) -> f32 {
    let maximum = max(scores);
    let total = sum_pairs(
        scores,
        scores,
        #[inline(always)]
        |score, _| exp(score - maximum),
    );
    maximum + total.ln()
}

/// Replaces scores by `weight` times their softmax, and gives log Σeˣ.
#[inline(always)]
pub fn softmax(scores: &mut [f32], weight: f32) -> f32 {
    let maximum = max(scores);

    // Several vectors at a time hide the latency of the series.
    let (chunks, rest) = scores.as_chunks_mut::<LANES>();
    for chunk in chunks {
        for score in chunk {
            *score = exp(*score - maximum);
        }
    }
    for score in rest {
        *score = exp(*score - maximum);
    }

    let total = sum(scores);
    let factor = weight / total;
    for score in scores {
        *score *= factor;
    }
    maximum + total.ln()
}

/// Replaces attention scores by their softmax. A `sink` is one more score in the denominator.
#[inline(always)]
pub fn softmax_with_sink(scores: &mut [f32], sink: Option<&f32>) {
    let log_sum = softmax(scores, 1.0);
    if let Some(sink) = sink {
        // σ(log Σeˣ − sink) = Σeˣ / (Σeˣ + e^sink)
        let share = sigmoid(log_sum - sink);
        for probability in scores {
            *probability *= share;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for step in -5900..5900 {
            let x = step as f32 / 100.0;
            let ratio = f64::from(super::exp(x)) / f64::from(x).exp();
            assert!((ratio - 1.0).abs() < 3e-7, "at {x}");
        }
        assert!(super::exp(f32::NAN).is_nan());
    }
}

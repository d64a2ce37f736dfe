//! What the matmul kernels need of a processor beyond pulp's arithmetic: decoding stored weights, adding up lanes, and
//! multiplying in bf16.
//!
//! Each method's default body is its portable form. An instruction set overrides those that it does faster, and a
//! decoder or a product gives the same bits in all of them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(test)]
pub mod tests;

use half::{bf16, f16, slice::HalfFloatSliceExt};
use pulp::Simd;

#[cfg(target_arch = "x86_64")]
pub use self::avx2::Avx2;
use crate::packed::FP8_VALUES;

/// How many values are decoded at once.
pub const BLOCK: usize = crate::Quantization::BLOCK;

/// Decoded values. The kernels are inlined, and so keep them in registers.
pub type Block = [f32; BLOCK];

pub type Vector<I> = <<I as Instructions>::Simd as Simd>::f32s;

/// FP8 codes are decoded by way of f16, whose exponent has a bias of 15 where theirs has 7. That makes them smaller by
/// this factor.
pub const FP8_SHRINKAGE: f32 = 256.0;

/// The values of sixteen codes.
pub struct NibbleTable {
    pub values: [f32; 16],
    /// Each of the four bytes of every value, since AVX2 looks up only bytes in a table of this length.
    #[cfg(target_arch = "x86_64")]
    bytes: [[u8; 16]; 4],
}

impl NibbleTable {
    pub fn new(values: [f32; 16]) -> Self {
        Self {
            values,
            #[cfg(target_arch = "x86_64")]
            bytes: std::array::from_fn(|byte| values.map(|value| value.to_le_bytes()[byte])),
        }
    }
}

/// An instruction set that this processor has.
pub trait Instructions: Copy {
    type Simd: Simd;

    /// How many f32 values a vector holds.
    const LANES: usize = <Self::Simd>::F32_LANES;

    fn simd(self) -> Self::Simd;

    /// Runs `body` in a function of its own that is compiled for this instruction set. What it calls must be inlined.
    fn enable<T>(self, body: impl FnOnce() -> T) -> T;

    /// Itself, if it is AVX2, which has a kernel of its own for q8 and q4.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn as_avx2(self) -> Option<Avx2> {
        None
    }

    #[inline(always)]
    fn decode_bf16(self, stored: &[bf16; BLOCK]) -> Block {
        let mut values = [0.0; BLOCK];
        for i in 0..BLOCK {
            values[i] = widen(stored[i]);
        }
        values
    }

    #[inline(always)]
    fn decode_f16(self, stored: &[f16; BLOCK]) -> Block {
        let mut values = [0.0; BLOCK];
        stored.convert_to_f32_slice(&mut values);
        values
    }

    /// An f16 scale d, then 32 signed bytes q: d·q.
    #[inline(always)]
    fn decode_q8(self, stored: &[u8; 34]) -> Block {
        let scale = finite_f16([stored[0], stored[1]]);
        let mut values = [0.0; BLOCK];
        for i in 0..BLOCK {
            values[i] = scale * f32::from(stored[2 + i] as i8);
        }
        values
    }

    /// An f16 scale d and minimum m, then 16 bytes whose low nibbles q come before their high ones: d·q + m.
    #[inline(always)]
    fn decode_q4(self, stored: &[u8; 20]) -> Block {
        let scale = finite_f16([stored[0], stored[1]]);
        let minimum = finite_f16([stored[2], stored[3]]);
        let mut values = [0.0; BLOCK];
        for i in 0..16 {
            values[i] = scale * f32::from(stored[4 + i] & 15) + minimum;
        }
        for i in 0..16 {
            values[16 + i] = scale * f32::from(stored[4 + i] >> 4) + minimum;
        }
        values
    }

    /// The codes' values divided by [`FP8_SHRINKAGE`].
    #[inline(always)]
    fn decode_fp8(self, codes: &[u8; BLOCK]) -> Block {
        let mut values = [0.0; BLOCK];
        for i in 0..BLOCK {
            values[i] = FP8_VALUES[usize::from(codes[i])] / FP8_SHRINKAGE;
        }
        values
    }

    /// Each byte holds two codes, the first in its low half.
    #[inline(always)]
    fn decode_nibbles(self, codes: &[u8; BLOCK / 2], table: &NibbleTable) -> Block {
        let mut values = [0.0; BLOCK];
        for (i, &byte) in codes.iter().enumerate() {
            values[2 * i] = table.values[usize::from(byte & 15)];
            values[2 * i + 1] = table.values[usize::from(byte >> 4)];
        }
        values
    }

    /// The sum of the lanes of each of four vectors.
    #[inline(always)]
    fn sum_each(self, vectors: [Vector<Self>; 4]) -> [f32; 4] {
        let mut sums = [0.0; 4];
        for i in 0..4 {
            sums[i] = self.simd().reduce_sum_f32s(vectors[i]);
        }
        sums
    }

    /// Each lane of `a` and `b` holds a pair of bf16 values. This adds the product of their second values to `sums`,
    /// and then that of their first, as `vdpbf16ps` does. Unlike that, it does not flush subnormal numbers to zero.
    #[inline(always)]
    fn multiply_add_pairs(self, a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self> {
        let simd = self.simd();
        let top_half = simd.splat_u32s(0xffff_0000);
        let half_width = simd.splat_u32s(16);
        let a = simd.transmute_u32s_f32s(a);
        let b = simd.transmute_u32s_f32s(b);

        let a_second = simd.transmute_f32s_u32s(simd.and_u32s(a, top_half));
        let b_second = simd.transmute_f32s_u32s(simd.and_u32s(b, top_half));
        let sums = simd.mul_add_e_f32s(a_second, b_second, sums);

        let a_first = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(a, half_width));
        let b_first = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(b, half_width));
        simd.mul_add_e_f32s(a_first, b_first, sums)
    }
}

/// The portable forms, on whichever vectors pulp has.
#[derive(Clone, Copy)]
pub struct Portable<S>(pub S);

impl<S: Simd> Instructions for Portable<S> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(never)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        self.0.vectorize(body)
    }
}

/// Work that is compiled once for each instruction set.
pub trait WithInstructions {
    type Output;

    fn with<I: Instructions>(self, isa: I) -> Self::Output;
}

/// Runs `work` with the widest vectors that this processor has.
pub fn dispatch<W: WithInstructions>(work: W) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    {
        // The parameter says whether the processor must also have the instruction that multiplies in bf16.
        if let Some(isa) = avx512::Avx512::<false>::detect() {
            return work.with(isa);
        }
        if let Some(isa) = Avx2::detect() {
            return work.with(isa);
        }
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(simd) = pulp::aarch64::Neon::try_new() {
        return work.with(Portable(simd));
    }
    work.with(Portable(pulp::Scalar))
}

/// As [`dispatch`], for work that multiplies in bf16. A processor without the instruction uses the portable form.
pub fn dispatch_with_bf16<W: WithInstructions>(work: W) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    if let Some(isa) = avx512::Avx512::<true>::detect() {
        return work.with(isa);
    }
    dispatch(work)
}

/// Whether this processor has AVX512-BF16.
pub fn has_bf16_instruction() -> bool {
    #[cfg(target_arch = "x86_64")]
    return avx512::Avx512::<true>::detect().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// A bf16 is the top half of an f32.
#[inline(always)]
pub fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Reads a finite f16, by moving its bits into place and correcting the exponent's bias.
#[inline(always)]
fn finite_f16(bytes: [u8; 2]) -> f32 {
    let bits = u32::from(u16::from_le_bytes(bytes));
    let sign = (bits & 0x8000) << 16;
    // An f32 has 13 more bits of mantissa.
    let exponent_and_mantissa = (bits & 0x7fff) << 13;
    // The bias is 127 in f32 and 15 in f16, so the value is too small by 2¹¹².
    let two_to_the_112 = f32::from_bits((127 + 112) << 23);
    f32::from_bits(sign | exponent_and_mantissa) * two_to_the_112
}

//! The decoders and sums in AVX2.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use half::{bf16, f16};
use pulp::x86::V3;

use super::{BLOCK, Block, Instructions, NibbleTable, Vector};

/// Proves that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2(V3);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        if is_x86_feature_detected!("f16c") { V3::try_new().map(Self) } else { None }
    }
}

impl Instructions for Avx2 {
    type Simd = V3;

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2")]
        fn with_avx2<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { with_avx2(body) }
    }

    #[inline(always)]
    fn as_avx2(self) -> Option<Self> {
        Some(self)
    }

    #[inline(always)]
    fn decode_bf16(self, stored: &[bf16; BLOCK]) -> Block {
        let stored: [__m128i; 4] = cast(*stored);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let mut values = [_mm256_setzero_si256(); 4];
            for i in 0..4 {
                // A bf16 is the upper half of the f32 of the same value.
                values[i] = _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(stored[i]));
            }
            cast(values)
        }
    }

    #[inline(always)]
    fn decode_f16(self, stored: &[f16; BLOCK]) -> Block {
        let stored: [__m128i; 4] = cast(*stored);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let mut values = [_mm256_setzero_ps(); 4];
            for i in 0..4 {
                values[i] = _mm256_cvtph_ps(stored[i]);
            }
            cast(values)
        }
    }

    #[inline(always)]
    fn decode_q8(self, stored: &[u8; 34]) -> Block {
        // A block is an f16 scale, and then 32 signed bytes. Each i64 holds the eight codes of one vector.
        let codes: [i64; 4] = pod_read_unaligned(&stored[2..]);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let scale = _mm256_cvtph_ps(_mm_set1_epi16(pod_read_unaligned(&stored[..2])));
            let mut values = [_mm256_setzero_ps(); 4];
            for i in 0..4 {
                let integers = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(codes[i]));
                values[i] = _mm256_mul_ps(scale, _mm256_cvtepi32_ps(integers));
            }
            cast(values)
        }
    }

    #[inline(always)]
    fn decode_q4(self, stored: &[u8; 20]) -> Block {
        // A block is an f16 scale and minimum, and then 16 bytes. Their low nibbles are the first 16 codes, and their
        // high nibbles the rest.
        let codes: [i64; 2] = pod_read_unaligned(&stored[4..]);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            // The lanes alternate between the scale and the minimum.
            let both = _mm256_cvtph_ps(_mm_set1_epi32(pod_read_unaligned(&stored[..4])));
            let scale = _mm256_moveldup_ps(both);
            let minimum = _mm256_movehdup_ps(both);
            let mut values = [_mm256_setzero_ps(); 4];
            for i in 0..2 {
                let bytes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(codes[i]));
                let low = _mm256_and_si256(bytes, _mm256_set1_epi32(15));
                let high = _mm256_srli_epi32::<4>(bytes);
                values[i] = _mm256_fmadd_ps(scale, _mm256_cvtepi32_ps(low), minimum);
                values[2 + i] = _mm256_fmadd_ps(scale, _mm256_cvtepi32_ps(high), minimum);
            }
            cast(values)
        }
    }

    #[inline(always)]
    fn decode_fp8(self, codes: &[u8; BLOCK]) -> Block {
        // An f16's exponent has a larger bias than FP8's, so the values come out divided by `FP8_SHRINKAGE`.
        let codes: [__m128i; 2] = cast(*codes);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let mut values = [_mm256_setzero_ps(); 4];
            for i in 0..2 {
                let halves = self.fp8_as_f16(codes[i]);
                values[2 * i] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
                values[2 * i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves));
            }
            cast(values)
        }
    }

    #[inline(always)]
    fn decode_nibbles(self, codes: &[u8; BLOCK / 2], table: &NibbleTable) -> Block {
        /// The shuffle that gives each byte a lane of sixteen bits: the index 0x80 gives a zero byte. The unpacking
        /// below stays within each half of a vector, so the halves take two bytes each in turn.
        const ORDER: [u16; 16] = {
            let mut order = [0; 16];
            let mut place = 0;
            while place < 16 {
                let half = place / 8;
                let turn = place % 8 / 2;
                let byte = 4 * turn + 2 * half + place % 2;
                order[place] = 0x8000 | byte as u16;
                place += 1;
            }
            order
        };
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            // Each code gets a byte of its own.
            let spread = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*codes)), cast(ORDER));
            let both = _mm256_or_si256(spread, _mm256_slli_epi16::<4>(spread));
            let indices = _mm256_and_si256(both, _mm256_set1_epi8(15));

            // Each of the four bytes of the f32 values is looked up by itself, and they are then joined.
            let mut bytes = [indices; 4];
            for (found, column) in bytes.iter_mut().zip(table.bytes) {
                *found = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(column)), indices);
            }
            let low = [_mm256_unpacklo_epi8(bytes[0], bytes[1]), _mm256_unpackhi_epi8(bytes[0], bytes[1])];
            let high = [_mm256_unpacklo_epi8(bytes[2], bytes[3]), _mm256_unpackhi_epi8(bytes[2], bytes[3])];

            let mut values = [indices; 4];
            for i in 0..2 {
                values[2 * i] = _mm256_unpacklo_epi16(low[i], high[i]);
                values[2 * i + 1] = _mm256_unpackhi_epi16(low[i], high[i]);
            }
            cast(values)
        }
    }

    #[inline(always)]
    fn sum_each(self, vectors: [Vector<Self>; 4]) -> [f32; 4] {
        let [a, b, c, d]: [__m256; 4] = cast(vectors);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            // Each half of this vector has the sums of that half of a, b, c and d.
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }
}

impl Avx2 {
    /// Sixteen FP8 codes as the f16 values that have the same sign, exponent field and mantissa.
    #[inline(always)]
    pub(super) fn fp8_as_f16(self, codes: __m128i) -> __m256i {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            // Each code is sign-extended and shifted into place, so the exponent's top bit, bit 14, repeats the sign.
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes));

            // That bit must become 0, except in the code for NaN. That code's other bits are all ones, so only there
            // does adding 1 to them flip it. XOR with the bit of the sum thus gives 1 for NaN, and otherwise 0.
            let next = _mm256_add_epi16(shifted, _mm256_set1_epi16(1 << 7));
            _mm256_xor_si256(shifted, _mm256_and_si256(next, _mm256_set1_epi16(1 << 14)))
        }
    }
}

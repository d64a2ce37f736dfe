//! The decoders, sums and bf16 products in AVX-512.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use half::{bf16, f16};
use pulp::x86::V4;

use super::{BLOCK, Block, Instructions, NibbleTable, Portable, Vector, avx2::Avx2};

/// Proves that the processor has AVX-512, and with `BF16` its product of bf16 pairs too.
#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool> {
    simd: V4,
    avx2: Avx2,
}

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        if BF16 && !is_x86_feature_detected!("avx512bf16") {
            return None;
        }
        Some(Self { simd: V4::try_new()?, avx2: Avx2::detect()? })
    }
}

impl<const BF16: bool> Instructions for Avx512<BF16> {
    type Simd = V4;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.simd
    }

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1,bmi2")]
        fn with_avx512<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1,bmi2,avx512bf16")]
        fn with_avx512_bf16<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { if BF16 { with_avx512_bf16(body) } else { with_avx512(body) } }
    }

    #[inline(always)]
    fn decode_bf16(self, stored: &[bf16; BLOCK]) -> Block {
        // A bf16 is the upper 16 bits of the f32 that has its value.
        let [first, second]: [__m256i; 2] = cast(*stored);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let first = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(first));
            let second = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(second));
            cast([first, second])
        }
    }

    #[inline(always)]
    fn decode_f16(self, stored: &[f16; BLOCK]) -> Block {
        let [first, second]: [__m256i; 2] = cast(*stored);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { cast([_mm512_cvtph_ps(first), _mm512_cvtph_ps(second)]) }
    }

    #[inline(always)]
    fn decode_q8(self, stored: &[u8; 34]) -> Block {
        // A block is an f16 scale, and then 32 signed bytes.
        let [first, second]: [__m128i; 2] = pod_read_unaligned(&stored[2..]);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let scale = _mm512_cvtph_ps(_mm256_set1_epi16(pod_read_unaligned(&stored[..2])));
            let first = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(first));
            let second = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(second));
            cast([_mm512_mul_ps(scale, first), _mm512_mul_ps(scale, second)])
        }
    }

    #[inline(always)]
    fn decode_q4(self, stored: &[u8; 20]) -> Block {
        // A block is an f16 scale and minimum, and then 16 bytes, whose low nibbles come before their high ones.
        const CODES: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            // The lanes alternate between the scale and the minimum. The table has scale·q + minimum for each code q.
            let both = _mm512_cvtph_ps(_mm256_set1_epi32(pod_read_unaligned(&stored[..4])));
            let table = _mm512_fmadd_ps(_mm512_moveldup_ps(both), cast(CODES), _mm512_movehdup_ps(both));
            // A permutation reads only the low four bits of each index.
            let bytes = _mm512_cvtepu8_epi32(pod_read_unaligned(&stored[4..]));
            cast([_mm512_permutexvar_ps(bytes, table), _mm512_permutexvar_ps(_mm512_srli_epi32::<4>(bytes), table)])
        }
    }

    #[inline(always)]
    fn decode_fp8(self, codes: &[u8; BLOCK]) -> Block {
        let [first, second]: [__m128i; 2] = cast(*codes);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let first = _mm512_cvtph_ps(self.avx2.fp8_as_f16(first));
            let second = _mm512_cvtph_ps(self.avx2.fp8_as_f16(second));
            cast([first, second])
        }
    }

    #[inline(always)]
    fn decode_nibbles(self, codes: &[u8; BLOCK / 2], table: &NibbleTable) -> Block {
        let codes: [i64; 2] = cast(*codes);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let table = cast(table.values);
            let mut values = [table; 2];
            for i in 0..2 {
                // Each byte gets two lanes, and its high nibble is copied to the bottom of the second.
                let bytes = _mm512_cvtepu8_epi64(_mm_cvtsi64_si128(codes[i]));
                let indices = _mm512_or_si512(bytes, _mm512_slli_epi64::<28>(bytes));
                values[i] = _mm512_permutexvar_ps(indices, table);
            }
            cast(values)
        }
    }

    #[inline(always)]
    fn sum_each(self, vectors: [Vector<Self>; 4]) -> [f32; 4] {
        let vectors: [__m512; 4] = cast(vectors);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let mut halves = [_mm256_setzero_ps(); 4];
            for i in 0..4 {
                halves[i] = _mm256_add_ps(_mm512_castps512_ps256(vectors[i]), _mm512_extractf32x8_ps::<1>(vectors[i]));
            }
            self.avx2.sum_each(cast(halves))
        }
    }

    #[inline(always)]
    fn multiply_add_pairs(self, a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self> {
        if !BF16 {
            return Portable(self.simd).multiply_add_pairs(a, b, sums);
        }
        // SAFETY: `self` proves that the processor has this instruction. Any 64 bytes are a vector of bf16 values.
        unsafe {
            let a = std::mem::transmute::<Vector<Self>, __m512bh>(a);
            let b = std::mem::transmute::<Vector<Self>, __m512bh>(b);
            cast(_mm512_dpbf16_ps(cast(sums), a, b))
        }
    }
}

//! Multiplies q8 and q4 blocks by activations that are rounded to 16-bit integers, in AVX2.
//!
//! AVX2 takes longer to decode such a block to f32 than memory takes to deliver it, and integers need fewer
//! instructions. They have 16 bits and not 8 so that a row's result stays close to what it gets in a batch, which is
//! multiplied in f32. Each block of activations has a scale of its own, so an error is at most 2⁻¹⁶ of its largest.
//!
//! This is a `Multiplier` for the kernel in `streaming.rs`, whose task has `R` rows. A block is 32 values. In q8 it is
//! an f16 scale d and 32 signed bytes q, which stand for d·q. In q4 it is an f16 scale d, an f16 minimum m and 16
//! bytes, whose low nibbles q come before their high ones and stand for d·q + m.

use std::{arch::x86_64::*, hint::black_box};

use bytemuck::{cast, pod_read_unaligned};

use super::{
    operands::Mode,
    streaming::{Multiplier, Streaming},
};
use crate::{
    Quantization,
    cpu::{
        blocks::{Attempt, Q4Blocks, Q8Blocks},
        instructions::{Avx2, BLOCK, Block, Instructions, Vector},
        stored::StoredWeights,
    },
};

impl<I: Instructions, const R: usize> Streaming<'_, I, R> {
    /// Runs the kernel on integers if the task, its weight and the processor suit that.
    pub(super) fn try_integers(&self) -> Attempt {
        let Mode::MayUseIntegers = self.task.mode else { return Attempt::Unsuitable };
        let Some(isa) = self.isa.as_avx2() else { return Attempt::Unsuitable };
        let StoredWeights::Blocks(format, bytes) = self.task.matmul.right.values else { return Attempt::Unsuitable };

        isa.enable(
            #[inline(always)]
            || Streaming::<_, R> { isa, task: self.task }.run_on_integers(format, bytes),
        );
        Attempt::Done
    }
}

impl<const R: usize> Streaming<'_, Avx2, R> {
    #[inline(always)]
    fn run_on_integers(&self, format: Quantization, bytes: &[u8]) {
        let blocks = self.task.matmul.size.k / BLOCK;
        let mut rounded = Vec::with_capacity(R * blocks);
        for block in self.rows().into_iter().flatten() {
            rounded.push(IntegerBlock::of(block));
        }

        let rows = std::array::from_fn(|r| &rounded[r * blocks..][..blocks]);
        let multiplier = ByIntegers::new(self.isa);
        match format {
            Quantization::Q8 => self.run(multiplier, Q8Blocks(bytes.as_chunks().0), rows),
            Quantization::Q4 => self.run(multiplier, Q4Blocks(bytes.as_chunks().0), rows),
        }
    }
}

/// A block of activations as `scale · integers`.
#[repr(align(32))]
struct IntegerBlock {
    integers: [i16; BLOCK],
    scale: f32,
    /// Zero, and a quarter of the activations' sum. A vector holds this pair four times, and is multiplied by a q4
    /// block's pair of scale and minimum. Its lanes then add up to the minimum times the activations' sum.
    zero_and_sum: [f32; 2],
}

impl IntegerBlock {
    #[inline(always)]
    fn of(values: &Block) -> Self {
        /// Adding 1.5·2²³ leaves the nearest integer in the low bits.
        const ROUND: f32 = 12_582_912.0;

        // The bits of NaN are the largest of all, so it reaches the scale and thereby the result.
        let mut largest_bits = 0;
        for value in values {
            largest_bits = largest_bits.max(value.abs().to_bits());
        }
        let scale = f32::from_bits(largest_bits) / f32::from(i16::MAX);

        // A block of zeros gets integers that mean nothing, which its scale of 0 cancels.
        let inverse = scale.recip();
        let mut integers = [0; BLOCK];
        for (integer, value) in integers.iter_mut().zip(values) {
            *integer = (value * inverse + ROUND).to_bits() as i16;
        }

        let sum: i32 = integers.iter().map(|&integer| i32::from(integer)).sum();
        Self { integers, scale, zero_and_sum: [0.0, 0.25 * scale * sum as f32] }
    }

    /// Partial sums of the products with a block of weights as 16-bit integers, without either scale.
    #[inline(always)]
    fn times(&self, _: Avx2, [first, second]: [__m256i; 2]) -> __m256 {
        let integers: [__m256i; 2] = cast(self.integers);
        // SAFETY: the `Avx2` proves that the processor has these instructions.
        unsafe {
            let sums = _mm256_add_epi32(_mm256_madd_epi16(first, integers[0]), _mm256_madd_epi16(second, integers[1]));
            _mm256_cvtepi32_ps(sums)
        }
    }
}

/// Multiplies by activations that are rounded to integers.
struct ByIntegers {
    isa: Avx2,
    /// The shuffle that gives each of sixteen bytes a lane of sixteen bits.
    widening: __m256i,
}

impl ByIntegers {
    #[inline(always)]
    fn new(isa: Avx2) -> Self {
        // In a shuffle, the index 0x80 gives a zero byte.
        let widening: [u16; 16] = std::array::from_fn(|byte| 0x8000 | byte as u16);
        // If the compiler knew the shuffle, it would put slower instructions in its place.
        Self { isa, widening: black_box(cast(widening)) }
    }
}

impl Multiplier<Avx2, Q8Blocks<'_>> for ByIntegers {
    type Input = IntegerBlock;

    #[inline(always)]
    fn multiply_add(&self, weights: Q8Blocks, index: usize, x: &IntegerBlock, sums: Vector<Avx2>) -> Vector<Avx2> {
        let stored = &weights.0[index];
        let [first, second]: [__m128i; 2] = pod_read_unaligned(&stored[2..]);
        // SAFETY: `self.isa` proves that the processor has these instructions.
        unsafe {
            let products = x.times(self.isa, [_mm256_cvtepi8_epi16(first), _mm256_cvtepi8_epi16(second)]);
            let scale = _mm256_cvtph_ps(_mm_set1_epi16(pod_read_unaligned(&stored[..2])));
            cast(_mm256_fmadd_ps(products, _mm256_mul_ps(scale, _mm256_set1_ps(x.scale)), cast(sums)))
        }
    }
}

impl Multiplier<Avx2, Q4Blocks<'_>> for ByIntegers {
    type Input = IntegerBlock;

    #[inline(always)]
    fn multiply_add(&self, weights: Q4Blocks, index: usize, x: &IntegerBlock, sums: Vector<Avx2>) -> Vector<Avx2> {
        let stored = &weights.0[index];
        // SAFETY: `self.isa` proves that the processor has these instructions.
        unsafe {
            let bytes = _mm256_broadcastsi128_si256(pod_read_unaligned(&stored[4..]));
            let bytes = _mm256_shuffle_epi8(bytes, self.widening);
            let low = _mm256_and_si256(bytes, _mm256_set1_epi16(15));
            let high = _mm256_srli_epi16::<4>(bytes);
            let products = x.times(self.isa, [low, high]);

            let scale_and_minimum = _mm256_cvtph_ps(_mm_set1_epi32(pod_read_unaligned(&stored[..4])));
            // The lanes alternate between d and m, and `moveldup` copies each d over the m beside it.
            let scale = _mm256_mul_ps(_mm256_moveldup_ps(scale_and_minimum), _mm256_set1_ps(x.scale));
            let sums = _mm256_fmadd_ps(scale_and_minimum, cast(_mm256_set1_pd(cast(x.zero_and_sum))), cast(sums));
            cast(_mm256_fmadd_ps(products, scale, sums))
        }
    }
}

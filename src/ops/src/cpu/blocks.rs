//! Each stored format as a run of blocks of 32 values, which a kernel decodes straight into its registers.
//!
//! `BLOCK` is those 32, and `isa` is the instruction set that decodes them. `instructions/mod.rs` has the decoders, and
//! `crate::packed` describes the packed formats, whose values are codes times a scale that is stored apart.

use half::{bf16, f16};

use super::{
    instructions::{BLOCK, Block, FP8_SHRINKAGE, Instructions, NibbleTable},
    stored::PackedSlices,
};
use crate::packed::power_of_two;

/// A weight, or a part of one of its rows, that can be decoded one block at a time.
pub trait Blocks: Copy {
    /// The size of a block as it is stored.
    const BYTES: usize;
    /// Whether decoding takes so many registers that a kernel cannot work on several rows at once.
    const NEEDS_MANY_REGISTERS: bool = false;

    /// The `count` blocks from the whole weight's value `start` on. In a quantised format, `start` must be the
    /// first value of a block.
    fn part(self, start: usize, count: usize) -> Self;

    /// A block's values, without its [`scale`](Self::scale).
    fn decode<I: Instructions>(self, isa: I, index: usize) -> Block;

    /// The factor on a decoded block, in a format that stores it apart.
    #[inline(always)]
    fn scale(self, _index: usize) -> Option<f32> {
        None
    }

    /// Where its first block is stored.
    fn address(self) -> *const u8;
}

/// Work that is compiled once for each stored format.
pub trait WithBlocks {
    fn with<B: Blocks>(self, weight: B);
}

/// What came of trying a way to compute that suits only some operands.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Attempt {
    Done,
    /// Nothing was done.
    Unsuitable,
}

impl Blocks for &[f32] {
    const BYTES: usize = 4 * BLOCK;

    #[inline(always)]
    fn part(self, start: usize, count: usize) -> Self {
        &self[start..][..count * BLOCK]
    }

    #[inline(always)]
    fn decode<I: Instructions>(self, _: I, index: usize) -> Block {
        self.as_chunks().0[index]
    }

    #[inline(always)]
    fn address(self) -> *const u8 {
        self.as_ptr().cast()
    }
}

impl Blocks for &[bf16] {
    const BYTES: usize = 2 * BLOCK;

    #[inline(always)]
    fn part(self, start: usize, count: usize) -> Self {
        &self[start..][..count * BLOCK]
    }

    #[inline(always)]
    fn decode<I: Instructions>(self, isa: I, index: usize) -> Block {
        isa.decode_bf16(&self.as_chunks().0[index])
    }

    #[inline(always)]
    fn address(self) -> *const u8 {
        self.as_ptr().cast()
    }
}

impl Blocks for &[f16] {
    const BYTES: usize = 2 * BLOCK;

    #[inline(always)]
    fn part(self, start: usize, count: usize) -> Self {
        &self[start..][..count * BLOCK]
    }

    #[inline(always)]
    fn decode<I: Instructions>(self, isa: I, index: usize) -> Block {
        isa.decode_f16(&self.as_chunks().0[index])
    }

    #[inline(always)]
    fn address(self) -> *const u8 {
        self.as_ptr().cast()
    }
}

/// Each block is an f16 scale and 32 signed bytes.
#[derive(Clone, Copy)]
pub struct Q8Blocks<'a>(pub &'a [[u8; 34]]);

impl Blocks for Q8Blocks<'_> {
    const BYTES: usize = 34;

    #[inline(always)]
    fn part(self, start: usize, count: usize) -> Self {
        Self(&self.0[start / BLOCK..][..count])
    }

    #[inline(always)]
    fn decode<I: Instructions>(self, isa: I, index: usize) -> Block {
        isa.decode_q8(&self.0[index])
    }

    #[inline(always)]
    fn address(self) -> *const u8 {
        self.0.as_ptr().cast()
    }
}

/// Each block is an f16 scale, an f16 minimum and 32 codes of four bits.
#[derive(Clone, Copy)]
pub struct Q4Blocks<'a>(pub &'a [[u8; 20]]);

impl Blocks for Q4Blocks<'_> {
    const BYTES: usize = 20;

    #[inline(always)]
    fn part(self, start: usize, count: usize) -> Self {
        Self(&self.0[start / BLOCK..][..count])
    }

    #[inline(always)]
    fn decode<I: Instructions>(self, isa: I, index: usize) -> Block {
        isa.decode_q4(&self.0[index])
    }

    #[inline(always)]
    fn address(self) -> *const u8 {
        self.0.as_ptr().cast()
    }
}

/// A packed weight's scale as it is stored: an f32, or the exponent of a power of two.
pub trait Scale: Copy {
    fn value(self) -> f32;
}

impl Scale for f32 {
    #[inline(always)]
    fn value(self) -> f32 {
        self
    }
}

impl Scale for u8 {
    #[inline(always)]
    fn value(self) -> f32 {
        power_of_two(self)
    }
}

/// Finds the scale of each block of a packed weight without dividing.
#[derive(Clone, Copy)]
pub struct BlockScales<'a, S> {
    scales: &'a [S],
    /// How many blocks lie between the start of the run, where `scales` begins, and the first block of this part.
    skipped: usize,
    /// Two to this power is how many blocks share a scale.
    shift: u32,
    /// The scales begin anew after this many blocks.
    blocks_per_run: usize,
}

impl<'a, S: Scale> BlockScales<'a, S> {
    /// In a packed weight, `block` values share a scale, which need not be our 32, and that count begins anew after
    /// every `run` values. It is `None` unless each block of 32 values has one scale, whose index a shift gives.
    #[inline(always)]
    pub fn of(scales: &'a [S], PackedSlices { block, run, .. }: PackedSlices) -> Option<Self> {
        // With `block >= run` the whole run has one scale, which any shift that covers the whole run finds.
        let values_per_scale = if block >= run { run.next_power_of_two() } else { block };
        if !values_per_scale.is_power_of_two() || values_per_scale < BLOCK || !run.is_multiple_of(BLOCK) {
            return None;
        }
        Some(Self { scales, skipped: 0, shift: (values_per_scale / BLOCK).ilog2(), blocks_per_run: run / BLOCK })
    }

    /// The scales of `count` blocks that lie in one run. `first_block` counts from the start of the whole weight.
    #[inline(always)]
    fn part(self, first_block: usize, count: usize) -> Self {
        // This is `blocks` divided by the number that share a scale, rounded up.
        let scales_for = |blocks: usize| (blocks + (1 << self.shift) - 1) >> self.shift;
        let skipped = first_block % self.blocks_per_run;
        let first_scale = first_block / self.blocks_per_run * scales_for(self.blocks_per_run);
        let scales = &self.scales[first_scale..][..scales_for(skipped + count)];
        Self { scales, skipped, ..self }
    }

    /// The scale of this part's block with this index.
    #[inline(always)]
    fn at(self, index: usize) -> f32 {
        self.scales[(self.skipped + index) >> self.shift].value()
    }
}

/// FP8, with a byte for each value.
#[derive(Clone, Copy)]
pub struct Fp8Blocks<'a> {
    pub codes: &'a [[u8; BLOCK]],
    pub scales: BlockScales<'a, f32>,
}

impl Blocks for Fp8Blocks<'_> {
    const BYTES: usize = BLOCK;
    const NEEDS_MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn part(self, start: usize, count: usize) -> Self {
        Self { codes: &self.codes[start / BLOCK..][..count], scales: self.scales.part(start / BLOCK, count) }
    }

    #[inline(always)]
    fn decode<I: Instructions>(self, isa: I, index: usize) -> Block {
        isa.decode_fp8(&self.codes[index])
    }

    #[inline(always)]
    fn scale(self, index: usize) -> Option<f32> {
        // The decoder's values are too small by this constant.
        Some(FP8_SHRINKAGE * self.scales.at(index))
    }

    #[inline(always)]
    fn address(self) -> *const u8 {
        self.codes.as_ptr().cast()
    }
}

/// NF4 or MXFP4.
#[derive(Clone, Copy)]
pub struct NibbleBlocks<'a, S> {
    pub codes: &'a [[u8; BLOCK / 2]],
    pub table: &'a NibbleTable,
    pub scales: BlockScales<'a, S>,
}

impl<S: Scale> Blocks for NibbleBlocks<'_, S> {
    const BYTES: usize = BLOCK / 2;
    const NEEDS_MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn part(self, start: usize, count: usize) -> Self {
        Self { codes: &self.codes[start / BLOCK..][..count], scales: self.scales.part(start / BLOCK, count), ..self }
    }

    #[inline(always)]
    fn decode<I: Instructions>(self, isa: I, index: usize) -> Block {
        isa.decode_nibbles(&self.codes[index], self.table)
    }

    #[inline(always)]
    fn scale(self, index: usize) -> Option<f32> {
        Some(self.scales.at(index))
    }

    #[inline(always)]
    fn address(self) -> *const u8 {
        self.codes.as_ptr().cast()
    }
}

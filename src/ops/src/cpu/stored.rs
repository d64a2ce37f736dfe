//! Weights in the format that they are stored in, upcast to f32 a few cache lines at a time as a matmul reads them.

use std::ops::Range;

use half::{bf16, f16, slice::HalfFloatSliceExt};
use pulp::Simd;

use super::{
    blocks::{Attempt, BlockScales, Blocks, Fp8Blocks, NibbleBlocks, Q4Blocks, Q8Blocks, WithBlocks},
    instructions::{BLOCK, Block, Instructions, NibbleTable, widen},
};
use crate::{
    Quantization,
    packed::{FP8_VALUES, power_of_two},
};

/// The bytes in a cache line.
pub const CACHE_LINE: usize = 64;

/// A weight's values as a flat slice of floats, or of quantised blocks.
#[derive(Clone, Copy)]
pub enum StoredWeights<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Blocks(Quantization, &'a [u8]),
    Packed(PackedSlices<'a>),
}

/// The parts of a [`PackedWeight`](crate::PackedWeight).
#[derive(Clone, Copy)]
pub struct PackedSlices<'a> {
    pub codes: &'a [u8],
    pub table: Table<'a>,
    pub scales: Scales<'a>,
    /// How many neighbouring values share a scale.
    pub block: usize,
    /// The blocks begin anew after this many values, so a run's last one may be short.
    pub run: usize,
}

/// The values of a packed weight's codes.
#[derive(Clone, Copy)]
pub enum Table<'a> {
    Nibbles(&'a NibbleTable),
    Fp8,
    OtherBytes(&'a [f32]),
}

impl<'a> Table<'a> {
    /// The table of 256 values.
    pub fn of_bytes(values: &'a [f32]) -> Self {
        // The bits are compared, since the table has NaNs.
        let is_fp8 = bytemuck::cast_slice::<_, u32>(values) == bytemuck::cast_slice::<_, u32>(&FP8_VALUES);
        if is_fp8 { Self::Fp8 } else { Self::OtherBytes(values) }
    }
}

#[derive(Clone, Copy)]
pub enum Scales<'a> {
    Floats(&'a [f32]),
    Exponents(&'a [u8]),
}

impl PackedSlices<'_> {
    /// Does `work` on the weight as blocks, if it is NF4, MXFP4 or FP8 with one scale for each block of 32.
    #[inline(always)]
    fn try_with_blocks(self, work: impl WithBlocks) -> Attempt {
        let codes = self.codes;
        match (self.table, self.scales) {
            (Table::Nibbles(table), Scales::Floats(scales)) => {
                let Some(scales) = BlockScales::of(scales, self) else { return Attempt::Unsuitable };
                work.with(NibbleBlocks { codes: codes.as_chunks().0, table, scales });
            }
            (Table::Nibbles(table), Scales::Exponents(scales)) => {
                let Some(scales) = BlockScales::of(scales, self) else { return Attempt::Unsuitable };
                work.with(NibbleBlocks { codes: codes.as_chunks().0, table, scales });
            }
            (Table::Fp8, Scales::Floats(scales)) => {
                let Some(scales) = BlockScales::of(scales, self) else { return Attempt::Unsuitable };
                work.with(Fp8Blocks { codes: codes.as_chunks().0, scales });
            }
            _ => return Attempt::Unsuitable,
        }
        Attempt::Done
    }

    fn scale(&self, index: usize) -> f32 {
        match self.scales {
            Scales::Floats(scales) => scales[index],
            Scales::Exponents(exponents) => power_of_two(exponents[index]),
        }
    }

    /// Writes the values from `start` on, one at a time, for sizes that [`Blocks`] cannot have.
    fn unpack(&self, mut start: usize, mut values: &mut [f32]) {
        while !values.is_empty() {
            let within_run = start % self.run;
            let scales_per_run = self.run.div_ceil(self.block);
            let scale = self.scale(start / self.run * scales_per_run + within_run / self.block);

            let left_in_block = self.block - within_run % self.block;
            let left_in_run = self.run - within_run;
            let count = left_in_block.min(left_in_run).min(values.len());
            let (block, rest) = values.split_at_mut(count);
            for (value, at) in block.iter_mut().zip(start..) {
                let unscaled = match self.table {
                    // A byte holds two codes, the first in its low half.
                    Table::Nibbles(table) => table.values[usize::from(self.codes[at / 2] >> (at % 2 * 4) & 15)],
                    Table::Fp8 => FP8_VALUES[usize::from(self.codes[at])],
                    Table::OtherBytes(table) => table[usize::from(self.codes[at])],
                };
                *value = unscaled * scale;
            }

            start += count;
            values = rest;
        }
    }
}

/// Decodes the blocks from the value `start` on.
struct Decode<'a, I> {
    isa: I,
    start: usize,
    decoded: &'a mut [Block],
}

impl<I: Instructions> WithBlocks for Decode<'_, I> {
    #[inline(always)]
    fn with<B: Blocks>(self, weight: B) {
        let part = weight.part(self.start, self.decoded.len());
        for (index, block) in self.decoded.iter_mut().enumerate() {
            let simd = self.isa.simd();
            let mut values = part.decode(self.isa, index);
            if let Some(scale) = part.scale(index) {
                for vector in <I::Simd>::as_mut_simd_f32s(&mut values).0 {
                    *vector = simd.mul_f32s(*vector, simd.splat_f32s(scale));
                }
            }
            *block = values;
        }
    }
}

impl<'a> StoredWeights<'a> {
    /// Does `work` on the weight as blocks of its format, if it has such blocks.
    #[inline(always)]
    pub fn try_with_blocks(self, work: impl WithBlocks) -> Attempt {
        match self {
            Self::F32(values) => work.with(values),
            Self::Bf16(values) => work.with(values),
            Self::F16(values) => work.with(values),
            Self::Blocks(Quantization::Q8, bytes) => work.with(Q8Blocks(bytes.as_chunks().0)),
            Self::Blocks(Quantization::Q4, bytes) => work.with(Q4Blocks(bytes.as_chunks().0)),
            Self::Packed(weight) => return weight.try_with_blocks(work),
        }
        Attempt::Done
    }

    /// Returns `scratch.len()` values of one row from `start` on as f32, converted into `scratch` unless they are f32
    /// already. In q8 and q4, the start and the length must be whole blocks.
    #[inline(always)]
    pub fn upcast<'s, I: Instructions>(self, isa: I, start: usize, scratch: &'s mut [f32]) -> &'s [f32]
    where
        'a: 's,
    {
        match self {
            Self::F32(values) => return &values[start..][..scratch.len()],
            Self::Bf16(values) => {
                for (float, &value) in scratch.iter_mut().zip(&values[start..]) {
                    *float = widen(value);
                }
            }
            _ => isa.enable(
                #[inline(always)]
                || self.decode(isa, start, scratch),
            ),
        }
        scratch
    }

    /// Fills `values` from `start` on: by whole blocks where that is possible, and otherwise one value at a time.
    #[inline(always)]
    fn decode<I: Instructions>(self, isa: I, start: usize, values: &mut [f32]) {
        let (decoded, rest) = values.as_chunks_mut();
        let is_whole = rest.is_empty() && start.is_multiple_of(BLOCK);
        if is_whole && self.try_with_blocks(Decode { isa, start, decoded }) == Attempt::Done {
            return;
        }

        match self {
            Self::F16(stored) => stored[start..][..values.len()].convert_to_f32_slice(values),
            Self::Packed(weight) => weight.unpack(start, values),
            _ => unreachable!("the rows of q8 and q4 are whole blocks, and the other formats need no decoding"),
        }
    }

    /// Where the values at these indices are stored. That may be beyond the weight's end, and is only for prefetching.
    #[inline(always)]
    pub fn addresses(self, indices: Range<usize>) -> Range<*const u8> {
        let (first, block_bytes) = match self {
            Self::F32(values) => (values.address(), <&[f32]>::BYTES),
            Self::Bf16(values) => (values.address(), <&[bf16]>::BYTES),
            Self::F16(values) => (values.address(), <&[f16]>::BYTES),
            Self::Blocks(Quantization::Q8, bytes) => (bytes.as_ptr(), Q8Blocks::BYTES),
            Self::Blocks(Quantization::Q4, bytes) => (bytes.as_ptr(), Q4Blocks::BYTES),
            Self::Packed(PackedSlices { codes, table: Table::Nibbles(_), .. }) => (codes.as_ptr(), BLOCK / 2),
            Self::Packed(PackedSlices { codes, .. }) => (codes.as_ptr(), BLOCK),
        };
        let start = first.wrapping_add(indices.start * block_bytes / BLOCK);
        let end = first.wrapping_add(indices.end * block_bytes / BLOCK);
        start..end
    }

    /// Asks for `count` values from `start` on to be brought into the cache.
    #[inline(always)]
    pub fn prefetch(self, start: usize, count: usize) {
        let Range { start: mut line, end } = self.addresses(start..start + count);
        while line < end {
            prefetch(line);
            line = line.wrapping_add(CACHE_LINE);
        }
    }
}

/// Hints that the cache line at `address` will be read soon.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

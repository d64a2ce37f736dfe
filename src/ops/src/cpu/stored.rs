//! Weights in the format that they are stored in, upcast to f32 a few cache lines at a time as a matmul reads them.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{Quantization, packed::power_of_two};

/// A weight's values as a flat slice of floats, or of quantised blocks.
#[derive(Clone, Copy)]
pub enum StoredWeights<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Blocks(Quantization, &'a [u8]),
    /// A packed weight, from the value with this index on.
    Packed(&'a PackedSlices<'a>, usize),
}

/// The parts of a [`PackedWeight`](crate::PackedWeight).
pub struct PackedSlices<'a> {
    pub codes: &'a [u8],
    pub table: &'a [f32],
    /// One of these two is empty.
    pub scales: (&'a [f32], &'a [u8]),
    pub block: usize,
    pub run: usize,
}

impl PackedSlices<'_> {
    /// Writes the values from `start` on, which is even, one block at a time.
    fn unpack(&self, mut start: usize, mut values: &mut [f32]) {
        while !values.is_empty() {
            let within = start % self.run;
            let index = start / self.run * self.run.div_ceil(self.block) + within / self.block;
            let scale = self.scales.0.get(index).copied().unwrap_or_else(|| power_of_two(self.scales.1[index]));
            let count = (self.block - within % self.block).min(self.run - within).min(values.len());
            let (block, rest) = values.split_at_mut(count);
            if let Ok(table) = <&[f32; 256]>::try_from(self.table) {
                block
                    .iter_mut()
                    .zip(&self.codes[start..])
                    .for_each(|(value, &code)| *value = table[usize::from(code)] * scale);
            } else {
                let table: [f32; 16] = std::array::from_fn(|code| self.table[code] * scale);
                for (pair, &byte) in block.as_chunks_mut().0.iter_mut().zip(&self.codes[start / 2..]) {
                    *pair = [table[usize::from(byte & 15)], table[usize::from(byte >> 4)]];
                }
            }
            (start, values) = (start + count, rest);
        }
    }
}

impl<'a> StoredWeights<'a> {
    /// The values from `start` on, which in a quantised format is the start of a row.
    pub fn starting_at(self, start: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[start..]),
            Self::Bf16(values) => Self::Bf16(&values[start..]),
            Self::F16(values) => Self::F16(&values[start..]),
            Self::Blocks(format, bytes) => {
                Self::Blocks(format, &bytes[start / Quantization::BLOCK * format.block_bytes()..])
            }
            Self::Packed(slices, first) => Self::Packed(slices, first + start),
        }
    }

    /// Returns `scratch.len()` values from `start` on as f32, converted into `scratch` unless they are f32 already. In
    /// a quantised format, the start and the length must be whole blocks.
    #[inline(always)]
    pub fn upcast<'s>(self, start: usize, scratch: &'s mut [f32]) -> &'s [f32]
    where
        'a: 's,
    {
        match self {
            Self::F32(values) => return &values[start..][..scratch.len()],
            Self::Bf16(values) => {
                for (floats, value) in scratch.iter_mut().zip(&values[start..]) {
                    *floats = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
            Self::F16(values) => values[start..][..scratch.len()].convert_to_f32_slice(scratch),
            Self::Packed(slices, first) => slices.unpack(first + start, scratch),
            // A scale d, then 32 signed bytes q: d·q.
            Self::Blocks(Quantization::Q8, bytes) => {
                for (block, floats) in blocks::<34>(bytes, start, scratch) {
                    let scale = read_f16(block, 0);
                    for i in 0..32 {
                        floats[i] = scale * f32::from(block[2 + i] as i8);
                    }
                }
            }
            // A scale d and a minimum m, then 16 bytes whose low nibbles q come before their high ones: d·q + m.
            Self::Blocks(Quantization::Q4, bytes) => {
                for (block, floats) in blocks::<20>(bytes, start, scratch) {
                    let scale = read_f16(block, 0);
                    let minimum = read_f16(block, 2);
                    for i in 0..16 {
                        floats[i] = scale * (i32::from(block[4 + i]) & 15) as f32 + minimum;
                    }
                    for i in 0..16 {
                        floats[16 + i] = scale * (i32::from(block[4 + i]) >> 4) as f32 + minimum;
                    }
                }
            }
        }
        scratch
    }

    /// Views bf16 values as two to a `u32`, the first in the low half. Other formats give `None`.
    #[inline(always)]
    pub fn bf16_pairs(self) -> Option<&'a [u32]> {
        let Self::Bf16(values) = self else { return None };
        bytemuck::try_cast_slice(values).ok().filter(|_| cfg!(target_endian = "little"))
    }

    /// Asks for `count` values from `start` on to be brought into the cache.
    #[inline(always)]
    pub fn prefetch(self, start: usize, count: usize) {
        let (base, bytes_in_32): (*const i8, usize) = match self {
            Self::F32(values) => (values.as_ptr().cast(), 128),
            Self::Bf16(values) => (values.as_ptr().cast(), 64),
            Self::F16(values) => (values.as_ptr().cast(), 64),
            Self::Blocks(Quantization::Q8, bytes) => (bytes.as_ptr().cast(), 34),
            Self::Blocks(Quantization::Q4, bytes) => (bytes.as_ptr().cast(), 20),
            Self::Packed(slices, first) => {
                let bytes_in_32 = if slices.table.len() == 16 { 16 } else { 32 };
                (slices.codes.as_ptr().wrapping_add(first * bytes_in_32 / 32).cast(), bytes_in_32)
            }
        };
        let first = base.wrapping_add(start * bytes_in_32 / 32);
        (0..count * bytes_in_32 / 32).step_by(64).for_each(|offset| prefetch(first.wrapping_add(offset)));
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

/// Pairs each quantised block from value `start` on with the 32 floats that it is to be written to.
#[inline(always)]
fn blocks<'b, const BYTES: usize>(
    bytes: &'b [u8],
    start: usize,
    floats: &'b mut [f32],
) -> impl Iterator<Item = (&'b [u8; BYTES], &'b mut [f32; Quantization::BLOCK])> {
    bytes.as_chunks().0[start / Quantization::BLOCK..].iter().zip(floats.as_chunks_mut().0)
}

/// Reads the finite f16 at byte `at`, by moving its bits into place and correcting the exponent's bias.
#[inline(always)]
fn read_f16(block: &[u8], at: usize) -> f32 {
    let bits = u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23)
}

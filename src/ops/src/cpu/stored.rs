//! Weights in the format that they are stored in, upcast to f32 a few cache lines at a time as a matmul reads them.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::Quantization;

/// A weight's values as a flat slice of floats, or of quantised blocks.
#[derive(Clone, Copy)]
pub enum StoredWeights<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Blocks(Quantization, &'a [u8]),
}

impl<'a> StoredWeights<'a> {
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

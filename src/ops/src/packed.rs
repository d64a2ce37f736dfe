//! A weight in the quantised form in which a checkpoint publishes it: FP8, MXFP4 or bitsandbytes' NF4.
//!
//! All three are one scheme. A value is a code of 4 or 8 bits that is looked up in a table, times its block's scale.

use candle_core::{DType, Device, Result, Tensor, bail};

/// A frozen `[rows, columns]` weight as codes and scales.
pub struct PackedWeight {
    pub shape: (usize, usize),
    /// Flat bytes. With a table of 16 values a byte holds two codes, the first in its low half.
    pub codes: Tensor,
    /// The f32 value of each of the 16 or 256 codes.
    pub table: Tensor,
    /// Flat, with one for each block. They are f32, or else bytes e that stand for 2^(e − 127).
    pub scales: Tensor,
    /// How many neighbouring values share a scale.
    pub block: usize,
    /// The blocks begin anew after this many values, which is a row or the whole weight. The last one may be short.
    pub run: usize,
}

/// The value of each FP8 code, which has a sign, four bits of exponent and three of mantissa.
pub static FP8_VALUES: [f32; 256] = {
    let mut values = [f32::NAN; 256];
    let mut code = 0;
    // The codes 0x7f and 0xff stay NaN. The top bit, 0x80, is the sign.
    while code < 0x7f {
        let exponent = code >> 3;
        let mantissa = code % 8;
        // A value is (1 + mantissa/8)·2^(exponent − 7), or (mantissa/8)·2⁻⁶ at exponent 0: a multiple of 1/1024.
        let multiple = if exponent == 0 { 2 * mantissa } else { (8 + mantissa) << exponent };
        values[code] = multiple as f32 / 1024.0;
        values[0x80 + code] = -values[code];
        code += 1;
    }
    values
};

/// The scale 2^(exponent − 127), made by placing the byte in an f32's exponent. So 0 gives zero, and 255 infinity.
#[inline(always)]
pub(crate) fn power_of_two(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << 23)
}

/// The rows of `table` that the `bytes` index.
fn look_up(table: &Tensor, bytes: &Tensor) -> Result<Tensor> {
    // An index of 255 in a tensor of bytes would select zeros.
    table.index_select(&bytes.to_dtype(DType::U32)?, 0)
}

impl PackedWeight {
    /// Kernels read this many values at once, and these must have one scale.
    const VECTOR: usize = 8;

    /// The number of its values.
    pub fn count(&self) -> usize {
        let (rows, columns) = self.shape;
        rows * columns
    }

    pub fn codes_in_a_byte(&self) -> usize {
        if self.table.elem_count() == 16 { 2 } else { 1 }
    }

    /// Fails unless there are as many codes and scales as the shape needs. The kernels rely on that.
    pub fn validate(&self) -> Result<()> {
        let has_whole_runs = self.block > 0 && self.run > 0 && self.count().is_multiple_of(self.run);
        let table_fits = [16, 256].contains(&self.table.elem_count());
        let codes_fit = self.codes.elem_count() == self.count().div_ceil(self.codes_in_a_byte());
        let scales_fit =
            has_whole_runs && self.scales.elem_count() == self.count() / self.run * self.run.div_ceil(self.block);
        if !(table_fits && codes_fit && scales_fit) {
            bail!("its codes and scales do not fit a shape of {:?}", self.shape);
        }
        Ok(())
    }

    /// Whether the kernels can multiply by it as it is. Any other has to be dequantised first.
    pub fn suits_kernels(&self) -> bool {
        let (_, columns) = self.shape;
        [columns, self.block, self.run].iter().all(|size| size.is_multiple_of(Self::VECTOR))
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(Self {
            codes: self.codes.to_device(device)?,
            table: self.table.to_device(device)?,
            scales: self.scales.to_device(device)?,
            ..*self
        })
    }

    /// The values as `[rows, columns]` in f32, by plain candle calls.
    pub fn dequantize(&self) -> Result<Tensor> {
        let by_byte = self.values_by_byte()?;
        let scales = self.scales_as_floats()?;
        let values = look_up(&by_byte, &self.codes)?.flatten_all()?.narrow(0, 0, self.count())?;

        // Each run is padded to whole blocks while it is scaled.
        let runs = self.count() / self.run;
        let blocks_per_run = self.run.div_ceil(self.block);
        let block_size = self.block.min(self.run);
        let padded = values.reshape((runs, self.run))?.pad_with_zeros(1, 0, blocks_per_run * block_size - self.run)?;
        let scaled = padded.reshape((runs * blocks_per_run, block_size))?.broadcast_mul(&scales.unsqueeze(1)?)?;
        scaled.reshape((runs, ()))?.narrow(1, 0, self.run)?.reshape(self.shape)
    }

    /// The one or two values that each of the 256 bytes stands for.
    fn values_by_byte(&self) -> Result<Tensor> {
        if self.codes_in_a_byte() == 1 {
            return Ok(self.table.clone());
        }
        let halves = (0..256u32).flat_map(|byte| [byte & 15, byte >> 4]);
        let halves = Tensor::from_iter(halves, self.codes.device())?;
        self.table.index_select(&halves, 0)?.reshape((256, 2))
    }

    fn scales_as_floats(&self) -> Result<Tensor> {
        if self.scales.dtype() != DType::U8 {
            return Ok(self.scales.clone());
        }
        let powers = Tensor::from_iter((0..=255).map(power_of_two), self.codes.device())?;
        look_up(&powers, &self.scales)
    }
}

#[cfg(test)]
mod tests {
    use super::FP8_VALUES;

    #[test]
    fn the_fp8_codes_have_the_values_of_e4m3() {
        let known = [(0x00, 0.0), (0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0x7e, 448.0), (0xc4, -3.0)];
        for (code, value) in known {
            assert_eq!(FP8_VALUES[code], value);
        }
        assert!(FP8_VALUES[0x7f].is_nan() && FP8_VALUES[0xff].is_nan());
    }
}

//! The state of one trial, and the seeded inputs that it draws.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::outcome::{Outcome, Values};
use crate::{Backend, Compute, Matrix, PackedWeight, Packing, Quantization, random::Draws};

/// One run of a kernel's trial on one backend. It draws the inputs, and collects the results.
pub struct Trial<'a> {
    pub compute: &'a Compute,
    pub backend: &'a dyn Backend,
    pub draws: Draws,
    pub outcomes: Vec<Outcome>,
}

/// One kind of [`PackedWeight`], whose fields say what `block` and `run` are.
struct PackedFormat {
    table_size: usize,
    block: usize,
    run: usize,
    has_exponents: bool,
}

impl Trial<'_> {
    /// A number from `least` to `most`.
    pub fn between(&mut self, least: usize, most: usize) -> usize {
        least + self.draws.below(most - least + 1)
    }

    /// A number from `least` to `most`, rounded up to a multiple of 8, the elements that a kernel's thread takes at
    /// once. Each trial has an aligned shape, with such widths, and another with odd ones.
    pub fn aligned_width(&mut self, least: usize, most: usize) -> usize {
        self.between(least, most).next_multiple_of(8)
    }

    /// A number from `least` to `most`, rounded up to an odd number.
    pub fn odd_width(&mut self, least: usize, most: usize) -> usize {
        self.between(least, most) | 1
    }

    pub fn width(&mut self, least: usize, most: usize, is_aligned: bool) -> usize {
        if is_aligned { self.aligned_width(least, most) } else { self.odd_width(least, most) }
    }

    /// A prefix's length, from 1 to `most`. Unless the shape is aligned, it is 0 half of the time.
    pub fn prefix_length(&mut self, most: usize, is_aligned: bool) -> usize {
        let has_prefix = is_aligned || self.draws.below(2) == 1;
        let length = self.between(1, most);
        if has_prefix { length } else { 0 }
    }

    /// Values within ±2 that every type holds exactly.
    pub fn on_host(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let values = (0..rows * columns).map(|_| self.exact_value()).collect();
        Tensor::from_vec(values, (rows, columns), &Device::Cpu)
    }

    /// A multiple of 1/32 within ±2, for which bf16 has enough bits.
    fn exact_value(&mut self) -> f32 {
        (self.draws.within(2.0) * 32.0).round() / 32.0
    }

    /// A matrix on the device, in f32.
    pub fn floats(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        self.on_host(rows, columns)?.to_device(&self.compute.device)
    }

    /// A vector on the device, in f32.
    pub fn vector(&mut self, length: usize) -> Result<Tensor> {
        self.floats(1, length)?.squeeze(0)
    }

    /// A matrix on the device, in the type of the activations.
    pub fn matrix(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        self.scaled_matrix(rows, columns, 1.0)
    }

    pub fn scaled_matrix(&mut self, rows: usize, columns: usize, factor: f64) -> Result<Tensor> {
        let values = self.on_host(rows, columns)?.affine(factor, 0.0)?;
        values.to_dtype(self.compute.dtype)?.to_device(&self.compute.device)
    }

    /// A vector to which `change` is applied before it is uploaded. On a card that would take candle's kernels, whose
    /// first use waits for the driver's compiler.
    pub fn changed_vector(&mut self, length: usize, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let values = self.on_host(1, length)?.squeeze(0)?;
        change(&values)?.to_device(&self.compute.device)
    }

    /// Records results for the comparison. `name` is shown by `doctor`, and is a value in its JSON.
    pub fn keep(&mut self, name: &'static str, results: impl IntoIterator<Item = Tensor>) -> Result<()> {
        for result in results {
            self.outcomes.push(Outcome { name, values: Values::of(&result)? });
        }
        Ok(())
    }

    /// Three rows that share `prefix` tokens. After those, one has `longest` tokens, another under 8, and the third
    /// under half of `longest`.
    pub fn batch(&mut self, prefix: usize, longest: usize) -> Packing {
        let lengths = [longest, self.draws.below(8), self.draws.below(longest / 2)];
        let mut rows = Vec::new();
        // A packing shares equal ids, so the prefix has the id 0 and each row goes on with an id of its own.
        for (id, length) in (1..).zip(lengths) {
            rows.push([vec![0; prefix], vec![id; length]].concat());
        }
        self.draws.shuffle(&mut rows);

        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        let (packing, _) = Packing::of(&rows);
        packing
    }

    /// Groups of one to three rows behind `prefix` tokens. Their stems and rows have up to `longest` tokens, or none.
    /// A stem is what the rows of one group share after the prefix.
    pub fn tree(&mut self, prefix: usize, longest: usize) -> Packing {
        let mut groups = [3, 1, 2];
        self.draws.shuffle(&mut groups);

        let mut rows = Vec::new();
        // A packing shares equal ids. The prefix has 0, the stems 1 to 3, and a group's rows go on with 10 to 12.
        for (stem_id, size) in (1..).zip(groups) {
            let longest_stem = if size == 3 { longest } else { 3 };
            let stem_length = self.between(1, longest_stem);
            let short = self.draws.below(3);
            let any = self.draws.below(longest);
            let lengths = [any, short, longest];
            for (id, &length) in (10..).zip(&lengths[..size]) {
                rows.push([vec![0; prefix], vec![stem_id; stem_length], vec![id; length]].concat());
            }
        }

        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        let lengths = rows.iter().map(|row| row.len()).collect();
        let may_share = true;
        let (packing, _) = Packing::of_groups(&rows, &groups, lengths, may_share);
        packing
    }

    /// A weight in each quantised form: Q8, Q4, and codes of 8 and of 4 bits. `columns` is a multiple of 32.
    pub fn quantized(&mut self, rows: usize, columns: usize) -> Result<Vec<Matrix>> {
        let mut all = Vec::new();
        for format in [Quantization::Q8, Quantization::Q4] {
            let weight = self.on_host(rows, columns)?;
            all.push(Matrix::quantize(&weight, format, &self.compute.device)?);
        }

        // Blocks that end early in each row, blocks that cross rows, and scales that are exponents.
        for format in [
            PackedFormat { table_size: 256, block: 40, run: columns, has_exponents: false },
            PackedFormat { table_size: 16, block: 64, run: rows * columns, has_exponents: false },
            PackedFormat { table_size: 16, block: 32, run: columns, has_exponents: true },
        ] {
            all.push(self.packed(rows, columns, format)?);
        }
        Ok(all)
    }

    fn packed(&mut self, rows: usize, columns: usize, format: PackedFormat) -> Result<Matrix> {
        let PackedFormat { table_size, block, run, has_exponents } = format;
        let codes_in_a_byte = if table_size == 16 { 2 } else { 1 };
        let runs = rows * columns / run;
        let blocks = runs * run.div_ceil(block);

        let codes = self.bytes(rows * columns / codes_in_a_byte, 0, 255)?;
        // These bytes stand for the scales ¼, ½ and 1.
        let exponents = self.bytes(blocks, 125, 127)?;
        let scales = if has_exponents { exponents } else { self.vector(blocks)? };
        let table = self.vector(table_size)?;

        let weight = PackedWeight { shape: (rows, columns), codes, table, scales, block, run };
        Ok(Matrix::Packed { weight: Arc::new(weight), transposed: false })
    }

    fn bytes(&mut self, count: usize, least: usize, most: usize) -> Result<Tensor> {
        let bytes: Vec<_> = (0..count).map(|_| self.between(least, most) as u8).collect();
        Tensor::new(bytes, &self.compute.device)
    }
}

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

impl Trial<'_> {
    /// A number from `least` to `most`.
    pub fn between(&mut self, least: usize, most: usize) -> usize {
        least + self.draws.below(most - least + 1)
    }

    /// A number from `least` to `most`, rounded up to a multiple of 8 if `is_aligned`, and otherwise to an odd number.
    pub fn width(&mut self, least: usize, most: usize, is_aligned: bool) -> usize {
        let width = self.between(least, most);
        if is_aligned { width.next_multiple_of(8) } else { width | 1 }
    }

    /// Values within ±2 that every type holds exactly.
    pub fn on_host(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let values = (0..rows * columns).map(|_| (self.draws.within(2.0) * 32.0).round() / 32.0).collect();
        Tensor::from_vec(values, (rows, columns), &Device::Cpu)
    }

    pub fn floats(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        self.on_host(rows, columns)?.to_device(&self.compute.device)
    }

    pub fn vector(&mut self, length: usize) -> Result<Tensor> {
        self.floats(1, length)?.squeeze(0)
    }

    pub fn matrix(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        self.scaled_matrix(rows, columns, 1.0)
    }

    pub fn scaled_matrix(&mut self, rows: usize, columns: usize, factor: f64) -> Result<Tensor> {
        self.on_host(rows, columns)?.affine(factor, 0.0)?.to_dtype(self.compute.dtype)?.to_device(&self.compute.device)
    }

    /// A vector that is changed on the host. On a card, the first use of candle's kernels waits for the driver's compiler.
    pub fn changed_vector(&mut self, length: usize, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        change(&self.on_host(1, length)?.squeeze(0)?)?.to_device(&self.compute.device)
    }

    /// Records results for the comparison. `name` is shown by `doctor`, and is a value in its JSON.
    pub fn keep(&mut self, name: &'static str, results: impl IntoIterator<Item = Tensor>) -> Result<()> {
        for result in results {
            self.outcomes.push(Outcome { name, values: Values::of(&result)? });
        }
        Ok(())
    }

    /// Three rows that share `prefix` tokens. The first has `longest` more, and the others fewer or none.
    pub fn batch(&mut self, prefix: usize, longest: usize) -> Packing {
        let lengths = [longest, self.draws.below(8), self.draws.below(longest / 2)];
        let mut rows: Vec<_> = (1..).zip(lengths).map(|(id, own)| [vec![0; prefix], vec![id; own]].concat()).collect();
        self.draws.shuffle(&mut rows);
        Packing::of(&rows.iter().map(Vec::as_slice).collect::<Vec<_>>()).0
    }

    /// Groups of one to three rows behind `prefix` tokens. Their stems and rows have up to `longest` tokens, or none.
    pub fn tree(&mut self, prefix: usize, longest: usize) -> Packing {
        let (mut groups, mut rows) = ([3, 1, 2], Vec::new());
        self.draws.shuffle(&mut groups);
        for (size, id) in groups.into_iter().zip(1..) {
            let stem = vec![id; 1 + self.draws.below(if size == 3 { longest } else { 3 })];
            let lengths = [longest, self.draws.below(3), self.draws.below(longest)];
            let row = |(own, id)| [vec![0; prefix], stem.clone(), vec![id; own]].concat();
            rows.extend(lengths.into_iter().rev().zip(10..).take(size).map(row));
        }
        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        Packing::of_groups(&rows, &groups, rows.iter().map(|row| row.len()).collect(), true).0
    }

    /// A weight in each quantised form: Q8, Q4, and codes of 8 and of 4 bits. `columns` is a multiple of 32.
    pub fn quantized(&mut self, rows: usize, columns: usize) -> Result<Vec<Matrix>> {
        let (device, mut all) = (&self.compute.device, Vec::new());
        for format in [Quantization::Q8, Quantization::Q4] {
            all.push(Matrix::quantize(&self.on_host(rows, columns)?, format, device)?);
        }
        // Blocks that end early in each row, blocks that cross rows, and scales that are exponents.
        for (codes, block, run) in [(256, 40, columns), (16, 64, rows * columns), (16, 32, columns)] {
            let blocks = rows * columns / run * run.div_ceil(block);
            let mut bytes = |count: usize, least: usize, most: usize| {
                Tensor::from_iter((0..count).map(|_| self.between(least, most) as u8), device)
            };
            let (stored, exponents) =
                (bytes(rows * columns / if codes == 16 { 2 } else { 1 }, 0, 255)?, bytes(blocks, 125, 127)?);
            let scales = if block == 32 { exponents } else { self.vector(blocks)? };
            let weight =
                PackedWeight { shape: (rows, columns), codes: stored, table: self.vector(codes)?, scales, block, run };
            all.push(Matrix::Packed { weight: Arc::new(weight), transposed: false });
        }
        Ok(all)
    }
}

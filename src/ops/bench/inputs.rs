//! A case's sizes, and random tensors of those sizes.

use std::{collections::HashMap, sync::Arc};

use candle_core::{Context, DType, Device, Result, Tensor};
use loradeck_ops::{Compute, Matrix, PackedWeight, Packing, Quantization, random::Key};

/// Larger tensors repeat this many random values. It is odd, so that no two rows are alike.
const PERIOD: usize = 1_000_003;

pub struct Inputs<'a> {
    pub operation: &'a str,
    pub compute: &'a Compute,
    sizes: HashMap<&'a str, usize>,
}

/// `[rows, columns]` of the values in `pattern`, again and again.
fn repeated(pattern: &Tensor, rows: usize, columns: usize) -> Result<Tensor> {
    let count = rows * columns;
    let copies = vec![pattern; count.div_ceil(pattern.elem_count())];
    Tensor::cat(&copies, 0)?.narrow(0, 0, count)?.reshape((rows, columns))
}

/// Values within ±1, on the host.
fn pattern(rows: usize, columns: usize) -> Result<Tensor> {
    let mut draws = Key(rows as u64).with(columns as u64).draws();
    Tensor::from_iter((0..PERIOD.min(rows * columns)).map(|_| draws.within(1.0)), &Device::Cpu)
}

impl<'a> Inputs<'a> {
    pub fn parse(case: &'a str, compute: &'a Compute) -> Result<Self> {
        let mut words = case.split_whitespace();
        let operation = words.next().context("a case is empty")?;
        let mut sizes = HashMap::new();
        for word in words {
            let (name, size) = word.split_once('=').context("a size is written as NAME=NUMBER")?;
            sizes.insert(name, size.parse()?);
        }
        Ok(Self { operation, compute, sizes })
    }

    /// A size that the case does not give is 0.
    pub fn size(&self, name: &str) -> usize {
        self.sizes.get(name).copied().unwrap_or(0)
    }

    /// Whether the case sets this flag or size to more than 0.
    pub fn is(&self, name: &str) -> bool {
        self.size(name) > 0
    }

    /// Values within ±`limit` of `centre`.
    pub fn around(&self, centre: f64, limit: f64, shape: [usize; 2], dtype: DType) -> Result<Tensor> {
        let [rows, columns] = shape;
        let values = pattern(rows, columns)?.affine(limit, centre)?.to_dtype(dtype)?;
        repeated(&values.to_device(&self.compute.device)?, rows, columns)
    }

    /// Values within ±1, in the type of the activations.
    pub fn matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        self.around(0.0, 1.0, [rows, columns], self.compute.dtype)
    }

    /// Values within ±1, in f32.
    pub fn floats(&self, rows: usize, columns: usize) -> Result<Tensor> {
        self.around(0.0, 1.0, [rows, columns], DType::F32)
    }

    /// A weight in the format that the case names: `q4`, `q8`, `mxfp4` or none.
    pub fn weight(&self, rows: usize, columns: usize) -> Result<Matrix> {
        let device = &self.compute.device;
        for (name, format) in [("q4", Quantization::Q4), ("q8", Quantization::Q8)] {
            if self.is(name) {
                let values = repeated(&pattern(rows, columns)?, rows, columns)?;
                return Matrix::quantize(&values, format, device);
            }
        }
        if !self.is("mxfp4") {
            return Ok(Matrix::Dense(self.matrix(rows, columns)?));
        }

        // MXFP4 has two codes in each byte, and an exponent byte for each block of 32. The byte 127 stands for 2⁰.
        let weight = PackedWeight {
            shape: (rows, columns),
            codes: self.around(127.0, 127.0, [rows, columns / 2], DType::U8)?.flatten_all()?,
            table: self.floats(1, 16)?.flatten_all()?,
            scales: self.around(126.0, 1.0, [rows, columns / 32], DType::U8)?.flatten_all()?,
            block: 32,
            run: columns,
        };
        Ok(Matrix::Packed { weight: Arc::new(weight), transposed: false })
    }

    /// `rows` rows of `tokens` tokens each, which share nothing.
    pub fn packing(&self) -> Packing {
        let count = self.size("rows").max(1) as u32;
        let rows: Vec<_> = (0..count).map(|id| vec![id; self.size("tokens")]).collect();
        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        let (packing, _) = Packing::of(&rows);
        packing
    }
}

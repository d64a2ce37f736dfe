//! Describes a frozen weight in any stored format to the kernels of dequantize.cuh, and dequantises a whole one.

use candle_core::{DType, Result, Tensor};

use super::state::Fused;
use crate::{
    Matrix, Quantization,
    cuda::launch::{Span, arguments},
};

#[derive(Clone, Copy, Default)]
#[repr(i32)]
enum Format {
    #[default]
    Dense,
    Floats,
    Q8,
    Q4,
    Packed,
}

/// `Weight` in dequantize.cuh.
#[derive(Default)]
#[repr(C)]
pub struct Weight<'a> {
    dense: Span<'a>,
    floats: Span<'a>,
    blocks: Span<'a>,
    codes: Span<'a>,
    exponents: Span<'a>,
    table: Span<'a>,
    run: u64,
    block: u64,
    format: Format,
}

arguments!(Weight<'_>);

impl<'a> Weight<'a> {
    /// A weight as it is stored. A dense one is in f32 or in `dtype`.
    pub fn of(matrix: &'a Matrix, dtype: DType) -> Result<Self> {
        let whole = |tensor: &'a Tensor, dtype| Span::new(tensor, dtype, tensor.elem_count());
        let none = Self::default();
        Ok(match matrix {
            Matrix::Dense(values) if values.dtype() == dtype => Self { dense: whole(values, dtype)?, ..none },
            Matrix::Dense(values) => Self { floats: whole(values, DType::F32)?, format: Format::Floats, ..none },
            Matrix::Blocks { blocks, format, .. } => {
                let format = if *format == Quantization::Q8 { Format::Q8 } else { Format::Q4 };
                Self { blocks: Span::blocks(blocks)?, format, ..none }
            }
            Matrix::Packed { weight, .. } => {
                let scales = |dtype| {
                    let found = Some(&weight.scales).filter(|scales| scales.dtype() == dtype);
                    Span::optional(found, dtype, weight.scales.elem_count())
                };
                Self {
                    floats: scales(DType::F32)?,
                    codes: whole(&weight.codes, DType::U8)?,
                    exponents: scales(DType::U8)?,
                    table: whole(&weight.table, DType::F32)?,
                    run: weight.run as u64,
                    block: weight.block as u64,
                    format: Format::Packed,
                    ..none
                }
            }
        })
    }
}

impl Fused {
    /// A quantised weight in the activations' type.
    pub(super) fn launch_dequantize(&self, matrix: &Matrix) -> Result<Tensor> {
        let (rows, columns) = matrix.dims2()?;
        let y = self.output(if matrix.is_transposed() { (columns, rows) } else { (rows, columns) }, self.dtype)?;
        let (weight, to) = (Weight::of(matrix, self.dtype)?, Span::new(&y, self.dtype, rows * columns)?);
        // SAFETY: these are the parameters in dequantize.cuh, and the result has the weight's size.
        unsafe { self.module.launch("dequantize", [rows * columns, 1, 1], &[&weight, &to]) }?;
        if matrix.is_transposed() { y.t() } else { Ok(y) }
    }
}

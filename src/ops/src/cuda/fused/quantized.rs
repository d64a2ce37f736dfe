//! Describes a quantised weight to the kernels, and launches those of quantized_matmul.cuh and row_norms.cuh.

use candle_core::{DType, Result, Tensor, bail};

use super::state::Fused;
use crate::{
    Matrix, PackedWeight, Quantization,
    cuda::launch::{Span, VECTOR, arguments, int},
};

/// The most tokens that are multiplied by a weight as it is stored. For more, dequantising it for cuBLAS costs less.
const FEW_TOKENS: usize = 32;

#[derive(Clone, Copy, Default)]
#[repr(i32)]
enum Format {
    #[default]
    Q8,
    Q4,
    Packed,
}

/// `Divisor` in quantized.cuh, with which a kernel divides by multiplying: 2⁶⁴ over a quarter of the divisor, rounded
/// up. The kernel takes a quarter of the dividend too, so that a dividend below 2³⁴ fits in 32 bits.
#[derive(Default)]
#[repr(C)]
struct Divisor(u64);

impl Divisor {
    /// The kernels divide only numbers below this.
    const LIMIT: usize = 1 << 34;

    /// `divisor` is a multiple of 8.
    fn of(divisor: usize) -> Self {
        Self(u64::MAX / (divisor as u64 / 4) + 1)
    }
}

/// `Quantized` in quantized.cuh. Q8 and Q4 set only `blocks`, `values` and `format`. The rest is a [`PackedWeight`].
#[derive(Default)]
#[repr(C)]
pub struct Quantized<'a> {
    blocks: Span<'a>,
    codes: Span<'a>,
    /// The scales are in either `exponents` or `floats`, and the other is absent.
    exponents: Span<'a>,
    floats: Span<'a>,
    table: Span<'a>,
    /// How many values the weight has.
    values: u64,
    /// The blocks that share a scale begin anew after this many values.
    run: u64,
    by_run: Divisor,
    by_block: Divisor,
    blocks_in_run: i32,
    format: Format,
}

arguments!(Quantized<'_>);

impl<'a> Quantized<'a> {
    /// A weight as it is stored, unless it is dense.
    pub fn of(matrix: &'a Matrix) -> Result<Option<Self>> {
        match matrix {
            Matrix::Dense(_) => Ok(None),
            Matrix::Blocks { blocks, format, .. } => Ok(Some(Self {
                blocks: Span::blocks(blocks)?,
                values: blocks.shape().elem_count() as u64,
                format: if *format == Quantization::Q8 { Format::Q8 } else { Format::Q4 },
                ..Self::default()
            })),
            Matrix::Packed { weight, .. } => Self::packed(weight).map(Some),
        }
    }

    fn packed(weight: &'a PackedWeight) -> Result<Self> {
        if !weight.suits_kernels() || weight.count() >= Divisor::LIMIT {
            bail!("the kernels cannot read a weight of {:?} in blocks of {}", weight.shape, weight.block);
        }
        let has_exponents = weight.scales.dtype() == DType::U8;
        let scales = Span::whole(&weight.scales, if has_exponents { DType::U8 } else { DType::F32 })?;
        Ok(Self {
            blocks: Span::default(),
            codes: Span::whole(&weight.codes, DType::U8)?,
            exponents: if has_exponents { scales } else { Span::default() },
            floats: if has_exponents { Span::default() } else { scales },
            table: Span::whole(&weight.table, DType::F32)?,
            values: weight.count() as u64,
            run: weight.run as u64,
            by_run: Divisor::of(weight.run),
            // No block reaches past the end of its run.
            by_block: Divisor::of(weight.block.min(weight.run)),
            blocks_in_run: int(weight.run.div_ceil(weight.block))?,
            format: Format::Packed,
        })
    }
}

/// Whether `a·b` is a linear layer's product for so few tokens that it reads `b` as it is stored.
pub fn is_for_few_tokens(a: &Tensor, b: &Matrix) -> bool {
    let is_aligned = a.is_contiguous() && a.layout().start_offset().is_multiple_of(VECTOR);
    // A linear layer computes x·Wᵀ, so its `b` is the transpose of what is stored.
    b.is_transposed() && is_aligned && a.dims()[0] <= FEW_TOKENS
}

impl Fused {
    /// A weight in the activations' type.
    pub(super) fn launch_dequantize(&self, matrix: &Matrix) -> Result<Tensor> {
        let Some(weight) = Quantized::of(matrix)? else { return matrix.to_dtype(self.dtype) };
        let (rows, columns) = matrix.dims2()?;
        let stored_shape = if matrix.is_transposed() { (columns, rows) } else { (rows, columns) };
        let y = self.output(stored_shape, self.dtype)?;

        let to = Span::whole(&y, self.dtype)?;
        // A launch takes the problem's size along x, y and z, and works out the grid from the kernel's tile.
        // SAFETY: these are the parameters in quantized_matmul.cuh, and the result has the weight's size.
        unsafe { self.module.launch("dequantize", [rows * columns, 1, 1], &[&weight, &to]) }?;
        if matrix.is_transposed() { y.t() } else { Ok(y) }
    }

    /// `accumulator + scale·x·Wᵀ`, for a quantised W of `width` rows.
    pub(super) fn launch_quantized_matmul(
        &self,
        x: &Tensor,
        weight: &Quantized,
        width: usize,
        scale: f32,
        accumulator: Option<Tensor>,
    ) -> Result<Tensor> {
        let (tokens, depth) = x.dims2()?;
        if weight.values != (width * depth) as u64 {
            bail!("cannot multiply [{tokens}, {depth}] by {} values in {width} rows", weight.values);
        }
        let adds_to_y = i32::from(accumulator.is_some());
        let y = self.accumulator_or_output(accumulator, tokens, width)?;
        let from = Span::whole(x, self.dtype)?;
        let to = Span::whole(&y, self.dtype)?;
        // SAFETY: these are the parameters in quantized_matmul.cuh, and the sizes are the tensors' own.
        unsafe {
            self.module.launch(
                "quantized_matmul",
                [width, tokens, 1],
                &[weight, &from, &to, &int(tokens)?, &int(depth)?, &int(width)?, &scale, &adds_to_y],
            )
        }?;
        Ok(y)
    }

    /// Σx² of each row of a weight that is not transposed, and is quantised or in the activations' type.
    pub(super) fn launch_squared_row_norms(&self, matrix: &Matrix) -> Result<Tensor> {
        let (rows, width) = matrix.dims2()?;
        let sums = self.output(rows, DType::F32)?;
        let to = Span::whole(&sums, DType::F32)?;
        if let Some(weight) = Quantized::of(matrix)? {
            // SAFETY: these are the parameters in row_norms.cuh, and there is a sum for each of the weight's rows.
            unsafe { self.module.launch("squared_row_norms_quantized", [rows, 1, 1], &[&weight, &to, &int(width)?]) }?;
        } else {
            let values = matrix.to_dtype(self.dtype)?.contiguous()?;
            let from = Span::whole(&values, self.dtype)?;
            // SAFETY: as above.
            unsafe { self.module.launch("squared_row_norms", [rows, 1, 1], &[&from, &to, &int(width)?]) }?;
        }
        Ok(sums)
    }
}

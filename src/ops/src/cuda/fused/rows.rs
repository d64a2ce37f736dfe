//! Launches the kernels of rows.cuh, which select, add up and copy the rows of matrices.

use candle_core::{DType, Result, Tensor, bail};

use super::state::Fused;
use crate::{
    Selection,
    cuda::launch::{Span, VECTOR, int},
};

impl Fused {
    /// The rows of `x` at the u32 indices `rows`, which may repeat.
    pub(super) fn launch_select_rows(&self, x: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let x = x.contiguous()?;
        let rows = rows.contiguous()?;
        let count = rows.dims1()?;
        let (_, width) = x.dims2()?;
        let y = self.output((count, width), self.dtype)?;

        let from = Span::whole(&x, self.dtype)?;
        let to = Span::new(&y, self.dtype, count * width)?;
        let rows = Span::new(&rows, DType::U32, count)?;
        // SAFETY: these are the parameters in rows.cuh, and the kernel checks each index against `x`.
        unsafe { self.module.launch("select_rows", [count, width, 1], &[&from, &rows, &to, &int(width)?]) }?;
        Ok(y)
    }

    /// The gradient of [`Self::launch_select_rows`]: for each row of its input, the sum of the rows of `dy` that came
    /// from it. For row r, the selection lists those at `places[starts[r]..starts[r + 1]]`.
    pub(super) fn launch_select_rows_backward(&self, dy: &Tensor, selection: &Selection) -> Result<Tensor> {
        let dy = dy.contiguous()?;
        let (selected, width) = dy.dims2()?;
        let rows = selection.starts.elem_count() - 1;
        let dx = self.output((rows, width), self.dtype)?;

        let from = Span::new(&dy, self.dtype, selected * width)?;
        let to = Span::new(&dx, self.dtype, rows * width)?;
        let starts = Span::new(&selection.starts, DType::U32, rows + 1)?;
        let places = Span::new(&selection.places, DType::U32, selected)?;
        // SAFETY: these are the parameters in rows.cuh. A selection has one place for each row of `dy`.
        unsafe { self.module.launch("sum_rows", [rows, width, 1], &[&from, &starts, &places, &to, &int(width)?]) }?;
        Ok(dx)
    }

    /// The sum over the middle dimension of `parts: [rows, count, width]`, as `[rows, width]`.
    pub(super) fn launch_sum_parts(&self, parts: Tensor) -> Result<Tensor> {
        let (rows, count, width) = parts.dims3()?;
        if count == 1 {
            return parts.reshape((rows, width));
        }
        let y = self.output((rows, width), self.dtype)?;
        let from = Span::whole(&parts, self.dtype)?;
        let to = Span::whole(&y, self.dtype)?;
        // A thread takes one vector, which must lie in one row, so each row counts as whole vectors.
        let work = [rows * width.next_multiple_of(VECTOR), 1, 1];
        // SAFETY: these are the parameters in rows.cuh, and there are `count` parts for each sum.
        unsafe { self.module.launch("sum_parts", work, &[&from, &to, &int(count)?, &int(width)?]) }?;
        Ok(y)
    }

    /// A copy of a matrix whose rows are contiguous, without what lies between them.
    pub(super) fn launch_contiguous(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.output(x.shape(), self.dtype)?;
        self.launch_copy(x, &y)?;
        Ok(y)
    }

    /// Copies between two matrices of one shape, whose rows are contiguous and may lie any distance apart.
    pub(super) fn launch_copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        let (rows, width) = from.dims2()?;
        let has_contiguous_rows = |matrix: &Tensor| width <= 1 || matrix.stride()[1] == 1;
        if from.shape() != to.shape() || !has_contiguous_rows(from) || !has_contiguous_rows(to) {
            bail!("cannot copy the rows of {:?} to {:?}", from.layout(), to.layout());
        }

        let source = Span::with_gaps(from, self.dtype)?;
        let target = Span::with_gaps(to, self.dtype)?;
        // A thread copies one vector. So that its store is aligned, a row's first vector may begin before the row does.
        let most_columns_before_row = VECTOR - 1;
        let work = [rows, most_columns_before_row + width, 1];
        // SAFETY: these are the parameters in rows.cuh, and the strides are the tensors' own.
        unsafe {
            self.module.launch(
                "copy_matrix",
                work,
                &[&source, &target, &int(from.stride()[0])?, &int(to.stride()[0])?, &int(width)?],
            )
        }
    }
}

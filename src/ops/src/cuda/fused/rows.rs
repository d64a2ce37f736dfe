//! Launches the kernels of rows.cuh and loss.cuh, whose blocks each work within one row of a matrix.

use candle_core::{DType, Result, Tensor, bail};

use super::state::Fused;
use crate::{
    Selection,
    cuda::launch::{Span, int},
};

impl Fused {
    pub(super) fn launch_select_rows(&self, x: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let (x, rows) = (x.contiguous()?, rows.contiguous()?);
        let (count, width) = (rows.dims1()?, x.dims2()?.1);
        let y = self.output((count, width), self.dtype)?;
        let (from, to) = (Span::new(&x, self.dtype, x.elem_count())?, Span::new(&y, self.dtype, count * width)?);
        let rows = Span::new(&rows, DType::U32, count)?;
        // SAFETY: these are the parameters in rows.cuh, and the kernel checks each index against `x`.
        unsafe { self.module.launch("select_rows", [count, width, 1], &[&from, &rows, &to, &int(width)?]) }?;
        Ok(y)
    }

    pub(super) fn launch_sum_rows(&self, dy: &Tensor, selection: &Selection) -> Result<Tensor> {
        let (dy, (selected, width)) = (dy.contiguous()?, dy.dims2()?);
        let rows = selection.starts.elem_count() - 1;
        let dx = self.output((rows, width), self.dtype)?;
        let (from, to) = (Span::new(&dy, self.dtype, selected * width)?, Span::new(&dx, self.dtype, rows * width)?);
        let starts = Span::new(&selection.starts, DType::U32, rows + 1)?;
        let places = Span::new(&selection.places, DType::U32, selected)?;
        // SAFETY: these are the parameters in rows.cuh. A selection has one place for each row of `dy`.
        unsafe { self.module.launch("sum_rows", [rows, width, 1], &[&from, &starts, &places, &to, &int(width)?]) }?;
        Ok(dx)
    }

    pub(super) fn launch_copy_columns(&self, x: &Tensor, start: usize, width: usize) -> Result<Tensor> {
        let (x, (rows, whole_width)) = (x.contiguous()?, x.dims2()?);
        if start + width > whole_width {
            bail!("a matrix of {whole_width} columns has no {width} from {start} on");
        }
        let part = self.output((rows, width), self.dtype)?;
        let (from, to) = (Span::new(&x, self.dtype, rows * whole_width)?, Span::new(&part, self.dtype, rows * width)?);
        let (whole_width, start, columns) = (int(whole_width)?, int(start)?, int(width)?);
        // SAFETY: these are the parameters in rows.cuh, and the columns lie within `x`.
        unsafe { self.module.launch("copy_columns", [rows, width, 1], &[&from, &to, &whole_width, &start, &columns]) }?;
        Ok(part)
    }

    /// With a `weight`, the gradient is written over the logits.
    pub(super) fn launch_cross_entropy(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        weight: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (logits, (rows, width)) = (logits.contiguous()?, logits.dims2()?);
        let losses = self.output(rows, DType::F32)?;
        let (values, to) = (Span::new(&logits, self.dtype, rows * width)?, Span::new(&losses, DType::F32, rows)?);
        let (targets, width, work) = (Span::new(targets, DType::U32, rows)?, int(width)?, [rows, 1, 1]);
        // SAFETY: these are the parameters in loss.cuh, and the kernels check each target against the width.
        unsafe {
            match weight {
                Some(weight) => {
                    self.module.launch("cross_entropy_gradient", work, &[&values, &targets, &to, &width, &weight])
                }
                None => self.module.launch("cross_entropy", work, &[&values, &targets, &to, &width]),
            }
        }?;
        Ok((losses, weight.map(|_| logits)))
    }
}

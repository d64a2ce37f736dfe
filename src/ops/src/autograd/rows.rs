//! Taking some rows or columns of a matrix.

use candle_core::Tensor;

use super::tape::{Tape, TapeError};
use crate::Selection;

impl<E: TapeError> Tape<E> {
    /// The selected rows of `x: [tokens, width]`.
    pub fn gather(&mut self, x: &Tensor, selection: &Selection) -> Result<Tensor, E> {
        let (backend, selection) = (self.backend.clone(), selection.clone());
        let (x, to_x) = self.input(x);
        self.output(backend.select_rows(&x, &selection.rows)?, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.select_rows_backward(&dy, &selection))?)
        })
    }

    /// Cuts the last dimension into parts of the given widths.
    pub fn split(&mut self, x: &Tensor, widths: &[usize]) -> Result<Vec<Tensor>, E> {
        let (x, to_x) = self.input(x);
        let mut start = 0;
        let cut = widths.iter().map(|&width| {
            start += width;
            self.backend.copy_columns(&x, start - width, width)
        });
        let parts = cut.collect::<candle_core::Result<Vec<_>>>()?;
        let shapes: Vec<_> = parts.iter().map(|part| part.shape().clone()).collect();
        let (last, dtype, device) = (x.rank().saturating_sub(1), x.dtype(), x.device().clone());
        self.outputs(parts.into_iter().map(|part| (part, to_x.wanted())), move |found, gradients| {
            let or_zeros = |(dy, shape): (Option<_>, _)| dy.map_or_else(|| Tensor::zeros(shape, dtype, &device), Ok);
            let found = found.into_iter().zip(shapes).map(or_zeros).collect::<candle_core::Result<Vec<_>>>()?;
            gradients.add(to_x, || Tensor::cat(&found, last))
        })
    }
}

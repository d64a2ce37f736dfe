//! Gathering and scattering rows, and splitting columns, on the tape.

use candle_core::Tensor;

use super::tape::{Tape, TapeError, zeros_for_missing};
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

    /// The reverse of [`Self::gather`]: for each of its input's rows, the sum of the rows of `x` that came from it.
    pub fn scatter_sum(&mut self, x: &Tensor, selection: &Selection) -> Result<Tensor, E> {
        let (backend, selection) = (self.backend.clone(), selection.clone());
        let (x, to_x) = self.input(x);
        self.output(backend.select_rows_backward(&x, &selection)?, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.select_rows(&dy, &selection.rows))?)
        })
    }

    /// Cuts the columns of `x: [tokens, width]` into parts of the given widths. If these sum to a fraction of the width,
    /// every run of that many columns is cut in the same way, which splits each attention head.
    pub fn split(&mut self, x: &Tensor, widths: &[usize]) -> Result<Vec<Tensor>, E> {
        let (x, to_x) = self.input(x);
        let (shape, runs) = (x.shape().clone(), x.reshape(((), widths.iter().sum::<usize>()))?);
        let (tokens, count, mut start) = (x.dim(0)?, runs.dim(0)?, 0);
        let cut = widths.iter().map(|&width| {
            start += width;
            self.backend.copy_columns(&runs, start - width, width)?.reshape((tokens, ()))
        });
        let parts = cut.collect::<candle_core::Result<Vec<_>>>()?;
        let or_zeros = zeros_for_missing(&parts);
        self.outputs(parts.into_iter().map(|part| (part, to_x.wanted())), move |found, gradients| {
            let by_run =
                or_zeros(found)?.iter().map(|dy| dy.reshape((count, ()))).collect::<candle_core::Result<Vec<_>>>()?;
            gradients.add(to_x, || Tensor::cat(&by_run, 1)?.reshape(shape))
        })
    }
}

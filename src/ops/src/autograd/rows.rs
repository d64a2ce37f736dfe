//! Gathering and scattering rows, and splitting columns, on the tape.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.

use candle_core::Tensor;

use super::tape::{Output, Tape, TapeError, ZerosLike};
use crate::Selection;

impl<E: TapeError> Tape<E> {
    /// The selected rows of `x: [tokens, width]`.
    pub fn gather(&mut self, x: &Tensor, selection: &Selection) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let selection = selection.clone();
        let (x, to_x) = self.input(x);
        let y = backend.select_rows(&x, &selection.rows)?;

        self.output(y, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.select_rows_backward(&dy, &selection))?)
        })
    }

    /// The reverse of [`Self::gather`]: for each of its input's rows, the sum of the rows of `x` that came from it.
    pub fn scatter_sum(&mut self, x: &Tensor, selection: &Selection) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let rows = selection.rows.clone();
        let (x, to_x) = self.input(x);
        let y = backend.select_rows_backward(&x, selection)?;

        self.output(y, to_x.wanted(), move |dy, gradients| Ok(gradients.add(to_x, || backend.select_rows(&dy, &rows))?))
    }

    /// Cuts the columns of `x: [tokens, width]` into parts of the given widths. If these sum to a fraction of the width,
    /// every run of that many columns is cut in the same way, which splits each attention head.
    pub fn split(&mut self, x: &Tensor, widths: &[usize]) -> Result<Vec<Tensor>, E> {
        let (x, to_x) = self.input(x);
        let runs = x.reshape(((), widths.iter().sum::<usize>()))?;
        let tokens = x.dim(0)?;

        let mut parts = Vec::new();
        let mut start = 0;
        for &width in widths {
            let part = self.backend.copy_columns(&runs, start, width)?;
            parts.push(part.reshape((tokens, ()))?);
            start += width;
        }

        let shape = x.shape().clone();
        let run_count = runs.dim(0)?;
        let zeros = ZerosLike::new(&parts);
        let outputs = parts.into_iter().map(|y| Output { y, wanted: to_x.wanted() });
        self.outputs(outputs, move |d_parts, gradients| {
            let mut by_run = Vec::new();
            for dy in zeros.fill_in(d_parts)? {
                by_run.push(dy.reshape((run_count, ()))?);
            }
            gradients.add(to_x, || Tensor::cat(&by_run, 1)?.reshape(shape))
        })
    }
}

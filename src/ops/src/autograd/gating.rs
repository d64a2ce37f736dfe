//! Element-wise products and soft-capping on the tape.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.

use candle_core::Tensor;

use super::tape::{Tape, TapeError};

impl<E: TapeError> Tape<E> {
    /// y = factor·x
    pub fn scale(&mut self, x: &Tensor, factor: f32) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        self.output(backend.multiply(&x, None, factor)?, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.multiply(&dy, None, factor))?)
        })
    }

    /// y = a ⊙ b, for `a: [rows, width]` and a `b` of that shape or of `[rows, 1]`. It overwrites neither of them.
    pub fn multiply(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (a, to_a) = self.input(a);
        let (b, to_b) = self.input(b);
        let y = backend.multiply(&a, Some(&b), 1.0)?;

        // Only b's gradient needs a.
        let a = if to_b.wanted() { Some(a) } else { None };
        self.output(y, to_a.wanted() || to_b.wanted(), move |dy, gradients| {
            if let Some(a) = a {
                if a.shape() == b.shape() {
                    gradients.add(to_b, || backend.multiply(&dy, Some(&a), 1.0))?;
                } else {
                    // b was broadcast along each row, so its gradient is summed along it.
                    gradients.add(to_b, || backend.row_dots(&dy, &a))?;
                }
            }
            Ok(gradients.add(to_a, || backend.multiply(&dy, Some(&b), 1.0))?)
        })
    }

    /// y = cap·tanh(x / cap). It keeps x and not y, since the loss may write its gradient over y.
    pub fn soft_cap(&mut self, x: &Tensor, cap: f32) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let (x, to_x) = self.input(x);
        let y = backend.soft_cap(&x, cap, None)?;

        self.output(y, to_x.wanted(), move |dy, gradients| {
            // Given `dy`, the same function computes the gradient instead: dy·(1 − tanh²(x / cap)).
            Ok(gradients.add(to_x, || backend.soft_cap(&x, cap, Some(&dy)))?)
        })
    }
}

//! The convolution and the scan of recurrent layers on the tape. Their weights are frozen, and get no gradients.

use std::sync::Arc;

use candle_core::Tensor;

use super::tape::{Tape, TapeError, zeros_for_missing};
use crate::{Packing, Scan, StepWeights};

impl<E: TapeError> Tape<E> {
    /// As [`Backend::convolve`](crate::Backend::convolve). The backward pass needs nothing of `x`.
    pub fn convolve(
        &mut self,
        x: &Tensor,
        taps: &Tensor,
        bias: Option<&Tensor>,
        packing: &Arc<Packing>,
    ) -> Result<Tensor, E> {
        let (backend, taps, packing) = (self.backend.clone(), taps.clone(), packing.clone());
        let (x, to_x) = self.input(x);
        self.output(backend.convolve(&x, &taps, bias, &packing)?, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.convolve_backward(&dy, &taps, &packing))?)
        })
    }

    /// As [`Backend::scan_steps`](crate::Backend::scan_steps).
    pub fn scan_steps(&mut self, a: &Tensor, b: Option<&Tensor>, weights: StepWeights) -> Result<[Tensor; 2], E> {
        let backend = self.backend.clone();
        let (a, to_a) = self.input(a);
        let (b, to_b) = b.map(|b| self.input(b)).unzip();
        let results = backend.scan_steps(&a, b.as_ref(), &weights)?;
        let (wanted, or_zeros) = (to_a.wanted() || to_b.is_some_and(|slot| slot.wanted()), zeros_for_missing(&results));
        let results = self.outputs(results.map(|y| (y, wanted)), move |found, gradients| {
            let found = or_zeros(found)?;
            let (da, db) = backend.scan_steps_backward(&a, b.as_ref(), &weights, [&found[0], &found[1]])?;
            gradients.add(to_a, || Ok(da))?;
            to_b.zip(db).map_or(Ok(()), |(to_b, db)| gradients.add(to_b, || Ok(db)))
        })?;
        Ok([results[0].clone(), results[1].clone()])
    }

    /// As [`Backend::scan`](crate::Backend::scan) from a state of zeros. Only its inputs are kept.
    pub fn scan(&mut self, scan: Scan, packing: &Arc<Packing>) -> Result<Tensor, E> {
        let (backend, packing) = (self.backend.clone(), packing.clone());
        let slots = scan.inputs.each_ref().map(|x| self.input(x).1);
        let scan = Scan { inputs: scan.inputs.map(|x| x.detach()), ..scan };
        let (y, _) = backend.scan(&scan, &packing, None)?;
        self.output(y, slots.iter().any(|slot| slot.wanted()), move |dy, gradients| {
            let found = backend.scan_backward(&scan, &packing, &dy)?;
            Ok(slots.into_iter().zip(found).try_for_each(|(slot, dx)| gradients.add(slot, || Ok(dx)))?)
        })
    }
}

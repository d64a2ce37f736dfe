//! The convolution and the scan of recurrent layers on the tape. Their weights are frozen, and get no gradients.
//!
//! As `tape.rs` explains, `to_x` is the slot for the gradient of an input `x`, and `dy` is the gradient of a result.
//! `crate::scan` defines the scan, with its log-decays g and strengths β.

use std::sync::Arc;

use candle_core::Tensor;

use super::tape::{Output, Tape, TapeError, ZerosLike};
use crate::{Packing, Scan, StepWeights};

impl<E: TapeError> Tape<E> {
    /// A causal convolution of `x: [tokens, channels]` within each row, with `taps: [size, channels]`. The backward
    /// pass needs nothing of `x`.
    pub fn convolve(
        &mut self,
        x: &Tensor,
        taps: &Tensor,
        bias: Option<&Tensor>,
        packing: &Arc<Packing>,
    ) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let taps = taps.clone();
        let packing = packing.clone();
        let (x, to_x) = self.input(x);
        let y = backend.convolve(&x, &taps, bias, &packing)?;

        self.output(y, to_x.wanted(), move |dy, gradients| {
            Ok(gradients.add(to_x, || backend.convolve_backward(&dy, &taps, &packing))?)
        })
    }

    /// The scan's g and β, from the projections a and b. All are `[tokens, value heads]`.
    pub fn scan_steps(&mut self, a: &Tensor, b: Option<&Tensor>, weights: StepWeights) -> Result<[Tensor; 2], E> {
        let backend = self.backend.clone();
        let (a, to_a) = self.input(a);
        let to_b = self.optional_slot(b);
        let b = b.map(Tensor::detach);
        let g_and_beta = backend.scan_steps(&a, b.as_ref(), &weights)?;

        let wanted = to_a.wanted() || to_b.wanted();
        let zeros = ZerosLike::new(&g_and_beta);
        let outputs = g_and_beta.map(|y| Output { y, wanted });
        let mut results = self.outputs(outputs, move |d_outputs, gradients| {
            let d_outputs = zeros.fill_in(d_outputs)?;
            let dg = &d_outputs[0];
            let d_beta = &d_outputs[1];
            let (da, db) = backend.scan_steps_backward(&a, b.as_ref(), &weights, [dg, d_beta])?;
            gradients.add(to_a, || Ok(da))?;
            if let Some(db) = db {
                gradients.add(to_b, || Ok(db))?;
            }
            Ok(())
        })?;

        let g = results.remove(0);
        let beta = results.remove(0);
        Ok([g, beta])
    }

    /// The scan's output, shaped like v, from a state of zeros. Only its inputs are kept.
    pub fn scan(&mut self, scan: Scan, packing: &Arc<Packing>) -> Result<Tensor, E> {
        let backend = self.backend.clone();
        let packing = packing.clone();
        let slots = scan.inputs.each_ref().map(|x| self.slot(x));
        let scan = Scan { inputs: scan.inputs.map(|x| x.detach()), ..scan };
        let initial_state = None;
        let (y, _final_state) = backend.scan(&scan, &packing, initial_state)?;

        let wanted = slots.iter().any(|slot| slot.wanted());
        self.output(y, wanted, move |dy, gradients| {
            let d_inputs = backend.scan_backward(&scan, &packing, &dy)?;
            for (slot, dx) in slots.into_iter().zip(d_inputs) {
                gradients.add(slot, || Ok(dx))?;
            }
            Ok(())
        })
    }
}

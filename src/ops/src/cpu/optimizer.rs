//! The AdamW update on the CPU. The flat buffers are cut into chunks, each of which is one task.

use std::ops::Range;

use candle_core::Result;

use super::{access::write, parallel::for_each, simd::vectorised};
use crate::{AdamStep, Moments, optimizer::AdamFactors};

/// How many parameters one task updates.
const CHUNK: usize = 1 << 14;

/// Some parameters, with their first and second moments and their gradient.
struct Parameters<'a> {
    values: &'a mut [f32],
    first: &'a mut [f32],
    second: &'a mut [f32],
    gradient: &'a [f32],
}

/// One AdamW update, in place, of the parameters and their moments.
pub fn adamw(state: &Moments, gradient: &[f32], step: &AdamStep) -> Result<()> {
    write(&state.values, |values| {
        write(&state.first, |first| {
            write(&state.second, |second| {
                let mut all = Parameters { values, first, second, gradient };
                // Weight decay applies only to the first `decayed` values.
                all.update_in_parallel(0..step.decayed, step, step.factors().decay_factor);
                let no_decay = 1.0;
                all.update_in_parallel(step.decayed..gradient.len(), step, no_decay);
            })
        })?
    })?
}

impl Parameters<'_> {
    fn update_in_parallel(&mut self, part: Range<usize>, step: &AdamStep, decay_factor: f32) {
        let values = self.values[part.clone()].chunks_mut(CHUNK);
        let first = self.first[part.clone()].chunks_mut(CHUNK);
        let second = self.second[part.clone()].chunks_mut(CHUNK);
        let gradient = self.gradient[part.clone()].chunks(CHUNK);

        let chunks = values.zip(first).zip(second).zip(gradient);
        for_each(chunks, part.len(), |(((values, first), second), gradient)| {
            Parameters { values, first, second, gradient }.update(step, decay_factor);
        });
    }

    fn update(self, step: &AdamStep, decay_factor: f32) {
        let Self { values, first, second, gradient } = self;
        let AdamFactors {
            gradient_scale,
            beta1,
            one_minus_beta1,
            beta2,
            one_minus_beta2,
            step_size,
            inverse_root_correction2,
            epsilon,
            ..
        } = step.factors();
        vectorised!(for (((w, m), v), g) in values.iter_mut().zip(first).zip(second).zip(gradient) {
            let g = g * gradient_scale;
            *m = beta1 * *m + one_minus_beta1 * g;
            *v = beta2 * *v + one_minus_beta2 * g * g;
            *w = decay_factor * *w - step_size * *m / (v.sqrt() * inverse_root_correction2 + epsilon);
        });
    }
}

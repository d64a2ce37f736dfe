//! Dynamic loss scaling for fp16, as in PyTorch's `GradScaler`.
//!
//! The loss is multiplied by the scale so that small gradients do not underflow. The scale halves when a gradient
//! overflows, and doubles after a long stretch of steps without an overflow.

use serde::{Deserialize, Serialize};

const INITIAL_SCALE: f64 = 65_536.0;
const MAX_SCALE: f64 = INITIAL_SCALE * INITIAL_SCALE;
/// The scale doubles after this many steps without an overflow.
const GROWTH_INTERVAL: usize = 2000;

/// The current loss scale. It is stored in checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    scale: f64,
    /// The steps applied since the scale last changed.
    steady_steps: usize,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { scale: INITIAL_SCALE, steady_steps: 0 }
    }
}

impl LossScale {
    pub fn value(self) -> f64 {
        self.scale
    }

    /// Halves the scale after an overflow.
    pub fn halve(&mut self) {
        *self = Self { scale: self.scale / 2.0, steady_steps: 0 };
    }

    /// Counts a step that was applied, and doubles the scale if that completes a growth interval.
    pub fn count_good_step(&mut self) {
        self.steady_steps += 1;
        if self.steady_steps == GROWTH_INTERVAL {
            *self = Self { scale: (2.0 * self.scale).min(MAX_SCALE), steady_steps: 0 };
        }
    }
}

//! A moving average of training speed, for the tokens per second and the time remaining that are shown during a run.

use std::time::Duration;

/// About how much of the recent past the averages cover.
const WINDOW_SECONDS: f64 = 10.0;

/// Exponential moving averages of a step's duration and token count.
#[derive(Default)]
pub struct Throughput {
    /// The mean step, once there has been one.
    mean: Option<StepSize>,
    steps: usize,
}

#[derive(Clone, Copy)]
struct StepSize {
    seconds: f64,
    tokens: f64,
}

impl Throughput {
    /// Adds a finished step.
    pub fn add(&mut self, time: Duration, tokens: usize) {
        // The time is kept above 0, since it is divided by.
        let step = StepSize { seconds: time.as_secs_f64().max(1e-9), tokens: tokens as f64 };
        self.steps += 1;
        let Some(mean) = &mut self.mean else {
            self.mean = Some(step);
            return;
        };

        // A step counts by its share of the window, so that short steps do not make the figures jump. While there have
        // been few steps, it counts as much as in a plain mean.
        let weight_in_plain_mean = 1.0 / self.steps as f64;
        let weight = (step.seconds / WINDOW_SECONDS).clamp(weight_in_plain_mean, 1.0);
        mean.seconds += weight * (step.seconds - mean.seconds);
        mean.tokens += weight * (step.tokens - mean.tokens);
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.mean.map_or(0.0, |mean| mean.tokens / mean.seconds)
    }

    /// The expected seconds for `steps` more steps. It is capped so that it always fits in a `Duration`.
    pub fn seconds_for(&self, steps: usize) -> f64 {
        self.mean.map_or(0.0, |mean| (mean.seconds * steps as f64).min(1e10))
    }
}

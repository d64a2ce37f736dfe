//! A moving average of training speed, for the tokens per second and the time remaining that are shown during a run.

use std::time::Duration;

/// Exponential moving averages of a step's duration and token count.
#[derive(Default)]
pub struct Throughput {
    /// The mean seconds and mean tokens of a step, once there has been one.
    means: Option<(f64, f64)>,
    steps: usize,
}

impl Throughput {
    /// Adds a finished step.
    pub fn add(&mut self, time: Duration, tokens: usize) {
        let seconds = time.as_secs_f64().max(1e-9);
        let tokens = tokens as f64;
        // A step counts by its share of the last ten seconds, so that short steps do not make the figures jump.
        let weight = (seconds / 10.0).clamp(1.0 / (self.steps + 1) as f64, 1.0);
        let blend = |mean: f64, value: f64| mean + weight * (value - mean);
        self.means = Some(self.means.map_or((seconds, tokens), |mean| (blend(mean.0, seconds), blend(mean.1, tokens))));
        self.steps += 1;
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.means.map_or(0.0, |(seconds, tokens)| tokens / seconds)
    }

    /// The expected seconds for `steps` more steps. It is capped so that it always fits in a `Duration`.
    pub fn seconds_for(&self, steps: usize) -> f64 {
        self.means.map_or(0.0, |(seconds, _)| (seconds * steps as f64).min(1e10))
    }
}

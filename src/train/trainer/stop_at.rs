//! The step at which `--stop-at` or successive halving stops a run.

use crate::text::quote;

/// A point at which to stop a run before its end.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(untagged)]
pub enum StopAt {
    Step(usize),
    /// A share of the run's steps, between 0 and 1.
    Share(f64),
}

impl StopAt {
    /// The step, in a run of `total` steps.
    pub fn step(self, total: usize) -> usize {
        match self {
            Self::Step(step) => step,
            // The margin keeps 0.07 × 100, which is a little above 7 in binary, at 7.
            Self::Share(share) => ((share * total as f64 - 1e-9).ceil() as usize).max(1),
        }
    }
}

impl std::str::FromStr for StopAt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(step) = text.trim().parse::<usize>()
            && step > 0
        {
            return Ok(Self::Step(step));
        }
        if let Ok(share) = text.trim().parse::<f64>()
            && share > 0.0
            && share < 1.0
        {
            return Ok(Self::Share(share));
        }
        Err(format!("{} is neither a step, such as 100, nor a fraction of the run, such as 0.25", quote(text)))
    }
}

impl std::fmt::Display for StopAt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Step(step) => step.fmt(f),
            Self::Share(share) => share.fmt(f),
        }
    }
}

//! Config values that count steps or rows, and may be given as a share of all of them.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, Unexpected},
};
use serde_json::Value;

/// A whole number, or a share between 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Amount {
    Count(NonZeroUsize),
    Share(f64),
}

/// A number of steps, a share of the run between 0 and 1, or `epoch`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Interval {
    Epoch,
    #[serde(untagged)]
    Steps(Amount),
}

impl Amount {
    /// How many it is of `total`. A share is rounded up, as in transformers and datasets.
    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count.get(),
            Self::Share(share) => (share * total as f64).ceil() as usize,
        }
    }

    fn from_value(value: &Value) -> Option<Self> {
        if let Ok(count) = NonZeroUsize::deserialize(value) {
            return Some(Self::Count(count));
        }

        let share = value.as_f64()?;
        if share > 0.0 && share < 1.0 { Some(Self::Share(share)) } else { None }
    }
}

impl Interval {
    /// Its length in steps, in a run of `total` steps.
    pub fn steps(self, steps_per_epoch: usize, total: usize) -> usize {
        match self {
            Self::Epoch => steps_per_epoch,
            Self::Steps(amount) => amount.of(total).max(1),
        }
    }
}

fn invalid<E: Error>(value: &Value, expected: &str) -> E {
    E::invalid_value(Unexpected::Other(&value.to_string()), &expected)
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        Self::from_value(&value).ok_or_else(|| invalid(&value, "a whole number, 1 or more, or a share between 0 and 1"))
    }
}

impl<'de> Deserialize<'de> for Interval {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        if value == "epoch" {
            return Ok(Self::Epoch);
        }

        match Amount::from_value(&value) {
            Some(amount) => Ok(Self::Steps(amount)),
            None => Err(invalid(&value, "a whole number, 1 or more, a share between 0 and 1, or `epoch`")),
        }
    }
}

/// Reads `max_steps`, for which transformers writes -1 in place of `null`.
pub fn steps_or_unset<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<NonZeroUsize>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    if value == -1 {
        return Ok(None);
    }
    Option::deserialize(&value).map_err(Error::custom)
}

//! What can be measured of a mix on a set, and the values that a measurement gives.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    error::{Error, Result, input_error},
    text::quote,
};

/// One thing that is measured of a mix. [`MeasuredSet::quantities`](super::MeasuredSet::quantities) has those of a set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    /// The loss per token, or on pairs that of their objective.
    #[default]
    Loss,
    /// The one measure that best says how well the set's task is done, such as the accuracy of labels.
    Metric,
    /// The mean number of tokens in a greedy reply.
    Length,
    /// The mean weighted reward of the greedy replies.
    Reward,
    /// The mean KL(base ‖ mix) over the tokens of the base model's replies to general prompts.
    Drift,
}

/// Which values of a quantity are the better ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Lower,
    Higher,
    /// That depends on what the user wants.
    Neither,
}

impl Quantity {
    pub const ALL: [Self; 5] = [Self::Loss, Self::Metric, Self::Length, Self::Reward, Self::Drift];

    /// The name by which users know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Loss => "loss",
            Self::Metric => "metric",
            Self::Length => "length",
            Self::Reward => "reward",
            Self::Drift => "drift",
        }
    }

    pub fn direction(self) -> Direction {
        match self {
            Self::Loss | Self::Drift => Direction::Lower,
            Self::Metric | Self::Reward => Direction::Higher,
            Self::Length => Direction::Neither,
        }
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Quantity {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|quantity| quantity.name() == name).ok_or_else(|| {
            input_error!("{} is not a thing that is measured", quote(name))
                .with_candidates(name, Self::ALL.map(Self::name))
        })
    }
}

/// The finite value of one quantity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observed {
    pub quantity: Quantity,
    pub value: f64,
    /// For a length, how many replies came to their limit. If any did, the true length is greater.
    pub cut_replies: usize,
}

/// The values that a mix has on one set. A value that is not finite is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observations(Vec<Observed>);

impl Observations {
    pub fn get(&self, quantity: Quantity) -> Option<Observed> {
        self.0.iter().find(|observed| observed.quantity == quantity).copied()
    }

    pub fn value(&self, quantity: Quantity) -> Option<f64> {
        self.get(quantity).map(|observed| observed.value)
    }

    pub fn insert(&mut self, observed: Observed) {
        self.0.retain(|known| known.quantity != observed.quantity);
        if observed.value.is_finite() {
            self.0.push(observed);
        }
    }

    /// Adds a value that no limit has cut, if there is one.
    pub fn insert_value(&mut self, quantity: Quantity, value: Option<f64>) {
        if let Some(value) = value {
            self.insert(Observed { quantity, value, cut_replies: 0 });
        }
    }
}

//! The evaluation metrics that can pick a run's best checkpoint.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The value of `metric_for_best_model`. It is written as its name, which may have `eval_` before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Metric {
    #[default]
    Loss,
    ExactMatch,
    Chrf,
    Wer,
    /// The share of right tool calls, and the same whatever their arguments.
    CallAccuracy,
    ToolAccuracy,
    /// The share of pairs whose chosen reply has the higher implicit reward.
    RewardAccuracy,
    RewardMargin,
    /// The mean weighted reward of greedy replies.
    Reward,
    /// The loss on the evaluation set of this name.
    SetLoss(String),
}

/// The names of [`Metric::FIXED`] in its order, and then the same with `eval_`.
#[rustfmt::skip]
const FIXED_NAMES: [&str; 18] = [
    "loss", "exact_match", "chrf", "wer", "call_accuracy", "tool_accuracy", "reward_accuracy", "reward_margin", "reward",
    "eval_loss", "eval_exact_match", "eval_chrf", "eval_wer", "eval_call_accuracy", "eval_tool_accuracy",
    "eval_reward_accuracy", "eval_reward_margin", "eval_reward",
];

impl Metric {
    /// The metrics other than the losses on sets.
    pub const FIXED: [Self; 9] = [
        Self::Loss,
        Self::ExactMatch,
        Self::Chrf,
        Self::Wer,
        Self::CallAccuracy,
        Self::ToolAccuracy,
        Self::RewardAccuracy,
        Self::RewardMargin,
        Self::Reward,
    ];

    /// Whether a higher value of this metric is better.
    pub fn rises(&self) -> bool {
        !matches!(self, Self::Loss | Self::Wer | Self::SetLoss(_))
    }

    /// Whether it is computed from generated replies.
    pub fn needs_replies(&self) -> bool {
        matches!(self, Self::ExactMatch | Self::Chrf | Self::Wer) || self.judges_calls()
    }

    /// Whether it is computed from the tool calls of generated replies.
    pub fn judges_calls(&self) -> bool {
        matches!(self, Self::CallAccuracy | Self::ToolAccuracy)
    }

    /// The metric that has this name.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.strip_prefix("eval_").unwrap_or(name);
        for (metric, fixed_name) in Self::FIXED.into_iter().zip(FIXED_NAMES) {
            if fixed_name == name {
                return Some(metric);
            }
        }

        let set = name.strip_suffix("_loss")?;
        Some(Self::SetLoss(set.into()))
    }
}

/// The metric's name without `eval_`.
impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::SetLoss(set) = self {
            return write!(f, "{set}_loss");
        }

        match Self::FIXED.iter().position(|metric| metric == self) {
            Some(index) => f.write_str(FIXED_NAMES[index]),
            // Every other metric is in `FIXED`, so this is not reached.
            None => Ok(()),
        }
    }
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Reading takes one `eval_` off. One is added here, so that a set whose own name begins that way keeps it.
        let prefix = if matches!(self, Self::SetLoss(_)) { "eval_" } else { "" };
        serializer.collect_str(&format_args!("{prefix}{self}"))
    }
}

impl<'de> Deserialize<'de> for Metric {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Self::named(&name).ok_or_else(|| de::Error::unknown_variant(&name, &FIXED_NAMES))
    }
}

impl JsonSchema for Metric {
    fn schema_name() -> Cow<'static, str> {
        "Metric".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "anyOf": [{"enum": FIXED_NAMES}, {"pattern": "_loss$"}]})
    }
}

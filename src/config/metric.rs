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
    /// The loss on the evaluation set of this name.
    SetLoss(String),
}

const FIXED_NAMES: [&str; 8] =
    ["loss", "exact_match", "chrf", "wer", "eval_loss", "eval_exact_match", "eval_chrf", "eval_wer"];

impl Metric {
    /// Whether a higher value of this metric is better.
    pub fn rises(&self) -> bool {
        matches!(self, Self::ExactMatch | Self::Chrf)
    }

    /// Whether it is computed from generated replies.
    pub fn needs_replies(&self) -> bool {
        matches!(self, Self::ExactMatch | Self::Chrf | Self::Wer)
    }

    /// The metric that has this name.
    pub fn named(name: &str) -> Option<Self> {
        match name.strip_prefix("eval_").unwrap_or(name) {
            "loss" => Some(Self::Loss),
            "exact_match" => Some(Self::ExactMatch),
            "chrf" => Some(Self::Chrf),
            "wer" => Some(Self::Wer),
            other => other.strip_suffix("_loss").map(|set| Self::SetLoss(set.into())),
        }
    }
}

/// The metric's name without `eval_`.
impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loss => f.write_str("loss"),
            Self::ExactMatch => f.write_str("exact_match"),
            Self::Chrf => f.write_str("chrf"),
            Self::Wer => f.write_str("wer"),
            Self::SetLoss(set) => write!(f, "{set}_loss"),
        }
    }
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A set's own name may begin with `eval`, so its metric keeps the prefix that reading takes off.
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

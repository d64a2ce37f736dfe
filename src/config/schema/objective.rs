//! The values of the keys that say what a run optimises.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::{declare::HoldsPath, names::spelled, shape::Shapes};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ObjectiveName {
    #[default]
    Sft,
    Dpo,
    Orpo,
    Simpo,
    Grpo,
    Distill,
    Slider,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LossType {
    Sigmoid,
    Ipo,
    Grpo,
    DrGrpo,
    Dapo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScaleRewards {
    Group,
    Batch,
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RewardKind {
    #[default]
    ExactMatch,
    FinalNumber,
    Regex,
    Json,
    Chrf,
    Length,
    Command,
}

// One item of `rewards`, in full.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RewardSettings {
    #[serde(rename = "type")]
    pub kind: RewardKind,
    /// Its name in the metrics and on screen. The default is its type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// How much it counts. The default is 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// For `regex`: what a reply must contain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// For `length`: the best number of tokens. The default is 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<usize>,
    /// For `command`: the program and its arguments, quoted as in a shell. No shell runs it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// For `command`: the folder that it runs in. The default is the experiment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<PathBuf>,
    /// For `command`: how many seconds an answer may take. The default is 60.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<f64>,
}

// One item of `rewards`, which may be written as its type alone.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reward(pub RewardSettings);

impl ObjectiveName {
    /// The value of `beta: null`. GRPO then has no KL penalty, and a teacher's divergence is the forward KL.
    pub fn default_beta(self) -> f64 {
        if self == Self::Grpo || self.has_teacher() { 0.0 } else { 0.1 }
    }

    /// Whether it trains towards a teacher's next-token distribution.
    pub fn has_teacher(self) -> bool {
        matches!(self, Self::Distill | Self::Slider)
    }

    /// Whether a model writes replies during training, so that a row may have only a prompt.
    pub fn writes_replies(self) -> bool {
        self == Self::Grpo || self.has_teacher()
    }

    /// Whether it trains on pairs of a chosen and a rejected reply.
    pub fn takes_pairs(self) -> bool {
        matches!(self, Self::Dpo | Self::Orpo | Self::Simpo)
    }
}

impl Reward {
    fn of_kind(kind: RewardKind) -> Self {
        Self(RewardSettings { kind, ..RewardSettings::default() })
    }

    /// Whether it compares a reply with the row's reference.
    pub fn needs_reference(&self) -> bool {
        matches!(self.0.kind, RewardKind::ExactMatch | RewardKind::FinalNumber | RewardKind::Chrf)
    }

    /// Whether it compares their tool calls too, so that a reference needs no content.
    pub fn compares_calls(&self) -> bool {
        matches!(self.0.kind, RewardKind::ExactMatch)
    }

    pub fn name(&self) -> String {
        let Self(settings) = self;
        settings.name.clone().unwrap_or_else(|| spelled(settings.kind))
    }
}

impl HoldsPath for Reward {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        let Self(settings) = self;
        if settings.kind == RewardKind::Command {
            // The default is written out, so that it is made absolute as any other path is.
            let directory = settings.directory.get_or_insert(".".into());
            directory.map_path(change);
        }
    }
}

impl JsonSchema for Reward {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Reward".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let forms = [generator.subschema_for::<RewardKind>(), generator.subschema_for::<RewardSettings>()];
        schemars::json_schema!({"anyOf": forms})
    }
}

impl<'de> Deserialize<'de> for Reward {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expecting = "a reward's type, or `{type, weight, …}`";
        deserializer.deserialize_any(Shapes::text_or_mapping(expecting, Self::of_kind, Self))
    }
}

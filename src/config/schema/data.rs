//! The types of the values in data.yaml and inject.yaml. The keys themselves are declared in `keys.rs`.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::names::spelled;

// The value of `splits`: the fraction of the seed rows that goes into each file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Splits {
    pub train: f64,
    pub val: f64,
    pub test: f64,
}

/// A kind of noise. They are applied to a sentence in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OpName {
    SelfCorrection,
    FalseStart,
    Repetition,
    Stutter,
    Typo,
    Filler,
    DropPunctuation,
    Lowercase,
}

/// An op's weight alone, or its settings.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Op {
    Weight(f64),
    Settings(OpSettings),
}

// The settings of one op, which is a kind of noise that inject adds to clean text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OpSettings {
    /// How likely it is to be drawn. Left out, it is 1, or 0 with `always`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// Apply it to every row, beside the ops that are drawn.
    pub always: bool,
    /// In place of the language's list: the fillers, or the words that signal a false start or a correction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub words: Option<Vec<String>>,
    /// The most words that a repetition or a false start says twice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_words: Option<std::num::NonZeroUsize>,
}

impl Op {
    /// The op's settings, with a lone weight expanded to the full form.
    pub fn settings(&self) -> OpSettings {
        match self {
            Self::Weight(weight) => OpSettings { weight: Some(*weight), ..OpSettings::default() },
            Self::Settings(settings) => settings.clone(),
        }
    }
}

impl OpSettings {
    /// How likely the op is to be drawn, with the default applied.
    pub fn weight(&self) -> f64 {
        let default = if self.always { 0.0 } else { 1.0 };
        self.weight.unwrap_or(default)
    }
}

impl OpName {
    /// The op's name in inject.yaml.
    pub fn name(self) -> String {
        spelled(self)
    }
}

// This is written by hand because an untagged enum would hide which setting is wrong.
impl<'de> Deserialize<'de> for Op {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OpVisitor)
    }
}

struct OpVisitor;

impl<'de> Visitor<'de> for OpVisitor {
    type Value = Op;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a weight of 0 or more, or `{weight, always, …}`")
    }

    fn visit_f64<E: de::Error>(self, weight: f64) -> Result<Op, E> {
        Ok(Op::Weight(weight))
    }

    fn visit_u64<E: de::Error>(self, weight: u64) -> Result<Op, E> {
        Ok(Op::Weight(weight as f64))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Op, A::Error> {
        OpSettings::deserialize(MapAccessDeserializer::new(map)).map(Op::Settings)
    }
}

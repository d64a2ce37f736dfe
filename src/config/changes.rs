//! Compares two experiments key by key, for live edits, resuming, and deciding what must be loaded again.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    experiment::Experiment,
    load::setting::Setting,
    schema::{declare::Timing, keys::KEYS},
};
use crate::{random::short_hash, text::plural};

/// One key whose value differs between two experiments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub key: String,
    pub from: Value,
    pub to: Value,
}

impl Change {
    /// When this change can take effect.
    pub fn timing(&self) -> Timing {
        Timing::of(&self.key)
    }

    /// The `--set` that makes this change.
    pub fn setting(&self) -> Setting {
        Setting::new(&self.key, self.to.clone())
    }
}

/// Every setting by its dotted key, in the manual's order. A last entry, `graph`, holds the number of steps in
/// graph.yaml and a hash of them, or `null`.
pub fn flatten(experiment: &Experiment) -> IndexMap<String, Value> {
    let settings = Value::from(experiment.settings());
    let value = |key: &String| settings.pointer(&format!("/{}", key.replace('.', "/"))).cloned().unwrap_or_default();
    let graph = experiment
        .graph
        .as_ref()
        .map(|steps| format!("{}, {}", plural(steps.len(), "step"), short_hash(&format!("{steps:?}"))));
    KEYS.keys().map(|key| (key.clone(), value(key))).chain([("graph".into(), graph.into())]).collect()
}

/// The settings that differ between two experiments, in the manual's order.
pub fn changes(from: &Experiment, to: &Experiment) -> Vec<Change> {
    let pairs = flatten(from).into_iter().zip(flatten(to).into_values());
    pairs.filter(|((_, from), to)| from != to).map(|((key, from), to)| Change { key, from, to }).collect()
}

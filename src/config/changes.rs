//! Compares two experiments key by key, for live edits, resuming, and deciding what must be loaded again.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    experiment::{Experiment, value_at},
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
    let mut flat = IndexMap::with_capacity(KEYS.len() + 1);
    for key in KEYS.keys() {
        let value = value_at(&settings, key).cloned().unwrap_or_default();
        flat.insert(key.clone(), value);
    }

    let graph = match &experiment.graph {
        Some(steps) => {
            let hash = short_hash(&format!("{steps:?}"));
            Value::String(format!("{}, {hash}", plural(steps.len(), "step")))
        }
        None => Value::Null,
    };
    flat.insert("graph".into(), graph);
    flat
}

/// The settings that differ between two experiments, in the manual's order.
pub fn changes(from: &Experiment, to: &Experiment) -> Vec<Change> {
    // Both have every key, in the same order, so their values can be paired by position.
    let old_settings = flatten(from);
    let new_values = flatten(to).into_values();

    let mut changes = Vec::new();
    for ((key, from), to) in old_settings.into_iter().zip(new_values) {
        if from != to {
            changes.push(Change { key, from, to });
        }
    }
    changes
}

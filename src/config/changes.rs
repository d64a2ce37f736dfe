//! How two experiments differ, and when each difference can take effect.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{declare::Timing, experiment::Experiment, keys::KEYS, layers::Setting};
use crate::{random::short_hash, text::plural};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub key: String,
    pub from: Value,
    pub to: Value,
}

impl Change {
    pub fn timing(&self) -> Timing {
        Timing::of(&self.key)
    }

    pub fn setting(&self) -> Setting {
        Setting::new(&self.key, self.to.clone())
    }
}

/// Every setting by its dotted key, in the manual's order. A graph is summed up by a hash.
pub fn flatten(experiment: &Experiment) -> IndexMap<String, Value> {
    let settings = Value::from(experiment.settings());
    let value = |key: &String| settings.pointer(&format!("/{}", key.replace('.', "/"))).cloned().unwrap_or_default();
    let graph = experiment
        .graph
        .as_ref()
        .map(|steps| format!("{}, {}", plural(steps.len(), "step"), short_hash(&format!("{steps:?}"))));
    KEYS.keys().map(|key| (key.clone(), value(key))).chain([("graph".into(), graph.into())]).collect()
}

pub fn changes(from: &Experiment, to: &Experiment) -> Vec<Change> {
    let pairs = flatten(from).into_iter().zip(flatten(to).into_values());
    pairs.filter(|((_, from), to)| from != to).map(|((key, from), to)| Change { key, from, to }).collect()
}

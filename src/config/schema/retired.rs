//! Keys that no longer mean anything. Stored configs and queues still have them, so they are accepted and ignored.

use serde_json::Value;

/// A key that an earlier release had.
pub struct RetiredKey {
    pub name: &'static str,
    /// The value that it had by default. Any other is part of a sweep's folder name.
    pub default: u64,
}

pub const RETIRED_KEYS: [RetiredKey; 1] = [RetiredKey { name: "reader_version", default: 2 }];

pub fn is_retired(key: &str) -> bool {
    RETIRED_KEYS.iter().any(|retired| retired.name == key)
}

impl crate::config::Experiment {
    /// The value that a `--set` or the train file gives a retired key.
    pub(in crate::config) fn retired_value(&self, key: &RetiredKey) -> Option<Value> {
        if let Some(setting) = self.overrides().iter().rfind(|setting| setting.key == key.name) {
            return Some(setting.value.clone());
        }
        self.train_source()?.value().ok()?.get(key.name).cloned()
    }
}

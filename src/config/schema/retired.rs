//! Keys that no longer mean anything. Stored configs and queues still have them, so they are accepted and ignored.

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

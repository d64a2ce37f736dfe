//! [`Cache`], which holds results under hashes of all that they depend on.
//!
//! An entry is therefore never wrong, and nothing has to discard it when weights or files change. It only stops being
//! asked for, and in time makes room for newer ones.

use indexmap::IndexMap;

use crate::random::Key;

/// At most `CAPACITY` values. The one that was inserted first is dropped first.
pub struct Cache<V, const CAPACITY: usize = 256>(IndexMap<Key, V>);

impl<V, const CAPACITY: usize> Default for Cache<V, CAPACITY> {
    fn default() -> Self {
        Self(IndexMap::new())
    }
}

impl<V, const CAPACITY: usize> Cache<V, CAPACITY> {
    pub fn get(&self, key: Key) -> Option<&V> {
        self.0.get(&key)
    }

    pub fn take(&mut self, key: Key) -> Option<V> {
        self.0.shift_remove(&key)
    }

    pub fn insert(&mut self, key: Key, value: V) {
        self.0.insert(key, value);
        if self.0.len() > CAPACITY {
            self.0.shift_remove_index(0);
        }
    }

    /// Frees large values early.
    pub fn retain(&mut self, mut is_wanted: impl FnMut(&Key, &V) -> bool) {
        self.0.retain(|key, value| is_wanted(key, value));
    }
}

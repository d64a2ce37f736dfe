//! Collects the errors of the rules that a config breaks, so that they can be reported together.

use std::fmt;

use crate::{
    config::load::deserialize::{MAX_ERRORS_SHOWN, is_within},
    error::{Error, input_error},
};

/// Collects the errors of broken rules, at most one for each key.
pub struct Rules {
    /// Each blames its key, and has not been located.
    pub errors: Vec<Error>,
    /// The keys whose values could not be read. They have errors already, and a rule would only judge their defaults.
    unread_keys: Vec<String>,
}

impl Rules {
    pub fn skipping(unread_keys: Vec<String>) -> Self {
        Self { errors: Vec::new(), unread_keys }
    }

    /// Whether the value at this dotted key was parsed with no error, so that no default stands in for any part of it.
    pub fn parsed_cleanly(&self, key: &str) -> bool {
        !self.unread_keys.iter().any(|unread| is_within(key, unread) || is_within(unread, key))
    }

    /// Records an error at `key` unless `holds`. `rule` is the rest of a sentence that begins with the key.
    pub fn require(&mut self, holds: bool, key: &str, rule: impl fmt::Display) {
        if !holds {
            self.refuse(key, rule);
        }
    }

    /// Records that the value at `key` breaks `rule`, which is the rest of a sentence that begins with the key.
    pub fn refuse(&mut self, key: &str, rule: impl fmt::Display) {
        // One error more than are shown is enough to say that there are more.
        if self.errors.len() > MAX_ERRORS_SHOWN {
            return;
        }

        let is_blamed_already = self.errors.iter().any(|error| error.key() == Some(key));
        if self.parsed_cleanly(key) && !is_blamed_already {
            self.errors.push(input_error!("`{key}` {rule}").at_key(key));
        }
    }
}

//! What a run records of each of its reward programs, so that a change to one is noticed.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// A reward program as it was at some time. `eval::rewards::digest_programs` makes these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RewardProgram {
    pub command: String,
    /// The SHA-256 of each of its files, by the name that the command or an import gives it. So a project that has
    /// been moved has the same programs.
    pub files: IndexMap<String, String>,
}

/// The first file of the `earlier` programs that the `current` ones have with other contents, or have no longer.
/// The programs are paired in their order.
pub fn first_changed_file<'a>(earlier: &'a [RewardProgram], current: &[RewardProgram]) -> Option<&'a str> {
    for (earlier, current) in earlier.iter().zip(current) {
        for (name, digest) in &earlier.files {
            if current.files.get(name) != Some(digest) {
                return Some(name);
            }
        }
    }
    None
}

//! The built-in general prompts, on which sliders are trained, the base model is kept, and drift is measured.
//!
//! A language model wrote them. Each file has one on a line, in an order that mixes their kinds, so that any first few
//! are varied too. No prompt is in both files, so a drift is never measured on what was trained.

use std::path::PathBuf;

use serde_json::json;

use crate::{
    error::Result,
    files::{cache_home, sha256, write_atomic},
};

const FOR_TRAINING: &str = include_str!("training.txt");
const FOR_MEASURING: &str = include_str!("measuring.txt");
/// The file in [`folder`] that has the prompts for training.
pub(super) const TRAINING_FILE: &str = "train.jsonl";

/// The prompts on which nothing is trained.
pub fn measuring_prompts() -> impl Iterator<Item = &'static str> {
    FOR_MEASURING.lines()
}

/// A folder that has the prompts as a train and a validation split, to be read as a user's data is. It is in the cache,
/// and is written if it is missing.
pub(super) fn folder() -> Result<PathBuf> {
    let version = sha256([FOR_TRAINING, FOR_MEASURING].concat().as_bytes());
    let folder = cache_home().join(format!("loradeck/general-prompts-{}", &version[..8]));

    for (name, prompts) in [(TRAINING_FILE, FOR_TRAINING), ("val.jsonl", FOR_MEASURING)] {
        let rows: String = prompts.lines().map(|prompt| format!("{}\n", json!({"prompt": prompt}))).collect();
        let file = folder.join(name);
        if !std::fs::read_to_string(&file).is_ok_and(|written| written == rows) {
            write_atomic(&file, rows)?;
        }
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_prompt_is_blank_or_there_twice() {
        let mut seen = HashSet::new();
        for prompt in FOR_TRAINING.lines().chain(measuring_prompts()) {
            assert!(!prompt.trim().is_empty());
            assert!(seen.insert(prompt.to_lowercase()), "{prompt}");
        }
    }
}

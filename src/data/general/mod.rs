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
/// System prompts of all kinds of task.
const INSTRUCTIONS: &str = include_str!("instructions.txt");
/// The file in [`folder`] that has the prompts for training.
pub(super) const TRAINING_FILE: &str = "train.jsonl";

/// The prompts on which nothing is trained.
pub fn measuring_prompts() -> impl Iterator<Item = &'static str> {
    FOR_MEASURING.lines()
}

/// A folder that has the prompts as a train and a validation split, to be read as a user's data is.
pub(super) fn folder() -> Result<PathBuf> {
    let rows_of = |prompts: &str| prompts.lines().map(|prompt| format!("{}\n", json!({"prompt": prompt}))).collect();
    in_cache(&[(TRAINING_FILE, rows_of(FOR_TRAINING)), ("val.jsonl", rows_of(FOR_MEASURING))])
}

/// A file of the prompts for training, of which every other one has a system prompt. Without those, an adapter could keep
/// the base by acting under every system prompt, and so on other adapters' tasks.
pub(super) fn file_for_keeping() -> Result<PathBuf> {
    const NAME: &str = "keep.jsonl";
    let mut instructions = INSTRUCTIONS.lines().cycle();
    let mut rows = String::new();
    for (index, prompt) in FOR_TRAINING.lines().enumerate() {
        let mut messages = Vec::new();
        if index % 2 == 1 {
            messages.push(json!({"role": "system", "content": instructions.next()}));
        }
        messages.push(json!({"role": "user", "content": prompt}));
        rows += &format!("{}\n", json!({"messages": messages}));
    }
    Ok(in_cache(&[(NAME, rows)])?.join(NAME))
}

/// A folder in the cache that has these files, each a name and a text. They are written if they are missing.
fn in_cache(files: &[(&str, String)]) -> Result<PathBuf> {
    let texts: String = files.iter().map(|(_, text)| text.as_str()).collect();
    let folder = cache_home().join(format!("loradeck/general-prompts-{}", &sha256(texts.as_bytes())[..8]));

    for (name, text) in files {
        let file = folder.join(name);
        if !std::fs::read_to_string(&file).is_ok_and(|written| written == *text) {
            write_atomic(&file, text)?;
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

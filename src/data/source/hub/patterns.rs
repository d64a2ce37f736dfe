//! Matches patterns with a repository's files, and finds the splits of a data set whose card names none.

use glob::{MatchOptions, Pattern};
use indexmap::{IndexMap, IndexSet};

use crate::{
    error::{Result, input_error},
    text::quote,
};

/// The words in a path that name each usual split.
const SPLIT_WORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// The characters that part such a word from the rest of a name, for which `SEP` stands in the patterns below.
const SEPARATORS: &str = "[-._ 0-9]";
const WORD_IN_FOLDER: [&str; 4] = ["**/WORD/**", "**/WORDSEP*/**", "**/*SEPWORD/**", "**/*SEPWORDSEP*/**"];
const WORD_IN_FILE: [&str; 2] = ["**/WORDSEP*", "**/*SEPWORDSEP*"];

/// What follows a split's name in the shards that the library writes, such as `data/test_sft-00000-of-00003.parquet`.
const SHARD_ENDING: &str = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";

/// The files that describe a data set. Only a pattern that ends in one of these names matches it.
const DESCRIPTIONS: [&str; 6] =
    ["README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "dummy_data.zip"];

/// The paths of each split's files in the repository.
pub type SplitFiles<'a> = IndexMap<String, Vec<&'a str>>;

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn has_wildcard(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

/// The path from the top of the repository of what is at `path` in `folder`.
pub fn joined(folder: &str, path: &str) -> String {
    let parts = folder.split('/').chain(path.split('/'));
    parts.filter(|part| !["", "."].contains(part)).collect::<Vec<_>>().join("/")
}

/// The files that match a pattern. Hidden ones, and those in folders such as `__pycache__`, match only if it asks for such.
pub fn matching<'a>(files: &[&'a str], pattern: &str) -> Result<Vec<&'a str>> {
    let compiled =
        Pattern::new(pattern).map_err(|error| input_error!("{} is not a pattern: {}", quote(pattern), error.msg))?;
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };

    let mut found = Vec::new();
    for &file in files {
        if !compiled.matches_with(file, options) {
            continue;
        }
        let is_description = DESCRIPTIONS.contains(&base_name(file)) && base_name(file) != base_name(pattern);
        // The pattern asks for a hidden part or a special folder by having as many of them as the file's path has.
        let is_hidden = count_hidden_parts(file) != count_hidden_parts(pattern)
            || count_special_folders(file) != count_special_folders(pattern);
        if !is_description && !is_hidden {
            found.push(file);
        }
    }
    Ok(found)
}

fn count_hidden_parts(path: &str) -> usize {
    path.split('/').filter(|part| part.starts_with('.')).count()
}

fn count_special_folders(path: &str) -> usize {
    path.rsplit('/').skip(1).filter(|folder| folder.starts_with("__")).count()
}

/// Sorts the files under `folder` into splits. Only the first of these rules that finds any is used: the library's own
/// shards, a split's word in a folder's name, one in a file's name, and lastly all files for training.
pub fn splits_by_path<'a>(files: &[&'a str], folder: &str) -> Result<SplitFiles<'a>> {
    let shards = splits_of_shards(files, folder)?;
    if !shards.is_empty() {
        return Ok(shards);
    }

    for forms in [&WORD_IN_FOLDER[..], &WORD_IN_FILE] {
        let splits = splits_by_word(files, folder, forms)?;
        if !splits.is_empty() {
            return Ok(splits);
        }
    }

    let mut splits = SplitFiles::new();
    let all = matching(files, &joined(folder, "**"))?;
    if !all.is_empty() {
        splits.insert("train".into(), all);
    }
    Ok(splits)
}

fn splits_of_shards<'a>(files: &[&'a str], folder: &str) -> Result<SplitFiles<'a>> {
    let mut splits = SplitFiles::new();
    for file in matching(files, &joined(folder, &format!("data/*{SHARD_ENDING}")))? {
        // `train-00000-of-00003.parquet` gives `train-00000`, and then `train`.
        let before_count = base_name(file).rsplit_once("-of-").unwrap_or_default().0;
        let split = before_count.rsplit_once('-').unwrap_or_default().0;
        splits.entry(split.into()).or_default().push(file);
    }

    // The usual splits come first, and then the others by name.
    splits.sort_by_cached_key(|split, _| {
        let usual_place = SPLIT_WORDS.iter().position(|(usual, _)| usual == split);
        (usual_place.unwrap_or(SPLIT_WORDS.len()), split.clone())
    });
    Ok(splits)
}

/// The usual splits that have a file whose path has one of their words, in one of these `forms`.
fn splits_by_word<'a>(files: &[&'a str], folder: &str, forms: &[&str]) -> Result<SplitFiles<'a>> {
    let mut splits = SplitFiles::new();
    for (split, words) in SPLIT_WORDS {
        // A file that matches in two ways is still read once.
        let mut found = IndexSet::new();
        for word in words {
            let with_word: Vec<_> = files.iter().copied().filter(|file| file.contains(word)).collect();
            for form in forms {
                let pattern = form.replace("WORD", word).replace("SEP", SEPARATORS);
                found.extend(matching(&with_word, &joined(folder, &pattern))?);
            }
        }
        if !found.is_empty() {
            splits.insert(split.into(), found.into_iter().collect());
        }
    }
    Ok(splits)
}

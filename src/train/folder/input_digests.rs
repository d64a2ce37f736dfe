//! Digests the files that a run depends on besides its data, so that a sweep and a comparison notice a change to one.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde_json::json;

use crate::{
    config::{Experiment, Teacher, TemplateChoice},
    data::set_files,
    error::Result,
    eval::rewards::digest_programs,
    files::{digest, digest_weights, entries, file_name, sha256},
    runs::adapter_path,
};

const WEIGHT_EXTENSIONS: [&str; 2] = ["safetensors", "gguf"];
/// With the weights, these are the files of a model's or an adapter's folder that count.
const SETTINGS_FILES: [&str; 13] = [
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "graph.yaml",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

/// A digest of what is on this machine for each key that names files, other than `data_dir`. Runs store these, so what
/// they cover must not change. A key whose files cannot be read has none, and is reported when they are loaded.
pub fn input_digests(experiment: &Experiment) -> IndexMap<String, String> {
    let config = &experiment.train;
    let mut files_by_key = vec![
        ("base_model", model_files(config.base_model.as_deref())),
        ("tokenizer", model_files(config.tokenizer.as_deref())),
        ("init_adapter", model_files(config.init_adapter.as_deref())),
        ("eval_sets", config.eval_sets.values().flat_map(set_files).collect()),
        ("teacher", config.teachers_of_sources().iter().flat_map(teacher_files).collect()),
        ("keep_prompts", config.keep_prompts.iter().cloned().collect()),
    ];
    if let TemplateChoice::File(template) = &config.chat_template {
        files_by_key.push(("chat_template", vec![template.clone()]));
    }

    let mut digests = IndexMap::new();
    for (key, mut files) in files_by_key {
        // Reading a pipe would take its contents from the run.
        files.retain(|file| file.is_file());
        if !files.is_empty()
            && let Ok(digest) = digest_all(&files)
        {
            digests.insert(key.into(), digest);
        }
    }

    if let Ok(programs) = digest_programs(config)
        && !programs.is_empty()
    {
        digests.insert("rewards".into(), sha256(json!(programs).to_string().as_bytes()));
    }
    digests
}

fn teacher_files(teacher: &Teacher) -> Vec<PathBuf> {
    let mut files = model_files(teacher.model.as_deref());
    for entry in teacher.adapters.values() {
        files.extend(model_files(Some(&entry.path)));
    }
    files
}

/// The files of a model, an adapter or a run's adapter. A hub id has none.
fn model_files(source: Option<&str>) -> Vec<PathBuf> {
    let Some(Ok(place)) = source.map(adapter_path) else { return Vec::new() };
    let place = Path::new(&place);
    // A config's local paths are absolute, so anything else is a hub id.
    if !place.is_absolute() {
        return Vec::new();
    }

    // One file of an adapter may stand for all that are beside it.
    let folder = if place.is_file() { place.with_file_name("") } else { place.into() };
    let mut files = entries(&folder).unwrap_or_default();
    files.retain(|file| has_weights(file) || SETTINGS_FILES.contains(&file_name(file).as_str()));
    files
}

fn has_weights(file: &Path) -> bool {
    file.extension().is_some_and(|extension| WEIGHT_EXTENSIONS.iter().any(|known| extension == *known))
}

fn digest_all(files: &[PathBuf]) -> Result<String> {
    let mut digests = String::new();
    for file in files {
        digests += &if has_weights(file) { digest_weights(file)? } else { digest([file])? };
    }
    Ok(sha256(digests.as_bytes()))
}

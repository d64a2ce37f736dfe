//! Decides whether an export may be written at a path, so that `--force` can never delete a user's own files.
//!
//! Only an earlier export is replaced. A folder is recognised by its manifest, and a GGUF file by its metadata.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::request::{Format, Request};
use crate::{
    adapter::file::gguf,
    error::{Result, bail},
    files::{entries, file_name, read_json, write_json},
    infer::Deck,
    text::display_path,
};

const MANIFEST: &str = "loradeck-export.json";

/// The record, in an exported folder, of what it was made from and which files belong to it.
#[derive(Serialize, Deserialize)]
struct Manifest {
    format: Format,
    /// Each adapter's name and where it came from.
    adapters: Vec<(String, String)>,
    scales: Vec<String>,
    files: Vec<String>,
}

/// Writes the manifest into an exported `folder`, listing the files that are in it now.
pub fn write_manifest(deck: &Deck, format: Format, folder: &Path) -> Result<()> {
    let files = entries(folder)?.iter().map(|file| file_name(file)).collect();
    let adapters = deck.mix.adapters.iter().map(|(name, entry)| (name.clone(), entry.origin())).collect();
    write_json(&folder.join(MANIFEST), &Manifest { format, adapters, scales: deck.mix.settings(), files })
}

/// Fails unless the output path is free, is an empty folder, or is an earlier export and `force` is set. A folder that
/// holds one of this export's inputs, or a file added since the earlier export, is never replaced.
pub fn ensure_replaceable(deck: &Deck, Request { format, out, force, .. }: &Request) -> Result<()> {
    if *format == Format::GgufAdapter && out.extension().is_none_or(|ending| ending != "gguf") {
        bail!("a GGUF adapter is one file, whose name ends in .gguf, and {} does not", display_path(out));
    }
    let Ok(canonical) = out.canonicalize() else { return Ok(()) };
    let inputs = deck.mix.adapters.values().map(|entry| entry.path.as_str()).chain(deck.model.name());
    if let Some(input) =
        inputs.filter_map(|input| Path::new(input).canonicalize().ok()).find(|input| input.starts_with(&canonical))
    {
        bail!("{} is an input of this export, and is never replaced", display_path(&input));
    }
    let is_folder = *format != Format::GgufAdapter;
    let is_empty = is_folder && entries(out).is_ok_and(|entries| entries.is_empty());
    if is_folder && out.join(MANIFEST).exists() {
        let Manifest { files, .. } = read_json(&out.join(MANIFEST))?;
        let is_added = |name: &String| name != MANIFEST && !files.contains(name);
        if let Some(added) = entries(out)?.iter().map(|entry| file_name(entry)).find(is_added) {
            bail!("{} is no part of the earlier export, so its folder is not replaced", display_path(&out.join(added)));
        }
    }
    match (if is_folder { out.join(MANIFEST).exists() } else { gguf::is_ours(out) }, force) {
        _ if is_empty => Ok(()),
        (true, true) => Ok(()),
        (true, false) => bail!("{} exists; `--force` replaces it", display_path(out)),
        (false, _) => bail!("{} exists and is not an earlier export, so it is never replaced", display_path(out)),
    }
}

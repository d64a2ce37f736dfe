//! Decides whether an export may be written at a path, and puts it there, so that no file of a user's is ever lost.
//!
//! Only an earlier export that is still as it was written is replaced. A folder is recognised by its manifest, and a GGUF
//! file by its metadata. An export can take minutes, so the destination is checked both before it and as it is published.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::request::{Format, Provenance, Request};
use crate::{
    adapter::file::{EXPORT_MANIFEST, gguf},
    error::{FileResult, Result, bail},
    files::{Staged, digest, entries, file_name, is_taken, read_json, relative, write_json},
    infer::AdaptedModel,
    text::display_path,
};

/// The record, in an exported folder, of what it was made from and which files belong to it.
#[derive(Serialize)]
struct Manifest<'a> {
    format: Format,
    /// Each adapter's name and where it came from.
    adapters: Vec<(String, String)>,
    scales: Vec<String>,
    #[serde(flatten)]
    provenance: &'a Provenance,
    #[serde(flatten)]
    contents: Contents,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    /// The names in the folder.
    files: Vec<String>,
    /// The SHA-256 of each file, by its relative path. The first release wrote none.
    sha256: Option<BTreeMap<PathBuf, String>>,
}

/// The files in a folder and in its folders, other than the manifest.
fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in entries(folder)?.into_iter().filter(|entry| !entry.ends_with(EXPORT_MANIFEST)) {
        if entry.is_dir() && !entry.is_symlink() { files.extend(files_under(&entry)?) } else { files.push(entry) }
    }
    Ok(files)
}

/// Writes the manifest into an exported `folder`, listing the files that are in it now.
pub fn write_manifest(adapted: &AdaptedModel, format: Format, provenance: &Provenance, folder: &Path) -> Result<()> {
    let files = entries(folder)?.iter().map(|file| file_name(file)).collect();
    let hashes = files_under(folder)?.into_iter().map(|file| Ok((relative(folder, &file), digest([file])?)));
    let contents = Contents { files, sha256: Some(hashes.collect::<Result<_>>()?) };
    let adapters = adapted.mix.adapters.iter().map(|(name, entry)| (name.clone(), entry.origin())).collect();
    write_json(
        &folder.join(EXPORT_MANIFEST),
        &Manifest { format, adapters, scales: adapted.mix.settings(), provenance, contents },
    )
}

/// A path that has been found fit for an export.
pub struct Destination {
    /// Where to write, which is what `--out` points to if that is a link.
    pub path: PathBuf,
    format: Format,
    holds_earlier_export: bool,
}

impl Destination {
    /// Fails unless the output path is free, is an empty folder, or is an unchanged earlier export and `force` is set. A
    /// folder that holds one of this export's inputs is never replaced.
    pub fn check(adapted: &AdaptedModel, Request { format, out, force, .. }: &Request) -> Result<Self> {
        if format.is_file() && out.extension().is_none_or(|ending| ending != "gguf") {
            bail!("a GGUF export is one file, whose name ends in .gguf, and {} does not", display_path(out));
        }
        let mut destination = Self { path: out.clone(), format: *format, holds_earlier_export: false };
        if !is_taken(out) {
            return Ok(destination);
        }
        let Ok(canonical) = out.canonicalize() else {
            bail!("{} is a link that leads nowhere, and is not replaced", display_path(out))
        };
        let inputs = adapted.mix.adapters.values().map(|entry| entry.path.as_str()).chain(adapted.model.name());
        if let Some(input) =
            inputs.filter_map(|input| Path::new(input).canonicalize().ok()).find(|input| input.starts_with(&canonical))
        {
            bail!("{} is an input of this export, and is never replaced", display_path(&input));
        }
        destination.path = canonical;
        if format.is_file() || !entries(out).is_ok_and(|entries| entries.is_empty()) {
            destination.ensure_is_earlier_export(out)?;
            destination.holds_earlier_export = true;
            if !force {
                bail!("{} exists; `--force` replaces it", display_path(out));
            }
        }
        Ok(destination)
    }

    /// Fails unless `found`, which is or was at this destination, is an export to which nothing has been done since.
    fn ensure_is_earlier_export(&self, found: &Path) -> Result<()> {
        let manifest = found.join(EXPORT_MANIFEST);
        let is_folder = !self.format.is_file();
        if !(if is_folder { manifest.exists() } else { gguf::is_ours(found) }) {
            bail!("{} exists and is not an earlier export, so it is never replaced", display_path(&self.path));
        }
        if !is_folder {
            return Ok(());
        }
        let Contents { files, sha256 } = read_json(&manifest)?;
        let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).reading(path);
        let inside = files_under(found)?.into_iter().chain(entries(found)?.into_iter().filter(|entry| entry.is_dir()));
        for file in inside {
            let name = relative(found, &file);
            let shown = display_path(&self.path.join(&name));
            let is_listed = match &sha256 {
                Some(hashes) if !file.is_dir() => hashes.contains_key(&name),
                _ => files.iter().any(|listed| name.starts_with(listed)),
            };
            if !is_listed {
                bail!("{shown} is not part of the earlier export, so its folder is not replaced");
            }
            let is_edited = match &sha256 {
                _ if file.is_dir() => false,
                Some(hashes) => hashes.get(&name) != Some(&digest([&file])?),
                // The manifest was written last.
                None => modified(&file)? > modified(&manifest)? + Duration::from_millis(20),
            };
            if is_edited {
                bail!("{shown} has been edited since the earlier export, so its folder is not replaced");
            }
        }
        Ok(())
    }

    /// Moves a finished export here, unless something else has come here meanwhile.
    pub fn publish(&self, staged: Staged) -> Result<()> {
        if let Ok(old) = self.path.metadata() {
            // Some file systems have no permissions to set.
            let _ = std::fs::set_permissions(staged.path(), old.permissions());
        }
        if self.holds_earlier_export && is_taken(&self.path) {
            return staged.replace(|old| self.ensure_is_earlier_export(old));
        }
        // A folder can be renamed over an empty one, and over no other.
        let is_empty_folder = !self.format.is_file() && entries(&self.path).is_ok_and(|found| found.is_empty());
        if is_empty_folder { staged.publish() } else { staged.publish_new() }
    }
}

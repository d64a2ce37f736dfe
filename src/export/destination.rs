//! Decides whether an export may be written at a path, and puts it there, so that no file of a user's is ever lost.
//!
//! Only an earlier export that is still as it was written is replaced. A folder is recognised by its manifest, and a GGUF
//! file by its metadata. An export can take minutes, so the destination is checked both before it and as it is published.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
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

/// How much later than the manifest a file may be dated, and still count as written before it.
const TIMESTAMP_SLACK: Duration = Duration::from_millis(20);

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

impl Contents {
    /// What is in `folder` now.
    fn of(folder: &Path) -> Result<Self> {
        let files = entries(folder)?.iter().map(|file| file_name(file)).collect();
        let mut hashes = BTreeMap::new();
        for file in files_under(folder)? {
            hashes.insert(relative(folder, &file), digest([&file])?);
        }
        Ok(Self { files, sha256: Some(hashes) })
    }

    /// Whether the file or folder at `path`, inside the exported `folder`, belongs to the export.
    fn lists(&self, folder: &Path, path: &Path) -> bool {
        let name = relative(folder, path);
        match &self.sha256 {
            Some(hashes) if !path.is_dir() => hashes.contains_key(&name),
            // A folder has no hash, and nor has any file in an old manifest. It must be in or under a listed name.
            _ => self.files.iter().any(|listed| name.starts_with(listed)),
        }
    }

    /// Whether the file at `path`, inside the exported `folder`, has been edited since the export.
    fn is_edited(&self, folder: &Path, path: &Path) -> Result<bool> {
        if path.is_dir() {
            return Ok(false);
        }
        if let Some(hashes) = &self.sha256 {
            let hash = digest([path])?;
            return Ok(hashes.get(&relative(folder, path)) != Some(&hash));
        }

        // Without hashes, only the dates can tell. The manifest was written last, so a newer file has been edited.
        let edited_at = modified(path)?;
        let exported_at = modified(&folder.join(EXPORT_MANIFEST))?;
        Ok(edited_at > exported_at + TIMESTAMP_SLACK)
    }
}

fn modified(path: &Path) -> Result<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).reading(path)
}

fn is_empty_folder(path: &Path) -> bool {
    entries(path).is_ok_and(|entries| entries.is_empty())
}

/// The files in a folder and in its folders, other than the manifest.
fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in entries(folder)? {
        if entry.ends_with(EXPORT_MANIFEST) {
            continue;
        }
        if entry.is_dir() && !entry.is_symlink() {
            files.extend(files_under(&entry)?);
        } else {
            files.push(entry);
        }
    }
    Ok(files)
}

/// Writes the manifest into an exported `folder`, listing the files that are in it now.
pub fn write_manifest(adapted: &AdaptedModel, format: Format, provenance: &Provenance, folder: &Path) -> Result<()> {
    let manifest = Manifest {
        format,
        adapters: adapted.mix.adapters.iter().map(|(name, entry)| (name.clone(), entry.origin())).collect(),
        scales: adapted.mix.settings(),
        provenance,
        contents: Contents::of(folder)?,
    };
    write_json(&folder.join(EXPORT_MANIFEST), &manifest)
}

/// Fails if one of the adapters or the base model is at this `canonical` path, or inside it.
fn ensure_holds_no_input(adapted: &AdaptedModel, canonical: &Path) -> Result<()> {
    let mut inputs: Vec<_> = adapted.mix.adapters.values().map(|entry| entry.path.as_str()).collect();
    if let Some(base) = adapted.model.name() {
        inputs.push(base);
    }

    for input in inputs {
        if let Ok(input) = Path::new(input).canonicalize()
            && input.starts_with(canonical)
        {
            bail!("{} is an input of this export, and is never replaced", display_path(&input));
        }
    }
    Ok(())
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
    pub fn check(adapted: &AdaptedModel, request: &Request) -> Result<Self> {
        let format = request.format;
        let out = &request.out;
        if format.is_file() && out.extension().is_none_or(|ending| ending != "gguf") {
            bail!("a GGUF export is one file, whose name ends in .gguf, and {} does not", display_path(out));
        }
        if !is_taken(out) {
            return Ok(Self { path: out.clone(), format, holds_earlier_export: false });
        }

        let Ok(path) = out.canonicalize() else {
            bail!("{} is a link that leads nowhere, and is not replaced", display_path(out));
        };
        ensure_holds_no_input(adapted, &path)?;
        if !format.is_file() && is_empty_folder(out) {
            return Ok(Self { path, format, holds_earlier_export: false });
        }

        let destination = Self { path, format, holds_earlier_export: true };
        destination.ensure_is_earlier_export(out)?;
        if !request.force {
            bail!("{} exists; `--force` replaces it", display_path(out));
        }
        Ok(destination)
    }

    /// Fails unless `found`, which is or was at this destination, is an export to which nothing has been done since.
    fn ensure_is_earlier_export(&self, found: &Path) -> Result<()> {
        let manifest = found.join(EXPORT_MANIFEST);
        let is_export = if self.format.is_file() { gguf::is_ours(found) } else { manifest.exists() };
        if !is_export {
            bail!("{} exists and is not an earlier export, so it is never replaced", display_path(&self.path));
        }
        if self.format.is_file() {
            return Ok(());
        }

        let contents: Contents = read_json(&manifest)?;
        let mut inside = files_under(found)?;
        inside.extend(entries(found)?.into_iter().filter(|entry| entry.is_dir()));
        for path in inside {
            let shown = display_path(&self.path.join(relative(found, &path)));
            if !contents.lists(found, &path) {
                bail!("{shown} is not part of the earlier export, so its folder is not replaced");
            }
            if contents.is_edited(found, &path)? {
                bail!("{shown} has been edited since the earlier export, so its folder is not replaced");
            }
        }
        Ok(())
    }

    /// Makes the temporary place in which the export is written.
    pub fn stage(&self) -> Result<Staged> {
        if self.format.is_file() { Staged::new(&self.path) } else { Staged::folder(&self.path) }
    }

    /// Moves a finished export here, unless something else has come here meanwhile.
    pub fn publish(&self, staged: Staged) -> Result<()> {
        if let Ok(old) = self.path.metadata() {
            // The export keeps the permissions of what it replaces, where the file system has any to set.
            let _ = std::fs::set_permissions(staged.path(), old.permissions());
        }

        if self.holds_earlier_export && is_taken(&self.path) {
            // The old export is checked again once it has been moved aside, and is put back if it has changed.
            return staged.replace(|old| self.ensure_is_earlier_export(old));
        }
        // A folder can be renamed over an empty one, and over no other.
        if !self.format.is_file() && is_empty_folder(&self.path) {
            return staged.publish();
        }
        staged.publish_new()
    }
}

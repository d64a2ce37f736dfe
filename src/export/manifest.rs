//! The manifest of an exported folder, which says what the export was made from, and by which an edit of it is found.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::request::{Format, Provenance};
use crate::{
    adapter::file::EXPORT_MANIFEST,
    error::{FileResult, Result, bail},
    files::{digest, entries, file_name, read_json, relative, sha256, write_json},
    infer::AdaptedModel,
    text::display_path,
};

/// The key under which the manifest has the SHA-256 of its other keys.
const OWN_CHECKSUM: &str = "manifest_sha256";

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
            _ if name == Path::new(EXPORT_MANIFEST) => true,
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

/// The files in a folder and in its folders.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in entries(folder)? {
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

    let mut keys = serde_json::to_value(manifest).writing(folder)?;
    keys[OWN_CHECKSUM] = sha256(keys.to_string().as_bytes()).into();
    write_json(&folder.join(EXPORT_MANIFEST), &keys)
}

/// Whether a manifest differs from its own checksum. Those of earlier releases have none.
fn is_manifest_edited(path: &Path) -> Result<bool> {
    let mut keys: Map<String, Value> = read_json(path)?;
    let Some(recorded) = keys.shift_remove(OWN_CHECKSUM) else {
        return Ok(false);
    };
    Ok(recorded != sha256(json!(keys).to_string().as_bytes()))
}

/// Fails if anything in an exported `folder` has been added or edited. The error calls the folder `name`.
pub fn ensure_folder_is_unchanged(folder: &Path, name: &Path) -> Result<()> {
    let manifest = folder.join(EXPORT_MANIFEST);
    let contents: Contents = read_json(&manifest)?;

    let mut inside = files_under(folder)?;
    // The folders at its top are looked at too, since an empty one has no file that would show it.
    inside.extend(entries(folder)?.into_iter().filter(|entry| entry.is_dir()));
    for path in inside {
        let shown = display_path(&name.join(relative(folder, &path)));
        if !contents.lists(folder, &path) {
            bail!("{shown} is not part of the earlier export, so its folder is not replaced");
        }

        let is_edited =
            if path == manifest { is_manifest_edited(&path)? } else { contents.is_edited(folder, &path)? };
        if is_edited {
            bail!("{shown} has been edited since the earlier export, so its folder is not replaced");
        }
    }
    Ok(())
}

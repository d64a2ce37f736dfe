//! Decides whether an export may be written at a path, and puts it there, so that no file of a user's is ever lost.
//!
//! Only an earlier export that is still as it was written is replaced. A folder is recognised by its manifest, and a GGUF
//! file by its checksum. An export can take minutes, so the destination is checked both before it and as it is published.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{
    gguf::{Condition, condition_of},
    manifest::{ensure_folder_is_unchanged, files_under},
    request::{Format, Request},
};
use crate::{
    adapter::file::{EXPORT_MANIFEST, gguf},
    error::{FileResult, Result, bail},
    files::{Staged, entries, is_taken, move_aside},
    infer::AdaptedModel,
    text::display_path,
};

fn is_empty_folder(path: &Path) -> bool {
    entries(path).is_ok_and(|entries| entries.is_empty())
}

/// What the file system says of a file or a folder, which a write changes and a rename does not.
#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    bytes: u64,
    modified: SystemTime,
}

/// The stamps of a file, or of a folder and all its files.
fn stamps_of(export: &Path) -> Result<Vec<Stamp>> {
    let mut paths = vec![export.to_owned()];
    if export.is_dir() {
        paths.extend(files_under(export)?);
    }

    let mut stamps = Vec::new();
    for path in paths {
        let metadata = path.symlink_metadata().reading(&path)?;
        let modified = metadata.modified().reading(&path)?;
        stamps.push(Stamp { inode: metadata.ino(), bytes: metadata.len(), modified });
    }
    Ok(stamps)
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
    occupant: Occupant,
}

/// What was at a destination when it was checked.
enum Occupant {
    /// Nothing, or an empty folder.
    None,
    /// An export that was as it had been written, and had these stamps.
    Unchanged(Vec<Stamp>),
    /// An exported file that has no checksum. It may have been edited, so it is kept under another name.
    Unverifiable,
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
            return Ok(Self { path: out.clone(), format, occupant: Occupant::None });
        }

        let Ok(path) = out.canonicalize() else {
            bail!("{} is a link that leads nowhere, and is not replaced", display_path(out));
        };
        ensure_holds_no_input(adapted, &path)?;
        if !format.is_file() && is_empty_folder(out) {
            return Ok(Self { path, format, occupant: Occupant::None });
        }

        let mut destination = Self { path, format, occupant: Occupant::None };
        destination.occupant = destination.examine(&destination.path)?;
        if !request.force {
            bail!("{} exists; `--force` replaces it", display_path(out));
        }
        Ok(destination)
    }

    /// Reads all of `found`, which is or was at this destination. Fails unless it is an export that shows no edit.
    fn examine(&self, found: &Path) -> Result<Occupant> {
        let shown = display_path(&self.path);
        let is_export = if self.format.is_file() { gguf::is_ours(found) } else { found.join(EXPORT_MANIFEST).exists() };
        if !is_export {
            bail!("{shown} exists and is not an earlier export, so it is never replaced");
        }

        // The stamps are taken first, so that an edit during the reading changes them.
        let stamps = stamps_of(found)?;
        if !self.format.is_file() {
            ensure_folder_is_unchanged(found, &self.path)?;
            return Ok(Occupant::Unchanged(stamps));
        }
        match condition_of(found)? {
            Condition::Unchanged => Ok(Occupant::Unchanged(stamps)),
            Condition::Unknown => Ok(Occupant::Unverifiable),
            Condition::Edited => bail!("{shown} has been edited since it was exported, so it is not replaced"),
        }
    }

    /// Fails unless `found` is still an unchanged export. It is read again only if it no longer has these `stamps`.
    fn ensure_is_still_unchanged(&self, found: &Path, stamps: &[Stamp]) -> Result<()> {
        if stamps_of(found)? == stamps {
            return Ok(());
        }
        if !matches!(self.examine(found)?, Occupant::Unchanged(_)) {
            bail!("{} has changed during the export, so it is not replaced", display_path(&self.path));
        }
        Ok(())
    }

    /// Makes the temporary place in which the export is written.
    pub fn stage(&self) -> Result<Staged> {
        if self.format.is_file() { Staged::new(&self.path) } else { Staged::folder(&self.path) }
    }

    /// Moves a finished export here, unless something else has come here meanwhile. If the earlier export has been
    /// kept, returns its new name.
    pub fn publish(&self, staged: Staged) -> Result<Option<PathBuf>> {
        if let Ok(old) = self.path.metadata() {
            // The export keeps the permissions of what it replaces, where the file system has any to set.
            let _ = std::fs::set_permissions(staged.path(), old.permissions());
        }

        let mut backup = None;
        match &self.occupant {
            // Whatever was there has gone meanwhile, or there was nothing.
            _ if !is_taken(&self.path) => staged.publish_new()?,
            Occupant::Unchanged(stamps) => {
                // If this process is killed once the old export has been moved, that is deleted. So it is checked
                // before the move. It is checked after the move too, and is put back if it has changed in between.
                self.ensure_is_still_unchanged(&self.path, stamps)?;
                staged.replace(|old| self.ensure_is_still_unchanged(old, stamps))?;
            }
            Occupant::Unverifiable => {
                backup = Some(move_aside(&self.path)?);
                staged.publish_new()?;
            }
            // A folder can be renamed over an empty one, and over no other.
            Occupant::None if !self.format.is_file() && is_empty_folder(&self.path) => staged.publish()?,
            // Something has come here during the export, so this fails with the error for a name that is taken.
            Occupant::None => staged.publish_new()?,
        }
        Ok(backup)
    }
}

//! Puts a GGUF file's Modelfile beside it, so that no earlier one is left with an outdated prompt and no edit is lost.
//!
//! Its last line has the checksum of the lines before. That tells whether it has been edited, and also what it said
//! before any edit.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{Modelfile, from_line};
use crate::{
    error::{FileResult, Result, bail},
    files::{entries, file_name, is_taken, move_aside, read_text, sha256, write_atomic, write_new},
    text::display_path,
};

const CHECKSUM_LINE_START: &str = "# Written by `loradeck export`, with the SHA-256 ";

/// A larger file is not one that an export has written.
const MAX_BYTES: u64 = 1 << 24;

fn checksum_line(text: &str) -> String {
    format!("{CHECKSUM_LINE_START}{}\n", sha256(text.as_bytes()))
}

fn with_checksum(text: &str) -> String {
    text.to_owned() + &checksum_line(text)
}

/// A Modelfile that an earlier export wrote for the same GGUF file.
struct Earlier {
    path: PathBuf,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It was written with the text that is wanted now, so any edits still hold.
    Current,
    /// It has another text, and is as it was written.
    Outdated,
    /// It was written with another text, and has been edited.
    OutdatedAndEdited,
    /// It has no checksum, as those of earlier releases have not, so it may have been edited.
    Unknown,
}

impl State {
    fn of(found: &str, wanted: Option<&Modelfile>) -> Self {
        let Some((body, _)) = found.rsplit_once(CHECKSUM_LINE_START) else {
            return Self::Unknown;
        };

        if wanted.is_some_and(|wanted| found.contains(checksum_line(&wanted.text).trim_end())) {
            Self::Current
        } else if found == with_checksum(body) {
            Self::Outdated
        } else {
            Self::OutdatedAndEdited
        }
    }
}

/// The name of the Modelfile of `gguf`, when this many better names are `taken`.
fn nth_name(gguf: &Path, taken: usize) -> PathBuf {
    match taken {
        0 => gguf.with_file_name("Modelfile"),
        1 => gguf.with_extension("Modelfile"),
        _ => gguf.with_extension(format!("Modelfile-{taken}")),
    }
}

/// Whether a path is one that [`nth_name`] gives.
fn has_modelfile_name(path: &Path, gguf: &Path) -> bool {
    let name = file_name(path);
    let number = name.rsplit_once('-').and_then(|(_, number)| number.parse().ok());
    // The first two names have no number in them.
    [0, 1].into_iter().chain(number).any(|taken| file_name(&nth_name(gguf, taken)) == name)
}

/// The earlier Modelfiles of `gguf`. Fails if one of them can neither stay nor be replaced.
fn find_earlier(gguf: &Path, wanted: Option<&Modelfile>) -> Result<Vec<Earlier>> {
    let from_line = from_line(gguf);
    let folder = gguf.with_file_name(".");

    let mut earlier = Vec::new();
    // The folder may not exist yet.
    for path in entries(&folder).unwrap_or_default() {
        if !has_modelfile_name(&path, gguf) || !path.is_file() {
            continue;
        }
        let Ok(text) = read_text(&path, MAX_BYTES) else { continue };
        if !text.lines().any(|line| line == from_line.trim_end()) {
            continue;
        }

        // This takes out the `.` that `folder` has put in the path.
        let path = gguf.with_file_name(file_name(&path));
        let state = State::of(&text, wanted);
        if state == State::OutdatedAndEdited {
            bail!(
                "{} has been edited since the earlier export, and does not fit this one: move it away, or choose \
                 another `--out`",
                display_path(&path)
            );
        }
        earlier.push(Earlier { path, state });
    }
    Ok(earlier)
}

/// Fails if [`replace_earlier`] would refuse. `wanted` is `None` for an adapter, which has no Modelfile.
pub fn check_earlier(gguf: &Path, wanted: Option<&Modelfile>) -> Result<()> {
    find_earlier(gguf, wanted).map(drop)
}

/// What [`replace_earlier`] has done.
#[derive(Default)]
pub struct Replacement {
    /// Where the wanted Modelfile is.
    pub path: Option<PathBuf>,
    /// The new names of those that could be neither left nor removed.
    pub backups: Vec<PathBuf>,
}

/// Makes `wanted` the Modelfile of `gguf`, in place of any that is outdated. That is removed if `force` is set and it is
/// known to be as it was written, and is otherwise moved aside.
pub fn replace_earlier(gguf: &Path, wanted: Option<&Modelfile>, force: bool) -> Result<Replacement> {
    let mut replacement = Replacement::default();
    for Earlier { path, state } in find_earlier(gguf, wanted)? {
        if state == State::Current {
            replacement.path.get_or_insert(path);
            continue;
        }

        let may_be_lost = force && state == State::Outdated;
        if !may_be_lost {
            replacement.backups.push(move_aside(&path)?);
        } else if let Some(wanted) = wanted {
            write_atomic(&path, with_checksum(&wanted.text))?;
            replacement.path.get_or_insert(path);
        } else {
            fs::remove_file(&path).writing(&path)?;
        }
    }

    if let Some(wanted) = wanted
        && replacement.path.is_none()
    {
        replacement.path = Some(write_under_free_name(gguf, wanted)?);
    }
    Ok(replacement)
}

fn write_under_free_name(gguf: &Path, modelfile: &Modelfile) -> Result<PathBuf> {
    let mut taken = 0;
    loop {
        let path = nth_name(gguf, taken);
        // Another export may take the name at any moment, so a failure counts only if the name is still free.
        match write_new(&path, with_checksum(&modelfile.text)) {
            Ok(()) => return Ok(path),
            Err(_) if is_taken(&path) => taken += 1,
            Err(error) => return Err(error),
        }
    }
}

//! Adds to the end of a file, so that it never ends with a part of what was added.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use super::disk::Writer;
use crate::error::{FileResult, Result};

/// Writes `bytes` to a file whose position is its end. If that fails, the file is cut back to what it was.
pub fn append_whole(file: &File, bytes: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    let written = Writer(file).write_all(bytes);
    if written.is_err() {
        let _ = file.set_len(length);
    }
    written
}

/// Adds a line to a text file, which need not exist or end with a line break.
pub fn append_line(path: &Path, line: &str) -> Result<()> {
    let file = File::options().read(true).append(true).create(true).open(path).writing(path)?;
    let separator = if ends_mid_line(&file).writing(path)? { "\n" } else { "" };
    append_whole(&file, format!("{separator}{line}\n").as_bytes()).writing(path)?;
    file.sync_all().writing(path)
}

/// Whether a file has a last byte that is not a line break.
fn ends_mid_line(file: &File) -> io::Result<bool> {
    let length = file.metadata()?.len();
    let mut last = [0];
    let count = file.read_at(&mut last, length.saturating_sub(1))?;
    Ok(count == 1 && last != *b"\n")
}

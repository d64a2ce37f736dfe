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
    Writer(file).write_all(bytes).inspect_err(|_| drop(file.set_len(length)))
}

/// Adds a line to a text file, which need not exist or end with a line break.
pub fn append_line(path: &Path, line: &str) -> Result<()> {
    let append = || {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let mut last = [b'\n'];
        file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
        append_whole(&file, format!("{}{line}\n", if last == [b'\n'] { "" } else { "\n" }).as_bytes())?;
        file.sync_all()
    };
    append().writing(path)
}

//! The checksum that an exported GGUF file has of itself, by which an edit of the file is found.
//!
//! It is the value of the file's first key, so it has a fixed place. It is the SHA-256 of the whole file with zeros in
//! that place.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use sha2::{Digest, Sha256};

use crate::{
    adapter::file::gguf::{CHECKSUM, has_checksum},
    error::{FileResult, Result},
    files::hex,
};

/// The value that the checksum has while it is computed.
pub const BLANK: &str = "0000000000000000000000000000000000000000000000000000000000000000";

/// Where the value begins: after the header's 24 bytes, the key with its length, and the value's type and length.
pub const OFFSET: usize = 24 + (8 + CHECKSUM.len()) + (4 + 8);

/// What has become of an exported file since it was written.
#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Unchanged,
    Edited,
    /// It has no checksum, as the files of earlier releases have not.
    Unknown,
}

/// Compares an exported file with its checksum.
pub fn condition_of(path: &Path) -> Result<Condition> {
    if !has_checksum(path) {
        return Ok(Condition::Unknown);
    }

    let mut reader = BufReader::with_capacity(1 << 20, File::open(path).reading(path)?);
    let mut start = [0; OFFSET + BLANK.len()];
    reader.read_exact(&mut start).reading(path)?;
    let (before, recorded) = start.split_at(OFFSET);

    let mut hash = Sha256::new();
    hash.update(before);
    hash.update(BLANK);
    loop {
        let bytes = reader.fill_buf().reading(path)?;
        let count = bytes.len();
        if count == 0 {
            break;
        }
        hash.update(bytes);
        reader.consume(count);
    }

    let is_unchanged = hex(&hash.finalize()).as_bytes() == recorded;
    Ok(if is_unchanged { Condition::Unchanged } else { Condition::Edited })
}

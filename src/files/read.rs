//! Reads, lists and hashes files. Every error names the file, and text is read only up to a size limit.

use std::{
    fs::File,
    io::Read,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::{
    error::{FileResult, Result, bail, input_error},
    text::{self, display_path},
};

/// Reads a text file of at most `limit` bytes. It is UTF-8, unless a byte-order mark names another encoding.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let file = File::open(path).reading(path)?;
    let mut bytes = Vec::new();
    // One byte more than the limit shows that the file is over it.
    file.take(limit.saturating_add(1)).read_to_end(&mut bytes).reading(path)?;
    if bytes.len() as u64 > limit {
        bail!("{} is larger than the limit of {} MiB", display_path(path), limit >> 20);
    }

    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let valid_start = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = 1 + valid_start.matches('\n').count();
        let error = input_error!("this is not {} text; save the file as UTF-8", encoding.name());
        return Err(error.in_file(path, Some(line)));
    }
    Ok(text.into_owned())
}

/// Reads a JSON file of at most 64 MiB as a `T`. An error names the field that does not fit.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path, 64 << 20)?;
    let parsed = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text));
    parsed.map_err(|error| input_error!("{}", text::clip(&error.to_string(), 300)).in_file(path, None))
}

/// The paths of a folder's entries, sorted by name.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(folder).reading(folder)? {
        paths.push(entry.reading(folder)?.path());
    }
    paths.sort();
    Ok(paths)
}

/// The SHA-256 of the concatenated contents of some files, in hexadecimal.
pub fn digest<P: AsRef<Path>>(paths: impl IntoIterator<Item = P>) -> Result<String> {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; 1 << 16];
    for path in paths {
        let path = path.as_ref();
        let mut file = File::open(path).reading(path)?;
        loop {
            let count = file.read(&mut buffer).reading(path)?;
            if count == 0 {
                break;
            }
            hash.update(&buffer[..count]);
        }
    }
    Ok(hex(&hash.finalize()))
}

/// A digest of a file of weights, which would take minutes to read whole. Training or merging changes whole tensors, so
/// evenly spaced blocks show it. Runs store these digests, so what they cover must not change.
pub fn digest_weights(path: &Path) -> Result<String> {
    const SAMPLED_BLOCKS: u64 = 1024;
    const BLOCK_BYTES: u64 = 4096;

    let file = File::open(path).reading(path)?;
    let size = file.metadata().reading(path)?.len();
    if size <= SAMPLED_BLOCKS * BLOCK_BYTES {
        return digest([path]);
    }

    let stride = size / SAMPLED_BLOCKS;
    let mut sampled = size.to_le_bytes().to_vec();
    let mut block = [0; BLOCK_BYTES as usize];
    for index in 0..SAMPLED_BLOCKS {
        file.read_exact_at(&mut block, index * stride).reading(path)?;
        sampled.extend(block);
    }
    Ok(sha256(&sampled))
}

/// Bytes in lower-case hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The SHA-256 of these bytes, in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

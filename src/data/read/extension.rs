//! Recognizes a data file by its extension, and decompresses it if a second extension says so.

use std::{
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

use crate::files::{COMPRESSED_EXTENSIONS, DATA_EXTENSIONS};

fn extension_among(path: &Path, known: &[&'static str]) -> Option<&'static str> {
    let extension = path.extension()?;
    known.iter().copied().find(|known| extension.eq_ignore_ascii_case(known))
}

/// A path without the extension of its compression, if it has one.
pub fn uncompressed_name(path: &Path) -> PathBuf {
    let is_compressed = extension_among(path, &COMPRESSED_EXTENSIONS).is_some();
    if is_compressed { path.with_extension("") } else { path.into() }
}

/// The extension in lower case that tells a file's format, if it is one of [`DATA_EXTENSIONS`].
pub fn data_extension(path: &Path) -> Option<&'static str> {
    let name = uncompressed_name(path);
    let extension = extension_among(&name, &DATA_EXTENSIONS)?;

    // A Parquet file is not read from start to end, so it cannot be decompressed on the way.
    let is_compressed = name != path;
    if extension == "parquet" && is_compressed {
        return None;
    }
    Some(extension)
}

/// A reader of the decompressed bytes of the file at `path`, whose stored bytes `stored` reads.
pub fn decompressed<'a>(path: &Path, stored: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match extension_among(path, &COMPRESSED_EXTENSIONS) {
        Some("gz") => Box::new(flate2::read::MultiGzDecoder::new(stored)),
        Some("zst" | "zstd") => Box::new(zstd::Decoder::new(stored)?),
        Some("bz2") => Box::new(bzip2::read::MultiBzDecoder::new(stored)),
        Some("xz") => {
            let allow_multiple_streams = true;
            Box::new(lzma_rust2::XzReader::new(BufReader::new(stored), allow_multiple_streams))
        }
        _ => Box::new(stored),
    })
}

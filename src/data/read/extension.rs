//! Recognizes a data file by its extension, and decompresses it if a second extension says so.

use std::{
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

use crate::files::{COMPRESSED_EXTENSIONS, DATA_EXTENSIONS};

/// The formats that are not text, and are not read from start to end.
const BINARY_EXTENSIONS: [&str; 3] = ["parquet", "xlsx", "xlsm"];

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

    // Only a file that is read from start to end can be decompressed on the way.
    let is_compressed = name != path;
    if BINARY_EXTENSIONS.contains(&extension) && is_compressed {
        return None;
    }
    Some(extension)
}

pub fn is_workbook(path: &Path) -> bool {
    matches!(data_extension(path), Some("xlsx" | "xlsm"))
}

pub fn is_markdown(path: &Path) -> bool {
    extension_among(&uncompressed_name(path), &["md", "markdown", "mdx"]).is_some()
}

/// Whether a file is of a kind that a folder of documents has.
pub fn is_document(path: &Path) -> bool {
    is_markdown(path) || data_extension(path) == Some("txt")
}

/// Whether an editor can show a file of rows, as it cannot one that is compressed or binary.
pub fn is_plain_text(path: &Path) -> bool {
    let is_text = is_markdown(path) || data_extension(path).is_some_and(|ending| !BINARY_EXTENSIONS.contains(&ending));
    is_text && uncompressed_name(path) == path
}

/// Whether a file is a spreadsheet in a format whose numbers cannot be read as they are shown.
pub fn is_other_spreadsheet(path: &Path) -> bool {
    extension_among(path, &["xls", "xlsb", "ods", "numbers"]).is_some()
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

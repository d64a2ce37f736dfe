//! Recognizes a data file by its extension.

use std::path::Path;

/// The extensions of the files that can be read.
pub const EXTENSIONS: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "txt"];

/// A path's extension in lower case, if it is one of [`EXTENSIONS`].
pub fn data_extension(path: &Path) -> Option<&'static str> {
    EXTENSIONS.into_iter().find(|known| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(known)))
}

//! The extensions of data files. The readers use them, and so does the rule that tells a file's path from a hub id.

/// The extensions of the files that can be read.
pub const DATA_EXTENSIONS: [&str; 9] = ["jsonl", "ndjson", "json", "csv", "tsv", "xlsx", "xlsm", "parquet", "txt"];
/// The extensions that may follow those, except for workbooks and Parquet, which are compressed inside.
pub const COMPRESSED_EXTENSIONS: [&str; 5] = ["gz", "zst", "zstd", "bz2", "xz"];

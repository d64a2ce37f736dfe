//! The endings of data files, which both the readers and the rule for hub ids go by.

/// The extensions of the files that can be read.
pub const EXTENSIONS: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "txt"];
/// The extensions that may follow those, except for Parquet, which is compressed inside.
pub const COMPRESSED_EXTENSIONS: [&str; 5] = ["gz", "zst", "zstd", "bz2", "xz"];

//! Reads rows from JSON, CSV, TSV, Parquet and text files.
//!
//! Files are streamed a row at a time, so none has to fit in memory. Each format's parser hands records to a visitor,
//! and `reader` turns those into rows.

mod extension;
mod json;
mod parquet;
mod reader;
mod stream;
mod table;

pub use extension::{data_extension, uncompressed_name};
pub use reader::{ROWS_PER_PROGRESS_REPORT, RawRow, Reader, arrow_error};
pub use stream::error_at_line;

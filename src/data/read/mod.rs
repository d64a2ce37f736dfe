//! Reads rows from JSON, CSV, TSV, Excel, Parquet and text files.
//!
//! Files are streamed a row at a time, so none has to fit in memory. Each format's parser hands records to a visitor.
//! `reader` turns those into rows for training, and `prompt_rows` into prompts for prediction.

mod count;
mod declared;
mod extension;
mod header;
mod json;
mod parquet;
mod prompt_rows;
mod python_constants;
mod reader;
mod stream;
mod table;
mod workbook;
mod written;

pub use count::CountedRows;
pub use declared::{Declared, Delimited, Syntax, WideRows};
pub use extension::{data_extension, is_document, is_markdown, is_plain_text, is_workbook, uncompressed_name};
pub use prompt_rows::PromptRow;
pub use reader::{ROWS_PER_PROGRESS_REPORT, RawRow, Reader, Replies, arrow_error};
pub use stream::error_at_line;
pub use written::written_columns;

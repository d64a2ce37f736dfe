//! Opens a data file, decodes its text, and passes it to the parser for its format.
//!
//! A byte-order mark selects UTF-16, and anything else must be UTF-8. A bad row reaches the caller as an error value
//! and does not end the reading, so the caller can decide to skip it.

use std::{
    cell::Cell,
    fs::File,
    io::{BufRead, BufReader, Cursor, Read},
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Arc,
};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{
    declared::Declared,
    extension::{data_extension, decompressed, is_document, is_markdown, is_other_spreadsheet, is_workbook},
    json, parquet,
    stream::{InspectReader, error_at_line, for_each_line, for_whole_text},
    table, workbook,
};
use crate::{
    config::{BadRows, Columns, ObjectiveName, TrainConfig},
    data::row::{
        Content, DataRow, Record, Wanted, is_pair, optional_columns, prompt_with_reference, read_pair,
        row_with_optional_reply, with_built_columns, with_label_studio_columns,
    },
    error::{Error, FileResult, Result, bail, input_error},
    files::{COMPRESSED_EXTENSIONS, DATA_EXTENSIONS},
    text::{display_path, list},
};

/// How many rows a caller should handle between two reports of progress.
pub const ROWS_PER_PROGRESS_REPORT: usize = 4096;
const BUFFER_BYTES: usize = 1 << 16;

/// A row as its file's parser gives it, before its columns are given any meaning.
pub enum RawRow {
    Record(Record),
    /// A line of a text file, or a whole document.
    Line(String),
}

impl RawRow {
    /// The row's columns. A line of a text file has the one column `text`.
    pub fn columns(&self) -> Record {
        match self {
            Self::Record(record) => record.clone(),
            Self::Line(text) => {
                let mut record = Record::new();
                record.insert("text".into(), text.as_str().into());
                record
            }
        }
    }
}

/// Whether the header of a table must have a column of replies.
#[derive(Clone, Copy, PartialEq)]
pub enum Replies {
    /// It must under supervised training, and need not under any other objective.
    ByObjective,
    Optional,
}

/// Reads the rows of data files, with an experiment's settings.
#[derive(Clone, Default)]
pub struct Reader {
    /// Which columns to read, if they do not have the usual names.
    pub columns: Option<Columns>,
    /// Whether the config says `bad_rows: skip`. [`Self::read`] reports bad rows either way, and its callers act on
    /// this.
    pub skips: bool,
    /// It decides whether a row may be a preference pair, or a prompt alone.
    pub objective: ObjectiveName,
    /// What the card of a data set on the hub says of its files.
    pub declared: Arc<Declared>,
    /// Which sheet of a workbook to read, if it has several with rows.
    pub sheet: Option<String>,
    /// The folders in which a text file is one row, and does not have a row on each line.
    pub document_folders: Vec<PathBuf>,
}

impl Reader {
    pub fn new(config: &TrainConfig) -> Self {
        let skips = config.bad_rows == BadRows::Skip;
        Self { columns: config.columns.clone(), skips, objective: config.objective, ..Self::default() }
    }

    /// The same reader for a `sheet` of the file at `path`, if one is named.
    pub fn with_sheet(self, path: &Path, sheet: Option<&str>) -> Result<Self> {
        if sheet.is_some() && !is_workbook(path) {
            bail!("{} is not a workbook, so it takes no `sheet`", display_path(path));
        }
        Ok(Self { sheet: sheet.map(String::from), ..self })
    }

    /// Calls `on_row` with each row, or with the reason why it is bad, and the fraction of the file read so far.
    /// Reading stops when `on_row` returns `Break` or an error.
    pub fn read(
        &self,
        path: &Path,
        on_row: &mut dyn FnMut(Result<DataRow>, f64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.read_as(path, Replies::ByObjective, |raw, line, _source_text| self.row(raw, line), on_row)
    }

    /// Gives a raw row the meaning that it has under the objective.
    pub fn row(&self, raw: RawRow, line: usize) -> Result<DataRow> {
        let columns = self.columns.as_ref();
        // GRPO samples its own replies, so a row gives it only a prompt and perhaps the right answer.
        let is_grpo = self.objective == ObjectiveName::Grpo;
        let record = match raw {
            RawRow::Record(record) => record,
            RawRow::Line(_) if self.objective.writes_replies() => {
                return prompt_with_reference(&raw.columns(), line, columns);
            }
            RawRow::Line(text) => return Ok(DataRow::new(Content::Text(text), line)),
        };

        // These are noted first, because building the prompt removes the columns that it uses.
        let optional_columns = optional_columns(&record, columns);
        let record = with_built_columns(record, columns)?;
        let row = if is_grpo {
            prompt_with_reference(&record, line, columns)?
        } else if self.objective.has_teacher() {
            row_with_optional_reply(record, line, columns)?
        } else if self.objective.takes_pairs() && is_pair(&record, columns) {
            read_pair(record, line, columns)?
        } else {
            DataRow::from_record(record, line, columns)?
        };
        Ok(DataRow { optional_columns, ..row })
    }

    /// Reads as [`Self::read`] does, with `convert` making each row from its raw form, line and text.
    pub fn read_as<T>(
        &self,
        path: &Path,
        replies: Replies,
        convert: impl Fn(RawRow, usize, &str) -> Result<T>,
        on_row: &mut dyn FnMut(Result<T>, f64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        // Only SFT needs a column of completions. A preference pair has its two sides instead, and a model writes the others' replies.
        let needs_completions = replies == Replies::ByObjective && self.objective == ObjectiveName::Sft;
        let wanted = Wanted { columns: self.columns.as_ref(), are_prompts_enough: !needs_completions };
        let fraction_read = Cell::new(0.0);

        let mut result_of_stop = None;
        let result_of_parser = self.parse_file(path, wanted, &fraction_read, |line, raw, source_text| {
            let row = raw.and_then(|raw| convert(raw, line, source_text));
            let row = row.map_err(|error| error_at_line(error, path, line, source_text));
            match on_row(row, fraction_read.get()) {
                Ok(ControlFlow::Continue(())) => Ok(()),
                Ok(ControlFlow::Break(())) => {
                    result_of_stop = Some(Ok(()));
                    stop_parser()
                }
                Err(error) => {
                    result_of_stop = Some(Err(error));
                    stop_parser()
                }
            }
        });

        // If `on_row` has stopped the reading, the parser's error is only the one from `stop_parser`.
        result_of_stop.unwrap_or(result_of_parser)
    }

    /// Passes each row of a file to `visit` with its line and its source text, and keeps `fraction_read` up to date.
    fn parse_file(
        &self,
        path: &Path,
        wanted: Wanted,
        fraction_read: &Cell<f64>,
        mut visit: impl FnMut(usize, Result<RawRow>, &str) -> Result<()>,
    ) -> Result<()> {
        let mut contents = open_text(path, self.declared.encoding, fraction_read)?;
        if self.reads_whole(path) {
            return for_whole_text(path, &mut contents, &mut |text| visit(1, text.map(RawRow::Line), ""));
        }
        let Some(extension) = data_extension(path) else { return Err(unsupported_file_error(path)) };

        let mut visit_record = |line, record: Result<Record>, source_text: &str| {
            let record = record.map(|record| self.declared.apply(record, path, source_text));
            let record = record.and_then(|record| with_label_studio_columns(record, wanted.columns));
            visit(line, record.map(RawRow::Record), source_text)
        };
        if let Some(syntax) = &self.declared.syntax {
            return syntax.read(path, &mut contents, &mut visit_record);
        }
        match extension {
            "jsonl" | "ndjson" | "json" => json::read(path, &mut contents, &mut visit_record),
            "csv" | "tsv" => table::read(path, &mut contents, wanted, &mut visit_record),
            "xlsx" | "xlsm" => workbook::read(path, self.sheet.as_deref(), wanted, fraction_read, &mut visit_record),
            "parquet" => parquet::read(path, fraction_read, &mut visit_record),
            // What is left is `.txt`. A spreadsheet's "Unicode Text" has that extension too, and is a table.
            _ if table::has_tabbed_header(contents.fill_buf().reading(path)?, wanted) => {
                table::read(path, &mut contents, wanted, &mut visit_record)
            }
            _ => for_each_line(path, &mut contents, &mut |line, decoded| {
                let raw = decoded.map(|line_text| RawRow::Line(line_text.trim_end().into()));
                visit(line, raw, "")
            }),
        }
    }

    /// Whether a file is a document, all of which is one row.
    fn reads_whole(&self, path: &Path) -> bool {
        let is_among_documents = self.document_folders.iter().any(|folder| path.starts_with(folder));
        is_markdown(path) || (is_among_documents && is_document(path))
    }
}

/// What a visitor returns to end the reading early. Only an error stops a parser, and this one is never shown.
fn stop_parser() -> Result<()> {
    Err(Error::cancelled())
}

/// A file's text, decompressed and decoded. Reading it keeps `fraction_read` up to date.
fn open_text(path: &Path, encoding: Option<&'static Encoding>, fraction_read: &Cell<f64>) -> Result<impl BufRead> {
    let file = File::open(path).reading(path)?;
    let size = file.metadata().reading(path)?.len().max(1) as f64;
    let counted = InspectReader {
        inner: file,
        inspect: move |bytes: &[u8]| fraction_read.set(fraction_read.get() + bytes.len() as f64 / size),
    };

    let bytes = decompressed(path, counted).reading(path)?;
    // UTF-8 passes through undecoded, so that a bad byte is an error in its row and is not silently replaced.
    let mut decoded =
        DecodeReaderBytesBuilder::new().encoding(encoding).utf8_passthru(true).strip_bom(true).build(bytes);

    // A format is told from what is first in the buffer, and the decoder's first read may give only three bytes.
    let mut start = Vec::new();
    decoded.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut start).reading(path)?;
    Ok(Cursor::new(start).chain(BufReader::with_capacity(BUFFER_BYTES, decoded)))
}

fn unsupported_file_error(path: &Path) -> Error {
    if path.extension().is_some_and(|extension| extension == "arrow") {
        return arrow_error(path);
    }
    if is_other_spreadsheet(path) {
        return input_error!("{} is in a format that is not read; save it as .xlsx or as CSV", display_path(path));
    }
    input_error!(
        "{} is not a supported data file; its extension must be md or one of {}, perhaps followed by one of {}",
        display_path(path),
        list(DATA_EXTENSIONS),
        list(COMPRESSED_EXTENSIONS)
    )
}

/// The error for a file or folder that the `datasets` library wrote with `save_to_disk`.
pub fn arrow_error(path: &Path) -> Error {
    input_error!("{} is in the Arrow format of `save_to_disk`, which is not read", display_path(path))
        .note("Load it with `datasets.load_from_disk`, and save each split with `to_parquet`, as in `to_parquet(\"train.parquet\")`.")
}

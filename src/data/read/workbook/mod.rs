//! Reads one sheet of an Excel workbook as a table.
//!
//! `book` streams a sheet's rows, and `shown` gives each cell the text that Excel shows for it. Here the sheet and its
//! header are found, and the rows below that become records. A row's line is its number in the sheet.

mod book;
mod shown;

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap, HashSet},
    ops::ControlFlow,
    path::Path,
};

use serde_json::Value;

use self::book::{Book, SheetRow};
use super::{
    header::{HEADER_SEARCH_RECORDS, Header, HeaderSearch, no_header_error},
    stream::{MAX_ROW_BYTES, RecordVisitor, row_too_large},
};
use crate::{
    data::row::{Wanted, shown_text},
    error::{Result, input_error},
    text::{display_path, list, quote},
};

/// Where a workbook's rows are.
struct Table {
    sheet: String,
    header: Header,
    /// The index in the sheet of the column that has each of the header's names.
    columns: Vec<u32>,
    /// Whether anything is below the header.
    has_rows: bool,
}

/// Passes each row below the header to `visit`, and keeps `fraction_read` up to date. Without the name of a `sheet`,
/// that is the one with the `wanted` columns.
pub fn read(
    path: &Path,
    sheet: Option<&str>,
    wanted: Wanted,
    fraction_read: &Cell<f64>,
    visit: RecordVisitor,
) -> Result<()> {
    let mut book = Book::open(path)?;
    let table = find_table(&mut book, path, sheet, wanted)?;
    let survey = book.survey(&table.sheet)?;
    let mut merged = MergedCells { last_lines: book.merged_cells(&table.sheet)?, open: BTreeMap::new() };

    book.for_each_row(&table.sheet, &survey.formulas_without_value, &mut |mut row| {
        // What is beside the table, such as a note in the margin, makes no row.
        row.cells.retain(|column, _| table.columns.binary_search(column).is_ok());
        if row.line <= table.header.line || row.cells.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        merged.fill(&mut row);
        fraction_read.set(row.line as f64 / survey.last_line as f64);

        let cells: Vec<_> = table.columns.iter().map(|column| row.cells.remove(column).unwrap_or_default()).collect();
        let text = cells.iter().map(shown_text).collect::<Vec<_>>().join(" | ");
        let record = if text.len() > MAX_ROW_BYTES { Err(row_too_large()) } else { table.header.record(cells) };
        visit(row.line, record, &text)?;
        Ok(ControlFlow::Continue(()))
    })
}

/// Finds the one sheet to read. Of several that would do, some may be for testing or be drafts, so none is chosen.
fn find_table(book: &mut Book, path: &Path, sheet: Option<&str>, wanted: Wanted) -> Result<Table> {
    let mut tables = Vec::new();
    // If no sheet fits, the error is about the longest, since a cover or a page of notes often comes first.
    let mut longest_start = Vec::new();
    for name in book.sheets(sheet)? {
        let start = first_rows(book, &name)?;
        tables.extend(table_among(&start, name, wanted));
        if start.len() > longest_start.len() {
            longest_start = start;
        }
    }

    // A sheet with only a header counts only if no sheet has more.
    if tables.iter().any(|table| table.has_rows) {
        tables.retain(|table| table.has_rows);
    }
    if let [first, _, ..] = &tables[..] {
        let sheets = list(tables.iter().map(|table| quote(&table.sheet)));
        let error = input_error!("{} has rows on several sheets: {sheets}", display_path(path));
        return Err(error.note(format_args!(
            "Name one with `--sheet` beside `--data`, or in a config as in\n  {{path: …, sheet: {}}}",
            Value::from(first.sheet.as_str())
        )));
    }

    tables.pop().ok_or_else(|| {
        let records: Vec<_> = longest_start.iter().map(as_header).collect();
        no_header_error(path, &records, wanted)
    })
}

/// The rows of a sheet that are searched for its header, and one more to show whether any row is below the header.
fn first_rows(book: &mut Book, sheet: &str) -> Result<Vec<SheetRow>> {
    let mut rows = Vec::new();
    // Finding formulas without a value takes a pass over the whole sheet. In a header they may as well be blank.
    let formulas_without_value = HashSet::new();
    book.for_each_row(sheet, &formulas_without_value, &mut |row| {
        rows.push(row);
        Ok(if rows.len() > HEADER_SEARCH_RECORDS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(rows)
}

/// The table whose header is among the rows at the `start` of a sheet, if there is one.
fn table_among(start: &[SheetRow], sheet: String, wanted: Wanted) -> Option<Table> {
    let mut search = HeaderSearch::new(wanted);
    let index = start.iter().take(HEADER_SEARCH_RECORDS).position(|row| search.test_next(&as_header(row)))?;

    let row = &start[index];
    let columns = row.cells.keys().copied().collect();
    Some(Table { sheet, header: as_header(row), columns, has_rows: index + 1 < start.len() })
}

fn as_header(row: &SheetRow) -> Header {
    Header { names: row.cells.values().map(|cell| shown_text(cell).into()).collect(), line: row.line }
}

/// Gives the value of cells that are merged down a column to each of their rows. A workbook stores it in the first.
struct MergedCells {
    /// The last line of each, by its first line and its column.
    last_lines: HashMap<(usize, u32), usize>,
    /// Those that have begun, by their column.
    open: BTreeMap<u32, MergedValue>,
}

struct MergedValue {
    value: Value,
    last_line: usize,
}

impl MergedCells {
    /// Gives a row the values of the merged cells that reach down to it. The rows must come in order.
    fn fill(&mut self, row: &mut SheetRow) {
        self.open.retain(|_, merged| merged.last_line >= row.line);
        for (&column, value) in &row.cells {
            if let Some(&last_line) = self.last_lines.get(&(row.line, column)) {
                self.open.insert(column, MergedValue { value: value.clone(), last_line });
            }
        }

        for (&column, merged) in &self.open {
            row.cells.insert(column, merged.value.clone());
        }
    }
}

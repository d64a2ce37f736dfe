//! Opens a workbook within the limits on its size, and streams the rows of its sheets.
//!
//! Only the cells that hold something are kept, a row at a time, so one stray cell in a sheet's far corner costs nothing.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt::Display,
    fs::File,
    io::{BufReader, Seek},
    ops::ControlFlow,
    path::Path,
};

use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};
use serde_json::Value;
use zip::ZipArchive;

use super::shown::CellFormats;
use crate::{
    data::row::{same_column_name, spreadsheet_error},
    error::{Error, FileResult, Result, catch_panic, input_error},
    text::{display_path, quote},
};

/// The most that a workbook's parts may hold once they are unpacked, and the most text in a sheet's cells. Those are
/// two limits, because a text is stored once however many cells have it.
const MAX_UNPACKED_BYTES: u64 = 512 << 20;

/// What stands for a formula that was written by a program, and that no spreadsheet has calculated since.
const NO_VALUE: &str = "a formula with no stored value";

/// A cell's row and column, counting from 0.
type Position = (u32, u32);

pub struct Book<'a> {
    path: &'a Path,
    workbook: Xlsx<BufReader<File>>,
}

/// A row that is not blank.
pub struct SheetRow {
    /// Its number in the sheet, counting from 1.
    pub line: usize,
    /// The cells that are not blank, by their column.
    pub cells: BTreeMap<u32, Value>,
}

/// What has to be known of a whole sheet before its rows are read.
#[derive(Default)]
pub struct Survey {
    pub formulas_without_value: HashSet<Position>,
    pub last_line: usize,
}

impl<'a> Book<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path).reading(path)?);
        if guarded(path, || unpacked_bytes(&mut file))? > MAX_UNPACKED_BYTES {
            return Err(too_large_error(path));
        }

        file.rewind().reading(path)?;
        Ok(Self { path, workbook: guarded(path, || Xlsx::new(file))? })
    }

    /// The name of the `wanted` sheet, or without one those of all that are not hidden.
    pub fn sheets(&self, wanted: Option<&str>) -> Result<Vec<String>> {
        let sheets = self.workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
        let Some(wanted) = wanted else {
            let visible = sheets.filter(|sheet| sheet.visible == SheetVisible::Visible);
            return Ok(visible.map(|sheet| sheet.name.clone()).collect());
        };

        let names: Vec<_> = sheets.map(|sheet| sheet.name.clone()).collect();
        match names.iter().find(|name| same_column_name(name, wanted)) {
            Some(name) => Ok(vec![name.clone()]),
            None => {
                let error = input_error!("{} has no sheet {}", display_path(self.path), quote(wanted));
                Err(error.with_candidates(wanted, &names))
            }
        }
    }

    /// Passes over a sheet, and refuses one with too much text. The crate gives a cell with either its formula or its
    /// format, so this pass is the one that sees the formulas.
    pub fn survey(&mut self, sheet: &str) -> Result<Survey> {
        let path = self.path;
        let mut cells = guarded(path, || self.workbook.worksheet_cells_reader(sheet))?;
        let mut survey = Survey::default();
        let mut text_bytes = 0;

        while let Some(cell) = guarded(path, || cells.next_cell_with_formula_metadata())? {
            survey.last_line = survey.last_line.max(line_of(cell.pos));
            if cell.value == DataRef::Empty && cell.formula.is_some() {
                survey.formulas_without_value.insert(cell.pos);
            }

            // Any other text is stored in its own cell, so the limit on the unpacked parts has covered it.
            if let DataRef::SharedString(text) = cell.value {
                text_bytes += text.len() as u64;
            }
            if text_bytes > MAX_UNPACKED_BYTES {
                return Err(too_large_error(path));
            }
        }
        Ok(survey)
    }

    /// The last line of each group of merged cells, by its first line and its first column.
    pub fn merged_cells(&mut self, sheet: &str) -> Result<HashMap<(usize, u32), usize>> {
        let areas = guarded(self.path, || self.workbook.merge_cells_by_sheet_name(sheet))?;

        let mut last_lines = HashMap::new();
        for area in areas {
            let (_, column) = area.start;
            last_lines.insert((line_of(area.start), column), line_of(area.end));
        }
        Ok(last_lines)
    }

    /// Calls `on_row` with each row that is not blank, until it breaks.
    pub fn for_each_row(
        &mut self,
        sheet: &str,
        formulas_without_value: &HashSet<Position>,
        on_row: &mut dyn FnMut(SheetRow) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let path = self.path;
        let mut formats = CellFormats::new(self.workbook.has_1904_epoch());
        let mut cells = guarded(path, || self.workbook.worksheet_cells_reader(sheet))?;

        let mut unfinished: Option<SheetRow> = None;
        while let Some((cell, style)) = guarded(path, || cells.next_cell_with_style_id())? {
            let position = cell.get_position();
            let value = if formulas_without_value.contains(&position) {
                spreadsheet_error(NO_VALUE)
            } else {
                formats.shown_value(cell.get_value(), cells.styles().get(style))
            };
            if value.as_str().is_some_and(|text| text.trim().is_empty()) {
                continue;
            }

            let line = line_of(position);
            if let Some(finished) = unfinished.take_if(|row| row.line != line)
                && on_row(finished)?.is_break()
            {
                return Ok(());
            }
            let (_, column) = position;
            let row = unfinished.get_or_insert_with(|| SheetRow { line, cells: BTreeMap::new() });
            row.cells.insert(column, value);
        }

        if let Some(last) = unfinished {
            let _ = on_row(last)?;
        }
        Ok(())
    }
}

fn line_of((row, _): Position) -> usize {
    row as usize + 1
}

/// The size that an archive states for its parts. The crate reads no part beyond its stated size.
fn unpacked_bytes(file: &mut BufReader<File>) -> zip::result::ZipResult<u64> {
    let mut archive = ZipArchive::new(file)?;
    let mut total: u64 = 0;
    for index in 0..archive.len() {
        total = total.saturating_add(archive.by_index_raw(index)?.size());
    }
    Ok(total)
}

/// Calls a crate's reader, which may panic on a corrupt file.
fn guarded<T, E: Display>(path: &Path, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let outcome = catch_panic(read).and_then(|outcome| outcome.map_err(|error| error.to_string()));
    outcome.map_err(|cause| {
        input_error!("{} is damaged, has a password, or is not an .xlsx workbook: {cause}", display_path(path))
    })
}

fn too_large_error(path: &Path) -> Error {
    let limit = MAX_UNPACKED_BYTES >> 20;
    input_error!("{} unpacks to more than the limit of {limit} MiB; save its rows as CSV", display_path(path))
}

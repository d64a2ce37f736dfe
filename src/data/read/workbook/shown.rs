//! Gives a cell the text that Excel shows for it, which is also what Excel would write to a CSV file.
//!
//! A workbook stores `15%` as 0.15, `00123` as 123 and a date as a count of days, each beside a format.

use std::collections::HashMap;

use calamine::{DataRef, Style};
use serde_json::Value;
use ssfmt::{DateSystem, FormatOptions, NumberFormat};

use crate::{data::row::spreadsheet_error, error::catch_panic};

/// Formats the cells of one workbook.
pub struct CellFormats {
    options: FormatOptions,
    /// Each format code that has been met, parsed if that is possible.
    parsed: HashMap<String, Option<NumberFormat>>,
}

impl CellFormats {
    pub fn new(has_1904_epoch: bool) -> Self {
        let date_system = if has_1904_epoch { DateSystem::Date1904 } else { DateSystem::Date1900 };
        Self { options: FormatOptions { date_system, ..FormatOptions::default() }, parsed: HashMap::new() }
    }

    /// A cell's text, or its error. A formula's cell holds the value that was last calculated.
    pub fn shown_value(&mut self, value: &DataRef, style: Option<&Style>) -> Value {
        match value {
            DataRef::Empty => "".into(),
            DataRef::SharedString(text) => (*text).into(),
            DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text.as_str().into(),
            DataRef::Bool(true) => "TRUE".into(),
            DataRef::Bool(false) => "FALSE".into(),
            DataRef::Int(number) => self.shown_number(*number as f64, style).into(),
            DataRef::Float(number) => self.shown_number(*number, style).into(),
            DataRef::DateTime(time) => self.shown_number(time.as_f64(), style).into(),
            DataRef::Error(error) => spreadsheet_error(&error.to_string()),
        }
    }

    fn shown_number(&mut self, number: f64, style: Option<&Style>) -> String {
        let Some(code) = style.and_then(format_code) else { return plain_number(number) };

        // The crate may panic on a code or a number that it does not expect.
        let formatted = catch_panic(|| {
            let format = self.parsed.entry(code.into()).or_insert_with(|| NumberFormat::parse(code).ok());
            format.as_ref()?.try_format(number, &self.options).ok()
        });
        match formatted {
            // Formats add spaces to align a column.
            Ok(Some(text)) => text.trim().into(),
            _ => plain_number(number),
        }
    }
}

/// The code of a style's number format, unless it leaves numbers as they are.
fn format_code(style: &Style) -> Option<&str> {
    let format = style.number_format.as_ref()?;
    // These built-in formats follow the settings of whoever opens the file, so they get the form that all can read.
    match format.format_id {
        Some(14 | 27..=31 | 36 | 50..=58) => return Some("yyyy-mm-dd"),
        Some(22) => return Some("yyyy-mm-dd hh:mm"),
        Some(32..=35) => return Some("hh:mm:ss"),
        _ => {}
    }

    let code = format.format_code.as_str();
    let is_plain = code.eq_ignore_ascii_case("general") || code == "@";
    if is_plain { None } else { Some(code) }
}

/// A number with no format. Excel shortens one to fit its column, so this is what its formula bar shows: at most 15
/// digits, which hides the rounding in 0.1 + 0.2.
fn plain_number(number: f64) -> String {
    // One digit before the point and 14 after it make 15. A whole number keeps all its digits.
    let rounded = if number.fract() == 0.0 { number } else { format!("{number:.14e}").parse().unwrap_or(number) };
    let needs_exponent = rounded != 0.0 && !(1e-20..1e21).contains(&rounded.abs());
    if needs_exponent { format!("{rounded:E}") } else { rounded.to_string() }
}

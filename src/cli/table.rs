//! Lays text out in columns.

use unicode_width::UnicodeWidthStr;

use crate::text::one_line;

/// Formats rows of cells as left-aligned columns, two spaces apart.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| on_one_line(&row)).collect();
    let widths = column_widths(&rows);

    let mut text = String::new();
    for row in &rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(&widths) {
            line += cell;
            line += &" ".repeat(width - cell.width());
            line += "  ";
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

fn on_one_line(cells: &[String]) -> Vec<String> {
    cells.iter().map(|cell| one_line(cell)).collect()
}

/// The width on screen of each column's widest cell. Rows may differ in length.
fn column_widths(rows: &[Vec<String>]) -> Vec<usize> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let mut widths = vec![0; columns];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.width().max(*width);
        }
    }
    widths
}

/// A table of two columns, in which each row has a name and a fact.
#[derive(Default)]
pub struct Facts {
    rows: Vec<Vec<String>>,
}

impl Facts {
    pub fn add(&mut self, name: &str, fact: String) {
        self.rows.push(vec![name.into(), fact]);
    }

    pub fn into_table(self) -> String {
        table(self.rows)
    }
}

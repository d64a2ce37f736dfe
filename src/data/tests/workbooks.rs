//! Tests that a workbook gives the rows that its user sees. The files are those of tests/reference/make_workbooks.py.

use std::{
    fs,
    io::{Cursor, Read, Write},
    ops::ControlFlow,
};

use zip::{ZipArchive, ZipWriter, write::SimpleFileOptions};

use super::{error_text, pair, read};
use crate::{
    data::{Layout, Reader},
    testing::case,
};

fn workbook(name: &str) -> Vec<u8> {
    fs::read(case(&format!("../workbooks/{name}.xlsx"))).unwrap()
}

/// Each row's reply, or the reason why it is bad.
fn replies(name: &str, reader: &Reader) -> crate::Result<Vec<String>> {
    let mut replies = Vec::new();
    reader.read(case(&format!("../workbooks/{name}.xlsx")).as_ref(), &mut |row, _| {
        replies.push(row.map_or_else(|error| error.to_string(), |row| row.content.reply().into()));
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(replies)
}

/// A workbook in which `edit` has changed the text of each part.
fn edited(name: &str, edit: impl Fn(String) -> String) -> Vec<u8> {
    let mut archive = ZipArchive::new(Cursor::new(workbook(name))).unwrap();
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..archive.len() {
        let mut part = archive.by_index(index).unwrap();
        let mut text = String::new();
        part.read_to_string(&mut text).unwrap();

        writer.start_file(part.name().unwrap(), SimpleFileOptions::default()).unwrap();
        writer.write_all(edit(text).as_bytes()).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

#[test]
fn numbers_and_dates_are_read_as_they_are_shown() {
    let numbers = ["42", "0.3", "4006381333931", "1.50", "15%", "00123", "-1,234.50", "€ 19.90", "7", "TRUE"];
    let times = ["2024-03-05", "05/03/2024", "5 Mar 2024 2:30 PM", "9:05", "36:00:00"];
    assert_eq!(replies("formats", &Reader::default()).unwrap(), [&numbers[..], &times].concat());
}

#[test]
fn a_table_is_found_among_covers_titles_and_stray_cells() {
    let rows = read("a.XLSX", workbook("report")).unwrap();
    let found: Vec<_> = rows.iter().map(|row| (row.line, row.content.clone())).collect();
    let merged = "Yes.\nAny card.";
    assert_eq!(
        found,
        [(4, pair("Open today?", "Until six.")), (6, pair("Card?", merged)), (7, pair("Cheque?", merged))]
    );
    // An error in a column that is not read does no harm.
    assert_eq!(rows[0].unread_columns, ["Score"]);

    let unknown = edited("report", |text| text.replace("Question", "Said").replace(">prompt<", ">x<"));
    assert!(error_text(read("a.xlsx", unknown)).contains(":3: no known data format has the columns `Said`, `Answer`"));
}

#[test]
fn a_formula_gives_its_value_and_an_error_is_never_trained() {
    let replies = replies("formulas", &Reader::default()).unwrap();
    assert_eq!(replies[..3], ["3", "ab", "1904-01-02"]);
    assert!(replies[3].contains(":5: `completion` has #N/A in place of a text"), "{replies:?}");
    assert!(replies[4].contains(":6: `completion` has a formula with no stored value"), "{replies:?}");
}

#[test]
fn formulas_that_give_an_empty_text_make_no_row() {
    let blank = r#"<row r="9"><c r="A9" t="str"><f>""</f><v></v></c><c r="B9" t="str"><f>""</f><v/></c></row>"#;
    let bytes = edited("formats", |text| text.replace("</sheetData>", &(blank.replace('9', "90") + "</sheetData>")));
    assert_eq!(read("a.xlsx", bytes).unwrap().len(), 15);
}

#[test]
fn of_several_sheets_with_rows_one_must_be_named() {
    let of_sheet = |sheet: &str| replies("sheets", &Reader { sheet: Some(sheet.into()), ..Reader::default() });
    assert!(error_text(replies("sheets", &Reader::default())).contains("several sheets: `train`, `test`"));
    assert_eq!(of_sheet("Test").unwrap(), ["f"]);
    assert!(error_text(of_sheet("trian")).contains("has no sheet `trian`; did you mean"));
}

#[test]
fn a_workbook_that_unpacks_to_too_much_is_refused() {
    // The unpacked size of a part is 24 bytes into its entry in the archive's directory.
    let with_stated_size = |size: u32| {
        let mut bytes = workbook("formats");
        let entries: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"PK\x01\x02")).collect();
        for at in entries {
            bytes[at + 24..at + 28].copy_from_slice(&size.to_le_bytes());
        }
        bytes
    };
    assert!(error_text(read("a.xlsx", with_stated_size(600 << 20))).contains("more than the limit of 512 MiB"));
    assert!(error_text(read("a.xlsx", with_stated_size(10))).contains("is damaged"));

    // A text of 1 MiB is stored once, and is in 600 cells.
    let cells = r#"<row><c t="s"><v>2</v></c></row>"#.repeat(600) + "</sheetData>";
    let repeated =
        edited("formulas", |text| text.replace("Well?", &"a".repeat(1 << 20)).replace("</sheetData>", &cells));
    assert!(error_text(read("a.xlsx", repeated)).contains("more than the limit of 512 MiB"));
}

#[test]
fn a_folder_has_a_workbook_as_a_split_unless_it_has_its_export() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["train.xlsx", "~$train.xlsx", ".~lock.train.xlsx#", "val.xlsx", "val.csv"] {
        fs::write(folder.path().join(name), "").unwrap();
    }

    let layout = Layout::of(folder.path()).unwrap();
    assert!(layout.first_file().ends_with("train.xlsx"));
    assert!(layout.val.unwrap().name.ends_with("val.csv"));
}

//! Adds to the end of a file, so that it never ends with a part of what was added.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde_json::{Value, value::RawValue};

use super::{atomic::write_atomic, disk::Writer};
use crate::{
    error::{FileResult, Result, bail},
    text::display_path,
};

/// Writes `bytes` to a file whose position is its end. If that fails, the file is cut back to what it was.
pub fn append_whole(file: &File, bytes: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    let written = Writer(file).write_all(bytes);
    if written.is_err() {
        let _ = file.set_len(length);
    }
    written
}

/// Adds a row to a file of JSON rows, which need not exist. The file keeps the form in which it has been saved: one row
/// on each line or one array, its encoding, and its kind of line break. Any other file is refused.
pub fn append_json_row(path: &Path, row: &Value) -> Result<()> {
    let mut file = File::options().read(true).append(true).create(true).open(path).writing(path)?;
    if !path.is_file() {
        bail!("{} is not a regular file", display_path(path));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).reading(path)?;

    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        bail!("{} is compressed, or is not UTF-8 text; save it as UTF-8, or move it away", display_path(path));
    }
    let line_break = if text.contains("\r\n") { "\r\n" } else { "\n" };

    if text.trim_start().starts_with('[') {
        let Some(longer) = with_row_in_array(&text, row, line_break) else {
            bail!("{} begins as a JSON array, but is not one; repair it, or move it away", display_path(path));
        };
        let mark_length = Encoding::for_bom(&bytes).map_or(0, |(_, length)| length);
        return write_atomic(path, [&bytes[..mark_length], &encode(&longer, encoding)].concat());
    }

    let ends_mid_line = !text.is_empty() && !text.ends_with('\n');
    let separator = if ends_mid_line { line_break } else { "" };
    append_whole(&file, &encode(&format!("{separator}{row}{line_break}"), encoding)).writing(path)?;
    file.sync_all().writing(path)
}

/// The text of a JSON array with one more item, and with the others as they were written.
fn with_row_in_array(text: &str, row: &Value, line_break: &str) -> Option<String> {
    let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
    let comma = if items.is_empty() { "" } else { "," };
    let (before, after) = text.rsplit_once(']')?;
    Some(format!("{}{comma}{line_break}{row}{line_break}]{after}", before.trim_end()))
}

/// A text's bytes in UTF-16 or else UTF-8, with no byte-order mark added. encoding_rs reads UTF-16, but does not write
/// it.
fn encode(text: &str, encoding: &Encoding) -> Vec<u8> {
    if encoding == UTF_16LE {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    } else if encoding == UTF_16BE {
        text.encode_utf16().flat_map(u16::to_be_bytes).collect()
    } else {
        text.into()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_row_is_appended_in_the_form_that_its_file_has_or_the_file_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("chat.jsonl");
        let row = json!({"b": "é"});

        for (before, after) in [
            ("", "{\"b\":\"é\"}\n"),
            ("{\"a\": 1}", "{\"a\": 1}\n{\"b\":\"é\"}\n"),
            ("{\"a\": 1}\r\n", "{\"a\": 1}\r\n{\"b\":\"é\"}\r\n"),
            (" [ ]", " [\n{\"b\":\"é\"}\n]"),
            ("[\n  {\"a\": [1.50]}\n]\n", "[\n  {\"a\": [1.50]},\n{\"b\":\"é\"}\n]\n"),
        ] {
            for (mark, encoding) in [("", UTF_8), ("\u{feff}", UTF_8), ("\u{feff}", UTF_16LE), ("\u{feff}", UTF_16BE)] {
                std::fs::write(&path, encode(&format!("{mark}{before}"), encoding)).unwrap();
                append_json_row(&path, &row).unwrap();
                assert_eq!(std::fs::read(&path).unwrap(), encode(&format!("{mark}{after}"), encoding), "{before}");
            }
        }

        for refused in [&b"[{\"a\": 1},"[..], b"\x1f\x8b\x08\x00", b"{\0}\0", b"{\"a\": \"\xe9\"}\n"] {
            std::fs::write(&path, refused).unwrap();
            assert!(append_json_row(&path, &row).is_err());
            assert_eq!(std::fs::read(&path).unwrap(), refused);
        }
    }
}

//! Tests that a file gives the same rows in every format, and that a bad row is reported with its line and cause.

use std::{fs, ops::ControlFlow};

use proptest::prelude::*;
use serde_json::json;

use super::{pair, read};
use crate::{
    data::{Content, Reader},
    files::DATA_EXTENSIONS,
    testing::seeded,
};

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let utf16: Vec<u8> = "\u{feff}prompt\tcompletion\r\n\"a, \"\"é\"\"\r\nb\"\t1.50\r\nc\t42\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    // Every file has the same two rows. The numbers are the lines on which those start, counting from 1. Titles, blank
    // lines and the line break inside the first prompt all move them down.
    for (name, contents, [first_line, second_line]) in [
        ("a.csv", "prompt,completion\n\"a, \"\"é\"\"\nb\",1.50\nc,42".as_bytes(), [2, 4]),
        ("a.CSV", "\u{feff}sep=;\r\nMy rows;;\r\n\r\nid;Answer ;QUESTION\r\n1;1.50;\"a, \"\"é\"\"\r\nb\"\r\n;;\r\n2;42;c;;\r\n".as_bytes(), [5, 8]),
        ("a.csv", "```csv\nprompt,completion\n\"a, \"\"é\"\"\nb\",1.50\nc,42\n```\n".as_bytes(), [3, 5]),
        ("a.jsonl", "```json\n{\"raw\": \"a, \\\"é\\\"\\nb\", \"clean\": 1.50}\n{'raw': 'c', 'clean': 42}\n```".as_bytes(), [2, 3]),
        ("a.tsv", &utf16, [2, 4]),
        ("a.txt", &utf16, [2, 4]),
        ("a.txt", "prompt\tcompletion\n\"a, \"\"é\"\"\nb\"\t1.50\nc\t42".as_bytes(), [2, 4]),
        ("a.csv", "prompt,completion\r\"a, \"\"é\"\"\nb\",1.50\rc,42\r".as_bytes(), [2, 4]),
        ("a.jsonl", "\u{feff}{\"raw\": \"a, \\\"é\\\"\\nb\", \"clean\": \"1.50\"}\r\n\r\n{\"Input\": \"c\", \"output\": 42}".as_bytes(), [1, 3]),
        ("a.jsonl", br#"{"prompt": "a, \"\u00e9\"\nb", "completion": 1.50}
            {"id": 1, "prompt": "c", "completion": 42}"#, [1, 2]),
        ("a.json", "[\n {\"instruction\": \"a, \\\"é\\\"\\nb\", \"input\": \"\",\n \"output\": \"1.50\"},\n {\"prompt\": \"c\", \"completion\": 42}\n]".as_bytes(), [2, 4]),
    ] {
        let found: Vec<_> = read(name, contents).unwrap().into_iter().map(|row| (row.line, row.content)).collect();
        assert_eq!(found, [(first_line, pair("a, \"é\"\nb", "1.50")), (second_line, pair("c", "42"))], "{name}");
    }
}

#[test]
fn a_number_that_stands_for_text_keeps_its_digits() {
    let rows = read("a.json", r#"[{"question": -1E3, "answer": 265252859812191058636308480000000}]"#).unwrap();
    assert_eq!(rows[0].content, pair("-1E3", "265252859812191058636308480000000"));

    let rows = read("a.jsonl", r#"{"messages": [{"role": "assistant", "content": 2.50, "weight": 0}]}"#).unwrap();
    let Content::Chat { messages, .. } = &rows[0].content else { panic!() };
    assert_eq!(messages[0]["content"], json!("2.50"));
    assert_eq!(messages[0]["weight"], json!(0));
}

#[test]
fn parquet_reads_like_the_rest() {
    use parquet::{data_type::ByteArrayType, file::writer::SerializedFileWriter, schema::parser::parse_message_type};
    let schema =
        parse_message_type("message m { required binary prompt (UTF8); required binary completion; }").unwrap();
    let mut file = SerializedFileWriter::new(Vec::new(), schema.into(), Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for text in ["é?", "é!"] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&[text.into()], None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();

    let bytes = file.into_inner().unwrap();
    assert_eq!(read("a.parquet", &bytes).unwrap()[0].content, pair("é?", "é!"));
    assert!(read("a.parquet", &bytes[..bytes.len() - 9]).unwrap_err().to_string().contains("is damaged"));
}

#[test]
fn a_bad_row_is_an_error_with_its_line_and_cause() {
    // This is just over the limit of 16 MiB for a row.
    let huge = "x".repeat(17 << 20);
    for (name, contents, expected) in [
        (
            "a.csv",
            "Said,Meant\na,b".into(),
            ":1: no known data format has the columns `Said`, `Meant`\nName the ones to read in train.yaml, such as\n  columns: {prompt: \"Said\", completion: \"Meant\"}",
        ),
        ("a.csv", "prompt,completion\na,b\nc, d,e".into(), ":3: the row has 3 values and the header 2"),
        ("a.csv", "prompt,completion\na,\"b\nc,d\ne,\"f\"".into(), ":2: a quote opens a value and does not close it"),
        ("a.csv", "prompt,completion\na,".into(), ":2: `completion` is empty"),
        ("a.csv", "prompt,completion,Prompt\na,b,c".into(), "the same column twice"),
        ("a.csv", b"prompt,completion\ncaf\xe9,b".to_vec(), ":2: this is not UTF-8"),
        ("a.jsonl", "{\"text\": \"a\"}\n[1]".into(), ":2: a row must be an object"),
        ("a.jsonl", r#"{"messages": [{"role": "robot", "content": "a"}]}"#.into(), "message 1: unknown role `robot`"),
        ("a.csv", "text,text\na,b".into(), "two columns are named `text`"),
        ("a.jsonl", r#"{"text": "a", "text": "b"}"#.into(), "`text` is in one object twice"),
        (
            "a.json",
            r#"[{"messages": [{"role": "user", "content": "a", "role": "assistant"}]}]"#.into(),
            "`role` is in one object twice",
        ),
        ("a.jsonl", r#"{"text": "\ud800"}"#.into(), ":1: `text` is not JSON"),
        ("a.jsonl", r#"{"text": "a"} {"text": "b"}"#.into(), ":1: this is not JSON: trailing characters at column 15"),
        ("a.jsonl", r#"{"messages": [{},]}"#.into(), ":1: this is not JSON: trailing comma"),
        ("a.json", "[{\"text\": \"a\",\n}]".into(), ":2: this is not JSON: trailing comma"),
        ("a.json", "[{\"text\": \"a\"},\n{\"text\": }]".into(), ":2: this is not JSON"),
        ("a.txt", format!("a\n{huge}").into(), ":2: the row is larger than the limit of 16 MiB"),
        ("a.csv", format!("text\n{huge}").into(), ":2: the row is larger"),
        ("a.json", format!("[\n\"{huge}\"]").into(), ":2: the row is larger"),
        (
            "a.csv",
            "request,kind\nhello,chat\nsend it,text\nring,call".into(),
            ":1: no known data format has the columns `request`, `kind`",
        ),
        (
            "a.csv",
            "ID,instruction,context,Response\n1,a,b,c".into(),
            "{prompt: \"instruction\", completion: \"Response\"}",
        ),
        ("a.txt", "h\0i\0".into(), ":1: this is not UTF-8"),
        ("a.xlsx", Vec::new(), "is damaged, has a password, or is not an .xlsx workbook"),
        ("a.json", "```json\n[]\n```".into(), "has the ``` of Markdown"),
        ("a.ods", Vec::new(), "save it as .xlsx or as CSV"),
        ("a.pdf", Vec::new(), "is not a supported data file"),
        ("a.md", huge.clone().into(), ":1: the row is larger"),
    ] {
        let message = read(name, contents).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_open_quote_that_swallows_rows_is_never_skipped() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    fs::write(&file, "prompt,completion\na,b\n\"c,d\ne,f\ng,h\n").unwrap();
    let error = Reader { skips: true, ..Reader::default() }
        .read(file.path(), &mut |_, _| Ok(ControlFlow::Continue(())))
        .unwrap_err();
    assert!(error.to_string().ends_with("The value runs on to line 5."), "{error}");
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_text_gives_rows_or_an_error(
        text in r#"(prompt|completion|messages|text|role|content|user|[,;\t"\n\r\[\]{}:]|": "|\PC{1,3}|null|\x00){0,40}"#,
        start in prop::sample::select(&["", "prompt,completion\n", "[{\"text\": \"", "{\"messages\": [{\"role\": \"user\", "][..]),
    ) {
        for extension in DATA_EXTENSIONS {
            let name = format!("a.{extension}");
            match read(&name, format!("{start}{text}")) {
                Ok(rows) => prop_assert!(rows.is_sorted_by_key(|row| row.line)),
                Err(error) => prop_assert!(error.to_string().contains(&name)),
            }
        }
    }
}

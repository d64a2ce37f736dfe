//! Tests that data which was written for other tools keeps its meaning, or is refused with its cause.

use std::io::Write;

use parquet::{
    data_type::{ByteArrayType, Int64Type},
    file::writer::SerializedFileWriter,
    schema::parser::parse_message_type,
};
use serde_json::{Value, json};

use super::{encoder, error_text, pair, read, render_masks};
use crate::data::{Content, DataRow, Layout, Reader, implied_columns};

const TEMPLATE: &str = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}{{ m.role[0] }}:\
    {% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}\
    <|im_end|>{% endfor %}{{ 'a:' if add_generation_prompt }}";

fn shown(row: Value) -> String {
    render_masks(&encoder(Some(TEMPLATE), &[]).unwrap(), row).texts.join("|")
}

fn chat(reply: Value) -> Value {
    json!({"messages": [{"role": "user", "content": "1"}, reply, {"role": "user", "content": "3"}, {"role": "assistant", "content": "4"}]})
}

fn error_of(row: Value) -> String {
    read("a.jsonl", row.to_string()).unwrap_err().to_string()
}

#[test]
fn every_spelling_of_a_turns_weight_is_honoured() {
    let with = |key: &str, value: Value| chat(json!({"role": "assistant", "content": "2", key: value}));
    for (key, value) in [
        ("weight", json!("0")),
        ("weight", json!(false)),
        ("train", json!(false)),
        ("training", json!("False")),
        ("loss_mask", json!(0)),
        ("loss", json!(false)),
        ("masked", json!(true)),
    ] {
        assert_eq!(shown(with(key, value)), "u:1$a:2$u:3$a:[4$]", "{key}");
    }
    assert_eq!(shown(with("train", json!(true))), "u:1$a:[2$]u:3$a:[4$]");
    assert!(error_of(with("weight", json!(0.5))).contains("its `weight` is `0.5`"));
    assert!(error_of(with("train_detail", json!([{"train": false}]))).contains("trains only a part"));
}

#[test]
fn history_parts_reasoning_and_tool_calls_reach_the_template() {
    let call = r#"{"name": "f", "arguments": {"due": null}}"#;
    let with_call = format!("u:1$a:[{call}$]u:3$a:[4$]");
    let reply = |content: Value| chat(json!({"role": "assistant", "content": content}));
    for (row, expected) in [
        (json!({"instruction": "3", "output": "4", "history": [["1", "2"]]}), "u:1$a:[2$]u:3$a:[4$]"),
        (json!({"instruction": "3", "output": "4", "history": "[]"}), "u:3$a:[4$]"),
        (reply(json!([{"type": "text", "value": "2"}, {"type": "text", "content": "5"}])), "u:1$a:[25$]u:3$a:[4$]"),
        (
            reply(json!([{"type": "thinking", "thinking": "0"}, {"type": "text", "text": "2"}])),
            "u:1$a:[(0)2$]u:3$a:[4$]",
        ),
        (chat(json!({"role": "assistant", "content": "2", "reasoning": "0"})), "u:1$a:[(0)2$]u:3$a:[4$]"),
        (chat(json!({"from": "function_call", "value": call})), &with_call),
        (reply(json!([{"type": "tool_use", "id": "x", "name": "f", "input": {"due": null}}])), &with_call),
        (
            chat(
                json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"due\":null}"}}]}),
            ),
            &with_call,
        ),
        (chat(json!({"from": "observation", "value": {"ok": null}})), r#"u:1$t:{"ok": null}$u:3$a:[4$]"#),
        (
            json!({"messages": [{"role": "assistant", "content": "2"}], "tools": [r#"{"default": null}"#]}),
            r#"{"default": null}a:[2$]"#,
        ),
    ] {
        assert_eq!(shown(row), expected);
    }
}

#[test]
fn data_for_other_kinds_of_training_is_refused() {
    assert!(error_of(json!({"prompt": "a", "completion": "b", "label": false})).contains("its `label` is false"));
    assert!(read("a.csv", "prompt,completion,label\na,b,False").is_err());
    assert!(read("a.csv", "prompt,completion,label\na,b,True").is_ok());

    let messages = json!([{"role": "assistant", "content": "a"}]);
    for row in [
        json!({"prompt": "a", "chosen": "b", "rejected": "c"}),
        json!({"messages": messages, "rejected_response": "c"}),
    ] {
        assert!(error_of(row).contains("needs an `objective`"));
    }
    assert!(read("a.csv", "prompt,chosen,rejected\na,b,c").unwrap_err().to_string().contains("needs an `objective`"));
    assert!(read("a.jsonl", json!({"messages": messages, "chosen": messages, "rejected": []}).to_string()).is_ok());

    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("train")).unwrap();
    for name in ["state.json", "dataset_info.json", "data-00000-of-00001.arrow"] {
        std::fs::write(folder.path().join("train").join(name), "{}").unwrap();
    }
    for place in [folder.path().into(), folder.path().join("train")] {
        assert!(error_text(Layout::of(&place)).contains("to_parquet"));
    }
    std::fs::write(folder.path().join("train.parquet"), "").unwrap();
    assert!(Layout::of(folder.path()).unwrap().first_file().ends_with("train.parquet"));
}

#[test]
fn compressed_files_read_like_plain_ones_and_a_cut_one_is_an_error() {
    let text = b"prompt,completion\na,b\n";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    let mut bzip = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(text).unwrap();
    bzip.write_all(text).unwrap();

    // An xz stream of that text in one uncompressed chunk.
    let xz = [&b"\xfd7zXZ\0\0\0\xff\x12\xd9A\x02\0!\x01\x16\0\0\0t/\xe5\xa3\x01\0\x15"[..], text, XZ_END].concat();
    for (ending, bytes) in [
        ("gz", gzip.finish().unwrap()),
        ("bz2", bzip.finish().unwrap()),
        ("ZST", zstd::encode_all(&text[..], 0).unwrap()),
        ("xz", xz),
    ] {
        assert_eq!(read(&format!("a.csv.{ending}"), &bytes).unwrap()[0].content, pair("a", "b"), "{ending}");
        assert!(read(&format!("a.csv.{ending}"), &bytes[..bytes.len() - 6]).is_err(), "{ending}");
    }
}

const XZ_END: &[u8] = b"\x00\x00\x00\x00\x01\x26\x16\x5e\x83\x8c\x17\x06\x72\x9e\x7a\x01\x00\x00\x00\x00\x00\x59\x5a";

/// Reads a Parquet file of one row, with these messages as JSON and the largest timestamp there is.
fn read_parquet(messages: &str) -> crate::Result<Vec<DataRow>> {
    let schema = "message m { required binary messages (JSON); required int64 at (TIMESTAMP_MICROS); }";
    let schema = parse_message_type(schema).unwrap();
    let mut file = SerializedFileWriter::new(Vec::new(), schema.into(), Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();

    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<ByteArrayType>().write_batch(&[messages.into()], None, None).unwrap();
    column.close().unwrap();

    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int64Type>().write_batch(&[i64::MAX], None, None).unwrap();
    column.close().unwrap();

    group.close().unwrap();
    read("a.parquet", file.into_inner().unwrap())
}

#[test]
fn parquet_has_json_any_timestamp_and_the_limit_on_a_row() {
    let row = read_parquet(r#"[{"role": "assistant", "content": "a"}]"#).unwrap().remove(0);
    assert!(matches!(row.content, Content::Chat { .. }));
    assert_eq!(row.unread_columns, ["at"]);

    assert!(read_parquet(&"1".repeat(17 << 20)).unwrap_err().to_string().contains("larger than the limit"));
}

/// The prompt's and the label's column that a table of 30 rows implies. In `cells`, `N` stands for a row's number, `F`
/// for one of a few numbers, and `G` for one of a few others.
fn implied(header: &str, cells: &str) -> crate::Result<Option<[String; 2]>> {
    let mut text = format!("{header}\n");
    for row in 0..30 {
        let cells = cells.replace('N', &row.to_string()).replace('F', &(row % 3).to_string());
        text += &format!("{}\n", cells.replace('G', &(row % 2).to_string()));
    }

    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    let columns = implied_columns(file.path(), &Reader::default())?;
    Ok(columns.map(|columns| [columns.prompt.unwrap(), columns.completion.unwrap()]))
}

#[test]
fn labels_beside_a_text_are_trained_and_a_doubtful_column_is_refused() {
    for (header, cells, expected) in [
        ("Text,label", "tN,kN", ["text", "label"]),
        ("text,category,source", "tN,kF,sG", ["text", "category"]),
        ("text,label,label_text", "tN,F,kF", ["text", "label_text"]),
        ("idx,sentence,label", "N,tN,G", ["sentence", "label"]),
        ("sentiment,review", "kG,tN", ["review", "sentiment"]),
    ] {
        assert_eq!(implied(header, cells).unwrap().unwrap(), expected, "{header}");
    }

    for (header, cells) in [
        ("text,source", "tN,kF"),
        ("text,Queue", "tN,kN"),
        ("text,words,quality", "tN,N,F"),
        ("text,question,response", "tN,qN,rN"),
        ("premise,hypothesis,label", "tN,hN,F"),
    ] {
        assert_eq!(implied(header, cells).unwrap(), None, "{header}");
    }

    for (header, cells) in [
        ("text,Queue", "tN,kF"),
        ("text,toxic", "tN,G"),
        ("text,category,sentiment", "tN,kF,sG"),
        ("text,summary", "tN,sN"),
    ] {
        assert!(implied(header, cells).unwrap_err().to_string().contains("not clear what to train"), "{header}");
    }
}

#[test]
fn a_vote_may_be_a_number_or_a_word() {
    for label in [json!(0), json!("0"), json!(-1), json!("thumbs_down")] {
        assert!(error_of(json!({"prompt": "a", "completion": "b", "label": label})).contains("a bad one"));
    }
    assert_eq!(
        shown(json!({"question": "a", "answer": "b", "label": 0})),
        shown(json!({"question": "a", "answer": "b"}))
    );
}

//! Tests which files of a listing are chosen, and how a card's options read them.

use std::ops::ControlFlow;

use serde_json::{Value, json};

use super::*;
use crate::{data::read::Replies, files::Listing};

fn listing(files: &str, card: Value) -> Listing {
    let mut files: Vec<_> = files.split(' ').map(String::from).collect();
    files.sort();
    Listing { commit: String::new(), files, card }
}

fn choose<'a>(listing: &'a Listing, source: &DataSource) -> Result<ChosenFiles<'a>> {
    Choice::of(listing, "rows", source, &[])?.files(|_| true)
}

/// Each split with its files, or the error.
fn chosen(files: &str, card: Value, source: &DataSource) -> String {
    match choose(&listing(files, card), source) {
        Ok(chosen) => {
            let splits = chosen.files.iter().map(|(split, files)| format!("{split}: {}", files.join(" ")));
            splits.collect::<Vec<_>>().join("; ")
        }
        Err(error) => error.to_string(),
    }
}

#[test]
fn the_first_rule_that_finds_files_gives_the_splits_and_they_have_one_format() {
    for (files, expected) in [
        (
            "data/a_b-00000-of-00001-f3.json data/test-00000-of-00001.json old/train-00000-of-00001.json train.json",
            "test: data/test-00000-of-00001.json; a_b: data/a_b-00000-of-00001-f3.json",
        ),
        ("part-00000-of-00002.csv part-00001-of-00002.csv", "train: part-00000-of-00002.csv part-00001-of-00002.csv"),
        ("train/test.json x_dev/a.json train.json", "train: train/test.json; validation: x_dev/a.json"),
        ("a_train.csv train2.csv pretrain.csv Train.csv eval.csv", "train: train2.csv a_train.csv; test: eval.csv"),
        ("corpus.jsonl requirements.txt eval.py", "train: corpus.jsonl"),
        ("a.csv b.json c.parquet", "train: c.parquet"),
        ("a.json.gz b.jsonl c.csv", "train: a.json.gz b.jsonl"),
        ("a.parquet b.txt c.txt", "train: b.txt c.txt"),
        ("metadata.parquet a.csv", "train: a.csv"),
        (".a.json .b/c.json __d/e.json config.json dataset_infos.json README.md license.json", "train: license.json"),
    ] {
        assert_eq!(chosen(files, Value::Null, &DataSource::default()), expected);
    }

    for (files, expected) in [
        ("a.png requirements.txt b.JPG c.JPG", "mostly `.jpg`"),
        ("a.json b.zip", "`b.zip` is in a format that cannot be read"),
        ("train.json requirements-dev.txt", "are in different formats"),
        ("rows.py urls.txt", "needs its loading script"),
        ("README.md", "it has no data file"),
    ] {
        let error = chosen(files, Value::Null, &DataSource::default());
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_card_or_the_source_names_the_files() {
    let files = "a.json b.json en/train.json en/test.json en/.old.json notes.txt";
    for (configs, expected) in [
        (json!([{"config_name": "x", "data_dir": "./en/"}]), "train: en/train.json; test: en/test.json"),
        (json!([{"config_name": "x", "data_dir": "en", "data_files": ["t*n.json", "none*"]}]), "train: en/train.json"),
        (json!([{"config_name": "x", "data_files": "en/.*"}]), "train: en/.old.json"),
        (json!([{"config_name": 1}, {"config_name": 2, "default": true, "data_files": "b.json"}]), "train: b.json"),
        (json!([{"config_name": "default"}, {"config_name": "x", "default": true}]), "several default subsets"),
        (json!([{"config_name": "x", "data_files": ["a.json", "c.json"]}]), "its card names `c.json`"),
        (json!([{"config_name": "x", "data_files": "*"}]), "are in different formats"),
    ] {
        let found = chosen(files, json!({"configs": configs}), &DataSource::default());
        assert!(found.contains(expected), "{found}");
    }

    for (patterns, expected) in [
        ("b.json *.txt a.json", "train: b.json notes.txt a.json"),
        ("a.json c.json", "`c.json` in `data_files` matches none"),
        ("a.json de/*", "`de/*` in `data_files` matches none"),
        ("en/**.json", "is not a pattern"),
    ] {
        let source =
            DataSource { data_files: patterns.split(' ').map(String::from).collect(), ..DataSource::default() };
        let found = chosen(files, Value::Null, &source);
        assert!(found.contains(expected), "{found}");
    }
}

/// The rows of a data set with one file and one config.
fn rows(name: &str, contents: &[u8], config: Value) -> Result<Value> {
    let declared = choose(&listing(name, json!({"configs": [config]})), &DataSource::default())?.declared;
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(name);
    std::fs::write(&file, contents).unwrap();

    let mut rows = Vec::new();
    let reader = Reader { declared: declared.into(), ..Reader::default() };
    reader.read_as(&file, Replies::Optional, |raw, _, _| Ok(raw.columns()), &mut |row, _| {
        rows.push(row?);
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(rows.into())
}

#[test]
fn the_options_of_a_card_are_honoured_or_refused_by_name() {
    let classes = json!({"class_label": {"names": {"0": "1", "1": "two"}}});
    let features = json!([{"name": "text", "dtype": "string"}, {"name": "label", "dtype": classes}]);
    let cases: [(&str, &[u8], Value, Value); 7] = [
        ("a.csv", b"a,b:c\n \n:\n", json!({"sep": ":", "column_names": ["p", "q"]}), json!([{"p": "a,b", "q": "c"}])),
        (
            "a.tsv",
            b"title\nx\n\"a\nb\tc\n",
            json!({"skiprows": 1, "quoting": 3, "on_bad_lines": "skip"}),
            json!([{"x": "\"a"}]),
        ),
        (
            "a.csv",
            b"x\ncaf\xe9\n",
            json!({"names": ["text"], "header": 0, "encoding": "latin_1"}),
            json!([{"text": "caf\u{e9}"}]),
        ),
        ("a.json", b"{\"v\": 1,\n\"data\": [{\"text\": \"a\"}]}", json!({"field": "data"}), json!([{"text": "a"}])),
        ("a.txt", b"a\r\nb\r\n\r\nc", json!({"sample_by": "paragraph"}), json!([{"text": "a\nb"}, {"text": "c"}])),
        ("a.txt", b"a\n\nb", json!({"sample_by": "document", "sep": "::"}), json!([{"text": "a\n\nb"}])),
        (
            "a.json",
            br#"[{"label": 1, "id": 7}, {"label": "1"}, {"label": -1}]"#,
            json!({"features": features}),
            json!([{"label": "two"}, {"label": "1"}, {"label": null}]),
        ),
    ];
    for (name, contents, config, expected) in cases {
        assert_eq!(rows(name, contents, config).unwrap(), expected);
    }

    let unclosed = rows("a.csv", b"text\n\"a\nb\n", json!({"sep": ","})).unwrap_err().to_string();
    assert!(unclosed.contains("does not close it"), "{unclosed}");

    for (name, option, value) in [
        ("a.csv", "sep", json!("::")),
        ("a.csv", "nrows", json!(5)),
        ("a.csv", "skiprows", json!([1, 2])),
        ("a.txt", "encoding", json!("cp037")),
        ("a.parquet", "filters", json!([["x", ">", 1]])),
    ] {
        let error = rows(name, b"", json!({option: value})).unwrap_err().to_string();
        assert!(error.contains(&format!("its card sets `{option}`")), "{error}");
    }
}

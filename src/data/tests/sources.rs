//! Tests finding a source's files, setting rows aside, and the counts and warnings of what is loaded.

use std::fs;

use serde_json::json;

use super::{encoder, error_text, load_corpus};
use crate::{
    data::{Corpus, Reading, load_eval_set},
    error::Result,
    report::{Recorder, Silent},
    testing::{case, experiment},
};

/// Loads a folder with files of these names. Each has one row, with its number as the prompt and an unread column.
fn load_folder(names: &[&str]) -> Result<Corpus> {
    let folder = tempfile::tempdir().unwrap();
    for (name, number) in names.iter().zip(1..) {
        let file = folder.path().join(name);
        fs::create_dir_all(file.with_file_name("")).unwrap();

        let mut row = json!({"prompt": number, "completion": "a"});
        row[format!("extra{number}")] = 0.into();
        fs::write(file, row.to_string()).unwrap();
    }
    load_corpus(&[&format!("data_dir={}", folder.path().display())], &Silent)
}

fn warnings_of(corpus: &Corpus) -> Vec<String> {
    corpus.warnings.iter().map(ToString::to_string).collect()
}

#[test]
fn shards_are_read_in_order_wherever_the_hub_puts_them_and_only_if_all_are_there() {
    for names in [
        ["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"],
        ["data/train-00000-of-00002-ab12.jsonl", "data/train-00001-of-00002-cd34.jsonl"],
        ["train/0000.jsonl", "train/0001.jsonl"],
    ] {
        let corpus = load_folder(&names).unwrap();
        let rows: Vec<_> = corpus.train.samples.iter().map(|sample| (sample.line, sample.input.as_str())).collect();
        assert_eq!(rows, [(1, "1"), (2, "2")]);
        assert_eq!(warnings_of(&corpus), ["these train columns are not read: extra1, extra2"]);
    }
    assert!(error_text(load_folder(&["train-00000-of-00002.jsonl"])).contains("is one of 2 shards, and 1"));
    assert!(error_text(load_folder(&["train.jsonl", "train.json"])).contains("several train files"));

    let first_warning = |names: &[&str]| load_folder(names).unwrap().warnings[0].to_string();
    assert!(first_warning(&["train.jsonl", "eval.jsonl"]).ends_with("and not eval.jsonl"));
    for unread in ["eval.json", "val.xls", "test.jsonl.zip", "train.old/a.jsonl"] {
        let ending = format!("and not {}", unread.trim_end_matches("/a.jsonl"));
        assert!(first_warning(&["train.jsonl", "README.txt", unread]).ends_with(&ending), "{unread}");
    }
    assert!(first_warning(&["data/train.jsonl", "val.jsonl"]).ends_with("and not val.jsonl"));

    let corpus = load_folder(&["train/a.jsonl", "train/README.txt", "train/old/b.jsonl"]).unwrap();
    assert_eq!(corpus.train.len(), 1);
    assert!(corpus.warnings[0].to_string().ends_with("and not train/old"));

    for (names, expected) in [
        (["train/a.jsonl", "train/val.jsonl"], "it mixes"),
        (["train/a.jsonl", "train/notes.txt"], "it mixes"),
        (["train-00000-of-00002-ab.jsonl", "train-00000-of-00002-cd.jsonl"], "several train files"),
    ] {
        assert!(error_text(load_folder(&names)).contains(expected), "{names:?}");
    }
}

fn load_one_file(overrides: &[&str]) -> Corpus {
    let data_dir = format!("data_dir={}", case("data/pairs/train.jsonl"));
    load_corpus(&[&[data_dir.as_str()], overrides].concat(), &Silent).unwrap()
}

fn val_lines(corpus: &Corpus) -> Vec<usize> {
    corpus.val.as_ref().unwrap().samples.iter().map(|sample| sample.line).collect()
}

#[test]
fn one_file_gives_a_seeded_share_to_validation_and_rows_are_counted() {
    let corpus = load_one_file(&["val_share=0.2"]);
    assert_eq!(corpus.train.stats.rows, 16);
    assert_eq!(corpus.val.as_ref().unwrap().stats.also_in_train, 0);
    assert_eq!(val_lines(&corpus).len(), 4);

    let lines = val_lines(&load_one_file(&[]));
    assert_eq!(val_lines(&load_one_file(&[])), lines);
    assert_ne!(val_lines(&load_one_file(&["random_seed=1"])), lines);

    let corpus = load_one_file(&["val_rows=0", "max_seq_length=22"]);
    let stats = &corpus.train.stats;
    assert_eq!(stats.rows, 20);
    assert!(stats.dropped > 0);
    assert_eq!(stats.cut, stats.dropped + stats.unstopped);
    assert_eq!(stats.sequences, 20 - stats.dropped);
}

#[test]
fn a_template_column_that_no_row_has_gets_a_warning() {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    let rows = [json!({"q": "1", "a": "2"}), json!({"context": "3", "q": "4", "a": "5"}), json!({"q": "6", "a": "7"})];
    fs::write(&file, rows.map(|row| row.to_string()).join("\n")).unwrap();

    let warnings = |name: &str| {
        let columns = json!({"prompt_template": [format!("{{{name}}} {{q}}"), "{q}"], "completion": "a"});
        let data_dir = format!("data_dir={}", file.path().display());
        let corpus = load_corpus(&[&data_dir, &format!("columns={columns}"), "val_rows=0"], &Silent).unwrap();
        warnings_of(&corpus)
    };
    assert_eq!(warnings("context"), [""; 0]);
    assert_eq!(
        warnings("contxt"),
        [
            "no train row has the column `contxt`, so the `prompt_template` that names it is never used; did you mean `context`?",
            "these train columns are not read: context"
        ]
    );
}

#[test]
fn a_run_that_reads_its_rows_literally_reads_its_sets_so_too() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("set.csv");
    fs::write(&file, "text,label\nmy card is late,card\nit was stolen,theft\n").unwrap();
    let experiment = experiment("llama", &[&format!("eval_sets.other={}", file.display())]);

    let mut encoder = encoder(None, &[]).unwrap();
    encoder.reading = Reading::Literal;
    let set = load_eval_set("other", &experiment.train.eval_sets["other"], &experiment, &encoder, &Silent).unwrap();

    assert_eq!(encoder.tokenizer.decode(&set.data.sequence(0).ids()), "my card is late");
}

#[test]
fn a_set_has_labels_only_if_the_training_rows_are_not_plain_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    fs::create_dir(path("set")).unwrap();
    for name in ["set/train.csv", "set/val.csv"] {
        fs::write(path(name), "text,label\nmy card is late,card\nit was stolen,theft\n").unwrap();
    }
    fs::write(path("plain.csv"), "text\none\ntwo\n").unwrap();
    fs::write(path("renamed.csv"), "body,label\none,a\ntwo,b\n").unwrap();
    fs::write(path("pairs.csv"), "prompt,completion\none,two\n").unwrap();

    let load = |set: &str, data: &str, columns: &str| {
        let overrides = [format!("eval_sets.other={}", path(set)), format!("data_dir={}", path(data))];
        let experiment = experiment("llama", &[&overrides[0], &overrides[1], columns]);
        let set = &experiment.train.eval_sets["other"];
        let recorder = Recorder::new(&Silent);
        let loaded = load_eval_set("other", set, &experiment, &encoder(None, &[]).unwrap(), &recorder).unwrap();
        (loaded.data.text_rows, recorder.texts().concat())
    };
    for set in ["set/val.csv", "set"] {
        assert_eq!(load(set, "plain.csv", "columns=null"), (2, String::new()));
        assert_eq!(load(set, "set/train.csv", "columns=null"), (0, String::new()));

        let (text_rows, said) = load(set, "pairs.csv", "columns=null");
        assert!(text_rows == 0 && said.contains("is read as texts with labels"), "{said}");
    }
    assert_eq!(load("set/val.csv", "renamed.csv", "columns={text: body}").0, 2);
}

#[test]
fn a_table_whose_labels_are_implied_can_be_sliced() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    fs::write(&file, "sentence,label\nlate,card\nstolen,theft\nlost,card\n").unwrap();

    let data_dir = format!("data_dir=[{}]", json!({"path": file.path(), "split": "train[:2]"}));
    let corpus = load_corpus(&[&data_dir, "val_rows=0"], &Silent).unwrap();
    assert_eq!(corpus.train.stats.rows, 2);
    assert_eq!(corpus.train.text_rows, 0);
}

fn load_table(text: &str, more: &str) -> Result<Corpus> {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    fs::write(&file, text).unwrap();
    load_corpus(&[&format!("data_dir={}", file.path().display()), "val_rows=0", more], &Silent)
}

#[test]
fn a_bad_first_row_does_not_hide_a_tables_labels() {
    for (first_row, cause) in [(",card", "`sentence` is empty"), ("la\0te,card", "NUL character")] {
        let text = format!("sentence,label\n{first_row}\nstolen,theft\nlost,card\n");
        let error = error_text(load_table(&text, "bad_rows=error"));
        assert!(error.contains(cause), "{error}");
        assert_eq!(load_table(&text, "bad_rows=skip").unwrap().train.stats.rows, 2);
    }
    assert!(error_text(load_table("sentence,label\n", "bad_rows=error")).contains("has no rows"));
}

#[test]
fn labels_that_are_spelt_nearly_alike_get_a_warning() {
    let rows: String = (0..12).map(|row| format!("t{row},{}\n", ["card", "theft"][row % 2])).collect();
    let warnings = |last: &str| {
        warnings_of(&load_table(&format!("text,label\n{rows}t,{last}\n"), "bad_rows=error").unwrap()).concat()
    };
    for label in ["CARD", "card.", " card "] {
        assert!(warnings(label).contains("spell them alike"), "{label}");
    }
    assert!(!warnings("fee").contains("spell them alike"));
}

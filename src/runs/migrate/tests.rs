//! Tests that rows keep their sides wherever today's readers give them other ids than format 1 did.

use std::{fs, path::PathBuf, sync::Arc};

use serde_json::{Value, json};

use super::trained_list::{TrainedList, TrainedRows};
use crate::{
    config::ObjectiveName,
    data::{Reader, TrainingFiles},
    random::Key,
};

/// Which of a file's six rows the run held out.
const HELD_OUT: [bool; 6] = [true, false, false, true, false, true];

/// The id that format 1 gave a row with these texts.
fn id_of(texts: &[&str]) -> u64 {
    texts.iter().fold(Key::default(), |key, text| key.named(text)).0
}

fn trained_ids(id_of_row: impl Fn(usize) -> u64) -> Vec<u64> {
    (0..6).filter(|&row| !HELD_OUT[row]).map(id_of_row).collect()
}

fn json_lines(row: impl Fn(usize) -> Value) -> String {
    (0..6).map(|index| format!("{}\n", row(index))).collect()
}

fn list_of(ids: &[u64]) -> TrainedList<'_> {
    TrainedList { ids, has_same_data: true, is_cut_short: false }
}

/// Which rows are held out once the list is applied to a draw that has put each on the wrong side.
fn sides(name: &str, contents: &str, reader: &Reader, list: &TrainedList) -> (Vec<bool>, TrainedRows) {
    let folder = tempfile::tempdir().unwrap();
    let files: [PathBuf; 1] = [folder.path().join(name)];
    fs::write(&files[0], contents).unwrap();

    let mut sides = HELD_OUT.map(|is_held_out| !is_held_out).to_vec();
    let source = TrainingFiles { files: &files, reader, rows_read: usize::MAX, is_validation: Some(&mut sides) };
    let trained = list.apply(vec![source]).unwrap();
    (sides, trained)
}

#[track_caller]
fn assert_keeps_sides(name: &str, contents: &str, reader: &Reader, ids: &[u64]) {
    let (sides, trained) = sides(name, contents, reader, &list_of(ids));
    assert_eq!(sides, HELD_OUT);
    assert_eq!(trained.in_doubt, 0);
    assert_eq!(trained.ids.len(), 3);
    assert!(trained.ids.iter().all(|id| !ids.contains(id)), "these rows are read as they were");
}

#[test]
fn rows_with_messages_in_their_texts_keep_their_sides() {
    let prompt = |row| format!("[{{'role': 'user', 'content': 'q{row}'}}]");
    let rows = json_lines(|row| json!({"system": "s", "prompt": prompt(row), "completion": "a", "note": row}));
    assert_keeps_sides("a.jsonl", &rows, &Reader::default(), &trained_ids(|row| id_of(&["s", &prompt(row), "a"])));

    let grpo = Reader { objective: ObjectiveName::Grpo, ..Reader::default() };
    let rows = json_lines(|row| json!({"prompt": prompt(row)}));
    assert_keeps_sides("a.jsonl", &rows, &grpo, &trained_ids(|row| id_of(&[&prompt(row), ""])));

    // All the rows of this file are on one line.
    let text = |row| {
        json!([{"role": "user", "content": format!("q{row}")}, {"role": "assistant", "content": "a"}]).to_string()
    };
    let rows = (0..6).map(|row| json!({"text": text(row)})).collect::<Value>().to_string();
    assert_keeps_sides("a.json", &rows, &Reader::default(), &trained_ids(|row| id_of(&[&text(row)])));
}

#[test]
fn rows_with_a_list_from_a_tool_keep_their_sides() {
    let rows = json_lines(|row| {
        json!({"messages": [
            {"role": "user", "content": format!("q{row}")},
            {"role": "tool", "content": ["x", "y"]},
            {"role": "assistant", "content": "a"},
        ]})
    });
    let ids = trained_ids(|row| id_of(&[&format!("q{row}"), "xy", "a"]));
    assert_keeps_sides("a.jsonl", &rows, &Reader::default(), &ids);
}

#[test]
fn pairs_of_transcripts_keep_their_sides() {
    let shared = |row| format!("\n\nHuman: q{row}\n\nAssistant: It is");
    let rows = json_lines(|row| json!({"chosen": shared(row) + " so.", "rejected": shared(row) + " not."}));
    let dpo = Reader { objective: ObjectiveName::Dpo, ..Reader::default() };
    assert_keeps_sides("a.jsonl", &rows, &dpo, &trained_ids(|row| id_of(&[&shared(row), " so."])));
}

#[test]
fn a_tabbed_text_whose_header_was_trained_keeps_its_sides() {
    let rows: String = (0..6).map(|row| format!("q{row}\ta\n")).collect();
    let mut ids = trained_ids(|row| id_of(&[&format!("q{row}\ta")]));
    ids.insert(0, id_of(&["prompt\tcompletion"]));
    assert_keeps_sides("a.txt", &format!("prompt\tcompletion\n{rows}"), &Reader::default(), &ids);
}

#[test]
fn rows_whose_classes_now_have_names_keep_their_sides() {
    let mut reader = Reader::default();
    Arc::make_mut(&mut reader.declared).class_names.insert("answer".into(), vec!["no".into(), "yes".into()]);
    let rows = json_lines(|row| json!({"question": format!("q{row}"), "answer": 1}));
    assert_keeps_sides("a.jsonl", &rows, &reader, &trained_ids(|row| id_of(&[&format!("q{row}"), "1"])));
}

#[test]
fn only_the_rows_near_one_that_is_not_recognised_count_as_trained() {
    let rows = json_lines(|row| json!({"text": format!("t{row}")}));
    let ids = [id_of(&["as the second row was read"]), id_of(&["t2"]), id_of(&["t4"])];

    let (sides, trained) = sides("a.jsonl", &rows, &Reader::default(), &list_of(&ids));
    assert_eq!(sides, [false, false, false, true, false, true]);
    assert_eq!(trained.in_doubt, 2);
    assert_eq!(trained.ids, ["t0", "t1", "t2", "t4"].map(|text| id_of(&[text])));
}

#[test]
fn rows_that_the_run_never_saw_stay_as_they_are_drawn() {
    let rows = json_lines(|row| json!({"text": format!("t{row}")}));
    let ids = [id_of(&["t1"]), id_of(&["t2"])];

    let cut_short = TrainedList { is_cut_short: true, ..list_of(&ids) };
    assert_eq!(sides("a.jsonl", &rows, &Reader::default(), &cut_short).0, [true, false, false, false, true, false]);

    let ids = [id_of(&["a row that has been removed"]), id_of(&["t2"])];
    let changed = TrainedList { has_same_data: false, ..list_of(&ids) };
    let (sides, trained) = sides("a.jsonl", &rows, &Reader::default(), &changed);
    assert_eq!(sides, [false, true, false, false, true, false]);
    assert_eq!(trained.ids, [id_of(&["t2"])]);
}

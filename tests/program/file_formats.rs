//! Tests that the commands take workbooks, and folders of documents.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn workbook(name: &str) -> Vec<u8> {
    fs::read(case(&format!("../workbooks/{name}.xlsx"))).unwrap()
}

/// A project whose `data` folder has these files.
fn project_with(files: &[(&str, &str)]) -> Project {
    let project = Project::empty();
    project.configure("");
    for (name, text) in files {
        project.write(&format!("data/{name}"), text);
    }
    project
}

/// The numbers of training and of validation rows.
fn row_counts(report: &Value) -> Value {
    json!([report["train"]["rows"], report["val"]["rows"]])
}

#[test]
fn a_workbook_serves_every_command() {
    let project = Project::empty();
    project.write("rows.xlsx", workbook("report"));
    project.json("init --data rows.xlsx --model @models/llama");
    assert_eq!(row_counts(&project.json("check --set val_rows=0"))[0], 3);
    assert_eq!(project.json("eval --data rows.xlsx")["row_losses"].as_array().unwrap().len(), 3);

    project.json("generate --data rows.xlsx --out out.jsonl --max-new-tokens 1");
    let first = &parse_lines(&project.read("out.jsonl"))[0];
    assert_eq!([&first["Question"], &first["Score"]], ["Open today?", "#DIV/0!"]);

    project.write("data/train.xlsx", workbook("formats"));
    project.write("data/~$train.xlsx", "a lock");
    project.write("data/val.xlsx", workbook("report"));
    assert_eq!(row_counts(&project.json("check --set data_dir=data")), json!([15, 3]));

    project.write("sheets.xlsx", workbook("sheets"));
    project.fails("check --set data_dir=sheets.xlsx", 2, "sheet: \"train\"");
    project.write(
        "sheet.yaml",
        format!(
            "base_model: {}\nval_rows: 0\ndata_dir: [{{path: sheets.xlsx, sheet: train}}]",
            json!(case("models/llama"))
        ),
    );
    assert_eq!(row_counts(&project.json("check sheet.yaml"))[0], 2);
}

#[test]
fn each_document_in_a_folder_is_a_row() {
    let project = project_with(&[
        ("a.txt", "\u{feff}One.\r\n\r\nTwo.\r\n"),
        ("guide/b.md", "# Three\n\nFour."),
        ("guide/deep/README.md", "Five."),
        ("blank.md", "\n"),
        ("README.md", "About these."),
        (".git/c.txt", "Hidden."),
        ("scan.pdf", ""),
    ]);
    std::os::unix::fs::symlink("..", project.path("data/guide/up")).unwrap();

    let report = project.json("check --set val_rows=0");
    assert_eq!(report["train"]["rows"], 3);
    let shown: String = report["row"].as_array().unwrap().iter().map(|span| span["text"].as_str().unwrap()).collect();
    assert!(shown.contains("One.\n\nTwo.<"), "{shown}");
    assert!(report["warnings"].to_string().contains("and not scan.pdf"));

    // Some are set aside for validation, but a set that is named is scored whole.
    assert_eq!(row_counts(&project.json("check")), json!([2, 1]));
    assert_eq!(project.json("eval --data data")["row_losses"].as_array().unwrap().len(), 3);

    project.json("init new --data data --model @models/llama");
    project.json("train new --set max_steps=1");
}

#[test]
fn documents_may_be_in_splits_and_are_not_taken_for_rows() {
    let counts = |files: &[(&str, &str)]| row_counts(&project_with(files).json("check"));
    assert_eq!(counts(&[("train/a.md", "1\n2"), ("train/b.txt", "3\n4"), ("val/c.txt", "5\n6")]), json!([2, 1]));
    assert_eq!(counts(&[("train.md", "1\n2"), ("val.md", "3\n4")]), json!([1, 1]));
    assert_eq!(counts(&[("train/a.txt", "1\n2"), ("val.txt", "3\n4")]), json!([2, 2]));

    project_with(&[("rows.csv", "text\na"), ("notes.txt", "1")]).fails("check", 2, "has no train file");
    project_with(&[("data/rows.csv", "text\na"), ("notes.md", "1")]).fails("check", 2, "has no train file");
    project_with(&[("training.txt", "1"), ("test.txt", "2")]).fails("check", 2, "has no train file");
    project_with(&[("a.pdf", ""), ("b.docx", ""), ("c.txt", "1")]).fails("check", 2, "are not: a.pdf, b.docx");
}

#[test]
fn commands_and_sets_name_a_sheet_of_a_workbook() {
    let project = Project::empty();
    project.write("book.xlsx", workbook("sheets"));
    let init = format!("init --model {} --data book.xlsx", case("models/llama"));
    project.fails(&init, 2, "`--sheet`");
    project.json(&format!("{init} --sheet train"));
    assert!(project.read("train.yaml").contains(r#"data_dir: {path: "book.xlsx", sheet: "train"}"#));
    project.json("check");

    project.json("generate --data book.xlsx --sheet test --max-new-tokens 1 --out replies.jsonl");
    project.json("eval --data book.xlsx --sheet test --out scored.jsonl");
    project.write("train.yaml", project.read("train.yaml") + "eval_sets: {other: {path: book.xlsx, sheet: test}}\n");
    project.json("eval --data other --out of-set.jsonl");
    for file in ["replies.jsonl", "scored.jsonl", "of-set.jsonl"] {
        let rows = parse_lines(&project.read(file));
        assert!(rows.len() == 1 && rows[0]["completion"] == "f", "{file}: {rows:?}");
    }

    project.fails("eval --data scored.jsonl --sheet test", 2, "is not a workbook");
}

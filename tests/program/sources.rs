//! Tests of `data_dir` as a list of sources, of prompt templates and long rows, and of data sets on a mock hub.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::support::*;

fn rows(word: &str, count: usize) -> String {
    json_lines((0..count).map(|index| json!({"prompt": format!("{word} {index}"), "completion": word})))
}

fn with_data(project: &Project, data: &str, rest: &str) {
    project.write("train.yaml", format!("base_model: {}\ndata_dir: {data}\n{rest}", case("models/llama")));
}

fn shown_row(report: &Value) -> String {
    report["row"].as_array().unwrap().iter().map(|run| run["text"].as_str().unwrap()).collect()
}

#[test]
fn each_source_has_its_own_settings_counts_and_validation_loss() {
    let project = Project::empty();
    project.write("first.jsonl", rows("noon", 40));
    project.write("held.jsonl", rows("moves", 3));
    let table: String = (0..12).map(|index| format!("t{index},q{index},green\n")).collect();
    project.write("second.csv", format!("Topic,Ask,Say\n{table}"));
    let first = "{path: first.jsonl, val_path: held.jsonl, rows: 20, weight: 0.5, system_prompt: Be brief.}";
    let second =
        "{path: second.csv, name: table, weight: 2, columns: {prompt_template: '{topic}: {ask}', completion: say}}";
    with_data(
        &project,
        &format!("[{first}, {second}]"),
        "max_steps: 4\neval_steps: 2\nmetric_for_best_model: table_loss",
    );

    let report = project.json("check");
    let train = &report["sources"]["train"];
    let val = &report["sources"]["val"];
    let held_out = val[1]["rows"].as_u64().unwrap();
    assert_eq!(json!([train[0]["rows"], train[0]["in_an_epoch"], val[0]["rows"]]), json!([20, 10, 3]));
    assert_eq!(json!([train[1]["rows"], train[1]["in_an_epoch"]]), json!([12 - held_out, 2 * (12 - held_out)]));
    let text = String::from_utf8(project.command("check").output().unwrap().stdout).unwrap();
    assert_eq!(text.matches("Be brief.").count(), 1, "{text}");
    assert_eq!(text.matches("t0: q0").count(), 1, "{text}");

    project.json("train --run-dir whole");
    project.json("train --run-dir parts --stop-at 1");
    project.json("resume parts");
    assert_eq!(project.adapter_bytes("whole/checkpoint-4"), project.adapter_bytes("parts/checkpoint-4"));

    let last = project.rows("whole", "eval_loss").pop().unwrap();
    assert_ne!(last["eval_first_loss"].as_f64().unwrap(), last["eval_table_loss"].as_f64().unwrap());
    let all = project.json("eval --adapter whole/checkpoint-4 --out rows.jsonl");
    assert_close(&all["loss"], &last["eval_loss"], 1e-5, "the loss on all sources");
    assert_eq!(project.read("rows.jsonl").lines().count() as u64, 3 + held_out);
}

#[test]
fn a_mistake_in_a_source_is_shown_at_its_line() {
    let project = Project::empty();
    project.write("a.jsonl", rows("noon", 4));
    for (second, message) in [
        ("{path: a.jsonl, weight: 0}", "must be above 0"),
        ("{path: a.jsonl, colums: {text: a}}", "did you mean `columns`"),
        ("{path: a.jsonl, subset: en}", "is not a data set on the hub"),
        ("{path: a.jsonl, split: test}", "no files for the split `test`; its splits are train"),
        ("{path: a.jsonl, split: 'train[:1.5%]'}", "is not a slice of a split"),
        ("{path: a.jsonl, split: 'train[:10%]'}", "takes no row of a.jsonl"),
        ("{path: a.jsonl, columns: {prompt_template: '{a', completion: b}}", "must name a column"),
        ("missing/b.jsonl", "b.jsonl"),
    ] {
        with_data(&project, &format!("\n- a.jsonl\n- {second}"), "");
        assert!(project.fails("check", 2, message).contains("train.yaml:4"), "{second}");
    }
}

#[test]
fn slices_take_rows_across_shards_and_splits() {
    let project = Project::empty();
    project.write("data/train-00000-of-00002.jsonl", format!("a bad row\n{}", rows("noon", 9)));
    project.write("data/train-00001-of-00002.jsonl", rows("green", 15));
    project.write("data/dev.jsonl", rows("moves", 3));
    project.write("lines.txt", "one\n\ntwo\n\nthree\n\nfour\n");

    for (source, counts, first_row) in [
        ("data, split: 'train[8:12]'", json!([4, 3]), "noon 7"),
        ("data, split: 'train[-10%:]'", json!([2, 3]), "green 13"),
        ("data, split: 'validation[1:] + train[50%:]'", json!([15, null]), "moves 1"),
        ("data, split: 'train[4:80%]', val_split: 'train[80%:]'", json!([19, 5]), "noon 0"),
        ("lines.txt, split: 'train[3:]'", json!([2, null]), "three"),
    ] {
        assert_eq!(row_counts(&project, &format!("[{{path: {source}}}]")), counts, "{source}");
        assert!(shown_row(&project.json("check")).contains(first_row), "{source}");
    }

    // The rows are found again in their files, although one file is read twice.
    with_data(&project, "[{path: data, split: 'train[1:]', val_split: 'dev[2:]+dev[:1]'}]", "");
    project.json("eval --out rows.jsonl");
    assert_eq!(project.read("rows.jsonl").lines().count(), 2);
}

#[test]
fn val_size_sets_an_exact_number_aside_from_all_sources() {
    let project = Project::empty();
    project.write("a.jsonl", rows("noon", 31));
    project.write("b.jsonl", rows("green", 10));
    with_data(&project, "[a.jsonl, b.jsonl]", "");
    for (size, expected) in [("0.1", 5), ("7", 7)] {
        let report = project.json(&format!("check --set val_size={size}"));
        assert_eq!(
            json!([report["train"]["rows"], report["val"]["rows"], report["overlap"]]),
            json!([41 - expected, expected, 0])
        );
    }

    let warnings = project.json("check --set train_rows=5")["warnings"].to_string();
    assert!(warnings.contains("the source b gives no training row"));
    project.fails("check --set val_size=41", 2, "leaves none of the 41 rows");
}

#[test]
fn the_first_template_whose_columns_are_filled_builds_the_prompt() {
    let project = Project::empty();
    with_data(
        &project,
        "a.jsonl",
        "chat_template: none\ncolumns: {prompt_template: ['{{{a}}} {b}=', '{a}='], completion: c}",
    );
    for (b, expected) in [(json!("{a}"), "{1} {a}=z"), (json!(""), "1=z"), (Value::Null, "1=z")] {
        project.write("a.jsonl", json!({"a": 1, "b": b, "c": "z"}).to_string());
        assert_eq!(shown_row(&project.json("check")), format!("<s>{expected}<|im_end|>"));
    }

    project.json("generate --data a.jsonl --out out.jsonl --max-new-tokens 1");
    assert!(project.read("out.jsonl").starts_with(r#"{"a":1,"#));
    project.json("check --set objective=grpo --set rewards=[json] --set columns.completion=null");
    project.write("a.jsonl", r#"{"c": "z"}"#);
    project.fails("check", 2, "`columns` names `a`, but the rows have no such column");
}

#[test]
fn a_long_text_is_cut_dropped_or_split() {
    let project = Project::empty();
    project.write("a.txt", format!("{}\nnoon\n", "the green garden opens ".repeat(40)));
    with_data(&project, "a.txt", "val_rows: 0");
    let stats = |flags: &str| project.json(&format!("check --set {flags}"))["train"].clone();
    let whole = stats("max_seq_length=9999");
    let split = stats("max_seq_length=50 --set long_rows=split");
    assert_eq!(split["tokens"], whole["tokens"]);
    assert_eq!(split["cut"], 0);
    assert_eq!(split["longest"], 50);
    assert_eq!(split["sequences"], whole["longest"].as_u64().unwrap().div_ceil(50) + 1);
    assert_eq!(stats("max_seq_length=50")["cut"], 1);
    assert_eq!(stats("max_seq_length=50 --set long_rows=drop")["sequences"], 1);
}

/// A hub with the data sets `open/cards`, whose card lists two subsets, `open/table`, whose card has options, and
/// `open/plain`. Each JSON file for training has as many rows as the digit that the commit is made of, times ten.
struct Hub {
    address: String,
    state: Arc<Mutex<HubState>>,
}

struct HubState {
    /// The digit that the commit of the branch `main` is made of.
    main_digit: char,
    requested_paths: Vec<String>,
}

struct Response {
    /// The status, and any headers on further lines.
    head: String,
    body: String,
}

impl HubState {
    /// Answers one request.
    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let path = lines[0].split(' ').nth(1).unwrap();
        self.requested_paths.push(path.into());

        let Response { head, body } = self.respond(path);
        let sent = if lines[0].starts_with("GET") { &body[..] } else { "" };
        let _ = write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{sent}", body.len());
    }

    fn digit_of(&self, revision: &str) -> char {
        if revision == "main" { self.main_digit } else { revision.chars().next_back().unwrap() }
    }

    /// The summary of a revision. As the hub's does with very many files, it leaves some out.
    fn summary(&self, name: &str, revision: &str) -> Response {
        let commit = self.digit_of(revision).to_string().repeat(40);
        let splits = json!([
            {"split": "train_sft", "path": "en/sft-*"},
            {"split": "validation", "path": ["en/held.jsonl"]},
        ]);
        let configs = json!([{"config_name": "en", "data_files": splits}, {"config_name": "de", "data_files": "de/*"}]);

        let card = if name == "cards" { json!({"configs": configs}) } else { Value::Null };
        let body = json!({"sha": commit, "siblings": [{"rfilename": "README.md"}], "cardData": card});
        Response { head: "200 OK".into(), body: body.to_string() }
    }

    /// A page of the list of files, which has one file.
    fn page(name: &str, number: usize) -> Response {
        let files: &[&str] = match name {
            "cards" => &["README.md", "de/all rows.jsonl", "en/held.jsonl", "en/sft-0.jsonl", "en/sft-1.jsonl"],
            "table" => &["README.md", "rows.csv"],
            _ => &["my_test.jsonl", "my_train.jsonl"],
        };

        let mut head = String::from("200 OK");
        if number + 1 < files.len() {
            head += &format!("\r\nlink: </api/datasets/open/{name}/page/{}>; rel=\"next\"", number + 1);
        }
        let body = json!([{"type": "directory", "path": "train.jsonl"}, {"type": "file", "path": files[number]}]);
        Response { head, body: body.to_string() }
    }

    fn respond(&self, path: &str) -> Response {
        let parts: Vec<_> = path.split('/').collect();
        match parts[1..] {
            ["api", "datasets", "open", "limited", ..] => {
                Response { head: "429 Slow\r\nratelimit: \"api\";r=0;t=9000".into(), body: String::new() }
            }
            ["api", "datasets", "open", name, "revision", revision] if name != "absent" => self.summary(name, revision),
            ["api", "datasets", "open", name, "tree", _] => Self::page(name, 0),
            ["api", "datasets", "open", name, "page", number] => Self::page(name, number.parse().unwrap()),
            ["datasets", "open", "table", "resolve", commit, file] => {
                let card = "---\nconfigs: [{config_name: a, sep: ':', names: [text, label]}]\n---\n";
                let head = format!("200 OK\r\nx-repo-commit: {commit}\r\netag: {file}");
                Response { head, body: if file == "README.md" { card } else { "a:b\nc:d\n" }.into() }
            }
            ["datasets", "open", _, "resolve", commit, .., file] => {
                let count = if file == "held.jsonl" { 3 } else { 10 * self.digit_of(commit).to_digit(10).unwrap() };
                let etag = format!("{commit}{}", file.replace(['.', '%'], "-"));
                let head = format!("200 OK\r\nx-repo-commit: {commit}\r\netag: \"{etag}\"");
                Response { head, body: rows(&file[..5], count as usize) }
            }
            _ => Response { head: "404 Not Found".into(), body: String::new() },
        }
    }
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(HubState { main_digit: '1', requested_paths: Vec::new() }));
        let hub = Self { address, state: state.clone() };

        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                state.lock().unwrap().answer(stream);
            }
        });
        hub
    }

    fn project(&self) -> Project {
        Project::empty().with(&[
            ("HF_ENDPOINT", &self.address),
            ("HF_HUB_OFFLINE", "0"),
            ("HF_HUB_CACHE", ""),
            ("NO_PROXY", "*"),
        ])
    }
}

/// Sets `data_dir`, and returns the numbers of training and validation rows that `check` then finds.
fn row_counts(project: &Project, data: &str) -> Value {
    with_data(project, data, "val_share: 0");
    let report = project.json("check");
    json!([report["train"]["rows"], report["val"]["rows"]])
}

#[test]
fn a_hub_data_set_is_chosen_by_subset_split_and_revision() {
    let hub = Hub::start();
    let project = hub.project();
    assert_eq!(row_counts(&project, "[{path: open/cards, subset: en, split: 'train_sft[2:9]'}]"), json!([7, 3]));
    assert_eq!(row_counts(&project, "[{path: open/cards, subset: en, split: train_sft, rows: 10}]"), json!([10, 3]));
    assert!(!hub.state.lock().unwrap().requested_paths.iter().any(|path| path.contains("sft-1")));
    assert_eq!(row_counts(&project, "[{path: open/cards, subset: en, split: all}]"), json!([23, null]));
    assert_eq!(row_counts(&project, "[{path: open/cards, subset: en, split: train_sft}]"), json!([20, 3]));
    assert!(!hub.state.lock().unwrap().requested_paths.iter().any(|path| path.contains("/de/")));
    assert_eq!(row_counts(&project, "[{path: open/cards, subset: de, revision: v3}]"), json!([30, null]));
    assert_eq!(row_counts(&project, "[{path: open/plain, val_split: test}]"), json!([10, 10]));
    assert_eq!(row_counts(&project, "open/plain@v2"), json!([20, null]));
    project.write("held.jsonl", json_lines((0..3).map(|index| json!({"text": index, "label": "b"}))));
    assert_eq!(row_counts(&project, "[{path: open/table, val_path: held.jsonl}]"), json!([2, 3]));
    assert!(project.json("check")["warnings"].to_string().contains("open/table is read as texts with labels"));

    let commit = "3".repeat(40);
    assert_eq!(project.read("hub/hub/datasets--open--cards/refs/v3"), commit);
    assert_eq!(project.names(&format!("hub/hub/datasets--open--cards/snapshots/{commit}/de")), ["all rows.jsonl"]);
    assert!(project.command("check").env("HF_HUB_OFFLINE", "1").output().unwrap().status.success());

    for (data, message) in [
        ("open/cards", "set `subset` to one of en, de"),
        ("[{path: open/cards, subset: en}]", "no files for the split `train`; its splits are train_sft, validation"),
        ("open/absent", "is not a local file or folder, and the hub refuses it"),
    ] {
        with_data(&project, data, "");
        project.fails("check", 2, message);
    }
    with_data(&project, "open/limited", "");
    project.fails("check", 1, "it takes no more requests for 9001 s");
}

#[test]
fn a_run_keeps_the_commit_of_its_hub_data_and_a_new_one_takes_the_newest() {
    let hub = Hub::start();
    let project = hub.project();
    with_data(&project, "open/plain", "max_steps: 2");
    project.json("train --run-dir run --stop-at 1");
    assert_eq!(project.record("run")["data_revisions"], json!({"0": "1".repeat(40)}));

    let loss = project.json("eval --adapter run")["loss"].as_f64().unwrap();
    hub.state.lock().unwrap().main_digit = '9';
    assert_eq!(project.json("check --set val_rows=0")["train"]["rows"], 90);
    assert_eq!(project.json("eval --adapter run")["loss"], loss);

    let offline = json_of(project.command("check --set val_rows=0").env("HF_HUB_OFFLINE", "1"));
    assert_eq!(offline["train"]["rows"], 90);

    std::fs::remove_dir_all(project.path("hub")).unwrap();
    assert_eq!(project.json("resume run")["status"], "finished");
}

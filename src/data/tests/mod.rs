//! Tests reading files, chat templates and loss masks, finding splits, `prepare` and inject.

mod other_tools;
mod splits;
mod templates;

use std::{fs, path::Path, sync::Arc};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{inject::Injector, *};
use crate::{
    config::{Experiment, InjectConfig},
    error::Result,
    model::Model,
    random::Key,
    report::Silent,
    testing::{case, experiment, seeded},
};

/// Writes `contents` to a temporary file called `name`, and reads its rows.
fn read(name: &str, contents: impl AsRef<[u8]>) -> Result<Vec<DataRow>> {
    let folder = tempfile::tempdir().unwrap();
    let mut rows = Vec::new();
    fs::write(folder.path().join(name), contents).unwrap();
    Reader::default()
        .read(&folder.path().join(name), &mut |row, _| row.map(|row| rows.push(row)).map(|()| true))
        .map(|()| rows)
}

fn pair(prompt: &str, completion: &str) -> Content {
    Content::Pair { system: None, prompt: prompt.into(), completion: completion.into() }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let utf16: Vec<u8> = "\u{feff}prompt\tcompletion\r\n\"a, \"\"é\"\"\r\nb\"\t1.50\r\nc\t42\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for (name, contents, lines) in [
        ("a.csv", "prompt,completion\n\"a, \"\"é\"\"\nb\",1.50\nc,42".as_bytes(), [2, 4]),
        ("a.CSV", "\u{feff}sep=;\r\nMy rows;;\r\n\r\nid;Answer ;QUESTION\r\n1;1.50;\"a, \"\"é\"\"\r\nb\"\r\n;;\r\n2;42;c;;\r\n".as_bytes(), [5, 8]),
        ("a.tsv", &utf16, [2, 4]),
        ("a.txt", &utf16, [2, 4]),
        ("a.csv", "prompt,completion\r\"a, \"\"é\"\"\nb\",1.50\rc,42\r".as_bytes(), [2, 4]),
        ("a.jsonl", "\u{feff}{\"raw\": \"a, \\\"é\\\"\\nb\", \"clean\": \"1.50\"}\r\n\r\n{\"Input\": \"c\", \"output\": 42}".as_bytes(), [1, 3]),
        ("a.jsonl", br#"{"prompt": "a, \"\u00e9\"\nb", "completion": 1.50}
            {"id": 1, "prompt": "c", "completion": 42}"#, [1, 2]),
        ("a.json", "[\n {\"instruction\": \"a, \\\"é\\\"\\nb\", \"input\": \"\",\n \"output\": \"1.50\"},\n {\"prompt\": \"c\", \"completion\": 42}\n]".as_bytes(), [2, 4]),
    ] {
        let found: Vec<_> = read(name, contents).unwrap().into_iter().map(|row| (row.line, row.content)).collect();
        assert_eq!(found, [(lines[0], pair("a, \"é\"\nb", "1.50")), (lines[1], pair("c", "42"))], "{name}");
    }
}

#[test]
fn a_number_that_stands_for_text_keeps_its_digits() {
    let rows = read("a.json", r#"[{"question": -1E3, "answer": 265252859812191058636308480000000}]"#).unwrap();
    assert_eq!(rows[0].content, pair("-1E3", "265252859812191058636308480000000"));
    let rows = read("a.jsonl", r#"{"messages": [{"role": "assistant", "content": 2.50, "weight": 0}]}"#).unwrap();
    let Content::Chat { messages, .. } = &rows[0].content else { panic!() };
    assert_eq!((&messages[0]["content"], &messages[0]["weight"]), (&json!("2.50"), &json!(0)));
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
        ("a.xlsx", Vec::new(), "is not a supported data file"),
    ] {
        let message = read(name, contents).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// An encoder for the test Llama, with this chat template or the model's own, and `key=value` overrides.
fn encoder(template: Option<&str>, overrides: &[&str]) -> Result<Encoder> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, template.unwrap_or_default()).unwrap();
    let choice = format!("chat_template={}", template.map_or("auto".into(), |_| file.path().display().to_string()));
    let tokenizer = Model::named(&case("models/llama")).unwrap().tokenizer;
    Encoder::new(
        &tokenizer,
        &experiment("llama", &[&[choice.as_str()], overrides].concat()).train,
        jiff::civil::date(2024, 7, 26).into(),
    )
}

/// Encodes a row. Returns each sequence as text, and the parts that the template omitted. In the text, `<|im_end|>` is
/// `$`, `<|im_start|>` is `^`, and trained tokens are in brackets.
fn render_masks(encoder: &Encoder, row: Value) -> (Vec<String>, Vec<&'static str>) {
    let encoded =
        encoder.encode(&DataRow::from_record(row.as_object().unwrap().clone(), 1, None).unwrap().content).unwrap();
    let marked = |sequence: Sequence| {
        let pieces = encoder.tokenizer.pieces(&sequence.ids()).into_iter().enumerate();
        let text: String =
            pieces.map(|(at, piece)| if sequence.is_trained(at) { format!("[{piece}]") } else { piece }).collect();
        text.replace("][", "").replace("<|im_end|>", "$").replace("<|im_start|>", "^")
    };
    (encoded.sequences().map(marked).collect(), encoded.omitted_by_template.clone())
}

fn two_turns() -> Value {
    json!({"conversations": [
        {"from": "system", "value": "S"}, {"from": "human", "value": "1"}, {"from": "gpt", "value": "2"},
        {"from": "human", "value": "3"}, {"from": "gpt", "value": "5"},
    ]})
}

#[test]
fn each_reply_is_trained_after_the_prompt_that_inference_would_give() {
    let each = |body: &str, end: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}{end}");
    let open = "{% if add_generation_prompt %}a:{% endif %}";
    for (quirk, template, expected) in [
        (
            "none",
            each("{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>;", open),
            &["s:S$;u:1$;a:[2$];u:3$;a:[5$]"][..],
        ),
        (
            "only the last reply has its thinking",
            each(
                "{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}(){% endif %}{{ m.content }}<|im_end|>",
                open,
            ),
            &["s:S$u:1$a:[()2$]", "s:S$u:1$a:2$u:3$a:[()5$]"],
        ),
        (
            "the system prompt goes into the last message, if that is the user's",
            each(
                "{% if m.role == 'user' %}({% if loop.last %}{{ messages[0].content }}/{% endif %}{{ m.content }}){% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}",
                "",
            ),
            &["(S/1)[2$]", "(1)2$(S/3)[5$]"],
        ),
        (
            "the text is closed by another token",
            each(
                "{{ m.role[0] }}:{{ m.content }}<|im_start|>;",
                "{% if add_generation_prompt %}a:{% else %}{{ eos_token }}{% endif %}",
            ),
            &["s:S^;u:1^;a:[2^];u:3^;a:[5^]"],
        ),
    ] {
        assert_eq!(
            render_masks(&encoder(Some(&template), &[]).unwrap(), two_turns()),
            (expected.iter().map(|text| text.to_string()).collect(), Vec::new()),
            "{quirk}"
        );
    }
    let ignores_system = each("{% if m.role != 'system' %}{{ m.content }}<|im_end|>{% endif %}", "");
    assert_eq!(render_masks(&encoder(Some(&ignores_system), &[]).unwrap(), two_turns()).1, ["the system message"]);
}

#[test]
fn tools_reach_the_template_as_python_would_write_them() {
    let template = "{{ strftime_now('%d %b %Y') }} {{ tools | tojson }}{% for m in messages %}{{ m.content.strip() }}\
        {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ 'name' in m }}<|im_end|>{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": "{\"b\": \"<é>\", \"a\": [1, 2.5]}"}});
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "4"}, "2"], "name": null}, {"role": "assistant", "content": null, "tool_calls": [call]}]);
    let (found, _) = render_masks(
        &encoder(Some(template), &[]).unwrap(),
        json!({"messages": messages, "tools": "[{\"name\": \"f\"}]"}),
    );
    assert_eq!(
        found,
        [r#"26 Jul 2024 [{"name": "f"}]42False$[{"name": "f", "arguments": {"b": "<é>", "a": [1, 2.5]}}False$]"#]
    );
}

#[test]
fn json_in_a_template_has_pythons_numbers_and_layout() {
    let template = "{{ tools | tojson(indent=1) }};{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";
    let row = json!({"messages": [{"role": "assistant", "content": "a"}], "tools": [{"x": [1e-5, 1e16, 0.0001, 2.0, 3], "y": {}}]});
    let expected = "[\n {\n  \"x\": [\n   1e-05,\n   1e+16,\n   0.0001,\n   2.0,\n   3\n  ],\n  \"y\": {}\n }\n]";
    let (found, _) = render_masks(&encoder(Some(template), &[]).unwrap(), row);
    assert_eq!(found, [format!("{expected};[a$]")]);
}

#[test]
fn a_messages_other_fields_are_honoured_or_reported() {
    let template = "{{ messages[0].role[0] }};{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}<|im_end|>{% endfor %}";
    let encoder = encoder(Some(template), &[]).unwrap();
    let user_message = json!({"role": "user", "content": "1"});
    let row = json!({"prompt": null, "messages": [
        {"role": "assistant", "content": "0"}, user_message, {"role": "assistant", "content": "2", "weight": 0},
        user_message, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}, "reasoning_content": "why"},
    ]});
    assert_eq!(render_masks(&encoder, row), (vec!["a;0$1$2$1$[f$]".into()], vec!["reasoning"]));
    assert_eq!(
        render_masks(&encoder, json!({"messages": null, "prompt": [user_message], "completion": "2"})).0,
        ["u;1$[2$]"]
    );
    let issues = |content| encoder.encode(&content).unwrap().issues;
    assert_eq!(issues(pair("a", " ")), [row_issue::RowIssue::EmptyReply]);
    assert_eq!(issues(Content::Text("<s>a".into())), [row_issue::RowIssue::DuplicateBosOrStop]);
    assert_eq!(issues(pair("a", "b<|im_end|>")), [row_issue::RowIssue::DuplicateBosOrStop]);
}

#[test]
fn reasoning_after_a_prompt_that_has_closed_it_is_refused() {
    let template = "{% for m in messages %}{% if m.role == 'assistant' %}({{ m.thinking }}){% endif %}{{ m.content }}<|im_end|>{% endfor %}{{ '()' if add_generation_prompt }}";
    let row = json!({"messages": [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2", "thinking": "why"}]});
    let content = DataRow::from_record(row.as_object().unwrap().clone(), 1, None).unwrap().content;
    assert!(
        encoder(Some(template), &[])
            .unwrap()
            .encode(&content)
            .err()
            .unwrap()
            .to_string()
            .contains("thinking turned off")
    );
}

#[test]
fn shards_are_read_in_order_wherever_the_hub_puts_them_and_only_if_all_are_there() {
    let load = |names: &[&str]| {
        let folder = tempfile::tempdir().unwrap();
        for (name, number) in names.iter().zip(1..) {
            fs::create_dir_all(folder.path().join(name).with_file_name("")).unwrap();
            let mut row = json!({"prompt": number, "completion": "a"});
            row[format!("extra{number}")] = 0.into();
            fs::write(folder.path().join(name), row.to_string()).unwrap();
        }
        let experiment = experiment("llama", &[&format!("data_dir={}", folder.path().display())]);
        Corpus::load(&experiment, &Model::named(&case("models/llama")).unwrap().tokenizer, now(), &Silent)
    };
    for names in [
        ["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"],
        ["data/train-00000-of-00002-ab12.jsonl", "data/train-00001-of-00002-cd34.jsonl"],
        ["train/0000.jsonl", "train/0001.jsonl"],
    ] {
        let corpus = load(&names).unwrap();
        let rows: Vec<_> = corpus.train.samples.iter().map(|sample| (sample.line, sample.input.as_str())).collect();
        assert_eq!(rows, [(1, "1"), (2, "2")]);
        assert_eq!(
            corpus.warnings.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["these train columns are not read: extra1, extra2"]
        );
    }
    assert!(load(&["train-00000-of-00002.jsonl"]).err().unwrap().to_string().contains("is one of 2 shards, and 1"));
    assert!(load(&["train.jsonl", "train.json"]).err().unwrap().to_string().contains("several train files"));
    assert!(load(&["train.jsonl", "eval.jsonl"]).unwrap().warnings[0].to_string().ends_with("and not eval.jsonl"));
    for unread in ["eval.json", "val.xlsx", "test.jsonl.zip", "train.old/a.jsonl"] {
        let corpus = load(&["train.jsonl", "README.txt", unread]).unwrap();
        assert!(
            corpus.warnings[0].to_string().ends_with(&format!("and not {}", unread.trim_end_matches("/a.jsonl"))),
            "{unread}"
        );
    }
    assert!(load(&["data/train.jsonl", "val.jsonl"]).unwrap().warnings[0].to_string().ends_with("and not val.jsonl"));
    let corpus = load(&["train/a.jsonl", "train/README.txt", "train/old/b.jsonl"]).unwrap();
    assert!(corpus.train.len() == 1 && corpus.warnings[0].to_string().ends_with("and not train/old"));
    for (names, expected) in [
        (["train/a.jsonl", "train/val.jsonl"], "it mixes"),
        (["train/a.jsonl", "train/notes.txt"], "it mixes"),
        (["train-00000-of-00002-ab.jsonl", "train-00000-of-00002-cd.jsonl"], "several train files"),
    ] {
        assert!(load(&names).err().unwrap().to_string().contains(expected), "{names:?}");
    }
}

#[test]
fn an_open_quote_that_swallows_rows_is_never_skipped() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    fs::write(&file, "prompt,completion\na,b\n\"c,d\ne,f\ng,h\n").unwrap();
    let error = Reader { skips: true, ..Reader::default() }.read(file.path(), &mut |_, _| Ok(true)).unwrap_err();
    assert!(error.to_string().ends_with("The value runs on to line 5."), "{error}");
}

#[test]
fn without_a_template_text_is_joined_and_ended() {
    let plain = encoder(None, &["chat_template=none"]).unwrap();
    assert_eq!(render_masks(&plain, json!({"prompt": "1+1=", "completion": "2"})).0, ["<s>1+1=[2$]"]);
    assert_eq!(
        render_masks(&encoder(None, &["max_seq_length=3"]).unwrap(), json!({"text": "1;2;3".repeat(100_000)})).0,
        ["<s>[1;]"]
    );
    assert!(plain.encode(&Content::Chat { messages: Vec::new(), tools: None, first_trained: 0 }).is_err());
}

#[test]
fn a_template_that_never_ends_is_stopped() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}";
    let growing = |step: &str| {
        format!(
            "{{% set ns = namespace(s='ab') %}}{}",
            endless.replacen("{% endfor", &format!("{{%- set ns.s = {step} -%}}{{% endfor"), 1)
        )
    };
    for template in [endless.into(), growing("ns.s ~ ns.s"), growing("ns.s + 'x'")] {
        assert!(encoder(Some(&template), &[]).err().unwrap().to_string().contains("does not end"), "{template}");
    }
}

/// An injector that draws exactly one of `ops` for each row.
fn injector(ops: Value, language: &str) -> Result<Injector> {
    let config = json!({"sampling": {"ops_per_example_min": 1, "ops_per_example_max": 1}, "ops": ops});
    Injector::new(&serde_json::from_value::<InjectConfig>(config).unwrap(), language)
}

#[test]
fn each_op_makes_its_own_kind_of_noise() {
    for (op, pattern) in [
        (json!({"filler": {"words": ["um"]}}), r"^(um Go on|Go um on|Go on um) Monday\.$"),
        (json!({"repetition": {"max_words": 1}}), r"\b(\w+) \1\b"),
        (json!({"false_start": {"words": ["uh"]}}), r"^Go( on)? uh Go on Monday\.$"),
        (json!({"stutter": 1}), r"^Go on Mo?- Monday\.$"),
        (json!({"self_correction": {"words": ["no"]}}), r"^Go on (?!Mon)\w+day no Monday\.$"),
        (json!({"typo": 1}), r"^Go on M(?!onday\.)[onday]{4,6}\.$"),
        (json!({"drop_punctuation": 1}), "^Go on Monday$"),
        (json!({"lowercase": {"always": true}}), r"^go on monday\.$"),
    ] {
        for seed in 0..20 {
            let (noisy, applied) =
                injector(op.clone(), "en-GB").unwrap().inject("Go on Monday.", "", Key(seed).draws());
            assert!(
                fancy_regex::Regex::new(pattern).unwrap().is_match(&noisy).unwrap() && applied.len() == 1,
                "{op}: {noisy}"
            );
        }
    }
    assert!(
        injector(json!({"filler": 1}), "fi")
            .err()
            .unwrap()
            .to_string()
            .contains("no word lists for the language `fi`; the choices are en, de")
    );
    assert!(injector(json!({"typo": 1}), "fi").is_ok());
    let (bare, _) = injector(json!({"drop_punctuation": 1}), "en").unwrap().inject(
        "So—yes,at 3.50: 你好，世界。",
        "",
        Key(0).draws(),
    );
    assert_eq!(bare, "So yes at 3.50 你好世界");
}

fn experiment_with_seed_file(folder: &Path, more: &[&str]) -> Experiment {
    let overrides = [
        format!("seed_path={}", folder.join("seed.txt").display()),
        format!("data_dir={}", folder.join("data").display()),
    ];
    experiment("llama", &[&[&overrides[0], &overrides[1], "ops.filler=1"], more].concat())
}

#[test]
fn prepare_repeats_itself_leaks_nothing_and_replaces_only_its_own_files() {
    let folder = tempfile::tempdir().unwrap();
    let with =
        |more: &[&str]| prepare(&experiment_with_seed_file(folder.path(), more), &Silent).map(|(outcome, _)| outcome);
    let file = |name: &str| folder.path().join("data").join(name);
    fs::write(
        folder.path().join("seed.txt"),
        (0..100).map(|line| format!("Sentence {}.\n", line % 50)).collect::<String>(),
    )
    .unwrap();
    assert_eq!(with(&[]).unwrap().rows, [80, 10, 10]);
    let first = ["train.jsonl", "val.jsonl", "test.jsonl"].map(|name| fs::read_to_string(file(name)).unwrap());
    assert!(
        (0..50).all(|line| first.iter().filter(|text| text.contains(&format!(":\"Sentence {line}.\""))).count() == 1)
    );
    assert!(!with(&[]).unwrap().written && with(&["random_seed=1"]).unwrap().written && with(&[]).unwrap().written);
    assert_eq!(fs::read_to_string(file("train.jsonl")).unwrap(), first[0]);

    assert!(with(&["ops={}"]).err().unwrap().to_string().contains("it would teach copying"));
    assert_eq!(with(&[]).unwrap().warnings, [""; 0]);
    fs::write(file("val.jsonl"), "mine").unwrap();
    assert!(with(&[]).unwrap().warnings[0].contains("has been edited"));
    assert!(with(&["random_seed=1"]).err().unwrap().to_string().contains("was edited"));
    assert_eq!(["train.jsonl", "val.jsonl"].map(|name| fs::read_to_string(file(name)).unwrap()), [&first[0], "mine"]);
}

#[test]
fn one_file_gives_a_seeded_share_to_validation_and_rows_are_counted() {
    let load = |overrides: &[&str]| {
        let experiment =
            experiment("llama", &[&[&*format!("data_dir={}", case("data/pairs/train.jsonl"))], overrides].concat());
        Corpus::load(&experiment, &Arc::clone(&Model::named(&case("models/llama")).unwrap().tokenizer), now(), &Silent)
            .unwrap()
    };
    let lines = |corpus: Corpus| corpus.val.unwrap().samples.iter().map(|sample| sample.line).collect::<Vec<_>>();
    let corpus = load(&["val_share=0.2"]);
    assert_eq!(
        (corpus.train.stats.rows, corpus.val.as_ref().unwrap().overlap(&corpus.train), lines(corpus).len()),
        (16, 0, 4)
    );
    assert!(lines(load(&[])) == lines(load(&[])) && lines(load(&[])) != lines(load(&["random_seed=1"])));
    let stats = load(&["val_rows=0", "max_seq_length=22"]).train.stats.clone();
    assert!(
        stats.rows == 20
            && stats.dropped > 0
            && stats.cut == stats.dropped + stats.unstopped
            && stats.sequences == 20 - stats.dropped
    );
}

#[test]
fn a_template_column_that_no_row_has_gets_a_warning() {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    let rows = [json!({"q": "1", "a": "2"}), json!({"context": "3", "q": "4", "a": "5"}), json!({"q": "6", "a": "7"})];
    fs::write(&file, rows.map(|row| row.to_string()).join("\n")).unwrap();
    let warnings = |name: &str| {
        let columns = json!({"prompt_template": [format!("{{{name}}} {{q}}"), "{q}"], "completion": "a"});
        let data_dir = format!("data_dir={}", file.path().display());
        let experiment = experiment("llama", &[&data_dir, &format!("columns={columns}"), "val_rows=0"]);
        let tokenizer = Model::named(&case("models/llama")).unwrap().tokenizer;
        let corpus = Corpus::load(&experiment, &tokenizer, now(), &Silent).unwrap();
        corpus.warnings.iter().map(ToString::to_string).collect::<Vec<_>>()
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

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_text_gives_rows_or_an_error(
        text in r#"(prompt|completion|messages|text|role|content|user|[,;\t"\n\r\[\]{}:]|": "|\PC{1,3}|null|\x00){0,40}"#,
        start in prop::sample::select(&["", "prompt,completion\n", "[{\"text\": \"", "{\"messages\": [{\"role\": \"user\", "][..]),
    ) {
        for extension in crate::files::DATA_EXTENSIONS {
            let lines = read(&format!("a.{extension}"), format!("{start}{text}")).map(|rows| rows.into_iter().map(|row| row.line).collect::<Vec<_>>());
            let name = format!("a.{extension}");
            let is_valid = lines.map_or_else(|error| error.to_string().contains(&name), |lines| lines.is_sorted());
            prop_assert!(is_valid);
        }
    }

    #[test]
    fn inject_takes_any_text_and_repeats_itself(clean in r"(\PC{0,6}| |Monday|\.\.\.|\n){0,8}", seed: u64) {
        let ops = ["filler", "repetition", "false_start", "stutter", "self_correction", "typo", "drop_punctuation", "lowercase"];
        let injector = injector(ops.map(|op| (op, json!({"always": true}))).into_iter().collect(), "en").unwrap();
        prop_assert_eq!(injector.inject(&clean, &clean, Key(seed).draws()), injector.inject(&clean, &clean, Key(seed).draws()));
    }
}

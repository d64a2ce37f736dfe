//! Tests reading files, chat templates and loss masks, finding splits, `prepare` and inject. This file has what the
//! tests share.

mod exports;
mod masks;
mod noise;
mod other_tools;
mod pairs;
mod reading;
mod sources;
mod splits;
mod templates;
mod workbooks;

use std::{fs, ops::ControlFlow, path::Path};

use serde_json::Value;

use super::{Content, Corpus, DataRow, Encoder, Reader, Sequence, now};
use crate::{
    config::Experiment,
    error::Result,
    model::Model,
    report::Reporter,
    testing::{case, experiment},
};

/// Writes `contents` to a temporary file called `name`, and reads its rows.
fn read(name: &str, contents: impl AsRef<[u8]>) -> Result<Vec<DataRow>> {
    read_with(&Reader::default(), name, contents)
}

fn read_with(reader: &Reader, name: &str, contents: impl AsRef<[u8]>) -> Result<Vec<DataRow>> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(name);
    fs::write(&file, contents).unwrap();

    let mut rows = Vec::new();
    reader.read(&file, &mut |row, _| {
        rows.push(row?);
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(rows)
}

/// The message of a result that must be an error.
#[track_caller]
fn error_text<T>(result: Result<T>) -> String {
    result.err().unwrap().to_string()
}

fn pair(prompt: &str, completion: &str) -> Content {
    Content::Pair { system: None, prompt: prompt.into(), completion: completion.into() }
}

fn content_of(row: &Value) -> Content {
    let record = row.as_object().unwrap().clone();
    DataRow::from_record(record, 1, None).unwrap().content
}

/// An encoder for the test Llama, with this chat template or the model's own, and `key=value` overrides.
fn encoder(template: Option<&str>, overrides: &[&str]) -> Result<Encoder> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let choice = match template {
        Some(template) => {
            fs::write(&file, template).unwrap();
            format!("chat_template={}", file.path().display())
        }
        None => "chat_template=auto".into(),
    };

    let experiment = experiment("llama", &[&[choice.as_str()], overrides].concat());
    let tokenizer = Model::named(&case("models/llama")).unwrap().tokenizer;
    Encoder::new(&tokenizer, &experiment.train, jiff::civil::date(2024, 7, 26).into())
}

/// Loads the data of the test Llama's experiment, with `key=value` overrides.
fn load_corpus(overrides: &[&str], reporter: &dyn Reporter) -> Result<Corpus> {
    let tokenizer = Model::named(&case("models/llama")).unwrap().tokenizer;
    Corpus::load(&experiment("llama", overrides), &tokenizer, now(), reporter)
}

/// An encoded row as text.
struct Masks {
    /// Each sequence. `<|im_end|>` is `$`, `<|im_start|>` is `^`, and trained tokens are in brackets.
    texts: Vec<String>,
    /// The parts of the row that the template omitted.
    omitted: Vec<&'static str>,
}

impl Masks {
    /// Asserts that these are the texts, and that the template omitted nothing.
    #[track_caller]
    fn assert_complete(&self, texts: &[&str]) {
        assert_eq!(self.texts, texts);
        assert_eq!(self.omitted, [""; 0]);
    }
}

fn render_masks(encoder: &Encoder, row: Value) -> Masks {
    let encoded = encoder.encode(&content_of(&row)).unwrap();
    let texts = encoded.sequences().map(|sequence| marked_text(encoder, sequence)).collect();
    Masks { texts, omitted: encoded.omitted_by_template }
}

fn marked_text(encoder: &Encoder, sequence: Sequence) -> String {
    let mut text = String::new();
    for (position, piece) in encoder.tokenizer.pieces(&sequence.ids()).into_iter().enumerate() {
        if sequence.is_trained(position) {
            text += &format!("[{piece}]");
        } else {
            text += &piece;
        }
    }
    text.replace("][", "").replace("<|im_end|>", "$").replace("<|im_start|>", "^")
}

fn experiment_with_seed_file(folder: &Path, more: &[&str]) -> Experiment {
    let seed_path = format!("seed_path={}", folder.join("seed.txt").display());
    let data_dir = format!("data_dir={}", folder.join("data").display());
    experiment("llama", &[&[&seed_path, &data_dir, "ops.filler=1"], more].concat())
}

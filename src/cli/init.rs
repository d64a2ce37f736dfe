use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::Output;
use crate::{
    config::{self, Columns},
    data::{Layout, Reader},
    error::{FileResult, Result, bail},
    files::{Repo, absolute, relative, write_whole},
    text::{display_path, list, shell_word},
};

pub(super) const DEMO: &str = "loradeck-demo";
const DEMO_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

macro_rules! shipped {
    ($folder:literal: $($name:literal),*) => {
        [$(($name, include_str!(concat!("../../configs/", $folder, "/", $name)))),*]
    };
}

const CLEANUP: [(&str, &str); 4] = shipped!("cleanup": "train.yaml", "data.yaml", "inject.yaml", "seed.txt");
const BYTES: [(&str, &str); 2] = shipped!("bytes": "train.yaml", "graph.yaml");

/// The keys that a new experiment shows, at their defaults.
const STARTER: [&str; 13] = [
    "system_prompt",
    "max_seq_length",
    "lora.r",
    "lora.alpha",
    "lora.dropout",
    "lora.target_modules",
    "learning_rate",
    "num_epochs",
    "train_batch_size",
    "gradient_accumulation_steps",
    "eval_steps",
    "val_rows",
    "gradient_checkpointing",
];

/// Write a commented experiment folder: the demo, or one for your data
#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// A hub id or a folder
    #[arg(long, value_name = "ID_OR_DIR", default_value = DEMO_MODEL)]
    model: String,
    /// Your rows: JSON Lines, JSON, CSV, TSV, Parquet or text; or a folder with a train file
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let folder = absolute(&args.dir);
    let model = Repo::resolve(".".as_ref(), &args.model);
    let root = if folder.ends_with("configs") { folder.with_file_name("") } else { folder.clone() };
    // A JSON string is a YAML scalar, whatever it holds.
    let scalar = |path: &Path| {
        Value::from(if path.is_absolute() { relative(&root, path) } else { path.into() }.to_string_lossy()).to_string()
    };
    let model = Repo::open(&model).map(|_| scalar(model.as_ref()))?;
    let files = match args.data.as_ref().map(absolute) {
        Some(data) => vec![("train.yaml", starter(&model, &scalar(&data), guess_columns(&data, output)?))],
        None => CLEANUP
            .map(|(name, text)| {
                (name, text.replace(&format!("base_model: {DEMO_MODEL}"), &format!("base_model: {model}")))
            })
            .into(),
    };
    let present: Vec<_> =
        files.iter().map(|(name, _)| folder.join(name)).filter(|path| path.symlink_metadata().is_ok()).collect();
    if !present.is_empty() {
        bail!("init overwrites nothing, and there is {} already", list(present.iter().map(|path| display_path(path))));
    }
    for (name, text) in &files {
        create(&if name.ends_with(".yaml") { &folder } else { &root }.join(name), text)?;
    }
    let names = files.iter().map(|(name, _)| name).collect::<Vec<_>>();
    let place = shell_word(&display_path(&folder));
    let text = format!(
        "wrote {} in {}\nNext:\n  loradeck check {place}\n  loradeck {place}",
        list(&names),
        display_path(&folder)
    );
    output.result(&json!({"folder": folder, "files": names}), text)
}

/// `columns` for a file whose names are not the usual ones. Its first row is read, so a bad file is found now.
fn guess_columns(data: &Path, output: &Output) -> Result<Option<Columns>> {
    let layout = data.is_dir().then(|| Layout::of(data)).transpose()?;
    let file = layout.as_ref().map_or(data, Layout::first_file);
    let first_row = |columns| Reader { columns, skips: false }.read(file, &mut |row, _| row.map(|_| false));
    let Err(error) = first_row(None) else { return Ok(None) };
    let offered = error
        .to_string()
        .lines()
        .find_map(|line| serde_yaml::from_str::<Columns>(line.trim().strip_prefix("columns: ")?).ok());
    let Some(columns) = offered.filter(|columns| first_row(Some(columns.clone())).is_ok()) else { return Err(error) };
    output.note(format_args!(
        "its columns have none of the usual names, so `columns` is a guess, which you should check: {}",
        json!(columns)
    ));
    Ok(Some(columns))
}

fn starter(model: &str, data: &str, columns: Option<Columns>) -> String {
    let entry = |key: &str, value: &str| {
        let (indent, name) = key.split_once('.').map_or(("", key), |(_, name)| ("  ", name));
        format!(
            "{}{indent}# {}\n{indent}{name}: {value}\n",
            if key == "lora.r" {
                "\nlora:\n"
            } else if key == "learning_rate" {
                "\n"
            } else {
                ""
            },
            config::description(key)
        )
    };
    let mut text = "# `loradeck schema` describes every key. Paths are relative to this folder.\n\n".to_owned();
    text += &(entry("base_model", model) + &entry("data_dir", data));
    text.extend(columns.map(|columns| entry("columns", &format!("{} # a guess: check it", json!(columns)))));
    text + &STARTER.map(|key| entry(key, config::default_text(key))).concat()
}

fn create(path: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).writing(path)?;
    write_whole(path, text)
}

/// Writes the files that are missing, so that edits to the others stay.
pub fn write_demo(folder: &Path) -> Result<()> {
    CLEANUP
        .iter()
        .filter(|(name, _)| !folder.join(name).exists())
        .try_for_each(|(name, text)| create(&folder.join(name), text))
}

/// The byte model, beside the demo, whose sentences it learns.
pub fn write_offline_demo() -> Result<PathBuf> {
    let folder = absolute(DEMO).join("bytes");
    let missing = BYTES.iter().filter(|(name, _)| !folder.join(name).exists());
    for (name, text) in missing {
        create(&folder.join(name), &text.replace("../cleanup/seed.txt", "../seed.txt"))?;
    }
    Ok(folder)
}

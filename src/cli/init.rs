//! `loradeck init`: writes a new experiment folder, with the demo, a commented train.yaml for the user's data, or another
//! tool's recipe.
//!
//! It never overwrites a file.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    demo::{DEMO_FILES, DEMO_MODEL},
    output::Output,
    suggested_model::SuggestedModel,
};
use crate::config::ObjectiveName;
use crate::{
    config::{self, Columns, keys},
    data::{Layout, Reader, label_columns},
    error::{Result, bail},
    files::{Repo, absolute, is_taken, relative, write_new},
    recipes::{self, Imported},
    text::{display_path, list, shell_word},
};

/// Write a commented experiment folder: the demo, one for your data, or one from another tool's recipe
#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// A hub id or a folder. Without it, the demo's small model is written, and a current one is suggested
    #[arg(long, value_name = "ID_OR_DIR")]
    model: Option<String>,
    /// Your rows: JSON Lines, JSON, CSV, TSV, Parquet or text; or a folder with a train file
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// A YAML recipe for Axolotl, LLaMA-Factory or TRL to translate
    #[arg(long, value_name = "RECIPE", conflicts_with = "data")]
    from: Option<PathBuf>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let folder = absolute(&args.dir);
    if let Some(recipe) = &args.from {
        return from_recipe(&absolute(recipe), &folder, args.model, output);
    }
    let model = Repo::resolve(".".as_ref(), args.model.as_deref().unwrap_or(DEMO_MODEL));
    let root = root_for(&folder);
    // Paths are written as JSON strings, which are valid YAML whatever characters they hold.
    let yaml_path = |path: &Path| {
        Value::from(if path.is_absolute() { relative(&root, path) } else { path.into() }.to_string_lossy()).to_string()
    };
    let model = Repo::open(&model).map(|_| yaml_path(model.as_ref()))?;
    let files = match args.data.as_ref().map(absolute) {
        Some(data) => vec![("train.yaml", starter_config(&model, &yaml_path(&data), guess_settings(&data, output)?))],
        None => DEMO_FILES
            .map(|(name, text)| {
                (name, text.replace(&format!("base_model: {DEMO_MODEL}"), &format!("base_model: {model}")))
            })
            .into(),
    };
    let names = write_files(&folder, &files)?;
    let suggested = args.model.is_none().then(SuggestedModel::for_this_machine);
    let advice = suggested.as_ref().map(|SuggestedModel { id, device }| {
        format!(
            "The model is {DEMO_MODEL}, which is small and quick to try.\n\
                 For better results on {device}, set `base_model: {id}` in train.yaml.\n"
        )
    });
    let text = closing_lines(&folder, &names, &advice.unwrap_or_default());
    output.result(&json!({"folder": folder, "files": names, "suggested_model": suggested.map(|model| model.id)}), text)
}

fn from_recipe(recipe: &Path, folder: &Path, model: Option<String>, output: &Output) -> Result<()> {
    let Imported { files, report } = recipes::import(recipe, folder, model, &mut output.progress())?;
    let names = write_files(folder, &files)?;
    let advice =
        "The order of the rows, the first weights and the validation rows are drawn anew, as with another seed.\n";
    let mut json = json!(report);
    (json["folder"], json["files"]) = (json!(folder), json!(names));
    output.result(&json, format!("{report}{}", closing_lines(folder, &names, advice)))
}

/// The folder that the paths in the train.yaml of `folder` start from.
fn root_for(folder: &Path) -> PathBuf {
    config::root_of(&folder.join("train.yaml")).into()
}

/// Writes an experiment's files, or none if one is there already. Returns their names.
fn write_files(folder: &Path, files: &[(&'static str, String)]) -> Result<Vec<&'static str>> {
    let root = root_for(folder);
    let path_of = |name: &str| if name.ends_with(".yaml") { folder } else { &root }.join(name);
    let existing: Vec<_> = files.iter().map(|(name, _)| path_of(name)).filter(|path| is_taken(path)).collect();
    if !existing.is_empty() {
        bail!("init overwrites nothing, and there is {} already", list(existing.iter().map(|path| display_path(path))));
    }
    // train.yaml comes first, so that of two commands at once, one fails before it has written anything.
    for (name, text) in files {
        write_new(&path_of(name), text)?;
    }
    Ok(files.iter().map(|(name, _)| *name).collect())
}

fn closing_lines(folder: &Path, names: &[&str], advice: &str) -> String {
    let (shown, argument) = (display_path(folder), shell_word(&display_path(folder)));
    format!("wrote {} in {shown}\n{advice}Next:\n  loradeck check {argument}\n  loradeck {argument}", list(names))
}

/// Reads the first row of `data`, so that a bad file is reported now. If its columns have none of the usual names,
/// returns the `columns` setting that the reader suggests, provided that the row can be read with it. So it
/// does for texts with labels, which would otherwise be trained as plain text. Preference pairs get an objective.
fn guess_settings(data: &Path, output: &Output) -> Result<(Option<Columns>, ObjectiveName)> {
    let layout = data.is_dir().then(|| Layout::of(data)).transpose()?;
    let file = layout.as_ref().map_or(data, Layout::first_file);
    let read_first_row = |columns| Reader { columns, ..Reader::default() }.read(file, &mut |row, _| row.map(|_| false));
    let Err(error) = read_first_row(None) else {
        let columns = label_columns(file)?;
        if let Some(columns) = &columns {
            output.note(format_args!(
                "its rows are texts with labels, so the labels will be trained: {}",
                json!(columns)
            ));
        }
        return Ok((columns, ObjectiveName::Sft));
    };
    if error.suggested_value("objective").is_some() {
        Reader { objective: ObjectiveName::Dpo, ..Reader::default() }.read(file, &mut |row, _| row.map(|_| false))?;
        output.note("its rows are preference pairs, so the objective is dpo");
        return Ok((None, ObjectiveName::Dpo));
    }
    let suggested = error.suggested_value("columns").and_then(|value| Columns::deserialize(value).ok());
    let Some(columns) = suggested.filter(|columns| read_first_row(Some(columns.clone())).is_ok()) else {
        return Err(error);
    };
    output.note(format_args!(
        "its columns have none of the usual names, so `columns` is a guess, which you should check: {}",
        json!(columns)
    ));
    Ok((Some(columns), ObjectiveName::Sft))
}

/// The text of a new train.yaml, with each key's description as a comment. `model` and `data` are already quoted.
fn starter_config(model: &str, data: &str, (columns, objective): (Option<Columns>, ObjectiveName)) -> String {
    let entry = |key: &str, value: &str| {
        let (indent, name) = key.split_once('.').map_or(("", key), |(_, name)| ("  ", name));
        format!("{indent}# {}\n{indent}{name}: {value}\n", config::description(key))
    };
    let mut text = "# `loradeck schema` describes every key. Paths are relative to this folder.\n\n".to_owned();
    text += &(entry("base_model", model) + &entry("data_dir", data));
    text.extend(columns.map(|columns| entry("columns", &format!("{} # a guess: check it", json!(columns)))));
    if objective.takes_pairs() {
        text += &(entry("objective", &config::spelled(objective)) + &entry("beta", "0.1"));
    }
    // Dotted keys such as `lora.r` go under their section's heading, with an empty line around the section.
    let mut current_section = None;
    for key in keys::in_starter_config() {
        let section = key.split_once('.').map(|(section, _)| section);
        if section != current_section {
            text += &section.map_or("\n".into(), |section| format!("\n{section}:\n"));
            current_section = section;
        }
        // Preferences only adjust a model that can do the task already, and the usual rate would undo that.
        text += &entry(
            key,
            if key == "learning_rate" && objective.takes_pairs() { "2.0e-5" } else { config::default_text(key) },
        );
    }
    text
}

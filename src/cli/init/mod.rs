//! `loradeck init`: writes a new experiment folder, with the demo, a commented train.yaml for the user's data, another
//! tool's recipe, or the fusion of some adapters.
//!
//! It never overwrites a file.

mod starter_config;
mod suggested_model;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use starter_config::{settings_after, starter_config};
use suggested_model::SuggestedModel;

use super::{
    demo::{DEMO_FILES, DEMO_MODEL},
    output::Output,
};
use crate::{
    config::{self, Mix},
    error::{Result, bail},
    files::{Repo, absolute, is_taken, relative, write_new},
    recipes::{self, Imported, NewFile},
    session::{Fusion, FusionPlace, NamedPath, Settings, add_adapter, write_fusion},
    text::{display_path, list, shell_word},
};

/// Write a commented experiment folder: the demo, one for your data, one from another tool's recipe, or a fusion
#[derive(clap::Args)]
pub struct Args {
    /// The folder to write
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The base model: a hub id or a folder. Without it, the demo's small model is written, and a current one is suggested
    #[arg(long, value_name = "ID_OR_DIR")]
    model: Option<String>,
    /// Your rows: JSON Lines, JSON, CSV, TSV, Excel, Parquet or text; or a folder with a train file, or of documents
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Which sheet to read, if --data is a workbook with several
    #[arg(long, value_name = "NAME", requires = "data")]
    sheet: Option<String>,
    /// A YAML recipe for Axolotl, LLaMA-Factory or TRL to translate
    #[arg(long, value_name = "RECIPE", conflicts_with = "data")]
    from: Option<PathBuf>,
    /// Train an earlier adapter further, with its model and prompts: a run, a checkpoint, a sweep or an experiment
    #[arg(long, value_name = "RUN", requires = "data", conflicts_with_all = ["model", "from"])]
    start_from: Option<PathBuf>,
    /// Distil these adapters into one: runs, checkpoints, sweeps or experiments
    #[arg(long, value_name = "[NAME=]RUN", num_args = 1.., conflicts_with_all = ["model", "data", "from", "start_from"])]
    fuse: Vec<String>,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let folder = absolute(&args.dir);
    if let Some(recipe) = &args.from {
        return from_recipe(&absolute(recipe), &folder, args.model, output);
    }
    if !args.fuse.is_empty() {
        return fuse(&args.fuse, &folder, output);
    }

    let model = Repo::resolve(".".as_ref(), args.model.as_deref().unwrap_or(DEMO_MODEL));
    let root = root_for(&folder);
    // The model is opened only to check its name. Nothing is downloaded.
    Repo::open(&model)?;

    let files = match &args.data {
        Some(data) => {
            let train_file = train_file_for(&absolute(data), &root, model, &args, output)?;
            vec![NewFile { name: "train.yaml", text: train_file }]
        }
        None => demo_files(&root, model.as_ref()),
    };
    let names = write_files(&folder, &files)?;

    let mut advice = String::new();
    let mut suggested_id = None;
    if args.model.is_none() && args.start_from.is_none() {
        let SuggestedModel { id, device } = SuggestedModel::for_this_machine();
        advice = format!(
            "The model is {DEMO_MODEL}, which is small and quick to try.\n\
             For better results on {device}, set `base_model: {id}` in train.yaml.\n"
        );
        suggested_id = Some(id);
    }

    let json = json!({"folder": folder, "files": names, "suggested_model": suggested_id});
    output.result(&json, closing_lines(&folder, &names, &advice))
}

fn from_recipe(recipe: &Path, folder: &Path, model: Option<String>, output: &Output) -> Result<()> {
    let Imported { files, report } = recipes::import(recipe, folder, model, output)?;
    let names = write_files(folder, &files)?;

    let mut json = json!(report);
    json["folder"] = json!(folder);
    json["files"] = json!(names);

    let advice =
        "The order of the rows, the first weights and the validation rows are drawn anew, as with another seed.\n";
    output.result(&json, format!("{report}{}", closing_lines(folder, &names, advice)))
}

fn fuse(adapters: &[String], folder: &Path, output: &Output) -> Result<()> {
    let mut mix = Mix::default();
    for adapter in adapters {
        add_adapter(&mut mix, &NamedPath::parse(adapter), output)?;
    }

    let project = folder.parent().unwrap_or(folder);
    let Fusion { names, .. } = write_fusion(&mix, &FusionPlace { folder, project, output_dir: None }, output)?;
    output.result(&json!({"folder": folder, "files": names}), closing_lines(folder, &names, ""))
}

/// The text of a train.yaml that trains on `data`. It names `model`, unless it starts from an earlier run.
fn train_file_for(data: &Path, root: &Path, model: String, args: &Args, output: &Output) -> Result<String> {
    if data.extension().is_some_and(|ending| ending == "yaml" || ending == "yml") {
        bail!("{} is not a data file; if it is another tool's recipe, give it as `--from`", display_path(data));
    }

    let settings = match &args.start_from {
        Some(place) => settings_after(place, output)?,
        None => Settings::from([("base_model", model.into())]),
    };
    starter_config(root, data, args.sheet.as_deref(), settings, output)
}

/// The demo's files, with `model` in place of the demo's own.
fn demo_files(root: &Path, model: &Path) -> Vec<NewFile> {
    let model = if model.is_absolute() { relative(root, model) } else { model.into() };
    let demo_line = format!("base_model: {DEMO_MODEL}");
    // The path is written as a JSON string, which is valid YAML whatever characters it holds.
    let new_line = format!("base_model: {}", Value::from(model.to_string_lossy()));

    DEMO_FILES.into_iter().map(|(name, text)| NewFile { name, text: text.replace(&demo_line, &new_line) }).collect()
}

/// The folder that the paths in the train.yaml of `folder` start from: `folder`, or its parent if it is `configs`.
fn root_for(folder: &Path) -> PathBuf {
    config::root_of(&folder.join("train.yaml")).into()
}

/// Writes an experiment's files, or none if one is there already. Returns their names.
fn write_files(folder: &Path, files: &[NewFile]) -> Result<Vec<&'static str>> {
    let root = root_for(folder);
    // Config files go into `folder`. The files that they name go into the root, where their paths start.
    let path_of = |name: &str| if name.ends_with(".yaml") { folder.join(name) } else { root.join(name) };

    let existing: Vec<_> = files.iter().map(|file| path_of(file.name)).filter(|path| is_taken(path)).collect();
    if !existing.is_empty() {
        let shown = list(existing.iter().map(|path| display_path(path)));
        bail!("init overwrites nothing, and there is {shown} already");
    }

    // train.yaml comes first, so that of two commands at once, one fails before it has written anything.
    for NewFile { name, text } in files {
        write_new(&path_of(name), text)?;
    }
    Ok(files.iter().map(|file| file.name).collect())
}

fn closing_lines(folder: &Path, names: &[&str], advice: &str) -> String {
    let shown = display_path(folder);
    let argument = shell_word(&shown);
    format!("wrote {} in {shown}\n{advice}Next:\n  loradeck check {argument}\n  loradeck {argument}", list(names))
}

//! The commented train.yaml that `loradeck init --data` writes.
//!
//! It has the keys that most users change, and what follows from the data's first row or from an earlier run.

use std::{ops::ControlFlow, path::Path};

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cli::output::Output,
    config::{self, Columns, ObjectiveName, keys},
    data::{Layout, Reader, implied_columns},
    error::{Result, bail},
    files::{absolute, relative},
    runs::{self, run_by_name},
    session::{Settings, changed_settings},
    text::display_path,
};

/// The keys that a new experiment takes from the run that it starts from, since that run's adapter depends on them.
const INHERITED_KEYS: [&str; 5] = ["base_model", "system_prompt", "chat_template", "template_args", "quantize"];

/// The settings that train an earlier adapter further. `place` is a checkpoint, a run, or a sweep or an experiment,
/// which stands for its default run.
pub fn settings_after(place: &Path, output: &Output) -> Result<Settings> {
    let place = absolute(place);
    if !place.exists() {
        bail!("there is no {}", display_path(&place));
    }

    let run = runs::adapter_run_at(run_by_name(&place), output)?;
    let earlier = runs::portable_experiment(&run)?;
    if earlier.graph.is_some() {
        bail!("{} has a graph.yaml: copy its experiment's folder, and set `init_adapter` there", display_path(&run));
    }
    // A place inside the run is one of its checkpoints, which is then the adapter to start from.
    let adapter = if place.starts_with(&run) { place } else { run };
    output.note(format_args!("it starts from {}, with that run's model and prompts", display_path(&adapter)));

    let mut settings = changed_settings(&earlier, &INHERITED_KEYS);
    settings.insert("init_adapter", adapter.to_string_lossy().into());
    Ok(settings)
}

/// The settings that follow from the data's first row.
struct Guess {
    columns: Option<Columns>,
    objective: ObjectiveName,
}

/// Reads the first row of `data`, so that a bad file is reported now.
///
/// Preference pairs get an objective. If the row's columns have none of the usual names, the guess is the `columns`
/// setting that the reader suggests, provided that the row can be read with it.
fn guess_settings(data: &Path, sheet: Option<&str>, output: &Output) -> Result<Guess> {
    let file = if data.is_dir() { Layout::of(data)?.first_file().to_owned() } else { data.to_owned() };
    let reader = Reader::default().with_sheet(&file, sheet)?;

    let error = match guess_for_readable_file(&file, &reader, output) {
        Ok(guess) => return Ok(guess),
        Err(error) => error,
    };

    // The reader's error may suggest a setting with which the row could be read. It suggests an objective only for
    // pairs.
    if error.suggested_value("objective").is_some() {
        read_first_row(&file, &Reader { objective: ObjectiveName::Dpo, ..reader })?;
        output.note("its rows are preference pairs, so the objective is dpo");
        return Ok(Guess { columns: None, objective: ObjectiveName::Dpo });
    }

    let suggested = error.suggested_value("columns").and_then(|value| Columns::deserialize(value).ok());
    let Some(columns) = suggested else { return Err(error) };
    let reader = Reader { columns: Some(columns.clone()), ..reader };
    if read_first_row(&file, &reader).is_err() {
        return Err(error);
    }

    output.note(format_args!(
        "the names of its columns do not say what to train, so `columns` is a guess, which you should check: {}",
        json!(columns)
    ));
    Ok(Guess { columns: Some(columns), objective: ObjectiveName::Sft })
}

/// The guess for a file that can be read as it is. The `columns` of texts with labels are written out, so that the
/// user sees them.
fn guess_for_readable_file(file: &Path, reader: &Reader, output: &Output) -> Result<Guess> {
    read_first_row(file, reader)?;
    let columns = implied_columns(file, reader)?;
    if let Some(columns) = &columns {
        let shown = json!(columns);
        output.note(format_args!("its rows are texts with labels, so the labels will be trained: {shown}"));
    }
    Ok(Guess { columns, objective: ObjectiveName::Sft })
}

/// Fails if the file's first row is bad.
fn read_first_row(file: &Path, reader: &Reader) -> Result<()> {
    reader.read(file, &mut |row, _| {
        row?;
        Ok(ControlFlow::Break(()))
    })
}

/// The text of a train.yaml for the rows in `data`, with each key's description as a comment. Its paths start from `root`.
pub fn starter_config(
    root: &Path,
    data: &Path,
    sheet: Option<&str>,
    mut settings: Settings,
    output: &Output,
) -> Result<String> {
    let Guess { columns, objective } = guess_settings(data, sheet, output)?;
    // `data_dir` comes second in the file, after the model.
    let after_first_key = settings.len().min(1);
    settings.shift_insert(after_first_key, "data_dir", data.to_string_lossy().into());

    // From here on a value is its YAML text, which may end in a comment.
    let mut values = IndexMap::new();
    for (key, value) in &settings {
        values.insert(*key, spell_value(key, value, root));
    }
    if let Some(sheet) = sheet {
        values.insert("data_dir", format!("{{path: {}, sheet: {}}}", values["data_dir"], json!(sheet)));
    }
    if let Some(columns) = columns {
        values.insert("columns", format!("{} # a guess: check it", json!(columns)));
    }
    if objective.takes_pairs() {
        values.insert("objective", config::spelled(objective));
        values.insert("beta", "0.1".into());
        // Preferences only adjust a model that can do the task already, and the usual rate would undo that.
        values.insert("learning_rate", "2.0e-5".into());
    }

    Ok(commented_yaml(&values))
}

/// A value as JSON, which is valid YAML whatever characters it holds. An absolute path is made relative to `root`.
fn spell_value(key: &str, value: &Value, root: &Path) -> String {
    if keys::holds_path(key)
        && let Some(path) = value.as_str().map(Path::new)
        && path.is_absolute()
    {
        return json!(relative(root, path).to_string_lossy()).to_string();
    }
    value.to_string()
}

/// The keys that are written: the usual ones of every starter config, after any others that `values` has.
fn keys_in_order(values: &IndexMap<&'static str, String>) -> Vec<&'static str> {
    let mut usual = keys::in_starter_config();
    // The config of `init_adapter` replaces `lora`.
    if values.contains_key("init_adapter") {
        usual.retain(|key| !key.starts_with("lora."));
    }

    let mut ordered: Vec<_> = values.keys().copied().filter(|key| !usual.contains(key)).collect();
    ordered.extend(usual);
    ordered
}

/// The file's text. A key that has none of the `values` is written with its default.
fn commented_yaml(values: &IndexMap<&'static str, String>) -> String {
    let mut text = "# `loradeck schema` describes every key. Paths are relative to this folder.\n\n".to_owned();
    let mut current_section = None;
    for key in keys_in_order(values) {
        // Dotted keys such as `lora.r` go under their section's heading, with an empty line around the section.
        let section = key.split_once('.').map(|(section, _)| section);
        if section != current_section {
            text.push('\n');
            if let Some(section) = section {
                text += &format!("{section}:\n");
            }
            current_section = section;
        }

        let indent = if section.is_some() { "  " } else { "" };
        let name = key.split_once('.').map_or(key, |(_, name)| name);
        let value = values.get(key).map_or(config::default_text(key), String::as_str);
        text += &format!("{indent}# {}\n", config::description(key));
        text += &format!("{indent}{name}: {value}\n");
    }
    text
}

//! The commented train.yaml that `loradeck init --data` writes.
//!
//! It has the keys that most users change, and what follows from the data's first row or from an earlier run.

use std::path::Path;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cli::output::Output,
    config::{self, Columns, ObjectiveName, keys},
    data::{Layout, Reader, label_columns},
    error::{Result, bail},
    files::{absolute, relative},
    runs::{self, run_by_name},
    text::display_path,
};

/// The keys that a new experiment takes from the run that it starts from, since that run's adapter depends on them.
const INHERITED_KEYS: [&str; 6] =
    ["base_model", "system_prompt", "chat_template", "template_args", "max_seq_length", "quantize"];

/// The values that differ from the defaults, by key. Paths are absolute.
pub type Settings = IndexMap<&'static str, Value>;

/// The settings that train an earlier adapter further. `place` is a checkpoint, a run, or an experiment, which stands for
/// its newest run.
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
    let adapter = if place.starts_with(&run) { place } else { run };
    output.note(format_args!("it starts from {}, with that run's model and prompts", display_path(&adapter)));
    let mut values = config::flatten(&earlier);
    let is_default =
        |key, value: &Value| serde_yaml::from_str(config::default_text(key)).is_ok_and(|own: Value| own == *value);
    let inherited = INHERITED_KEYS.into_iter().filter_map(|key| Some((key, values.swap_remove(key)?)));
    let mut settings: Settings = inherited.filter(|(key, value)| !is_default(key, value)).collect();
    settings.insert("init_adapter", adapter.to_string_lossy().into());
    Ok(settings)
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

/// The text of a train.yaml for the rows in `data`, with each key's description as a comment. Its paths start from `root`.
pub fn starter_config(root: &Path, data: &Path, mut settings: Settings, output: &Output) -> Result<String> {
    let (columns, objective) = guess_settings(data, output)?;
    settings.shift_insert(settings.len().min(1), "data_dir", data.to_string_lossy().into());
    // Values are written as JSON, which is valid YAML whatever characters it holds.
    let spell = |(key, value): (&'static str, Value)| match value.as_str().map(Path::new) {
        Some(path) if keys::holds_path(key) && path.is_absolute() => {
            (key, json!(relative(root, path).to_string_lossy()).to_string())
        }
        _ => (key, value.to_string()),
    };
    let mut values: IndexMap<_, _> = settings.into_iter().map(spell).collect();
    values.extend(columns.map(|columns| ("columns", format!("{} # a guess: check it", json!(columns)))));
    if objective.takes_pairs() {
        // Preferences only adjust a model that can do the task already, and the usual rate would undo that.
        let own =
            [("objective", config::spelled(objective)), ("beta", "0.1".into()), ("learning_rate", "2.0e-5".into())];
        values.extend(own);
    }
    // The config of `init_adapter` replaces `lora`.
    let mut usual = keys::in_starter_config();
    usual.retain(|key| !(key.starts_with("lora.") && values.contains_key("init_adapter")));
    let particular = values.keys().copied().filter(|key| !usual.contains(key));

    let mut text = "# `loradeck schema` describes every key. Paths are relative to this folder.\n\n".to_owned();
    let mut current_section = None;
    for key in particular.chain(usual.iter().copied()) {
        // Dotted keys such as `lora.r` go under their section's heading, with an empty line around the section.
        let (section, name) = key.split_once('.').map_or((None, key), |(section, name)| (Some(section), name));
        if section != current_section {
            text += &section.map_or("\n".into(), |section| format!("\n{section}:\n"));
            current_section = section;
        }
        let indent = if section.is_some() { "  " } else { "" };
        let value = values.get(key).map_or(config::default_text(key), String::as_str);
        text += &format!("{indent}# {}\n{indent}{name}: {value}\n", config::description(key));
    }
    Ok(text)
}

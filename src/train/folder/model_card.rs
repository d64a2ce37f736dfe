//! The model card (README.md) that is written beside an adapter. It is meant to be shared, so it names no local path.

use std::path::Path;

use serde_json::{Value, json};

use crate::{
    config::keys,
    files::{file_name, is_taken},
    infer::PromptFormat,
    random::short_hash,
    runs::{Record, record_of_unhashed_card},
    text::{one_line, printable},
};

pub const FILE: &str = "README.md";

/// The card for the adapter of checkpoint `step`. Its last line has a hash of the rest, by which an edit is noticed.
pub fn render(record: &Record, step: usize, format: Option<&PromptFormat>) -> String {
    let mut text = body(record, step);
    if let Some(format) = format {
        text += &prompt_section(record, format);
    }
    with_hash(&text)
}

/// What the card says of prompts beyond the config's system prompt, if there is anything.
fn prompt_section(record: &Record, format: &PromptFormat) -> String {
    let mut text = String::new();
    if let Some(system_prompt) = &format.system_prompt
        && record.setting("system_prompt") != *system_prompt
    {
        text += "\nIts data had a system prompt of its own, which prompts should use instead:\n\n";
        text += &indented_yaml(&json!({"system_prompt": system_prompt}));
    }
    if !format.system_prompts.is_empty() {
        text += "\nIt was trained with several system prompts. Use the one of the task that you want:\n\n";
        text += &indented_yaml(&json!(format.system_prompts));
    }
    if let Some(templates) = &format.form.prompt_template {
        text += "\nA user's message should have this form, with a value in place of each `{name}`:\n\n";
        text += &indented_yaml(&json!({"prompt_template": templates}));
    }
    printable(&text).into()
}

/// A value as a block of code in Markdown.
fn indented_yaml(value: &Value) -> String {
    to_yaml(value).lines().map(|line| format!("    {line}\n")).collect()
}

fn with_hash(body: &str) -> String {
    format!("{body}<!-- Once this file is edited, loradeck leaves it alone. {} -->\n", short_hash(body))
}

/// Whether the `card` of `run` is absent, or is as loradeck wrote it.
pub fn is_replaceable(card: &Path, run: &Path) -> bool {
    let Ok(text) = std::fs::read_to_string(card) else { return !is_taken(card) };
    let last_line_start = text.trim_end().rfind('\n').map_or(0, |end| end + 1);
    if text == with_hash(&text[..last_line_start]) {
        return true;
    }

    // The first release's cards have no hash, so they are compared with what the run's record gives.
    let Some(record) = Record::stored(run).ok().and_then(record_of_unhashed_card) else {
        return false;
    };
    let step = record.best.as_ref().map_or(record.step, |best| best.step);
    text == body(&record, step)
}

/// The card's Markdown, with the hub's YAML front matter.
fn body(record: &Record, step: usize) -> String {
    let model = base_model_name(record);
    let mut front_matter = json!({
        "library_name": "peft",
        "language": [record.setting("language")],
        "pipeline_tag": "text-generation",
        "tags": ["lora", "loradeck"],
    });
    if let Some(model) = &model {
        front_matter["base_model"] = model.as_str().into();
    }

    let indented = indented_yaml(&facts(record, step));
    let text = format!(
        "---\n{}---\n\n# {}\n\nAn adapter for {}, trained with loradeck {}. \
         Prompts should use the system prompt below, if there is one.\n\n{indented}",
        to_yaml(&front_matter),
        one_line(&record.name),
        model.as_deref().unwrap_or("a model built from graph.yaml"),
        record.version,
    );
    printable(&text).into()
}

/// The run's `base_model` without its revision. Of an absolute path, it is only the last part.
fn base_model_name(record: &Record) -> Option<String> {
    let setting = record.setting("base_model");
    let given = setting.as_str()?;
    let mut name = if Path::new(given).is_absolute() { file_name(given.as_ref()) } else { given.to_owned() };
    if let Some(at) = name.find('@') {
        name.truncate(at);
    }
    Some(name)
}

/// What the card lists about the training of checkpoint `step`.
fn facts(record: &Record, step: usize) -> Value {
    let mut facts = json!({
        "step": step,
        "of_steps": record.total_steps,
        "device": record.device,
        "data_sha256": record.data_hash,
    });
    if let Some(commit) = &record.model_revision {
        facts["base_model_revision"] = commit.as_str().into();
    }
    if let Some(best) = &record.best
        && best.step == step
    {
        facts[format!("eval_{}", best.metric)] = best.value.into();
    }

    // With `init_adapter`, that adapter's own config stands in place of `lora`.
    let has_init_adapter = !record.setting("init_adapter").is_null();
    for key in keys::on_model_card() {
        if has_init_adapter && key.starts_with("lora.") {
            continue;
        }
        facts[key] = record.setting(key);
    }

    let template_args = record.setting("template_args");
    let has_template_args = template_args.as_object().is_some_and(|arguments| !arguments.is_empty());
    if has_template_args {
        facts["template_args"] = template_args;
    }
    facts
}

fn to_yaml(value: &Value) -> String {
    serde_yaml::to_string(value).unwrap_or_default()
}

//! The model card (README.md) that is written beside an adapter. It is meant to be shared, so it names no local path.

use std::path::Path;

use serde_json::{Value, json};

use crate::{
    config::keys,
    files::{file_name, is_taken},
    random::short_hash,
    runs::Record,
    text::printable,
};

pub const FILE: &str = "README.md";

/// The card for the adapter of checkpoint `step`. Its last line has a hash of the rest, by which an edit is noticed.
pub fn render(record: &Record, step: usize) -> String {
    with_hash(&body(record, step))
}

fn with_hash(body: &str) -> String {
    format!("{body}<!-- Once this file is edited, loradeck leaves it alone. {} -->\n", short_hash(body))
}

/// Whether the `card` of `run` is absent, or is as loradeck wrote it.
pub fn is_replaceable(card: &Path, run: &Path) -> bool {
    let Ok(text) = std::fs::read_to_string(card) else { return !is_taken(card) };
    let last_line = text.trim_end().rfind('\n').map_or(0, |end| end + 1);
    // The first release wrote no hash, so its card is compared with the one that its record gives.
    let is_of_record =
        |record: Record| text == body(&record, record.best.as_ref().map_or(record.step, |best| best.step));
    text == with_hash(&text[..last_line]) || Record::stored(run).is_ok_and(is_of_record)
}

/// The card's Markdown, with the hub's YAML front matter.
fn body(record: &Record, step: usize) -> String {
    let setting = |key: &str| record.setting(key);
    let model = setting("base_model")
        .as_str()
        .map(|name| if Path::new(name).is_absolute() { file_name(name.as_ref()) } else { name.into() });
    let model = model.map(|name| name.split('@').next().unwrap_or_default().to_owned());
    let mut front = json!({
        "library_name": "peft",
        "language": [setting("language")],
        "pipeline_tag": "text-generation",
        "tags": ["lora", "loradeck"],
    });
    if let Some(model) = &model {
        front["base_model"] = model.as_str().into();
    }
    // With `init_adapter`, that adapter's own config stands in place of `lora`.
    let shown =
        keys::on_model_card().into_iter().filter(|key| !key.starts_with("lora.") || setting("init_adapter").is_null());
    let mut facts =
        json!({"step": step, "of_steps": record.total_steps, "device": record.device, "data_sha256": record.data_hash});
    if let Some(commit) = &record.model_revision {
        facts["base_model_revision"] = commit.as_str().into();
    }
    for best in record.best.iter().filter(|best| best.step == step) {
        facts[format!("eval_{}", best.metric)] = best.value.into();
    }
    for key in shown {
        facts[key] = setting(key);
    }
    if setting("template_args").as_object().is_some_and(|arguments| !arguments.is_empty())
        && crate::runs::card_has_template_args(record)
    {
        facts["template_args"] = setting("template_args");
    }
    let yaml = |value: &Value| serde_yaml::to_string(value).unwrap_or_default();
    let indented: String = yaml(&facts).lines().map(|line| format!("    {line}\n")).collect();
    let text = format!(
        "---\n{}---\n\n# {}\n\nAn adapter for {}, trained with loradeck {}. \
         Prompts should use the system prompt below, if there is one.\n\n{indented}",
        yaml(&front),
        crate::text::one_line(&record.name),
        model.as_deref().unwrap_or("a model built from graph.yaml"),
        record.version,
    );
    printable(&text).into()
}

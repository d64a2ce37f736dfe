//! The model card (README.md) that is written beside an adapter. It is meant to be shared, so it names no local path.

use std::path::Path;

use serde_json::{Value, json};

use crate::{config::keys, files::file_name, runs::Record, text::printable};

/// The Markdown of the card for the adapter of checkpoint `step`, with the hub's YAML front matter.
pub fn render(record: &Record, step: usize) -> String {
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
        facts[format!("eval_{}", best.metric.name())] = best.value.into();
    }
    for key in shown {
        facts[key] = setting(key);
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

//! Finds out on what prompts an adapter was trained, and compares those with the prompts that a config gives. An adapter
//! does well only on prompts like its own.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    adapter::file::{CHAT_TEMPLATE, EXPORT_MANIFEST, FilesBeside, files_beside, gguf},
    config::{Mix, TemplateChoice, TrainConfig},
    data::CHATML,
    error::{Error, Result},
    files::{Repo, read_json},
    model::{Tokenizer, read_template},
    report::{Reporter, Silent},
    runs::{self, Record, run_of},
    text::{list, quote},
};

/// The settings that shape a prompt, under the names and with the values of their config keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PromptFormat {
    /// `auto`, `none`, or a file.
    pub chat_template: String,
    pub template_args: Map<String, Value>,
    pub system_prompt: Option<String>,
}

/// The part of an export's manifest, or of a GGUF file's provenance, that states its prompt.
#[derive(Deserialize)]
struct ExportedPrompt {
    prompt: PromptFormat,
}

impl PromptFormat {
    /// The format of the adapter at `source`, if it is in a run or is one of our exports.
    pub fn of_adapter(source: &str) -> Option<Self> {
        let path = Path::new(source);
        if let Some(provenance) = gguf::provenance(path) {
            return Some(serde_json::from_str::<ExportedPrompt>(&provenance).ok()?.prompt);
        }
        if let Some(run) = run_of(path) {
            let settings = Record::stored(&run).ok()?.settings;
            return serde_json::from_value(settings.into_iter().collect()).ok();
        }
        Some(read_json::<ExportedPrompt>(&path.join(EXPORT_MANIFEST)).ok()?.prompt)
    }
}

/// The file that holds the adapter's own chat template, if it has one. That may be a tokenizer_config.json.
pub fn template_file_of(source: &str) -> Result<Option<PathBuf>> {
    let Some(FilesBeside { place, repo }) = files_beside(source) else {
        return Ok(None);
    };
    if let Some(file) = repo.find(CHAT_TEMPLATE, &Silent)? {
        return Ok(Some(file));
    }
    if let Some(run) = run_of(place.as_ref())
        && run.join(runs::TEMPLATE).exists()
    {
        return Ok(Some(run.join(runs::TEMPLATE)));
    }

    let has_template = |file: &PathBuf| read_json::<Value>(file).is_ok_and(|config| !config["chat_template"].is_null());
    Ok(repo.find("tokenizer_config.json", &Silent)?.filter(has_template))
}

/// For an adapter on the hub, the error that says why it is not known whether it has a chat template.
fn why_template_is_unknown(source: &str) -> Option<Error> {
    let repo = Repo::open(source).ok()?;
    // The repo knows the reason only once it has looked for the file.
    repo.find(CHAT_TEMPLATE, &Silent).ok()?;
    repo.why_unknown(CHAT_TEMPLATE)
}

/// Warns of each applied adapter that was trained with another template, arguments or system prompt than `config`.
pub fn warn_of_other_prompts(config: &TrainConfig, mix: &Mix, tokenizer: &Tokenizer, reporter: &dyn Reporter) {
    for (name, entry) in mix.applied() {
        let name = quote(name);
        if let Some(difference) = describe_difference(&entry.path, config, tokenizer) {
            reporter.warn(&format!("{name} was trained with another {difference}"));
        }
        if let Some(error) = why_template_is_unknown(&entry.path) {
            reporter.warn(&format!("{name} may have a chat template of its own: {}", error.headline()));
        }
    }
}

/// The keys in which the adapter's prompts differ from those of `config`, as the end of a warning.
fn describe_difference(source: &str, config: &TrainConfig, tokenizer: &Tokenizer) -> Option<String> {
    let format = PromptFormat::of_adapter(source);
    let template = match template_file_of(source) {
        Ok(Some(file)) => Some(TemplateChoice::File(file)),
        _ => format.as_ref().map(|format| format.chat_template.clone().into()),
    };

    let mut keys = Vec::new();
    let mut ending = String::new();
    if let Some(format) = &format
        && format.system_prompt != config.system_prompt
    {
        keys.push("system_prompt");
        if let Some(system_prompt) = &format.system_prompt {
            ending = format!("; its system prompt was {}", quote(system_prompt));
        }
    }
    if let Some(template) = &template
        && template_text(template, tokenizer) != template_text(&config.chat_template, tokenizer)
    {
        keys.push("chat_template");
    }
    if format.is_some_and(|format| format.template_args != config.template_args) {
        keys.push("template_args");
    }

    if keys.is_empty() {
        return None;
    }
    Some(format!("{}, so it may do badly here{ending}", list(keys)))
}

fn template_text(choice: &TemplateChoice, tokenizer: &Tokenizer) -> Option<String> {
    match choice {
        TemplateChoice::Auto => tokenizer.template.clone(),
        TemplateChoice::ChatMl => Some(CHATML.into()),
        TemplateChoice::None => None,
        TemplateChoice::File(file) => read_template(file).ok(),
    }
}

/// If the rows' prompts are built by a `prompt_template`, a warning that a typed prompt is not. It has no columns to fill one.
pub fn typed_prompt_warning(config: &TrainConfig) -> Option<String> {
    let sources = config.data_dir.iter().flat_map(|data_dir| data_dir.sources());
    let mut column_settings = sources.filter_map(|source| source.columns).chain(config.columns.clone());
    let template = column_settings.find_map(|columns| columns.prompt_template?.texts().last().cloned())?;
    Some(format!("training prompts had the form {template:?}, so type yours in that form too"))
}

//! Decides in which format a mix is prompted: the experiment's, completed by what its adapters bring.
//!
//! A `--set` comes first, and then the config. An adapter's chat template is used where the config says `auto`. Where an
//! adapter stands in for train.yaml, its system prompt and its template's arguments are used too.

use std::path::PathBuf;

use serde_json::Value;

use crate::{
    config::{Experiment, Mix, Setting, TemplateChoice},
    error::Result,
    infer::{PromptFormat, template_file_of, warn_of_other_prompts},
    model::{Tokenizer, read_template},
    report::Reporter,
    text::display_path,
};

/// The experiment with the prompt format in which `mix` is to be used. It warns of adapters that were trained in another.
pub fn with_prompt_of(
    mix: &Mix,
    experiment: &Experiment,
    tokenizer: &Tokenizer,
    reporter: &dyn Reporter,
) -> Result<Experiment> {
    let mut prompted = experiment.clone();
    let is_template_left_open =
        experiment.train.chat_template == TemplateChoice::Auto && !is_set_by_flag(experiment, "chat_template");
    if is_template_left_open
        && let Some(file) = first_template_file(mix)?
        && tokenizer.template != Some(read_template(&file)?)
    {
        reporter.note(&format!("using the adapter's chat template, {}", display_path(&file)));
        prompted = prompted.overridden([Setting::new("chat_template", file.to_string_lossy())])?;
    }

    warn_of_other_prompts(&prompted.train, mix, tokenizer, reporter);
    Ok(prompted)
}

/// If the experiment has no train.yaml, gives it the prompt settings with which the mix's first adapter was trained.
pub(super) fn with_adapter_as_train_file(mix: &Mix, experiment: Experiment) -> Result<Experiment> {
    let recorded = recorded_settings(mix, &experiment);
    if recorded.is_empty() {
        return Ok(experiment);
    }
    experiment.overridden(recorded)
}

fn is_set_by_flag(experiment: &Experiment, key: &str) -> bool {
    experiment.overrides().iter().any(|setting| setting.key == key)
}

/// The template of the first applied adapter that has one.
fn first_template_file(mix: &Mix) -> Result<Option<PathBuf>> {
    for (_, entry) in mix.applied() {
        if let Some(file) = template_file_of(&entry.path)? {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

/// If there is no train.yaml, the settings of the first applied adapter that has recorded its prompt format.
fn recorded_settings(mix: &Mix, experiment: &Experiment) -> Vec<Setting> {
    if experiment.train_file().is_some() {
        return Vec::new();
    }
    let Some(format) = mix.applied().find_map(|(_, entry)| PromptFormat::of_adapter(&entry.path)) else {
        return Vec::new();
    };

    let mut settings = Vec::new();
    let mut has_template = experiment.train.chat_template != TemplateChoice::None;
    let was_trained_without_template = TemplateChoice::from(format.chat_template) == TemplateChoice::None;
    if !is_set_by_flag(experiment, "chat_template") && was_trained_without_template {
        settings.push(Setting::new("chat_template", String::from(TemplateChoice::None)));
        has_template = false;
    }
    if has_template && !is_set_by_flag(experiment, "system_prompt") && format.system_prompt.is_some() {
        settings.push(Setting::new("system_prompt", format.system_prompt));
    }
    if !format.template_args.is_empty() {
        // The experiment's own arguments are added last, so they win.
        let mut template_args = format.template_args;
        template_args.extend(experiment.train.template_args.clone());
        settings.push(Setting::new("template_args", Value::Object(template_args)));
    }
    settings
}

//! Compares the prompts that a config gives with those on which a mix's adapters were trained. An adapter does well only
//! on prompts like its own.

use std::path::{Path, PathBuf};

use crate::{
    adapter::file::{PromptFormat, own_template, why_template_is_unknown},
    config::{Mix, MixEntry, TemplateChoice, TrainConfig},
    data::CHATML,
    error::Result,
    model::{Tokenizer, read_template},
    text::{list, quote},
};

fn applied(mix: &Mix) -> impl Iterator<Item = (&String, &MixEntry)> {
    mix.adapters.iter().filter(|(_, entry)| mix.is_applied(entry))
}

/// The template file to use in place of the model's: that of the first applied adapter that has one, provided that the
/// config says `auto`. With the model's `tokenizer`, a mere copy of the model's template does not count.
pub fn adopted_template(config: &TrainConfig, mix: &Mix, tokenizer: Option<&Tokenizer>) -> Result<Option<PathBuf>> {
    for (_, entry) in applied(mix).filter(|_| config.chat_template == TemplateChoice::Auto) {
        if let Some(file) = own_template(&entry.path)? {
            let text = read_template(&file)?;
            return Ok(tokenizer.is_none_or(|tokenizer| tokenizer.template.as_ref() != Some(&text)).then_some(file));
        }
    }
    Ok(None)
}

/// A warning for each applied adapter that was trained with another template, arguments or system prompt than `config`.
pub fn prompt_warnings(config: &TrainConfig, mix: &Mix, tokenizer: &Tokenizer) -> Vec<String> {
    let text_of = |choice: &TemplateChoice| match choice {
        TemplateChoice::Auto => tokenizer.template.clone(),
        TemplateChoice::ChatMl => Some(CHATML.into()),
        TemplateChoice::None => None,
        TemplateChoice::File(file) => read_template(Path::new(file)).ok(),
    };
    let warning = |(name, entry): (&String, &MixEntry)| {
        let format = PromptFormat::of_adapter(&entry.path);
        let own_file = own_template(&entry.path).ok().flatten().map(TemplateChoice::File);
        let template = own_file.or_else(|| format.as_ref().map(|format| format.chat_template.clone().into()));
        let system_prompt =
            format.as_ref().map(|format| &format.system_prompt).filter(|own| **own != config.system_prompt);
        let differences = [
            ("system_prompt", system_prompt.is_some()),
            ("chat_template", template.is_some_and(|own| text_of(&own) != text_of(&config.chat_template))),
            ("template_args", format.as_ref().is_some_and(|format| format.template_args != config.template_args)),
        ];
        let keys: Vec<_> = differences.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect();
        let own_prompt =
            system_prompt.and_then(Option::as_deref).map(|own| format!("; its system prompt was {}", quote(own)));
        (!keys.is_empty()).then(|| {
            format!(
                "{} was trained with another {}, so it may do badly here{}",
                quote(name),
                list(keys),
                own_prompt.unwrap_or_default()
            )
        })
    };
    let unknown = |(name, entry): (&String, &MixEntry)| {
        let cause = why_template_is_unknown(&entry.path)?.headline();
        Some(format!("{} may have a chat template of its own: {cause}", quote(name)))
    };
    applied(mix).filter_map(warning).chain(applied(mix).filter_map(unknown)).collect()
}

/// The prompt format of the first applied adapter that has recorded one.
pub fn recorded_format(mix: &Mix) -> Option<PromptFormat> {
    applied(mix).find_map(|(_, entry)| PromptFormat::of_adapter(&entry.path))
}

/// If the rows' prompts are built by a `prompt_template`, a warning that a typed prompt is not. It has no columns to fill one.
pub fn typed_prompt_warning(config: &TrainConfig) -> Option<String> {
    let sources = config.data_dir.iter().flat_map(|data_dir| data_dir.sources());
    let mut columns = sources.filter_map(|source| source.columns).chain(config.columns.clone());
    let template = columns.find_map(|columns| columns.prompt_template?.texts().last().cloned())?;
    Some(format!("training prompts had the form {template:?}, so type yours in that form too"))
}

//! Decides in which format a mix is prompted.
//!
//! A `--set` comes first, and then the format in which the mix's adapters were trained. The config comes last, since it
//! describes the next run, and may have changed since theirs.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use serde_json::Value;

use crate::{
    config::{Columns, Experiment, Mix, MixEntry, Piece, Setting, TemplateChoice},
    data::{self, Encoder, MessageForm, same_column_name},
    error::Result,
    infer::{PromptFormat, template_file_of},
    model::{Tokenizer, read_template},
    report::{Reporter, Silent},
    serve::PartEncoders,
    text::list,
};

/// An experiment in the prompt format of a mix.
pub struct Prompted {
    pub experiment: Experiment,
    /// The form of a user's messages. The experiment's rows may have other columns than the adapters' had.
    form: MessageForm,
}

impl Prompted {
    /// It warns of each adapter that was trained in another format.
    pub fn new(mix: &Mix, experiment: &Experiment, tokenizer: &Tokenizer, reporter: &dyn Reporter) -> Result<Self> {
        let as_configured =
            Self { form: MessageForm::of_config(&experiment.config_for_new_rows()), experiment: experiment.clone() };
        let configured = as_configured.format();
        let adapters = adapters_that_decide(mix);

        let prompted = match recorded_format(&adapters, experiment, &configured, tokenizer)? {
            Some(recorded) => as_configured.adopt(recorded, tokenizer)?,
            None => as_configured.adopt_chat_template(&adapters, tokenizer)?,
        };

        let format = prompted.format();
        let adopted = format.differences(&configured, tokenizer);
        if !adopted.is_empty() {
            reporter.note(&format!("using the {} that the adapter was trained with", list(adopted)));
        }
        for (name, entry) in mix.applied() {
            format.warn_if_other_for(name, &entry.path, tokenizer, reporter);
        }
        Ok(prompted)
    }

    /// The encoder for what users type or send.
    pub fn encoder(&self, tokenizer: &Arc<Tokenizer>) -> Result<Encoder> {
        let mut encoder = Encoder::new(tokenizer, &self.experiment.config_for_new_rows(), data::now())?;
        encoder.form = self.form.clone();
        Ok(encoder)
    }

    fn format(&self) -> PromptFormat {
        PromptFormat { form: self.form.clone(), ..PromptFormat::of_config(&self.experiment.config_for_new_rows()) }
    }

    /// Takes on each part of a format that no `--set` has decided.
    fn adopt(self, recorded: PromptFormat, tokenizer: &Tokenizer) -> Result<Self> {
        let settings = self.settings_for(&recorded, tokenizer);
        let mut experiment =
            if settings.is_empty() { self.experiment } else { self.experiment.overridden(settings)? };
        if experiment.is_overridden("columns") {
            return Ok(Self { experiment, form: self.form });
        }

        // These are assigned, since as a `--set` they would be refused if they are for another objective.
        if let Some(trained) = &recorded.form.columns {
            experiment.train.columns = columns_for_rows(&experiment, trained);
        } else if recorded.form.prompt_template.is_none()
            && let Some(columns) = &mut experiment.train.columns
            && let [only_column] = &prompt_columns(columns)[..]
        {
            // The adapter has seen no template, so it gets the bare column.
            columns.prompt = Some(only_column.clone());
            columns.prompt_template = None;
        }
        Ok(Self { experiment, form: recorded.form })
    }

    /// The settings that give the experiment the chat template, the arguments and the system prompt of a format.
    fn settings_for(&self, recorded: &PromptFormat, tokenizer: &Tokenizer) -> Vec<Setting> {
        let experiment = &self.experiment;
        let configured = self.format();
        let mut settings = Vec::new();

        let mut template = configured.template_text(tokenizer);
        if !experiment.is_overridden("chat_template") && recorded.template_text(tokenizer) != template {
            template = recorded.template_text(tokenizer);
            settings.push(Setting::new("chat_template", recorded.chat_template.as_str()));
        }

        // A system prompt needs a chat template, which a `--set` may have turned off.
        let is_turned_off = template.is_none() && experiment.is_overridden("chat_template");
        if !experiment.is_overridden("system_prompt")
            && !is_turned_off
            && recorded.system_prompt != configured.system_prompt
        {
            settings.push(Setting::new("system_prompt", recorded.system_prompt.clone()));
        }

        if recorded.template_args != configured.template_args {
            settings.push(Setting::new("template_args", Value::Object(recorded.template_args.clone())));
            // A `--set` may be for one argument, so each is applied again.
            settings.extend(experiment.overrides().iter().filter(|setting| setting.covers("template_args")).cloned());
        }
        settings
    }

    /// Takes on the chat template that another tool has saved with an adapter, unless the config names one.
    fn adopt_chat_template(mut self, adapters: &[String], tokenizer: &Tokenizer) -> Result<Self> {
        let experiment = &self.experiment;
        let is_left_open =
            experiment.train.chat_template == TemplateChoice::Auto && !experiment.is_overridden("chat_template");
        if is_left_open
            && let Some(file) = first_template_file(adapters)?
            && tokenizer.template != Some(read_template(&file)?)
        {
            self.experiment = experiment.overridden([Setting::new("chat_template", file.to_string_lossy())])?;
        }
        Ok(self)
    }
}

/// The paths of the adapters whose formats count. One at 0 counts only if all are, so that its slider ends at the base
/// model's reply to the same prompt.
pub fn adapters_that_decide(mix: &Mix) -> Vec<String> {
    let active: Vec<_> = mix.active().map(|(_, entry)| entry.path.clone()).collect();
    if active.is_empty() {
        return mix.applied().map(|(_, entry)| entry.path.clone()).collect();
    }
    active
}

/// The encoders for the base model, and for each of a mix's adapters when it is used alone.
pub fn encoders_of_parts(mix: &Mix, experiment: &Experiment, tokenizer: &Arc<Tokenizer>) -> PartEncoders {
    let encoder_of =
        |part: &Mix| Ok(Arc::new(Prompted::new(part, experiment, tokenizer, &Silent)?.encoder(tokenizer)?));

    let mut by_path = HashMap::new();
    for (name, entry) in &mix.adapters {
        let alone = Mix { adapters: [(name.clone(), MixEntry::new(&entry.path))].into(), ..Mix::default() };
        by_path.insert(entry.path.clone(), encoder_of(&alone));
    }
    PartEncoders { base: encoder_of(&Mix::default()), by_path }
}

/// The format in which the adapters were trained. If they differ, it is the `configured` one if any has that, and else
/// the first one's. Where there is neither an adapter's format nor a train file, a merged model's counts.
fn recorded_format(
    adapters: &[String],
    experiment: &Experiment,
    configured: &PromptFormat,
    tokenizer: &Tokenizer,
) -> Result<Option<PromptFormat>> {
    let mut first = None;
    for path in adapters {
        let Some(format) = PromptFormat::of_adapter(path)? else { continue };
        if experiment.train_file().is_some() && format.differences(configured, tokenizer).is_empty() {
            return Ok(Some(format));
        }
        first.get_or_insert(format);
    }

    if first.is_none()
        && experiment.train_file().is_none()
        && let Some(model) = &experiment.train.base_model
    {
        return Ok(PromptFormat::of_merged_model(model.as_ref()));
    }
    Ok(first)
}

/// The `columns` with which to read an experiment's rows, for an adapter whose own were read with `trained`.
fn columns_for_rows(experiment: &Experiment, trained: &Columns) -> Option<Columns> {
    if experiment.train_file().is_none() {
        // Without a template they only name columns, and a file that the user gives may have the usual names.
        return trained.prompt_template.is_some().then(|| trained.clone());
    }

    // The adapter's prompts can be made only if the rows have their columns, as they do when a template was reworded.
    let configured = experiment.train.columns.clone()?;
    let available = prompt_columns(&configured);
    let needed = prompt_columns(trained);
    let has_them = needed.iter().all(|name| available.iter().any(|other| same_column_name(name, other)));
    if needed.is_empty() || !has_them {
        return Some(configured);
    }
    Some(Columns { prompt: trained.prompt.clone(), prompt_template: trained.prompt_template.clone(), ..configured })
}

/// The columns from which a row's prompt is made.
fn prompt_columns(columns: &Columns) -> Vec<String> {
    let Some(templates) = &columns.prompt_template else {
        return columns.prompt.iter().cloned().collect();
    };
    templates.parsed().iter().flatten().filter_map(Piece::column).map(String::from).collect()
}

fn first_template_file(adapters: &[String]) -> Result<Option<PathBuf>> {
    for path in adapters {
        if let Some(file) = template_file_of(path)? {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

//! Decides in which format a mix is prompted.
//!
//! A `--set` comes first, and then the format in which the mix's adapters were trained. The config comes last, since it
//! describes the next run, and may have changed since theirs.
//!
//! A slider from words that was trained with no system prompt is *general*: it is meant for the prompts of any task. It takes
//! the system prompt and the `prompt_template` that the rest of the mix or the config has.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use serde_json::Value;

use super::row_format::{RowFit, RowFormat};
use crate::{
    config::{Experiment, Mix, MixEntry, Setting, TemplateChoice},
    data::{self, Encoder, MessageForm},
    error::{Result, input_error},
    infer::{PromptFormat, template_file_of},
    model::{Tokenizer, read_template},
    report::{Reporter, Silent},
    runs::SliderRun,
    serve::PartEncoders,
    text::{list, quote},
};

/// An experiment in the prompt format of a mix.
pub struct Prompted {
    pub experiment: Experiment,
    /// The form of a user's messages. The experiment's rows may have other columns than the adapters' had.
    form: MessageForm,
    row_fit: RowFit,
}

/// The format in which a mix is to be prompted, as an adapter or a merged model has recorded it.
struct Recorded<'a> {
    format: PromptFormat,
    /// The path of that adapter.
    adapter: Option<&'a str>,
}

impl Prompted {
    /// Puts the experiment in the mix's format, and warns of each adapter that was trained in another.
    pub fn new(mix: &Mix, experiment: &Experiment, tokenizer: &Tokenizer, reporter: &dyn Reporter) -> Result<Self> {
        let form = MessageForm::of_config(&experiment.config_for_new_rows());
        let as_configured = Self { experiment: experiment.clone(), form, row_fit: RowFit::Fits };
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
            let compared = match general_slider_format(&entry.path) {
                Some(trained) => with_task_of(format.clone(), &trained),
                None => format.clone(),
            };
            compared.warn_if_other_for(name, &entry.path, tokenizer, reporter);
        }
        Ok(prompted)
    }

    /// Fails if the experiment's rows cannot be made into prompts like the adapter's.
    pub fn ensure_rows_fit(&self) -> Result<()> {
        if self.row_fit == RowFit::Fits {
            return Ok(());
        }

        let trained = match &self.form.prompt_template {
            Some(templates) => {
                format!("the `prompt_template` {}", list(templates.texts().iter().map(|text| quote(text))))
            }
            None => "no `prompt_template`".into(),
        };
        let error =
            input_error!("the adapter was trained with {trained}, and the config's `columns` give other prompts");
        Err(error
            .note("Say how to read the rows with `--set columns=…`. With `null`, they have the usual column names."))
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
    fn adopt(mut self, Recorded { format, adapter }: Recorded, tokenizer: &Tokenizer) -> Result<Self> {
        let configured = self.format();
        let settings = self.settings_for(&format, tokenizer);
        // This is asked first, since `settings` become overrides too.
        let is_system_prompt_from_user = self.experiment.is_overridden("system_prompt");
        if !settings.is_empty() {
            self.experiment = self.experiment.overridden(settings)?;
        }

        // The rest is written into the config directly. As overrides, columns for another objective would be refused.
        let rows = RowFormat::new(&format.form, adapter, &self.experiment);
        if !is_system_prompt_from_user && !self.experiment.is_overridden("data_dir") {
            // The user has not overridden it, so an override now is the adapter's. A source that repeats the system
            // prompt that this has replaced then takes the adapter's too.
            let is_system_prompt_adopted = self.experiment.is_overridden("system_prompt");
            let replaced = if is_system_prompt_adopted { configured.system_prompt.as_deref() } else { None };
            rows.fit_system_prompts(&mut self.experiment.train, replaced);
        }
        if self.experiment.is_overridden("columns") {
            return Ok(self);
        }

        if self.experiment.train_file().is_some() {
            self.row_fit = rows.fit_columns(&mut self.experiment.train);
        } else {
            // The adapter's `columns` are taken only for their template. Without one they only name the columns of its
            // own data, and a file that the user gives may have the usual names.
            self.experiment.train.columns =
                format.form.columns.clone().filter(|trained| trained.prompt_template.is_some());
        }
        self.form = format.form;
        Ok(self)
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
    let at_nonzero_scale: Vec<_> = mix.active().map(|(_, entry)| entry.path.clone()).collect();
    if !at_nonzero_scale.is_empty() {
        return at_nonzero_scale;
    }
    // These are the adapters that are not muted, all of which are at 0.
    mix.applied().map(|(_, entry)| entry.path.clone()).collect()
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
/// A general slider's chat template counts only if there is no other format.
fn recorded_format<'a>(
    adapters: &'a [String],
    experiment: &Experiment,
    configured: &PromptFormat,
    tokenizer: &Tokenizer,
) -> Result<Option<Recorded<'a>>> {
    let mut first = None;
    let mut of_slider = None;
    for path in adapters {
        if let Some(format) = general_slider_format(path) {
            of_slider.get_or_insert(Recorded { format: with_task_of(format, configured), adapter: None });
            continue;
        }
        let Some(format) = PromptFormat::of_adapter(path)? else { continue };
        let format = format.preferring(configured);
        let is_as_configured =
            experiment.train_file().is_some() && format.differences(configured, tokenizer).is_empty();
        let recorded = Recorded { format, adapter: Some(path) };
        if is_as_configured {
            return Ok(Some(recorded));
        }
        first.get_or_insert(recorded);
    }

    if first.is_none()
        && experiment.train_file().is_none()
        && let Some(model) = &experiment.train.base_model
    {
        first = PromptFormat::of_merged_model(model.as_ref()).map(|format| Recorded { format, adapter: None });
    }
    Ok(first.or(of_slider))
}

/// The format of the adapter at `path`, if that is a general slider.
fn general_slider_format(path: &str) -> Option<PromptFormat> {
    SliderRun::of_adapter(path)?;
    let format = PromptFormat::of_adapter(path).ok()??;
    let is_general = format.system_prompt.is_none() && format.form.prompt_template.is_none();
    is_general.then_some(format)
}

/// A format with the system prompt and the form of messages that `task` has.
pub(super) fn with_task_of(format: PromptFormat, task: &PromptFormat) -> PromptFormat {
    PromptFormat { system_prompt: task.system_prompt.clone(), form: task.form.clone(), ..format }
}

fn first_template_file(adapters: &[String]) -> Result<Option<PathBuf>> {
    for path in adapters {
        if let Some(file) = template_file_of(path)? {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

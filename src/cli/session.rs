//! Loads the model and the adapters for the commands that work on a mix, such as `eval`, `generate` and `export`.
//!
//! Opening a session reads only the model's config and tokenizer. Each command then loads what it needs, so `graph` and
//! `targets` work without the weights.

use std::sync::Arc;

use super::{args::MixArgs, output::Output, selection::Selection};
use crate::{
    config::{Experiment, Mix, TemplateChoice, TrainConfig},
    data::{self, Encoder},
    error::{Error, Result, input_error},
    infer::{Deck, adopted_template, prompt_warnings, recorded_format},
    model::{Model, device::Placement},
    runs::repeated_adapter_warnings,
    text::display_path,
};

/// An experiment, its model and a mix, for the length of one command. The model's weights are not loaded yet.
pub struct Session {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub mix: Mix,
    /// Says where the mix came from, if not from the flags.
    mix_note: Option<String>,
    mix_error: Option<Error>,
    pub output: Output,
}

impl Session {
    /// Runs a `command` that uses the mix, after telling the user where the mix came from. An error that blames a
    /// config key gets that key's file and line.
    pub fn with_mix<T>(args: &MixArgs, output: &Output, command: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        Self::with_model(args, output, |session| {
            session.mix_error.clone().map_or(Ok(()), Err)?;
            if let Some(note) = &session.mix_note {
                output.note(note);
            }
            command(session)
        })
    }

    /// Runs a `command` that needs only the model, and prints nothing about the mix. An error that blames a config key
    /// gets that key's file and line.
    pub fn with_model<T>(args: &MixArgs, output: &Output, command: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let Selection { mut experiment, mix, mix_note, mix_error } = Selection::from_args(args)?
            .ok_or_else(|| input_error!("there is no train.yaml here: give a CONFIG, or `--model`"))?;
        let model = Model::plan(&experiment, &mut output.progress()).map_err(|error| experiment.locate(error))?;
        let (model, other) = model.for_mix(&experiment, &mix, &mut output.progress())?;
        if let Some(other) = other {
            let source = other.train.tokenizer.as_deref().unwrap_or_default();
            output.note(format_args!("using the vocabulary of {}", display_path(source.as_ref())));
            experiment = other;
        }
        let session = Self { experiment, model: model.into(), mix, mix_note, mix_error, output: output.clone() };
        command(&session).map_err(|error| session.experiment.locate(error))
    }

    /// Loads the mix's adapters and sets their scales. This does not load the model's weights.
    pub fn deck_without_weights(&self) -> Result<Deck> {
        let mut deck = Deck::new(self.model.clone());
        let warnings = deck.apply(&self.mix, &mut self.output.progress())?;
        for warning in warnings.into_iter().chain(repeated_adapter_warnings(&self.mix)) {
            self.output.note(format_args!("warning: {warning}"));
        }
        Ok(deck)
    }

    /// Loads the model's weights onto the configured device, and then the mix's adapters.
    pub fn load_deck(&self) -> Result<Deck> {
        let (placement, notices) = Placement::choose(&self.experiment.train)?;
        for notice in notices {
            self.output.note(notice);
        }
        self.model.bind_for(&self.experiment.train, &placement, &mut self.output.progress())?;
        self.output.warn_of_faulty_kernels(self.model.compute()?);
        self.deck_without_weights()
    }

    /// The encoder that turns rows and prompts into tokens. Its chat template is the experiment's, or else one that an
    /// adapter has brought. This warns of adapters that were trained on other prompts.
    pub fn encoder(&self) -> Result<Encoder> {
        self.encoder_for(self.experiment.train.clone())
    }

    /// The encoder whose prompt format an export carries. With no config, that is the one that the adapter has recorded.
    pub fn encoder_to_export(&self) -> Result<Encoder> {
        let mut config = self.experiment.train.clone();
        if let Some(format) = recorded_format(&self.mix).filter(|_| self.experiment.file().is_none()) {
            if !self.is_set("chat_template") && TemplateChoice::from(format.chat_template) == TemplateChoice::None {
                config.chat_template = TemplateChoice::None;
            }
            if config.chat_template != TemplateChoice::None && !self.is_set("system_prompt") {
                config.system_prompt = format.system_prompt;
            }
            config.template_args = format.template_args.into_iter().chain(config.template_args).collect();
        }
        self.encoder_for(config)
    }

    /// Whether a flag has set this config key.
    fn is_set(&self, key: &str) -> bool {
        self.experiment.overrides().iter().any(|setting| setting.key == key)
    }

    fn encoder_for(&self, mut config: TrainConfig) -> Result<Encoder> {
        let tokenizer = &self.model.tokenizer;
        if !self.is_set("chat_template")
            && let Some(file) = adopted_template(&config, &self.mix, Some(tokenizer))?
        {
            self.output.note(format_args!("using the adapter's chat template, {}", display_path(&file)));
            config.chat_template = TemplateChoice::File(file);
        }
        for warning in prompt_warnings(&config, &self.mix, tokenizer) {
            self.output.note(format_args!("warning: {warning}"));
        }
        Encoder::new(tokenizer, &config, data::now())
    }
}

//! Loads the model and the adapters for the commands that work on a mix, such as `eval`, `generate` and `export`.
//!
//! Opening a session reads only the model's config and tokenizer. Each command then loads what it needs, so `graph` and
//! `targets` work without the weights.

use std::sync::Arc;

use super::{args::MixArgs, output::Output, selection::Selection};
use crate::{
    config::{Experiment, Mix},
    data::{self, Encoder},
    error::{Error, Result, input_error},
    infer::AdaptedModel,
    model::{Model, device::Placement},
    runs::warn_of_repeated_adapters,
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
        let model = Model::plan(&experiment, output).map_err(|error| experiment.locate(error))?;
        let (model, other) = model.for_mix(&experiment, &mix, output)?;
        if let Some(other) = other {
            let source = other.train.tokenizer.as_deref().unwrap_or_default();
            output.note(format_args!("using the vocabulary of {}", display_path(source.as_ref())));
            experiment = other;
        }
        let session = Self { experiment, model: model.into(), mix, mix_note, mix_error, output: output.clone() };
        command(&session).map_err(|error| session.experiment.locate(error))
    }

    /// Loads the mix's adapters and sets their scales. This does not load the model's weights.
    pub fn deck_without_weights(&self) -> Result<AdaptedModel> {
        let mut adapted = AdaptedModel::new(self.model.clone());
        adapted.apply(&self.mix, &self.output)?;
        warn_of_repeated_adapters(&self.mix, &self.output);
        Ok(adapted)
    }

    /// Loads the model's weights onto the configured device, and then the mix's adapters.
    pub fn load_deck(&self) -> Result<AdaptedModel> {
        let placement = Placement::choose(&self.experiment.train, &self.output)?;
        crate::session::load_weights(&self.model, &self.experiment, &placement, &self.output)?;
        self.deck_without_weights()
    }

    /// The encoder that turns rows and prompts into tokens. Its chat template is the experiment's, or else one that an
    /// adapter has brought. This warns of adapters that were trained on other prompts.
    pub fn encoder(&self) -> Result<Encoder> {
        let experiment =
            crate::session::with_prompt_of(&self.mix, &self.experiment, &self.model.tokenizer, &self.output)?;
        Encoder::new(&self.model.tokenizer, &experiment.train, data::now())
    }
}

//! What the server offers at one moment: a model, and its adapters with their sliders and prompt formats.

use std::{collections::HashMap, sync::Arc};

use axum::http::StatusCode;
use indexmap::IndexSet;

use super::api_error::ApiError;
use crate::{
    adapter::{Registry, Scales},
    config::{Mix, MixEntry, ScaleSetting, Selector},
    data::Encoder,
    infer::AdaptedModel,
    model::Model,
    nn::Attached,
    text::quote,
};

pub const MIX: &str = "mix";
const BASE: &str = "base";
/// The most tokens in a prompt and its reply together, unless the model's own context is shorter.
const MAX_CONTEXT: usize = 32_768;

pub struct Catalog {
    model: Arc<Model>,
    /// The same model, but with any new modules of its graph untrained.
    base: Arc<Model>,
    /// The encoder for the whole mix.
    encoder: Arc<Encoder>,
    of_parts: Arc<PartEncoders>,
    mix: Mix,
    registry: Arc<Registry>,
}

/// The encoders for the parts of a mix when each is used alone. An error fails only the requests for that part.
pub struct PartEncoders {
    pub base: crate::Result<Arc<Encoder>>,
    /// One for each adapter.
    pub by_path: HashMap<String, crate::Result<Arc<Encoder>>>,
}

/// What a request's `model` and `scales` stand for.
pub(super) struct Chosen {
    pub model: Arc<Model>,
    pub attached: Arc<Attached>,
    pub encoder: Arc<Encoder>,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
}

impl Catalog {
    /// The adapted model as it is now. Its weights must be loaded.
    pub fn new(adapted: &AdaptedModel, base: Arc<Model>, encoder: Arc<Encoder>, of_parts: Arc<PartEncoders>) -> Self {
        Self {
            model: adapted.model.clone(),
            base,
            encoder,
            of_parts,
            mix: adapted.mix.clone(),
            registry: adapted.scales.registry().clone(),
        }
    }

    /// The names that a request may give as its `model`.
    pub fn names(&self) -> Vec<String> {
        let mut names = IndexSet::from([MIX, BASE]);
        names.extend(self.mix.adapters.keys().map(String::as_str));
        names.into_iter().map(String::from).collect()
    }

    pub(super) fn context(&self) -> usize {
        self.model.context().unwrap_or(MAX_CONTEXT).min(MAX_CONTEXT)
    }

    pub(super) fn ensure_has(&self, name: &str) -> Result<(), ApiError> {
        let names = self.names();
        if names.iter().any(|known| known == name) {
            return Ok(());
        }

        let message = format!("there is no model {}; the models are {}", quote(name), names.join(", "));
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
    }

    /// The model `name`, after `settings`, which are written as for `--scale`. An adapter's own name means it alone, at 1.
    pub(super) fn choose(&self, name: &str, settings: &[String]) -> Result<Chosen, ApiError> {
        self.ensure_has(name)?;
        let invalid = |error| ApiError::invalid("scales", error);

        let mut mix = self.mix_of(name);
        for setting in settings {
            let ScaleSetting { slider, value } = Selector::parse_setting(setting).map_err(invalid)?;
            mix.set(&slider, value).map_err(invalid)?;
        }

        let no_dropout = 0.0;
        let attached = Scales::of(&self.registry, &mix).map_err(invalid)?.attached(no_dropout);
        let is_base = name == BASE && mix.active().next().is_none();
        let model = if is_base { &self.base } else { &self.model };
        Ok(Chosen { model: model.clone(), attached, encoder: self.encoder_for(name, &mix)?, context: self.context() })
    }

    /// The encoder for the model `name`, which a request's scales have made into `mix`.
    fn encoder_for(&self, name: &str, mix: &Mix) -> crate::Result<Arc<Encoder>> {
        let active: Vec<_> = mix.active().map(|(_, entry)| entry).collect();
        let alone = match active[..] {
            [] if name == BASE => return self.of_parts.base.clone(),
            [] if name != MIX => mix.adapters.get(name),
            [only] => Some(only),
            _ => None,
        };

        match alone.and_then(|entry| self.of_parts.by_path.get(&entry.path)) {
            Some(encoder) => encoder.clone(),
            None => Ok(self.encoder.clone()),
        }
    }

    /// The mix that a model's name stands for. No adapter in it is muted or solo, so a request can set any scale.
    fn mix_of(&self, model_name: &str) -> Mix {
        let mut mix = self.mix.clone();
        for (adapter_name, entry) in &mut mix.adapters {
            // `base` means no adapter, even if one has that name.
            let is_named_alone = model_name == adapter_name && model_name != BASE;
            let mut plain = MixEntry::new(&entry.path);
            if model_name == MIX {
                plain.scale = if self.mix.is_applied(entry) { entry.scale } else { 0.0 };
                plain.scales = entry.scales.clone();
            } else if is_named_alone {
                plain.scale = 1.0;
            } else {
                plain.scale = 0.0;
            }
            *entry = plain;
        }
        mix
    }
}

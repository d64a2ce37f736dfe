//! What the server offers at one moment: a model, and its mixes with their sliders and prompt formats.

use std::{collections::HashMap, sync::Arc};

use axum::http::StatusCode;
use indexmap::{IndexMap, IndexSet};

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
    /// The mix that is offered as `mix`, and whose adapters are each offered alone.
    main: ServedMix,
    named: Arc<IndexMap<String, ServedMix>>,
}

/// A mix, with its loaded adapters and its prompt formats.
pub struct ServedMix {
    pub mix: Mix,
    pub registry: Arc<Registry>,
    /// The encoder for the whole mix.
    pub encoder: Arc<Encoder>,
    pub of_parts: Arc<PartEncoders>,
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
        let main =
            ServedMix { mix: adapted.mix.clone(), registry: adapted.scales.registry().clone(), encoder, of_parts };
        Self { model: adapted.model.clone(), base, main, named: Arc::default() }
    }

    /// Also offers these mixes, each under its name.
    pub fn with_named_mixes(self, named: Arc<IndexMap<String, ServedMix>>) -> Self {
        Self { named, ..self }
    }

    /// The names that a request may give as its `model`.
    pub fn names(&self) -> Vec<String> {
        let mut names = IndexSet::from([MIX, BASE]);
        names.extend(self.main.mix.adapters.keys().map(String::as_str));
        names.extend(self.named.keys().map(String::as_str));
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

        // A named mix is used as a whole, as the main one is by the name `mix`.
        let named = self.named.get(name);
        let served = named.unwrap_or(&self.main);
        let name = if named.is_some() { MIX } else { name };

        let mut mix = served.mix_of(name);
        for setting in settings {
            let ScaleSetting { slider, value } = Selector::parse_setting(setting).map_err(invalid)?;
            mix.set(&slider, value).map_err(invalid)?;
        }

        let no_dropout = 0.0;
        let attached = Scales::of(&served.registry, &mix).map_err(invalid)?.attached(no_dropout);
        let is_base = name == BASE && mix.active().next().is_none();
        let model = if is_base { &self.base } else { &self.model };
        Ok(Chosen { model: model.clone(), attached, encoder: served.encoder_for(name, &mix)?, context: self.context() })
    }
}

impl ServedMix {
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

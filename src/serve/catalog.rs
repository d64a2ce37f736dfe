//! What the server offers at one moment: a model, its prompt format, and its adapters with their sliders.

use std::sync::Arc;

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
    pub(super) model: Arc<Model>,
    pub(super) encoder: Arc<Encoder>,
    mix: Mix,
    registry: Arc<Registry>,
}

impl Catalog {
    /// The adapted model as it is now. Its weights must be loaded.
    pub fn new(adapted: &AdaptedModel, encoder: Arc<Encoder>) -> Self {
        Self {
            model: adapted.model.clone(),
            encoder,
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

    /// The adapters of the model `name`, after `settings`, which are written as for `--scale`. An adapter's own name
    /// means it alone, at 1.
    pub(super) fn attached(&self, name: &str, settings: &[String]) -> Result<Arc<Attached>, ApiError> {
        self.ensure_has(name)?;
        let scales = self.scales_of(name, settings).map_err(|error| ApiError::invalid("scales", error))?;
        let no_dropout = 0.0;
        Ok(scales.attached(no_dropout))
    }

    fn scales_of(&self, model_name: &str, settings: &[String]) -> crate::Result<Scales> {
        let mut mix = self.mix_of(model_name);
        for setting in settings {
            let ScaleSetting { slider, value } = Selector::parse_setting(setting)?;
            mix.set(&slider, value)?;
        }
        Scales::of(&self.registry, &mix)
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

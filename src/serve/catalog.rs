//! What the server offers at one moment: a model, its prompt format, and its adapters with their sliders.

use std::sync::Arc;

use axum::http::StatusCode;
use indexmap::IndexSet;

use super::api_error::ApiError;
use crate::{
    adapter::{Registry, Scales},
    config::{Mix, MixEntry, Selector},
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
        let all: IndexSet<_> = [MIX, BASE].into_iter().chain(self.mix.adapters.keys().map(String::as_str)).collect();
        all.into_iter().map(Into::into).collect()
    }

    pub(super) fn context(&self) -> usize {
        self.model.context().map_or(MAX_CONTEXT, |own| own.min(MAX_CONTEXT))
    }

    pub(super) fn ensure_has(&self, name: &str) -> Result<(), ApiError> {
        if self.names().iter().any(|known| known == name) {
            return Ok(());
        }
        let message = format!("there is no model {}; the models are {}", quote(name), self.names().join(", "));
        Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
    }

    /// The adapters of the model `name`, after `scales`, which are written as for `--scale`. An adapter's own name
    /// means it alone, at 1.
    pub(super) fn attached(&self, name: &str, scales: &[String]) -> Result<Arc<Attached>, ApiError> {
        self.ensure_has(name)?;
        let mut mix = self.mix.clone();
        for (own, entry) in &mut mix.adapters {
            let plain = MixEntry::new(&entry.path);
            *entry = match name {
                MIX => MixEntry {
                    scale: if self.mix.is_applied(entry) { entry.scale } else { 0.0 },
                    scales: entry.scales.clone(),
                    ..plain
                },
                _ => MixEntry { scale: if name == own && name != BASE { 1.0 } else { 0.0 }, ..plain },
            };
        }
        let set = scales
            .iter()
            .try_for_each(|text| Selector::parse_setting(text).and_then(|(slider, value)| mix.set(&slider, value)));
        let scales =
            set.and_then(|()| Scales::of(&self.registry, &mix)).map_err(|error| ApiError::invalid("scales", error))?;
        Ok(scales.attached(0.0))
    }
}

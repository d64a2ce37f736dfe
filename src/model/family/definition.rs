//! What a model family must provide. Each family's file defines one [`Family`] constant.

use super::config::Config;
use crate::{error::Result, graph::Graph};

/// A pretrained architecture.
pub struct Family {
    /// Its `model_type` in config.json.
    pub(super) model_type: &'static str,
    /// What transformers assumes for the keys that a config.json leaves out, as JSON.
    pub(super) defaults: &'static str,
    pub(super) build: fn(&Config) -> Result<Graph>,
    /// The prefix of its layers' paths, such as `model.layers`.
    pub layers: &'static str,
    /// llama.cpp's name for it.
    pub gguf: &'static str,
    /// Whether its files hold linear weights as `[in, out]`.
    pub fan_in_fan_out: bool,
}

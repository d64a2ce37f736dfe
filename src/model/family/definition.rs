//! What a model family must provide. Each family's file defines one [`Family`] constant for each of its model types.

use super::config::{Alias, Config};
use crate::{adapter::GgufArchitecture, error::Result, graph::Graph};

/// A pretrained architecture.
pub struct Family {
    /// Its `model_type` in config.json, or in the `text_config` of a model that has other towers too.
    pub(super) model_type: &'static str,
    /// What transformers assumes for the keys that a config.json leaves out, as JSON.
    pub(super) defaults: &'static str,
    /// The keys that it spells otherwise than Llama. Other families ignore those spellings, as in transformers.
    pub(super) aliases: &'static [Alias],
    /// The options that it implements, of those that the other families refuse.
    pub(super) options: &'static [&'static str],
    pub(super) build: fn(&Config) -> Result<Graph>,
    /// The prefix of its layers' paths, such as `model.layers`, when it is a model by itself.
    pub(super) layer_prefix: &'static str,
    pub gguf: GgufArchitecture,
    pub layout: Layout,
}

/// How a family's files differ from its graph's parameters.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// Whether they hold linear weights as `[in, out]`.
    pub fan_in_fan_out: bool,
    /// Whether they hold the experts' weights as `[experts, in, out]`.
    pub transposes_experts: bool,
    pub renames: &'static [Rename],
}

/// The end of a parameter's name, and another end that the files may have in its place.
pub struct Rename {
    pub in_graph: &'static str,
    pub in_files: &'static str,
}

impl Layout {
    pub(super) const PLAIN: Self = Self { fan_in_fan_out: false, transposes_experts: false, renames: &[] };
}

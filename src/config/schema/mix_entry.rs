//! One adapter with its scales, as mix.yaml and a teacher list it.

use std::path::Path;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::files::file_name;

/// One adapter of the mix, with its scales.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "Channel")]
pub struct MixEntry {
    /// A folder, file, run or hub id.
    pub path: String,
    /// The adapter's slider.
    #[serde(default = "one")]
    pub scale: f64,
    /// Silences it, and keeps its sliders.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub muted: bool,
    /// Silences every adapter that is not solo.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub solo: bool,
    /// More factors, for the targets whose path matches each glob.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub scales: IndexMap<String, f64>,
}

fn one() -> f64 {
    1.0
}

impl MixEntry {
    /// The last component of the path that is not `adapter` or `adapter_…`, such as the name of the run.
    pub fn origin(&self) -> String {
        let mut names = Path::new(&self.path).ancestors().map(file_name);
        names.find(|name| name != "adapter" && !name.starts_with("adapter_")).unwrap_or_default()
    }

    /// The adapter at `path`, at scale 1.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), scale: 1.0, muted: false, solo: false, scales: IndexMap::new() }
    }
}

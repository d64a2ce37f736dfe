//! Lists every target of the loaded adapters, with the kind of its scale control and its setting at load time.

use std::{ops::Range, sync::Arc};

use indexmap::IndexMap;

use super::Kind;
use crate::adapter::{Adapter, Part};

/// The targets of some adapters. It is immutable and depends only on the adapters as they were loaded, so building it
/// again gives the same anchors.
#[derive(Default)]
pub struct Registry {
    /// Each adapter's range in `targets`.
    adapters: IndexMap<String, Range<usize>>,
    targets: Vec<Target>,
}

/// One part of one adapter, with what is needed to set its scale.
pub struct Target {
    pub part: Part,
    pub kind: Kind,
    /// The control's setting at load time, which sliders multiply. `None` if the scale was 0.
    pub anchor: Option<f32>,
}

impl Registry {
    /// Lists the parts of the named adapters, in order.
    pub fn new<'a>(adapters: impl IntoIterator<Item = (&'a str, &'a Adapter)>) -> Arc<Self> {
        let mut registry = Self::default();
        for (name, adapter) in adapters {
            let start = registry.targets.len();
            for part in &adapter.parts {
                registry.targets.push(Target {
                    part: part.clone(),
                    kind: part.native_scale.kind(),
                    anchor: part.native_scale.control().anchor(),
                });
            }
            registry.adapters.insert(name.into(), start..registry.targets.len());
        }
        Arc::new(registry)
    }

    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    /// Each adapter's name, and its range in [`Self::targets`].
    pub fn adapters(&self) -> &IndexMap<String, Range<usize>> {
        &self.adapters
    }
}

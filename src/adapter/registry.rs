//! Every place where an adapter meets the model.

use std::{ops::Range, sync::Arc};

use indexmap::IndexMap;

use super::{Adapter, Kind, Part};

/// A pure function of the adapters as they were loaded, so building it again moves no anchor.
#[derive(Default)]
pub struct Registry {
    /// Each adapter's stretch of `targets`.
    adapters: IndexMap<String, Range<usize>>,
    targets: Vec<Target>,
}

pub struct Target {
    pub part: Part,
    pub kind: Kind,
    /// The control's setting when it was loaded. `None` if the scale was 0.
    pub anchor: Option<f32>,
}

impl Registry {
    pub fn new<'a>(adapters: impl IntoIterator<Item = (&'a str, &'a Adapter)>) -> Arc<Self> {
        let mut registry = Self::default();
        for (name, adapter) in adapters {
            let start = registry.targets.len();
            let target = |part: &Part| Target {
                part: part.clone(),
                kind: part.native.kind(),
                anchor: part.native.control().anchor(),
            };
            registry.targets.extend(adapter.parts.iter().map(target));
            registry.adapters.insert(name.into(), start..registry.targets.len());
        }
        Arc::new(registry)
    }

    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    /// Each adapter's name, and where its targets lie among all of them.
    pub fn adapters(&self) -> &IndexMap<String, Range<usize>> {
        &self.adapters
    }
}

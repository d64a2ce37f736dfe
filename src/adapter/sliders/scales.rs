//! Holds the current scale of every target, and sets it from sliders and globs.
//!
//! Scales are kept here and never in a module, so a training run and a preview can use different scales over the same
//! weights.

use std::{collections::BTreeMap, sync::Arc};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Globs, Kind, Registry, control::Control};
use crate::{
    config::Mix,
    error::{Result, bail, input_error},
    nn::{AdapterScale, Attached},
    text::{list, quote},
};

/// A scale for each target of a [`Registry`]. Methods take a target as its index there.
#[derive(Clone, Default)]
pub struct Scales {
    registry: Arc<Registry>,
    /// One for each of the registry's targets.
    settings: Vec<Setting>,
}

/// The state of one target.
#[derive(Clone)]
struct Setting {
    /// The target's scale, in the form in which the adapter's own library would set it.
    control: Control,
    /// The product of its adapter's slider and the globs that match it.
    slider: f32,
}

/// What setting an adapter's scale did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The adapter's name.
    pub adapter: String,
    /// How many targets were set.
    pub modified_total: usize,
    /// How many targets were set, by their kind of control.
    pub modified_by_kind: BTreeMap<Kind, usize>,
    /// How many targets were left alone because their initial scale is 0, by their kind of control.
    pub skipped_by_kind: BTreeMap<Kind, usize>,
}

impl Scales {
    /// Scales with every slider at 1, so that each adapter acts as it was loaded.
    pub fn new(registry: &Arc<Registry>) -> Self {
        let mut settings = Vec::with_capacity(registry.targets().len());
        for target in registry.targets() {
            settings.push(Setting { control: target.part.native_scale.control(), slider: 1.0 });
        }
        Self { registry: registry.clone(), settings }
    }

    /// Scales for the sliders of a mix. An adapter that is muted, or silenced by another's solo, is set to 0.
    pub fn of(registry: &Arc<Registry>, mix: &Mix) -> Result<Self> {
        let mut scales = Self::new(registry);
        for (name, entry) in &mix.adapters {
            let slider = if mix.is_applied(entry) { entry.scale } else { 0.0 };
            scales.set(name, slider, &entry.scales).map_err(|error| error.at_key(format_args!("adapters.{name}")))?;
        }
        Ok(scales)
    }

    /// Sets each of an adapter's targets to `slider` times the value of every glob that matches its path.
    /// On an error nothing changes.
    pub fn set(&mut self, adapter: &str, slider: f64, globs: &IndexMap<String, f64>) -> Result<()> {
        let adapters = self.registry.adapters();
        let Some(range) = adapters.get(adapter).cloned() else {
            let error = input_error!("no adapter is named {}", quote(adapter));
            return Err(error.with_candidates(adapter, adapters.keys()));
        };
        let targets = &self.registry.targets()[range.clone()];
        let paths = targets.iter().map(|target| &*target.part.module.path);

        let globs = Globs::new(globs)?;
        if let Some(unmatched) = globs.first_unmatched(paths.clone()) {
            bail!(
                "{} matches no target of {}, whose paths are like {}",
                quote(unmatched),
                quote(adapter),
                list(paths.take(2))
            );
        }

        let target_sliders: Vec<f64> = paths.map(|path| slider * globs.factor(path)).collect();
        // Scales are kept as f32, in which a large f64 is infinite. The slider is checked too, since a glob of 0 would
        // hide it.
        for &value in target_sliders.iter().chain([&slider]) {
            if !(value as f32).is_finite() {
                bail!("the scale of {} must be a finite number, not {value:e}", quote(adapter));
            }
        }

        for (index, setting) in self.settings[range].iter_mut().enumerate() {
            setting.slider = target_sliders[index] as f32;
            // The anchor is the setting at load time, which the slider multiplies. A target loaded at 0 has none.
            if let Some(anchor) = targets[index].anchor {
                setting.control.set(anchor, setting.slider);
            }
        }
        Ok(())
    }

    /// For each adapter, which of its targets a slider sets.
    pub fn reports(&self) -> Vec<Report> {
        let mut reports = Vec::new();
        for (name, range) in self.registry.adapters() {
            let mut report = Report { adapter: name.clone(), ..Report::default() };
            for target in &self.registry.targets()[range.clone()] {
                if target.anchor.is_some() {
                    *report.modified_by_kind.entry(target.kind).or_default() += 1;
                    report.modified_total += 1;
                } else {
                    *report.skipped_by_kind.entry(target.kind).or_default() += 1;
                }
            }
            reports.push(report);
        }
        reports
    }

    pub fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    /// The product of a target's adapter slider and the globs that match it.
    pub fn slider(&self, target: usize) -> f32 {
        self.settings[target].slider
    }

    /// The number that a target's change to its module's output is multiplied by.
    pub fn scale(&self, target: usize) -> f32 {
        self.settings[target].control.scale()
    }

    /// The adapters with their scales, in the form that a forward pass takes. `dropout` acts only in training.
    pub fn attached(&self, dropout: f32) -> Arc<Attached> {
        let mut attached = Attached::default();
        for (index, target) in self.registry.targets().iter().enumerate() {
            let scaling = AdapterScale { scale: self.scale(index), dropout };
            attached.add(&target.part.module.path, &target.part.delta, scaling);
        }
        Arc::new(attached)
    }
}

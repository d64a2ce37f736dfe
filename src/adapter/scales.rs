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
    /// For each of the registry's targets: its control, and the product of its sliders.
    settings: Vec<(Control, f32)>,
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
        let settings = registry.targets().iter().map(|target| (target.part.native_scale.control(), 1.0)).collect();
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
            return Err(
                input_error!("no adapter is named {}", quote(adapter)).with_candidates(adapter, adapters.keys())
            );
        };
        let targets = &self.registry.targets()[range.clone()];
        let globs = Globs::new(globs)?;
        let paths = || targets.iter().map(|target| &*target.part.module.path);
        if let Some(unmatched) = globs.first_unmatched(paths()) {
            bail!(
                "{} matches no target of {}, whose paths are like {}",
                quote(unmatched),
                quote(adapter),
                list(paths().take(2))
            );
        }
        let sliders: Vec<_> = paths().map(|path| slider * globs.factor(path)).collect();
        if let Some(not_finite) = sliders.iter().chain([&slider]).find(|value| !(**value as f32).is_finite()) {
            bail!("the scale of {} must be a finite number, not {not_finite:e}", quote(adapter));
        }
        for ((target, slider), (control, stored_slider)) in targets.iter().zip(sliders).zip(&mut self.settings[range]) {
            *stored_slider = slider as f32;
            if let Some(anchor) = target.anchor {
                control.set(anchor, *stored_slider);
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
        self.settings[target].1
    }

    /// The number that a target's change to its module's output is multiplied by.
    pub fn scale(&self, target: usize) -> f32 {
        self.settings[target].0.scale()
    }

    /// The adapters with their scales, in the form that a forward pass takes. `dropout` acts only in training.
    pub fn attached(&self, dropout: f32) -> Arc<Attached> {
        let mut attached = Attached::default();
        for (index, target) in self.registry.targets().iter().enumerate() {
            attached.add(
                &target.part.module.path,
                &target.part.delta,
                AdapterScale { scale: self.scale(index), dropout },
            );
        }
        Arc::new(attached)
    }
}

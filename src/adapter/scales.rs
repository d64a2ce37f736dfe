//! The scale of every target. The setters write here and never into a module, so a run and a preview each have their
//! own over the same weights.

use std::{collections::BTreeMap, sync::Arc};

use glob::Pattern;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Kind, Registry, control::Control};
use crate::{
    config::Mix,
    error::{Result, bad, refuse},
    nn::{Attached, Strength},
    text::{list, quote, suggest},
};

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
    /// The same, by their control.
    pub modified_by_kind: BTreeMap<Kind, usize>,
    /// The targets that were left because their initial scale is 0, by their control.
    pub skipped_by_kind: BTreeMap<Kind, usize>,
}

impl Scales {
    /// Every adapter as it was loaded.
    pub fn new(registry: &Arc<Registry>) -> Self {
        let settings = registry.targets().iter().map(|target| (target.part.native.control(), 1.0)).collect();
        Self { registry: registry.clone(), settings }
    }

    /// The sliders of a mix, with each adapter's report.
    pub fn of(registry: &Arc<Registry>, mix: &Mix) -> Result<(Self, Vec<Report>)> {
        let mut scales = Self::new(registry);
        let reports = mix.adapters.iter().map(|(name, channel)| {
            scales.set(name, if mix.is_heard(channel) { channel.scale } else { 0.0 }, &channel.scales)
        });
        let reports = reports.collect::<Result<_>>()?;
        Ok((scales, reports))
    }

    /// Sets each of an adapter's targets to `slider` times the value of every glob that matches its path.
    /// On an error nothing changes.
    pub fn set(&mut self, adapter: &str, slider: f64, globs: &IndexMap<String, f64>) -> Result<Report> {
        let adapters = self.registry.adapters();
        let Some(span) = adapters.get(adapter).cloned() else {
            refuse!("no adapter is named {}; {}", quote(adapter), suggest(adapter, adapters.keys()));
        };
        let targets = &self.registry.targets()[span.clone()];
        let mut sliders = vec![slider; targets.len()];
        for (glob, value) in globs {
            let matches = matcher(glob)?;
            let mut matched =
                sliders.iter_mut().zip(targets).filter(|(_, target)| matches(&target.part.module.path)).peekable();
            if matched.peek().is_none() {
                let paths = list(targets.iter().take(2).map(|target| &target.part.module.path));
                refuse!("{} matches no target of {}, whose paths are like {paths}", quote(glob), quote(adapter));
            }
            matched.for_each(|(slider, _)| *slider *= value);
        }
        if let Some(wild) = sliders.iter().chain([&slider]).find(|value| !(**value as f32).is_finite()) {
            refuse!("the scale of {} must be a finite number, not {wild:e}", quote(adapter));
        }
        let mut report = Report { adapter: adapter.into(), ..Report::default() };
        for ((target, slider), (control, set_to)) in targets.iter().zip(sliders).zip(&mut self.settings[span]) {
            *set_to = slider as f32;
            target.anchor.inspect(|&anchor| control.set(anchor, *set_to));
            let counts =
                if target.anchor.is_some() { &mut report.modified_by_kind } else { &mut report.skipped_by_kind };
            *counts.entry(target.kind).or_default() += 1;
        }
        report.modified_total = report.modified_by_kind.values().sum();
        Ok(report)
    }

    pub fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    /// The product of a target's sliders.
    pub fn slider(&self, target: usize) -> f32 {
        self.settings[target].1
    }

    /// What a target's difference is multiplied by.
    pub fn scale(&self, target: usize) -> f32 {
        self.settings[target].0.scale()
    }

    /// What a forward pass takes. `dropout` acts only in training.
    pub fn attached(&self, dropout: f32) -> Arc<Attached> {
        let mut attached = Attached::default();
        for (index, target) in self.registry.targets().iter().enumerate() {
            attached.add(&target.part.module.path, &target.part.delta, Strength { scale: self.scale(index), dropout });
        }
        Arc::new(attached)
    }
}

/// `*` crosses dots; `?` and `[0-3]` are as in a shell. A mixer has a glob for every layer, so the literal text at
/// either end is tried first.
fn matcher(glob: &str) -> Result<impl Fn(&str) -> bool> {
    let pattern = Pattern::new(glob).map_err(|error| bad!("{} is no glob: {}", quote(glob), error.msg))?;
    let start = glob.split(['*', '?', '[']).next().unwrap_or_default();
    let end = glob.rsplit(['*', '?', ']']).next().unwrap_or_default();
    let settled = glob.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)) == Some("*");
    Ok(move |path: &str| {
        path.starts_with(start)
            && path.ends_with(end)
            && (settled && path.len() >= glob.len() - 1 || pattern.matches(path))
    })
}

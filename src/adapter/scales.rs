//! The scale of every target. The setters write here and never into a module, so a run and a preview each have their
//! own over the same weights.

use std::{collections::BTreeMap, sync::Arc};

use glob::Pattern;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Kind, Registry, control::Control};
use crate::{
    config::Mix,
    error::{Result, bail, input_error},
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
            scales
                .set(name, if mix.is_heard(channel) { channel.scale } else { 0.0 }, &channel.scales)
                .map_err(|error| error.at_key(format_args!("adapters.{name}")))
        });
        let reports = reports.collect::<Result<_>>()?;
        Ok((scales, reports))
    }

    /// Sets each of an adapter's targets to `slider` times the value of every glob that matches its path.
    /// On an error nothing changes.
    pub fn set(&mut self, adapter: &str, slider: f64, globs: &IndexMap<String, f64>) -> Result<Report> {
        let adapters = self.registry.adapters();
        let Some(span) = adapters.get(adapter).cloned() else {
            bail!("no adapter is named {}; {}", quote(adapter), suggest(adapter, adapters.keys()));
        };
        let targets = &self.registry.targets()[span.clone()];
        let globs = Globs::new(globs)?;
        let paths = || targets.iter().map(|target| &*target.part.module.path);
        if let Some((idle, _)) = globs.0.iter().find(|(glob, _)| !paths().any(|path| glob.matches(path))) {
            bail!(
                "{} matches no target of {}, whose paths are like {}",
                quote(idle.pattern.as_str()),
                quote(adapter),
                list(paths().take(2))
            );
        }
        let sliders: Vec<_> = paths().map(|path| slider * globs.factor(path)).collect();
        if let Some(wild) = sliders.iter().chain([&slider]).find(|value| !(**value as f32).is_finite()) {
            bail!("the scale of {} must be a finite number, not {wild:e}", quote(adapter));
        }
        let mut report = Report { adapter: adapter.into(), ..Report::default() };
        for ((target, slider), (control, set_to)) in targets.iter().zip(sliders).zip(&mut self.settings[span]) {
            *set_to = slider as f32;
            if let Some(anchor) = target.anchor {
                control.set(anchor, *set_to);
            }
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

/// A channel's globs with their values. `*` crosses dots; `?` and `[0-3]` are as in a shell.
pub struct Globs<'a>(Vec<(Glob<'a>, f64)>);

/// A mixer has a glob for every layer, so the literal text at either end is tried before the pattern.
struct Glob<'a> {
    pattern: Pattern,
    start: &'a str,
    end: &'a str,
    /// There is only a `*` between them.
    settled: bool,
}

impl<'a> Globs<'a> {
    pub fn new(globs: &'a IndexMap<String, f64>) -> Result<Self> {
        let compile = |(glob, value): (&'a String, &f64)| {
            let pattern =
                Pattern::new(glob).map_err(|error| input_error!("{} is no glob: {}", quote(glob), error.msg))?;
            let start = glob.split(['*', '?', '[']).next().unwrap_or_default();
            let end = glob.rsplit(['*', '?', ']']).next().unwrap_or_default();
            let settled = glob.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)) == Some("*");
            Ok((Glob { pattern, start, end, settled }, *value))
        };
        globs.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    /// The product of the values of those that match.
    pub fn factor(&self, path: &str) -> f64 {
        self.0.iter().filter(|(glob, _)| glob.matches(path)).map(|(_, value)| value).product()
    }
}

impl Glob<'_> {
    fn matches(&self, path: &str) -> bool {
        let fits = path.starts_with(self.start) && path.ends_with(self.end);
        fits && (self.settled && path.len() >= self.start.len() + self.end.len() || self.pattern.matches(path))
    }
}

//! A model with its adapters loaded and their sliders set.

use std::{collections::HashMap, path::Path, sync::Arc};

use super::{Decoder, Runner, Sampling};
use crate::{
    adapter::{
        Adapter, Registry, Report, Scales,
        file::{self, Files},
    },
    config::{Channel, Experiment, Mix, Selector, Setting},
    data::Encoder,
    error::{Result, refuse},
    files::{Progress, Repo, file_name},
    model::{MODULES, Model},
    text::{near, quote},
};

/// A model with adapters under sliders. With every slider at 0 it is the base model, bit for bit.
pub struct Deck {
    pub(crate) model: Arc<Model>,
    pub(crate) mix: Mix,
    pub(crate) scales: Scales,
    pub(crate) reports: Vec<Report>,
    /// By the path that the mix gives.
    loaded: HashMap<String, Arc<Adapter>>,
    /// The path of a run in progress. It stands for the adapter in training, and that run owns any new modules.
    live: Option<(String, Arc<Adapter>)>,
}

impl Deck {
    /// A deck with no adapters.
    pub fn new(model: impl Into<Arc<Model>>) -> Self {
        Self {
            model: model.into(),
            mix: Mix::default(),
            scales: Scales::default(),
            reports: Vec::new(),
            loaded: HashMap::new(),
            live: None,
        }
    }

    /// Loads an adapter, from a folder, file, run or hub id, with its slider at 1. On an error nothing changes.
    pub fn attach(&mut self, name: &str, source: &str) -> Result<()> {
        Mix::check_name(name)?;
        let mut mix = self.mix.clone();
        if mix.adapters.insert(name.into(), Channel::new(Repo::resolve(".".as_ref(), source))).is_some() {
            refuse!("an adapter is named {} already", quote(name));
        }
        self.apply(&mix, &mut |_| Ok(())).map(drop)
    }

    /// Unloads an adapter, if there is one of that name.
    pub fn detach(&mut self, name: &str) -> Result<()> {
        let mut mix = self.mix.clone();
        mix.adapters.shift_remove(name);
        self.apply(&mix, &mut |_| Ok(())).map(drop)
    }

    /// Sets an adapter's slider, or with a `glob` one more factor for its targets whose paths match.
    pub fn set_scale(&mut self, name: &str, glob: Option<&str>, value: f64) -> Result<Report> {
        let mut mix = self.mix.clone();
        mix.set(&Selector { adapter: name.into(), glob: glob.map(Into::into) }, value)?;
        self.apply(&mix, &mut |_| Ok(()))?;
        Ok(self.reports.iter().find(|report| report.adapter == name).cloned().unwrap_or_default())
    }

    /// The greedy reply to a user's turn, or with no chat template the text that follows `prompt`.
    pub fn generate(&self, prompt: &str, max_new_tokens: usize) -> Result<String> {
        let defaults = Experiment::bare(".".as_ref(), vec![Setting::new("base_model", self.model.name())])?;
        let encoder = Encoder::new(&self.model.lexicon, &defaults.train, crate::data::now())?;
        let sampling = Sampling::greedy(max_new_tokens);
        let prompt = encoder.prompt(prompt)?;
        let ids = Decoder::new(self.runner()).generate(&prompt, &[], &encoder.stops, &sampling, &mut |_| Ok(()))?;
        Ok(encoder.lexicon.decode(&ids, false))
    }

    pub(crate) fn runner(&self) -> Runner<'_> {
        Runner::new(&self.model, &self.scales)
    }

    pub(crate) fn adapter(&self, name: &str) -> Option<&Arc<Adapter>> {
        self.loaded.get(&self.mix.adapters.get(name)?.path)
    }

    /// Makes `path` stand for an adapter in training, or with `None` lets that run's files stand for it again.
    /// It takes effect at the next [`Self::apply`].
    pub(crate) fn set_live(&mut self, live: Option<(String, Arc<Adapter>)>) {
        for (path, _) in self.live.iter().chain(&live) {
            self.loaded.remove(path);
        }
        self.live = live;
    }

    /// Loads what the mix names and sets its sliders, or on an error changes nothing. Gives any warnings.
    pub(crate) fn apply(&mut self, mix: &Mix, progress: Progress) -> Result<Vec<String>> {
        let mut loaded = HashMap::new();
        let mut warnings = Vec::new();
        let mut modules = None;
        let mut same = mix.adapters.len() == self.mix.adapters.len();
        for (index, (name, Channel { path, .. })) in mix.adapters.iter().enumerate() {
            let live = self.live.as_ref().filter(|(live, _)| live == path).map(|(_, adapter)| adapter);
            same &= self.loaded.contains_key(path)
                && self
                    .mix
                    .adapters
                    .get_index(index)
                    .is_some_and(|(old, channel)| old == name && channel.path == *path);
            let adapter = match self.loaded.get(path).or(live) {
                Some(adapter) => adapter.clone(),
                None => {
                    let place = file::in_run(path).map_err(|error| error.at_key(format_args!("adapters.{name}")))?;
                    modules = modules.or(Some(Path::new(&place).join(MODULES)).filter(|file| file.exists()));
                    let adapter =
                        self.load(&place, progress).map_err(|error| error.at_key(format_args!("adapters.{name}")))?;
                    warnings.extend(self.mismatch(name, &adapter));
                    Arc::new(adapter)
                }
            };
            loaded.insert(path.clone(), adapter);
        }
        let named = mix.adapters.iter().map(|(name, channel)| (name.as_str(), &*loaded[&channel.path]));
        let registry = if same { self.scales.registry().clone() } else { Registry::new(named) };
        let (scales, reports) = Scales::of(&registry, mix)?;
        if let Some(file) = modules.filter(|_| self.live.is_none()) {
            self.model.restore_modules(&file)?;
        }
        self.mix = mix.clone();
        self.loaded = loaded;
        self.scales = scales;
        self.reports = reports;
        Ok(warnings)
    }

    fn load(&self, place: &str, progress: Progress) -> Result<Adapter> {
        let folder = Path::new(place);
        if folder.join(MODULES).exists() && !folder.join(file::CONFIG).exists() {
            return Ok(Adapter { method: "new modules", ..Adapter::default() });
        }
        // Shapes and names can be checked, and the registry shown, before the model has its weights.
        let device = self.model.compute().map_or(&candle_core::Device::Cpu, |compute| &compute.device);
        Files::find(place, progress)?.load(&self.model.host, device, false)
    }

    fn mismatch(&self, name: &str, adapter: &Adapter) -> Option<String> {
        let made_for = adapter.base_model.as_deref()?;
        let model = self.model.name()?;
        let same = file_name(made_for.as_ref()).eq_ignore_ascii_case(&file_name(model.as_ref()));
        (!same).then(|| {
            format!("{} was made for {}, and the model is {}", quote(name), quote(made_for), near(model.as_ref()))
        })
    }
}

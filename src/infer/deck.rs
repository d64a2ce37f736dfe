//! A model with its adapters loaded and their sliders set.

use std::{collections::HashMap, fmt, path::Path, sync::Arc};

use candle_core::Device;

use super::{Decoder, Runner, Sampling};
use crate::{
    adapter::{
        Adapter, Registry, Report, Scales,
        file::{self, Files},
    },
    config::{Channel, Experiment, Mix, Selector, Setting, TrainConfig},
    data::Encoder,
    error::{Error, Result, bail},
    files::{Progress, Repo, file_name},
    model::{Model, device::Placement},
    ops::all_finite,
    text::{display_path, quote},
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
    pub(crate) modules: Modules,
    /// How [`Self::generate`] frames a prompt, if not by the defaults.
    config: Option<TrainConfig>,
}

impl fmt::Debug for Deck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deck").field("model", &self.model).field("scales", &self.mix.settings()).finish_non_exhaustive()
    }
}

/// Whose values a graph's new modules have.
#[derive(Clone, PartialEq)]
pub(crate) enum Modules {
    /// A run's or another deck's.
    Unknown,
    Untrained,
    Of(String),
}

/// Each adapter's name and path.
fn sources(mix: &Mix) -> impl Iterator<Item = (&str, &str)> {
    mix.adapters.iter().map(|(name, channel)| (name.as_str(), channel.path.as_str()))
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
            modules: Modules::Unknown,
            config: None,
        }
    }

    /// The same on an experiment's model, with its graph, device, precision, template and system prompt.
    pub fn for_experiment(experiment: &Experiment) -> Result<Self> {
        let open = || {
            let model = Model::plan(experiment, &mut |_| Ok(()))?;
            model.bind_for(&experiment.train, &Placement::choose(&experiment.train)?.0, &mut |_| Ok(()))?;
            Ok(Self { config: Some(experiment.train.clone()), ..Self::new(model) })
        };
        open().map_err(|error| experiment.locate(error))
    }

    /// Loads an adapter, from a folder, file, run or hub id, with its slider at 1, and gives any warnings. On an error
    /// nothing changes. A source that is loaded under another name is not read again.
    pub fn load(&mut self, name: &str, source: impl AsRef<Path>) -> Result<Vec<String>> {
        Mix::check_name(name)?;
        let mut mix = self.mix.clone();
        let channel = Channel::new(Repo::resolve(".".as_ref(), &source.as_ref().to_string_lossy()));
        if mix.adapters.insert(name.into(), channel).is_some() {
            bail!("an adapter is named {} already", quote(name));
        }
        self.apply(&mix, &mut |_| Ok(()))
    }

    /// Unloads an adapter, if there is one of that name.
    pub fn unload(&mut self, name: &str) -> Result<()> {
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
        let defaults = || Experiment::bare(".".as_ref(), vec![Setting::new("base_model", self.model.name())]);
        let config = self.config.clone().map_or_else(|| defaults().map(|defaults| defaults.train), Ok)?;
        let encoder = Encoder::new(&self.model.tokenizer, &config, crate::data::now())?;
        let ids =
            self.reply(&encoder.prompt(prompt)?, &encoder.stops, &Sampling::greedy(max_new_tokens), &mut |_| {})?;
        Ok(encoder.tokenizer.decode(&ids, false))
    }

    /// The new tokens after a prompt. `made` is told how many there are so far.
    pub(crate) fn reply(
        &self,
        prompt: &[u32],
        stops: &[u32],
        sampling: &Sampling,
        made: &mut dyn FnMut(usize),
    ) -> Result<Vec<u32>> {
        let mut decoder = Decoder::new(self.runner());
        if !all_finite(&decoder.logits(prompt, prompt.len() - 1, &mut || Ok(()))?)? {
            return Err(Error::failure("the logits are not finite: try smaller scales"));
        }
        decoder.generate(prompt, &[], stops, sampling, &mut |ids| {
            made(ids.len());
            Ok(())
        })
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
        self.modules = Modules::Unknown;
    }

    /// Loads what the mix names and sets its sliders, or on an error changes nothing. Gives any warnings.
    pub(crate) fn apply(&mut self, mix: &Mix, progress: Progress) -> Result<Vec<String>> {
        let (mut loaded, mut warnings) = (HashMap::new(), Vec::new());
        for (name, Channel { path, .. }) in &mix.adapters {
            let adapter = match self.loaded.get(path).or(self.live_at(path)) {
                Some(adapter) => adapter.clone(),
                None => {
                    let adapter =
                        self.read(path, progress).map_err(|error| error.at_key(format_args!("adapters.{name}")))?;
                    warnings.extend(self.mismatch(name, &adapter).or_else(|| self.other_graph(name, path)));
                    Arc::new(adapter)
                }
            };
            loaded.insert(path.clone(), adapter);
        }
        let registry =
            if sources(mix).eq(sources(&self.mix)) && loaded.keys().all(|path| self.loaded.contains_key(path)) {
                self.scales.registry().clone()
            } else {
                Registry::new(sources(mix).map(|(name, path)| (name, &*loaded[path])))
            };
        (self.scales, self.reports) = Scales::of(&registry, mix)?;
        self.mix = mix.clone();
        self.loaded = loaded;
        warnings.extend(self.choose_modules()?);
        Ok(warnings)
    }

    fn live_at(&self, path: &str) -> Option<&Arc<Adapter>> {
        self.live.as_ref().filter(|(live, _)| live == path).map(|(_, adapter)| adapter)
    }

    /// New modules belong to the base, so only one set can be in force: that of the first adapter that brings any,
    /// by preference one that is heard and not at 0. Says so if there was a choice.
    fn choose_modules(&mut self) -> Result<Option<String>> {
        if self.model.graph_source.is_none() || self.model.compute().is_err() || self.live.is_some() {
            return Ok(None);
        }
        let mut bringers: Vec<_> =
            self.mix.adapters.iter().filter(|(_, channel)| self.loaded[&channel.path].modules.is_some()).collect();
        bringers.sort_by_key(|(_, channel)| (!self.mix.is_heard(channel), channel.scale == 0.0));
        let chosen = bringers.first().map(|(_, channel)| &channel.path);
        let wanted = chosen.map_or(Modules::Untrained, |path| Modules::Of(path.clone()));
        if wanted == self.modules {
            return Ok(None);
        }
        self.model.set_modules(chosen.and_then(|path| self.loaded[path].modules.as_deref()))?;
        self.modules = wanted;
        Ok(match bringers[..] {
            [(name, _), _, ..] => {
                Some(format!("several adapters bring new modules, and those of {} are in force", quote(name)))
            }
            _ => None,
        })
    }

    fn read(&self, path: &str, progress: Progress) -> Result<Adapter> {
        let place = file::in_run(path)?;
        let modules = self.model.read_modules(place.as_ref())?;
        if modules.is_some() && !Path::new(&place).join(file::CONFIG).exists() {
            return Ok(Adapter { method: "new modules", modules, ..Adapter::default() });
        }
        // Shapes and names can be checked, and the registry shown, before the model has its weights.
        let device = self.model.compute().map_or(&Device::Cpu, |compute| &compute.device);
        Ok(Adapter { modules, ..Files::find(&place, progress)?.load(&self.model.host, device, false)? })
    }

    fn other_graph(&self, name: &str, path: &str) -> Option<String> {
        let trained_on = file::TrainedOn::of_adapter(file::in_run(path).ok()?.as_ref())?;
        (trained_on.is(self.model.graph()) == Some(false)).then(|| {
            format!("{} was trained on another graph than this model has; its run's config/ has that one", quote(name))
        })
    }

    fn mismatch(&self, name: &str, adapter: &Adapter) -> Option<String> {
        let made_for = adapter.base_model.as_deref()?;
        let model = self.model.name()?;
        let same = file_name(made_for.as_ref()).eq_ignore_ascii_case(&file_name(model.as_ref()));
        (!same).then(|| {
            format!(
                "{} was made for {}, and the model is {}",
                quote(name),
                quote(made_for),
                display_path(model.as_ref())
            )
        })
    }
}

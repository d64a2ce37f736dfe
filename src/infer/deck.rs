//! Defines [`Deck`]: a model with a mix of adapters loaded and their sliders set.
//!
//! Every change goes through `Deck::apply`, which takes a whole mix and reads only the adapters that are not loaded
//! yet. The result depends on that mix alone, and not on the changes before it.

use std::{collections::HashMap, fmt, path::Path, sync::Arc};

use candle_core::Device;

use super::{Request, Runner, Sampling, adopted_template, generate_one};
use crate::{
    adapter::{
        Adapter, Registry, Report, Scales,
        file::{self, AdapterFiles},
    },
    config::{Experiment, Mix, MixEntry, Selector, Setting, TemplateChoice, TrainConfig},
    data::{self, Encoder},
    error::{Result, bail},
    files::{Progress, Repo, file_name},
    model::{Model, device::Placement},
    text::{display_path, quote},
};

/// A model with adapters under sliders. With every slider at 0 it is the base model, bit for bit.
pub struct Deck {
    pub(crate) model: Arc<Model>,
    pub(crate) mix: Mix,
    pub(crate) scales: Scales,
    /// For each adapter, what setting its scale last did.
    pub(crate) reports: Vec<Report>,
    /// The loaded adapters, by their paths in the mix.
    loaded: HashMap<String, Arc<Adapter>>,
    /// The path of a run in progress, and the adapter that it is training, which is used in place of that run's files.
    /// While this is set, the run owns the weights of any new modules.
    live: Option<(String, Arc<Adapter>)>,
    pub(crate) modules: NewModuleWeights,
    /// The config from which [`Self::generate`] takes its chat template and system prompt, or `None` for the defaults.
    config: Option<TrainConfig>,
}

impl fmt::Debug for Deck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deck").field("model", &self.model).field("scales", &self.mix.settings()).finish_non_exhaustive()
    }
}

/// Where the current weights of the new modules in a graph.yaml came from.
#[derive(Clone, PartialEq)]
pub(crate) enum NewModuleWeights {
    /// A training run or another deck may have set them.
    Unknown,
    /// They have their initial values.
    Untrained,
    /// They were saved with the adapter at this path.
    FromAdapter(String),
}

/// Each adapter's name and path.
fn names_and_paths(mix: &Mix) -> impl Iterator<Item = (&str, &str)> {
    mix.adapters.iter().map(|(name, entry)| (name.as_str(), entry.path.as_str()))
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
            modules: NewModuleWeights::Unknown,
            config: None,
        }
    }

    /// A deck with no adapters on an experiment's model, with its graph, device, precision, chat template and system
    /// prompt.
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
        let entry = MixEntry::new(Repo::resolve(".".as_ref(), &source.as_ref().to_string_lossy()));
        if mix.adapters.insert(name.into(), entry).is_some() {
            bail!("an adapter named {} is already loaded", quote(name));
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
        let mut config = self.config.clone().map_or_else(|| defaults().map(|defaults| defaults.train), Ok)?;
        if let Some(file) = adopted_template(&config, &self.mix, Some(&self.model.tokenizer))? {
            config.chat_template = TemplateChoice::File(file);
        }
        let encoder = Encoder::new(&self.model.tokenizer, &config, data::now())?;
        let request = Request::new(
            encoder.prompt(prompt)?,
            self.runner().attached,
            &encoder.stops,
            Sampling::greedy(max_new_tokens),
        );
        Ok(generate_one(&self.model, request, &mut |_| {})?.text)
    }

    /// The model under the current scales.
    pub(crate) fn runner(&self) -> Runner<'_> {
        Runner::new(&self.model, &self.scales)
    }

    /// The loaded adapter that has this name in the mix.
    pub(crate) fn adapter(&self, name: &str) -> Option<&Arc<Adapter>> {
        self.loaded.get(&self.mix.adapters.get(name)?.path)
    }

    /// Uses an adapter that is being trained in place of the files at its run's path. `None` goes back to the files.
    /// This takes effect at the next [`Self::apply`].
    pub(crate) fn set_live(&mut self, live: Option<(String, Arc<Adapter>)>) {
        for (path, _) in self.live.iter().chain(&live) {
            self.loaded.remove(path);
        }
        self.live = live;
        self.modules = NewModuleWeights::Unknown;
    }

    /// Loads the adapters that the mix names and sets their sliders, and returns any warnings. If an adapter or a
    /// slider is refused, nothing changes.
    pub(crate) fn apply(&mut self, mix: &Mix, progress: Progress) -> Result<Vec<String>> {
        let (mut loaded, mut warnings) = (HashMap::new(), Vec::new());
        for (name, MixEntry { path, .. }) in &mix.adapters {
            let adapter = match self.loaded.get(path).or(self.live_adapter_at(path)) {
                Some(adapter) => adapter.clone(),
                None => {
                    let advice =
                        self.model.vocabulary_advice(path, progress).map(|advice| format!("{}: {advice}", quote(name)));
                    let adapter = self.read_adapter(path, progress).map_err(|error| {
                        advice
                            .iter()
                            .fold(error, |error, advice| error.note(advice))
                            .at_key(format_args!("adapters.{name}"))
                    })?;
                    warnings.extend(advice);
                    let base_warning =
                        self.base_model_warning(name, &adapter).or_else(|| self.revision_warning(name, &adapter));
                    warnings.extend(adapter.ignored_tensors_warning(name));
                    warnings.extend(base_warning.or_else(|| self.graph_warning(name, path)));
                    Arc::new(adapter)
                }
            };
            loaded.insert(path.clone(), adapter);
        }
        let registry = if names_and_paths(mix).eq(names_and_paths(&self.mix))
            && loaded.keys().all(|path| self.loaded.contains_key(path))
        {
            self.scales.registry().clone()
        } else {
            Registry::new(names_and_paths(mix).map(|(name, path)| (name, &*loaded[path])))
        };
        (self.scales, self.reports) = Scales::of(&registry, mix)?;
        self.mix = mix.clone();
        self.loaded = loaded;
        warnings.extend(self.select_new_module_weights()?);
        Ok(warnings)
    }

    /// The scales of another mix, whose adapters are read from their files, so that training does not change them.
    pub(crate) fn scales_from_files(&self, mix: &Mix, progress: Progress) -> Result<Scales> {
        let mut applied = mix.clone();
        applied.adapters.retain(|_, entry| mix.is_applied(entry));
        // New modules are a part of the model, which has only one set of values for them at a time.
        if !self.model.new_parameters().is_empty() && (self.live.is_some() || *mix != self.mix) {
            bail!("a model with new modules is evaluated only with the Mixer's mix, and not while it trains");
        }
        let adapters = applied.adapters.values().map(|entry| self.read_adapter(&entry.path, progress));
        let adapters = adapters.collect::<Result<Vec<_>>>()?;
        Ok(Scales::of(&Registry::new(applied.adapters.keys().map(String::as_str).zip(&adapters)), &applied)?.0)
    }

    fn live_adapter_at(&self, path: &str) -> Option<&Arc<Adapter>> {
        self.live.as_ref().filter(|(live, _)| live == path).map(|(_, adapter)| adapter)
    }

    /// Sets the weights of the graph's new modules. They are part of the base model, so only one adapter's can be used:
    /// the first that has any, preferring one that is not muted and not at 0. Returns a warning if several have some.
    fn select_new_module_weights(&mut self) -> Result<Option<String>> {
        if self.model.graph_source.is_none() || self.model.compute().is_err() || self.live.is_some() {
            return Ok(None);
        }
        let mut with_modules: Vec<_> =
            self.mix.adapters.iter().filter(|(_, entry)| self.loaded[&entry.path].modules.is_some()).collect();
        with_modules.sort_by_key(|(_, entry)| (!self.mix.is_applied(entry), entry.scale == 0.0));
        let chosen = with_modules.first().map(|(_, entry)| &entry.path);
        let wanted = chosen.map_or(NewModuleWeights::Untrained, |path| NewModuleWeights::FromAdapter(path.clone()));
        if wanted == self.modules {
            return Ok(None);
        }
        self.model.set_modules(chosen.and_then(|path| self.loaded[path].modules.as_deref()))?;
        self.modules = wanted;
        Ok(match with_modules[..] {
            [(name, _), _, ..] => Some(format!(
                "several adapters have weights for the new modules, and those of {} are used",
                quote(name)
            )),
            _ => None,
        })
    }

    /// Reads an adapter, and any weights of new modules beside it, from a folder, file, run or hub id.
    fn read_adapter(&self, path: &str, progress: Progress) -> Result<Adapter> {
        let adapter_path = file::adapter_path(path)?;
        let modules = self.model.read_modules(adapter_path.as_ref())?;
        if modules.is_some() && !Path::new(&adapter_path).join(file::CONFIG).exists() {
            return Ok(Adapter { method: "new modules", modules, ..Adapter::default() });
        }
        // Shapes and names can be checked, and the targets shown, before the model has its weights.
        let device = self.model.compute().map_or(&Device::Cpu, |compute| &compute.device);
        Ok(Adapter {
            modules,
            ..AdapterFiles::find(&adapter_path, progress)?.load(&self.model.base_modules, device, false)?
        })
    }

    /// A warning if the adapter is in a run that was trained on another graph.
    fn graph_warning(&self, name: &str, path: &str) -> Option<String> {
        let trained_on = file::TrainedOn::of_adapter(file::adapter_path(path).ok()?.as_ref())?;
        (trained_on.is(self.model.graph()) == Some(false)).then(|| {
            format!("{} was trained on another graph than this model has; its run's config/ has that one", quote(name))
        })
    }

    /// A warning if the adapter names another revision of the base model than the one that is loaded.
    fn revision_warning(&self, name: &str, adapter: &Adapter) -> Option<String> {
        let made_for = adapter.base_revision.as_deref()?;
        let Repo::Hub(repo) = &self.model.base.as_ref()?.repo else { return None };
        (!repo.is_revision(made_for)).then(|| {
            let loaded = repo.commit().unwrap_or_default();
            format!(
                "{} was made for revision {} of the model, and this is {loaded}; `--model NAME@REVISION` chooses one",
                quote(name),
                quote(made_for)
            )
        })
    }

    /// A warning if the adapter names another base model. Only the last parts of the two names are compared.
    fn base_model_warning(&self, name: &str, adapter: &Adapter) -> Option<String> {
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

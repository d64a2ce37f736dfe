//! [`AdaptedModel`]: a model with a mix of adapters loaded and their sliders set.
//!
//! Every change goes through [`AdaptedModel::apply`], which takes a whole mix and reads only the adapters that are not
//! loaded yet. The result depends on that mix alone, and not on the changes before it.
//!
//! Within a mix, an adapter is *applied* unless it is muted or another is solo. It is *active* if its scale is also
//! not 0.
//!
//! *New modules* are those that a graph.yaml adds to the base model. Their weights are saved with an adapter, but the
//! model holds them, and so can have only one adapter's at a time.

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use candle_core::DType;

use super::{
    Runner,
    adapter_loading::{frozen_copy, load_adapter, read_adapter},
};
use crate::{
    adapter::{Adapter, Registry, Report, Scales},
    config::{Experiment, Mix, MixEntry, Selector},
    error::{Result, bail},
    files::{Repo, sha256},
    model::Model,
    random::Key,
    report::{Reporter, Silent},
    runs::{replace_by_run, turn_off_included_adapters},
    text::quote,
};

/// A model with adapters under sliders. With every slider at 0 it is the base model, bit for bit. Clones share the
/// weights, and have sliders of their own.
#[derive(Clone)]
pub struct AdaptedModel {
    pub model: Arc<Model>,
    pub mix: Mix,
    pub scales: Scales,
    /// For each adapter, what setting its scale last did.
    pub reports: Vec<Report>,
    /// The loaded adapters, by their paths in the mix.
    loaded: HashMap<String, LoadedAdapter>,
    /// The adapter that a run is training, if any. That run then sets the new modules' weights, and the mix does not.
    live: Option<LiveAdapter>,
    /// Which weights the model's new modules have now.
    new_module_weights: NewModuleWeights,
    /// It tells this model apart from others, but not from its clones.
    serial: u64,
}

/// An adapter that is being trained. It is used in place of the files at its run's path.
#[derive(Clone)]
pub struct LiveAdapter {
    pub path: String,
    pub adapter: Arc<Adapter>,
}

#[derive(Clone)]
struct LoadedAdapter {
    adapter: Arc<Adapter>,
    /// It tells apart what one path has held at different times.
    serial: u64,
}

impl LoadedAdapter {
    fn new(adapter: Arc<Adapter>) -> Self {
        Self { adapter, serial: next_serial() }
    }
}

/// A number that this process has not used before.
fn next_serial() -> u64 {
    static USED: AtomicU64 = AtomicU64::new(0);
    USED.fetch_add(1, Ordering::Relaxed)
}

/// Where the current weights of the new modules in a graph.yaml came from.
#[derive(Clone, PartialEq)]
enum NewModuleWeights {
    /// A training run or another user of the model may have set them.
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

/// The registry of a mix's adapters, all of which must be in `loaded`.
fn registry_of(mix: &Mix, loaded: &HashMap<String, LoadedAdapter>) -> Arc<Registry> {
    Registry::new(names_and_paths(mix).map(|(name, path)| (name, &*loaded[path].adapter)))
}

impl AdaptedModel {
    /// The model with no adapters.
    pub fn new(model: impl Into<Arc<Model>>) -> Self {
        Self {
            model: model.into(),
            mix: Mix::default(),
            scales: Scales::default(),
            reports: Vec::new(),
            loaded: HashMap::new(),
            live: None,
            new_module_weights: NewModuleWeights::Unknown,
            serial: next_serial(),
        }
    }

    /// Adds an adapter, from a folder, file, run, sweep or hub id, with its slider at 1. One that another includes goes to 0.
    pub fn load(&mut self, name: &str, source: impl AsRef<Path>, reporter: &dyn Reporter) -> Result<()> {
        Mix::check_name(name)?;
        if self.mix.adapters.contains_key(name) {
            bail!("an adapter named {} is already loaded", quote(name));
        }

        let mut path = Repo::resolve(".".as_ref(), &source.as_ref().to_string_lossy());
        replace_by_run(&mut path, reporter)?;

        let mut mix = self.mix.clone();
        mix.adapters.insert(name.into(), MixEntry::new(path));
        turn_off_included_adapters(&mut mix, reporter);
        self.apply(&mix, reporter)
    }

    /// Unloads an adapter, if there is one of that name.
    pub fn unload(&mut self, name: &str) -> Result<()> {
        let mut mix = self.mix.clone();
        mix.adapters.shift_remove(name);
        self.apply(&mix, &Silent)
    }

    /// Sets an adapter's slider, or with a `glob` one more factor for its targets whose paths match.
    pub fn set_scale(&mut self, name: &str, glob: Option<&str>, value: f64) -> Result<Report> {
        let mut mix = self.mix.clone();
        mix.set(&Selector { adapter: name.into(), glob: glob.map(Into::into) }, value)?;
        self.apply(&mix, &Silent)?;

        let report = self.reports.iter().find(|report| report.adapter == name);
        Ok(report.cloned().unwrap_or_default())
    }

    /// Loads the adapters that the mix names and sets their sliders. If an adapter or a slider is refused, nothing changes.
    pub fn apply(&mut self, mix: &Mix, reporter: &dyn Reporter) -> Result<()> {
        let mut loaded = HashMap::new();
        for (name, path) in names_and_paths(mix) {
            let adapter = match (self.loaded.get(path), self.live_adapter_at(path)) {
                (Some(known), _) => known.clone(),
                (None, Some(live)) => LoadedAdapter::new(live.clone()),
                (None, None) => LoadedAdapter::new(load_adapter(&self.model, name, path, reporter)?.into()),
            };
            loaded.insert(path.to_owned(), adapter);
        }

        // The old registry holds the adapters of the old mix. If one of those was dropped from `self.loaded`, its path
        // now stands for another adapter, so the same names and paths are not enough.
        let lists_same_adapters = names_and_paths(mix).eq(names_and_paths(&self.mix));
        let can_keep_registry = lists_same_adapters && self.has_its_adapters();
        let registry = if can_keep_registry { self.scales.registry().clone() } else { registry_of(mix, &loaded) };
        let scales = Scales::of(&registry, mix)?;

        self.reports = scales.reports();
        self.scales = scales;
        self.mix = mix.clone();
        self.loaded = loaded;
        self.select_new_module_weights(reporter)
    }

    /// Whether [`Self::apply`] would change nothing.
    pub fn is_up_to_date_with(&self, mix: &Mix) -> bool {
        let must_set_new_modules = self.mix_sets_new_modules() && self.new_module_weights == NewModuleWeights::Unknown;
        self.mix == *mix && self.has_its_adapters() && !must_set_new_modules
    }

    /// Whether all the adapters of its own mix are loaded. After [`Self::set_live`] one may not be.
    pub fn has_its_adapters(&self) -> bool {
        self.mix.adapters.values().all(|entry| self.loaded.contains_key(&entry.path))
    }

    /// The model under the current scales.
    pub fn runner(&self) -> Runner {
        Runner::new(&self.model, &self.scales)
    }

    /// The model without adapters.
    pub fn base_runner(&self) -> Runner {
        Runner::new(&self.model, &Scales::default())
    }

    /// The model with the loaded adapters at the scales of `mix`. An empty mix gives the base model.
    pub fn runner_at(&self, mix: &Mix) -> Result<Runner> {
        if mix.adapters.is_empty() {
            return Ok(self.base_runner());
        }
        Ok(Runner::new(&self.model, &Scales::of(self.scales.registry(), mix)?))
    }

    /// The model under any mix, whose adapters are read from their files, so that training does not change them.
    pub fn runner_from_files(&self, mix: &Mix, reporter: &dyn Reporter) -> Result<Runner> {
        if mix.adapters.is_empty() {
            return Ok(self.base_runner());
        }
        // New modules are a part of the model, which has only one set of values for them at a time.
        if self.has_new_modules() && (self.is_in_training() || *mix != self.mix) {
            bail!("a model with new modules is evaluated only with the Mixer's mix, and not while it trains");
        }

        // An adapter that is not applied changes nothing, so its files are not read.
        let mut needed = mix.clone();
        needed.adapters.retain(|_, entry| mix.is_applied(entry));

        let mut loaded = HashMap::new();
        for (_, path) in names_and_paths(&needed) {
            let adapter = read_adapter(&self.model, path, reporter)?;
            loaded.insert(path.to_owned(), LoadedAdapter::new(adapter.into()));
        }
        Ok(Runner::new(&self.model, &Scales::of(&registry_of(&needed, &loaded), &needed)?))
    }

    /// The scales of another mix, over adapters of its own. One that this model has not loaded is taken from `others`, or
    /// is read and added to those.
    pub fn scales_of_other_mix(
        &self,
        mix: &Mix,
        others: &mut HashMap<String, Arc<Adapter>>,
        reporter: &dyn Reporter,
    ) -> Result<Scales> {
        for (name, path) in names_and_paths(mix) {
            if let Some(loaded) = self.loaded.get(path) {
                others.insert(path.into(), loaded.adapter.clone());
            } else if !others.contains_key(path) {
                others.insert(path.into(), load_adapter(&self.model, name, path, reporter)?.into());
            }
        }

        let registry = Registry::new(names_and_paths(mix).map(|(name, path)| (name, &*others[path])));
        Scales::of(&registry, mix)
    }

    /// The loaded adapter that has this name in the mix.
    pub fn adapter(&self, name: &str) -> Option<&Arc<Adapter>> {
        let path = &self.mix.adapters.get(name)?.path;
        Some(&self.loaded.get(path)?.adapter)
    }

    /// Uses an adapter that is being trained in place of its run's files. `None` goes back to the files. This takes effect
    /// at the next [`Self::apply`].
    pub fn set_live(&mut self, live: Option<LiveAdapter>) {
        // Both paths now stand for another adapter than the one that was loaded for them.
        if let Some(old) = &self.live {
            self.loaded.remove(&old.path);
        }
        if let Some(new) = &live {
            self.loaded.remove(&new.path);
        }
        self.live = live;
        self.new_module_weights = NewModuleWeights::Unknown;
    }

    /// Whether a run is training an adapter on this model.
    pub fn is_in_training(&self) -> bool {
        self.live.is_some()
    }

    /// Makes the next [`Self::apply`] read every adapter again.
    pub fn forget_adapters(&mut self) {
        self.loaded.clear();
    }

    /// A clone that has a copy of the adapter in training, so that training can go on without changing it. New modules
    /// are not copied: they are a part of the model.
    pub fn snapshot(&self) -> Result<Self> {
        let mut snapshot = self.clone();
        if let Some(live) = snapshot.live.take()
            && self.loaded.contains_key(&live.path)
        {
            let copy = frozen_copy(&self.model, &live.adapter)?;
            snapshot.loaded.insert(live.path, LoadedAdapter::new(copy.into()));
            snapshot.scales = Scales::of(&registry_of(&self.mix, &snapshot.loaded), &self.mix)?;
        }
        Ok(snapshot)
    }

    /// The base model with no adapter. That is another model if this has new modules, since their weights are the mix's.
    pub(crate) fn without_training(&self, experiment: &Experiment) -> Result<Self> {
        if self.has_new_modules() {
            return Ok(Self::new(self.model.with_untrained_modules(experiment)?));
        }
        Ok(Self::new(self.model.clone()))
    }

    /// Whether the model has modules from a graph.yaml, whose weights depend on the mix and on training.
    pub fn has_new_modules(&self) -> bool {
        self.model.graph_source.is_some() && !self.model.new_parameters().is_empty()
    }

    /// A hash of the base's weights, the applied adapters' and their scales, which is the same in every process.
    pub fn digest(&self) -> Result<String> {
        let mut description = format!("{:?} {:?}", self.model.weights_checksum(), self.mix.settings());

        let mut parameters = self.model.new_parameters();
        for (name, _) in self.mix.applied() {
            parameters.extend(self.adapter(name).into_iter().flat_map(|adapter| adapter.parameters()));
        }
        for parameter in parameters {
            let values: Vec<f32> = parameter.values()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
            description += &sha256(bytemuck::cast_slice(&values));
        }
        Ok(sha256(description.as_bytes()))
    }

    /// A hash that changes whenever the weights of the model without adapters do.
    pub fn base_version(&self) -> Key {
        let version = Key(self.serial);
        if self.has_new_modules() { version.with(self.model.weights_version()) } else { version }
    }

    /// A hash that changes whenever the weights of the adapter at this path do.
    pub fn adapter_version(&self, path: &str) -> Key {
        const NOT_LOADED: u64 = u64::MAX;
        let version = Key(self.loaded.get(path).map_or(NOT_LOADED, |loaded| loaded.serial));
        let is_live = self.live_adapter_at(path).is_some();
        if is_live { version.with(self.model.weights_version()) } else { version }
    }

    /// A hash of all that [`Self::runner_at`] computes with: the weights as they are now, and the scales of `mix`. What
    /// is cached under it never needs to be discarded.
    pub fn version_at(&self, mix: &Mix) -> Key {
        let mut version = self.base_version();
        // Only an active adapter's weights reach the output.
        for (_, entry) in mix.active() {
            version = version.with(self.adapter_version(&entry.path).0);
        }
        for scale_text in mix.settings() {
            version = version.named(&scale_text);
        }
        version
    }

    fn live_adapter_at(&self, path: &str) -> Option<&Arc<Adapter>> {
        self.live.as_ref().filter(|live| live.path == path).map(|live| &live.adapter)
    }

    /// Whether [`Self::apply`] is to set the weights of the new modules, of which a graph.yaml may also have none. It
    /// cannot before the model's weights are loaded, and during a run they are the run's.
    fn mix_sets_new_modules(&self) -> bool {
        let has_graph_file = self.model.graph_source.is_some();
        has_graph_file && self.model.has_weights() && !self.is_in_training()
    }

    /// Sets the weights of the graph's new modules. They are part of the base model, so only one adapter's can be used:
    /// the first that has any, preferring one that is applied, and then one that is not at 0.
    fn select_new_module_weights(&mut self, reporter: &dyn Reporter) -> Result<()> {
        if !self.mix_sets_new_modules() {
            return Ok(());
        }

        let mut candidates: Vec<_> = self.mix.adapters.iter().collect();
        candidates.retain(|(_, entry)| self.loaded[&entry.path].adapter.modules.is_some());
        let has_several = candidates.len() > 1;

        if candidates.iter().any(|(_, entry)| self.mix.is_applied(entry)) {
            candidates.retain(|(_, entry)| self.mix.is_applied(entry));
        }
        let first_not_at_zero = candidates.iter().find(|(_, entry)| entry.scale != 0.0);
        let chosen = first_not_at_zero.or(candidates.first()).copied();
        let chosen_path = chosen.map(|(_, entry)| &entry.path);

        let wanted = match chosen_path {
            Some(path) => NewModuleWeights::FromAdapter(path.clone()),
            None => NewModuleWeights::Untrained,
        };
        if wanted == self.new_module_weights {
            return Ok(());
        }

        if has_several && let Some((name, _)) = chosen {
            let name = quote(name);
            reporter.warn(&format!("several adapters have weights for the new modules, and those of {name} are used"));
        }

        // A failure may leave only some of the weights set, and the next call must then set them all again.
        self.new_module_weights = NewModuleWeights::Unknown;
        let weights = chosen_path.and_then(|path| self.loaded[path].adapter.modules.as_deref());
        self.model.set_modules(weights)?;
        self.new_module_weights = wanted;
        Ok(())
    }
}

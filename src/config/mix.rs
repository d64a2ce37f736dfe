//! mix.yaml: which adapters are loaded for inference, and the scale of each, as a whole and by target module.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    load::{deserialize::limit_errors, source::Source, train_file::root_of},
    schema::{declare::HoldsPath, eval_set::EvalSets, mix_entry::MixEntry, names::first_free_name, rules::Rules},
};
use crate::{
    error::{Error, FileResult, Result, bail, input_error},
    files::{Repo, Staged, backup_path, resolve, write_atomic},
    text::quote,
};

// The contents of mix.yaml.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Mix {
    /// The base model, where there is no train file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The adapters, by name.
    pub adapters: IndexMap<String, MixEntry>,
    /// More data on which to score and tune the mix, written as `eval_sets` is.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub sets: EvalSets,
    /// How much each set counts in tuning, by name. The default is 1, and 0 leaves a set out.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub weights: IndexMap<String, f64>,
    /// The mix's loss on each set when it was saved. It is only a record.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub losses: IndexMap<String, f64>,
}

/// Names one scale in a mix: an adapter's overall scale, or the factor for its target modules that match a glob.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selector {
    pub adapter: String,
    pub glob: Option<String>,
}

/// A slider, and the value that it is to have.
pub struct ScaleSetting {
    pub slider: Selector,
    pub value: f64,
}

impl Selector {
    /// The selector of an adapter's overall scale.
    pub fn adapter(name: &str) -> Self {
        Self { adapter: name.into(), glob: None }
    }

    /// Parses `NAME[:GLOB]=VALUE`, as `--scale` takes it.
    pub fn parse_setting(text: &str) -> Result<ScaleSetting> {
        let Some((selector, value)) = text.rsplit_once('=') else { bail!("{} is not NAME[:GLOB]=VALUE", quote(text)) };
        let value = value.trim().parse().map_err(|_| input_error!("{} is not a number", quote(value)))?;

        let selector = match selector.split_once(':') {
            Some((adapter, glob)) => Self { adapter: adapter.into(), glob: Some(glob.into()) },
            None => Self::adapter(selector),
        };
        Ok(ScaleSetting { slider: selector, value })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.adapter)?;
        if let Some(glob) = &self.glob {
            write!(f, ":{glob}")?;
        }
        Ok(())
    }
}

impl Mix {
    /// Parses a mix.yaml, whose relative paths start at `root`.
    pub fn parse(source: &Source, root: &Path) -> Result<Self> {
        let mut mix: Self = source.parse()?;
        for name in mix.adapters.keys() {
            if let Err(error) = Self::check_name(name) {
                return Err(source.locate(error.at_key(format_args!("adapters.{name}"))));
            }
        }

        for path in mix.paths_mut() {
            *path = Repo::resolve(root, path);
        }

        // The whole file has been parsed, so no key needs to be skipped.
        let mut rules = Rules::skipping(Vec::new());
        for (name, set) in &mut mix.sets {
            set.validate("sets", name, &mut rules);
            set.map_path(&|path| resolve(root, path));
        }
        for (name, &weight) in &mix.weights {
            rules.require(weight >= 0.0, &format!("weights.{name}"), "must be 0 or more");
        }
        Error::all(rules.errors).map_err(|error| limit_errors(source.locate(error)))?;
        Ok(mix)
    }

    /// Reads any file that holds a mix. Its relative paths start where those of a train file beside it would.
    pub fn load(file: &Path) -> Result<Self> {
        let source = Source::read(file)?;
        let mix = Self::parse(&source, root_of(file))?;
        Ok(mix.without_losses())
    }

    /// This mix without its record of losses, which holds only until something changes.
    pub fn without_losses(self) -> Self {
        Self { losses: IndexMap::new(), ..self }
    }

    /// How much the set of this name counts in tuning.
    pub fn weight(&self, set: &str) -> f64 {
        self.weights.get(set).copied().unwrap_or(1.0)
    }

    /// Sets a set's weight from the text that the user typed.
    pub fn set_weight(&mut self, set: &str, text: &str) -> Result<()> {
        let weight = match text.trim().parse() {
            Ok(weight) if (0.0..=1e6).contains(&weight) => weight,
            _ => bail!("a weight is a number from 0 to 1000000, not {}", quote(text)),
        };
        self.weights.insert(set.into(), weight);
        Ok(())
    }

    /// Writes the mix to `file`. If the old file holds anything that [`Self::save`] would not have written, such as a
    /// comment, a copy of it is kept.
    pub fn save(&self, file: &Path, root: &Path) -> Result<()> {
        if file.exists() && !Self::is_generated(file, root) {
            Self::back_up(file)?;
        }
        write_atomic(file, self.to_yaml(root)?)
    }

    /// Whether `file` has exactly the text that saving its mix would write.
    fn is_generated(file: &Path, root: &Path) -> bool {
        let Ok(source) = Source::read(file) else { return false };
        let Ok(mix) = Self::parse(&source, root) else { return false };
        mix.to_yaml(root).is_ok_and(|text| text == source.text)
    }

    /// Writes the mix to `file`, and returns where a copy of the old file is kept, if there was one.
    pub fn save_with_backup(&self, file: &Path, root: &Path) -> Result<Option<PathBuf>> {
        let backup = if file.exists() { Some(Self::back_up(file)?) } else { None };
        write_atomic(file, self.to_yaml(root)?)?;
        Ok(backup)
    }

    fn back_up(file: &Path) -> Result<PathBuf> {
        let backup = backup_path(file);
        let staged = Staged::new(&backup)?;
        std::fs::copy(file, staged.path()).writing(&backup)?;
        staged.publish_new()?;
        Ok(backup)
    }

    /// The text of its file. Paths inside `root` are relative to it, so that the folder can be moved.
    fn to_yaml(&self, root: &Path) -> Result<String> {
        let mut mix = self.clone();
        for path in mix.paths_mut() {
            if let Ok(inside) = Path::new(path).strip_prefix(root) {
                // Without the `./`, a missing path such as `runs/one` would be read back as a hub id.
                *path = format!("./{}", inside.display());
            }
        }
        for set in mix.sets.values_mut() {
            set.map_path(&|path| match path.strip_prefix(root) {
                Ok(inside) => Path::new(".").join(inside),
                Err(_) => path.into(),
            });
        }

        serde_yaml::to_string(&mix).map_err(Error::failure)
    }

    /// This mix, followed by the adapters and sets of `other` that it lacks. Those adapters are muted, so it computes the
    /// same.
    pub fn keeping_adapters_of(&self, other: &Self) -> Self {
        // Where both have a set or a weight of one name, this mix's replaces the other's.
        let mut mix = Self { sets: other.sets.clone(), weights: other.weights.clone(), ..self.clone() };
        mix.sets.extend(self.sets.clone());
        mix.weights.extend(self.weights.clone());

        for (name, entry) in &other.adapters {
            if self.adapters.values().any(|present| present.path == entry.path) {
                continue;
            }
            let name = if mix.adapters.contains_key(name) { mix.name_for(&entry.path) } else { name.clone() };
            mix.adapters.insert(name, MixEntry { muted: true, solo: false, ..entry.clone() });
        }
        mix
    }

    /// The paths of the model and of the adapters.
    fn paths_mut(&mut self) -> Vec<&mut String> {
        let mut paths = Vec::new();
        if let Some(model) = &mut self.model {
            paths.push(model);
        }
        for entry in self.adapters.values_mut() {
            paths.push(&mut entry.path);
        }
        paths
    }

    /// Fails if `name` could not be written in `NAME[:GLOB]=VALUE`.
    pub fn check_name(name: &str) -> Result<()> {
        if name.is_empty() || name.contains([':', '=']) {
            bail!("{} cannot name an adapter: a name is not empty, and has no `:` or `=`", quote(name));
        }
        Ok(())
    }

    /// A name for the adapter at `path` that no adapter in this mix has yet.
    pub fn name_for(&self, path: &str) -> String {
        let origin = MixEntry::new(path).origin();
        let mut stem = without_date(&origin).trim_end_matches(".gguf").replace([':', '='], "-");
        if stem.is_empty() {
            stem = "adapter".into();
        }
        first_free_name(&stem, |name| self.adapters.contains_key(name))
    }

    /// The scale that a selector names, or 1 if it has not been set.
    pub fn value(&self, selector: &Selector) -> f64 {
        let Some(entry) = self.adapters.get(&selector.adapter) else {
            return 1.0;
        };
        match &selector.glob {
            None => entry.scale,
            Some(glob) => entry.scales.get(glob).copied().unwrap_or(1.0),
        }
    }

    /// Sets the scale that a selector names. The adapter must be in the mix, and the value finite as an `f32`.
    pub fn set(&mut self, selector: &Selector, value: f64) -> Result<()> {
        if !(value as f32).is_finite() {
            bail!("the scale of {} must be a finite number, not {value:e}", quote(&selector.to_string()));
        }
        let Some(entry) = self.adapters.get_mut(&selector.adapter) else {
            let error = input_error!("no adapter is named {}", quote(&selector.adapter));
            return Err(error.with_candidates(&selector.adapter, self.adapters.keys()));
        };

        if let Some(glob) = &selector.glob {
            entry.scales.insert(glob.clone(), value);
        } else {
            entry.scale = value;
        }
        Ok(())
    }

    /// Whether an adapter is applied: it is solo, or it is not muted and no other is solo.
    pub fn is_applied(&self, entry: &MixEntry) -> bool {
        if entry.solo {
            return true;
        }
        !entry.muted && !self.adapters.values().any(|other| other.solo)
    }

    /// The adapters that are applied, at any scale.
    pub fn applied(&self) -> impl Iterator<Item = (&String, &MixEntry)> {
        self.adapters.iter().filter(|(_, entry)| self.is_applied(entry))
    }

    /// The adapters that change the model's output: those that are applied, at a scale other than 0.
    pub fn active(&self) -> impl Iterator<Item = (&String, &MixEntry)> {
        self.applied().filter(|(_, entry)| entry.scale != 0.0)
    }

    /// Every scale that is set, as `--scale` takes them. An adapter that is not applied has a scale of 0.
    pub fn settings(&self) -> Vec<String> {
        let mut settings = Vec::new();
        for (name, entry) in &self.adapters {
            let scale = if self.is_applied(entry) { entry.scale } else { 0.0 };
            settings.push(format!("{name}={scale}"));

            for (glob, value) in &entry.scales {
                settings.push(format!("{name}:{glob}={value}"));
            }
        }
        settings
    }
}

/// A name without the date and time with which a run's folder begins.
fn without_date(name: &str) -> &str {
    const DATE_LENGTH: usize = "YYYYMMDD-HHMMSS-".len();

    match name.split_at_checked(DATE_LENGTH) {
        Some((start, rest)) if start.chars().all(|c| c.is_ascii_digit() || c == '-') => rest,
        _ => name,
    }
}

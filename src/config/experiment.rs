//! An experiment: a folder's config files, layered over the defaults and under any `--set`.
//!
//! An experiment that exists has passed every check, and all its paths are absolute. It keeps the text of its files, so
//! that it can be overridden again, and so that a later error can be shown at its line.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    load::{
        layers::{Layers, Mistakes},
        other_tools::refuse_recipe,
        setting::Setting,
        source::Source,
        train_file::{find_here, root_of},
    },
    mix::Mix,
    schema::{
        data_source::DataDir,
        declare::{ConfigStruct, File},
        graph::{Step, steps},
        keys::{DataConfig, InjectConfig, TrainConfig, takes_hub_id},
        train::TemplateChoice,
    },
};
use crate::{
    error::{Error, FileResult, Result, bail, input_error},
    files::{Repo, absolute, file_name, is_dataset_id, resolve, write_atomic},
    text::display_path,
};

/// The index of graph.yaml in an experiment's sources, after the three of [`File`].
const GRAPH: usize = 3;
const GRAPH_FILE: &str = "graph.yaml";
/// The usual names of an experiment's sources, in their order.
const FILE_NAMES: [&str; 4] = [File::Train.name(), File::Data.name(), File::Inject.name(), GRAPH_FILE];
const DATA_DIR_RULE: &str = "is required: a folder or a file of rows";

/// Everything that a run needs to know.
///
/// Its serde form passes between processes of one version. To store an experiment, keep its YAML files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experiment {
    /// The folder that the files' paths start from.
    pub(crate) root: PathBuf,
    pub(crate) train: TrainConfig,
    pub(crate) data: DataConfig,
    pub(crate) inject: InjectConfig,
    pub(crate) graph: Option<Vec<Step>>,
    /// The files as they were read, indexed by [`File`] and then by [`GRAPH`].
    sources: [Option<Source>; 4],
    /// Each `--set`, in the order given.
    overrides: Vec<Setting>,
}

impl Experiment {
    /// Reads a train file, or the folder of a `train.yaml`, and the files beside it.
    pub fn load(config: impl AsRef<Path>) -> Result<Self> {
        Self::open(config.as_ref(), Vec::new())
    }

    /// Returns a copy of this experiment with one key changed, as by `--set KEY=VALUE`. The value is YAML.
    pub fn with(&self, key: &str, value: &str) -> Result<Self> {
        self.overridden([format!("{key}={value}").parse()?])
    }

    /// Reads a train file, or the folder of a `train.yaml`, and applies `overrides`. The other config files are read
    /// only beside a file that is named `train.yaml`.
    pub(crate) fn open(config: &Path, overrides: Vec<Setting>) -> Result<Self> {
        let config = absolute(config);
        let file = match config.is_dir() {
            true => find_here(&config).ok_or_else(|| {
                input_error!("{} has no train.yaml; `loradeck init` writes one", display_path(&config))
            })?,
            false => config,
        };
        let folder = file.parent().unwrap_or(Path::new("/"));
        let beside = |name: &str| {
            let (path, misnamed) = (folder.join(name), folder.join(name).with_extension("yml"));
            match file_name(&file) == File::Train.name() {
                true if misnamed.exists() && !path.exists() => {
                    bail!("{} would not be read: name it {name}", display_path(&misnamed))
                }
                true => Source::read_if_present(&path),
                false if file_name(&file) == "train.yml" && (path.exists() || misnamed.exists()) => {
                    bail!("{name} is read only beside a train.yaml: give {} that name", display_path(&file))
                }
                false => Ok(None),
            }
        };
        let train_file = Source::read(&file)?;
        refuse_recipe(&train_file)?;
        let sources = [Some(train_file), beside(File::Data.name())?, beside(File::Inject.name())?, beside(GRAPH_FILE)?];
        Self::assemble(root_of(&file).into(), sources, overrides)
    }

    /// Reads the experiment of the train file `config` from the copies that [`Self::copy_files`] made in `copies`.
    pub(crate) fn from_copies(config: &Path, copies: &Path, overrides: Vec<Setting>) -> Result<Self> {
        let config = absolute(config);
        let mut sources: [Option<Source>; 4] = Default::default();
        for (index, name) in FILE_NAMES.into_iter().enumerate() {
            let is_train_file = index == File::Train as usize;
            let copy = copies.join(name);
            let copy = if is_train_file { Some(Source::read(&copy)?) } else { Source::read_if_present(&copy)? };
            let path = if is_train_file { config.clone() } else { config.with_file_name(name) };
            sources[index] = copy.map(|copy| Source { path, ..copy });
        }
        Self::assemble(root_of(&config).into(), sources, overrides)
    }

    /// Copies its files, as they were read, into a folder in `parent` that is named for their text. Returns that folder.
    pub(crate) fn copy_files(&self, parent: &Path) -> Result<PathBuf> {
        let texts = self.sources.each_ref().map(|source| source.as_ref().map(|source| &source.text));
        let folder = parent.join(format!(".config-{}", crate::random::short_hash(&format!("{texts:?}"))));
        for (name, text) in FILE_NAMES.into_iter().zip(texts) {
            text.map_or(Ok(()), |text| write_atomic(&folder.join(name), text))?;
        }
        Ok(folder)
    }

    /// The experiment that a train file with this text would be.
    pub(crate) fn of_text(file: &Path, text: String) -> Result<Self> {
        Self::assemble(root_of(file).into(), [Some(Source { path: file.into(), text }), None, None, None], Vec::new())
    }

    /// An experiment of only the defaults and `overrides`, for commands that have a model and no config file.
    pub(crate) fn bare(root: &Path, overrides: Vec<Setting>) -> Result<Self> {
        Self::assemble(absolute(root), Default::default(), overrides)
    }

    /// Reads this experiment's files from disk again, and keeps its overrides.
    pub(crate) fn reload(&self) -> Result<Self> {
        self.file().map_or_else(|| Ok(self.clone()), |file| Self::open(file, self.overrides.clone()))
    }

    /// Returns a copy with more overrides after its own. No file is read again.
    pub(crate) fn overridden(&self, more: impl IntoIterator<Item = Setting>) -> Result<Self> {
        Self::assemble(self.root.clone(), self.sources.clone(), self.overrides.iter().cloned().chain(more).collect())
    }

    /// Layers the files and overrides over the defaults, and checks the result. The error holds every mistake.
    fn assemble(root: PathBuf, sources: [Option<Source>; 4], overrides: Vec<Setting>) -> Result<Self> {
        let layers = Layers::new(&sources, &overrides);
        let mut mistakes = Mistakes::default();
        layers.check_override_keys(&mut mistakes);
        let train: Option<TrainConfig> = layers.read(File::Train, &mut mistakes);
        let data: Option<DataConfig> = layers.read(File::Data, &mut mistakes);
        let inject: Option<InjectConfig> = layers.read(File::Inject, &mut mistakes);
        let graph = sources[GRAPH].as_ref().and_then(|source| steps(source).map_err(|e| mistakes.errors.push(e)).ok());

        let mut rules = mistakes.rules();
        if let Some(train) = &train {
            train.validate(&mut rules);
            let has_model = train.base_model.is_some() || sources[GRAPH].is_some();
            rules.require(has_model, "base_model", "is required: a hub id or a folder");
            let has_train_file = sources[File::Train as usize].is_some();
            rules.require(train.data_dir.is_some() || !has_train_file, "data_dir", DATA_DIR_RULE);
            let is_prepared = data.as_ref().is_some_and(|data| data.seed_path.is_some());
            let is_list = matches!(train.data_dir, Some(DataDir::Sources(_)));
            rules.require(
                !(is_prepared && is_list),
                "data_dir",
                "must be one folder, for the files that are made from `seed_path`",
            );
        }
        data.iter().for_each(|data| data.validate(&mut rules));
        inject.iter().for_each(|inject| inject.validate(&mut rules));
        mistakes.errors.extend(rules.errors.into_iter().map(|error| layers.locate_one(error, None)));
        layers.report(mistakes)?;

        let (Some(train), Some(data), Some(inject)) = (train, data, inject) else {
            return Err(Error::failure("a config file could not be read, and no cause was found"));
        };
        let mut experiment = Self { root, train, data, inject, graph, sources, overrides };
        experiment.train.normalize_objective();
        experiment.resolve_paths();
        Ok(experiment)
    }

    /// Makes every path absolute. One from a file starts at the root, and one from `--set` at the current folder.
    fn resolve_paths(&mut self) {
        let root = self.root.clone();
        let (overrides, is_prepared) = (self.overrides.clone(), self.data.seed_path.is_some());
        self.map_paths(|key, path| {
            // A reward's command belongs to the experiment, wherever it is given.
            let base = if key != "rewards" && overrides.iter().any(|setting| setting.gives_path_at(key)) {
                Path::new(".")
            } else {
                &root
            };
            if key == "data_dir" && !is_prepared && is_dataset_id(base, path) {
                return path.into();
            }
            if takes_hub_id(key) { Repo::resolve(base, &path.to_string_lossy()).into() } else { resolve(base, path) }
        });
        // The overrides get the absolute paths too, because a process in another folder may apply them again.
        let settings = Value::from(self.settings());
        let may_hold_paths = |setting: &&mut Setting| {
            setting.value.is_string() || setting.covers("eval_sets") || setting.covers("data_dir")
        };
        for setting in self.overrides.iter_mut().filter(may_hold_paths) {
            let resolved = settings.pointer(&format!("/{}", setting.key.replace('.', "/")));
            setting.value = resolved.cloned().unwrap_or(setting.value.take());
        }
    }

    /// Replaces the value of every key that may be a path by what `change` returns for that key and value.
    pub(crate) fn map_paths(&mut self, change: impl Fn(&str, &Path) -> PathBuf) {
        self.train.map_paths("", &change);
        self.data.map_paths("", &change);
        self.inject.map_paths("", &change);
    }

    /// `data_dir`, which only an experiment without a train file can lack.
    pub(crate) fn data_dir(&self) -> Result<&DataDir> {
        self.train.data_dir.as_ref().ok_or_else(|| input_error!("`data_dir` {DATA_DIR_RULE}").at_key("data_dir"))
    }

    /// Shows an error that blames a key at that key's line. Keys of graph.yaml begin with `graph.`.
    pub(crate) fn locate(&self, error: Error) -> Error {
        let layers = Layers::new(&self.sources, &self.overrides);
        error.map_each(|error| match &self.sources[GRAPH] {
            Some(source) if error.key().is_some_and(|key| key.starts_with("graph.")) => {
                source.locate(error.strip_key_prefix("graph."))
            }
            _ => layers.locate_one(error, None),
        })
    }

    /// The train file, unless this is only the defaults.
    pub(crate) fn file(&self) -> Option<&Path> {
        self.sources[File::Train as usize].as_ref().map(|source| source.path.as_path())
    }

    /// The file that a key is in, or would be.
    pub(crate) fn file_of(&self, key: &str) -> Option<PathBuf> {
        match File::of(key) {
            Some(File::Train) => self.file().map(Into::into),
            other => Some(self.file()?.with_file_name(other.map_or(GRAPH_FILE, File::name))),
        }
    }

    /// The line of a key in its file, or that of the nearest enclosing key, if either is written there.
    pub(crate) fn line_of(&self, key: &str) -> Option<usize> {
        self.sources[File::of(key)? as usize].as_ref()?.line_of(key)
    }

    /// The text of graph.yaml, if there is one.
    pub(crate) fn graph_text(&self) -> Option<&str> {
        self.sources[GRAPH].as_ref().map(|source| source.text.as_str())
    }

    pub(super) fn train_source(&self) -> Option<&Source> {
        self.sources[File::Train as usize].as_ref()
    }

    pub(crate) fn overrides(&self) -> &[Setting] {
        &self.overrides
    }

    /// The experiment's name: that of its root folder for a `train.yaml`, and the file's stem for any other file.
    pub(crate) fn name(&self) -> String {
        match self.file().filter(|file| file_name(file) != File::Train.name()) {
            Some(file) => file.file_stem().unwrap_or_default().to_string_lossy().into(),
            None => file_name(&self.root),
        }
    }

    /// Where this experiment's mix is saved, whether or not that file exists.
    pub(crate) fn mix_file(&self) -> PathBuf {
        match self.file() {
            Some(file) if file_name(file) == File::Train.name() => file.with_file_name("mix.yaml"),
            Some(file) => file.with_extension("mix.yaml"),
            None => self.root.join("mix.yaml"),
        }
    }

    /// Reads the mix from [`Self::mix_file`], if that exists.
    pub(crate) fn saved_mix(&self) -> Result<Option<Mix>> {
        Source::read_if_present(&self.mix_file())?
            .map(|source| Mix::parse(&source, &self.root).map(Mix::without_losses))
            .transpose()
    }

    /// Every file whose change would change this experiment.
    pub(crate) fn watched(&self) -> Vec<PathBuf> {
        let Some(train_file) = self.file() else { return self.inputs() };
        let beside = [File::Data.name(), File::Inject.name(), GRAPH_FILE].map(|name| train_file.with_file_name(name));
        std::iter::once(train_file.into()).chain(beside).chain(self.inputs()).collect()
    }

    /// The template file and the seed file, where there are any.
    pub(crate) fn inputs(&self) -> Vec<PathBuf> {
        let template =
            if let TemplateChoice::File(path) = &self.train.chat_template { Some(path.clone()) } else { None };
        template.into_iter().chain(self.data.seed_path.clone()).collect()
    }

    /// The values of train.yaml, data.yaml and inject.yaml in one mapping, nested as in the files, with defaults filled
    /// in.
    pub(crate) fn settings(&self) -> Map<String, Value> {
        self.values_by_file().into_iter().flat_map(|(_, values)| values).collect()
    }

    /// The complete values of each file that has defaults.
    fn values_by_file(&self) -> [(File, Map<String, Value>); 3] {
        fn object(config: &impl Serialize) -> Map<String, Value> {
            serde_json::to_value(config).ok().and_then(|value| value.as_object().cloned()).unwrap_or_default()
        }
        [(File::Train, object(&self.train)), (File::Data, object(&self.data)), (File::Inject, object(&self.inject))]
    }

    /// Writes the config files into `folder` with every value spelled out, so that they depend on no default, flag or
    /// current folder.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder).writing(folder)?;
        for (file, values) in self.values_by_file() {
            let path = folder.join(file.name());
            write_atomic(&path, serde_yaml::to_string(&values).map_err(std::io::Error::other).writing(&path)?)?;
        }
        self.graph_text().map_or(Ok(()), |text| write_atomic(&folder.join(GRAPH_FILE), text))
    }
}

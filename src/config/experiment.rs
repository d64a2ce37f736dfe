//! An experiment: a folder's config files, layered over the defaults and under any `--set`.
//!
//! An experiment that exists has passed every check, and all its paths are absolute. It keeps the text of its files, so
//! that it can be overridden again, and so that a later error can be shown at its line.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    NamedMixes,
    load::{
        config_files::{ConfigFiles, GRAPH_FILE},
        layers::{Layers, Mistakes},
        setting::Setting,
        source::Source,
        train_file::{find_here, root_of},
    },
    mix::Mix,
    schema::{
        data_source::DataDir,
        declare::{ConfigStruct, File, HoldsPath},
        graph::{Step, steps},
        keys::{DataConfig, InjectConfig, TrainConfig, takes_hub_id},
        rules::Rules,
        train::TemplateChoice,
    },
};
use crate::{
    error::{Error, FileResult, Result, bail, input_error},
    files::{Commits, Repo, absolute, file_name, is_dataset_id, resolve, write_atomic},
    text::display_path,
};

const DATA_DIR_RULE: &str = "is required: a folder or a file of rows";
/// The key that [`Experiment::map_paths`] gives for the paths in a source's teacher.
const SOURCE_TEACHER: &str = "data_dir.teacher";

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
    /// The commits at which its repositories on the hub are opened. They are no settings, so no config file has them.
    pub(crate) commits: Commits,
    /// The files as they were read.
    sources: ConfigFiles<Source>,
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
        let setting = format!("{key}={value}").parse()?;
        self.overridden([setting])
    }

    /// Reads a train file, or the folder of a `train.yaml`, and applies `overrides`. The other config files are read
    /// only beside a file that is named `train.yaml`.
    pub(crate) fn open(config: &Path, overrides: Vec<Setting>) -> Result<Self> {
        let mut train_file = absolute(config);
        if train_file.is_dir() {
            let folder = train_file;
            let Some(found) = find_here(&folder) else {
                bail!("{} has no train.yaml; `loradeck init` writes one", display_path(&folder));
            };
            train_file = found;
        }

        let sources = ConfigFiles::read(&train_file)?;
        Self::assemble(root_of(&train_file).into(), sources, overrides)
    }

    /// Reads the experiment of the train file `config` from the copies that [`Self::copy_files`] made in `copies`.
    pub(crate) fn from_copies(config: &Path, copies: &Path, overrides: Vec<Setting>) -> Result<Self> {
        let train_file = absolute(config);
        let sources = ConfigFiles::read_copies(&train_file, copies)?;
        Self::assemble(root_of(&train_file).into(), sources, overrides)
    }

    /// Copies its files, as they were read, into a folder in `parent` that is named for their text. Returns that folder.
    pub(crate) fn copy_files(&self, parent: &Path) -> Result<PathBuf> {
        self.sources.copy_into(parent)
    }

    /// The experiment that a train file with this text would be.
    pub(crate) fn of_text(file: &Path, text: String) -> Result<Self> {
        let train = Source { path: file.into(), text };
        let sources = ConfigFiles { train: Some(train), ..ConfigFiles::none() };
        Self::assemble(root_of(file).into(), sources, Vec::new())
    }

    /// An experiment of only the defaults and `overrides`, for commands that have a model and no config file.
    pub(crate) fn bare(root: &Path, overrides: Vec<Setting>) -> Result<Self> {
        Self::assemble(absolute(root), ConfigFiles::none(), overrides)
    }

    /// Reads this experiment's files from disk again, and keeps its overrides.
    pub(crate) fn reload(&self) -> Result<Self> {
        match self.train_file() {
            Some(file) => Ok(Self { commits: self.commits.clone(), ..Self::open(file, self.overrides.clone())? }),
            None => Ok(self.clone()),
        }
    }

    /// Returns a copy with more overrides after its own. No file is read again.
    pub(crate) fn overridden(&self, more: impl IntoIterator<Item = Setting>) -> Result<Self> {
        let mut overrides = self.overrides.clone();
        overrides.extend(more);
        let assembled = Self::assemble(self.root.clone(), self.sources.clone(), overrides)?;
        Ok(Self { commits: self.commits.clone(), ..assembled })
    }

    /// Layers the files and overrides over the defaults, and checks the result. The error holds every mistake.
    fn assemble(root: PathBuf, sources: ConfigFiles<Source>, overrides: Vec<Setting>) -> Result<Self> {
        let layers = Layers::new(&sources, &overrides);
        let mut mistakes = Mistakes::default();
        layers.check_override_keys(&mut mistakes);

        let train: Option<TrainConfig> = layers.read(File::Train, &mut mistakes);
        let data: Option<DataConfig> = layers.read(File::Data, &mut mistakes);
        let inject: Option<InjectConfig> = layers.read(File::Inject, &mut mistakes);
        let graph = match &sources.graph {
            Some(source) => mistakes.value_or_record(steps(source)),
            None => None,
        };

        let mut rules = mistakes.rules();
        if let Some(train) = &train {
            train.validate(&mut rules);
            validate_across_files(train, data.as_ref(), &sources, &mut rules);
        }
        if let Some(data) = &data {
            data.validate(&mut rules);
        }
        if let Some(inject) = &inject {
            inject.validate(&mut rules);
        }
        for error in rules.errors {
            mistakes.errors.push(layers.locate_one(error, None));
        }
        layers.report(mistakes)?;

        // A file that could not be read has left a mistake, so `report` has returned by now.
        let (Some(train), Some(data), Some(inject)) = (train, data, inject) else {
            return Err(Error::failure("a config file could not be read, and no cause was found"));
        };
        let mut experiment = Self { root, train, data, inject, graph, commits: Commits::default(), sources, overrides };
        experiment.train.normalize_objective();
        experiment.resolve_paths();
        experiment.resolve_paths_in_overrides();
        Ok(experiment)
    }

    /// Makes every path absolute. One from a file starts at the root, and one from `--set` at the current folder.
    fn resolve_paths(&mut self) {
        let root = self.root.clone();
        let overrides = self.overrides.clone();
        let has_seed_file = self.data.seed_path.is_some();

        self.map_paths(|key, path| {
            let is_from_override = match key {
                // A reward's command belongs to the experiment, wherever it is given.
                "rewards" | "eval_rewards" => false,
                "teacher" => overrides.iter().any(|setting| setting.gives_teacher(path)),
                SOURCE_TEACHER => overrides.iter().any(|setting| setting.gives_path_at("data_dir")),
                _ => overrides.iter().any(|setting| setting.gives_path_at(key)),
            };
            let base = if is_from_override { Path::new(".") } else { &root };

            // A hub id stays as it is. With a seed file, `data_dir` is the folder that `prepare` writes, so it is no id.
            if key == "data_dir" && !has_seed_file && is_dataset_id(base, path) {
                return path.into();
            }
            if takes_hub_id(key) || key == SOURCE_TEACHER {
                return Repo::resolve(base, &path.to_string_lossy()).into();
            }
            resolve(base, path)
        });
    }

    /// Gives the overrides the absolute paths too, because a process in another folder may apply them again.
    fn resolve_paths_in_overrides(&mut self) {
        let settings = Value::from(self.settings());
        for setting in &mut self.overrides {
            // Any text may be a path, and these keys also have paths inside lists and mappings. Taking the loaded
            // value changes nothing for one that is no path.
            let has_inner_paths = ["eval_sets", "data_dir", "teacher"].iter().any(|key| setting.covers(key));
            let may_hold_paths = setting.value.is_string() || has_inner_paths;
            if may_hold_paths && let Some(resolved) = value_at(&settings, &setting.key) {
                setting.value = resolved.clone();
            }
        }
    }

    /// Replaces the value of every key that may be a path by what `change` returns for that key and value.
    pub(crate) fn map_paths(&mut self, change: impl Fn(&str, &Path) -> PathBuf) {
        // The empty text is the prefix of the keys, which have none at the top of a file.
        self.train.map_paths("", &change);
        self.data.map_paths("", &change);
        self.inject.map_paths("", &change);

        // A source's teacher names models, and not data sets as the rest of `data_dir` does.
        if let Some(DataDir::Sources(sources)) = &mut self.train.data_dir {
            for source in sources {
                source.teacher.map_path(&|path| change(SOURCE_TEACHER, path));
            }
        }
    }

    /// `data_dir`, which an experiment can lack if it has no train file, or trains on the general prompts.
    pub(crate) fn data_dir(&self) -> Result<&DataDir> {
        self.train.data_dir.as_ref().ok_or_else(|| input_error!("`data_dir` {DATA_DIR_RULE}").at_key("data_dir"))
    }

    /// Shows an error that blames a key at that key's line. Keys of graph.yaml begin with `graph.`.
    pub(crate) fn locate(&self, error: Error) -> Error {
        let layers = Layers::new(&self.sources, &self.overrides);
        error.map_each(|error| {
            let is_in_graph = error.key().is_some_and(|key| key.starts_with("graph."));
            if is_in_graph && let Some(graph) = &self.sources.graph {
                return graph.locate(error.strip_key_prefix("graph."));
            }
            layers.locate_one(error, None)
        })
    }

    /// The train file, unless this is only the defaults.
    pub(crate) fn train_file(&self) -> Option<&Path> {
        self.train_source().map(|source| source.path.as_path())
    }

    /// The file that a key is in, or would be.
    pub(crate) fn file_of(&self, key: &str) -> Option<PathBuf> {
        let train_file = self.train_file()?;
        match File::of(key) {
            Some(File::Train) => Some(train_file.into()),
            Some(other) => Some(train_file.with_file_name(other.name())),
            // The table of keys has none of graph.yaml's.
            None => Some(train_file.with_file_name(GRAPH_FILE)),
        }
    }

    /// The line of a key in its file, or that of the nearest enclosing key, if either is written there.
    pub(crate) fn line_of(&self, key: &str) -> Option<usize> {
        let file = File::of(key)?;
        self.sources.get(file)?.line_of(key)
    }

    /// The text of graph.yaml, if there is one.
    pub(crate) fn graph_text(&self) -> Option<&str> {
        self.sources.graph.as_ref().map(|source| source.text.as_str())
    }

    pub(super) fn train_source(&self) -> Option<&Source> {
        self.sources.train.as_ref()
    }

    pub(crate) fn overrides(&self) -> &[Setting] {
        &self.overrides
    }

    /// The experiment's name: that of its root folder for a `train.yaml`, and the file's stem for any other file.
    pub(crate) fn name(&self) -> String {
        if let Some(file) = self.train_file()
            && file_name(file) != File::Train.name()
        {
            return file.file_stem().unwrap_or_default().to_string_lossy().into();
        }
        file_name(&self.root)
    }

    /// Where this experiment's mix is saved, whether or not that file exists.
    pub(crate) fn mix_file(&self) -> PathBuf {
        match self.train_file() {
            Some(file) if file_name(file) == File::Train.name() => file.with_file_name("mix.yaml"),
            Some(file) => file.with_extension("mix.yaml"),
            None => self.root.join("mix.yaml"),
        }
    }

    /// The mixes that are saved under a name, beside [`Self::mix_file`].
    pub(crate) fn named_mixes(&self) -> NamedMixes {
        NamedMixes::beside(self.mix_file())
    }

    /// Reads the mix from [`Self::mix_file`], if that exists.
    /// The losses that the file records are left out, since they hold only until something changes.
    pub(crate) fn saved_mix(&self) -> Result<Option<Mix>> {
        let Some(source) = Source::read_if_present(&self.mix_file())? else {
            return Ok(None);
        };
        let mix = Mix::parse(&source, &self.root)?;
        Ok(Some(mix.without_losses()))
    }

    /// Every file whose change would change this experiment.
    pub(crate) fn watched(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        if let Some(train_file) = self.train_file() {
            files.push(train_file.into());
            for name in [File::Data.name(), File::Inject.name(), GRAPH_FILE] {
                files.push(train_file.with_file_name(name));
            }
        }
        files.extend(self.inputs());
        files
    }

    /// The template file, the seed file and the file of `keep_prompts`, where there are any.
    pub(crate) fn inputs(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        if let TemplateChoice::File(template) = &self.train.chat_template {
            files.push(template.clone());
        }
        files.extend(self.data.seed_path.clone());
        files.extend(self.train.keep_prompts.clone());
        files
    }

    /// The values of train.yaml, data.yaml and inject.yaml in one mapping, nested as in the files, with defaults filled
    /// in.
    pub(crate) fn settings(&self) -> Map<String, Value> {
        File::ALL.into_iter().flat_map(|file| self.values_in(file)).collect()
    }

    /// The complete values of one file.
    fn values_in(&self, file: File) -> Map<String, Value> {
        let serialized = match file {
            File::Train => serde_json::to_value(&self.train),
            File::Data => serde_json::to_value(&self.data),
            File::Inject => serde_json::to_value(&self.inject),
        };
        // A config struct always becomes an object.
        match serialized {
            Ok(Value::Object(values)) => values,
            _ => Map::new(),
        }
    }

    /// Writes the config files into `folder` with every value spelled out, so that they depend on no default, flag or
    /// current folder.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder).writing(folder)?;

        for file in File::ALL {
            let path = folder.join(file.name());
            let text = serde_yaml::to_string(&self.values_in(file)).map_err(std::io::Error::other).writing(&path)?;
            write_atomic(&path, text)?;
        }
        if let Some(text) = self.graph_text() {
            write_atomic(&folder.join(GRAPH_FILE), text)?;
        }
        Ok(())
    }
}

/// Checks the keys of train.yaml whose rules depend on the other files.
fn validate_across_files(
    train: &TrainConfig,
    data: Option<&DataConfig>,
    sources: &ConfigFiles<Source>,
    rules: &mut Rules,
) {
    let has_model = train.base_model.is_some() || sources.graph.is_some();
    rules.require(has_model, "base_model", "is required: a hub id or a folder");

    if sources.train.is_some() && !train.trains_on_general_prompts() {
        rules.require(train.data_dir.is_some(), "data_dir", DATA_DIR_RULE);
    }

    let has_seed_file = data.is_some_and(|data| data.seed_path.is_some());
    let is_list = matches!(train.data_dir, Some(DataDir::Sources(_)));
    if has_seed_file && is_list {
        rules.refuse("data_dir", "must be one folder, for the files that are made from `seed_path`");
    }
}

/// The value at a dotted key in nested `settings`.
pub(super) fn value_at<'a>(settings: &'a Value, key: &str) -> Option<&'a Value> {
    let pointer = format!("/{}", key.replace('.', "/"));
    settings.pointer(&pointer)
}

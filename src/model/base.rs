//! Opens a pretrained model from a folder or the hub. Only its graph and tokenizer are read here; the weights are
//! loaded later, by `weights`.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use candle_core::DType;
use serde_json::{Map, Value};

use super::{
    checkpoint::{INDEX, WHOLE, has_tensor},
    family::{self, Config, Layout},
    from_yaml::{self, Pretrained},
    quantized::Scheme,
    tokenizer::Tokenizer,
};
use crate::{
    adapter::GgufArchitecture,
    config::{Source, steps},
    error::{FileResult, Result},
    files::{Progress, Repo, read_json},
    graph::{Graph, Parameter},
    ops::Compute,
};

/// A pretrained model, whose parameters are all frozen.
pub struct Base {
    /// Its hub id or folder, without any `@revision`.
    pub name: String,
    pub repo: Repo,
    pub graph: Graph,
    pub tokenizer: Arc<Tokenizer>,
    /// The prefix of its layers' paths, such as `model.layers`.
    pub layers: Option<&'static str>,
    /// Its architecture in llama.cpp. A model from a graph.yaml has none.
    pub gguf: Option<GgufArchitecture>,
    /// Its text tower's config.json, with its family's defaults. A model from a graph.yaml has none.
    pub config: Option<Config>,
    pub(super) layout: Layout,
    /// How its weights are quantised, according to its config.
    pub(super) scheme: Option<Scheme>,
    /// The context length that it was trained for.
    pub context: Option<usize>,
    /// The dtype of its weight files, according to its config.
    pub stored: DType,
    /// The number of tokens in its weight files, if its graph has another.
    pub stored_vocabulary: Option<usize>,
    /// The ids of the tokens that its own tokenizer does not have.
    pub(super) new_tokens: Vec<u32>,
    /// Messages about it for the user.
    pub notices: Vec<String>,
    /// The device and backend that hold its weights, once they are loaded.
    pub(super) compute: OnceLock<Compute>,
    /// A checksum of its weights as they were stored, once they are loaded.
    pub(super) checksum: OnceLock<u32>,
    /// Its config.json or graph.yaml, followed by those of the models that it was built from.
    graph_sources: Vec<PathBuf>,
}

impl Base {
    /// Opens the model that `name` gives, as an absolute path or a hub id. With `is_legacy`, its tokenizer is read as
    /// the first release read it.
    pub fn open(name: &str, is_legacy: bool, progress: Progress) -> Result<Self> {
        let repo = Repo::open(name)?;
        let graph_source = match &repo {
            Repo::Folder(folder) if folder.join("graph.yaml").exists() => folder.join("graph.yaml"),
            _ => repo.get("config.json", progress)?,
        };
        let mut base = Self::describe(name, &graph_source, Arc::new(Tokenizer::bytes()?), &repo, &|_| {})?;
        base.tokenizer = Arc::new(Tokenizer::open(&repo, base.vocabulary(), is_legacy, progress)?);
        base.repo = repo;
        Ok(base)
    }

    /// Opens a folder that has a config.json and neither weights nor a tokenizer, for its shapes alone. Any other
    /// `name` gives `None`.
    pub fn open_config_alone(name: &str) -> Result<Option<Self>> {
        let has = |file: &str| Path::new(name).join(file).exists();
        if !Path::new(name).is_absolute()
            || !has("config.json")
            || [WHOLE, INDEX, "tokenizer.json"].into_iter().any(has)
        {
            return Ok(None);
        }
        let config = Path::new(name).join("config.json");
        Self::describe(name, &config, Arc::new(Tokenizer::bytes()?), &Repo::Folder(name.into()), &|_| {}).map(Some)
    }

    /// The same model with new parameters, which have no values yet.
    pub(super) fn rebuilt(&self, unties_head: bool) -> Result<Self> {
        self.edited(&|config| {
            if self.stored_vocabulary.is_some() {
                family::set_vocabulary(config, self.vocabulary());
            }
            if unties_head {
                family::untie_head(config);
            }
        })
    }

    /// The same model with this many rows in its embedding and its head. No weights may have been loaded.
    pub(super) fn resized(self, rows: usize) -> Result<Self> {
        if self.config.is_none() {
            crate::error::bail!("a model that was made from a graph.yaml cannot have its vocabulary resized");
        }
        let resized = self.edited(&|config| family::set_vocabulary(config, rows))?;
        Ok(Self { stored_vocabulary: Some(self.vocabulary()), repo: self.repo, ..resized })
    }

    fn edited(&self, edit: &dyn Fn(&mut Map<String, Value>)) -> Result<Self> {
        Self::describe(&self.name, &self.graph_sources[0], self.tokenizer.clone(), &self.repo, edit)
    }

    /// The number of tokens that its head gives logits for.
    pub(super) fn vocabulary(&self) -> usize {
        self.graph.last().and_then(|(_, head)| head.parameters().first().map(|weight| weight.shape()[0])).unwrap_or(0)
    }

    /// Builds the graph from a config.json, or from a graph.yaml whose own base is described in `base/` beside it.
    /// `files` has the weights. `edit` changes a config.json's contents first.
    fn describe(
        name: &str,
        graph_source: &Path,
        tokenizer: Arc<Tokenizer>,
        files: &Repo,
        edit: &dyn Fn(&mut Map<String, Value>),
    ) -> Result<Self> {
        let (name, repo) = (
            if Path::new(name).is_absolute() { name } else { name.split('@').next().unwrap_or(name) }.into(),
            Repo::Folder(name.into()),
        );
        let base = if graph_source.ends_with("config.json") {
            let mut config: Map<String, Value> = read_json(graph_source)?;
            edit(&mut config);
            let in_file = |error: crate::Error| error.in_file(graph_source, None);
            let quantization =
                config.get("quantization_config").or_else(|| config.get("text_config")?.get("quantization_config"));
            let has_4_bit_experts =
                || has_tensor(files, |name| name.contains(".experts.") && name.ends_with(".absmax"));
            let scheme = Scheme::parse(quantization.unwrap_or(&Value::Null), has_4_bit_experts).map_err(in_file)?;
            let built = family::build(config, &mut || has_tensor(files, |name| name.ends_with("lm_head.weight")))
                .map_err(in_file)?;
            let (layers, gguf, graph_sources) =
                (Some(built.layers), Some(built.family.gguf), vec![graph_source.into()]);
            Self {
                name,
                repo,
                graph: built.graph,
                tokenizer,
                layers,
                gguf,
                config: Some(built.config),
                layout: built.family.layout,
                context: built.context,
                stored: built.stored.unwrap_or(if scheme.is_some() { DType::BF16 } else { DType::F32 }),
                scheme,
                notices: built.notices,
                stored_vocabulary: None,
                new_tokens: Vec::new(),
                compute: OnceLock::new(),
                checksum: OnceLock::new(),
                graph_sources,
            }
        } else {
            let inner = ["base/graph.yaml", "base/config.json"]
                .iter()
                .map(|file| graph_source.with_file_name(file))
                .find(|path| path.exists());
            let inner = inner.map(|inner| Self::describe("", &inner, tokenizer.clone(), files, &|_| {})).transpose()?;
            let source = Source::read(graph_source)?;
            let graph = from_yaml::build(&steps(&source)?, inner.as_ref().map(Self::pretrained))
                .map_err(|error| source.locate(error.strip_key_prefix("graph.")))?;
            let graph_sources = std::iter::once(graph_source.into())
                .chain(inner.iter().flat_map(|inner| inner.graph_sources.clone()))
                .collect();
            let layers = inner.and_then(|inner| inner.layers);
            Self {
                name,
                repo,
                graph,
                tokenizer,
                layers,
                gguf: None,
                config: None,
                layout: Layout::default(),
                scheme: None,
                context: None,
                stored: DType::F32,
                notices: Vec::new(),
                stored_vocabulary: None,
                new_tokens: Vec::new(),
                compute: OnceLock::new(),
                checksum: OnceLock::new(),
                graph_sources,
            }
        };
        base.graph.parameters().iter().for_each(Parameter::freeze);
        Ok(base)
    }

    /// Whether its config says that its weights are quantised.
    pub fn is_quantized(&self) -> bool {
        self.scheme.is_some()
    }

    /// The parts of this model that a graph.yaml can refer to.
    pub(super) fn pretrained(&self) -> Pretrained<'_> {
        Pretrained { graph: &self.graph, layers: self.layers }
    }

    /// Copies the files that describe its graph into `folder`, each base one `base/` deeper.
    pub fn write_graph_sources(&self, folder: &Path) -> Result<()> {
        let mut folder = folder.to_owned();
        for graph_source in &self.graph_sources {
            std::fs::create_dir_all(&folder).writing(&folder)?;
            crate::files::copy(graph_source, &folder.join(crate::files::file_name(graph_source)))?;
            folder.push("base");
        }
        Ok(())
    }
}

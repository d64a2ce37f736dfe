//! Opens a pretrained model from a folder or the hub. Only its graph and tokenizer are read here; the weights are
//! loaded later, by `weights`.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use candle_core::DType;
use serde_json::{Map, Value};

use super::{
    family::{self, Config, Layout},
    from_yaml::{self, Pretrained},
    tokenizer::Tokenizer,
    weights::{INDEX, Scheme, WHOLE, has_tensor},
};
use crate::{
    adapter::GgufArchitecture,
    config::{Source, steps},
    error::{FileResult, Result, bail},
    files::{Repo, copy, file_name, read_json},
    graph::Graph,
    ops::Compute,
    report::Reporter,
};

/// A change to the contents of a config.json, which is made before the graph is built from them.
type ConfigEdit<'a> = &'a dyn Fn(&mut Map<String, Value>);

const NO_EDIT: ConfigEdit = &|_| {};

/// A pretrained model, whose parameters are all frozen.
pub struct Base {
    /// Its hub id or folder, without any `@revision`.
    pub name: String,
    pub repo: Repo,
    pub graph: Graph,
    pub tokenizer: Arc<Tokenizer>,
    /// The prefix of its layers' paths, such as `model.layers`.
    pub layer_prefix: Option<&'static str>,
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
    /// The number of tokens in its weight files, if its graph has been resized to another number.
    pub stored_vocabulary: Option<usize>,
    /// The ids of the tokens that its own tokenizer does not have.
    pub(super) new_tokens: Vec<u32>,
    /// What a user who trains it should know.
    pub caveats: Vec<String>,
    /// The device and backend that hold its weights, once they are loaded.
    pub(super) compute: OnceLock<Compute>,
    /// A checksum of its weights as they were stored, once they are loaded.
    pub(super) checksum: OnceLock<u32>,
    /// Its config.json or graph.yaml, followed by those of the models that it was built from.
    graph_sources: Vec<PathBuf>,
}

/// What becomes of the output head when a base is built again.
#[derive(Clone, Copy, PartialEq)]
pub enum HeadTying {
    /// It shares the embedding's weight if it did before.
    Unchanged,
    /// It has a weight of its own.
    Untied,
}

impl Base {
    /// Opens the model that `name` gives, as an absolute path or a hub id.
    pub fn open(name: &str, reporter: &dyn Reporter) -> Result<Self> {
        let repo = Repo::open(name)?;
        let graph_source = match &repo {
            Repo::Folder(folder) if folder.join("graph.yaml").exists() => folder.join("graph.yaml"),
            _ => repo.get("config.json", reporter)?,
        };

        // The real tokenizer needs the size of the vocabulary, which only the graph gives.
        let placeholder = Arc::new(Tokenizer::bytes()?);
        let mut base = Self::from_graph_source(name, &graph_source, placeholder, &repo, NO_EDIT)?;
        let tokenizer = Tokenizer::open(&repo, base.vocabulary(), reporter)?;
        base.tokenizer = Arc::new(Tokenizer { context: base.context, ..tokenizer });
        base.repo = repo;
        Ok(base)
    }

    /// Opens a folder that has a config.json and neither weights nor a tokenizer, for its shapes alone. Any other
    /// `name` gives `None`.
    pub fn open_config_alone(name: &str) -> Result<Option<Self>> {
        let folder = Path::new(name);
        let config = folder.join("config.json");
        if !folder.is_absolute() || !config.exists() {
            return Ok(None);
        }
        let has_weights_or_tokenizer = [WHOLE, INDEX, "tokenizer.json"].iter().any(|file| folder.join(file).exists());
        if has_weights_or_tokenizer {
            return Ok(None);
        }

        let placeholder = Arc::new(Tokenizer::bytes()?);
        let base = Self::from_graph_source(name, &config, placeholder, &Repo::Folder(name.into()), NO_EDIT)?;
        Ok(Some(base))
    }

    /// The same model with new parameters, which have no values yet.
    pub(super) fn rebuilt(&self, head_tying: HeadTying) -> Result<Self> {
        self.edited(&|config| {
            let is_resized = self.stored_vocabulary.is_some();
            if is_resized {
                family::set_vocabulary(config, self.vocabulary());
            }
            if head_tying == HeadTying::Untied {
                family::untie_head(config);
            }
        })
    }

    /// The same model with this many rows in its embedding and its head. No weights may have been loaded.
    pub(super) fn resized(self, rows: usize) -> Result<Self> {
        if self.config.is_none() {
            bail!("a model that was made from a graph.yaml cannot have its vocabulary resized");
        }

        let resized = self.edited(&|config| family::set_vocabulary(config, rows))?;
        Ok(Self { stored_vocabulary: Some(self.vocabulary()), repo: self.repo, ..resized })
    }

    /// The model as it is built anew from its config.json, after `edit` has changed that file's contents. A model from a
    /// graph.yaml is built anew without the edit.
    fn edited(&self, edit: ConfigEdit) -> Result<Self> {
        Self::from_graph_source(&self.name, &self.graph_sources[0], self.tokenizer.clone(), &self.repo, edit)
    }

    /// The number of tokens that its head gives logits for.
    pub(super) fn vocabulary(&self) -> usize {
        let Some((_, head)) = self.graph.last() else { return 0 };
        head.parameters().first().map_or(0, |weight| weight.shape()[0])
    }

    /// Builds the graph from a config.json, or from a graph.yaml whose own base is described in `base/` beside it.
    /// `files` has the weights. `edit` changes a config.json's contents first.
    fn from_graph_source(
        name: &str,
        graph_source: &Path,
        tokenizer: Arc<Tokenizer>,
        files: &Repo,
        edit: ConfigEdit,
    ) -> Result<Self> {
        let base = if graph_source.ends_with("config.json") {
            Self::from_config(name, graph_source, tokenizer, files, edit)?
        } else {
            Self::from_graph_yaml(name, graph_source, tokenizer, files)?
        };

        for parameter in base.graph.parameters() {
            parameter.freeze();
        }
        Ok(base)
    }

    fn from_config(name: &str, path: &Path, tokenizer: Arc<Tokenizer>, files: &Repo, edit: ConfigEdit) -> Result<Self> {
        let mut config: Map<String, Value> = read_json(path)?;
        edit(&mut config);

        let scheme = quantization_scheme(&config, files).map_err(|error| error.in_file(path, None))?;
        let has_own_head = || has_tensor(files, |name| name.ends_with("lm_head.weight"));
        let built = family::build(config, has_own_head).map_err(|error| error.in_file(path, None))?;

        // The dtype to assume if the config names none.
        let usual_dtype = if scheme.is_some() { DType::BF16 } else { DType::F32 };
        Ok(Self {
            layer_prefix: Some(built.layer_prefix),
            gguf: Some(built.family.gguf),
            config: Some(built.config),
            layout: built.family.layout,
            context: built.context,
            stored: built.stored.unwrap_or(usual_dtype),
            scheme,
            caveats: built.caveats,
            ..Self::new(name, built.graph, tokenizer, path)
        })
    }

    fn from_graph_yaml(name: &str, path: &Path, tokenizer: Arc<Tokenizer>, files: &Repo) -> Result<Self> {
        let inner_sources = [path.with_file_name("base/graph.yaml"), path.with_file_name("base/config.json")];
        // The model that the graph was built on only lends its modules, so it needs no name.
        let inner_name = "";
        let inner = match inner_sources.iter().find(|source| source.exists()) {
            Some(source) => Some(Self::from_graph_source(inner_name, source, tokenizer.clone(), files, NO_EDIT)?),
            None => None,
        };

        let source = Source::read(path)?;
        let pretrained = inner.as_ref().map(Self::pretrained);
        let graph = from_yaml::build(&steps(&source)?, pretrained)
            .map_err(|error| source.locate(error.strip_key_prefix("graph.")))?;

        let mut base = Self::new(name, graph, tokenizer, path);
        if let Some(inner) = inner {
            base.layer_prefix = inner.layer_prefix;
            base.graph_sources.extend(inner.graph_sources);
        }
        Ok(base)
    }

    /// A model of no known family. Its `repo` is right only for a folder, so the caller replaces it for a hub model.
    fn new(name: &str, graph: Graph, tokenizer: Arc<Tokenizer>, graph_source: &Path) -> Self {
        Self {
            name: without_revision(name).into(),
            repo: Repo::Folder(name.into()),
            graph,
            tokenizer,
            layer_prefix: None,
            gguf: None,
            config: None,
            layout: Layout::default(),
            scheme: None,
            context: None,
            stored: DType::F32,
            stored_vocabulary: None,
            new_tokens: Vec::new(),
            caveats: Vec::new(),
            compute: OnceLock::new(),
            checksum: OnceLock::new(),
            graph_sources: vec![graph_source.into()],
        }
    }

    /// Whether its config says that its weights are quantised.
    pub fn is_quantized(&self) -> bool {
        self.scheme.is_some()
    }

    /// The parts of this model that a graph.yaml can refer to.
    pub(super) fn pretrained(&self) -> Pretrained<'_> {
        Pretrained { graph: &self.graph, layer_prefix: self.layer_prefix }
    }

    /// Copies the files that describe its graph into `folder`, each base one `base/` deeper.
    pub fn write_graph_sources(&self, folder: &Path) -> Result<()> {
        let mut folder = folder.to_owned();
        for graph_source in &self.graph_sources {
            std::fs::create_dir_all(&folder).writing(&folder)?;
            copy(graph_source, &folder.join(file_name(graph_source)))?;
            folder.push("base");
        }
        Ok(())
    }
}

/// How a config.json says that the weights in `files` are quantised.
fn quantization_scheme(config: &Map<String, Value>, files: &Repo) -> Result<Option<Scheme>> {
    const KEY: &str = "quantization_config";
    // A multimodal model may have it among the settings of its text tower, which is its language model.
    let Some(quantization) = config.get(KEY).or_else(|| config.get("text_config")?.get(KEY)) else {
        return Ok(None);
    };

    // bitsandbytes stores the scales of each weight that it has quantised under a name that ends in `.absmax`.
    let has_4_bit_experts = || has_tensor(files, |name| name.contains(".experts.") && name.ends_with(".absmax"));
    Scheme::parse(quantization, has_4_bit_experts)
}

/// A hub id without its `@revision`. A folder's path stays whole.
fn without_revision(name: &str) -> &str {
    if Path::new(name).is_absolute() {
        return name;
    }
    name.split_once('@').map_or(name, |(id, _)| id)
}

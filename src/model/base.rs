//! A pretrained model's folder or hub repository: its graph and tokenizer, which come before its weights.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use candle_core::DType;

use super::{Tokenizer, family, from_yaml};
use crate::{
    config::{Source, steps},
    error::{FileResult, Result},
    files::{Progress, Repo, read_json},
    graph::{Graph, Parameter},
    ops::Compute,
    text::display_path,
};

pub struct Base {
    /// Without any revision.
    pub name: String,
    pub repo: Repo,
    pub graph: Graph,
    pub tokenizer: Arc<Tokenizer>,
    /// What its layers' paths begin with.
    pub layers: Option<&'static str>,
    pub gguf: Option<(&'static str, usize)>,
    pub fan_in_fan_out: bool,
    /// The longest row that it was made for.
    pub context: Option<usize>,
    /// The type that its config says its weights have.
    pub stored: DType,
    /// What a user should know of it.
    pub notices: Vec<String>,
    /// Where its weights are, once they have been read.
    pub(super) compute: OnceLock<Compute>,
    /// Its config.json or graph.yaml, then those of the models that it was cut from.
    graph_sources: Vec<PathBuf>,
}

impl Base {
    /// `name` is an absolute path or a hub id.
    pub fn open(name: &str, progress: Progress) -> Result<Self> {
        let repo = Repo::open(name)?;
        let graph_source = match &repo {
            Repo::Folder(folder) if folder.join("graph.yaml").exists() => folder.join("graph.yaml"),
            _ => repo.get("config.json", progress)?,
        };
        let mut base = Self::describe(name, &graph_source, Arc::new(Tokenizer::bytes()?))?;
        let known = base.graph.last().and_then(|(_, head)| head.parameters().first().map(|weight| weight.shape()[0]));
        base.tokenizer = Arc::new(Tokenizer::open(&repo, known.unwrap_or(0), progress)?);
        base.repo = repo;
        Ok(base)
    }

    /// The graph in a config.json, or in a graph.yaml whose own base is described in `base/` beside it.
    fn describe(name: &str, graph_source: &Path, tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let (name, repo) = (
            if Path::new(name).is_absolute() { name } else { name.split('@').next().unwrap_or(name) }.into(),
            Repo::Folder(name.into()),
        );
        let base = if graph_source.ends_with("config.json") {
            let built =
                family::build(read_json(graph_source)?).map_err(|error| error.within(display_path(graph_source)))?;
            let family = built.family;
            let graph_sources = vec![graph_source.into()];
            let layers = Some(family.layers);
            let gguf = Some((family.gguf, built.head_size));
            Self {
                name,
                repo,
                graph: built.graph,
                tokenizer,
                layers,
                gguf,
                fan_in_fan_out: family.fan_in_fan_out,
                context: built.context,
                stored: built.stored,
                notices: built.notices,
                compute: OnceLock::new(),
                graph_sources,
            }
        } else {
            let inner = ["base/graph.yaml", "base/config.json"]
                .iter()
                .map(|file| graph_source.with_file_name(file))
                .find(|path| path.exists());
            let inner = inner.map(|inner| Self::describe("", &inner, tokenizer.clone())).transpose()?;
            let source = Source::read(graph_source)?;
            let graph = from_yaml::build(&steps(&source)?, inner.as_ref())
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
                fan_in_fan_out: false,
                context: None,
                stored: DType::F32,
                notices: Vec::new(),
                compute: OnceLock::new(),
                graph_sources,
            }
        };
        base.graph.parameters().iter().for_each(Parameter::freeze);
        Ok(base)
    }

    /// Writes what describes its graph into a folder.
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

//! A pretrained model's folder or hub repository: its graph and tokenizer, which come before its weights.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use candle_core::DType;

use super::{Lexicon, family, from_yaml};
use crate::{
    config::{Source, steps},
    error::{FileResult, Result},
    files::{Progress, Repo, read_json},
    graph::{Graph, Parameter},
    ops::Compute,
    text::near,
};

pub struct Base {
    /// Without any revision.
    pub name: String,
    pub repo: Repo,
    pub graph: Graph,
    pub lexicon: Arc<Lexicon>,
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
    blueprints: Vec<PathBuf>,
}

impl Base {
    /// `name` is an absolute path or a hub id.
    pub fn open(name: &str, progress: Progress) -> Result<Self> {
        let repo = Repo::open(name)?;
        let blueprint = match &repo {
            Repo::Folder(folder) if folder.join("graph.yaml").exists() => folder.join("graph.yaml"),
            _ => repo.get("config.json", progress)?,
        };
        let mut base = Self::describe(name, &blueprint, Arc::new(Lexicon::bytes()?))?;
        let known = base.graph.last().and_then(|(_, head)| head.parameters().first().map(|weight| weight.shape()[0]));
        base.lexicon = Arc::new(Lexicon::open(&repo, known.unwrap_or(0), progress)?);
        base.repo = repo;
        Ok(base)
    }

    /// The graph in a config.json, or in a graph.yaml whose own base is described in `base/` beside it.
    fn describe(name: &str, blueprint: &Path, lexicon: Arc<Lexicon>) -> Result<Self> {
        let (name, repo) = (
            if Path::new(name).is_absolute() { name } else { name.split('@').next().unwrap_or(name) }.into(),
            Repo::Folder(name.into()),
        );
        let base = if blueprint.ends_with("config.json") {
            let built = family::build(read_json(blueprint)?).map_err(|error| error.within(near(blueprint)))?;
            let family = built.family;
            let blueprints = vec![blueprint.into()];
            let layers = Some(family.layers);
            let gguf = Some((family.gguf, built.head_size));
            Self {
                name,
                repo,
                graph: built.graph,
                lexicon,
                layers,
                gguf,
                fan_in_fan_out: family.fan_in_fan_out,
                context: built.context,
                stored: built.stored,
                notices: built.notices,
                compute: OnceLock::new(),
                blueprints,
            }
        } else {
            let inner = ["base/graph.yaml", "base/config.json"]
                .iter()
                .map(|file| blueprint.with_file_name(file))
                .find(|path| path.exists());
            let inner = inner.map(|inner| Self::describe("", &inner, lexicon.clone())).transpose()?;
            let source = Source::read(blueprint)?;
            let graph = from_yaml::build(&steps(&source)?, inner.as_ref())
                .map_err(|error| source.locate(error.under("graph.")))?;
            let blueprints = std::iter::once(blueprint.into())
                .chain(inner.iter().flat_map(|inner| inner.blueprints.clone()))
                .collect();
            let layers = inner.and_then(|inner| inner.layers);
            Self {
                name,
                repo,
                graph,
                lexicon,
                layers,
                gguf: None,
                fan_in_fan_out: false,
                context: None,
                stored: DType::F32,
                notices: Vec::new(),
                compute: OnceLock::new(),
                blueprints,
            }
        };
        base.graph.parameters().iter().for_each(Parameter::freeze);
        Ok(base)
    }

    /// Writes what describes its graph into a folder.
    pub fn write_blueprints(&self, folder: &Path) -> Result<()> {
        let mut folder = folder.to_owned();
        for blueprint in &self.blueprints {
            std::fs::create_dir_all(&folder).writing(&folder)?;
            crate::files::copy(blueprint, &folder.join(crate::files::file_name(blueprint)))?;
            folder.push("base");
        }
        Ok(())
    }
}

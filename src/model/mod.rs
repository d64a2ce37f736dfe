//! Language models: the pretrained families, graph.yaml, and the device that they run on.

mod base;
pub mod device;
mod family;
mod from_yaml;
pub mod gpu;
pub mod kernel_check;
mod modules;
mod soundness;
mod tokenizer;
mod weights;

use std::{
    any::Any,
    fmt,
    sync::{Arc, OnceLock},
};

pub use base::Base;
use candle_core::{DType, Device, Tensor};
pub use modules::MODULES;
pub use tokenizer::Tokenizer;
pub use weights::Weights;

use crate::{
    adapter::Host,
    config::{Experiment, Quantize, TrainConfig},
    error::{Error, Result, bail},
    files::{Progress, Repo},
    graph::{Context, Graph},
    nn::Linear,
    ops::{BackendKind, Compute},
    random::Key,
};

/// A language model: its graph and its tokenizer.
pub struct Model {
    graph: Graph,
    /// The graph's last step, and its index.
    head: (usize, Arc<Linear>),
    pub(crate) base: Option<Arc<Base>>,
    /// The graph.yaml that it was built from.
    pub(crate) graph_source: Option<String>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) host: Host,
    bound: OnceLock<Bound>,
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name()).finish_non_exhaustive()
    }
}

/// Where a model has its weights, and the seed that its new modules were drawn with.
struct Bound {
    compute: Compute,
    seed: u64,
}

impl Model {
    /// Loads a hub model, or a folder, onto a device in f32.
    pub fn load(name: &str, device: &Device) -> Result<Self> {
        let model = Self::named(&Repo::resolve(".".as_ref(), name))?;
        model.bind(&Compute::new(device, DType::F32), Quantize::None, 0, &mut |_| Ok(()))?;
        Ok(model)
    }

    /// The graph that runs: token ids in, logits out.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// A base model as it is, without weights.
    pub(crate) fn named(name: &str) -> Result<Self> {
        let base = Base::open(name, &mut |_| Ok(()))?;
        Self::of(base.graph.clone(), Some(Arc::new(base)), None)
    }

    /// An experiment's model, without weights.
    pub(crate) fn plan(experiment: &Experiment, progress: Progress) -> Result<Self> {
        let open = |name: &String| Base::open(name, progress).map(Arc::new).map_err(|error| error.at_key("base_model"));
        Self::over(experiment.train.base_model.as_ref().map(open).transpose()?, experiment)
    }

    /// The same over a base that is open already, and may have its weights.
    pub(crate) fn over(base: Option<Arc<Base>>, experiment: &Experiment) -> Result<Self> {
        match (&experiment.graph, &base) {
            (Some(steps), _) => {
                let graph = from_yaml::build(steps, base.as_deref())?;
                Self::of(graph, base, experiment.graph_text().map(Into::into))
                    .map_err(|error| error.at_key(format_args!("graph.{}", steps.len().max(1) - 1)))
            }
            (None, Some(pretrained)) => Self::of(pretrained.graph.clone(), base, None),
            (None, None) => bail!("there is no model: give `base_model` or a graph.yaml"),
        }
    }

    fn of(graph: Graph, base: Option<Arc<Base>>, graph_source: Option<String>) -> Result<Self> {
        let tokenizer =
            base.as_ref().map_or_else(|| Tokenizer::bytes().map(Arc::new), |base| Ok(base.tokenizer.clone()))?;
        let head = graph
            .last()
            .and_then(|(index, last)| Some((index, (last as Arc<dyn Any + Send + Sync>).downcast::<Linear>().ok()?)));
        let mut host = Host::of(&graph, head.as_ref().map_or("", |(_, head)| head.path()));
        if let Some(base) = &base {
            host.gguf = base.gguf.filter(|_| graph_source.is_none());
            host.fan_in_fan_out = base.fan_in_fan_out;
        }
        let Some(head) = head else {
            bail!("a language model's last step is `through` a linear layer, which gives the logits")
        };
        Ok(Self { graph, head, base, graph_source, tokenizer, host, bound: OnceLock::new() })
    }

    /// Reads the base's weights, unless they are there, and draws the new modules'.
    pub(crate) fn bind(&self, compute: &Compute, quantize: Quantize, seed: u64, progress: Progress) -> Result<()> {
        self.ensure_runs()?;
        if let Some(base) = self.base.as_ref().filter(|base| base.compute.get().is_none()) {
            Weights::open(base, progress)?.bind(base, compute, quantize, progress)?;
            base.compute.get_or_init(|| compute.clone());
        }
        for parameter in self.new_parameters().iter() {
            parameter.draw(Key(seed), &compute.device)?;
        }
        self.bound.get_or_init(|| Bound { compute: compute.clone(), seed });
        Ok(())
    }

    /// The same on the device that a config chose. A base that has its weights stays where it is.
    pub(crate) fn bind_for(
        &self,
        config: &TrainConfig,
        placement: &device::Placement,
        progress: Progress,
    ) -> Result<()> {
        let known = self.compute().ok().or(self.base.as_ref().and_then(|base| base.compute.get()));
        self.bind(&known.cloned().map_or_else(|| placement.open(), Ok)?, config.quantize, config.seed, progress)
    }

    /// The same for a pass or two on the CPU, with the base's weights read as each is needed.
    pub(crate) fn bind_on_demand(&self, seed: u64, progress: Progress) -> Result<()> {
        if let Some(base) = &self.base {
            Weights::open(base, progress).map(|weights| weights.bind_on_demand(base))?;
        }
        self.bind(&Compute::cpu(), Quantize::None, seed, progress)
    }

    fn bound(&self) -> Result<&Bound> {
        self.bound.get().ok_or_else(|| Error::failure("the model's weights are not loaded yet"))
    }

    pub(crate) fn compute(&self) -> Result<&Compute> {
        self.bound().map(|bound| &bound.compute)
    }

    /// A hub id or a folder, for cards and adapter configs.
    pub(crate) fn name(&self) -> Option<&str> {
        self.base.as_ref().map(|base| base.name.as_str())
    }

    pub(crate) fn notices(&self) -> Vec<String> {
        self.base.iter().flat_map(|base| base.notices.clone()).collect()
    }

    pub(crate) fn revision(&self) -> Option<String> {
        self.base.as_ref()?.repo.revision()
    }

    /// Whether transformers could load it.
    pub(crate) fn is_standard(&self) -> bool {
        self.host.gguf.is_some()
    }

    /// How many positions it knows, if they are learned.
    pub(crate) fn positions(&self) -> Option<usize> {
        let learned =
            self.graph.modules().into_iter().find(|module| (&**module as &dyn Any).is::<crate::nn::Positions>())?;
        Some(learned.parameters().first()?.shape()[0])
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.head.1.widths().1
    }

    /// The width of the stream that the head takes.
    pub(crate) fn width(&self) -> usize {
        self.head.1.widths().0
    }

    /// For how many tokens the logits are held at once.
    pub(crate) fn rows_of_logits(&self, backend: BackendKind) -> usize {
        (backend.logits_at_once() / self.vocabulary()).max(64)
    }

    /// Cuts `tokens` into the runs whose logits are held at once.
    pub(crate) fn chunks(&self, tokens: usize) -> Result<impl Iterator<Item = std::ops::Range<usize>>> {
        let most = self.rows_of_logits(self.compute()?.kind);
        let size = tokens.div_ceil(tokens.div_ceil(most).max(1)).max(1);
        Ok((0..tokens).step_by(size).map(move |start| start..tokens.min(start + size)))
    }

    /// The stream before the output head, for the packed `ids`.
    pub(crate) fn features(&self, ids: &Tensor, cx: &mut Context) -> Result<Tensor> {
        self.graph.features(ids, cx)
    }

    /// The output head, which runs only on the tokens that need it.
    pub(crate) fn logits(&self, features: &Tensor, cx: &mut Context) -> Result<Tensor> {
        cx.run(self.head.0, &*self.head.1, features)
    }
}

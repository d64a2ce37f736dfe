//! Defines [`Model`], a graph with its tokenizer, and loads its weights onto a device.

use std::{
    any::Any,
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use candle_core::{DType, Device, Tensor};

use super::{Base, Tokenizer, Weights, device, from_yaml, weights::bind_to_reader};
use crate::{
    adapter::BaseModules,
    config::{Experiment, Quantize, TrainConfig},
    error::{Error, Result, bail},
    files::Repo,
    graph::{Context, Graph, Module, Parameter},
    nn::{Attention, CausalConv, Linear, Positions},
    ops::{BackendKind, Compute},
    random::Key,
    report::{Reporter, Silent},
};

/// A language model: its graph and its tokenizer.
pub struct Model {
    pub(super) graph: Graph,
    /// The output head, which is the graph's last step, with that step's index.
    pub(super) head: (usize, Arc<Linear>),
    /// The pretrained model, unless this one is trained from scratch.
    pub(crate) base: Option<Arc<Base>>,
    /// The text of the graph.yaml that it was built from, if any.
    pub(crate) graph_source: Option<String>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// The modules that adapters can attach to.
    pub(crate) base_modules: BaseModules,
    /// Whether it has recurrent layers, whose state cannot be rewound to an earlier token.
    pub(crate) is_recurrent: bool,
    /// With LongRoPE, the length beyond which a whole row uses the long factors.
    pub(crate) rope_switch_length: Option<usize>,
    /// The number of positions, if it has learned position embeddings.
    positions: Option<usize>,
    /// The number of values that its KV cache holds for each token.
    cached_per_token: usize,
    /// The number of its layers that have a recurrent state.
    recurrent_layers: usize,
    bound: OnceLock<Binding>,
    weights_version: AtomicU64,
    /// The bytes that its device has besides the weights, if a config has chosen a device whose memory is known.
    spare_memory: OnceLock<Option<u64>>,
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name()).finish_non_exhaustive()
    }
}

/// The device and backend that hold a model's weights, and the seed that initialised its new modules.
pub(super) struct Binding {
    pub compute: Compute,
    pub seed: u64,
}

impl Model {
    /// Loads a hub model, or a folder, onto a device in f32.
    pub fn load(name: &str, device: &Device) -> Result<Self> {
        let model = Self::named(&Repo::resolve(".".as_ref(), name))?;
        model.bind(&Compute::new(device, DType::F32), Quantize::None, 0, &Silent)?;
        Ok(model)
    }

    /// The graph that runs: token ids in, logits out.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Opens a pretrained model by hub id or absolute path, without loading its weights.
    pub(crate) fn named(name: &str) -> Result<Self> {
        let base = Base::open(name, &Silent)?;
        Self::of(base.graph.clone(), Some(Arc::new(base)), None)
    }

    /// Builds an experiment's model without loading its weights.
    pub(crate) fn plan(experiment: &Experiment, reporter: &dyn Reporter) -> Result<Self> {
        let open = |name: &String| {
            let base = Base::open(name, reporter);
            base.map_err(|error| error.at_key("base_model"))?.with_vocabulary(&experiment.train, reporter).map(Arc::new)
        };
        Self::over(experiment.train.base_model.as_ref().map(open).transpose()?, experiment)
    }

    /// Builds an experiment's model over a base that is already open, and whose weights may already be loaded.
    pub(crate) fn over(base: Option<Arc<Base>>, experiment: &Experiment) -> Result<Self> {
        match (&experiment.graph, &base) {
            (Some(steps), _) => {
                let graph = from_yaml::build(steps, base.as_deref().map(Base::pretrained))?;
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
        let mut base_modules = BaseModules::of(&graph, head.as_ref().map_or("", |(_, head)| head.path()));
        if let Some(base) = &base {
            base_modules.gguf = base.gguf.filter(|_| graph_source.is_none());
            base_modules.new_tokens = base.new_tokens.clone();
            base_modules.fan_in_fan_out = base.layout.fan_in_fan_out;
        }
        let Some(head) = head else {
            bail!("a language model's last step is `through` a linear layer, which gives the logits")
        };
        let recurrent_layers = graph.modules_of::<CausalConv>().count();
        let cached_per_token = graph.modules_of::<Attention>().map(|layer| layer.cached_values()).sum();
        let positions =
            graph.modules_of::<Positions>().next().and_then(|table| Some(table.parameters().first()?.shape()[0]));
        let rope_switch_length = graph.modules_of::<Attention>().find_map(|attention| attention.rope_switch_length());
        Ok(Self {
            weights_version: AtomicU64::new(0),
            graph,
            head,
            base,
            graph_source,
            tokenizer,
            base_modules,
            is_recurrent: recurrent_layers > 0,
            rope_switch_length,
            positions,
            cached_per_token,
            recurrent_layers,
            bound: OnceLock::new(),
            spare_memory: OnceLock::new(),
        })
    }

    /// Loads the base's weights, unless they are loaded already, and initialises the new modules from `seed`.
    pub(crate) fn bind(&self, compute: &Compute, quantize: Quantize, seed: u64, reporter: &dyn Reporter) -> Result<()> {
        self.ensure_runs()?;
        if let Some(base) = self.base.as_ref().filter(|base| base.compute.get().is_none()) {
            Weights::open(base, reporter)?.bind(base, compute, quantize, reporter)?;
            base.compute.get_or_init(|| compute.clone());
        }
        for parameter in self.new_parameters().iter() {
            parameter.draw(Key(seed), &compute.device)?;
        }
        self.bound.get_or_init(|| Binding { compute: compute.clone(), seed });
        Ok(())
    }

    /// Loads the weights onto `placement` as `config` asks. A base that is already loaded stays on its device.
    pub(crate) fn bind_for(
        &self,
        config: &TrainConfig,
        placement: &device::Placement,
        reporter: &dyn Reporter,
    ) -> Result<()> {
        self.spare_memory.get_or_init(|| {
            let footprint = |base| Weights::footprint(base, placement.backend, placement.dtype, config.quantize);
            Some(placement.total_memory()?.saturating_sub(self.base.as_deref().map_or(0, footprint)))
        });
        let known = self.compute().ok().or(self.base.as_ref().and_then(|base| base.compute.get()));
        self.bind(&known.cloned().map_or_else(|| placement.open(), Ok)?, config.quantize, config.seed, reporter)
    }

    /// Prepares the model for a pass or two on the CPU, reading each of the base's weights only when it is used.
    pub(crate) fn bind_on_demand(&self, seed: u64, reporter: &dyn Reporter) -> Result<()> {
        if let Some(base) = &self.base {
            Weights::open(base, reporter).map(|weights| weights.bind_on_demand(base))?;
        }
        self.bind(&Compute::cpu(), Quantize::None, seed, reporter)
    }

    /// A model like `base` for a pass or two on the CPU, which calls `read` for a weight each time that it is used. With
    /// `unties_head`, its output head has a weight of its own.
    pub(crate) fn with_other_weights(
        base: &Base,
        unties_head: bool,
        read: impl Fn(&Parameter) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        let base = base.rebuilt(unties_head)?;
        bind_to_reader(&base, read);
        let model = Self::of(base.graph.clone(), Some(Arc::new(base)), None)?;
        model.bind(&Compute::cpu(), Quantize::None, 0, &Silent)?;
        Ok(model)
    }

    pub(super) fn bound(&self) -> Result<&Binding> {
        self.bound.get().ok_or_else(|| Error::failure("the model's weights are not loaded yet"))
    }

    /// The device and backend that hold the weights. Fails if they are not loaded.
    pub(crate) fn compute(&self) -> Result<&Compute> {
        self.bound().map(|bound| &bound.compute)
    }

    /// The base model's hub id or folder, for model cards and adapter configs.
    pub(crate) fn name(&self) -> Option<&str> {
        self.base.as_ref().map(|base| base.name.as_str())
    }

    /// Tells the user what they should know before they train it.
    pub(crate) fn report_caveats(&self, reporter: &dyn Reporter) {
        for caveat in self.base.iter().flat_map(|base| &base.caveats) {
            reporter.note(caveat);
        }
    }

    /// A number that is different whenever weights that its passes read have been changed in place. Those are its new
    /// modules, and an adapter that is being trained on it.
    pub(crate) fn weights_version(&self) -> u64 {
        self.weights_version.load(Ordering::SeqCst)
    }

    /// Must be called by whatever changes such weights.
    pub(crate) fn count_weights_change(&self) {
        self.weights_version.fetch_add(1, Ordering::SeqCst);
    }

    /// The base model's commit, if it came from the hub.
    pub(crate) fn revision(&self) -> Option<String> {
        self.base.as_ref()?.repo.revision()
    }

    /// A checksum of the base model's stored weights, once they are loaded. It does not depend on their sharding.
    pub(crate) fn weights_checksum(&self) -> Option<String> {
        Some(format!("{:08x}", self.base.as_ref()?.checksum.get()?))
    }

    /// How many tokens can be generated after a prompt of this length before the context is full. A model without
    /// learned positions can go past its context, and is allowed to if the prompt already has.
    pub(crate) fn room_after(&self, prompt: usize) -> usize {
        let context = || self.base.as_ref()?.context.filter(|&context| prompt <= context);
        self.positions().or_else(context).map_or(usize::MAX, |limit| (limit + 1).saturating_sub(prompt))
    }

    /// The most tokens in a row that the model was made for, if that is known.
    pub(crate) fn context(&self) -> Option<usize> {
        self.positions().or_else(|| self.base.as_ref()?.context)
    }

    /// The bytes that its device has besides the weights, if that is known, whatever is in use at the moment.
    pub(crate) fn spare_memory(&self) -> Option<u64> {
        *self.spare_memory.get()?
    }

    /// About how many bytes a cache takes for a row of this length.
    pub(crate) fn cache_bytes(&self, tokens: usize) -> u64 {
        let value_bytes = self.compute().map_or(4, |compute| compute.dtype.size_in_bytes());
        let state = self.base_modules.scan_heads.map_or(0, |heads| 4 * heads.value * heads.key_size * heads.value_size);
        let states = state * self.recurrent_layers;
        (tokens as u64).saturating_mul((self.cached_per_token * value_bytes) as u64).saturating_add(states as u64)
    }

    /// Whether rows of these two lengths have the same rotary frequencies, and so can share a prefix.
    pub(crate) fn has_same_rope(&self, a: usize, b: usize) -> bool {
        self.rope_switch_length.is_none_or(|length| (a > length) == (b > length))
    }

    /// Whether it is an unchanged pretrained architecture, which transformers could load.
    pub(crate) fn is_standard(&self) -> bool {
        self.base_modules.gguf.is_some()
    }

    /// The number of positions, if the model has learned position embeddings.
    pub(crate) fn positions(&self) -> Option<usize> {
        self.positions
    }

    /// Whether its head caps the logits, for which it keeps a second copy of them.
    pub(crate) fn caps_logits(&self) -> bool {
        self.head.1.has_soft_cap()
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.head.1.widths().1
    }

    /// The hidden size that the output head takes.
    pub(crate) fn width(&self) -> usize {
        self.head.1.widths().0
    }

    /// The most tokens whose logits are held in memory at once.
    pub(crate) fn rows_of_logits(&self, backend: BackendKind) -> usize {
        (backend.logits_at_once() / self.vocabulary()).max(64)
    }

    /// Splits `0..tokens` into near-equal ranges, each small enough for its logits to be held at once.
    pub(crate) fn chunks(&self, tokens: usize) -> Result<impl Iterator<Item = std::ops::Range<usize>>> {
        let most = self.rows_of_logits(self.compute()?.kind);
        let size = tokens.div_ceil(tokens.div_ceil(most).max(1)).max(1);
        Ok((0..tokens).step_by(size).map(move |start| start..tokens.min(start + size)))
    }

    /// Runs everything before the output head: packed `ids`, `[tokens]`, give hidden states, `[tokens, width]`.
    pub(crate) fn features(&self, ids: &Tensor, cx: &mut Context) -> Result<Tensor> {
        self.graph.features(ids, cx)
    }

    /// Runs the output head: `features`, `[tokens, width]`, give logits, `[tokens, vocabulary]`.
    pub(crate) fn logits(&self, features: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let logits = cx.run(self.head.0, &*self.head.1, features)?;
        self.without_untrained_tokens(logits, cx)
    }
}

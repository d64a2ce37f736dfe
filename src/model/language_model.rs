//! Defines [`Model`], a graph with its tokenizer, and loads its weights onto a device.
//!
//! A model's new modules are those of a graph.yaml that do not come from the base model. They are trained in full.

use std::{
    any::Any,
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use candle_core::{DType, Device, Tensor};

use super::{Base, HeadTying, Tokenizer, Weights, device, from_yaml, weights::bind_to_reader};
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

/// The seed for a model that has no new modules to initialise.
const UNUSED_SEED: u64 = 0;

/// The logits of this many tokens may always be held at once, however large the vocabulary is.
const MIN_ROWS_OF_LOGITS: usize = 64;

/// A language model: its graph and its tokenizer.
pub struct Model {
    pub(super) graph: Graph,
    pub(super) head: Head,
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
    /// It is set once the weights are loaded.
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

/// The output head, which is a graph's last step.
pub(super) struct Head {
    /// That step's index.
    step: usize,
    pub linear: Arc<Linear>,
}

impl Head {
    /// Finds a graph's head, if its last step is a linear layer.
    fn of(graph: &Graph) -> Option<Self> {
        let (step, module) = graph.last()?;
        let module: Arc<dyn Any + Send + Sync> = module;
        let linear = module.downcast::<Linear>().ok()?;
        Some(Self { step, linear })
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
        model.bind(&Compute::new(device, DType::F32), Quantize::None, UNUSED_SEED, &Silent)?;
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
        let config = experiment.train_at_commits();
        let Some(name) = &config.base_model else {
            return Self::over(None, experiment);
        };

        let base = Base::open(name, reporter).map_err(|error| error.at_key("base_model"))?;
        let base = base.with_vocabulary(&config, reporter)?;
        Self::over(Some(Arc::new(base)), experiment)
    }

    /// Builds an experiment's model over a base that is already open, and whose weights may already be loaded.
    pub(crate) fn over(base: Option<Arc<Base>>, experiment: &Experiment) -> Result<Self> {
        let Some(steps) = &experiment.graph else {
            let Some(base) = base else { bail!("there is no model: give `base_model` or a graph.yaml") };
            return Self::of(base.graph.clone(), Some(base), None);
        };

        let graph = from_yaml::build(steps, base.as_deref().map(Base::pretrained))?;
        let graph_source = experiment.graph_text().map(Into::into);
        // The only thing that the config can get wrong from here on is the head, which is the last step.
        let last_step = steps.len().saturating_sub(1);
        Self::of(graph, base, graph_source).map_err(|error| error.at_key(format_args!("graph.{last_step}")))
    }

    /// The same model of this experiment, but with new modules of its own that have their initial values. It shares the
    /// base's weights, which must be loaded.
    pub(crate) fn with_untrained_modules(&self, experiment: &Experiment) -> Result<Self> {
        let Binding { compute, seed } = self.bound()?;
        let twin = Self::over(self.base.clone(), experiment)?;
        twin.spare_memory.get_or_init(|| self.spare_memory());
        twin.bind(compute, experiment.train.quantize, *seed, &Silent)?;
        Ok(twin)
    }

    /// A model without weights. `graph_source` is the text of the graph.yaml that `graph` was built from, if any.
    fn of(graph: Graph, base: Option<Arc<Base>>, graph_source: Option<String>) -> Result<Self> {
        let mut tokenizer = match &base {
            Some(base) => base.tokenizer.clone(),
            None => Arc::new(Tokenizer::bytes()?),
        };
        let Some(head) = Head::of(&graph) else {
            bail!("a language model's last step is `through` a linear layer, which gives the logits")
        };

        let mut base_modules = BaseModules::of(&graph, head.linear.path());
        if let Some(base) = &base {
            // With a graph.yaml, it is no longer the base's architecture.
            base_modules.gguf = if graph_source.is_none() { base.gguf } else { None };
            base_modules.new_tokens = base.new_tokens.clone();
            base_modules.fan_in_fan_out = base.layout.fan_in_fan_out;
        }

        // Each recurrent layer has exactly one convolution.
        let recurrent_layers = graph.modules_of::<CausalConv>().count();
        let cached_per_token = graph.modules_of::<Attention>().map(|layer| layer.cached_values()).sum();
        let positions = learned_positions(&graph);
        // Learned positions set the context length. The tokenizer is shared, so it is copied only if that differs.
        if positions.is_some() && positions != tokenizer.context {
            Arc::make_mut(&mut tokenizer).context = positions;
        }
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

        if let Some(base) = &self.base
            && base.compute.get().is_none()
        {
            let weights = Weights::open(base, reporter)?;
            weights.bind(base, compute, quantize, reporter)?;
            base.compute.get_or_init(|| compute.clone());
        }

        for parameter in self.new_parameters() {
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
        self.spare_memory.get_or_init(|| self.memory_besides_weights(placement, config.quantize));

        let compute = match self.loaded_compute() {
            Some(compute) => compute.clone(),
            None => placement.open()?,
        };
        self.bind(&compute, config.quantize, config.seed, reporter)
    }

    /// The bytes that `placement` has left once the weights are on it, if its memory is known.
    fn memory_besides_weights(&self, placement: &device::Placement, quantize: Quantize) -> Option<u64> {
        let total = placement.total_memory()?;
        let Some(base) = &self.base else { return Some(total) };

        let weight_bytes = Weights::footprint(base, placement.backend, placement.dtype, quantize);
        Some(total.saturating_sub(weight_bytes))
    }

    /// The device and backend that already hold this model, or else its base.
    fn loaded_compute(&self) -> Option<&Compute> {
        if let Some(bound) = self.bound.get() {
            return Some(&bound.compute);
        }
        self.base.as_ref()?.compute.get()
    }

    /// Prepares the model for a pass or two on the CPU, reading each of the base's weights only when it is used.
    pub(crate) fn bind_on_demand(&self, seed: u64, reporter: &dyn Reporter) -> Result<()> {
        if let Some(base) = &self.base {
            Weights::open(base, reporter)?.bind_on_demand(base);
        }
        // The base now counts as loaded, so this does not read its weights.
        self.bind(&Compute::cpu(), Quantize::None, seed, reporter)
    }

    /// A model like `base` for a pass or two on the CPU, which calls `read` for a weight each time that it is used.
    pub(crate) fn with_other_weights(
        base: &Base,
        head_tying: HeadTying,
        read: impl Fn(&Parameter) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        let base = base.rebuilt(head_tying)?;
        bind_to_reader(&base, read);

        let model = Self::of(base.graph.clone(), Some(Arc::new(base)), None)?;
        model.bind(&Compute::cpu(), Quantize::None, UNUSED_SEED, &Silent)?;
        Ok(model)
    }

    pub(super) fn bound(&self) -> Result<&Binding> {
        self.bound.get().ok_or_else(|| Error::failure("the model's weights are not loaded yet"))
    }

    /// The device and backend that hold the weights. Fails if they are not loaded.
    pub(crate) fn compute(&self) -> Result<&Compute> {
        self.bound().map(|bound| &bound.compute)
    }

    /// Whether its weights are loaded.
    pub(crate) fn has_weights(&self) -> bool {
        self.bound.get().is_some()
    }

    /// The base model's hub id or folder, for model cards and adapter configs.
    pub(crate) fn name(&self) -> Option<&str> {
        self.base.as_ref().map(|base| base.name.as_str())
    }

    /// Tells the user what they should know before they train it.
    pub(crate) fn report_caveats(&self, reporter: &dyn Reporter) {
        let Some(base) = &self.base else { return };
        for caveat in &base.caveats {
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
        let checksum = self.base.as_ref()?.checksum.get()?;
        Some(format!("{checksum:08x}"))
    }

    /// How many tokens can be generated after a prompt of this length before the context is full. A model without
    /// learned positions can go past its context, and is allowed to if the prompt already has.
    pub(crate) fn room_after(&self, prompt_length: usize) -> usize {
        let Some(context) = self.context() else { return usize::MAX };
        if self.positions.is_none() && prompt_length > context {
            return usize::MAX;
        }
        // The last token that is generated is never fed back, so it needs no position.
        (context + 1).saturating_sub(prompt_length)
    }

    /// The most tokens in a row that the model was made for, if that is known.
    pub(crate) fn context(&self) -> Option<usize> {
        self.positions().or_else(|| self.base.as_ref()?.context)
    }

    /// The bytes that its device has besides the weights, if that is known, whatever is in use at the moment.
    pub(crate) fn spare_memory(&self) -> Option<u64> {
        *self.spare_memory.get()?
    }

    /// Makes a model whose device's memory is not known take it to have these bytes to spare.
    #[cfg(test)]
    pub(crate) fn assume_spare_memory(&self, bytes: u64) {
        self.spare_memory.get_or_init(|| Some(bytes));
    }

    /// About how many bytes a cache takes for a row of this length.
    pub(crate) fn cache_bytes(&self, tokens: usize) -> u64 {
        let value_bytes = self.compute().map_or(size_of::<f32>(), |compute| compute.dtype.size_in_bytes());
        let token_bytes = (self.cached_per_token * value_bytes) as u64;
        let keys_and_values = (tokens as u64).saturating_mul(token_bytes);

        // A scan keeps an f32 state of `[key size, value size]` for each value head, whatever the row's length.
        let state_bytes = match self.base_modules.scan_heads {
            Some(heads) => size_of::<f32>() * heads.value * heads.key_size * heads.value_size,
            None => 0,
        };
        let states = (state_bytes * self.recurrent_layers) as u64;

        keys_and_values.saturating_add(states)
    }

    /// Whether rows of these two lengths have the same rotary frequencies, and so can share a prefix.
    pub(crate) fn has_same_rope(&self, a: usize, b: usize) -> bool {
        self.rope_switch_length.is_none_or(|length| (a > length) == (b > length))
    }

    /// Whether it is an unchanged pretrained architecture, which transformers could load.
    pub(crate) fn is_standard(&self) -> bool {
        // Every family has an architecture in llama.cpp, so only a model from a graph.yaml lacks one.
        self.base_modules.gguf.is_some()
    }

    /// The number of positions, if the model has learned position embeddings.
    pub(crate) fn positions(&self) -> Option<usize> {
        self.positions
    }

    /// Whether its head caps the logits, for which it keeps a second copy of them.
    pub(crate) fn caps_logits(&self) -> bool {
        self.head.linear.has_soft_cap()
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.head.linear.widths().output
    }

    /// The hidden size that the output head takes.
    pub(crate) fn width(&self) -> usize {
        self.head.linear.widths().input
    }

    /// The most tokens whose logits are held in memory at once.
    pub(crate) fn rows_of_logits(&self, backend: BackendKind) -> usize {
        (backend.logits_at_once() / self.vocabulary()).max(MIN_ROWS_OF_LOGITS)
    }

    /// Splits `0..tokens` into near-equal ranges, each small enough for its logits to be held at once.
    pub(crate) fn chunks(&self, tokens: usize) -> Result<impl Iterator<Item = std::ops::Range<usize>>> {
        let max_size = self.rows_of_logits(self.compute()?.kind);
        let chunk_count = tokens.div_ceil(max_size).max(1);
        let size = tokens.div_ceil(chunk_count).max(1);
        Ok((0..tokens).step_by(size).map(move |start| start..tokens.min(start + size)))
    }

    /// Runs everything before the output head: packed `ids`, `[tokens]`, give hidden states, `[tokens, width]`.
    pub(crate) fn features(&self, ids: &Tensor, cx: &mut Context) -> Result<Tensor> {
        self.graph.features(ids, cx)
    }

    /// Runs the output head: `features`, `[tokens, width]`, give logits, `[tokens, vocabulary]`.
    pub(crate) fn logits(&self, features: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let logits = cx.run(self.head.step, &*self.head.linear, features)?;
        // Tokens that were added to the vocabulary, and that no applied adapter has trained, get their logits lowered.
        self.without_untrained_tokens(logits, cx)
    }
}

/// The number of rows in a graph's table of learned positions, if it has one.
fn learned_positions(graph: &Graph) -> Option<usize> {
    let table = graph.modules_of::<Positions>().next()?;
    table.parameters().first().map(|weight| weight.shape()[0])
}

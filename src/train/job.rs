//! A training job: an experiment with its model, data and device chosen and checked.
//!
//! Planning reads no weights and creates no folder, so mistakes are reported quickly and `check` can plan a job too.

use std::sync::Arc;

use jiff::civil::DateTime;

use super::{precision::Bf16Products, schedule::Schedule};
use crate::{
    adapter::{
        Adapter, Registry, Scales,
        file::{AdapterFiles, adapter_path},
    },
    config::{Experiment, Metric, Mix, MixEntry, RewardKind, TemplateChoice, spelled},
    data::Corpus,
    error::{Result, bail, input_error},
    files::Progress,
    infer::{Runner, prompt_warnings},
    model::{Model, device::Placement},
    nn::Attached,
    ops::Compute,
    text::{display_path, quote},
};

/// Everything that a run needs. The model has no weights until [`Self::bind`] is called.
#[derive(Clone)]
pub struct Job {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub corpus: Arc<Corpus>,
    pub placement: Placement,
    pub bf16_products: Bf16Products,
    /// The adapter that will be trained, without values. It gives the target modules and the shapes.
    pub planned: Arc<Adapter>,
    /// Messages for the user that came up during planning.
    pub notices: Vec<String>,
}

impl Job {
    /// Loads and checks an experiment's model and data. `now` overrides the time that the chat template sees.
    pub fn plan(experiment: &Experiment, now: Option<DateTime>, progress: Progress) -> Result<Self> {
        Self::plan_with(experiment, now, None, progress)
    }

    /// As [`Self::plan`]. `stored_bf16` is a resumed run's choice of bf16 products.
    pub(super) fn plan_with(
        experiment: &Experiment,
        now: Option<DateTime>,
        stored_bf16: Option<bool>,
        progress: Progress,
    ) -> Result<Self> {
        let model = Arc::new(Model::plan(experiment, progress)?);
        let planned = Self::plan_adapter(experiment, &model, progress)?;
        let corpus = Corpus::load(experiment, &model.tokenizer, now.unwrap_or_else(crate::data::now), progress)?;
        let (placement, notices) = Placement::choose(&experiment.train)?;
        let bf16_products = Bf16Products::choose(experiment.train.bf16, &placement, stored_bf16);
        let corpus = Arc::new(corpus);
        Self { experiment: experiment.clone(), model, corpus, placement, bf16_products, planned, notices }.checked()
    }

    /// Builds a job from parts that are already loaded, and checks that they fit together.
    pub fn from_parts(
        experiment: &Experiment,
        model: Arc<Model>,
        planned: Arc<Adapter>,
        corpus: Arc<Corpus>,
        placement: Placement,
    ) -> Result<Self> {
        let bf16_products = Bf16Products::choose(experiment.train.bf16, &placement, None);
        let notices = Vec::new();
        Self { experiment: experiment.clone(), model, corpus, placement, bf16_products, planned, notices }.checked()
    }

    /// The job with its own notices added, unless its parts do not fit together.
    fn checked(mut self) -> Result<Self> {
        self.check_parts()?;
        self.notices.extend(self.bf16_products.notice.map(String::from));
        self.notices.extend(self.collect_notices());
        Ok(self)
    }

    /// The device and the precision of training, as they are shown and recorded.
    pub fn device(&self) -> String {
        if self.bf16_products.are_used { "cpu bf16".into() } else { self.placement.to_string() }
    }

    /// What the passes that train compute with.
    pub(super) fn training_compute(&self) -> Result<Compute> {
        if self.bf16_products.are_used { Ok(Compute::cpu_with_bf16_products()) } else { self.model.compute().cloned() }
    }

    /// The model under these adapters, in the precision of training. A reference that the trained model is compared
    /// with must be computed so, or the two would differ before the first step.
    pub(super) fn training_reference(&self, attached: Arc<Attached>) -> Result<Runner<'_>> {
        Ok(Runner { model: &self.model, attached, compute: Some(self.training_compute()?) })
    }

    /// The number of tokens in the longest row that is trained or evaluated.
    fn longest_row(&self) -> usize {
        self.corpus.evaluated().chain([&*self.corpus.train]).map(|data| data.stats.longest).max().unwrap_or(0)
    }

    fn adds_tokens(&self) -> bool {
        self.experiment.train.adds_tokens() && !self.model.base_modules.new_tokens.is_empty()
    }

    /// Refuses a model, an adapter and data that cannot be trained together.
    fn check_parts(&self) -> Result<()> {
        let Self { model, planned, .. } = self;
        model.ensure_runs()?;
        if planned.parts.is_empty() && model.new_parameters().is_empty() {
            return Err(input_error!("there is nothing to train: `lora.target_modules` picks no module")
                .at_key("lora.target_modules"));
        }
        if self.adds_tokens() && !planned.changes_tables() {
            return Err(input_error!("`init_adapter` trains no embeddings, so it cannot learn new tokens")
                .at_key("init_adapter"));
        }
        self.check_objective()?;
        let longest = self.longest_row();
        if let Some(known) = model.positions().filter(|&known| longest > known + 1) {
            let error = input_error!(
                "this model has position embeddings for {known} tokens, and a row has {longest} tokens: lower `max_seq_length`"
            );
            return Err(error.at_key("max_seq_length"));
        }
        Ok(())
    }

    /// What the user should know about a job that can be trained, and may not do what was meant.
    fn collect_notices(&self) -> Vec<String> {
        let Self { experiment, model, corpus, planned, .. } = self;
        let (longest, adds_tokens) = (self.longest_row(), self.adds_tokens());
        let mut notices = [model.notices(), corpus.notices.clone()].concat();
        notices.extend(corpus.warnings.iter().map(ToString::to_string));
        if let Some(context) =
            model.base.as_ref().and_then(|base| base.context).filter(|&context| longest > context + 1)
        {
            notices.push(format!(
                "a row has {longest} tokens, and the model's context is {context}; a lower `max_seq_length` cuts it"
            ));
        }
        if let Some(source) = &experiment.train.init_adapter {
            let mix = Mix { adapters: [("init_adapter".into(), MixEntry::new(source))].into(), ..Mix::default() };
            notices.extend(prompt_warnings(&experiment.train, &mix, &model.tokenizer));
        }
        let config = &experiment.train;
        let has_metric = corpus.val.is_some() || matches!(config.metric_for_best_model, Metric::SetLoss(_));
        if config.early_stopping_patience.is_some() && !(has_metric && config.eval_steps.is_some()) {
            notices.push("`early_stopping_patience` has no effect without validation rows and `eval_steps`".into());
        }
        notices.extend(planned.ignored_tensors_warning("init_adapter"));
        if !planned.parts.iter().any(|part| part.module.is_head) {
            notices.extend(model.untrained_stop_warning(&corpus.encoder.stops));
        }
        let tables = model.base_modules.embedding().into_iter().chain(model.base_modules.head());
        for table in tables.filter(|table| adds_tokens && planned.parts.iter().all(|part| part.module.id != table.id)) {
            notices.push(format!(
                "the new tokens are not trained in {0}; add {0} to `lora.modules_to_save`",
                table.leaf()
            ));
        }
        if config.chat_template == TemplateChoice::ChatMl && model.tokenizer.inner.token_to_id("<|im_end|>").is_none() {
            notices.push(
                "the tokenizer lacks ChatML's tokens; add them with `special_tokens: [<|im_start|>, <|im_end|>]`"
                    .into(),
            );
        }
        notices
    }

    /// Refuses data or a model that the objective cannot train.
    fn check_objective(&self) -> Result<()> {
        let Self { experiment, model, corpus, .. } = self;
        let (config, objective) = (&experiment.train, spelled(experiment.train.objective));
        if config.needs_reference() && !model.new_parameters().is_empty() {
            let error = input_error!(
                "`objective: {objective}` needs a frozen reference model, which a graph.yaml with new modules does not have"
            );
            return Err(error.note("orpo, simpo, and grpo with `beta: 0` need none.").at_key("objective"));
        }
        let compares = config.rewards.iter().find(|reward| {
            matches!(reward.0.kind, RewardKind::ExactMatch | RewardKind::FinalNumber | RewardKind::Chrf)
        });
        for data in [&corpus.train].into_iter().chain(&corpus.val) {
            let file = display_path(&data.path);
            if let Some(line) = data.first_unpaired_line.filter(|_| config.objective.takes_pairs()) {
                let error = input_error!(
                    "`objective: {objective}` needs pairs, and line {line} of {file} has no `chosen` and `rejected`"
                );
                return Err(error.at_key("objective"));
            }
            if let Some((reward, line)) = compares.zip(data.first_line_without_reply) {
                let error = input_error!(
                    "the reward {} needs a reference, and line {line} of {file} has none",
                    quote(&reward.name())
                );
                return Err(error
                    .note("It is read from `answer`, `solution` or `completion`, or as `columns` says.")
                    .at_key("rewards"));
            }
        }
        Ok(())
    }

    /// The adapters of the model as the run began, if the objective compares with that: a frozen copy of
    /// `init_adapter`, or none. The base weights are shared.
    pub(super) fn reference_adapters(&self) -> Result<Option<Arc<Attached>>> {
        let config = &self.experiment.train;
        let Some(source) = config.init_adapter.as_ref().filter(|_| config.needs_reference()) else {
            let mut base = Attached::default();
            base.allows_untrained_tokens = true;
            return Ok(config.needs_reference().then(|| base.into()));
        };
        let files = AdapterFiles::find(&adapter_path(source)?, &mut |_| Ok(()))?;
        let adapter = files.load(&self.model.base_modules, &self.model.compute()?.device, false)?;
        Ok(Some(Scales::new(&Registry::new([("", &adapter)])).attached(0.0)))
    }

    /// The adapter that an experiment would train, for which the model needs no weights.
    pub fn plan_adapter(experiment: &Experiment, model: &Model, progress: Progress) -> Result<Arc<Adapter>> {
        Self::adapter_on(experiment, model, &candle_core::Device::Cpu, progress).map(Arc::new)
    }

    /// The adapter to train: `init_adapter` loaded onto `device`, or else a new one as the `lora` keys describe.
    pub(super) fn adapter_on(
        experiment: &Experiment,
        model: &Model,
        device: &candle_core::Device,
        progress: Progress,
    ) -> Result<Adapter> {
        let Some(source) = &experiment.train.init_adapter else {
            return Adapter::plan(&model.base_modules, &experiment.train.lora);
        };
        let mut load = || {
            let adapter =
                AdapterFiles::find(&adapter_path(source)?, progress)?.load(&model.base_modules, device, true)?;
            if adapter.lora.is_none() {
                bail!("training starts only from a PEFT LoRA, rsLoRA or DoRA, and this is {}", adapter.method);
            }
            Ok(adapter)
        };
        load().map_err(|error| error.at_key("init_adapter"))
    }

    /// Opens the device and reads the weights, unless that has been done.
    pub fn bind(&self, progress: Progress) -> Result<()> {
        self.model.bind_for(&self.experiment.train, &self.placement, progress)
    }

    /// The run's schedule, before any live edit.
    pub fn schedule(&self) -> Schedule {
        Schedule::new(&self.experiment.train, self.corpus.train.len())
    }

    /// Whether a checkpoint is written while steps are still to come.
    pub fn saves_midway(&self) -> bool {
        let config = &self.experiment.train;
        let evaluates = config.eval_steps.filter(|_| self.corpus.evaluated().next().is_some());
        let schedule = self.schedule();
        [config.save_steps, evaluates].into_iter().flatten().any(|every| schedule.steps_in(every) < schedule.total)
    }

    /// The hash of each evaluation set's tokens, by the set's name.
    pub fn set_hashes(&self) -> indexmap::IndexMap<String, String> {
        self.corpus.sets.iter().map(|set| (set.name.clone(), set.token_hash())).collect()
    }

    /// The number of trainable values.
    pub fn trained_values(&self) -> usize {
        trained_values(&self.model, &self.planned)
    }
}

/// The number of trainable values, in an adapter and in graph.yaml's new modules.
pub fn trained_values(model: &Model, adapter: &Adapter) -> usize {
    adapter.trained_parameters().iter().chain(&model.new_parameters()).map(|parameter| parameter.count()).sum()
}

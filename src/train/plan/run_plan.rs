//! The plan of a run: an experiment with its model, data and device chosen and checked.
//!
//! Planning reads no weights and creates no folder, so mistakes are reported quickly and `check` can plan a plan too.

use std::sync::Arc;

use super::precision::Bf16Products;
use crate::{
    adapter::{
        Adapter, Registry, Scales,
        file::{AdapterFiles, Purpose},
    },
    config::{Experiment, Metric, Mix, MixEntry, RewardKind, TemplateChoice, spelled},
    data::Corpus,
    error::{Result, bail, input_error},
    infer::{Runner, warn_of_other_prompts},
    model::{Model, device::Placement},
    nn::Attached,
    ops::Compute,
    report::{Reporter, Silent},
    runs::adapter_path,
    text::{display_path, quote},
    train::step::Schedule,
};

/// Everything that a run needs. The model has no weights until [`Self::bind`] is called.
#[derive(Clone)]
pub struct RunPlan {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub corpus: Arc<Corpus>,
    pub placement: Placement,
    pub bf16_products: Bf16Products,
    /// The adapter that will be trained, without values. It gives the target modules and the shapes.
    pub adapter: Arc<Adapter>,
}

/// What a plan is made of.
pub struct PlanParts {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    pub adapter: Arc<Adapter>,
    pub corpus: Arc<Corpus>,
    pub placement: Placement,
}

impl RunPlan {
    /// Builds a plan from parts that are already loaded, and checks that they fit together.
    pub fn from_parts(PlanParts { experiment, model, adapter, corpus, placement }: PlanParts) -> Result<Self> {
        let bf16_products = Bf16Products::choose(experiment.train.bf16, &placement, None);
        let plan = Self { experiment, model, corpus, placement, bf16_products, adapter };
        plan.check_parts()?;
        Ok(plan)
    }

    /// The device and the precision of training, as they are shown and recorded.
    pub fn device(&self) -> String {
        if self.bf16_products.are_used { "cpu bf16".into() } else { self.placement.to_string() }
    }

    /// What the passes that train compute with.
    pub(in crate::train) fn training_compute(&self) -> Result<Compute> {
        if self.bf16_products.are_used { Ok(Compute::cpu_with_bf16_products()) } else { self.model.compute().cloned() }
    }

    /// The model under these adapters, in the precision of training. A reference that the trained model is compared
    /// with must be computed so, or the two would differ before the first step.
    pub(in crate::train) fn training_reference(&self, attached: Arc<Attached>) -> Result<Runner> {
        Ok(Runner { model: self.model.clone(), attached, compute: Some(self.training_compute()?) })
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
        let Self { model, adapter, .. } = self;
        model.ensure_runs()?;
        if adapter.parts.is_empty() && model.new_parameters().is_empty() {
            return Err(input_error!("there is nothing to train: `lora.target_modules` picks no module")
                .at_key("lora.target_modules"));
        }
        if self.adds_tokens() && !adapter.changes_tables() {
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

    /// Tells the user what may not do what they meant, although it can be trained.
    pub fn report_concerns(&self, reporter: &dyn Reporter) {
        let Self { experiment, model, corpus, adapter, .. } = self;
        let config = &experiment.train;

        if let Some(notice) = self.bf16_products.notice {
            reporter.note(notice);
        }
        model.report_caveats(reporter);
        for warning in &corpus.warnings {
            reporter.warn(&warning.to_string());
        }

        let longest = self.longest_row();
        if let Some(context) = model.base.as_ref().and_then(|base| base.context)
            && longest > context + 1
        {
            reporter.warn(&format!(
                "a row has {longest} tokens, and the model's context is {context}; a lower `max_seq_length` cuts it"
            ));
        }

        if let Some(source) = &config.init_adapter {
            let mix = Mix { adapters: [("init_adapter".into(), MixEntry::new(source))].into(), ..Mix::default() };
            warn_of_other_prompts(config, &mix, &model.tokenizer, reporter);
        }

        let has_metric = corpus.val.is_some() || matches!(config.metric_for_best_model, Metric::SetLoss(_));
        if config.early_stopping_patience.is_some() && !(has_metric && config.eval_steps.is_some()) {
            reporter.warn("`early_stopping_patience` has no effect without validation rows and `eval_steps`");
        }

        if let Some(warning) = adapter.ignored_tensors_warning("init_adapter") {
            reporter.warn(&warning);
        }
        self.warn_of_untrained_tokens(reporter);
    }

    /// Warns of tokens that the rows need, and that neither the base model has learned nor the adapter can.
    fn warn_of_untrained_tokens(&self, reporter: &dyn Reporter) {
        let Self { experiment, model, corpus, adapter, .. } = self;

        let trains_head = adapter.parts.iter().any(|part| part.module.is_head);
        if !trains_head && let Some(warning) = model.untrained_stop_warning(&corpus.encoder.stops) {
            reporter.warn(&warning);
        }

        for table in model.base_modules.embedding().into_iter().chain(model.base_modules.head()) {
            let is_trained = adapter.parts.iter().any(|part| part.module.id == table.id);
            if self.adds_tokens() && !is_trained {
                let name = table.leaf();
                reporter
                    .warn(&format!("the new tokens are not trained in {name}; add {name} to `lora.modules_to_save`"));
            }
        }

        let has_chatml_tokens = model.tokenizer.inner.token_to_id("<|im_end|>").is_some();
        if experiment.train.chat_template == TemplateChoice::ChatMl && !has_chatml_tokens {
            reporter.warn(
                "the tokenizer lacks ChatML's tokens; add them with `special_tokens: [<|im_start|>, <|im_end|>]`",
            );
        }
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
    pub(in crate::train) fn reference_adapters(&self) -> Result<Option<Arc<Attached>>> {
        let config = &self.experiment.train;
        let Some(source) = config.init_adapter.as_ref().filter(|_| config.needs_reference()) else {
            let mut base = Attached::default();
            base.allows_untrained_tokens = true;
            return Ok(config.needs_reference().then(|| base.into()));
        };
        let files = AdapterFiles::find(&adapter_path(source)?, &Silent)?;
        let adapter = files.load(&self.model.base_modules, &self.model.compute()?.device, Purpose::Inference)?;
        Ok(Some(Scales::new(&Registry::new([("", &adapter)])).attached(0.0)))
    }

    /// The adapter that an experiment would train, for which the model needs no weights.
    pub fn plan_adapter(experiment: &Experiment, model: &Model, reporter: &dyn Reporter) -> Result<Arc<Adapter>> {
        Self::adapter_on(experiment, model, &candle_core::Device::Cpu, reporter).map(Arc::new)
    }

    /// The adapter to train: `init_adapter` loaded onto `device`, or else a new one as the `lora` keys describe.
    pub(in crate::train) fn adapter_on(
        experiment: &Experiment,
        model: &Model,
        device: &candle_core::Device,
        reporter: &dyn Reporter,
    ) -> Result<Adapter> {
        let Some(source) = &experiment.train.init_adapter else {
            return Adapter::plan(&model.base_modules, &experiment.train.lora);
        };
        let load = || {
            let adapter = AdapterFiles::find(&adapter_path(source)?, reporter)?.load(
                &model.base_modules,
                device,
                Purpose::Training,
            )?;
            if adapter.lora.is_none() {
                bail!("training starts only from a PEFT LoRA, rsLoRA or DoRA, and this is {}", adapter.method);
            }
            Ok(adapter)
        };
        load().map_err(|error| error.at_key("init_adapter"))
    }

    /// Opens the device and reads the weights, unless that has been done.
    pub fn bind(&self, reporter: &dyn Reporter) -> Result<()> {
        self.model.bind_for(&self.experiment.train, &self.placement, reporter)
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

    /// The number of trainable values.
    pub fn trained_values(&self) -> usize {
        trained_values(&self.model, &self.adapter)
    }
}

/// The number of trainable values, in an adapter and in graph.yaml's new modules.
pub fn trained_values(model: &Model, adapter: &Adapter) -> usize {
    adapter.trained_parameters().iter().chain(&model.new_parameters()).map(|parameter| parameter.count()).sum()
}

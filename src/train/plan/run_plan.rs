//! The plan of a run: an experiment with its model, data and device chosen and checked.

use std::sync::Arc;

use candle_core::Device;

use super::precision::Bf16Products;
use crate::{
    adapter::{
        Adapter,
        file::{AdapterFiles, Purpose},
    },
    config::{Experiment, Interval},
    data::Corpus,
    error::{Result, bail},
    eval::teaching::Teachers,
    infer::Runner,
    model::{Model, device::Placement},
    nn::Attached,
    ops::Compute,
    report::Reporter,
    runs::adapter_path,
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
    /// The ids of the tokens whose rows the adapter trains, because the base model has not learned them.
    pub token_rows: Vec<u32>,
    pub teachers: Teachers,
    /// The number of values in the teachers' adapters.
    pub teacher_adapter_values: usize,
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
        let teachers = Teachers::plan(&experiment.train_at_commits(), &model)?;
        let teacher_adapter_values = teachers.check_adapters(&model).map_err(|error| error.at_key("teacher"))?;

        let plan = Self {
            experiment,
            model,
            corpus,
            placement,
            bf16_products,
            adapter,
            token_rows: Vec::new(),
            teachers,
            teacher_adapter_values,
        };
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

    /// The adapter that an experiment would train, for which the model needs no weights.
    pub fn plan_adapter(experiment: &Experiment, model: &Model, reporter: &dyn Reporter) -> Result<Arc<Adapter>> {
        let no_token_rows = &[];
        Self::adapter_on(experiment, model, no_token_rows, &Device::Cpu, reporter).map(Arc::new)
    }

    /// The adapter to train: `init_adapter` loaded onto `device`, or else a new one as the `lora` keys describe.
    pub(in crate::train) fn adapter_on(
        experiment: &Experiment,
        model: &Model,
        token_rows: &[u32],
        device: &Device,
        reporter: &dyn Reporter,
    ) -> Result<Adapter> {
        let Some(source) = &experiment.train_at_commits().init_adapter else {
            return Adapter::plan(&model.base_modules, &experiment.train.lora, token_rows);
        };
        load_init_adapter(source, model, device, reporter).map_err(|error| error.at_key("init_adapter"))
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
        let has_evaluation = self.corpus.evaluated().next().is_some();
        self.comes_midway(config.save_steps) || (has_evaluation && self.comes_midway(config.eval_steps))
    }

    /// Whether something that comes `every` so many steps does so before the last step.
    fn comes_midway(&self, every: Option<Interval>) -> bool {
        let schedule = self.schedule();
        every.is_some_and(|every| schedule.steps_in(every) < schedule.total)
    }

    /// The number of trainable values.
    pub fn trained_values(&self) -> usize {
        trained_values(&self.model, &self.adapter)
    }
}

/// Loads the adapter at `source` for training, if its method is one that can be trained.
fn load_init_adapter(source: &str, model: &Model, device: &Device, reporter: &dyn Reporter) -> Result<Adapter> {
    let files = AdapterFiles::find(&adapter_path(source)?, reporter)?;
    let adapter = files.load(&model.base_modules, device, Purpose::Training)?;
    if adapter.lora.is_none() {
        bail!("training starts only from a PEFT LoRA, rsLoRA or DoRA, and this is {}", adapter.method);
    }
    Ok(adapter)
}

/// The number of trainable values, in an adapter and in graph.yaml's new modules.
pub fn trained_values(model: &Model, adapter: &Adapter) -> usize {
    let mut parameters = adapter.trained_parameters();
    parameters.extend(model.new_parameters());
    parameters.iter().map(|parameter| parameter.count()).sum()
}

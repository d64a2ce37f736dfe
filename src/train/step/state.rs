//! The state that training changes (adapter, optimiser and loss scale), and the optimiser step that changes it.
//!
//! Every MPI rank holds one and runs the same step on its share of the rows. Rank 0 broadcasts each call before it
//! makes it, and the other ranks repeat it. Row order and dropout depend only on the seed and the step number, so no
//! random generator needs saving. Logging and checkpoints belong to the trainer.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::{
    diagnostics::StepDiagnostics,
    forward_backward::{PassOptions, PassRecord, TokenWeights, forward_backward},
    loss_scale::LossScale,
    optimizer::{Optimizer, StepGradients},
    schedule::Schedule,
};
use crate::{
    adapter::{Adapter, Registry, Scales},
    config::{ObjectiveName, TrainConfig},
    data::Batch,
    error::{Result, input_error},
    graph::{Context, Parameter, Pause},
    infer::Runner,
    ops::{Moments, Noise},
    random::Key,
    report::Silent,
    runs::{ObjectiveFigures, adapter_path, metrics::MetricsRow},
    text::quote,
    train::{
        distributed::{AllReduce, RankCommand, ranks, send_plan},
        objective::{self, GroupView, Objective, Rollout, Step, StepFigures, mean_loss},
        plan::RunPlan,
    },
};

/// A plan together with the values that training changes.
pub struct TrainState {
    pub plan: RunPlan,
    pub adapter: Arc<Adapter>,
    /// Applies the trained adapter alone, at scale 1. The workbench's sliders do not affect training.
    pub scales: Scales,
    pub optimizer: Optimizer,
    pub loss_scale: LossScale,
    pub objective: Box<dyn Objective>,
    pub all_reduce: AllReduce,
    /// The current epoch, and the cached order of its sequences.
    order: Option<(usize, Vec<usize>)>,
    /// The shortest sequence of the latest step that was applied, which is therefore known not to cause a NaN.
    last_good_sequence: Option<usize>,
    /// Whether an update failed partway, which leaves values that belong to no step.
    pub is_half_updated: bool,
}

/// The figures of one optimiser step, over all ranks.
pub struct StepResult {
    /// The objective's loss.
    pub loss: f64,
    /// The L2 norm of the gradient before clipping.
    pub grad_norm: f64,
    pub learning_rate: f64,
    /// The dataset indices of the step's rows.
    pub sequences: Vec<usize>,
    pub trained_tokens: usize,
    /// The tokens of its sequences, with their prompts.
    pub tokens: usize,
    pub figures: ObjectiveFigures,
    pub group: Option<GroupView>,
    pub diagnostics: Option<StepDiagnostics>,
}

impl StepResult {
    /// Whether the loss and the gradient norm are finite. If not, the update was skipped.
    pub fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.grad_norm.is_finite()
    }
}

/// The parts of the state from which a training pass is set up.
#[derive(Clone, Copy)]
struct Passes<'a> {
    plan: &'a RunPlan,
    adapter: &'a Adapter,
    scales: &'a Scales,
}

impl<'a> Passes<'a> {
    fn options(self, loss_scale: f64) -> PassOptions<'a> {
        let model = &*self.plan.model;
        // A new module may be in the head.
        let is_head_trained = !model.is_standard() || self.adapter.parts.iter().any(|part| part.module.is_head);
        PassOptions { model, loss_scale, is_head_trained }
    }

    /// A context for a training pass, with the adapter attached and with dropout drawn from `noise`.
    fn context<'p>(self, config: &TrainConfig, noise: &Arc<Noise>) -> Result<Context<'p>> {
        let own = self.adapter.lora.as_ref().filter(|_| config.init_adapter.is_some());
        let dropout =
            if config.disables_dropout() { 0.0 } else { own.map_or(config.lora.dropout, |own| own.lora_dropout) };
        let attached = self.scales.attached(dropout as f32);
        Ok(Context::new(&self.plan.training_compute()?, Some(noise.clone()))
            .attaching(attached)
            .checkpointing(config.gradient_checkpointing))
    }
}

impl TrainState {
    /// Initialises the adapter, the new modules and the optimiser for a plan whose weights are loaded.
    pub fn new(plan: RunPlan) -> Result<Self> {
        if ranks::rank() == 0 {
            send_plan(&plan)?;
        }
        let model = &plan.model;
        let config = &plan.experiment.train;
        let compute = model.compute()?;
        let modules = model.new_parameters();
        let adapter = RunPlan::adapter_on(&plan.experiment, model, &compute.device, &Silent)?;
        adapter.initialize(config.seed, &model.base_modules, compute)?;
        // The new modules are always reset, because the model may have been trained by an earlier run in this process.
        let saved = match config.init_adapter.as_ref().filter(|_| !modules.is_empty()) {
            Some(source) => model.read_modules(adapter_path(source)?.as_ref())?,
            None => None,
        };
        match saved {
            Some(saved) => model.set_modules(Some(&saved))?,
            None => model.draw_modules(config.seed)?,
        }
        let optimizer =
            Optimizer::new([adapter.trained_parameters(), modules].concat(), config.loraplus_lr_ratio, compute)?;
        let loss_scale = LossScale::default();
        let train_state = Self {
            scales: Scales::new(&Registry::new([("", &adapter)])),
            adapter: adapter.into(),
            optimizer,
            loss_scale,
            objective: objective::for_plan(&plan)?,
            all_reduce: AllReduce::connect(&compute.device),
            order: None,
            last_good_sequence: None,
            is_half_updated: false,
            plan,
        };
        train_state.ensure_parameters_get_gradients().map(|()| train_state)
    }

    /// Refuses a model with a trained parameter that does not affect the loss, by running the shortest row forward and
    /// backward. Only a graph.yaml can have such a parameter, so standard models skip this.
    fn ensure_parameters_get_gradients(&self) -> Result<()> {
        if self.plan.model.is_standard() {
            return Ok(());
        }
        let data = &self.plan.corpus.train;
        let shortest = (0..data.len()).map(|index| data.sequence(index)).min_by_key(|sequence| sequence.len());
        let (mut gradients, _) = self.trial_pass(&self.plan.experiment.train, &Batch::new(shortest, None), 1)?;
        self.optimizer.flat_gradient(&mut gradients)?;
        let reached = |parameter: &&Parameter| parameter.operand().is_ok_and(|view| gradients.sums.has(&view));
        match self.optimizer.parameters.iter().find(|parameter| !reached(parameter)) {
            Some(unreached) => Err(input_error!(
                "no gradient can reach {}: nothing that it computes leads to the loss",
                quote(unreached.name())
            )),
            None => Ok(()),
        }
    }

    /// Runs a batch forward and backward without updating anything. The loss is divided by `tokens`.
    fn trial_pass(&self, config: &TrainConfig, batch: &Batch, tokens: usize) -> Result<(StepGradients, PassRecord)> {
        let passes = Passes { plan: &self.plan, adapter: &self.adapter, scales: &self.scales };
        let (mut gradients, mut record) = (self.optimizer.begin_step()?, PassRecord::default());
        let cx = passes.context(config, &Arc::new(Noise::new(Key::default())))?;
        let weights = TokenWeights::MeanOf(tokens);
        forward_backward(passes.options(1.0), batch, weights, cx, &mut gradients.sums, &mut record)?;
        Ok((gradients, record))
    }

    /// Gives every rank's optimiser the state that rank 0 has read from a checkpoint. The other ranks pass `None`.
    pub fn restore(&mut self, stored: Option<Moments>, rollout: Option<Rollout>) -> Result<()> {
        if ranks::rank() == 0 {
            ranks::broadcast(&RankCommand::Restore {
                updates: self.optimizer.updates,
                loss_scale: self.loss_scale,
                rollout: rollout.clone(),
            })?;
        }
        rollout.into_iter().for_each(|rollout| self.objective.restore_rollout(rollout));
        let share = |buffer: fn(&Moments) -> &Tensor| match &stored {
            Some(stored) => self.all_reduce.sum(buffer(stored).clone()),
            None => self.all_reduce.sum(buffer(self.optimizer.state()).zeros_like()?),
        };
        let state = Moments {
            values: share(|state| &state.values)?,
            first: share(|state| &state.first)?,
            second: share(|state| &state.second)?,
        };
        self.plan.model.count_weights_change();
        self.optimizer.restore(state)
    }

    /// Runs the optimiser step that follows `done` finished steps, accumulating gradients over its batches.
    ///
    /// `pause` is called between layers. If it returns an error, the step is abandoned and no parameter has changed.
    pub fn step(
        &mut self,
        config: &TrainConfig,
        done: usize,
        wants_diagnostics: bool,
        pause: Pause,
    ) -> Result<StepResult> {
        if ranks::rank() == 0 {
            ranks::broadcast(&RankCommand::Step(config.clone().into(), done))?;
        }
        let corpus = self.plan.corpus.clone();
        let compute = self.plan.model.compute()?.clone();
        let schedule = Schedule::new(config, corpus.train.len());
        let (epoch, range) = schedule.rows_of_step(done);
        self.order.take_if(|(known, _)| *known != epoch);
        let sequences = self.order.get_or_insert_with(|| (epoch, schedule.order(config, epoch))).1[range].to_vec();
        let step = Step {
            plan: &self.plan,
            config,
            done,
            rows: &sequences,
            policy: Runner::new(&self.plan.model, &self.scales),
        };
        let passes = Passes { plan: &self.plan, adapter: &self.adapter, scales: &self.scales };
        self.objective.prepare(&step, pause)?;
        let noise = Arc::new(Noise::new(Key(config.seed).named("dropout").with(done as u64)));
        let (gradient, scale, loss, grad_norm, record, figures) = loop {
            let scale = if compute.dtype == DType::F16 { self.loss_scale.value() } else { 1.0 };
            let mut gradients = self.optimizer.begin_step()?;
            let mut record =
                if wants_diagnostics { PassRecord::for_diagnostics(&compute.device) } else { PassRecord::default() };
            let figures = self.objective.run_passes(&step, &mut |batch, weights| {
                let mut pause = || pause();
                let cx = passes.context(config, &noise)?.pausing(&mut pause);
                forward_backward(passes.options(scale), batch, weights, cx, &mut gradients.sums, &mut record)
            })?;
            let zero = Tensor::zeros(1, DType::F32, &compute.device)?;
            let loss = compute.backend.sum(&Tensor::cat(&[&record.losses[..], &[zero]].concat(), 0)?)?;
            let loss = self.all_reduce.sum(loss)?;
            let gradient = self.all_reduce.sum(self.optimizer.flat_gradient(&mut gradients)?)?;
            // The loss and the gradient norm are read together, as a supervised step's only transfer to the host.
            let on_host = crate::ops::to_host(&Tensor::cat(&[loss, compute.backend.sum_of_squares(&gradient)?], 0)?)?;
            let loss = figures.loss.unwrap_or(f64::from(on_host[0]) / figures.trained_tokens as f64);
            let norm = f64::from(on_host[1]).sqrt() / scale;
            if norm.is_finite() || !loss.is_finite() || scale <= 1.0 {
                break (gradient, scale, loss, norm, record, figures);
            }
            // The scaled fp16 gradient overflowed, so the step is repeated with a smaller scale.
            self.loss_scale.halve();
        };
        let learning_rate = schedule.learning_rate(config, done);
        let StepFigures { trained_tokens, tokens, figures, group, .. } = figures;
        let mut result = StepResult {
            loss,
            grad_norm,
            learning_rate,
            sequences,
            trained_tokens,
            tokens,
            figures,
            group,
            diagnostics: None,
        };
        if result.is_finite() {
            self.is_half_updated = true;
            self.plan.model.count_weights_change();
            self.optimizer.update(&gradient, scale.recip(), grad_norm, learning_rate, config)?;
            self.is_half_updated = false;
            self.loss_scale.count_good_step();
            self.last_good_sequence =
                result.sequences.iter().copied().min_by_key(|&index| corpus.train.sequence(index).len());
            // The step has been applied, so nothing may fail it now.
            let collect =
                || StepDiagnostics::collect(&self.optimizer, &self.adapter, record, &gradient, scale, &compute).ok();
            result.diagnostics = wants_diagnostics.then(collect).flatten();
        }
        Ok(result)
    }

    /// Whether the weights still give a finite loss and gradient, on a few tokens that did so before the last update.
    /// Weights can be finite themselves, and yet so large that everything computed from them overflows.
    pub fn gives_finite_results(&self, config: &TrainConfig) -> Result<bool> {
        const TOKENS: usize = 16;
        let Some(index) = self.last_good_sequence else { return Ok(true) };
        let batch = Batch::of_excerpt(self.plan.corpus.train.sequence(index), TOKENS);
        let (mut gradients, mut record) = self.trial_pass(config, &batch, TOKENS)?;
        let gradient = self.optimizer.flat_gradient(&mut gradients)?;
        record.losses.push(self.plan.model.compute()?.backend.sum_of_squares(&gradient)?);
        Ok(crate::ops::all_finite(&Tensor::cat(&record.losses, 0)?)?)
    }

    /// Runs the model for inference, with the adapter as it is now.
    pub fn runner(&self) -> Runner {
        Runner::new(&self.plan.model, &self.scales)
    }

    /// Fills in the row's figures for the validation split, and its loss on each set. Each rank scores its share.
    pub fn evaluate(&mut self, config: &TrainConfig, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        if ranks::rank() == 0 {
            ranks::broadcast(&RankCommand::Evaluate(config.clone().into()))?;
        }
        let policy = Runner::new(&self.plan.model, &self.scales);
        let step = Step { plan: &self.plan, config, done: row.step, rows: &[], policy };
        let corpus = &self.plan.corpus;
        // The validation rows of several sources are scored once, and their losses make up that of all.
        let is_sum_of_sources = config.objective == ObjectiveName::Sft && !corpus.source_sets.is_empty();
        if !is_sum_of_sources {
            self.objective.validate(&step, row, pause)?;
        }
        for set in self.plan.corpus.sets() {
            row.set_losses.insert(set.name.clone(), mean_loss(&step.policy, set, config.eval_batch_size.get(), pause)?);
        }
        if is_sum_of_sources {
            let sources = corpus.source_sets.iter();
            let weighted = sources.map(|set| (row.set_losses[&set.name], set.data.stats.trained_tokens as f64));
            let (sum, tokens) = weighted.fold((0.0, 0.0), |(sum, all), (loss, own)| (sum + loss * own, all + own));
            row.eval_loss = Some(sum / tokens);
        }
        Ok(())
    }
}

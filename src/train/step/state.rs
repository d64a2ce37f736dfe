//! The state that training changes: the adapter, the optimiser and the loss scale.
//!
//! Every MPI rank holds one and runs the same step on its share of the rows. Rank 0 broadcasts each call before it
//! makes it, and the other ranks repeat it. Row order and dropout depend only on the seed and the step number, so no
//! random generator needs saving. Logging and checkpoints belong to the trainer.

use std::sync::Arc;

use candle_core::Tensor;

use super::{loss_scale::LossScale, optimizer::Optimizer};
use crate::{
    adapter::{Adapter, Registry, Scales},
    config::{ObjectiveName, TrainConfig},
    data::LoadedSet,
    error::Result,
    graph::Pause,
    infer::Runner,
    model::Model,
    ops::Moments,
    report::Silent,
    runs::{adapter_path, metrics::MetricsRow},
    train::{
        distributed::{AllReduce, RankCommand, ranks, send_plan, start_work},
        objective::{self, Keep, Objective, Rollout, Step, mean_loss},
        plan::RunPlan,
    },
};

/// A run's plan together with the values that training changes.
pub struct TrainState {
    pub plan: RunPlan,
    pub adapter: Arc<Adapter>,
    /// Applies the trained adapter alone, at scale 1. The workbench's sliders do not affect training.
    pub scales: Scales,
    pub optimizer: Optimizer,
    pub loss_scale: LossScale,
    pub objective: Box<dyn Objective>,
    /// The term that `keep` adds to the objective.
    pub(super) keep: Option<Keep>,
    pub all_reduce: AllReduce,
    /// The order of the current epoch, once a step has needed it.
    pub(super) order: Option<EpochOrder>,
    /// The index of the shortest sequence of the latest step that was applied, which is known not to cause a NaN.
    pub(super) last_good_sequence: Option<usize>,
    /// Whether an update failed partway, which leaves values that belong to no step.
    pub is_half_updated: bool,
}

/// The order in which an epoch visits the dataset's sequences.
pub struct EpochOrder {
    pub epoch: usize,
    pub sequences: Vec<usize>,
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
        let adapter = RunPlan::adapter_on(&plan.experiment, model, &plan.token_rows, &compute.device, &Silent)?;
        adapter.initialize(config.seed, &model.base_modules, compute)?;
        reset_new_modules(model, config)?;

        let mut parameters = adapter.trained_parameters();
        parameters.extend(model.new_parameters());
        let optimizer = Optimizer::new(parameters, config.loraplus_lr_ratio, compute)?;

        let train_state = Self {
            // The adapter is the only one in this registry, so its name is left empty.
            scales: Scales::new(&Registry::new([("", &adapter)])),
            adapter: adapter.into(),
            optimizer,
            loss_scale: LossScale::default(),
            objective: objective::for_plan(&plan)?,
            keep: Keep::of(&plan)?,
            all_reduce: AllReduce::connect(&compute.device)?,
            order: None,
            last_good_sequence: None,
            is_half_updated: false,
            plan,
        };
        train_state.ensure_parameters_get_gradients()?;
        Ok(train_state)
    }

    /// Gives every rank's optimiser the state that rank 0 has read from a checkpoint. The other ranks pass `None`.
    /// A `rollout` is the replies that GRPO has sampled, for a checkpoint between two steps that train on them.
    pub fn restore(&mut self, stored: Option<Moments>, rollout: Option<Rollout>) -> Result<()> {
        if ranks::rank() == 0 {
            ranks::broadcast(&RankCommand::Restore {
                updates: self.optimizer.updates,
                loss_scale: self.loss_scale,
                rollout: rollout.clone(),
            })?;
        }
        if let Some(rollout) = rollout {
            self.objective.restore_rollout(rollout);
        }

        let stored = stored.as_ref();
        let state = Moments {
            values: self.buffer_of_rank_0(stored.map(|stored| &stored.values))?,
            first: self.buffer_of_rank_0(stored.map(|stored| &stored.first))?,
            second: self.buffer_of_rank_0(stored.map(|stored| &stored.second))?,
        };
        self.plan.model.count_weights_change();
        self.optimizer.restore(state)
    }

    /// Gives every rank the flat buffer that rank 0 has `stored`, as a sum to which the others add zeros.
    fn buffer_of_rank_0(&self, stored: Option<&Tensor>) -> Result<Tensor> {
        let summand = match stored {
            Some(stored) => stored.clone(),
            None => self.optimizer.state().values.zeros_like()?,
        };
        self.all_reduce.sum(summand)
    }

    /// Runs the model for inference, with the adapter as it is now.
    pub fn runner(&self) -> Runner {
        Runner::new(&self.plan.model, &self.scales)
    }

    /// Fills in the row's figures for the validation split, and its loss on each set. Each rank scores its share.
    pub fn evaluate(&mut self, config: &TrainConfig, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        if ranks::rank() == 0 {
            start_work(&RankCommand::Evaluate(config.clone().into()))?;
        }

        let step = Step { plan: &self.plan, config, done: row.step, rows: &[], policy: self.runner() };
        let corpus = &self.plan.corpus;
        // With several sources, each one's validation rows are a set that is scored below. The loss of the whole split
        // follows from those, so its rows are not scored a second time. That holds only for SFT, since the other
        // objectives' figures are not a mean loss over tokens.
        let is_sum_of_sources = config.objective == ObjectiveName::Sft && !corpus.source_sets.is_empty();
        if !is_sum_of_sources {
            self.objective.validate(&step, row, pause)?;
        }

        for set in corpus.sets() {
            // A teacher has judged its own source's rows already.
            if row.set_losses.contains_key(&set.name) {
                continue;
            }
            let loss = mean_loss(&step.policy, set, config.eval_batch_size.get(), pause)?;
            row.set_losses.insert(set.name.clone(), loss);
        }
        if is_sum_of_sources {
            row.eval_loss = Some(loss_over_sets(&corpus.source_sets, row));
        }
        Ok(())
    }
}

/// Gives graph.yaml's new modules the values that `init_adapter` has for them, or else random ones. This is always
/// done, because the model may have been trained by an earlier run in this process.
fn reset_new_modules(model: &Model, config: &TrainConfig) -> Result<()> {
    if let Some(source) = &config.init_adapter
        && !model.new_parameters().is_empty()
        && let Some(saved) = model.read_modules(adapter_path(source)?.as_ref())?
    {
        return model.set_modules(Some(&saved));
    }
    model.draw_modules(config.seed)
}

/// The mean loss of a trained token in all these sets, from the row's loss on each.
fn loss_over_sets(sets: &[LoadedSet], row: &MetricsRow) -> f64 {
    let mut loss_sum = 0.0;
    let mut all_tokens = 0.0;
    for set in sets {
        let tokens = set.data.stats.trained_tokens as f64;
        loss_sum += row.set_losses[&set.name] * tokens;
        all_tokens += tokens;
    }
    loss_sum / all_tokens
}

//! Sums a step's loss and gradient over its batches and over all ranks. No parameter changes here.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::{
    diagnostics::Diagnostics,
    forward_backward::{PassLoss, PassRecord, forward_backward},
    optimizer::Optimizer,
    pass_setup::PassSetup,
    state::TrainState,
};
use crate::{
    config::TrainConfig,
    data::Batch,
    error::{Result, without_panic},
    graph::Pause,
    ops::{Compute, Noise, to_host},
    random::Key,
    train::{
        distributed::{AllReduce, ranks},
        objective::{Keep, Objective, Step, StepFigures},
    },
};

/// What all of a step's passes have given.
pub struct Accumulated {
    /// The flat `[values]` gradient, multiplied by `scale`.
    pub gradient: Tensor,
    /// The loss scale with which the passes ran.
    pub scale: f64,
    pub loss: f64,
    /// The L2 norm of the gradient without that scale.
    pub grad_norm: f64,
    /// The record of this rank's passes.
    pub record: PassRecord,
    pub figures: StepFigures,
}

impl Accumulated {
    /// Whether the loss scale may be all that keeps the gradient from being finite.
    fn has_overflowed(&self) -> bool {
        !self.grad_norm.is_finite() && self.loss.is_finite() && self.scale > 1.0
    }
}

impl TrainState {
    /// Runs the passes of the step on `rows`. If a scaled fp16 gradient overflows, they run again with a smaller scale.
    pub(super) fn accumulate(
        &mut self,
        config: &TrainConfig,
        done: usize,
        rows: &[usize],
        diagnostics: Diagnostics,
        pause: Pause,
    ) -> Result<Accumulated> {
        let compute = self.plan.model.compute()?;
        let step = Step { plan: &self.plan, config, done, rows, policy: self.runner() };
        self.objective.prepare(&step, pause)?;
        if let Some(keep) = &mut self.keep {
            keep.prepare(&step, pause)?;
        }

        let accumulator = Accumulator {
            step: &step,
            keep: self.keep.as_ref(),
            setup: PassSetup { plan: &self.plan, adapter: &self.adapter, scales: &self.scales },
            noise: Arc::new(Noise::new(Key(config.seed).named("dropout").with(done as u64))),
            optimizer: &self.optimizer,
            all_reduce: &self.all_reduce,
            compute,
            diagnostics,
        };
        loop {
            let scale = if compute.dtype == DType::F16 { self.loss_scale.value() } else { 1.0 };
            let accumulated = accumulator.run(self.objective.as_mut(), scale, pause)?;
            if !accumulated.has_overflowed() {
                return Ok(accumulated);
            }
            self.loss_scale.halve();
        }
    }
}

/// What stays the same when a step's passes are repeated with a smaller scale.
struct Accumulator<'a> {
    step: &'a Step<'a>,
    keep: Option<&'a Keep>,
    setup: PassSetup<'a>,
    noise: Arc<Noise>,
    optimizer: &'a Optimizer,
    all_reduce: &'a AllReduce,
    compute: &'a Compute,
    diagnostics: Diagnostics,
}

impl Accumulator<'_> {
    /// Runs this rank's passes with the loss multiplied by `scale`, and sums the results over all ranks.
    fn run(&self, objective: &mut dyn Objective, scale: f64, pause: Pause) -> Result<Accumulated> {
        // Whatever can fail on one rank alone goes through `agree`, so that all ranks leave the step together.
        let mut gradients = ranks::agree(self.optimizer.begin_step())?;
        let mut record = match self.diagnostics {
            Diagnostics::Collect => PassRecord::for_diagnostics(&self.compute.device),
            Diagnostics::Skip => PassRecord::default(),
        };
        let mut pass = |batch: &Batch, loss: PassLoss| {
            // A context borrows its pause for as long as it lives, so each pass gets a new one.
            let mut pause = || pause();
            let cx = self.setup.context(self.step.config, &self.noise, loss.scale())?.pausing(&mut pause);
            let options = self.setup.options(scale);
            without_panic(|| forward_backward(options, batch, loss, cx, &mut gradients.sums, &mut record))
        };
        let mut figures = ranks::agree(objective.run_passes(self.step, &mut pass))?;
        if let Some(keep) = self.keep {
            figures.figures.drift = keep.run_passes(self.step, &mut pass)?;
        }

        let local_loss_sum = ranks::agree(self.sum_of_losses(&record))?;
        let local_gradient = ranks::agree(self.optimizer.flat_gradient(&mut gradients))?;
        let loss_sum_on_device = self.all_reduce.sum(local_loss_sum)?;
        let gradient = self.all_reduce.sum(local_gradient)?;

        let on_host = ranks::agree(self.read_loss_and_squares(loss_sum_on_device, &gradient))?;
        let loss_sum = f64::from(on_host[0]);
        let sum_of_squares = f64::from(on_host[1]);

        // An objective gives no loss of its own if that is the mean cross-entropy of the trained tokens.
        let loss = figures.loss.unwrap_or(loss_sum / figures.trained_tokens as f64);
        let grad_norm = sum_of_squares.sqrt() / scale;
        Ok(Accumulated { gradient, scale, loss, grad_norm, record, figures })
    }

    /// The loss sum, and the sum of the gradient's squares. They are read together, as a supervised step's only transfer
    /// to the host.
    fn read_loss_and_squares(&self, loss_sum: Tensor, gradient: &Tensor) -> Result<Vec<f32>> {
        let squares = self.compute.backend.sum_of_squares(gradient)?;
        Ok(to_host(&Tensor::cat(&[loss_sum, squares], 0)?)?)
    }

    /// The sum `[1]` of the token losses that this rank has recorded, which may be none.
    fn sum_of_losses(&self, record: &PassRecord) -> Result<Tensor> {
        let mut losses = record.losses.clone();
        // `cat` needs at least one tensor.
        losses.push(Tensor::zeros(1, DType::F32, &self.compute.device)?);
        Ok(self.compute.backend.sum(&Tensor::cat(&losses, 0)?)?)
    }
}

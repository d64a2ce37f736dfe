//! One step: forward, loss, backward, update. Every rank does the same here, on its share of the rows.

use std::{collections::HashMap, sync::Arc, time::Duration};

use candle_core::{DType, Device, Tensor, Var};
use serde::{Deserialize, Serialize};

use super::{Job, Plan, optimiser::Optimiser, ranks};
use crate::{
    adapter::{Adapter, Registry, Scales, file::in_run},
    config::{Experiment, TrainConfig},
    data::{Batch, Dataset},
    error::{Result, input_error},
    graph::{Context, Pause, Times},
    infer::Runner,
    model::Model,
    ops::{Gradients, Moments, Noise},
    random::Key,
    text::quote,
};

/// fp16's loss scale starts here, halves on an overflow, and doubles after this many steps without one.
const FIRST_LOSS_SCALE: f64 = 65_536.0;
const GROWTH_INTERVAL: usize = 2000;

pub struct Learner {
    pub job: Job,
    pub adapter: Arc<Adapter>,
    /// The adapter alone, at 1. No slider reaches these.
    pub scales: Scales,
    pub optimiser: Optimiser,
    pub loss_scale: LossScale,
    /// An epoch, and its order of sequences.
    order: Option<(usize, Vec<usize>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    scale: f64,
    steady_steps: usize,
}

pub struct Outcome {
    pub loss: f64,
    pub grad_norm: f64,
    pub learning_rate: f64,
    pub sequences: Vec<usize>,
    pub trained_tokens: usize,
    pub insight: Option<Insight>,
}

impl Outcome {
    /// A step that is not finite was not applied.
    pub fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.grad_norm.is_finite()
    }
}

/// What the Graph and Targets views show of a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Insight {
    /// Each node's own time.
    pub times: Vec<(Key, Duration)>,
    /// By node and name: a tagged value's root mean square, or under the empty name a gate's mean weights.
    pub values: Vec<(Key, String, Vec<f32>)>,
    /// For each of the adapter's parts.
    pub grad_norms: Vec<f32>,
}

/// What rank 0 tells the others to do.
#[derive(Serialize, Deserialize)]
enum Order {
    Begin(Box<(Experiment, jiff::civil::DateTime, String)>),
    Restore { updates: usize, loss_scale: LossScale },
    Step(Box<TrainConfig>, usize),
    Evaluate(usize),
    End,
}

/// What a pass leaves besides its gradients.
#[derive(Default)]
struct Trace {
    losses: Vec<Tensor>,
    times: Times,
    /// The tagged values, if they are wanted. They would otherwise hold memory through the backward pass.
    values: Option<Vec<(Key, String, Tensor)>>,
}

impl Learner {
    pub fn new(job: Job) -> Result<Self> {
        if ranks::rank() == 0 {
            ranks::announce(&Order::Begin((job.experiment.clone(), job.corpus.now, job.corpus.hash.clone()).into()))?;
        }
        let model = &job.model;
        let config = &job.experiment.train;
        let compute = model.compute()?;
        let modules = model.new_parameters();
        let adapter = Job::adapter_on(&job.experiment, model, &compute.device, &mut |_| Ok(()))?;
        adapter.initialize(config.seed, &compute.device)?;
        // The model may have been through another run in this process.
        let saved = match config.init_adapter.as_ref().filter(|_| !modules.is_empty()) {
            Some(source) => model.read_modules(in_run(source)?.as_ref())?,
            None => None,
        };
        match saved {
            Some(saved) => model.set_modules(Some(&saved))?,
            None => model.draw_modules(config.seed)?,
        }
        let optimiser = Optimiser::new([adapter.parameters(), modules].concat(), compute)?;
        let loss_scale = LossScale { scale: FIRST_LOSS_SCALE, steady_steps: 0 };
        let learner = Self {
            scales: Scales::new(&Registry::new([("", &adapter)])),
            adapter: adapter.into(),
            optimiser,
            loss_scale,
            order: None,
            job,
        };
        learner.ensure_reached().map(|()| learner)
    }

    /// Only a graph.yaml can hold a trained tensor that leads to no loss, so only then is a row tried.
    fn ensure_reached(&self) -> Result<()> {
        let model = &self.job.model;
        let config = &self.job.experiment.train;
        if model.is_standard() {
            return Ok(());
        }
        let data = &self.job.corpus.train;
        let mut gradients = self.optimiser.begin_step()?;
        let shortest = (0..data.len()).map(|index| data.sequence(index)).min_by_key(|sequence| sequence.len());
        let cx = self.context(config, &Arc::new(Noise::new(Key::default())))?;
        pass(model, &Batch::new(shortest), 1.0, cx, &mut gradients.sums, &mut Trace::default())?;
        self.optimiser.flat_gradient(&mut gradients)?;
        let reached =
            |parameter: &&crate::graph::Parameter| parameter.operand().is_ok_and(|view| gradients.sums.has(&view));
        match self.optimiser.parameters.iter().find(|parameter| !reached(parameter)) {
            Some(idle) => Err(input_error!(
                "no gradient can reach {}: nothing that it computes leads to the loss",
                quote(idle.name())
            )),
            None => Ok(()),
        }
    }

    fn context<'p>(&self, config: &TrainConfig, noise: &Arc<Noise>) -> Result<Context<'p>> {
        let own = self.adapter.lora.as_ref().filter(|_| config.init_adapter.is_some());
        let attached = self.scales.attached(own.map_or(config.lora.dropout, |own| own.lora_dropout) as f32);
        Ok(Context::new(self.job.model.compute()?, Some(noise.clone()))
            .attaching(attached)
            .checkpointing(config.gradient_checkpointing))
    }

    /// Gives every rank's optimiser the state that rank 0 has read. The other ranks pass `None`.
    pub fn restore(&mut self, stored: Option<Moments>) -> Result<()> {
        if ranks::rank() == 0 {
            ranks::announce(&Order::Restore { updates: self.optimiser.updates, loss_scale: self.loss_scale })?;
        }
        let share = |buffer: fn(&Moments) -> &Tensor| match &stored {
            Some(stored) => ranks::sum(buffer(stored).clone()),
            None => ranks::sum(buffer(self.optimiser.state()).zeros_like()?),
        };
        let state = Moments {
            values: share(|state| &state.values)?,
            first: share(|state| &state.first)?,
            second: share(|state| &state.second)?,
        };
        self.optimiser.restore(state)
    }

    /// The step after `done` steps. If `pause` abandons it, nothing has changed.
    pub fn step(&mut self, config: &TrainConfig, done: usize, wants_insight: bool, pause: Pause) -> Result<Outcome> {
        if ranks::rank() == 0 {
            ranks::announce(&Order::Step(config.clone().into(), done))?;
        }
        let corpus = self.job.corpus.clone();
        let compute = self.job.model.compute()?.clone();
        let plan = Plan::new(config, corpus.train.len());
        let (epoch, stretch) = plan.place(done);
        self.order.take_if(|(known, _)| *known != epoch);
        let sequences = self.order.get_or_insert_with(|| (epoch, plan.order(config, epoch))).1[stretch].to_vec();
        let trained_tokens: usize = sequences.iter().map(|&index| corpus.train.sequence(index).trained().count()).sum();
        let noise = Arc::new(Noise::new(Key(config.seed).named("dropout").with(done as u64)));
        let (gradient, scale, loss, grad_norm, trace) = loop {
            let scale = if compute.dtype == DType::F16 { self.loss_scale.scale } else { 1.0 };
            let mut gradients = self.optimiser.begin_step()?;
            let mut trace = Trace { values: wants_insight.then(Vec::new), ..Trace::default() };
            for rows in ranks::share(&sequences).chunks(ranks::part_of(config.train_batch_size.get())) {
                let batch = Batch::new(rows.iter().map(|&index| corpus.train.sequence(index)));
                let mut pause = || pause();
                let cx = self.context(config, &noise)?.pausing(&mut pause);
                let weight = (scale / trained_tokens as f64) as f32;
                pass(&self.job.model, &batch, weight, cx, &mut gradients.sums, &mut trace)?;
            }
            let zero = Tensor::zeros(1, DType::F32, &compute.device)?;
            let loss = compute.backend.sum(&Tensor::cat(&[&trace.losses[..], &[zero]].concat(), 0)?)?;
            let (gradient, loss) = ranks::sum_both(self.optimiser.flat_gradient(&mut gradients)?, loss)?;
            // The step's one transfer to the host.
            let found = crate::ops::to_host(&Tensor::cat(&[loss, compute.backend.sum_of_squares(&gradient)?], 0)?)?;
            let loss = f64::from(found[0]) / trained_tokens as f64;
            let norm = f64::from(found[1]).sqrt() / scale;
            if norm.is_finite() || !loss.is_finite() || scale <= 1.0 {
                break (gradient, scale, loss, norm, trace);
            }
            self.loss_scale = LossScale { scale: scale / 2.0, steady_steps: 0 };
        };
        let learning_rate = plan.learning_rate(config, done);
        let mut outcome = Outcome { loss, grad_norm, learning_rate, sequences, trained_tokens, insight: None };
        if outcome.is_finite() {
            self.optimiser.update(&gradient, scale.recip(), grad_norm, learning_rate, config)?;
            self.loss_scale.steady_steps += 1;
            if self.loss_scale.steady_steps == GROWTH_INTERVAL {
                self.loss_scale =
                    LossScale { scale: (2.0 * self.loss_scale.scale).min(FIRST_LOSS_SCALE.powi(2)), steady_steps: 0 };
            }
            outcome.insight = wants_insight.then(|| self.insight(trace, &gradient, scale)).transpose()?;
        }
        Ok(outcome)
    }

    fn insight(&self, trace: Trace, gradient: &Tensor, scale: f64) -> Result<Insight> {
        let backend = crate::ops::Compute::cpu().backend;
        let on_host = gradient.to_device(&Device::Cpu)?;
        let squares = self
            .optimiser
            .parts(&on_host)?
            .into_iter()
            .map(|(name, part)| Ok((name, backend.sum_of_squares(&part)?.to_vec1::<f32>()?[0])));
        let squares = squares.collect::<Result<HashMap<_, _>>>()?;
        let norm = |part: &crate::adapter::Part| {
            part.delta.parameters().iter().filter_map(|own| squares.get(own.name())).sum::<f32>().sqrt() / scale as f32
        };
        let summary = |(node, name, value): (Key, String, Tensor)| {
            let value = value.to_dtype(DType::F32)?;
            let figures = if name.is_empty() { value.mean(0)? } else { value.sqr()?.mean_all()?.sqrt()? };
            Ok((node, name, figures.flatten_all()?.to_vec1()?))
        };
        let values = trace.values.into_iter().flatten().map(summary).collect::<Result<_>>()?;
        Ok(Insight {
            times: trace.times.into_iter().collect(),
            values,
            grad_norms: self.adapter.parts.iter().map(norm).collect(),
        })
    }

    pub fn runner(&self) -> Runner<'_> {
        Runner::new(&self.job.model, &self.scales)
    }

    /// The loss per trained token of the validation rows.
    pub fn evaluate(&self, data: &Dataset, batch_size: usize, pause: Pause) -> Result<f64> {
        if ranks::rank() == 0 {
            ranks::announce(&Order::Evaluate(batch_size))?;
        }
        let all: Vec<_> = (0..data.len()).collect();
        let own = self.runner().score(data, ranks::share(&all), batch_size, pause, &mut |_| {})?;
        let share = Tensor::new(&[own.loss * own.tokens as f64 / data.stats.trained_tokens as f64], &Device::Cpu)?;
        Ok(if ranks::count() == 1 {
            own.loss
        } else {
            ranks::sum(share.to_dtype(DType::F32)?)?.to_vec1::<f32>()?[0].into()
        })
    }
}

/// Tells the other ranks that the run is over.
pub fn dismiss() -> Result<()> {
    ranks::announce(&Order::End)
}

/// Adds the gradient of `weight` times a batch's summed loss. The head runs only on the trained tokens, a chunk at a
/// time, forward and backward at once, so that the logits of a whole batch never exist.
fn pass(
    model: &Model,
    batch: &Batch,
    weight: f32,
    cx: Context,
    gradients: &mut Gradients,
    trace: &mut Trace,
) -> Result<()> {
    let mut cx = cx.packed(batch.packing.clone());
    let indices = batch.upload(&cx.compute().device)?;
    let chosen =
        model.features(&indices.ids, &mut cx).and_then(|features| cx.tape.gather(&features, &indices.sources))?;
    let observations = cx.take_observations().map(|(node, name, value)| (node, name, value.detach()));
    trace.values = trace.values.is_some().then(move || observations.collect());
    let mut d_chosen = Vec::new();
    for chunk in model.chunks(batch.targets.len())? {
        cx.pause()?;
        let rows = Var::from_tensor(&chosen.detach().narrow(0, chunk.start, chunk.len())?)?;
        let targets = indices.targets.narrow(0, chunk.start, chunk.len())?;
        let mut head = cx.aside();
        let logits = model.logits(&rows, &mut head)?;
        let (losses, d_logits) = cx.compute().backend.cross_entropy(logits.detach(), &targets, Some(weight))?;
        if let Some(d_logits) = d_logits {
            head.backward_from(logits, d_logits, gradients)?;
        }
        d_chosen.extend(gradients.take(&rows));
        trace.losses.push(losses);
        cx.absorb(&head);
    }
    let joined = Tensor::cat(&d_chosen, 0)?;
    drop(d_chosen);
    cx.backward_from(chosen, joined, gradients)?;
    for (node, time) in cx.times().iter() {
        *trace.times.entry(*node).or_default() += *time;
    }
    Ok(())
}

/// The life of every rank but the first: it does what that one announces.
pub fn follow() -> Result<()> {
    let Order::Begin(begin) = ranks::listen()? else { return Ok(()) };
    let (experiment, now, hash) = *begin;
    let job = Job::plan(&experiment, Some(now), &mut |_| Ok(()))?;
    if job.corpus.hash != hash {
        return Err(input_error!(
            "rank {} sees other data than rank 0 in {}",
            ranks::rank(),
            experiment.data_dir()?.display()
        ));
    }
    job.bind(&mut |_| Ok(()))?;
    job.model.compute()?.keep_memory(true)?;
    let corpus = job.corpus.clone();
    let mut learner = Learner::new(job)?;
    loop {
        match ranks::listen()? {
            Order::Restore { updates, loss_scale } => {
                learner.optimiser.updates = updates;
                learner.loss_scale = loss_scale;
                learner.restore(None)?;
            }
            Order::Step(config, done) => drop(learner.step(&config, done, false, &mut || Ok(()))?),
            Order::Evaluate(size) => {
                corpus.val.iter().try_for_each(|val| learner.evaluate(val, size, &mut || Ok(())).map(drop))?
            }
            Order::Begin(_) | Order::End => return Ok(()),
        }
    }
}

//! [`Measurement`], which computes some [`Quantity`]s of one mix on a [`MeasuredSet`], a step at a time.
//!
//! The Mixer, tuning and `eval --drift` all measure through this. On a set's rows it is an [`Evaluation`] and its tally,
//! so it gives the figures that `eval` and the Results view give for the same rows.

use std::{collections::VecDeque, rc::Rc};

use super::{
    Criterion, Evaluation, GeneralPrompts, Judge, Measure, Observations, Observed, Quantity, Scope,
    general::{DriftSum, GeneralReplies},
    metrics::Task,
    rewards::SetRewards,
};
use crate::{
    data::{LoadedSet, Reference},
    error::Result,
    graph::Pause,
    infer::{Runner, SharedDecoder},
    report::{ProgressReport, Reporter},
};

/// What mixes are measured on. Clones share all that has been computed, and any reward programs.
#[derive(Clone)]
pub enum MeasuredSet {
    Rows(Rc<SampledRows>),
    General(Rc<GeneralPrompts>),
}

/// Some of a set's sequences. [`SetLoader::sample`](super::SetLoader::sample) makes this.
pub struct SampledRows {
    pub(super) set: LoadedSet,
    pub(super) sequences: Vec<usize>,
    pub(super) criterion: Criterion,
    /// Whether that criterion's rewards are those of the set's objective, and not `eval_rewards`.
    pub(super) has_reward_objective: bool,
    /// It has the references of just those sequences.
    pub(super) judge: Judge,
    pub(super) batch_size: usize,
}

impl SampledRows {
    fn has_pairs(&self) -> bool {
        self.set.data.rejected(0).is_some()
    }

    /// Rows that are only prompts have no metric, and a loss only if a teacher writes their replies.
    fn has_references(&self) -> bool {
        !self.judge.references.iter().flatten().all(|reference| reference.is_absent)
    }

    fn metric(&self) -> Option<Measure> {
        if matches!(self.criterion, Criterion::Preference(_)) {
            return Some(Measure::RewardAccuracy);
        }
        if self.has_pairs() {
            return Some(Measure::PairAccuracy);
        }
        if !self.has_references() {
            return None;
        }
        if self.judge.references.iter().flatten().any(Reference::has_calls) {
            return Some(Measure::CallAccuracy);
        }

        Some(match &self.judge.task {
            Task::Labels(_) => Measure::Accuracy,
            Task::Json(fields) if !fields.is_empty() => Measure::FieldAccuracy,
            Task::Json(_) | Task::Text => Measure::Chrf,
        })
    }

    fn evaluation(&self, runner: &Runner, scope: Scope, criterion: &Criterion) -> Box<Evaluation> {
        let evaluation =
            Evaluation::of_sequences(runner.clone(), &self.set, self.sequences.clone(), scope, self.batch_size);
        evaluation.judged_by(criterion).into()
    }

    fn observe_losses(&self, evaluation: &Evaluation, observations: &mut Observations) {
        observations.insert_value(Quantity::Loss, Some(evaluation.mean_loss()));

        // DPO's reference model ranks no pair, rightly or wrongly.
        let outcomes = evaluation.outcomes();
        let ties_every_pair = outcomes.iter().all(|outcome| outcome.verdict.is_some_and(|pair| pair.margin == 0.0));
        if self.has_pairs() && !ties_every_pair {
            let summary = self.judge.tally(outcomes).summary(None);
            observations.insert_value(Quantity::Metric, self.metric().and_then(|metric| summary.value(&metric)));
        }
    }

    fn observe_replies(&self, evaluation: &Evaluation, observations: &mut Observations) {
        let summary = self.judge.tally(evaluation.outcomes()).summary(None);
        if !self.has_pairs() {
            observations.insert_value(Quantity::Metric, self.metric().and_then(|metric| summary.value(&metric)));
        }
        observations.insert_value(Quantity::Reward, summary.value(&Measure::Reward));

        if let Some(value) = summary.value(&Measure::Length) {
            let replies = evaluation.outcomes().iter().flat_map(|outcome| &outcome.replies);
            let cut_replies = replies.filter(|reply| reply.is_cut).count();
            observations.insert(Observed { quantity: Quantity::Length, value, cut_replies });
        }
    }
}

impl MeasuredSet {
    /// How many sequences or prompts are measured.
    pub fn rows(&self) -> usize {
        match self {
            Self::Rows(rows) => rows.sequences.len(),
            Self::General(general) => general.prompts.len(),
        }
    }

    /// The measure that [`Quantity::Metric`] stands for, if it has one. A higher value is better.
    pub fn metric(&self) -> Option<Measure> {
        match self {
            Self::Rows(rows) => rows.metric(),
            Self::General(_) => None,
        }
    }

    pub fn has(&self, quantity: Quantity) -> bool {
        match (self, quantity) {
            (_, Quantity::Length) | (Self::General(_), Quantity::Drift) => true,
            (Self::Rows(rows), Quantity::Loss) => {
                rows.has_references() || matches!(rows.criterion, Criterion::Teacher(_))
            }
            (Self::Rows(rows), Quantity::Metric) => rows.metric().is_some(),
            (_, Quantity::Reward) => self.rewards().is_some(),
            (Self::Rows(_), Quantity::Drift) | (Self::General(_), _) => false,
        }
    }

    fn rewards(&self) -> Option<&SetRewards> {
        match self {
            Self::Rows(rows) => match &rows.criterion {
                Criterion::Rewards(rewards) => Some(rewards),
                Criterion::Loss | Criterion::Preference(_) | Criterion::Teacher(_) => None,
            },
            Self::General(general) => general.rewards.as_deref(),
        }
    }

    /// Whether its task is trained by its reward, so that mixes are compared by that unless the user says otherwise.
    pub fn has_reward_objective(&self) -> bool {
        matches!(self, Self::Rows(rows) if rows.has_reward_objective)
    }

    /// Whether its reward needs a program of the user's.
    pub fn has_program(&self) -> bool {
        self.rewards().is_some_and(SetRewards::has_program)
    }

    /// All that can be measured on it.
    pub fn quantities(&self) -> Vec<Quantity> {
        Quantity::ALL.into_iter().filter(|&quantity| self.has(quantity)).collect()
    }

    /// Whether each mix must write replies for a quantity, which takes several times as long as the others do. One
    /// measurement of all such quantities costs no more than that of one.
    pub fn needs_replies(&self, quantity: Quantity) -> bool {
        match quantity {
            Quantity::Loss | Quantity::Drift => false,
            Quantity::Length | Quantity::Reward => true,
            Quantity::Metric => !matches!(self, Self::Rows(rows) if rows.has_pairs()),
        }
    }

    /// Begins to measure those of the `wanted` quantities that it has. No reward program runs unless a reward is wanted.
    pub fn measure(&self, runner: Runner, wanted: &[Quantity]) -> Measurement {
        let mut wanted = wanted.to_vec();
        wanted.retain(|&quantity| self.has(quantity));
        let wants_replies = wanted.iter().any(|&quantity| self.needs_replies(quantity));
        let wants_others = wanted.iter().any(|&quantity| !self.needs_replies(quantity));

        let wants_reward = wanted.contains(&Quantity::Reward);

        let mut stages = VecDeque::new();
        match self {
            Self::Rows(rows) => {
                if wants_others {
                    let criterion = rows.criterion.clone().without_rewards();
                    let evaluation = rows.evaluation(&runner, Scope::LossOfBothSides, &criterion);
                    stages.push_back(Stage::Losses { rows: rows.clone(), evaluation });
                }
                if wants_replies {
                    let criterion = if wants_reward { rows.criterion.clone() } else { Criterion::Loss };
                    // A reply that is only rewarded ends at `max_completion_length`, however long its reasoning is.
                    let scope = if wanted == [Quantity::Reward] { Scope::Loss } else { Scope::Reply };
                    let evaluation = rows.evaluation(&runner, scope, &criterion);
                    stages.push_back(Stage::Replies { rows: rows.clone(), evaluation });
                }
            }
            Self::General(general) => {
                if wants_others {
                    stages.push_back(Stage::Drift { general: general.clone(), sum: DriftSum::default() });
                }
                if wants_replies {
                    let mut replies = None;
                    if !general.is_base(&runner) {
                        replies = Some(GeneralReplies::new(runner.clone(), general.prompts.len()));
                    }
                    stages.push_back(Stage::GeneralReplies { general: general.clone(), replies, wants_reward });
                }
            }
        }
        Measurement { runner, stages, observations: Observations::default() }
    }

    /// Ends any reward programs. It fails if their answers turn out not to be trusted.
    pub fn finish(&self, pause: Pause) -> Result<()> {
        self.rewards().map_or(Ok(()), |rewards| rewards.finish(pause))
    }
}

/// A part of a measurement.
enum Stage {
    Losses {
        rows: Rc<SampledRows>,
        evaluation: Box<Evaluation>,
    },
    Replies {
        rows: Rc<SampledRows>,
        evaluation: Box<Evaluation>,
    },
    Drift {
        general: Rc<GeneralPrompts>,
        sum: DriftSum,
    },
    /// The base model has no `replies` of its own, since the prompts hold those.
    GeneralReplies {
        general: Rc<GeneralPrompts>,
        replies: Option<GeneralReplies>,
        wants_reward: bool,
    },
}

/// A measurement that is under way. The quantities that need no replies come first.
pub struct Measurement {
    runner: Runner,
    stages: VecDeque<Stage>,
    observations: Observations,
}

impl Measurement {
    pub fn is_finished(&self) -> bool {
        self.stages.is_empty()
    }

    /// What has been measured so far. It may have more than was wanted, where that came at no cost.
    pub fn observations(&self) -> &Observations {
        &self.observations
    }

    /// Takes one forward pass, or rewards some replies. If `pause` cancels the step, it can be taken again.
    pub fn step(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        let Self { runner, stages, observations } = self;
        let Some(stage) = stages.front_mut() else {
            return Ok(());
        };

        match stage {
            Stage::Losses { rows, evaluation } => {
                evaluation.step(decoder, pause)?;
                if !evaluation.is_finished() {
                    return Ok(());
                }
                rows.observe_losses(evaluation, observations);
            }
            Stage::Replies { rows, evaluation } => {
                evaluation.step(decoder, pause)?;
                if !evaluation.is_finished() {
                    return Ok(());
                }
                rows.observe_replies(evaluation, observations);
            }
            Stage::Drift { general, sum } => {
                let Some(drift) = general.step_drift(runner, sum, decoder, pause)? else {
                    return Ok(());
                };
                observations.insert_value(Quantity::Drift, Some(drift));
            }
            Stage::GeneralReplies { general, replies, wants_reward } => {
                let mut of_base = general.base_replies().borrow_mut();
                let replies = replies.as_mut().unwrap_or(&mut of_base);
                if !replies.is_finished() {
                    return replies.step(general, decoder, pause);
                }
                if *wants_reward {
                    observations.insert_value(Quantity::Reward, general.reward(replies, pause)?);
                }
                observations.insert(replies.length());
            }
        }
        stages.pop_front();
        Ok(())
    }

    /// Takes every step, for a command that has nothing else to do.
    pub fn run_to_end(mut self, reporter: &dyn Reporter) -> Result<Observations> {
        let mut decoder = SharedDecoder::default();
        let stages = self.stages.len();
        while !self.is_finished() {
            reporter.progress(ProgressReport::count("measuring", stages - self.stages.len(), stages))?;
            self.step(&mut decoder, &mut || Ok(()))?;
        }
        Ok(self.observations)
    }
}

//! [`Tuning`], which scores the mixes that the search asks for, one batch in a step.

use std::time::{Duration, Instant};

use super::{
    result::{SetChange, TuneResult, WeightedMean},
    search::{KnownLosses, Search, SearchState},
    sets::{SomeRows, TuningSet},
};
use crate::{
    config::Mix,
    error::{Result, bail},
    eval::{Evaluation, Scope},
    graph::Pause,
    infer::{AdaptedModel, Runner, SharedDecoder},
};

#[derive(Clone, Copy)]
pub struct TuningOptions {
    pub batch_size: usize,
    /// If set, each adapter's layers are divided into this many groups, and a factor is also searched for each group.
    pub layer_groups: Option<usize>,
}

/// The evaluations that are under way.
enum Stage {
    /// A mix on the searched rows of each set that has a weight.
    Trial { mix: Box<Mix>, evaluations: Vec<Evaluation> },
    /// The first and the best mix on each set's held-out rows.
    Report { before: Vec<Evaluation>, after: Vec<Evaluation> },
}

/// A search for scales that is under way. The sets' weights are those of the model's mix.
pub struct Tuning {
    adapted: AdaptedModel,
    sets: Vec<TuningSet>,
    batch_size: usize,
    search: Search,
    losses: KnownLosses,
    state: SearchState,
    stage: Option<Stage>,
    started: Instant,
}

impl Tuning {
    /// Begins to search the sliders of the applied adapters, from where they are.
    pub fn new(adapted: AdaptedModel, sets: Vec<TuningSet>, options: TuningOptions) -> Result<Self> {
        let search = Search::new(&adapted, options.layer_groups)?;
        if sets.iter().all(|set| adapted.mix.weight(&set.name) == 0.0) {
            bail!("every set has a weight of 0, so there is nothing to tune on");
        }

        let losses = KnownLosses::new();
        let state = search.state(&losses)?;
        let batch_size = options.batch_size;
        Ok(Self { adapted, sets, batch_size, search, losses, state, stage: None, started: Instant::now() })
    }

    /// The best mix so far.
    pub fn best(&self) -> &Mix {
        &self.state.best
    }

    /// How many different mixes have been scored.
    pub fn trials(&self) -> usize {
        self.losses.len()
    }

    /// An estimate, once a trial has been timed.
    pub fn time_left(&self) -> Option<Duration> {
        if self.trials() == 0 {
            return None;
        }

        // The held-out rows are scored twice at the end.
        let searched: usize = self.sets.iter().map(|set| set.searched.sequences.len()).sum();
        let held_out: usize = self.sets.iter().map(|set| set.held_out.sequences.len()).sum();
        let trials_left = self.state.trials_left + 2.0 * held_out as f64 / searched as f64;
        Some(self.started.elapsed().mul_f64(trials_left / self.trials() as f64))
    }

    /// Scores one batch, and gives the result after the last. If `pause` cancels the step, it can be taken again.
    pub fn step(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<Option<TuneResult>> {
        match &mut self.stage {
            None => self.stage = Some(self.next_stage()?),
            Some(Stage::Trial { mix, evaluations }) => {
                if let Some(evaluation) = evaluations.iter_mut().find(|evaluation| !evaluation.is_finished()) {
                    evaluation.step(decoder, pause)?;
                    return Ok(None);
                }

                let mut mean = WeightedMean::default();
                for (set, evaluation) in sets_with_weight(&self.sets, mix).zip(evaluations.iter()) {
                    mean.add(mix.weight(&set.name), evaluation.mean_loss());
                }
                self.losses.insert(mix.settings(), mean.value());
                self.state = self.search.state(&self.losses)?;
                self.stage = None;
            }
            Some(Stage::Report { before, after }) => {
                let mut evaluations = before.iter_mut().chain(after.iter_mut());
                if let Some(evaluation) = evaluations.find(|evaluation| !evaluation.is_finished()) {
                    evaluation.step(decoder, pause)?;
                    return Ok(None);
                }

                // This ends any reward programs, and fails if their answers turn out not to be trusted.
                for set in &self.sets {
                    set.searched.criterion.finish(pause)?;
                    set.held_out.criterion.finish(pause)?;
                }

                let mix = self.state.best.clone();
                let sets = changes(&self.sets, &mix, before, after);
                return Ok(Some(TuneResult { mix, sets, trials: self.losses.len() }));
            }
        }
        Ok(None)
    }

    fn next_stage(&self) -> Result<Stage> {
        let Some(mix) = &self.state.next else {
            let before = self.held_out_evaluations(&self.adapted.runner());
            let after = self.held_out_evaluations(&self.adapted.runner_at(&self.state.best)?);
            return Ok(Stage::Report { before, after });
        };

        let runner = self.adapted.runner_at(mix)?;
        let evaluations =
            sets_with_weight(&self.sets, mix).map(|set| self.evaluation(&runner, &set.searched)).collect();
        Ok(Stage::Trial { mix: mix.clone().into(), evaluations })
    }

    fn evaluation(&self, runner: &Runner, rows: &SomeRows) -> Evaluation {
        Evaluation::of_sequences(runner.clone(), &rows.set, rows.sequences.clone(), Scope::Loss, self.batch_size)
            .judged_by(&rows.criterion)
    }

    /// An evaluation of any model on each set's held-out rows.
    pub(super) fn held_out_evaluations(&self, runner: &Runner) -> Vec<Evaluation> {
        self.sets.iter().map(|set| self.evaluation(runner, &set.held_out)).collect()
    }
}

fn sets_with_weight<'a>(sets: &'a [TuningSet], mix: &'a Mix) -> impl Iterator<Item = &'a TuningSet> {
    sets.iter().filter(|set| mix.weight(&set.name) > 0.0)
}

fn changes(sets: &[TuningSet], mix: &Mix, before: &[Evaluation], after: &[Evaluation]) -> Vec<SetChange> {
    let mut changes = Vec::new();
    for (index, set) in sets.iter().enumerate() {
        changes.push(SetChange {
            name: set.name.clone(),
            loss_kind: set.criterion().loss_kind(),
            weight: mix.weight(&set.name),
            searched_rows: set.searched.sequences.len(),
            rows: set.held_out.sequences.len(),
            before: before[index].mean_loss(),
            after: after[index].mean_loss(),
        });
    }
    changes
}

//! Orders runs from best to worst, and only by a figure that means the same in all of them.

use std::cmp::Ordering;

use super::{
    conditions::{Conditions, Criterion, Unlike},
    listing::ListedRun,
    record::{Record, Status},
};
use crate::config::{Aspect, Metric};

/// The figure that ranks some runs.
#[derive(Clone)]
pub struct Ranking {
    pub criterion: Criterion,
    /// Whether their validation losses can be compared too. The loss then breaks ties, which are common where the
    /// criterion is a share of the rows, as an accuracy is.
    has_like_losses: bool,
}

/// Why some runs have no ranking.
#[derive(Clone, Copy)]
pub struct NoRanking {
    /// The index of a run that cannot be compared with the first.
    pub index: usize,
    pub cause: Unlike,
}

impl Ranking {
    /// Runs are ranked by what they judge themselves by. Where that has another scale in each, as a loss on pairs has
    /// with another `beta`, they are ranked by the share of pairs that they get right.
    pub fn of(runs: &[Conditions]) -> Result<Self, NoRanking> {
        let Some((first, others)) = runs.split_first() else {
            return Ok(Self { criterion: Criterion::TrainingLoss, has_like_losses: false });
        };

        let mut criterion = first.own_criterion();
        for (index, other) in runs.iter().enumerate().skip(1) {
            let Some(cause) = first.unlike(other) else { continue };

            // `Prompts` means that the two losses count different tokens of the prompts.
            let differs_in_loss_formula =
                matches!(cause, Unlike::In(Aspect::LossScale | Aspect::Objective | Aspect::Prompts));
            let both_train_on_pairs = first.objective().takes_pairs() && other.objective().takes_pairs();
            let is_judged_by_scaled_figure =
                matches!(first.own_criterion(), Criterion::Evaluation(Metric::Loss | Metric::RewardMargin));
            if !(differs_in_loss_formula && both_train_on_pairs && is_judged_by_scaled_figure) {
                return Err(NoRanking { index, cause });
            }

            criterion = Criterion::Evaluation(Metric::RewardAccuracy);
            if let Some(cause) = first.unlike_in(other, &criterion) {
                return Err(NoRanking { index, cause });
            }
        }

        let loss = Criterion::Evaluation(Metric::Loss);
        let has_like_losses = others.iter().all(|other| first.unlike_in(other, &loss).is_none());
        Ok(Self { criterion, has_like_losses })
    }

    pub fn of_runs<'a>(records: impl Iterator<Item = &'a Record>) -> Result<Self, NoRanking> {
        Self::of(&records.map(Conditions::of).collect::<Vec<_>>())
    }

    /// The better run is the lesser. One that has no value yet comes last.
    pub fn compare(&self, a: &Record, b: &Record) -> Ordering {
        let mut order = cost(a, &self.criterion).total_cmp(&cost(b, &self.criterion));
        if self.has_like_losses {
            let loss = Criterion::Evaluation(Metric::Loss);
            order = order.then(cost(a, &loss).total_cmp(&cost(b, &loss)));
        }
        // Of two runs that get as many pairs right, the one with the wider margin is the better.
        if self.criterion == Criterion::Evaluation(Metric::RewardAccuracy) {
            order = order.then(unscaled_margin(b).total_cmp(&unscaled_margin(a)));
        }
        order
    }
}

impl Record {
    /// This figure of the run's adapter, if it has been measured.
    pub fn value_of(&self, criterion: &Criterion) -> Option<f64> {
        let Criterion::Evaluation(metric) = criterion else { return self.loss };
        match &self.evaluation {
            Some(row) => row.metric(metric),
            None => self.best.as_ref().filter(|best| best.metric == *metric).map(|best| best.value),
        }
    }
}

/// A run's figure as a number for which lower is better, or infinity if it has none.
fn cost(record: &Record, criterion: &Criterion) -> f64 {
    let Some(value) = record.value_of(criterion) else { return f64::INFINITY };
    match criterion {
        Criterion::Evaluation(metric) if Conditions::of(record).maximises(metric) => -value,
        _ => value,
    }
}

/// The margin between a pair's replies, without the factor `beta` that each objective gives it.
fn unscaled_margin(record: &Record) -> f64 {
    let beta = Conditions::of(record).beta();
    match record.value_of(&Criterion::Evaluation(Metric::RewardMargin)) {
        Some(margin) if beta > 0.0 => margin / beta,
        _ => f64::NEG_INFINITY,
    }
}

/// Which figure a list of any runs is grouped and sorted by.
#[derive(Clone, Copy)]
pub enum SortFigure {
    /// What each run judges itself by.
    Own,
    TrainingLoss,
}

impl SortFigure {
    fn criterion(self, run: &Conditions) -> Criterion {
        match self {
            Self::Own => run.own_criterion(),
            Self::TrainingLoss => Criterion::TrainingLoss,
        }
    }

    fn unlike(self, a: &Conditions, b: &Conditions) -> Option<Unlike> {
        match self {
            Self::Own => a.unlike(b),
            Self::TrainingLoss => a.unlike_in(b, &Criterion::TrainingLoss),
        }
    }
}

/// Runs in groups, within each of which a figure can be compared.
pub struct Groups {
    /// Each run's group, counted from 1 for the oldest. A run that has no figure worth comparing has none.
    pub numbers: Vec<Option<usize>>,
    /// How the first two groups differ, if there are two.
    pub cause: Option<Unlike>,
}

impl Groups {
    pub fn of(records: &[&Record], figure: SortFigure) -> Self {
        let mut oldest_first: Vec<_> = records.iter().enumerate().collect();
        oldest_first.sort_by_key(|(_, record)| record.started);

        // The oldest run of each group, with which later runs are compared.
        let mut founders: Vec<Conditions> = Vec::new();
        let mut numbers = vec![None; records.len()];
        for (index, record) in oldest_first {
            let run = Conditions::of(record);
            let has_value = record.value_of(&figure.criterion(&run)).is_some();
            // A figure that says nothing of a run, as GRPO's training loss, cannot even be compared with itself.
            let is_meaningful = figure.unlike(&run, &run).is_none();
            if !has_value || !is_meaningful {
                continue;
            }

            let group = founders.iter().position(|founder| figure.unlike(founder, &run).is_none());
            numbers[index] = Some(1 + group.unwrap_or(founders.len()));
            if group.is_none() {
                founders.push(run);
            }
        }

        let cause = match &founders[..] {
            [first, second, ..] => figure.unlike(first, second),
            _ => None,
        };
        Self { numbers, cause }
    }
}

/// A run, with what decides its place in a sorted list.
struct Placed<'a> {
    run: &'a ListedRun,
    has_failed: bool,
    group: Option<usize>,
    cost: f64,
}

/// Sorts each group of runs from best to worst. The newest group comes first, and failed runs come last.
pub fn best_first<'a>(runs: &[&'a ListedRun], figure: SortFigure) -> Vec<&'a ListedRun> {
    let records: Vec<_> = runs.iter().map(|run| &run.record).collect();
    let groups = Groups::of(&records, figure);

    let mut placed = Vec::new();
    for (&run, group) in runs.iter().zip(groups.numbers) {
        let criterion = figure.criterion(&Conditions::of(&run.record));
        // Runs in no group all get the same cost, and so keep their order.
        let cost = if group.is_some() { cost(&run.record, &criterion) } else { 0.0 };
        placed.push(Placed { run, has_failed: run.record.status == Status::Failed, group, cost });
    }

    placed.sort_by(|a, b| a.has_failed.cmp(&b.has_failed).then(b.group.cmp(&a.group)).then(a.cost.total_cmp(&b.cost)));
    placed.into_iter().map(|placed| placed.run).collect()
}

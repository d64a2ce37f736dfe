//! Searches for the adapter scales with the lowest loss, which is a weighted mean over one or more sets of rows.
//!
//! The loss along a slider may have several local minima, so the search starts on a coarse grid: the full grid for one
//! or two adapters, and one adapter at a time for more. From the best point, a pattern search roughly halves its step
//! whenever no neighbour is better. The result is reported on rows that were not searched on.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use super::{
    AdaptedModel, Runner,
    tune_result::{SetChange, TuneResult, weighted_mean},
};
use crate::{
    adapter::Scales,
    config::{Mix, Selector},
    data::Dataset,
    error::{Result, bail},
    graph::Pause,
};

/// The scales that each adapter is first tried at.
const GRID_SCALES: [f64; 5] = [0.0, 0.5, 1.0, 1.5, -0.5];
/// The step sizes of the pattern search, in order.
const STEP_SIZES: [f64; 5] = [0.25, 0.125, 0.06, 0.03, 0.01];
/// The step sizes for groups of layers.
const GROUP_STEP_SIZES: &[f64] = STEP_SIZES.split_at(2).0;
/// The most rounds at one step size. A round tries every direction once.
const MAX_ROUNDS_PER_STEP_SIZE: usize = 12;

/// About how many rounds a step size takes, for estimating the time left.
const USUAL_ROUNDS: f64 = 1.5;

/// The rows of one task.
pub struct SearchSet<'a> {
    name: &'a str,
    weight: f64,
    /// The dataset to search on, and the indices of the sequences to use.
    rows: (&'a Dataset, Vec<usize>),
    /// The dataset to report the loss on, and the indices of the sequences to use.
    held_out: (&'a Dataset, Vec<usize>),
}

/// The data and settings of a search for scales.
pub struct Search<'a> {
    pub sets: Vec<SearchSet<'a>>,
    pub batch_size: usize,
    /// If set, each adapter's layers are divided into this many groups, and a factor is also searched for each group.
    pub layer_groups: Option<usize>,
}

/// How far a search has come.
pub struct TuneProgress<'a> {
    pub best: &'a Mix,
    pub trials: usize,
    /// An estimate, once a trial has been timed.
    pub time_left: Option<Duration>,
}

/// Called between layers. An error from it stops the search.
type OnProgress<'a> = &'a mut dyn FnMut(TuneProgress) -> Result<()>;

/// At most `limit` of `count` indices, evenly spaced. The first rows of a sorted file would all be of one kind.
pub fn spread(count: usize, limit: usize) -> impl Iterator<Item = usize> {
    (0..count.min(limit)).map(move |index| index * count / count.min(limit))
}

impl<'a> SearchSet<'a> {
    /// Searches on `data` and reports on `other`; without one, every fifth row of `data` is held out. `limits` has the
    /// most sequences to search on and to report on.
    pub fn new(
        name: &'a str,
        weight: f64,
        data: &'a Dataset,
        other: Option<&'a Dataset>,
        limits: [usize; 2],
    ) -> Result<Self> {
        let is_held_out = |index: &usize| {
            other.is_none() && (data.row_of(*index) % 5 == 4 || data.stats.rows < 5 && data.row_of(*index) == 1)
        };
        let (mut held, rows): (Vec<_>, Vec<_>) = (0..data.len()).partition(is_held_out);
        held.extend(other.iter().flat_map(|other| 0..other.len()));
        if held.is_empty() || rows.is_empty() {
            bail!("tuning needs two rows or more of {name}: some to search on, and some to report on");
        }
        let some_of = |all: Vec<usize>, limit| spread(all.len(), limit).map(|index| all[index]).collect();
        let (rows, held_out) = ((data, some_of(rows, limits[0])), (other.unwrap_or(data), some_of(held, limits[1])));
        Ok(Self { name, weight, rows, held_out })
    }
}

impl Search<'_> {
    /// Each set's loss on its held-out rows.
    fn held_out_losses(&self, runner: &Runner, pause: Pause) -> Result<Vec<f64>> {
        let loss = |SearchSet { held_out: (data, rows), .. }: &SearchSet| {
            Ok(runner.loss(data, rows, self.batch_size, pause)?.0)
        };
        self.sets.iter().map(loss).collect()
    }

    /// The weighted mean of the sets' losses on their held-out rows.
    pub fn held_out_loss(&self, runner: &Runner) -> Result<f64> {
        let losses = self.held_out_losses(runner, &mut || Ok(()))?;
        Ok(weighted_mean(self.sets.iter().map(|set| set.weight).zip(losses)))
    }

    /// Searches the sliders of the adapted model's adapters that are not muted, starting from its mix. The adapted model is not changed.
    pub fn run(&self, adapted: &AdaptedModel, on_progress: OnProgress) -> Result<TuneResult> {
        let active = adapted
            .mix
            .adapters
            .iter()
            .filter(|(name, entry)| adapted.mix.is_applied(entry) && !layer_sliders(adapted, name).is_empty());
        let names: Vec<_> = active.map(|(name, _)| name.as_str()).collect();
        if names.is_empty() {
            bail!("there is no adapter to tune");
        }
        if self.sets.iter().all(|set| set.weight == 0.0) {
            bail!("every set has a weight of 0, so there is nothing to tune on");
        }
        let sliders: Vec<_> = names.iter().map(|name| vec![Selector::adapter(name)]).collect();
        let grouped = |name: &&str| {
            let layers = layer_sliders(adapted, name);
            let size = self.layer_groups.map(|groups| layers.len().div_ceil(groups));
            size.into_iter().flat_map(|size| layers.chunks(size).map(<[_]>::to_vec)).collect::<Vec<_>>()
        };
        let groups: Vec<_> = names.iter().flat_map(grouped).collect();
        let grid = grid_moves(&sliders);
        let mut state = SearchState {
            search: self,
            adapted,
            on_progress,
            best: (adapted.mix.clone(), f64::INFINITY),
            loss_cache: HashMap::new(),
            time_in_trials: Duration::ZERO,
            stage_end: 0.0,
            later_trials: grid.len() as f64
                + STEP_SIZES.len() as f64 * usual_trials(&sliders)
                + GROUP_STEP_SIZES.len() as f64 * usual_trials(&groups),
        };
        state.begin_stage(grid.len() as f64);
        state.try_moves(&[])?;
        for moves in &grid {
            state.try_moves(moves)?;
        }
        state.pattern_search(&sliders, &STEP_SIZES)?;
        state.pattern_search(&groups, GROUP_STEP_SIZES)?;
        let mix = state.best.0.clone();
        let before = state.with_runner(&adapted.mix, |runner, pause| self.held_out_losses(runner, pause))?;
        let after = state.with_runner(&mix, |runner, pause| self.held_out_losses(runner, pause))?;
        let change = |(set, (before, after)): (&SearchSet, (f64, f64))| SetChange {
            name: set.name.into(),
            weight: set.weight,
            searched_rows: set.rows.1.len(),
            rows: set.held_out.1.len(),
            before,
            after,
        };
        let sets = self.sets.iter().zip(before.into_iter().zip(after)).map(change).collect();
        Ok(TuneResult { mix, sets, trials: state.loss_cache.len() })
    }
}

/// A group of sliders that move together, and the value to set them to.
type Move<'a> = (&'a Vec<Selector>, f64);

/// The trials of the coarse grid: every pair of values for two adapters, and otherwise each value for one at a time.
fn grid_moves(sliders: &[Vec<Selector>]) -> Vec<Vec<Move<'_>>> {
    match sliders {
        [first, second] => {
            GRID_SCALES.into_iter().flat_map(|a| GRID_SCALES.map(|b| vec![(first, a), (second, b)])).collect()
        }
        _ => sliders.iter().flat_map(|slider| GRID_SCALES.map(|value| vec![(slider, value)])).collect(),
    }
}

/// The directions of a pattern search over this many groups of sliders, each as the groups that move with their signs.
fn directions(count: usize) -> Vec<Vec<(usize, f64)>> {
    // Two adapters that do the same job trade off along a diagonal.
    let diagonals = (1..count).filter(|_| count <= 3).flat_map(|b| (0..b).map(move |a| vec![(a, 1.0), (b, -1.0)]));
    (0..count).map(|index| vec![(index, 1.0)]).chain(diagonals).collect()
}

/// About how many trials a pattern search takes at one step size.
fn usual_trials(sliders: &[Vec<Selector>]) -> f64 {
    USUAL_ROUNDS * 2.0 * directions(sliders.len()).len() as f64
}

/// A selector for each layer that an adapter changes, or one for the whole adapter if its paths name no layers.
fn layer_sliders(adapted: &AdaptedModel, name: &str) -> Vec<Selector> {
    let parts = adapted.adapter(name).into_iter().flat_map(|adapter| &adapter.parts);
    let mut globs: BTreeMap<_, _> = parts.map(|part| (part.module.layer(), part.module.layer_glob())).collect();
    if globs.len() > 1 {
        globs.remove(&None);
    }
    globs.into_values().map(|glob| Selector { adapter: name.into(), glob: Some(glob.unwrap_or("*".into())) }).collect()
}

/// A search in progress.
struct SearchState<'a, 'w> {
    search: &'a Search<'a>,
    adapted: &'a AdaptedModel,
    on_progress: OnProgress<'w>,
    /// The best mix so far, and its loss.
    best: (Mix, f64),
    /// The loss of each mix that has been tried, by its settings.
    loss_cache: HashMap<Vec<String>, f64>,
    time_in_trials: Duration,
    /// About how many trials there will have been when the grid or the present step size is done.
    stage_end: f64,
    /// About how many follow that.
    later_trials: f64,
}

impl SearchState<'_, '_> {
    fn begin_stage(&mut self, expected_trials: f64) {
        self.stage_end = self.loss_cache.len() as f64 + expected_trials;
        self.later_trials = (self.later_trials - expected_trials).max(0.0);
    }

    /// Calls `compute` with the model under `mix`, and with a pause that reports the search's progress.
    fn with_runner<T>(&mut self, mix: &Mix, compute: impl FnOnce(&Runner, Pause) -> Result<T>) -> Result<T> {
        let runner = Runner::new(&self.adapted.model, &Scales::of(self.adapted.scales.registry(), mix)?);
        let trials = self.loss_cache.len();
        // The held-out rows are scored twice at the end.
        let sizes = self.search.sets.iter().map(|set| 2.0 * set.held_out.1.len() as f64 / set.rows.1.len() as f64);
        let left = (self.stage_end - trials as f64).max(0.0) + self.later_trials + sizes.fold(0.0, f64::max);
        let time_left = (trials > 0).then(|| self.time_in_trials.mul_f64(left / trials as f64));
        compute(&runner, &mut || (self.on_progress)(TuneProgress { best: &self.best.0, trials, time_left }))
    }

    /// The weighted mean of the sets' losses on the rows that are searched.
    fn trial(&mut self, mix: &Mix) -> Result<f64> {
        let (search, start) = (self.search, Instant::now());
        let losses = self.with_runner(mix, |runner, pause| {
            let loss = |SearchSet { weight, rows: (data, rows), .. }: &SearchSet| {
                Ok((*weight, runner.loss(data, rows, search.batch_size, pause)?.0))
            };
            search.sets.iter().filter(|set| set.weight > 0.0).map(loss).collect::<Result<Vec<_>>>()
        })?;
        self.time_in_trials += start.elapsed();
        Ok(weighted_mean(losses.into_iter()))
    }

    /// Tries the best mix with each group of sliders set to its value, rounded to three decimals. If the loss is lower,
    /// that becomes the best mix and this returns true.
    fn try_moves(&mut self, moves: &[Move]) -> Result<bool> {
        let mut mix = self.best.0.clone();
        for (sliders, value) in moves {
            for slider in *sliders {
                // Adding 0.0 turns -0.0 into 0.0.
                mix.set(slider, (value * 1000.0).round() / 1000.0 + 0.0)?;
            }
        }
        let loss = match self.loss_cache.get(&mix.settings()) {
            Some(&known) => known,
            None => self.trial(&mix)?,
        };
        self.loss_cache.insert(mix.settings(), loss);
        let better = loss < self.best.1;
        if better {
            self.best = (mix, loss);
        }
        Ok(better)
    }

    /// Steps each group of sliders up or down while that lowers the loss, at each of the step sizes in turn.
    fn pattern_search(&mut self, sliders: &[Vec<Selector>], steps: &[f64]) -> Result<()> {
        let directions = directions(sliders.len());
        for &step in steps {
            self.begin_stage(usual_trials(sliders));
            for _ in 0..MAX_ROUNDS_PER_STEP_SIZE {
                let before = self.best.1;
                for direction in &directions {
                    for step in [step, -step] {
                        let moved = |&(index, sign): &(usize, f64)| {
                            (&sliders[index], self.best.0.value(&sliders[index][0]) + sign * step)
                        };
                        if self.try_moves(&direction.iter().map(moved).collect::<Vec<_>>())? {
                            break;
                        }
                    }
                }
                if self.best.1 >= before * (1.0 - 1e-4) {
                    break;
                }
            }
        }
        Ok(())
    }
}

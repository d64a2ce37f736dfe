//! Decides which mix to try next.
//!
//! The loss along a slider may have several local minima, so the search starts on a coarse grid: the full grid for one
//! or two adapters, and one adapter at a time for more. From the best point, a pattern search roughly halves its step
//! whenever no neighbour is better.
//!
//! The search computes no loss. It is run from its beginning after every trial, looks up the losses that are known, and
//! stops at the first mix that has none. So it can be written as plain loops, and still be taken a step at a time.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    config::{Mix, Selector},
    error::{Error, Result, bail},
    infer::AdaptedModel,
};

/// The scales that each adapter is first tried at.
const GRID_SCALES: [f64; 5] = [0.0, 0.5, 1.0, 1.5, -0.5];
/// The step sizes of the pattern search, in order.
const STEP_SIZES: [f64; 5] = [0.25, 0.125, 0.06, 0.03, 0.01];
/// The step sizes for groups of layers.
const GROUP_STEP_SIZES: [f64; 2] = [0.25, 0.125];
/// The most rounds at one step size. A round tries every direction once.
const MAX_ROUNDS_PER_STEP_SIZE: usize = 12;
/// A round that lowers the loss by less than this share is the last at its step size.
const MIN_GAIN: f64 = 1e-4;
/// About how many rounds a step size takes, for estimating the time left.
const USUAL_ROUNDS: f64 = 1.5;
/// With more knobs than this, they are not also turned in pairs.
const MAX_KNOBS_FOR_DIAGONALS: usize = 3;

/// The loss of each mix that has been tried, by its [`Mix::settings`].
pub type KnownLosses = HashMap<Vec<String>, f64>;

/// Sliders that always have the same value: one adapter's, or those of a group of its layers.
type Knob = Vec<Selector>;

/// A value to set a knob to.
struct Move<'a> {
    knob: &'a Knob,
    value: f64,
}

/// A direction of the pattern search: one knob goes up, and another may go down by as much.
struct Direction {
    up: usize,
    down: Option<usize>,
}

/// The knobs of a search, and the mix at which it starts.
pub struct Search {
    start: Mix,
    adapters: Vec<Knob>,
    layer_groups: Vec<Knob>,
}

/// How far a search has come.
pub struct SearchState {
    pub best: Mix,
    /// The mix whose loss is needed next, or `None` once the search has ended.
    pub next: Option<Mix>,
    /// About how many trials are still to come.
    pub trials_left: f64,
}

/// Why a walk through the search has stopped before its end.
enum Stop {
    NeedsLoss(Box<Mix>),
    Failed(Error),
}

impl Search {
    /// A search of the sliders of the applied adapters. With `layer_groups`, each adapter's layers are divided into that
    /// many groups, and a factor is also searched for each group.
    pub fn new(adapted: &AdaptedModel, layer_groups: Option<usize>) -> Result<Self> {
        let mut search = Self { start: adapted.mix.clone(), adapters: Vec::new(), layer_groups: Vec::new() };
        for (name, _) in adapted.mix.applied() {
            let layers = layer_sliders(adapted, name);
            if layers.is_empty() {
                continue;
            }

            search.adapters.push(vec![Selector::adapter(name)]);
            if let Some(groups) = layer_groups {
                let size = layers.len().div_ceil(groups);
                search.layer_groups.extend(layers.chunks(size).map(<[Selector]>::to_vec));
            }
        }

        if search.adapters.is_empty() {
            bail!("there is no adapter to tune");
        }
        Ok(search)
    }

    /// Where the search stands when these losses are known.
    pub fn state(&self, losses: &KnownLosses) -> Result<SearchState> {
        let expected_trials = grid(&self.adapters).len() as f64
            + STEP_SIZES.len() as f64 * usual_trials(&self.adapters)
            + GROUP_STEP_SIZES.len() as f64 * usual_trials(&self.layer_groups);
        let mut walk = Walk {
            losses,
            best: self.start.clone(),
            best_loss: f64::INFINITY,
            tried: HashSet::new(),
            stage_end: 0.0,
            later_trials: expected_trials,
        };

        let next = match walk.through(self) {
            Ok(()) => None,
            Err(Stop::NeedsLoss(mix)) => Some(*mix),
            Err(Stop::Failed(error)) => return Err(error),
        };
        let left_in_stage = (walk.stage_end - walk.tried.len() as f64).max(0.0);
        let trials_left = if next.is_some() { left_in_stage + walk.later_trials } else { 0.0 };
        Ok(SearchState { best: walk.best, next, trials_left })
    }
}

/// A selector for each layer that an adapter changes, or one for the whole adapter if its paths name no layers.
fn layer_sliders(adapted: &AdaptedModel, name: &str) -> Vec<Selector> {
    let Some(adapter) = adapted.adapter(name) else {
        return Vec::new();
    };

    let mut globs = BTreeMap::new();
    for part in &adapter.parts {
        globs.insert(part.module.layer(), part.module.layer_glob().unwrap_or("*".into()));
    }
    // The modules outside the layers have the glob `*`, which would match those in the layers too.
    if globs.len() > 1 {
        globs.remove(&None);
    }
    globs.into_values().map(|glob| Selector { adapter: name.into(), glob: Some(glob) }).collect()
}

/// The trials of the coarse grid: every pair of values for two adapters, and otherwise each value for one at a time.
fn grid(knobs: &[Knob]) -> Vec<Vec<Move<'_>>> {
    let mut trials = Vec::new();
    if let [first, second] = knobs {
        for of_first in GRID_SCALES {
            for of_second in GRID_SCALES {
                trials.push(vec![Move { knob: first, value: of_first }, Move { knob: second, value: of_second }]);
            }
        }
        return trials;
    }

    for knob in knobs {
        for value in GRID_SCALES {
            trials.push(vec![Move { knob, value }]);
        }
    }
    trials
}

/// The directions of a pattern search over this many knobs.
fn directions(count: usize) -> Vec<Direction> {
    let mut directions: Vec<_> = (0..count).map(|up| Direction { up, down: None }).collect();

    // Two adapters that do the same job trade off along a diagonal.
    if count <= MAX_KNOBS_FOR_DIAGONALS {
        for down in 1..count {
            for up in 0..down {
                directions.push(Direction { up, down: Some(down) });
            }
        }
    }
    directions
}

/// About how many trials a pattern search takes at one step size. A round tries each direction both ways.
fn usual_trials(knobs: &[Knob]) -> f64 {
    USUAL_ROUNDS * 2.0 * directions(knobs.len()).len() as f64
}

/// One walk through the search.
struct Walk<'a> {
    losses: &'a KnownLosses,
    best: Mix,
    best_loss: f64,
    tried: HashSet<Vec<String>>,
    /// About how many trials there will have been when the grid or the present step size is done.
    stage_end: f64,
    /// About how many follow that.
    later_trials: f64,
}

impl Walk<'_> {
    fn through(&mut self, search: &Search) -> Result<(), Stop> {
        let grid = grid(&search.adapters);
        self.begin_stage(grid.len() as f64);
        // The first trial is the starting mix as it is.
        self.try_moves(&[])?;
        for moves in &grid {
            self.try_moves(moves)?;
        }

        for step in STEP_SIZES {
            self.descend(&search.adapters, step)?;
        }
        for step in GROUP_STEP_SIZES {
            self.descend(&search.layer_groups, step)?;
        }
        Ok(())
    }

    fn begin_stage(&mut self, expected_trials: f64) {
        self.stage_end = self.tried.len() as f64 + expected_trials;
        self.later_trials = (self.later_trials - expected_trials).max(0.0);
    }

    /// Turns the knobs up or down by `step` for as long as that lowers the loss.
    fn descend(&mut self, knobs: &[Knob], step: f64) -> Result<(), Stop> {
        self.begin_stage(usual_trials(knobs));
        for _ in 0..MAX_ROUNDS_PER_STEP_SIZE {
            let loss_before = self.best_loss;
            for direction in directions(knobs.len()) {
                let is_better = self.try_moves(&self.moves_along(&direction, knobs, step))?;
                if !is_better {
                    self.try_moves(&self.moves_along(&direction, knobs, -step))?;
                }
            }

            // The loss of rewards may be negative.
            let has_gained_too_little = self.best_loss >= loss_before * (1.0 - MIN_GAIN.copysign(loss_before));
            if has_gained_too_little {
                break;
            }
        }
        Ok(())
    }

    fn moves_along<'k>(&self, direction: &Direction, knobs: &'k [Knob], step: f64) -> Vec<Move<'k>> {
        // All of a knob's sliders have the value of its first.
        let moved = |knob: &'k Knob, step: f64| Move { knob, value: self.best.value(&knob[0]) + step };

        let mut moves = vec![moved(&knobs[direction.up], step)];
        if let Some(down) = direction.down {
            moves.push(moved(&knobs[down], -step));
        }
        moves
    }

    /// Tries the best mix with these moves, rounded to three decimals. Returns whether that is now the best mix.
    fn try_moves(&mut self, moves: &[Move]) -> Result<bool, Stop> {
        let mut mix = self.best.clone();
        for Move { knob, value } in moves {
            // Adding 0.0 turns -0.0 into 0.0.
            let rounded = (value * 1000.0).round() / 1000.0 + 0.0;
            for slider in *knob {
                mix.set(slider, rounded).map_err(Stop::Failed)?;
            }
        }

        let settings = mix.settings();
        let Some(&loss) = self.losses.get(&settings) else {
            return Err(Stop::NeedsLoss(mix.into()));
        };
        self.tried.insert(settings);

        let is_better = loss < self.best_loss;
        if is_better {
            self.best = mix;
            self.best_loss = loss;
        }
        Ok(is_better)
    }
}

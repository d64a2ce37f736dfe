//! Decides which mix to try next.
//!
//! A figure may have several local minima along a slider, so the search starts on a coarse grid: the full grid for two
//! adapters where trials are cheap, and otherwise one adapter at a time. From the best point, a pattern search roughly
//! halves its step whenever no neighbour is better.
//!
//! The search measures nothing. It is run from its beginning after every measurement, looks up the values that are known,
//! and stops at the first that is not. So it can be written as plain loops, and still be taken a step at a time.

use std::collections::BTreeMap;

use super::{
    ledger::{Ledger, Lookup, Need, Point, Rows, Stop},
    plan::Plan,
    race::Race,
};
use crate::{
    config::{Mix, Selector},
    error::{Result, bail},
    infer::AdaptedModel,
};

/// The scales that each adapter is first tried at.
const GRID_SCALES: [f64; 5] = [0.0, 0.5, 1.0, 1.5, -0.5];
/// How many of the full grid's points get more than a glance.
const GRID_LEADERS: usize = 3;
/// The step sizes of the pattern search, in order.
const STEP_SIZES: [f64; 3] = [0.25, 0.125, 0.06];
/// Each of these follows only if the step size before it has found a better mix.
const FINE_STEP_SIZES: [f64; 2] = [0.03, 0.01];
/// The step sizes for groups of layers.
const GROUP_STEP_SIZES: [f64; 2] = [0.25, 0.125];
/// The most rounds at one step size. A round tries every direction once.
const MAX_ROUNDS_PER_STEP_SIZE: usize = 12;
/// Where a step changes the loss by less than this share times its square, a few rows cannot tell which way is down.
const FLAT_CURVATURE: f64 = 0.3;
/// With more knobs than this, they are not also turned in pairs.
const MAX_KNOBS_FOR_DIAGONALS: usize = 3;
/// About how much a search costs for each knob, in measurements of a mix on all searched rows. It estimates the time left.
const USUAL_COST_PER_KNOB: usize = 6;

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
    pub start: Point,
    pub adapters: Vec<Knob>,
    pub layer_groups: Vec<Knob>,
    /// Once so many passes are spent for each knob, the mix is refined no further.
    pub passes_per_knob: Option<usize>,
}

/// How far a search has come.
pub struct SearchState {
    pub best: Point,
    /// Whether the best mix is known to meet the limits.
    pub meets_limits: bool,
    /// For each limit, the mix that it is compared with, and the value that must not be passed.
    pub references: Vec<Point>,
    pub thresholds: Vec<f64>,
    /// What must be measured next. It is empty once the search has ended.
    pub needs: Vec<Need>,
    /// How many different mixes have been measured, and about how many passes that has taken.
    pub trials: usize,
    pub passes: usize,
}

impl Search {
    /// A search of the sliders of the applied adapters. With `layer_groups`, each adapter's layers are divided into that
    /// many groups, and a factor is also searched for each group.
    pub fn new(adapted: &AdaptedModel, layer_groups: Option<usize>, passes_per_knob: Option<usize>) -> Result<Self> {
        let start = Point::new(adapted.mix.clone());
        let mut search = Self { start, adapters: Vec::new(), layer_groups: Vec::new(), passes_per_knob };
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

    /// Where the search stands when the ledger's values are known.
    pub fn state(&self, plan: &Plan, ledger: &Ledger) -> Result<SearchState> {
        let race = Race::new(plan, Lookup::new(ledger), self.start.clone());
        let is_cheap = plan.limits.is_empty() && plan.readings().all(|reading| reading.passes_per_row == 1);
        let mut walk = Walk { race, is_cheap, max_passes: usize::MAX };
        let needs = match walk.through(self) {
            Ok(()) => Vec::new(),
            Err(Stop::Needs(needs)) => needs,
            Err(Stop::Failed(error)) => return Err(error),
        };

        let Race { best, shortfall, references, thresholds, lookup, .. } = walk.race;
        let meets_limits = shortfall == 0.0;
        Ok(SearchState {
            best,
            meets_limits,
            references,
            thresholds,
            needs,
            trials: lookup.trials(),
            passes: lookup.passes,
        })
    }

    /// About how many passes the whole search takes.
    pub fn usual_passes(&self, plan: &Plan) -> usize {
        let knobs = self.adapters.len() + self.layer_groups.len();
        let usual = USUAL_COST_PER_KNOB * knobs * plan.passes(Rows::Searched);
        usual.min(self.max_passes(knobs))
    }

    fn max_passes(&self, knobs: usize) -> usize {
        self.passes_per_knob.map_or(usize::MAX, |passes| passes.saturating_mul(knobs))
    }

    /// A mix for each adapter, which has it at 1 and the others at 0.
    fn each_alone(&self) -> Result<Vec<Point>, Stop> {
        let mut points = Vec::new();
        for alone in &self.adapters {
            let mut moves = Vec::new();
            for knob in &self.adapters {
                moves.push(Move { knob, value: if knob == alone { 1.0 } else { 0.0 } });
            }
            points.push(moved(&self.start.mix, &moves)?);
        }
        Ok(points)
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

/// A mix with these moves, rounded to three decimals.
fn moved(mix: &Mix, moves: &[Move]) -> Result<Point, Stop> {
    let mut mix = mix.clone();
    for Move { knob, value } in moves {
        // Adding 0.0 turns -0.0 into 0.0.
        let rounded = (value * 1000.0).round() / 1000.0 + 0.0;
        for slider in *knob {
            mix.set(slider, rounded).map_err(Stop::Failed)?;
        }
    }
    Ok(Point::new(mix))
}

/// One walk through the search.
struct Walk<'a> {
    race: Race<'a>,
    /// Whether a trial is only a forward pass over each row.
    is_cheap: bool,
    /// No round of the pattern search begins once so many passes are spent.
    max_passes: usize,
}

impl Walk<'_> {
    fn through(&mut self, search: &Search) -> Result<(), Stop> {
        self.race.begin(&search.each_alone()?)?;

        match search.adapters.as_slice() {
            [first, second] if self.is_cheap => self.try_full_grid(first, second)?,
            knobs => self.try_each_knob(knobs)?,
        }

        // However much the grid has cost, it is too coarse to end on.
        self.max_passes = search.max_passes(search.adapters.len()).max(self.race.lookup.passes + 1);
        let mut has_gained = false;
        for step in STEP_SIZES {
            has_gained = self.descend(&search.adapters, step)?;
        }
        for step in FINE_STEP_SIZES {
            if has_gained {
                has_gained = self.descend(&search.adapters, step)?;
            }
        }

        self.max_passes = self.race.lookup.passes.saturating_add(search.max_passes(search.layer_groups.len()));
        for step in GROUP_STEP_SIZES {
            self.descend(&search.layer_groups, step)?;
        }
        Ok(())
    }

    /// Glances at every pair of values, and tries the most promising.
    fn try_full_grid(&mut self, first: &Knob, second: &Knob) -> Result<(), Stop> {
        let mut glanced = Vec::new();
        for of_first in GRID_SCALES {
            for of_second in GRID_SCALES {
                let moves = [Move { knob: first, value: of_first }, Move { knob: second, value: of_second }];
                let point = moved(&self.race.best.mix, &moves)?;
                glanced.push((self.race.aim_of(&point, Rows::Glance)?, point));
            }
        }

        glanced.sort_by(|(aim, _), (other_aim, _)| aim.total_cmp(other_aim));
        for (_, point) in glanced.into_iter().take(GRID_LEADERS) {
            self.race.challenge(point)?;
        }
        Ok(())
    }

    fn try_each_knob(&mut self, knobs: &[Knob]) -> Result<(), Stop> {
        for knob in knobs {
            for value in GRID_SCALES {
                self.try_moves(&[Move { knob, value }])?;
            }
        }
        Ok(())
    }

    /// Turns the knobs up or down by `step` for as long as that gives a better mix. Returns whether it has given any.
    fn descend(&mut self, knobs: &[Knob], step: f64) -> Result<bool, Stop> {
        if self.is_cheap {
            self.race.leniency = FLAT_CURVATURE * step * step;
        }

        let first_best = self.race.best.key.clone();
        for _ in 0..MAX_ROUNDS_PER_STEP_SIZE {
            if self.race.lookup.passes >= self.max_passes {
                break;
            }

            let best_before = self.race.best.key.clone();
            for direction in directions(knobs.len()) {
                let is_better = self.try_moves(&self.moves_along(&direction, knobs, step))?;
                if !is_better {
                    self.try_moves(&self.moves_along(&direction, knobs, -step))?;
                }
            }
            if self.race.best.key == best_before {
                break;
            }
        }
        Ok(self.race.best.key != first_best)
    }

    fn moves_along<'k>(&self, direction: &Direction, knobs: &'k [Knob], step: f64) -> Vec<Move<'k>> {
        // All of a knob's sliders have the value of its first.
        let turned = |knob: &'k Knob, step: f64| Move { knob, value: self.race.best.mix.value(&knob[0]) + step };

        let mut moves = vec![turned(&knobs[direction.up], step)];
        if let Some(down) = direction.down {
            moves.push(turned(&knobs[down], -step));
        }
        moves
    }

    /// Tries the best mix with these moves. Returns whether that is now the best mix.
    fn try_moves(&mut self, moves: &[Move]) -> Result<bool, Stop> {
        let point = moved(&self.race.best.mix, moves)?;
        self.race.challenge(point)
    }
}

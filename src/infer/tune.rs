//! The search for the scales with the lowest loss.
//!
//! The loss along a slider need not have one valley, so one or two adapters are first tried on a grid, and more are
//! each swept in turn. From the best point, a pattern search halves its step whenever no neighbour is better.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::{Deck, Runner};
use crate::{
    adapter::Scales,
    config::{Mix, Selector},
    data::Dataset,
    error::{Result, bail},
};

const GRID: [f64; 5] = [0.0, 0.5, 1.0, 1.5, -0.5];
const STEPS: [f64; 5] = [0.25, 0.125, 0.06, 0.03, 0.01];
/// Moves at one step size, after which the search goes on to the next.
const PATIENCE: usize = 12;

pub struct Search<'a> {
    /// The sequences to search on, and others on which to report.
    pub rows: (&'a Dataset, Vec<usize>),
    pub held_out: (&'a Dataset, Vec<usize>),
    pub batch_size: usize,
    /// Also search a factor for each of this many groups of each adapter's layers.
    pub layer_groups: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuned {
    pub mix: Mix,
    /// The loss before and after, on the rows that were not searched on.
    pub before: f64,
    pub after: f64,
    pub held_out_rows: usize,
    pub trials: usize,
}

impl std::fmt::Display for Tuned {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { before, after, trials, .. } = self;
        let rows = crate::text::plural(self.held_out_rows, "row");
        write!(
            f,
            "tuned in {trials} trials\nOn {rows} that it did not search on, the loss went from {before:.4} to {after:.4}."
        )?;
        if after > before {
            f.write_str("\nThat is WORSE: these scales suit only the rows searched. `loradeck tune --rows` takes more.")
        } else {
            Ok(())
        }
    }
}

/// Told the best mix so far and the number of trials, often. An error from it abandons the search.
type Watch<'a> = &'a mut dyn FnMut(&Mix, usize) -> Result<()>;

impl<'a> Search<'a> {
    /// Searches on `data` and reports on `other`; without one, every fifth row of `data` is held out.
    /// At most `limit` sequences are used for each.
    pub fn new(data: &'a Dataset, other: Option<&'a Dataset>, limit: usize, batch_size: usize) -> Result<Self> {
        let aside = |index: &usize| {
            other.is_none() && (data.row_of(*index) % 5 == 4 || data.stats.rows < 5 && data.row_of(*index) == 1)
        };
        let (mut held, mut rows): (Vec<_>, Vec<_>) = (0..data.len()).partition(aside);
        held.extend(other.iter().flat_map(|other| 0..other.len()));
        if held.is_empty() || rows.is_empty() {
            bail!("tuning needs two rows or more: some to search on, and some to report on");
        }
        held.truncate(limit);
        rows.truncate(limit);
        Ok(Self { rows: (data, rows), held_out: (other.unwrap_or(data), held), batch_size, layer_groups: None })
    }

    pub fn run(&self, deck: &Deck, watch: Watch) -> Result<Tuned> {
        let heard = deck
            .mix
            .adapters
            .iter()
            .filter(|(name, channel)| deck.mix.is_heard(channel) && !layers(deck, name).is_empty());
        let names: Vec<_> = heard.map(|(name, _)| name.as_str()).collect();
        if names.is_empty() {
            bail!("there is no adapter to tune");
        }
        let mut state =
            State { search: self, deck, watch, best: (deck.mix.clone(), f64::INFINITY), tried: HashMap::new() };
        let before = state.loss(&deck.mix, &self.held_out)?;
        state.consider(&[])?;
        let sliders: Vec<_> = names.iter().map(|name| vec![Selector::adapter(name)]).collect();
        for (index, slider) in sliders.iter().enumerate().take(if sliders.len() == 2 { 1 } else { usize::MAX }) {
            for value in GRID {
                match sliders.get(index + 1).filter(|_| sliders.len() == 2) {
                    Some(second) => GRID
                        .iter()
                        .try_for_each(|&other| state.consider(&[(slider, value), (second, other)]).map(drop))?,
                    None => drop(state.consider(&[(slider, value)])?),
                }
            }
        }
        state.refine(&sliders, &STEPS)?;
        if let Some(groups) = self.layer_groups {
            let grouped = |name: &&str| {
                let layers = layers(deck, name);
                layers.chunks(layers.len().div_ceil(groups)).map(<[_]>::to_vec).collect::<Vec<_>>()
            };
            state.refine(&names.iter().flat_map(grouped).collect::<Vec<_>>(), &STEPS[..2])?;
        }
        let mix = state.best.0.clone();
        Ok(Tuned {
            before,
            after: state.loss(&mix, &self.held_out)?,
            held_out_rows: self.held_out.1.len(),
            trials: state.tried.len(),
            mix,
        })
    }
}

/// A slider for each layer that an adapter touches, or one for all of it if its paths name no layers.
fn layers(deck: &Deck, name: &str) -> Vec<Selector> {
    let parts = deck.adapter(name).into_iter().flat_map(|adapter| &adapter.parts);
    let mut globs: BTreeMap<_, _> = parts.map(|part| (part.module.layer(), part.module.layer_glob())).collect();
    if globs.len() > 1 {
        globs.remove(&None);
    }
    globs.into_values().map(|glob| Selector { adapter: name.into(), glob: Some(glob.unwrap_or("*".into())) }).collect()
}

struct State<'a, 'w> {
    search: &'a Search<'a>,
    deck: &'a Deck,
    watch: Watch<'w>,
    best: (Mix, f64),
    tried: HashMap<Vec<String>, f64>,
}

impl State<'_, '_> {
    fn loss(&mut self, mix: &Mix, (data, sequences): &(&Dataset, Vec<usize>)) -> Result<f64> {
        let runner = Runner::new(&self.deck.model, &Scales::of(self.deck.scales.registry(), mix)?.0);
        let mut pause = || (self.watch)(&self.best.0, self.tried.len());
        Ok(runner.score(data, sequences, self.search.batch_size, &mut pause, &mut |_| {})?.loss)
    }

    /// Tries the best mix with some sliders moved, and keeps that if it is better.
    fn consider(&mut self, moves: &[(&Vec<Selector>, f64)]) -> Result<bool> {
        let mut mix = self.best.0.clone();
        for (sliders, value) in moves {
            for slider in *sliders {
                mix.set(slider, (value * 1000.0).round() / 1000.0 + 0.0)?;
            }
        }
        let loss = match self.tried.get(&mix.settings()) {
            Some(&known) => known,
            None => self.loss(&mix, &self.search.rows)?,
        };
        self.tried.insert(mix.settings(), loss);
        let better = loss < self.best.1;
        if better {
            self.best = (mix, loss);
        }
        Ok(better)
    }

    fn refine(&mut self, sliders: &[Vec<Selector>], steps: &[f64]) -> Result<()> {
        let mut directions: Vec<Vec<(usize, f64)>> = (0..sliders.len()).map(|index| vec![(index, 1.0)]).collect();
        // Two adapters that do the same job trade off along a diagonal.
        directions.extend(
            (1..sliders.len())
                .filter(|_| sliders.len() <= 3)
                .flat_map(|b| (0..b).map(move |a| vec![(a, 1.0), (b, -1.0)])),
        );
        for &step in steps {
            for _ in 0..PATIENCE {
                let before = self.best.1;
                for direction in &directions {
                    for step in [step, -step] {
                        let moved = |&(index, sign): &(usize, f64)| {
                            (&sliders[index], self.best.0.value(&sliders[index][0]) + sign * step)
                        };
                        if self.consider(&direction.iter().map(moved).collect::<Vec<_>>())? {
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

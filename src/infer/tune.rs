//! Searches for the adapter scales with the lowest loss.
//!
//! The loss along a slider may have several local minima, so the search starts on a coarse grid: the full grid for one
//! or two adapters, and one adapter at a time for more. From the best point, a pattern search roughly halves its step
//! whenever no neighbour is better. The result is reported on rows that were not searched on.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::{Deck, Runner};
use crate::{
    adapter::Scales,
    config::{Mix, Selector},
    data::Dataset,
    error::{Result, bail},
};

/// The scales that each adapter is first tried at.
const GRID_SCALES: [f64; 5] = [0.0, 0.5, 1.0, 1.5, -0.5];
/// The step sizes of the pattern search, in order.
const STEP_SIZES: [f64; 5] = [0.25, 0.125, 0.06, 0.03, 0.01];
/// The most rounds at one step size. A round tries every direction once.
const MAX_ROUNDS_PER_STEP_SIZE: usize = 12;

/// The data and settings of a search for scales.
pub struct Search<'a> {
    /// The dataset to search on, and the indices of the sequences to use.
    pub rows: (&'a Dataset, Vec<usize>),
    /// The dataset to report the loss on, and the indices of the sequences to use.
    pub held_out: (&'a Dataset, Vec<usize>),
    pub batch_size: usize,
    /// If set, each adapter's layers are divided into this many groups, and a factor is also searched for each group.
    pub layer_groups: Option<usize>,
}

/// The best mix that a search found. `Display` gives a summary for the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TuneResult {
    pub mix: Mix,
    /// The held-out loss of the mix that the search started from.
    pub before: f64,
    /// The held-out loss of `mix`.
    pub after: f64,
    pub held_out_rows: usize,
    /// How many different mixes were scored.
    pub trials: usize,
}

impl TuneResult {
    /// One line that says what was done.
    pub fn title(&self) -> String {
        format!("tuned in {} trials", self.trials)
    }

    pub fn is_worse(&self) -> bool {
        self.after > self.before
    }
}

impl std::fmt::Display for TuneResult {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { before, after, .. } = self;
        let rows = crate::text::plural(self.held_out_rows, "row");
        write!(f, "On {rows} that it did not search on, the loss went from {before:.4} to {after:.4}.")?;
        if self.is_worse() {
            f.write_str(
                "\nThat is WORSE: these scales suit only the rows searched. `loradeck tune --rows` takes more.",
            )?;
        }
        Ok(())
    }
}

/// Called between layers with the best mix so far and the number of trials. An error from it stops the search.
type OnProgress<'a> = &'a mut dyn FnMut(&Mix, usize) -> Result<()>;

impl<'a> Search<'a> {
    /// Searches on `data` and reports on `other`; without one, every fifth row of `data` is held out.
    /// At most `limit` sequences are used for each.
    pub fn new(data: &'a Dataset, other: Option<&'a Dataset>, limit: usize, batch_size: usize) -> Result<Self> {
        let is_held_out = |index: &usize| {
            other.is_none() && (data.row_of(*index) % 5 == 4 || data.stats.rows < 5 && data.row_of(*index) == 1)
        };
        let (mut held, mut rows): (Vec<_>, Vec<_>) = (0..data.len()).partition(is_held_out);
        held.extend(other.iter().flat_map(|other| 0..other.len()));
        if held.is_empty() || rows.is_empty() {
            bail!("tuning needs two rows or more: some to search on, and some to report on");
        }
        held.truncate(limit);
        rows.truncate(limit);
        Ok(Self { rows: (data, rows), held_out: (other.unwrap_or(data), held), batch_size, layer_groups: None })
    }

    /// Searches the sliders of the deck's adapters that are not muted, starting from its mix. The deck is not changed.
    pub fn run(&self, deck: &Deck, on_progress: OnProgress) -> Result<TuneResult> {
        let active = deck
            .mix
            .adapters
            .iter()
            .filter(|(name, entry)| deck.mix.is_applied(entry) && !layer_sliders(deck, name).is_empty());
        let names: Vec<_> = active.map(|(name, _)| name.as_str()).collect();
        if names.is_empty() {
            bail!("there is no adapter to tune");
        }
        let mut state = SearchState {
            search: self,
            deck,
            on_progress,
            best: (deck.mix.clone(), f64::INFINITY),
            loss_cache: HashMap::new(),
        };
        let before = state.loss(&deck.mix, &self.held_out)?;
        state.try_moves(&[])?;
        let sliders: Vec<_> = names.iter().map(|name| vec![Selector::adapter(name)]).collect();
        for (index, slider) in sliders.iter().enumerate().take(if sliders.len() == 2 { 1 } else { usize::MAX }) {
            for value in GRID_SCALES {
                match sliders.get(index + 1).filter(|_| sliders.len() == 2) {
                    Some(second) => GRID_SCALES
                        .iter()
                        .try_for_each(|&other| state.try_moves(&[(slider, value), (second, other)]).map(drop))?,
                    None => drop(state.try_moves(&[(slider, value)])?),
                }
            }
        }
        state.pattern_search(&sliders, &STEP_SIZES)?;
        if let Some(groups) = self.layer_groups {
            let grouped = |name: &&str| {
                let layers = layer_sliders(deck, name);
                layers.chunks(layers.len().div_ceil(groups)).map(<[_]>::to_vec).collect::<Vec<_>>()
            };
            state.pattern_search(&names.iter().flat_map(grouped).collect::<Vec<_>>(), &STEP_SIZES[..2])?;
        }
        let mix = state.best.0.clone();
        Ok(TuneResult {
            before,
            after: state.loss(&mix, &self.held_out)?,
            held_out_rows: self.held_out.1.len(),
            trials: state.loss_cache.len(),
            mix,
        })
    }
}

/// A selector for each layer that an adapter changes, or one for the whole adapter if its paths name no layers.
fn layer_sliders(deck: &Deck, name: &str) -> Vec<Selector> {
    let parts = deck.adapter(name).into_iter().flat_map(|adapter| &adapter.parts);
    let mut globs: BTreeMap<_, _> = parts.map(|part| (part.module.layer(), part.module.layer_glob())).collect();
    if globs.len() > 1 {
        globs.remove(&None);
    }
    globs.into_values().map(|glob| Selector { adapter: name.into(), glob: Some(glob.unwrap_or("*".into())) }).collect()
}

/// A search in progress.
struct SearchState<'a, 'w> {
    search: &'a Search<'a>,
    deck: &'a Deck,
    on_progress: OnProgress<'w>,
    /// The best mix so far, and its loss.
    best: (Mix, f64),
    /// The loss of each mix that has been tried, by its settings.
    loss_cache: HashMap<Vec<String>, f64>,
}

impl SearchState<'_, '_> {
    fn loss(&mut self, mix: &Mix, (data, sequences): &(&Dataset, Vec<usize>)) -> Result<f64> {
        let runner = Runner::new(&self.deck.model, &Scales::of(self.deck.scales.registry(), mix)?.0);
        let mut pause = || (self.on_progress)(&self.best.0, self.loss_cache.len());
        Ok(runner.score(data, sequences, self.search.batch_size, &mut pause, &mut |_| {})?.loss)
    }

    /// Tries the best mix with each group of sliders set to its value, rounded to three decimals. If the loss is lower,
    /// that becomes the best mix and this returns true.
    fn try_moves(&mut self, moves: &[(&Vec<Selector>, f64)]) -> Result<bool> {
        let mut mix = self.best.0.clone();
        for (sliders, value) in moves {
            for slider in *sliders {
                // Adding 0.0 turns -0.0 into 0.0.
                mix.set(slider, (value * 1000.0).round() / 1000.0 + 0.0)?;
            }
        }
        let loss = match self.loss_cache.get(&mix.settings()) {
            Some(&known) => known,
            None => self.loss(&mix, &self.search.rows)?,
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
        let mut directions: Vec<Vec<(usize, f64)>> = (0..sliders.len()).map(|index| vec![(index, 1.0)]).collect();
        // Two adapters that do the same job trade off along a diagonal.
        directions.extend(
            (1..sliders.len())
                .filter(|_| sliders.len() <= 3)
                .flat_map(|b| (0..b).map(move |a| vec![(a, 1.0), (b, -1.0)])),
        );
        for &step in steps {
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

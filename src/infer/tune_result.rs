//! What a search for scales has found, and its summary for the user.

use serde::Serialize;

use crate::{config::Mix, text::plural};

/// With fewer rows than this to search on or to report on, a set's figures are mostly chance.
const MIN_ROWS: usize = 16;

/// The best mix that a search found. `Display` gives a summary for the user.
#[derive(Clone, Debug)]
pub struct TuneResult {
    pub mix: Mix,
    pub sets: Vec<SetChange>,
    /// How many different mixes were scored.
    pub trials: usize,
}

/// How one set's held-out loss has changed.
#[derive(Clone, Debug, Serialize)]
pub struct SetChange {
    pub name: String,
    pub weight: f64,
    pub searched_rows: usize,
    /// The number of held-out rows.
    pub rows: usize,
    /// The loss of the mix that the search started from.
    pub before: f64,
    pub after: f64,
}

/// The mean of `(weight, loss)` pairs.
pub(super) fn weighted_mean(losses: impl Iterator<Item = (f64, f64)>) -> f64 {
    let counted = losses.filter(|(weight, _)| *weight > 0.0);
    let (sum, weights) =
        counted.fold((0.0, 0.0), |(sum, weights), (weight, loss)| (sum + weight * loss, weights + weight));
    sum / weights
}

impl TuneResult {
    /// One line that says what was done.
    pub fn title(&self) -> String {
        format!("tuned in {} trials", self.trials)
    }

    /// The weighted mean of the sets' held-out losses, for the mix that the search started from.
    pub fn before(&self) -> f64 {
        weighted_mean(self.sets.iter().map(|set| (set.weight, set.before)))
    }

    /// The weighted mean of the sets' held-out losses, for `mix`.
    pub fn after(&self) -> f64 {
        weighted_mean(self.sets.iter().map(|set| (set.weight, set.after)))
    }

    pub fn held_out_rows(&self) -> usize {
        self.sets.iter().map(|set| set.rows).sum()
    }

    /// A warning for each set that has too few rows.
    pub fn warnings(&self) -> Vec<String> {
        let small = self.sets.iter().filter(|set| set.weight > 0.0 && set.rows.min(set.searched_rows) < MIN_ROWS);
        let warning = |SetChange { name, searched_rows, rows, .. }: &SetChange| {
            format!(
                "{name} has too few rows to trust: {searched_rows} to search on and {rows} to report on, and each should be {MIN_ROWS} or more"
            )
        };
        small.map(warning).collect()
    }
}

impl std::fmt::Display for TuneResult {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (rows, before, after) = (plural(self.held_out_rows(), "row"), self.before(), self.after());
        let loss = if self.sets.len() > 1 { "mean loss" } else { "loss" };
        write!(f, "On {rows} that it did not search on, the {loss} went from {before:.4} to {after:.4}.")?;
        for SetChange { name, weight, rows, before, after, .. } in self.sets.iter().filter(|_| self.sets.len() > 1) {
            let verdict = if after > before { ", which is worse" } else { "" };
            write!(f, "\n  {name} (weight {weight}, {}): {before:.4} to {after:.4}{verdict}", plural(*rows, "row"))?;
        }
        if after > before {
            f.write_str(
                "\nThat is WORSE: these scales fit only the rows that were searched on. More rows would help.",
            )?;
        }
        Ok(())
    }
}

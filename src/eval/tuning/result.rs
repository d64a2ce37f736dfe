//! What a search for scales has found, and its summary for the user.

use std::fmt;

use serde::Serialize;

use crate::{config::Mix, eval::LossKind, report::Reporter, text::plural};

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
    pub loss_kind: LossKind,
    pub weight: f64,
    pub searched_rows: usize,
    /// The number of held-out rows.
    pub rows: usize,
    /// The loss of the mix that the search started from.
    pub before: f64,
    pub after: f64,
}

/// The mean of some sets' losses. A set with a weight of 0 does not count, even if its loss is not finite.
#[derive(Default)]
pub struct WeightedMean {
    sum: f64,
    weights: f64,
}

impl WeightedMean {
    pub fn add(&mut self, weight: f64, loss: f64) {
        if weight > 0.0 {
            self.sum += weight * loss;
            self.weights += weight;
        }
    }

    pub fn value(&self) -> f64 {
        self.sum / self.weights
    }
}

impl TuneResult {
    /// One line that says what was done.
    pub fn title(&self) -> String {
        format!("tuned in {} trials", self.trials)
    }

    /// The weighted mean of a loss that each set has.
    pub fn mean_of(&self, loss_of: impl Fn(&SetChange) -> f64) -> f64 {
        let mut mean = WeightedMean::default();
        for set in &self.sets {
            mean.add(set.weight, loss_of(set));
        }
        mean.value()
    }

    /// The held-out loss of the mix that the search started from.
    pub fn before(&self) -> f64 {
        self.mean_of(|set| set.before)
    }

    /// The held-out loss of `mix`.
    pub fn after(&self) -> f64 {
        self.mean_of(|set| set.after)
    }

    pub fn held_out_rows(&self) -> usize {
        self.sets.iter().map(|set| set.rows).sum()
    }

    /// Warns of each set that has too few rows.
    pub fn warn_of_small_sets(&self, reporter: &dyn Reporter) {
        for SetChange { name, weight, searched_rows, rows, .. } in &self.sets {
            if *weight > 0.0 && *rows.min(searched_rows) < MIN_ROWS {
                reporter.warn(&format!(
                    "{name} has too few rows to trust: {searched_rows} to search on and {rows} to report on, and each \
                     should be {MIN_ROWS} or more"
                ));
            }
        }
    }
}

impl fmt::Display for TuneResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_several_sets = self.sets.len() > 1;
        let rows = plural(self.held_out_rows(), "row");
        let loss = if has_several_sets { "mean loss" } else { "loss" };
        write!(
            f,
            "On {rows} that it did not search on, the {loss} went from {:.4} to {:.4}.",
            self.before(),
            self.after()
        )?;

        if has_several_sets {
            for SetChange { name, weight, rows, before, after, .. } in &self.sets {
                let rows = plural(*rows, "row");
                let verdict = if after > before { ", which is worse" } else { "" };
                write!(f, "\n  {name} (weight {weight}, {rows}): {before:.4} to {after:.4}{verdict}")?;
            }
        }

        for SetChange { name, loss_kind, .. } in &self.sets {
            match loss_kind {
                LossKind::CrossEntropy => {}
                LossKind::ObjectiveLoss => write!(f, "\nThe loss on {name} is that of its preference objective.")?,
                LossKind::NegativeReward => write!(f, "\nThe loss on {name} is the negative of its mean reward.")?,
            }
        }

        if self.after() > self.before() {
            f.write_str(
                "\nThat is WORSE: these scales fit only the rows that were searched on. More rows would help.",
            )?;
        }
        Ok(())
    }
}

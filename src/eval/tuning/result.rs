//! What a search for scales has found, and its summary for the user.

use std::fmt;

use serde::Serialize;

use super::{GoalReport, sets::warn_if_too_few_rows};
use crate::{config::Mix, eval::LossKind, report::Reporter, text::plural};

/// The best mix that a search found. `Display` gives a summary for the user.
#[derive(Clone, Debug)]
pub struct TuneResult {
    pub mix: Mix,
    /// How many different mixes were measured.
    pub trials: usize,
    pub report: TuneReport,
}

/// How the mix does on the held-out rows.
#[derive(Clone, Debug)]
pub enum TuneReport {
    /// That of a search with no goal.
    Losses(LossReport),
    Goal(GoalReport),
}

/// How each set's held-out loss has changed.
#[derive(Clone, Debug)]
pub struct LossReport {
    pub sets: Vec<SetChange>,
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

    /// Warns of what makes the result less sure, such as a set with too few rows.
    pub fn warn(&self, reporter: &dyn Reporter) {
        match &self.report {
            TuneReport::Goal(report) => report.warn(reporter),
            TuneReport::Losses(report) => {
                for set in report.sets.iter().filter(|set| set.weight > 0.0) {
                    warn_if_too_few_rows(&set.name, set.searched_rows, set.rows, reporter);
                }
            }
        }
    }
}

impl fmt::Display for TuneResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.report {
            TuneReport::Losses(report) => write!(f, "{report}"),
            TuneReport::Goal(report) => write!(f, "{report}"),
        }
    }
}

impl LossReport {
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

    /// The held-out loss of the tuned mix.
    pub fn after(&self) -> f64 {
        self.mean_of(|set| set.after)
    }

    pub fn held_out_rows(&self) -> usize {
        self.sets.iter().map(|set| set.rows).sum()
    }
}

impl fmt::Display for LossReport {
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
                LossKind::Divergence => write!(f, "\nThe loss on {name} is the divergence from its teacher.")?,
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

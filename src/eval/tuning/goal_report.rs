//! Says how a tuned mix does by its goal on the held-out rows, or why there is no such mix.

use std::fmt;

use serde::Serialize;

use super::{
    goal::Bound,
    ledger::{Ledger, Need, Point, Reading, Rows},
    plan::{Limited, Plan},
    search::SearchState,
    sets::warn_if_too_few_rows,
};
use crate::{
    error::Error,
    eval::OPEN_REPLY_TOKENS,
    report::Reporter,
    text::{figure, plural},
};

/// The figures of a goal on rows that were not searched on. `Display` gives a summary for the user.
#[derive(Clone, Debug)]
pub struct GoalReport {
    pub figures: Vec<GoalFigure>,
    /// Whether the starting mix met the limits too, and has the better aim.
    pub is_worse: bool,
}

/// One figure of the aim or of a limit.
#[derive(Clone, Debug, Serialize)]
pub struct GoalFigure {
    pub set: String,
    pub name: String,
    pub searched_rows: usize,
    /// The number of held-out rows.
    pub rows: usize,
    /// The scales with which `before` was measured: the starting mix's, or those of the mix whose share is kept.
    pub compared_with: Vec<String>,
    pub before: f64,
    pub after: f64,
    /// Whether some replies came to their limit, so that a length is too low.
    pub has_cut_replies: bool,
    pub limit: Option<LimitOutcome>,
    #[serde(skip)]
    is_general: bool,
}

/// Whether a limit holds on the held-out rows.
#[derive(Clone, Debug, Serialize)]
pub struct LimitOutcome {
    pub threshold: f64,
    pub is_met: bool,
    #[serde(skip)]
    bound: Bound,
}

impl GoalReport {
    /// What must still be measured before [`Self::new`].
    pub(super) fn needs(plan: &Plan, start: &Point, state: &SearchState, ledger: &Ledger) -> Vec<Need> {
        let compared = std::iter::repeat_n(start, plan.aim.len()).chain(&state.references);
        let mut needs = Vec::new();
        for (reading, other) in plan.readings().zip(compared) {
            needs.extend(ledger.needs(other, reading, Rows::HeldOut));
            needs.extend(ledger.needs(&state.best, reading, Rows::HeldOut));
        }
        needs
    }

    pub(super) fn new(plan: &Plan, start: &Point, state: &SearchState, ledger: &Ledger) -> Self {
        let mut figures = Vec::new();
        let mut rise_of_aim = 0.0;
        for term in &plan.aim {
            let figure = GoalFigure::new(&term.reading, start, &state.best, ledger);
            rise_of_aim += term.factor * (figure.after - figure.before);
            figures.push(figure);
        }

        let mut did_start_meet_limits = true;
        for (index, limit) in plan.limits.iter().enumerate() {
            let mut figure = GoalFigure::new(&limit.reading, &state.references[index], &state.best, ledger);
            let threshold = limit.threshold(figure.before);
            let is_met = limit.shortfall(figure.after, threshold) == 0.0;
            figure.limit = Some(LimitOutcome { threshold, is_met, bound: limit.bound });
            figures.push(figure);

            let at_start = ledger.value(start, &limit.reading, Rows::Searched).unwrap_or(f64::NAN);
            did_start_meet_limits &= limit.shortfall(at_start, state.thresholds[index]) == 0.0;
        }
        Self { figures, is_worse: rise_of_aim.is_nan() || (did_start_meet_limits && rise_of_aim > 0.0) }
    }

    /// Warns of each limit that the held-out rows miss, and of each set that has too few rows.
    pub(super) fn warn(&self, reporter: &dyn Reporter) {
        let mut checked_sets = Vec::new();
        for GoalFigure { set, name, searched_rows, rows, limit, is_general, .. } in &self.figures {
            if limit.as_ref().is_some_and(|limit| !limit.is_met) {
                reporter.warn(&format!(
                    "{set} {name} meets its limit only on the rows that were searched on: search on more rows, or \
                     tighten the limit"
                ));
            }
            // The general prompts are few by design, since each has a long reply.
            if !is_general && !checked_sets.contains(&set) {
                checked_sets.push(set);
                warn_if_too_few_rows(set, *searched_rows, *rows, reporter);
            }
        }
    }
}

impl GoalFigure {
    fn new(reading: &Reading, other: &Point, best: &Point, ledger: &Ledger) -> Self {
        let value_at = |point: &Point| ledger.value(point, reading, Rows::HeldOut).unwrap_or(f64::NAN);
        let is_cut_at = |point: &Point| ledger.has_cut_replies(point, reading, Rows::HeldOut);
        Self {
            set: reading.set.clone(),
            name: reading.name.clone(),
            searched_rows: Rows::Searched.count(reading.sizes),
            rows: Rows::HeldOut.count(reading.sizes),
            compared_with: other.mix.settings(),
            before: value_at(other),
            after: value_at(best),
            has_cut_replies: is_cut_at(other) || is_cut_at(best),
            limit: None,
            is_general: reading.is_general,
        }
    }
}

impl fmt::Display for GoalFigure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let before = figure(self.before);
        let after = figure(self.after);
        write!(f, "{} {} ({}): ", self.set, self.name, plural(self.rows, "row"))?;

        let Some(LimitOutcome { is_met, bound, .. }) = &self.limit else {
            return write!(f, "{before} to {after}");
        };
        let verdict = if *is_met { "meets" } else { "MISSES" };
        match bound {
            Bound::Keep(percentage) => {
                let reference = self.compared_with.join(" ");
                write!(f, "{after}, which {verdict} {percentage}% of {before} (at {reference})")
            }
            Bound::AtLeast(_) | Bound::AtMost(_) => write!(f, "{before} to {after}, which {verdict} {bound}"),
        }
    }
}

impl fmt::Display for GoalReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("On rows that it did not search on:")?;
        for figure in &self.figures {
            write!(f, "\n  {figure}")?;
        }

        if self.figures.iter().any(|figure| figure.has_cut_replies && figure.is_general) {
            write!(f, "\nSome general replies were cut, and count as {OPEN_REPLY_TOKENS} tokens.")?;
        }
        if self.is_worse {
            f.write_str("\nThat is WORSE than the start: these scales fit only the rows that were searched on.")?;
        }
        Ok(())
    }
}

/// The error for a search in which no mix has met the limits.
pub(super) fn unmet_limits(plan: &Plan, state: &SearchState, ledger: &Ledger) -> Error {
    let tried = state.trials;
    let mut error = Error::failure(format!("none of the {tried} mixes that were tried meets the limits"));
    error = error.note(format_args!("The nearest is {}:", state.best.key));

    for (Limited { reading, bound }, &threshold) in plan.limits.iter().zip(&state.thresholds) {
        let value = figure(ledger.value(&state.best, reading, Rows::Searched).unwrap_or(f64::NAN));
        let mut line = format!("  {} is {value}, and must be {bound}", reading.label());
        if matches!(bound, Bound::Keep(_)) {
            line += &format!(", which is {}", figure(threshold));
        }
        error = error.note(line);
    }
    error.note("Nothing has been changed or saved.")
}

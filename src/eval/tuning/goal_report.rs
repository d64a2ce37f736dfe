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
    error::{Error, Result},
    eval::Quantity,
    report::Reporter,
    text::{figure, plural},
};

/// The figures of a goal on rows that were not searched on. `Display` gives a summary for the user.
#[derive(Clone, Debug)]
pub struct GoalReport {
    pub figures: Vec<GoalFigure>,
    /// Whether the starting mix met the limits too, and has the better aim.
    pub is_worse: bool,
    /// The sum that was lowered.
    aim: f64,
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
    #[serde(skip)]
    is_before_too_low: bool,
    #[serde(skip)]
    is_after_too_low: bool,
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
        let mut aim_at_start = 0.0;
        let mut aim = 0.0;
        for term in &plan.aim {
            let figure = GoalFigure::new(&term.reading, start, &state.best, ledger);
            aim_at_start += term.factor * figure.before;
            aim += term.factor * figure.after;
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
        Self { figures, is_worse: aim.is_nan() || (did_start_meet_limits && aim > aim_at_start), aim }
    }

    /// Whether another mix meets the limits and has the better aim. `value_of` measures it on the held-out rows.
    pub(super) fn is_beaten(&self, plan: &Plan, value_of: impl Fn(&Reading) -> Result<f64>) -> Result<bool> {
        let mut aim = 0.0;
        for term in &plan.aim {
            aim += term.factor * value_of(&term.reading)?;
        }
        if aim.is_nan() || aim >= self.aim {
            return Ok(false);
        }

        let outcomes = self.figures.iter().filter_map(|figure| figure.limit.as_ref());
        for (limit, outcome) in plan.limits.iter().zip(outcomes) {
            if limit.shortfall(value_of(&limit.reading)?, outcome.threshold) > 0.0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Warns of each limit that the held-out rows miss, and of each set that has too few rows.
    pub(super) fn warn(&self, reporter: &dyn Reporter) {
        let mut checked_sets = Vec::new();
        for GoalFigure { set, name, searched_rows, rows, limit, is_general, is_after_too_low, .. } in &self.figures {
            if limit.as_ref().is_some_and(|limit| !limit.is_met) {
                reporter.warn(&format!(
                    "{set} {name} meets its limit only on the rows that were searched on: search on more rows, or \
                     tighten the limit"
                ));
            }
            if *is_after_too_low && limit.as_ref().is_some_and(|limit| matches!(limit.bound, Bound::AtMost(_))) {
                reporter
                    .warn(&format!("{set} {name} may pass its limit, since some replies were cut before their end"));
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
            is_before_too_low: is_cut_at(other),
            is_after_too_low: is_cut_at(best),
            limit: None,
            is_general: reading.is_general,
        }
    }
}

impl fmt::Display for GoalFigure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |value: f64, is_too_low: bool| format!("{}{}", if is_too_low { "≥" } else { "" }, figure(value));
        let before = shown(self.before, self.is_before_too_low);
        let after = shown(self.after, self.is_after_too_low);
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

        if self.figures.iter().any(|figure| figure.has_cut_replies) {
            f.write_str("\n≥ marks a length for which some replies were cut.")?;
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

/// Fails if a limit keeps a share of a metric that is 0, since every mix would meet it, even one that does nothing.
pub(super) fn ensure_shares_are_of_something(plan: &Plan, state: &SearchState, ledger: &Ledger) -> Result<()> {
    for (Limited { reading, bound }, reference) in plan.limits.iter().zip(&state.references) {
        let is_share_of_metric = matches!(bound, Bound::Keep(_)) && reading.quantity == Quantity::Metric;
        if is_share_of_metric && ledger.value(reference, reading, Rows::Searched) == Some(0.0) {
            let error =
                Error::failure(format!("{} is 0 with each adapter, so there is nothing to keep", reading.label()));
            return Err(error.note("Limit the loss with `<=`, or search on more rows with `--rows`."));
        }
    }
    Ok(())
}

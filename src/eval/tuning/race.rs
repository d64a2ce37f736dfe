//! Keeps the best mix so far, and decides whether another beats it.
//!
//! A mix that meets the limits beats any that does not. Of two that do not, the nearer one wins, and of two that do, the
//! one with the better aim. A challenger must win on a few rows before it is measured on all, and its cheapest reading
//! comes first, so most are ruled out at little cost.

use std::ops::Range;

use super::{
    goal::Bound,
    ledger::{Lookup, Point, Reading, Rows, Stop},
    plan::{Limited, Plan, Weighted},
};

/// A mix that lowers the aim by less than this share is no better.
const MIN_GAIN: f64 = 1e-4;

/// The state of a race.
pub struct Race<'a> {
    plan: &'a Plan,
    pub lookup: Lookup<'a>,
    pub best: Point,
    /// How far the best mix is from meeting the limits. It is 0 if it meets them.
    pub shortfall: f64,
    /// For each limit that keeps a share, the mix of whose value that is a share. For any other it is the starting mix.
    pub references: Vec<Point>,
    /// For each limit, the value that its reading must not pass.
    pub thresholds: Vec<f64>,
    /// A mix whose aim on a few rows is worse by less than this share is still measured on all.
    pub leniency: f64,
}

impl Limited {
    /// The value that its reading must not pass, when the reference has this one.
    pub fn threshold(&self, of_reference: f64) -> f64 {
        match self.bound {
            Bound::AtLeast(threshold) | Bound::AtMost(threshold) => threshold,
            // A reward may be negative.
            Bound::Keep(percentage) => of_reference - of_reference.abs() * (1.0 - percentage / 100.0),
        }
    }

    /// By how much a value passes a threshold, as a share of that. It is 0 if the value is allowed.
    pub fn shortfall(&self, value: f64, threshold: f64) -> f64 {
        let excess = if matches!(self.bound, Bound::AtMost(_)) { value - threshold } else { threshold - value };
        let size = if threshold == 0.0 { 1.0 } else { threshold.abs() };
        let share = worst_if_not_a_number(excess / size);
        // A mean of parts may be off in its last bits.
        if share > 1e-9 { share } else { 0.0 }
    }
}

fn worst_if_not_a_number(value: f64) -> f64 {
    if value.is_nan() { f64::INFINITY } else { value }
}

impl<'a> Race<'a> {
    /// A race of which nothing has been measured. [`Self::begin`] comes next.
    pub fn new(plan: &'a Plan, lookup: Lookup<'a>, start: Point) -> Self {
        Self {
            plan,
            lookup,
            best: start,
            shortfall: f64::INFINITY,
            references: Vec::new(),
            thresholds: Vec::new(),
            leniency: 0.0,
        }
    }

    /// Sets the limits' thresholds, and measures the starting mix. `alone` has a mix for each adapter by itself.
    pub fn begin(&mut self, alone: &[Point]) -> Result<(), Stop> {
        let start = self.best.clone();
        for limit in &self.plan.limits {
            let mut reference = start.clone();
            if matches!(limit.bound, Bound::Keep(_)) {
                reference = self.highest_of(&limit.reading, &start, alone)?;
            }
            let of_reference = self.lookup.value(&reference, &limit.reading, Rows::Searched)?;
            self.thresholds.push(limit.threshold(of_reference));
            self.references.push(reference);
        }
        self.take_as_best(start)?;

        // A reference meets its own limit, so it is a good way into the mixes that meet them all.
        for reference in self.references.clone() {
            if self.shortfall > 0.0 && self.shortfall_of(&reference, Rows::Searched)? < self.shortfall {
                self.take_as_best(reference)?;
            }
        }
        Ok(())
    }

    /// The starting mix or an adapter alone, whichever has the highest reading.
    fn highest_of(&mut self, reading: &Reading, start: &Point, alone: &[Point]) -> Result<Point, Stop> {
        let mut on_few_rows = Vec::new();
        for point in alone {
            on_few_rows.push(self.lookup.value(point, reading, Rows::Screen)?);
        }
        let highest_on_few_rows = on_few_rows.iter().copied().fold(f64::NEG_INFINITY, f64::max);

        // A few rows often cannot tell two accuracies apart, so all that lead on them are measured on the rest.
        let mut leader = start;
        let mut highest = self.lookup.value(start, reading, Rows::Searched)?;
        for (point, value) in alone.iter().zip(on_few_rows) {
            if value < highest_on_few_rows {
                continue;
            }
            let value = self.lookup.value(point, reading, Rows::Searched)?;
            if value > highest || highest.is_nan() {
                leader = point;
                highest = value;
            }
        }
        Ok(leader.clone())
    }

    /// Makes a mix the best one if it beats that, and returns whether it has.
    pub fn challenge(&mut self, point: Point) -> Result<bool, Stop> {
        if point.key == self.best.key {
            return Ok(false);
        }
        for rows in [Rows::Screen, Rows::Searched] {
            if !self.wins_on(&point, rows)? {
                return Ok(false);
            }
        }
        self.take_as_best(point)?;
        Ok(true)
    }

    fn take_as_best(&mut self, point: Point) -> Result<(), Stop> {
        let shortfall = self.shortfall_of(&point, Rows::Searched)?;
        if shortfall == 0.0 {
            // The user is shown its figures.
            self.aim_of(&point, Rows::Searched)?;
        }
        self.best = point;
        self.shortfall = shortfall;
        Ok(())
    }

    fn wins_on(&mut self, point: &Point, rows: Rows) -> Result<bool, Stop> {
        if self.shortfall > 0.0 {
            let shortfall = self.shortfall_of(point, rows)?;
            // A few rows often cannot tell two accuracies apart.
            return Ok(shortfall < self.shortfall || (rows == Rows::Screen && shortfall == self.shortfall));
        }

        let plan = self.plan;
        let aim_passes: usize = plan.aim.iter().map(|term| term.reading.passes(Rows::Screen)).sum();
        let cheap_limits = plan.limits.partition_point(|limit| limit.reading.passes(Rows::Screen) <= aim_passes);
        Ok(self.meets(point, 0..cheap_limits, rows)?
            && self.has_better_aim(point, rows)?
            && self.meets(point, cheap_limits..plan.limits.len(), rows)?)
    }

    fn meets(&mut self, point: &Point, limits: Range<usize>, rows: Rows) -> Result<bool, Stop> {
        for index in limits {
            if self.shortfall_at_limit(point, index, rows)? > 0.0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn shortfall_of(&mut self, point: &Point, rows: Rows) -> Result<f64, Stop> {
        let mut sum = 0.0;
        for index in 0..self.plan.limits.len() {
            sum += self.shortfall_at_limit(point, index, rows)?;
        }
        Ok(sum)
    }

    fn shortfall_at_limit(&mut self, point: &Point, index: usize, rows: Rows) -> Result<f64, Stop> {
        let limit = &self.plan.limits[index];
        let mut value = self.lookup.value(point, &limit.reading, rows)?;

        // A few rows may be easier or harder than all, so they only say how far this mix is from the best one.
        if rows != Rows::Searched {
            let difference = value - self.lookup.value(&self.best, &limit.reading, rows)?;
            if difference.is_finite() {
                value = self.lookup.value(&self.best, &limit.reading, Rows::Searched)? + difference;
            }
        }
        Ok(limit.shortfall(value, self.thresholds[index]))
    }

    fn has_better_aim(&mut self, point: &Point, rows: Rows) -> Result<bool, Stop> {
        let plan = self.plan;
        for terms in [&plan.aim, &plan.tie_breaker] {
            let of_point = sum_of(terms, point, rows, &mut self.lookup)?;
            let of_best = sum_of(terms, &self.best, rows, &mut self.lookup)?;
            if rows == Rows::Screen && of_point < of_best + self.leniency * of_best.abs() {
                return Ok(true);
            }
            if (of_point - of_best).abs() > MIN_GAIN * of_point.abs().min(of_best.abs()) {
                return Ok(of_point < of_best);
            }
        }
        Ok(false)
    }

    /// The sum that is lowered.
    pub fn aim_of(&mut self, point: &Point, rows: Rows) -> Result<f64, Stop> {
        sum_of(&self.plan.aim, point, rows, &mut self.lookup)
    }
}

fn sum_of(terms: &[Weighted], point: &Point, rows: Rows, lookup: &mut Lookup) -> Result<f64, Stop> {
    let mut sum = 0.0;
    for Weighted { reading, factor } in terms {
        sum += factor * lookup.value(point, reading, rows)?;
    }
    Ok(worst_if_not_a_number(sum))
}

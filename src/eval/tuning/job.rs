//! [`Tuning`], which measures the mixes that the search asks for, one pass in a step.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    goal::Goal,
    goal_report::{GoalReport, ensure_shares_are_of_something, unmet_limits},
    ledger::{Ledger, Need, Place, Reading, Rows},
    plan::{Plan, Weighted, loss_of, names_general_prompts},
    result::{LossReport, SetChange, TuneReport, TuneResult, WeightedMean},
    samples::{RowLimits, Sample},
    search::{Search, SearchState},
    sets::TuningSet,
};
use crate::{
    config::Mix,
    error::Result,
    eval::{Measurement, Quantity, SetList, SetLoader},
    graph::Pause,
    infer::{AdaptedModel, Runner, SharedDecoder},
    report::Reporter,
    text::{figure, list},
};

/// A search with a goal may spend so many passes for each searched row and knob. With 32 rows that is about half of the
/// work of 48 training steps of 8 rows.
pub(super) const PASSES_PER_ROW_AND_KNOB: usize = 16;

#[derive(Clone)]
pub struct TuningOptions {
    /// With none, the loss is lowered.
    pub goal: Option<Goal>,
    /// The most rows of each set to search on. With none, that depends on the device.
    pub rows: Option<usize>,
    /// If set, each adapter's layers are divided into this many groups, and a factor is also searched for each group.
    pub layer_groups: Option<usize>,
}

/// A measurement that is under way.
struct Pending {
    place: Place,
    wanted: Vec<Quantity>,
    measurement: Measurement,
}

/// A search for scales that is under way. The sets' weights are those of the model's mix.
pub struct Tuning {
    adapted: AdaptedModel,
    sets: Vec<TuningSet>,
    /// One for each set, and then one of the general prompts if the goal needs those.
    samples: Vec<Sample>,
    has_goal: bool,
    plan: Plan,
    search: Search,
    ledger: Ledger,
    state: SearchState,
    /// They take turns, so that their replies are generated in one batch.
    pending: VecDeque<Pending>,
    started: Instant,
    /// How long it has taken to reach `state`.
    time_of_state: Duration,
}

impl Tuning {
    /// Begins to search the sliders of the applied adapters, from where they are. The `sets` are from `list`.
    pub fn new(
        adapted: AdaptedModel,
        sets: Vec<TuningSet>,
        options: TuningOptions,
        loader: &SetLoader,
        list: &SetList,
    ) -> Result<Self> {
        let limits = RowLimits::new(options.rows, &adapted.model)?;
        let has_goal = options.goal.is_some();
        let passes_per_knob =
            if has_goal { Some(PASSES_PER_ROW_AND_KNOB.saturating_mul(limits.searched)) } else { None };
        let search = Search::new(&adapted, options.layer_groups, passes_per_knob)?;

        let goal = options.goal.unwrap_or_default();
        let mut samples: Vec<_> = sets.iter().map(|set| Sample::of_set(set, limits, loader, list)).collect();
        if names_general_prompts(&goal, list.name_of_general_prompts()) {
            samples.push(Sample::of_general_prompts(&adapted, list, limits)?);
        }
        let plan = Plan::new(&goal, &samples, &adapted.mix)?;

        let ledger = Ledger::default();
        let state = search.state(&plan, &ledger)?;
        let started = Instant::now();
        Ok(Self {
            adapted,
            sets,
            samples,
            has_goal,
            plan,
            search,
            ledger,
            state,
            pending: VecDeque::new(),
            started,
            time_of_state: Duration::ZERO,
        })
    }

    /// The best mix so far, once one is known to meet the limits.
    pub fn best(&self) -> Option<&Mix> {
        if self.state.meets_limits { Some(&self.state.best.mix) } else { None }
    }

    /// That mix's figures on the searched rows, such as `general length 43.2, val accuracy 0.750`.
    pub fn best_figures(&self) -> Option<String> {
        if !self.state.meets_limits {
            return None;
        }

        let mut figures = Vec::new();
        for reading in self.plan.readings() {
            let value = self.ledger.value(&self.state.best, reading, Rows::Searched)?;
            figures.push(format!("{} {}", reading.label(), figure(value)));
        }
        Some(list(figures))
    }

    /// How many different mixes have been measured.
    pub fn trials(&self) -> usize {
        self.state.trials
    }

    /// An estimate, once a trial has been timed.
    pub fn time_left(&self) -> Option<Duration> {
        let spent = self.state.passes;
        if spent == 0 {
            return None;
        }

        // The held-out rows are measured twice at the end.
        let report = 2 * self.plan.passes(Rows::HeldOut);
        let search = if self.state.needs.is_empty() { spent } else { self.search.usual_passes(&self.plan).max(spent) };
        let total_time = self.time_of_state.mul_f64((search + report) as f64 / spent as f64);
        Some(total_time.saturating_sub(self.started.elapsed()))
    }

    /// Takes one pass, and gives the result after the last. If `pause` cancels the step, it can be taken again.
    ///
    /// It fails if no mix has met the limits.
    pub fn step(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<Option<TuneResult>> {
        if !self.pending.is_empty() {
            self.measure(decoder, pause)?;
            return Ok(None);
        }
        if !self.state.needs.is_empty() {
            self.pending = self.begin_measurements(&self.state.needs)?;
            return Ok(None);
        }

        if self.state.meets_limits {
            self.pending = self.begin_measurements(&self.needs_of_report())?;
            if !self.pending.is_empty() {
                return Ok(None);
            }
        }

        // This ends any reward programs, and fails if their answers turn out not to be trusted.
        for part in self.samples.iter().flat_map(|sample| sample.parts.iter().flatten()) {
            part.finish(pause)?;
        }
        if !self.state.meets_limits {
            return Err(unmet_limits(&self.plan, &self.state, &self.ledger));
        }
        Ok(Some(TuneResult { mix: self.state.best.mix.clone(), trials: self.trials(), report: self.report() }))
    }

    /// Takes a step of the next measurement. After the last has ended, it lets the search go on.
    fn measure(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        if let Some(next) = self.pending.front_mut() {
            next.measurement.step(decoder, pause)?;
        }
        if let Some(stepped) = self.pending.pop_front() {
            if stepped.measurement.is_finished() {
                self.ledger.record(stepped.place, &stepped.wanted, stepped.measurement.observations());
            } else {
                self.pending.push_back(stepped);
            }
        }

        if self.pending.is_empty() && !self.state.needs.is_empty() {
            self.state = self.search.state(&self.plan, &self.ledger)?;
            self.time_of_state = self.started.elapsed();
            ensure_shares_are_of_something(&self.plan, &self.state, &self.ledger)?;
        }
        Ok(())
    }

    /// One measurement for each place that has needs.
    fn begin_measurements(&self, needs: &[Need]) -> Result<VecDeque<Pending>> {
        let mut pending: VecDeque<Pending> = VecDeque::new();
        for Need { mix, place, .. } in needs {
            let Some(part) = &self.samples[place.sample].parts[place.part] else { continue };
            if pending.iter().any(|earlier| earlier.place == *place) {
                continue;
            }

            let wanted: Vec<_> = needs.iter().filter(|need| need.place == *place).map(|need| need.quantity).collect();
            let measurement = part.measure(self.adapted.runner_at(mix)?, &wanted);
            pending.push_back(Pending { place: place.clone(), wanted, measurement });
        }
        Ok(pending)
    }

    /// What has yet to be measured on the held-out rows.
    fn needs_of_report(&self) -> Vec<Need> {
        if self.has_goal {
            return GoalReport::needs(&self.plan, &self.search.start, &self.state, &self.ledger);
        }

        let mut needs = Vec::new();
        for Weighted { reading, .. } in self.losses() {
            needs.extend(self.ledger.needs(&self.search.start, &reading, Rows::HeldOut));
            needs.extend(self.ledger.needs(&self.state.best, &reading, Rows::HeldOut));
        }
        needs
    }

    /// The loss of each set that has one, whatever its weight.
    fn losses(&self) -> Vec<Weighted> {
        (0..self.sets.len()).filter_map(|index| loss_of(&self.samples, index)).collect()
    }

    fn report(&self) -> TuneReport {
        if self.has_goal {
            return TuneReport::Goal(GoalReport::new(&self.plan, &self.search.start, &self.state, &self.ledger));
        }

        let mut sets = Vec::new();
        for Weighted { reading, factor } in self.losses() {
            let loss_at = |point| factor * self.ledger.value(point, &reading, Rows::HeldOut).unwrap_or(f64::NAN);
            sets.push(SetChange {
                name: reading.set.clone(),
                loss_kind: self.sets[reading.sample].criterion().loss_kind(),
                weight: self.adapted.mix.weight(&reading.set),
                searched_rows: Rows::Searched.count(reading.sizes),
                rows: Rows::HeldOut.count(reading.sizes),
                before: loss_at(&self.search.start),
                after: loss_at(&self.state.best),
            });
        }
        TuneReport::Losses(LossReport { sets })
    }

    /// The loss of any model on the held-out rows, with the weights that the search has.
    pub(super) fn held_out_loss(&self, runner: &Runner, reporter: &dyn Reporter) -> Result<f64> {
        let mut mean = WeightedMean::default();
        for Weighted { reading, factor } in self.losses() {
            let loss = factor * self.held_out_value(runner, &reading, reporter)?;
            mean.add(self.adapted.mix.weight(&reading.set), loss);
        }
        Ok(mean.value())
    }

    /// Whether any model does better by the goal than the tuned mix, whose report this is.
    pub(super) fn is_beaten_by(&self, runner: &Runner, report: &GoalReport, reporter: &dyn Reporter) -> Result<bool> {
        report.is_beaten(&self.plan, |reading| self.held_out_value(runner, reading, reporter))
    }

    fn held_out_value(&self, runner: &Runner, reading: &Reading, reporter: &dyn Reporter) -> Result<f64> {
        let [.., Some(held_out)] = &self.samples[reading.sample].parts else { return Ok(f64::NAN) };
        let observations = held_out.measure(runner.clone(), &[reading.quantity]).run_to_end(reporter)?;
        Ok(observations.value(reading.quantity).unwrap_or(f64::NAN))
    }
}

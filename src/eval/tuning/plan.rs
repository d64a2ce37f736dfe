//! Turns a goal into readings of the samples: those whose sum is lowered, and those that are limited.

use super::{
    goal::{Aim, Bound, Goal, Term},
    ledger::{Reading, Rows},
    samples::Sample,
};
use crate::{
    config::Mix,
    error::{Result, bail, input_error},
    eval::{Direction, Measure, Quantity},
    text::quote,
};

/// About how many passes a row takes: with a reply as long as its reference, with a reply that is to be rewarded, along
/// the base model's general reply, and with a general reply of the mix's own.
const REPLY_PASSES: usize = 2;
const REWARD_PASSES: usize = 8;
const DRIFT_PASSES: usize = 3;
const GENERAL_REPLY_PASSES: usize = 12;

/// What a search lowers, and what it keeps to.
#[derive(Default)]
pub struct Plan {
    /// Their sum is lowered.
    pub aim: Vec<Weighted>,
    /// Their sum decides between mixes that have the same aim, as many have the same accuracy.
    pub tie_breaker: Vec<Weighted>,
    /// The cheapest to check come first.
    pub limits: Vec<Limited>,
}

/// A reading, and what it is multiplied by in a sum that is lowered.
pub struct Weighted {
    pub reading: Reading,
    pub factor: f64,
}

/// A reading that must stay within a bound.
pub struct Limited {
    pub reading: Reading,
    pub bound: Bound,
}

impl Plan {
    /// The sets' weights are those of `mix`.
    pub fn new(goal: &Goal, samples: &[Sample], mix: &Mix) -> Result<Self> {
        let mut plan = Self::default();
        match &goal.aim {
            Some(aim) => plan.aim_at(aim, samples, mix)?,
            None => plan.aim_at_loss(samples, mix)?,
        }

        for limit in &goal.limits {
            for reading in readings_of(&limit.term, samples, mix)? {
                if matches!(limit.bound, Bound::Keep(_)) && reading.quantity.direction() != Direction::Higher {
                    bail!("`keep` is for a metric or a reward: limit the {} with `<=` or `>=`", reading.name);
                }
                plan.limits.push(Limited { reading, bound: limit.bound });
            }
        }
        plan.limits.sort_by_key(|limit| limit.reading.passes(Rows::Screen));
        Ok(plan)
    }

    fn aim_at_loss(&mut self, samples: &[Sample], mix: &Mix) -> Result<()> {
        let losses: Vec<_> = (0..samples.len()).filter_map(|index| loss_of(samples, index)).collect();
        if losses.is_empty() {
            bail!("no set has replies to compute a loss on: give a goal, such as `min length, drift <= 0.1`");
        }

        for Weighted { reading, factor } in losses {
            let weight = mix.weight(&reading.set);
            if weight > 0.0 {
                self.aim.push(Weighted { reading, factor: factor * weight });
            }
        }
        if self.aim.is_empty() {
            bail!("every set has a weight of 0, so there is nothing to tune on");
        }
        Ok(())
    }

    fn aim_at(&mut self, aim: &Aim, samples: &[Sample], mix: &Mix) -> Result<()> {
        let readings = readings_of(&aim.term, samples, mix)?;
        let has_several_sets = readings.len() > 1;
        for reading in readings {
            let sample = &samples[reading.sample];
            let weight = if has_several_sets { mix.weight(&sample.name) } else { 1.0 };
            let mut factor = if aim.is_maximised { -weight } else { weight };

            if reading.quantity == Quantity::Metric {
                factor /= sample.first.metric().as_ref().map_or(1.0, Measure::full_score);
                if aim.is_maximised && sample.first.has(Quantity::Loss) {
                    let loss = reading_of(samples, reading.sample, Quantity::Loss);
                    self.tie_breaker.push(Weighted { reading: loss, factor: weight });
                }
            }
            self.aim.push(Weighted { reading, factor });
        }
        Ok(())
    }

    /// The readings of the aim, and then those of the limits.
    pub fn readings(&self) -> impl Iterator<Item = &Reading> {
        let of_aim = self.aim.iter().map(|term| &term.reading);
        of_aim.chain(self.limits.iter().map(|limit| &limit.reading))
    }

    /// About how many passes all the readings of one mix take.
    pub fn passes(&self, rows: Rows) -> usize {
        self.readings().map(|reading| reading.passes(rows)).sum()
    }
}

/// Whether any of a goal's figures may be of the general prompts, which have this name.
pub fn names_general_prompts(goal: &Goal, name: &str) -> bool {
    let limited = goal.limits.iter().map(|limit| &limit.term);
    let mut terms = goal.aim.iter().map(|aim| &aim.term).chain(limited);
    terms.any(|term| term.set.as_deref() == Some(name) || is_general_by_default(term))
}

fn is_general_by_default(term: &Term) -> bool {
    term.set.is_none() && matches!(term.name.parse::<Quantity>(), Ok(Quantity::Length | Quantity::Drift))
}

/// The loss by which mixes are compared on a sample. Where the objective has rewards, it is the negative of those.
pub fn loss_of(samples: &[Sample], index: usize) -> Option<Weighted> {
    let measured = &samples[index].first;
    if measured.has_reward_objective() {
        Some(Weighted { reading: reading_of(samples, index, Quantity::Reward), factor: -1.0 })
    } else if measured.has(Quantity::Loss) {
        Some(Weighted { reading: reading_of(samples, index, Quantity::Loss), factor: 1.0 })
    } else {
        None
    }
}

fn reading_of(samples: &[Sample], index: usize, quantity: Quantity) -> Reading {
    let sample = &samples[index];
    let passes_per_row = match quantity {
        Quantity::Drift => DRIFT_PASSES,
        Quantity::Reward => REWARD_PASSES,
        _ if sample.is_general() => GENERAL_REPLY_PASSES,
        _ if sample.first.needs_replies(quantity) => REPLY_PASSES,
        _ => 1,
    };
    let name = match sample.first.metric() {
        Some(metric) if quantity == Quantity::Metric => metric.to_string(),
        _ => quantity.name().into(),
    };
    Reading {
        sample: index,
        quantity,
        set: sample.name.clone(),
        name,
        is_general: sample.is_general(),
        sizes: sample.sizes(),
        passes_per_row,
    }
}

/// The readings that a term stands for. With no set, a length or a drift is that of the general prompts, and any other
/// figure is that of each set which has it and a weight.
fn readings_of(term: &Term, samples: &[Sample], mix: &Mix) -> Result<Vec<Reading>> {
    if let Some(set) = &term.set
        && !samples.iter().any(|sample| sample.name == *set)
    {
        let names = samples.iter().map(|sample| &sample.name);
        return Err(input_error!("no set is named {}", quote(set)).with_candidates(set, names));
    }

    let mut readings = Vec::new();
    let mut known_names = Vec::new();
    for (index, sample) in samples.iter().enumerate() {
        let is_meant = match &term.set {
            Some(set) => sample.name == *set,
            None if is_general_by_default(term) => sample.is_general(),
            None => !sample.is_general() && mix.weight(&sample.name) > 0.0,
        };
        if !is_meant {
            continue;
        }

        for quantity in sample.first.quantities() {
            let reading = reading_of(samples, index, quantity);
            known_names.extend([quantity.name().to_owned(), reading.name.clone()]);
            if term.name == quantity.name() || term.name == reading.name {
                readings.push(reading);
            }
        }
    }

    if term.set.is_none() {
        known_names.extend([Quantity::Length, Quantity::Drift].map(|quantity| quantity.name().to_owned()));
    }
    if readings.is_empty() {
        known_names.sort();
        known_names.dedup();
        let sets = term.set.as_deref().map_or("the sets that are tuned on".into(), quote);
        let error = input_error!("{} is not measured on {sets}", quote(&term.name));
        return Err(error.with_candidates(&term.name, known_names));
    }
    Ok(readings)
}

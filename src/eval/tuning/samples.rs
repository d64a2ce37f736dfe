//! The few rows of each set on which mixes are measured, in parts, so that a poor mix costs only the first of them.

use super::{
    ledger::{PARTS, PartSizes},
    sets::{SomeRows, TuningSet},
};
use crate::{
    error::Result,
    eval::{GeneralPrompts, MeasuredSet, SetList, SetLoader, spread},
    infer::AdaptedModel,
    model::Model,
    report::Silent,
};

/// The fewest rows of a first look at a mix. The look that may rule it out has twice as many.
const MIN_GLANCE_ROWS: usize = 4;

/// The most sequences of each set that are used.
#[derive(Clone, Copy)]
pub struct RowLimits {
    pub searched: usize,
    pub held_out: usize,
}

impl RowLimits {
    /// The limits for the number that the user has asked for, or else for the model's device.
    pub fn new(asked: Option<usize>, model: &Model) -> Result<Self> {
        if let Some(rows) = asked {
            return Ok(Self { searched: rows, held_out: rows });
        }
        // The rows to report on are scored only twice, so there can be more of them.
        let searched = if model.compute()?.device.is_cpu() { 32 } else { 128 };
        Ok(Self { searched, held_out: 2 * searched })
    }
}

/// The rows of one set, or the general prompts. The parts are those of [`Rows`](super::ledger::Rows).
pub struct Sample {
    pub name: String,
    /// A part with no rows is `None`.
    pub parts: [Option<MeasuredSet>; PARTS],
    /// The first part, which is never empty. It says what can be measured on them all.
    pub first: MeasuredSet,
}

impl Sample {
    pub fn of_set(set: &TuningSet, limits: RowLimits, loader: &SetLoader, list: &SetList) -> Self {
        let sample = |rows: &SomeRows, sequences: &[usize]| {
            loader.sample(&rows.set, sequences.to_vec(), rows.criterion.clone(), list, &Silent)
        };
        let searched = evenly_from_the_start(&set.searched.sequences, limits.searched);
        let held_out = evenly_from_the_start(&set.held_out.sequences, limits.held_out);

        let glance_rows = MIN_GLANCE_ROWS.max(searched.len() / 8);
        let (glanced, others) = searched.split_at(glance_rows.min(searched.len()));
        let (screened, rest) = others.split_at(glance_rows.min(others.len()));

        let first = sample(&set.searched, glanced);
        let unless_empty = |part: &[usize]| if part.is_empty() { None } else { Some(sample(&set.searched, part)) };
        let parts =
            [Some(first.clone()), unless_empty(screened), unless_empty(rest), Some(sample(&set.held_out, &held_out))];
        Self { name: set.name.clone(), parts, first }
    }

    /// The built-in prompts. Their replies are long, so they are fewer than a set's rows.
    pub fn of_general_prompts(adapted: &AdaptedModel, list: &SetList, limits: RowLimits) -> Result<Self> {
        let base = adapted.without_training(list.experiment())?.base_runner();
        let prompts = |indices| list.general_set(base.clone(), indices);

        let half = GeneralPrompts::available() / 2;
        let searched = (limits.searched / 4).clamp(2, half);
        let held_out = (limits.held_out / 5).clamp(2, half);

        let first = prompts(0..searched / 2)?;
        let rest = prompts(searched / 2..searched)?;
        let parts = [Some(first.clone()), None, Some(rest), Some(prompts(searched..searched + held_out)?)];
        Ok(Self { name: list.name_of_general_prompts().into(), parts, first })
    }

    pub fn is_general(&self) -> bool {
        matches!(self.first, MeasuredSet::General(_))
    }

    pub fn sizes(&self) -> PartSizes {
        self.parts.each_ref().map(|part| part.as_ref().map_or(0, MeasuredSet::rows))
    }
}

/// At most `limit` of the sequences, evenly spaced, and in an order in which any first few are far apart too.
fn evenly_from_the_start(sequences: &[usize], limit: usize) -> Vec<usize> {
    let chosen = spread(sequences.len(), limit);
    let mut order: Vec<usize> = (0..chosen.len()).collect();
    // Of eight, this gives 0, 4, 2, 6, 1, 5, 3, 7.
    order.sort_by_key(|place| place.reverse_bits());
    order.into_iter().map(|place| sequences[chosen[place]]).collect()
}

//! Holds two models' outcomes on a set while they are computed, and lists the rows sorted, filtered and searched.

use std::{ops::Range, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    examples::Examples,
    summary::Summary,
    tally::{Outcome, Tally},
};
use crate::text::clip;

/// A listed row's texts are cut to this many characters.
const MAX_TEXT_CHARS: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Order {
    #[default]
    File,
    /// The highest loss comes first.
    Loss,
    /// The row whose loss has risen most from the other model's comes first.
    Change,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RowFilter {
    #[default]
    All,
    /// The reply differs from the reference, or a preference pair is ranked wrongly.
    Wrong,
    /// The loss is higher than the other model's, or only the other's reply is right.
    Worse,
}

/// Which rows to list, and in which order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub order: Order,
    pub filter: RowFilter,
    /// Text that the input, the reference or a reply must contain, in any case.
    pub search: String,
}

/// One listed row. Each pair has the value of the model, and then that of the one it is compared with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResultRow {
    /// Its index among the set's sequences.
    pub sequence: usize,
    pub file: PathBuf,
    pub line: usize,
    pub input: String,
    pub reference: String,
    /// For a preference pair, the reply that is not wanted, and the first model's loss on it.
    pub rejected: Option<(String, Option<f64>)>,
    pub replies: [Option<String>; 2],
    pub are_right: [Option<bool>; 2],
    pub losses: [Option<f64>; 2],
}

pub struct Table {
    examples: Arc<Examples>,
    outcomes: [Vec<Outcome>; 2],
    /// They count the first rows, as far as both models have all their outcomes.
    tallies: [Tally; 2],
    /// The last listing and its rows, until an outcome changes.
    listed: Option<(Listing, Vec<usize>)>,
}

impl Table {
    /// Either model's outcomes may be known already, or be empty.
    pub fn new(examples: Arc<Examples>, mut outcomes: [Vec<Outcome>; 2]) -> Self {
        outcomes.iter_mut().for_each(|own| own.resize(examples.all.len(), Outcome::default()));
        Self { tallies: [(); 2].map(|()| Tally::new(&examples.task)), examples, outcomes, listed: None }
    }

    pub fn into_outcomes(self) -> [Vec<Outcome>; 2] {
        self.outcomes
    }

    pub fn outcomes(&self, side: usize) -> &[Outcome] {
        &self.outcomes[side]
    }

    pub fn outcome_mut(&mut self, side: usize, sequence: usize) -> &mut Outcome {
        self.listed = None;
        &mut self.outcomes[side][sequence]
    }

    /// The metrics on the first rows that are complete.
    pub fn summary(&mut self) -> Summary {
        for (index, example) in self.examples.all.iter().enumerate().skip(self.tallies[0].rows()) {
            if self.outcomes.iter().any(|own| own[index].loss.is_none() || own[index].reply.is_none()) {
                break;
            }
            (0..2).for_each(|side| self.tallies[side].add(&example.reference, &self.outcomes[side][index]));
        }
        self.tallies[0].summary(Some(&self.tallies[1]))
    }

    /// A loss that is not a number counts as the worst.
    fn loss(&self, side: usize, index: usize) -> Option<f64> {
        self.outcomes[side][index].loss?.mean().map(|loss| if loss.is_nan() { f64::INFINITY } else { loss })
    }

    fn is_right(&self, side: usize, index: usize) -> Option<bool> {
        if self.examples.all[index].rejected.is_some() {
            return self.outcomes[side][index].margin().map(|margin| margin > 0.0);
        }
        let reply = self.outcomes[side][index].reply.as_ref()?;
        Some(self.examples.task.is_right(reply, &self.examples.all[index].reference))
    }

    fn list(&self, listing: &Listing) -> Vec<usize> {
        let change = |index| Some(self.loss(0, index)? - self.loss(1, index)?);
        let is_wrong = |index| self.is_right(0, index) == Some(false);
        let passes = |&index: &usize| match listing.filter {
            RowFilter::All => true,
            RowFilter::Wrong => is_wrong(index),
            RowFilter::Worse => change(index) > Some(0.0) || is_wrong(index) && self.is_right(1, index) == Some(true),
        };
        let search = listing.search.to_lowercase();
        let is_found = |&index: &usize| {
            let example = &self.examples.all[index];
            let replies = self.outcomes.iter().flat_map(|own| &own[index].reply);
            let mut texts = [&example.input, &example.reference].into_iter().chain(&example.rejected).chain(replies);
            search.is_empty() || texts.any(|text| text.to_lowercase().contains(&search))
        };
        let key = |index| match listing.order {
            Order::File => None,
            Order::Loss => self.loss(0, index),
            Order::Change => change(index),
        };
        let rows = (0..self.examples.all.len()).filter(passes).filter(is_found);
        let mut rows: Vec<_> = rows.map(|index| (key(index).unwrap_or(f64::NEG_INFINITY), index)).collect();
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        rows.into_iter().map(|(_, index)| index).collect()
    }

    /// How many rows the listing has, and those that are at these places in it.
    pub fn page(&mut self, listing: &Listing, places: Range<usize>) -> (usize, Vec<ResultRow>) {
        let known = self.listed.take().filter(|(last, _)| last == listing);
        let listed = known.unwrap_or_else(|| (listing.clone(), self.list(listing)));
        let short = |text: &str| clip(text, MAX_TEXT_CHARS).into_owned();
        let row = |&sequence: &usize| {
            let example = &self.examples.all[sequence];
            ResultRow {
                sequence,
                file: self.examples.files[example.file].clone(),
                line: example.line,
                input: short(&example.input),
                reference: short(&example.reference),
                rejected: example
                    .rejected
                    .as_deref()
                    .map(|text| (short(text), self.outcomes[0][sequence].rejected_loss.and_then(|loss| loss.mean()))),
                replies: self.outcomes.each_ref().map(|own| own[sequence].reply.as_deref().map(short)),
                are_right: [0, 1].map(|side| self.is_right(side, sequence)),
                losses: [0, 1].map(|side| self.loss(side, sequence).filter(|loss| loss.is_finite())),
            }
        };
        let rows = listed.1.iter().skip(places.start).take(places.len()).map(row).collect();
        (self.listed.insert(listed).1.len(), rows)
    }
}
